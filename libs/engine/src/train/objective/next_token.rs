//! The loss on the tokens that are learned. A row's output is the sum of their losses, and it is given their count.

use anyhow::Result;
use luthier_models::Training;
use luthier_prompts::{Example, Sequence};
use luthier_recipe::Metric;
use luthier_tensors::ops::token_losses;
use tch::{Kind, Tensor};

use super::{Measured, Objective, Part, packing::hidden_states, perplexity};
use crate::model::Model;

pub struct NextToken {
    /// Each row counts alike, and not each token.
    pub by_row: bool,
}

impl Objective for NextToken {
    fn given(&self, example: &Example) -> Result<Vec<f64>> {
        Ok(vec![example.sequences.iter().map(Sequence::learned_count).sum::<usize>() as f64])
    }

    fn measure(&self, model: &Model, pass: &[Part], training: Option<Training>) -> Tensor {
        let share = |part: &Part| if self.by_row { (part.learned_in_row as f32).recip() } else { 1.0 };
        sequence_losses(model, pass, training, Some(&share))
    }

    fn loss(&self, outputs: &Tensor, given: &Tensor) -> Tensor {
        if self.by_row { (outputs / given).mean(None) } else { outputs.sum(None) / given.sum(None) }
    }

    fn score(&self, metric: Metric, rows: &[Measured]) -> Option<f64> {
        let [losses, tokens] =
            rows.iter().fold([0.0; 2], |[losses, tokens], row| [losses + row.outputs[0], tokens + row.given[0]]);
        (metric == Metric::Perplexity).then(|| perplexity(losses, tokens))
    }
}

/// f64 `[parts, sequences]`: the sum of each sequence's losses. `share` says how much a part's tokens will count,
/// where that is known beforehand.
pub fn sequence_losses(
    model: &Model,
    pass: &[Part],
    training: Option<Training>,
    share: Option<&dyn Fn(&Part) -> f32>,
) -> Tensor {
    let learned =
        |sequence: &Sequence| (1..sequence.ids.len()).filter(|&place| sequence.learned[place]).collect::<Vec<_>>();
    let (mut targets, mut owners, mut shares, mut count) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for (part, sequence) in pass.iter().flat_map(|part| part.sequences.iter().map(move |sequence| (part, sequence))) {
        targets.extend(learned(sequence).into_iter().map(|place| i64::from(sequence.ids[place])));
        owners.resize(targets.len(), count);
        shares.resize(targets.len(), share.map_or(0.0, |share| share(part)));
        count += 1;
    }
    // Each token is predicted from the one before it.
    let hidden =
        hidden_states(model, pass, training, |sequence| learned(sequence).iter().map(|place| place - 1).collect());
    let losses = token_losses(&hidden, &model.network.head, &targets, share.map(|_| &shares[..])).to_kind(Kind::Double);
    let sums = Tensor::zeros([count], (Kind::Double, losses.device()));
    sums.index_add(0, &Tensor::from_slice(&owners).to_device(losses.device()), &losses).view([pass.len() as i64, -1])
}
