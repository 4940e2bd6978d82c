//! Norms, rotary positions and the gated activation.

use tch::{Kind, Tensor};

use super::is_fused;
use crate::{
    autograd::{differentiable, needs_gradient},
    cpu::rows,
    device,
};

/// Over the last dimension, computed in fp32 and returned as `kind`.
pub fn rms_norm(input: &Tensor, weight: &Tensor, epsilon: f64, kind: Kind) -> Tensor {
    let form = if device::is_fused(input.device(), kind) { fused_rms_norm } else { plain_rms_norm };
    form(&input.contiguous(), &weight.to_kind(Kind::Float), epsilon, kind)
}

fn plain_rms_norm(input: &Tensor, weight: &Tensor, epsilon: f64, kind: Kind) -> Tensor {
    input.to_kind(Kind::Float).rms_norm(weight.size(), Some(weight), epsilon).to_kind(kind)
}

fn fused_rms_norm(input: &Tensor, weight: &Tensor, epsilon: f64, kind: Kind) -> Tensor {
    let (x, gain, epsilon) = (input.shallow_clone(), weight.shallow_clone(), epsilon as f32);
    let (for_input, for_weight) = (needs_gradient(input), needs_gradient(weight));
    differentiable(rows::rms_norm(input, weight, epsilon, kind), &[Some(input), Some(weight)], move |gradient| {
        vec![
            for_input.then(|| rows::rms_norm_backward(&x, &gain, epsilon, gradient)),
            for_weight.then(|| rows::rms_norm_weight_gradient(&x, epsilon, gradient)),
        ]
    })
}

/// The rotary angles of a pass's tokens. Channel `i` of a head turns with channel `i + pairs`.
pub struct Rotation {
    /// `[tokens, pairs]`, fp32.
    cos: Tensor,
    sin: Tensor,
}

impl Rotation {
    pub fn new(positions: &Tensor, frequencies: &Tensor, amplitude: f64) -> Self {
        let angles = positions.to_kind(Kind::Float).outer(frequencies);
        Self { cos: angles.cos() * amplitude, sin: angles.sin() * amplitude }
    }

    /// `input` is `[tokens, heads, width]`. Channels past the pairs stay as they are.
    pub fn apply(&self, input: &Tensor) -> Tensor {
        let turned = 2 * self.cos.size()[1];
        if let still @ 1.. = input.size()[2] - turned {
            let parts = input.split_with_sizes([turned, still], -1);
            return Tensor::cat(&[&self.apply(&parts[0]), &parts[1]], -1);
        }
        if is_fused(input) { self.fused(&input.contiguous()) } else { self.plain(input) }
    }

    fn plain(&self, input: &Tensor) -> Tensor {
        let widened =
            |first: &Tensor, second: &Tensor| Tensor::cat(&[first, second], -1).unsqueeze(1).to_kind(input.kind());
        let swapped = input.roll([self.cos.size()[1]], [-1]);
        (input * widened(&self.cos, &self.cos)).addcmul(&swapped, &widened(&self.sin.neg(), &self.sin))
    }

    fn fused(&self, input: &Tensor) -> Tensor {
        let (cos, sin) = (self.cos.shallow_clone(), self.sin.shallow_clone());
        let output = tch::no_grad(|| rows::rotate(input, &cos, &sin, 1.0));
        differentiable(output, &[Some(input)], move |gradient| vec![Some(rows::rotate(gradient, &cos, &sin, -1.0))])
    }
}

/// `silu(gate) * up`
pub fn swiglu(gate: &Tensor, up: &Tensor) -> Tensor {
    if is_fused(gate) { fused_swiglu(&gate.contiguous(), &up.contiguous()) } else { gate.silu() * up }
}

fn fused_swiglu(gate: &Tensor, up: &Tensor) -> Tensor {
    let saved = [gate, up].map(Tensor::shallow_clone);
    differentiable(rows::swiglu(gate, up), &[Some(gate), Some(up)], move |gradient| {
        rows::swiglu_backward(&saved[0], &saved[1], gradient).map(Some).into()
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ops::reference::{cases, check, noise, size};

    proptest! {
        #![proptest_config(cases(25))]

        #[test]
        fn rms_norm_matches_plain(rows in size(), width in size(), narrow_input: bool) {
            check([&[rows, width], &[width]], |[x, weight], kind, fused| {
                let form = if fused { fused_rms_norm } else { plain_rms_norm };
                form(&x.to_kind(if narrow_input { kind } else { Kind::Float }), weight, 1e-2, kind)
            });
        }

        #[test]
        fn rotation_matches_plain(tokens in size(), heads in 1..4i64, half in 1..40i64) {
            let rotation = Rotation::new(&Tensor::arange(tokens, tch::kind::INT64_CPU), &noise(&[half], 5), 1.1);
            check([&[tokens, heads, 2 * half]], |[x], kind, fused| if fused { rotation.fused(&x.to_kind(kind)) } else { rotation.plain(x) });
        }

        #[test]
        fn swiglu_matches_plain(rows in size(), width in size(), spread in prop::sample::select(&[1, 8, 128][..])) {
            check([&[rows, width], &[rows, width]], |[gate, up], kind, fused| {
                let gate = gate * spread;
                if fused { fused_swiglu(&gate.to_kind(kind), &up.to_kind(kind)) } else { gate.silu() * up }
            });
        }
    }
}
