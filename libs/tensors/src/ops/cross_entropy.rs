//! The output head and its loss together, a run of tokens at a time, so that all the logits never exist at once.

use tch::{Kind, Tensor};

use super::{is_fused, linear::product};
use crate::{
    autograd::{differentiable, needs_gradient},
    cpu::rows,
};

pub struct Losses {
    /// Differentiable.
    pub sum: Tensor,
    /// One for each token.
    pub each: Tensor,
}

/// `hidden` is `[tokens, width]` and `head` is `[vocabulary, width]`.
pub fn cross_entropy(hidden: &Tensor, head: &Tensor, targets: &[i64]) -> Losses {
    let runs = (targets.len() * head.size()[0] as usize).div_ceil(luthier_arch::most_logits(hidden.device().is_cuda()));
    in_runs(&hidden.contiguous(), head, targets, targets.len().div_ceil(runs), is_fused(hidden))
}

/// The gradients are taken at once, while each run's logits are at hand, and only scaled in the backward pass.
fn in_runs(hidden: &Tensor, head: &Tensor, targets: &[i64], run: usize, fused: bool) -> Losses {
    let (for_hidden, for_head, kind) = (needs_gradient(hidden), needs_gradient(head), hidden.kind());
    let guard = tch::no_grad_guard();
    let weight = head.to_kind(kind);
    let (mut losses, mut d_hidden, mut d_head) = (Vec::new(), Vec::new(), None);
    for (tokens, targets) in hidden.split(run as i64, 0).iter().zip(targets.chunks(run)) {
        let softmax_loss = if fused { rows::cross_entropy } else { plain_softmax_loss };
        let [loss, d_logits] = softmax_loss(&product(tokens, &weight.tr(), None), targets, kind);
        losses.push(loss);
        d_hidden.extend(for_hidden.then(|| product(&d_logits, &weight, None)));
        d_head = for_head.then(|| product(&d_logits.tr(), tokens, d_head.as_ref()));
    }
    let each = Tensor::cat(&losses, 0);
    drop(guard);
    let sum = differentiable(each.sum(Kind::Float), &[Some(hidden), Some(head)], move |gradient| {
        vec![
            for_hidden.then(|| (Tensor::cat(&d_hidden, 0) * gradient).to_kind(kind)),
            d_head.map(|mut d_head: Tensor| d_head.g_mul_(gradient)),
        ]
    });
    Losses { sum, each }
}

fn plain_softmax_loss(logits: &Tensor, targets: &[i64], kind: Kind) -> [Tensor; 2] {
    let targets = Tensor::from_slice(targets).to_device(logits.device()).unsqueeze(1);
    let mut log_probabilities = logits.log_softmax(-1, Kind::Float);
    let chosen = log_probabilities.gather(1, &targets, false);
    let gradient = log_probabilities.exp_().scatter_(1, &targets, &chosen.expm1());
    [chosen.squeeze_dim(1).neg(), gradient.to_kind(kind)]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ops::reference::{cases, check, size};

    proptest! {
        #![proptest_config(cases(30))]

        #[test]
        fn both_forms_match_libtorch(tokens in 1..90i64, width in 1..70i64, vocabulary in size(), run in 1..100usize, fused_softmax: bool) {
            let targets: Vec<_> = (0..tokens).map(|token| token * 31 % vocabulary).collect();
            check([&[tokens, width], &[vocabulary, width]], |[hidden, head], kind, fused| match fused {
                true => in_runs(&hidden.to_kind(kind), head, &targets, run, fused_softmax).sum,
                false => hidden.matmul(&head.tr()).cross_entropy_for_logits(&Tensor::from_slice(&targets)) * tokens,
            });
        }
    }
}
