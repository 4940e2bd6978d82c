//! Norms, rotary positions and activations.

use luthier_arch::Activation;
use tch::{Kind, Tensor};

use super::is_fused;
use crate::{
    autograd::{differentiable, needs_gradient},
    cpu::{activations, norms, rows},
    device,
};

/// Over the last dimension, computed in fp32: a layer norm where it has a bias, else an RMS norm.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    /// These two are fp32.
    pub gain: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub epsilon: f64,
    /// Of the result.
    pub kind: Kind,
}

impl Norm<'_> {
    pub fn apply(self, input: &Tensor) -> Tensor {
        if device::is_fused(input.device(), self.kind) { self.fused(&input.contiguous()) } else { self.plain(input) }
    }

    fn plain(self, input: &Tensor) -> Tensor {
        let (Self { gain, bias, epsilon, kind }, input) = (self, input.to_kind(Kind::Float));
        match bias {
            Some(_) => input.layer_norm(gain.size(), Some(gain), bias, epsilon, false).to_kind(kind),
            None => input.rms_norm(gain.size(), Some(gain), epsilon).to_kind(kind),
        }
    }

    fn fused(self, input: &Tensor) -> Tensor {
        let (inputs, epsilon, is_centred) =
            ([Some(input), Some(self.gain), self.bias], self.epsilon as f32, self.bias.is_some());
        let ([x, gain], wanted) =
            ([input, self.gain].map(Tensor::shallow_clone), inputs.map(|input| input.is_some_and(needs_gradient)));
        differentiable(norms::forward(input, self.gain, self.bias, epsilon, self.kind), &inputs, move |gradient| {
            let [d_input, terms] = norms::backward(&x, &gain, is_centred, epsilon, gradient);
            let sum = |part: usize| {
                wanted[part].then(|| terms.select(1, part as i64 - 1).sum_dim_intlist(0, false, Kind::Float))
            };
            vec![wanted[0].then_some(d_input), sum(1), sum(2)]
        })
    }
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

/// `activation(input)`, times any `up`.
pub fn activate(activation: Activation, input: &Tensor, up: Option<&Tensor>) -> Tensor {
    (if is_fused(input) { fused_activation } else { plain_activation })(activation, input, up)
}

fn plain_activation(activation: Activation, input: &Tensor, up: Option<&Tensor>) -> Tensor {
    let activated = match activation {
        Activation::Silu => input.silu(),
        Activation::Gelu => input.gelu("none"),
        Activation::GeluTanh => input.gelu("tanh"),
        Activation::Relu => input.relu(),
    };
    up.into_iter().fold(activated, |gate, up| gate * up)
}

fn fused_activation(activation: Activation, input: &Tensor, up: Option<&Tensor>) -> Tensor {
    let (input, up) = (input.contiguous(), up.map(Tensor::contiguous));
    let (inputs, saved) =
        ([Some(&input), up.as_ref()], (input.shallow_clone(), up.as_ref().map(Tensor::shallow_clone)));
    differentiable(activations::forward(activation, &input, up.as_ref()), &inputs, move |gradient| {
        let mut gradients = activations::backward(activation, &saved.0, saved.1.as_ref(), gradient).into_iter();
        vec![gradients.next(), gradients.next()]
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
        fn norms_match_plain(rows in size(), width in size(), narrow_input: bool, has_bias: bool) {
            check([&[rows, width], &[width], &[width]], |[x, gain, bias], kind, fused| {
                let (norm, x) = (Norm { gain, bias: has_bias.then_some(bias), epsilon: 1e-2, kind }, x.to_kind(if narrow_input { kind } else { Kind::Float }));
                if fused { norm.fused(&x) } else { norm.plain(&x) }
            });
        }

        #[test]
        fn rotation_matches_plain(tokens in size(), heads in 1..4i64, half in 1..40i64) {
            let rotation = Rotation::new(&Tensor::arange(tokens, tch::kind::INT64_CPU), &noise(&[half], 5), 1.1);
            check([&[tokens, heads, 2 * half]], |[x], kind, fused| if fused { rotation.fused(&x.to_kind(kind)) } else { rotation.plain(x) });
        }

        #[test]
        fn activations_match_plain(rows in 1..40i64, width in size(), spread in prop::sample::select(&[1, 8, 128][..]), is_gated: bool) {
            for activation in [Activation::Silu, Activation::Gelu, Activation::GeluTanh, Activation::Relu] {
                check([&[rows, width], &[rows, width]], |[gate, up], kind, fused| {
                    let form = if fused { fused_activation } else { plain_activation };
                    form(activation, &(gate * spread).to_kind(kind), is_gated.then_some(&up.to_kind(kind)))
                });
            }
        }
    }
}
