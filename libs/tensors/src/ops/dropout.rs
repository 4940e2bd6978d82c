//! Dropout and noise that are a function of each token's key, the layer and the channel, on every device alike.

use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use super::is_fused;
use crate::{autograd::differentiable, cpu::rows};

const MULTIPLIERS: [u32; 2] = [0x21f0_aaad, 0x735a_2d97];
const CHANNEL_STEP: u32 = 0x61c8_8647;

/// One random key for each token of a pass.
pub struct DropoutKeys {
    values: Arc<[u32]>,
    tensor: Tensor,
}

impl DropoutKeys {
    pub fn new(values: Vec<u32>, device: Device) -> Self {
        Self {
            tensor: Tensor::from_slice::<i32>(bytemuck::cast_slice(&values)).to_device(device),
            values: values.into(),
        }
    }

    pub(super) fn tensor(&self) -> &Tensor {
        &self.tensor
    }
}

#[derive(Clone, Copy)]
pub struct Dropout<'a> {
    pub rate: f64,
    pub keys: &'a DropoutKeys,
    /// A random number that stands for the layer.
    pub site: u32,
}

/// A dropout as the kernels take it.
#[derive(Clone)]
pub struct Mask {
    pub keys: Arc<[u32]>,
    pub scale: f32,
    site: u32,
    threshold: u32,
}

impl Mask {
    /// Whether a token's key keeps a channel.
    #[inline(always)]
    pub fn rule(&self) -> impl Fn(u32, u32) -> bool + Copy + Sync + use<> {
        let Self { site, threshold, .. } = *self;
        #[inline(always)]
        move |key: u32, channel: u32| {
            let start = key ^ channel.wrapping_mul(CHANNEL_STEP).wrapping_add(site);
            MULTIPLIERS.iter().fold(start, |x, &by| (x ^ (x >> 15)).wrapping_mul(by)) >= threshold
        }
    }
}

impl Dropout<'_> {
    /// `input` is `[tokens, channels]`. An fp32 `residual` is added to the result, which is then fp32 too.
    pub fn apply(self, input: &Tensor, residual: Option<&Tensor>) -> Tensor {
        if is_fused(input) { self.fused(&input.contiguous(), residual) } else { self.plain(input, residual) }
    }

    pub(super) fn mask(self) -> Mask {
        let (scale, threshold) = ((1.0 / (1.0 - self.rate)) as f32, (self.rate * f64::from(u32::MAX)) as u32);
        Mask { keys: self.keys.values.clone(), scale, site: self.site, threshold }
    }

    /// Whether each channel of each of these keys stays.
    pub(super) fn kept(self, keys: &Tensor, channels: i64) -> Tensor {
        signed_bits(keys, channels, self.site).ge(i64::from(self.mask().threshold) + i64::from(i32::MIN))
    }

    fn plain(self, input: &Tensor, residual: Option<&Tensor>) -> Tensor {
        let dropped = input * self.kept(&self.keys.tensor, input.size()[1]) / (1.0 - self.rate);
        residual.into_iter().fold(dropped, |dropped, residual| residual + dropped)
    }

    fn fused(self, input: &Tensor, residual: Option<&Tensor>) -> Tensor {
        let (mask, kind, has_residual) = (self.mask(), input.kind(), residual.is_some());
        let masked = move |tensor: &Tensor, residual: Option<&Tensor>| {
            rows::mask(tensor, &mask.keys, (mask.scale, mask.rule()), residual, kind)
        };
        differentiable(masked(input, residual), &[Some(input), residual], move |gradient| {
            vec![Some(masked(gradient, None)), has_residual.then(|| gradient.shallow_clone())]
        })
    }
}

/// [`Mask::rule`]'s random numbers less 2^31, with a last dimension of `channels`. libtorch's integers wrap round too.
fn signed_bits(keys: &Tensor, channels: i64, site: u32) -> Tensor {
    let starts =
        Tensor::arange(channels, (Kind::Int, keys.device())) * i64::from(CHANNEL_STEP) + i64::from(site as i32);
    let mixed = MULTIPLIERS.iter().fold(keys.unsqueeze(-1).bitwise_xor_tensor(&starts), |mut x, &by| {
        let high = x.bitwise_right_shift_tensor_scalar(15).bitwise_and_((1 << 17) - 1);
        x.bitwise_xor_tensor_(&high).g_mul_scalar_(i64::from(by))
    });
    mixed.bitwise_xor(i64::from(i32::MIN))
}

/// fp32 `[tokens, channels]`, uniform from -1 to 1.
pub fn noise(channels: i64, keys: &DropoutKeys, site: u32) -> Tensor {
    signed_bits(&keys.tensor, channels, site).to_kind(Kind::Float) / f64::from(1u32 << 31)
}

#[cfg(test)]
mod tests {
    use luthier_arch::random::hash;

    use super::*;
    use crate::ops::reference::check;

    fn keys() -> DropoutKeys {
        DropoutKeys::new((0..300).map(|token| hash(&[token]) as u32).collect(), Device::Cpu)
    }

    #[test]
    fn fused_matches_plain() {
        let keys = keys();
        let dropout = Dropout { rate: 0.25, keys: &keys, site: u32::MAX - 5 };
        for has_residual in [false, true] {
            check([&[300, 77], &[300, 77]], |[x, residual], kind, fused| {
                (if fused { Dropout::fused } else { Dropout::plain })(
                    dropout,
                    &x.to_kind(kind),
                    has_residual.then_some(residual),
                )
            });
        }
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
            Dropout { rate: 0.25, keys: &keys(), site: hash(&[site]) as u32 }
                .apply(&Tensor::ones([300, 500], tch::kind::FLOAT_CPU), None)
                .eq(0)
        };
        let share = |mask: Tensor| mask.mean(Kind::Float).double_value(&[]);
        let mask = dropped(1);
        assert!((share(mask.shallow_clone()) - 0.25).abs() < 0.005);
        for other in [dropped(2), mask.roll([1], [0]), mask.roll([1], [1])] {
            assert!((share(mask.logical_and(&other)) - 0.0625).abs() < 0.003);
        }
    }
}
