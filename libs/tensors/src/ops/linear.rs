//! A linear layer, with its low-rank adapter and the residual that it adds to.

use tch::{Kind, Tensor};

use super::{Weight, is_fused};
use crate::{
    autograd::{differentiable, needs_gradient},
    cpu::matmul::{Finish, matmul},
};

#[derive(Clone, Copy)]
pub struct Linear<'a> {
    pub weight: &'a Weight,
    pub bias: Option<&'a Tensor>,
    pub adapter: Option<LowRank<'a>>,
    /// fp32, added to the result, which is then fp32 too.
    pub residual: Option<&'a Tensor>,
}

#[derive(Clone, Copy)]
pub struct LowRank<'a> {
    /// `[rank, inputs]`
    pub a: &'a Tensor,
    /// `[outputs, rank]`
    pub b: &'a Tensor,
    pub scale: f64,
    /// The adapter's own input, where dropout makes that differ from the layer's.
    pub input: Option<&'a Tensor>,
}

impl Linear<'_> {
    /// `input` is `[tokens, inputs]`.
    pub fn apply(self, input: &Tensor) -> Tensor {
        if is_fused(input) { self.fused(&input.contiguous()) } else { self.plain(input) }
    }

    fn plain(self, input: &Tensor) -> Tensor {
        let kind = input.kind();
        let product = || input.linear(&self.weight.values(kind), self.bias.map(|bias| bias.to_kind(kind)));
        let mut output = if self.weight.dense().is_some() {
            product()
        } else {
            // Autograd would keep the dequantised weight.
            let (weight, for_bias) = (self.weight.clone(), self.bias.is_some_and(needs_gradient));
            differentiable(tch::no_grad(product), &[Some(input), self.bias], move |gradient| {
                vec![
                    Some(gradient.matmul(&weight.values(kind))),
                    for_bias.then(|| gradient.sum_dim_intlist(0, false, Kind::Float)),
                ]
            })
        };
        if let Some(LowRank { a, b, scale, input: dropped }) = self.adapter {
            let inner = dropped.unwrap_or(input).matmul(&a.to_kind(kind).tr()) * scale;
            output = output.addmm(&inner, &b.to_kind(kind).tr());
        }
        match self.residual {
            Some(residual) => residual + output,
            None => output,
        }
    }

    fn fused(self, input: &Tensor) -> Tensor {
        let Self { weight, bias, adapter, residual } = self;
        let (a, b, dropped) =
            (adapter.map(|lora| lora.a), adapter.map(|lora| lora.b), adapter.and_then(|lora| lora.input));
        let inputs = [Some(input), weight.dense(), bias, residual, a, b, dropped];
        let [for_input, for_weight, for_bias, for_residual, for_a, for_b, for_dropped] =
            inputs.map(|input| input.is_some_and(needs_gradient));
        let kind = input.kind();
        let scale = adapter.map_or(1.0, |lora| lora.scale as f32);
        let scaled = move || Finish { scale, ..Finish::new(kind) };

        let guard = tch::no_grad_guard();
        let lora = adapter.map(|LowRank { a, b, .. }| {
            let (a, source) = (a.to_kind(kind), dropped.unwrap_or(input).contiguous());
            let inner = matmul(&[[&source, &a.tr()]], &scaled());
            SavedAdapter { a, b_t: b.to_kind(kind).tr(), source, inner }
        });
        let (weight_t, bias) = (weight.values(kind).tr(), bias.map(|bias| bias.to_kind(Kind::Float)));
        let terms: Vec<_> =
            [[input, &weight_t]].into_iter().chain(lora.iter().map(|lora| [&lora.inner, &lora.b_t])).collect();
        let finish = Finish { bias: bias.as_ref(), residual, ..Finish::new(residual.map_or(kind, Tensor::kind)) };
        let output = matmul(&terms, &finish);
        drop(guard);

        // The weight is converted again in the backward pass, so that a model is never held twice.
        let (weight, input, shares_input) =
            (weight.clone(), for_weight.then(|| input.shallow_clone()), dropped.is_none());
        differentiable(output, &inputs, move |gradient| {
            let (dy, fp32) = (gradient.to_kind(kind), Finish::new(Kind::Float));
            let lora = lora.map(|lora| (matmul(&[[&dy, &lora.b_t.tr()]], &scaled()), lora));
            let through_lora = lora.as_ref().map(|(d_inner, lora)| [d_inner, &lora.a]);
            let d_input = for_input.then(|| {
                let weight = weight.values(kind);
                let terms: Vec<_> = [[&dy, &weight]].into_iter().chain(through_lora.filter(|_| shares_input)).collect();
                matmul(&terms, &Finish::new(kind))
            });
            let d_weight = input.map(|x| {
                let [left, right] = if weight.is_transposed() { [&x, &dy] } else { [&dy, &x] };
                matmul(&[[&left.tr(), right]], &fp32)
            });
            vec![
                d_input,
                d_weight,
                for_bias.then(|| gradient.sum_dim_intlist(0, false, Kind::Float)),
                for_residual.then(|| gradient.shallow_clone()),
                lora.as_ref().filter(|_| for_a).map(|(d_inner, lora)| matmul(&[[&d_inner.tr(), &lora.source]], &fp32)),
                lora.as_ref().filter(|_| for_b).map(|(_, lora)| matmul(&[[&dy.tr(), &lora.inner]], &fp32)),
                through_lora.filter(|_| for_dropped).map(|term| matmul(&[term], &Finish::new(kind))),
            ]
        })
    }
}

struct SavedAdapter {
    a: Tensor,
    b_t: Tensor,
    source: Tensor,
    /// `scale * source * aᵀ`
    inner: Tensor,
}

/// `left * right + sum` in fp32. Autograd must be off.
pub(super) fn product(left: &Tensor, right: &Tensor, sum: Option<&Tensor>) -> Tensor {
    match sum {
        _ if is_fused(left) => matmul(&[[left, right]], &Finish { residual: sum, ..Finish::new(Kind::Float) }),
        Some(sum) => sum + left.matmul(right),
        None => left.matmul(right).to_kind(Kind::Float),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ops::reference::{cases, check, size};

    proptest! {
        #![proptest_config(cases(150))]

        #[test]
        fn fused_matches_plain(tokens in size(), inputs in size(), outputs in size(), rank in 1..20i64, options: [bool; 5]) {
            let [has_bias, has_adapter, has_residual, has_dropout, transposed] = options;
            let weight = if transposed { [inputs, outputs] } else { [outputs, inputs] };
            let shapes: [&[i64]; 7] = [&[tokens, inputs], &weight, &[outputs], &[tokens, outputs], &[rank, inputs], &[outputs, rank], &[tokens, inputs]];
            check(shapes, |[x, weight, bias, residual, a, b, dropped], kind, fused| {
                let (x, dropped, weight) = (x.to_kind(kind), dropped.to_kind(kind), Weight::new(weight.shallow_clone(), transposed));
                let adapter = has_adapter.then_some(LowRank { a, b, scale: 0.3, input: has_dropout.then_some(&dropped) });
                let layer = Linear { weight: &weight, bias: has_bias.then_some(bias), adapter, residual: has_residual.then_some(residual) };
                if fused { layer.fused(&x) } else { layer.plain(&x) }
            });
        }
    }
}
