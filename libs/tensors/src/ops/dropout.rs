//! Dropout and noise that are a function of each token's key, the layer and the channel, on every device alike.

use std::rc::Rc;

use tch::{Device, Tensor};

use super::is_fused;
use crate::{autograd::differentiable, cpu::rows};

/// Odd and below 2^31, so that the plain form's 64-bit products do not overflow.
const MULTIPLIERS: [u32; 2] = [0x21f0_aaad, 0x735a_2d97];
const CHANNEL_STEP: u32 = 0x61c8_8647;

/// One random key for each token of a pass.
pub struct DropoutKeys {
    values: Vec<u32>,
    /// `[tokens, 1]`
    tensor: Tensor,
}

impl DropoutKeys {
    pub fn new(values: Vec<u32>, device: Device) -> Self {
        let wide: Vec<_> = values.iter().map(|&key| i64::from(key)).collect();
        Self { tensor: Tensor::from_slice(&wide).unsqueeze(1).to_device(device), values }
    }
}

/// `input` is `[tokens, channels]`, and `site` is a random number that stands for the layer.
pub fn dropout(input: &Tensor, rate: f64, keys: &DropoutKeys, site: u32) -> Tensor {
    if is_fused(input) { fused(&input.contiguous(), rate, keys, site) } else { plain(input, rate, keys, site) }
}

fn threshold(rate: f64) -> u32 {
    (rate * f64::from(u32::MAX)) as u32
}

/// `[tokens, channels]` random numbers of 32 bits.
fn random_bits(channels: i64, keys: &DropoutKeys, site: u32) -> Tensor {
    let low_bits = |tensor: Tensor| tensor.bitwise_and(i64::from(u32::MAX));
    let channels = Tensor::arange(channels, (tch::Kind::Int64, keys.tensor.device()));
    let start = keys.tensor.bitwise_xor_tensor(&low_bits(channels * i64::from(CHANNEL_STEP) + i64::from(site)));
    MULTIPLIERS
        .iter()
        .fold(start, |x, &by| low_bits(x.bitwise_xor_tensor(&x.bitwise_right_shift_tensor_scalar(15)) * i64::from(by)))
}

/// fp32 `[tokens, channels]`, uniform from -1 to 1.
pub fn noise(channels: i64, keys: &DropoutKeys, site: u32) -> Tensor {
    random_bits(channels, keys, site).to_kind(tch::Kind::Float) / f64::from(1u32 << 31) - 1.0
}

fn plain(input: &Tensor, rate: f64, keys: &DropoutKeys, site: u32) -> Tensor {
    input * random_bits(input.size()[1], keys, site).ge(i64::from(threshold(rate))) / (1.0 - rate)
}

fn fused(input: &Tensor, rate: f64, keys: &DropoutKeys, site: u32) -> Tensor {
    let (keys, threshold): (Rc<[u32]>, _) = (keys.values.as_slice().into(), threshold(rate));
    let keep = move |key: u32, channel: u32| {
        let start = key ^ channel.wrapping_mul(CHANNEL_STEP).wrapping_add(site);
        MULTIPLIERS.iter().fold(start, |x, &by| (x ^ (x >> 15)).wrapping_mul(by)) >= threshold
    };
    let mask = move |tensor: &Tensor| rows::mask(tensor, &keys, (1.0 / (1.0 - rate)) as f32, keep);
    differentiable(mask(input), &[Some(input)], move |gradient| vec![Some(mask(gradient))])
}

#[cfg(test)]
mod tests {
    use tch::Kind;

    use super::*;
    use crate::{ops::reference::check, random::hash};

    fn keys() -> DropoutKeys {
        DropoutKeys::new((0..300).map(|token| hash(&[token]) as u32).collect(), Device::Cpu)
    }

    #[test]
    fn fused_matches_plain() {
        check(
            [&[300, 77]],
            |[x], kind, is_fused| if is_fused { fused } else { plain }(&x.to_kind(kind), 0.25, &keys(), u32::MAX - 5),
        );
    }

    #[test]
    fn noise_is_uniform() {
        let noise = noise(500, &keys(), 1);
        let [mean, deviation, largest] =
            [noise.mean(None), noise.std(false), noise.abs().max()].map(|value| value.double_value(&[]));
        assert!(mean.abs() < 0.005 && (deviation - 3f64.sqrt().recip()).abs() < 0.005 && largest <= 1.0);
    }

    #[test]
    fn masks_have_the_rate_and_are_independent() {
        let dropped = |site: u64| {
            dropout(&Tensor::ones([300, 500], tch::kind::FLOAT_CPU), 0.25, &keys(), hash(&[site]) as u32).eq(0)
        };
        let share = |mask: Tensor| mask.mean(Kind::Float).double_value(&[]);
        let mask = dropped(1);
        assert!((share(mask.shallow_clone()) - 0.25).abs() < 0.005);
        for other in [dropped(2), mask.roll([1], [0]), mask.roll([1], [1])] {
            assert!((share(mask.logical_and(&other)) - 0.0625).abs() < 0.003);
        }
    }
}
