//! The types that GGUF tensors are written in. The quantised ones round as llama.cpp's own do.

use half::f16;

use crate::FloatType;

const BLOCK: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GgufType {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q8_0 = 8,
    Bf16 = 30,
}

impl GgufType {
    pub(super) fn file_type(self) -> usize {
        match self {
            Self::Q8_0 => 7,
            Self::Bf16 => 32,
            _ => self as usize,
        }
    }

    pub(super) fn for_rows_of(self, columns: usize) -> Self {
        if matches!(self, Self::Q4_0 | Self::Q8_0) && !columns.is_multiple_of(BLOCK) { Self::F16 } else { self }
    }

    pub(super) fn bytes(self, values: usize) -> usize {
        match self {
            Self::F32 => 4 * values,
            Self::F16 | Self::Bf16 => 2 * values,
            Self::Q4_0 => values / BLOCK * (2 + BLOCK / 2),
            Self::Q8_0 => values / BLOCK * (2 + BLOCK),
        }
    }

    /// `None` if a value, or a block's scale, is not finite in this type.
    pub(super) fn encode(self, values: &[f32]) -> Option<Vec<u8>> {
        let quantise = match self {
            Self::F32 => return FloatType::Fp32.encode(values),
            Self::F16 => return FloatType::Fp16.encode(values),
            Self::Bf16 => return FloatType::Bf16.encode(values),
            Self::Q4_0 => to_4_bits,
            Self::Q8_0 => to_8_bits,
        };
        let mut bytes = vec![0; self.bytes(values.len())];
        for (values, block) in values.as_chunks().0.iter().zip(bytes.chunks_mut(self.bytes(BLOCK))) {
            // As integers, magnitudes compare in one vector operation, and NaN is the largest.
            let largest =
                f32::from_bits(values.iter().fold(0, |largest, value: &f32| value.abs().to_bits().max(largest)));
            let scale =
                Some(f16::from_f32(quantise(values, largest, &mut block[2..]))).filter(|scale| scale.is_finite())?;
            block[..2].copy_from_slice(&scale.to_le_bytes());
        }
        Some(bytes)
    }
}

fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { scale.recip() }
}

/// Gives the block's scale.
fn to_8_bits(values: &[f32; BLOCK], largest: f32, codes: &mut [u8]) -> f32 {
    let (scale, just_under_half) = (largest / 127.0, 0.5f32.next_down());
    let shares = values.map(|value| value * inverse(scale));
    codes
        .iter_mut()
        .zip(shares)
        .for_each(|(code, share)| *code = (share + just_under_half.copysign(share)) as i32 as u8);
    scale
}

/// The largest value, with its sign, becomes -8. A byte has one value from each half of the block.
fn to_4_bits(values: &[f32; BLOCK], largest: f32, codes: &mut [u8]) -> f32 {
    let scale = values.iter().copied().find(|value| value.abs() == largest).unwrap_or(largest) / -8.0;
    let levels = values.map(|value| ((value * inverse(scale) + 8.5) as u8).min(15));
    codes.iter_mut().enumerate().for_each(|(index, code)| *code = levels[index] | levels[index + BLOCK / 2] << 4);
    scale
}
