//! The output head and its loss together, a run of tokens at a time, so that all the logits never exist at once.

use tch::{Kind, Tensor};

use super::{is_fused, linear::product};
use crate::{
    autograd::{differentiable, needs_gradient},
    cpu::rows,
};

pub struct Head {
    /// `[vocabulary, width]`
    pub weight: Tensor,
    /// fp32, and never trained.
    pub bias: Option<Tensor>,
    /// Logits pass through `cap * tanh(logit / cap)`.
    pub cap: Option<f64>,
}

impl Head {
    fn with_weight(&self, weight: Tensor) -> Self {
        Self { weight, bias: self.bias.as_ref().map(Tensor::shallow_clone), cap: self.cap }
    }

    /// fp32 `[tokens, vocabulary]`, outside autograd.
    pub fn logits(&self, hidden: &Tensor) -> Tensor {
        let _guard = tch::no_grad_guard();
        let mut logits = product(hidden, &self.weight.to_kind(hidden.kind()).tr(), None);
        self.bias.iter().for_each(|bias| logits += bias);
        self.cap.into_iter().fold(logits, |mut logits, cap| logits.g_div_scalar_(cap).tanh_().g_mul_scalar_(cap))
    }
}

/// Each token's cross-entropy, from `[tokens, width]`. Where the caller knows the `shares` in which they will count,
/// a trained head's gradient is taken at once; otherwise the backward pass computes the logits again.
pub fn token_losses(hidden: &Tensor, head: &Head, targets: &[i64], shares: Option<&[f32]>) -> Tensor {
    let runs =
        (targets.len() * head.weight.size()[0] as usize).div_ceil(luthier_arch::most_logits(hidden.device().is_cuda()));
    let head = head.with_weight(head.weight.shallow_clone());
    Runs {
        hidden: hidden.contiguous(),
        head,
        targets: targets.into(),
        length: targets.len().div_ceil(runs),
        fused: is_fused(hidden),
    }
    .losses(shares)
}

struct Runs {
    hidden: Tensor,
    head: Head,
    targets: Vec<i64>,
    length: usize,
    fused: bool,
}

impl Runs {
    fn losses(self, shares: Option<&[f32]>) -> Tensor {
        let inputs = [&self.hidden, &self.head.weight].map(Tensor::shallow_clone);
        let [for_hidden, for_head] = inputs.each_ref().map(needs_gradient);
        let shares =
            shares.filter(|_| for_head).map(|shares| Tensor::from_slice(shares).to_device(self.hidden.device()));
        let is_late = for_head && shares.is_none();
        let (losses, early) = self.run(for_hidden && !is_late, shares.as_ref());
        differentiable(losses, &inputs.each_ref().map(Some), move |gradient| {
            let shares =
                shares.unwrap_or_else(|| gradient / gradient.abs().max().clamp_min(f64::from(f32::MIN_POSITIVE)));
            let [d_hidden, d_head] = if is_late { self.run(for_hidden, Some(&shares)).1 } else { early };
            let factor = gradient.dot(&shares) / shares.dot(&shares).clamp_min(f64::from(f32::MIN_POSITIVE));
            vec![
                d_hidden.map(|d_hidden| (d_hidden * gradient.unsqueeze(1)).to_kind(self.hidden.kind())),
                d_head.map(|mut d_head| d_head.g_mul_(&factor)),
            ]
        })
    }

    /// The losses, each one's gradient for its own token, and with `shares` the head's gradient for their weighted sum.
    fn run(&self, for_hidden: bool, shares: Option<&Tensor>) -> (Tensor, [Option<Tensor>; 2]) {
        let (_guard, kind) = (tch::no_grad_guard(), self.hidden.kind());
        let head = self.head.with_weight(self.head.weight.to_kind(kind));
        let weighted =
            shares.map(|shares| (&self.hidden * shares.unsqueeze(1)).to_kind(kind).split(self.length as i64, 0));
        let softmax_loss = if self.fused { rows::cross_entropy } else { plain_softmax_loss };
        let (mut losses, mut d_hidden, mut d_head) = (Vec::new(), Vec::new(), None);
        for (run, (tokens, targets)) in
            self.hidden.split(self.length as i64, 0).iter().zip(self.targets.chunks(self.length)).enumerate()
        {
            let mut logits = head.logits(tokens);
            let [loss, mut d_logits] = softmax_loss(&logits, targets, kind);
            if let Some(cap) = head.cap {
                d_logits *= logits.square_().g_mul_scalar_(-cap.powi(-2)).g_add_scalar_(1.0);
            }
            losses.push(loss);
            d_hidden.extend(for_hidden.then(|| product(&d_logits, &head.weight, None)));
            d_head = weighted.as_ref().map(|weighted| product(&d_logits.tr(), &weighted[run], d_head.as_ref()));
        }
        (Tensor::cat(&losses, 0), [for_hidden.then(|| Tensor::cat(&d_hidden, 0)), d_head])
    }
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
    use tch::Reduction;

    use super::*;
    use crate::ops::reference::{cases, check, size};

    proptest! {
        #![proptest_config(cases(40))]

        #[test]
        fn every_form_matches_libtorch(
            (tokens, width, vocabulary, length) in (1..90i64, 1..70i64, size(), 1..100usize),
            (fused_softmax, knows_shares, cap) in (any::<bool>(), any::<bool>(), prop::option::of(1.0..5.0)),
        ) {
            let targets: Vec<_> = (0..tokens).map(|token| token * 31 % vocabulary).collect();
            let shares: Vec<_> = (0..tokens).map(|token| [1.0, 0.25, 0.5][token as usize % 3]).collect();
            check([&[tokens, width], &[vocabulary, width]], |[hidden, weight], kind, fused| {
                let each = if fused {
                    let head = Head { weight: weight.shallow_clone(), bias: None, cap };
                    Runs { hidden: hidden.to_kind(kind), head, targets: targets.clone(), length, fused: fused_softmax }
                        .losses(knows_shares.then_some(&shares))
                } else {
                    let logits = cap.into_iter().fold(hidden.matmul(&weight.tr()), |logits, cap| (logits / cap).tanh() * cap);
                    logits.cross_entropy_loss::<Tensor>(&Tensor::from_slice(&targets), None, Reduction::None, -100, 0.0)
                };
                each.dot(&Tensor::from_slice(&shares))
            });
        }
    }
}
