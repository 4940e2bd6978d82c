//! Frozen weights in 4 or 8 bits: each block of values is its largest magnitude, and a code for each value's share of it.

use luthier_arch::BLOCK;
use luthier_recipe::Quantization;
use rayon::prelude::*;

/// QLoRA's NormalFloat levels (Dettmers et al., 2023, appendix E).
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

#[derive(Default)]
pub struct Blocks {
    /// With NF4, two to a byte, the first in the high half.
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
}

/// The one or two values that each byte stands for, in order.
pub fn byte_values(kind: Quantization) -> Vec<f32> {
    match kind {
        Quantization::Nf4 => (0..256).flat_map(|byte| [NF4[byte >> 4], NF4[byte & 15]]).collect(),
        Quantization::Int8 => (0..=u8::MAX).map(|byte| f32::from(byte as i8) / 127.0).collect(),
    }
}

/// For each value, with a 16-bit scale.
pub(crate) fn bits(kind: Quantization) -> f64 {
    (8 * block_bytes(kind) + 16) as f64 / BLOCK as f64
}

fn block_bytes(kind: Quantization) -> usize {
    if kind == Quantization::Nf4 { BLOCK / 2 } else { BLOCK }
}

impl Blocks {
    /// A short last block is padded with zeros.
    pub(crate) fn push(&mut self, values: &[f32], kind: Quantization) {
        let (start, bytes) = (self.codes.len(), block_bytes(kind));
        self.codes.resize(start + values.len().div_ceil(BLOCK) * bytes, 0);
        let blocks = values.par_chunks(BLOCK).zip(self.codes[start..].par_chunks_mut(bytes)).with_min_len(1024);
        self.scales.par_extend(blocks.map(|(values, codes)| quantise(values, codes, kind)));
    }

    /// Overwrites `values` with what the blocks hold.
    pub(crate) fn restore(&self, values: &mut [f32], kind: Quantization) {
        let (table, bytes) = (byte_values(kind), block_bytes(kind));
        for ((values, codes), scale) in values.chunks_mut(BLOCK).zip(self.codes.chunks(bytes)).zip(&self.scales) {
            let levels = codes.iter().flat_map(|&code| &table[usize::from(code) * BLOCK / bytes..][..BLOCK / bytes]);
            values.iter_mut().zip(levels).for_each(|(value, level)| *value = level * scale);
        }
    }
}

/// Gives the block's scale.
fn quantise(values: &[f32], codes: &mut [u8], kind: Quantization) -> f32 {
    let scale = values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
    let (scale, mut shares) = (f32::from_bits(scale), [0.0; BLOCK]);
    shares.iter_mut().zip(values).for_each(|(share, value)| *share = value * scale.max(f32::MIN_POSITIVE).recip());
    if kind == Quantization::Int8 {
        codes
            .iter_mut()
            .zip(shares)
            .for_each(|(code, share)| *code = (share * 127.0 + 0.5f32.copysign(share)) as i8 as u8);
        return scale;
    }
    // Counting the midpoints below each value vectorises, as a search would not.
    let mut levels = [0u32; BLOCK];
    for midpoint in NF4.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0) {
        levels.iter_mut().zip(shares).for_each(|(level, share)| *level += u32::from(share > midpoint));
    }
    codes.iter_mut().zip(levels.as_chunks().0).for_each(|(code, [first, second])| *code = (first << 4 | second) as u8);
    scale
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_value_takes_the_nearest_level() {
        let values: Vec<_> =
            (0..1000).map(|index| if index < 64 { 0.0 } else { (index as f32 * 1.7).sin() * index as f32 }).collect();
        for kind in [Quantization::Nf4, Quantization::Int8] {
            let (mut blocks, mut restored) = (Blocks::default(), values.clone());
            values.chunks(10 * BLOCK).for_each(|run| blocks.push(run, kind));
            blocks.restore(&mut restored, kind);
            for (index, (value, restored)) in values.iter().zip(restored).enumerate() {
                let errors =
                    byte_values(kind).into_iter().map(|level| (level * blocks.scales[index / BLOCK] - value).abs());
                assert!((restored - value).abs() <= errors.fold(f32::MAX, f32::min) + 1e-3, "{kind} {index}");
            }
        }
    }
}
