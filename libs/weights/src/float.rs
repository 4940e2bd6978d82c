//! The float types that weights are stored in.

use half::{bf16, f16, slice::HalfFloatSliceExt};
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

    /// Rounds to nearest even. `None` if a value is not finite in this type.
    pub(crate) fn encode(self, values: &[f32]) -> Option<Vec<u8>> {
        let (largest, bytes) = match self {
            Self::Fp32 => (f32::MAX, bytemuck::cast_slice(values).to_vec()),
            Self::Bf16 => {
                (bf16::MAX.to_f32(), values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect())
            }
            Self::Fp16 => {
                (f16::MAX.to_f32(), values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect())
            }
        };
        values.iter().fold(true, |fits, value| fits & (value.abs() <= largest)).then_some(bytes)
    }
}
