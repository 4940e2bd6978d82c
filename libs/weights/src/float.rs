//! The float types that weights are stored in.

use half::{bf16, f16, slice::HalfFloatSliceExt, vec::HalfFloatVecExt};
use safetensors::Dtype;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FloatType {
    Fp32,
    Bf16,
    Fp16,
}

impl FloatType {
    pub fn bytes(self) -> usize {
        if self == Self::Fp32 { 4 } else { 2 }
    }

    pub(crate) fn of(dtype: Dtype) -> Option<Self> {
        [Self::Fp32, Self::Bf16, Self::Fp16].into_iter().find(|float| float.dtype() == dtype)
    }

    pub(crate) fn dtype(self) -> Dtype {
        match self {
            Self::Fp32 => Dtype::F32,
            Self::Bf16 => Dtype::BF16,
            Self::Fp16 => Dtype::F16,
        }
    }

    pub(crate) fn torch_name(self) -> &'static str {
        match self {
            Self::Fp32 => "float32",
            Self::Bf16 => "bfloat16",
            Self::Fp16 => "float16",
        }
    }

    /// `words` holds values of this type, which is one of the 16-bit ones.
    pub(crate) fn widen(self, words: &[u16]) -> Vec<f32> {
        match self {
            Self::Fp16 => bytemuck::cast_slice::<_, f16>(words).to_f32_vec(),
            _ => bytemuck::cast_slice::<_, bf16>(words).to_f32_vec(),
        }
    }

    /// Rounds to nearest even. `None` if a finite value would become infinite.
    pub(crate) fn narrow(self, values: &[f32]) -> Option<Vec<u8>> {
        // From halfway past the largest number, rounding goes up.
        let (bytes, first_unfit) = match self {
            Self::Fp32 => return Some(bytemuck::cast_slice(values).to_vec()),
            Self::Bf16 => {
                (bytemuck::cast_slice(&Vec::<bf16>::from_f32_slice(values)).to_vec(), f32::from_bits(0x7f7f_8000))
            }
            Self::Fp16 => (bytemuck::cast_slice(&Vec::<f16>::from_f32_slice(values)).to_vec(), 65520.0),
        };
        let overflows = |value: &f32| (value.abs() >= first_unfit) & (value.abs() < f32::INFINITY);
        values.iter().fold(true, |fits, value| fits & !overflows(value)).then_some(bytes)
    }

    /// As [`Self::narrow`], for a model's weights, all of which must be finite.
    pub(crate) fn encode(self, values: &[f32]) -> Option<Vec<u8>> {
        values.iter().fold(true, |fits, value| fits & value.is_finite()).then(|| self.narrow(values))?
    }

    /// How many of `values` round to zero.
    pub(crate) fn vanishing(self, values: &[f32]) -> usize {
        let half_least = match self {
            Self::Fp32 => return 0,
            Self::Bf16 => bf16::MIN_POSITIVE_SUBNORMAL.to_f32() / 2.0,
            Self::Fp16 => f16::MIN_POSITIVE_SUBNORMAL.to_f32() / 2.0,
        };
        values.iter().map(|value| u32::from((value.abs() <= half_least) & (*value != 0.0))).sum::<u32>() as usize
    }
}
