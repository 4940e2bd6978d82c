//! Beam search, with Transformers' defaults: a finished answer's score is divided by its length.

use anyhow::Result;
use luthier_arch::random::uniform;

use crate::{
    generate::{Hypothesis, Step},
    sampling::{candidates, highest},
};

/// Each list has its best first.
pub struct Beams<'a> {
    pub running: Vec<Hypothesis<'a>>,
    pub finished: Vec<Hypothesis<'a>>,
    pub seed: u64,
}

struct Candidate {
    beam: usize,
    token: u32,
    score: f64,
    /// Its score; when sampling, with Gumbel noise, so that the highest are a draw without replacement.
    rank: f64,
}

impl Beams<'_> {
    /// `logits` has a row for each running hypothesis.
    pub fn advance(&mut self, logits: Vec<&mut [f32]>, step: &Step) -> Result<()> {
        let (width, length) = (step.sampling.beams, step.number as f64);
        let (mut next, mut parents) = (Vec::new(), Vec::new());
        for (place, Candidate { beam, token, score, .. }) in self.best_candidates(logits, step)?.into_iter().enumerate()
        {
            let extended = self.running[beam].extended(token, step)?;
            if extended.finish.is_some() && place < width {
                self.finished.push(Hypothesis { score: score / length, ..extended });
            } else if extended.finish.is_none() && next.len() < width {
                next.push(Hypothesis { score, ..extended });
                parents.push(beam);
            }
        }
        for (index, (hypothesis, parent)) in next.iter_mut().zip(&parents).enumerate() {
            let cache = &mut self.running[*parent].cache;
            hypothesis.cache =
                if parents[index + 1..].contains(parent) { cache.clone() } else { std::mem::take(cache) };
        }
        self.finished.sort_by(|a, b| b.score.total_cmp(&a.score));
        self.finished.truncate(width);
        let may_improve = |worst: &Hypothesis| next.iter().any(|running| running.score / length > worst.score);
        self.running = if self.finished.get(width - 1).is_none_or(may_improve) { next } else { Vec::new() };
        Ok(())
    }

    /// Enough that the beams stay full however many end here.
    fn best_candidates(&self, logits: Vec<&mut [f32]>, step: &Step) -> Result<Vec<Candidate>> {
        let (sampling, mut best) = (step.sampling, Vec::new());
        let count = sampling.beams * (1 + step.model.format.stop_ids.len());
        let better_first = |a: &Candidate, b: &Candidate| b.rank.total_cmp(&a.rank);
        for (beam, (hypothesis, scores)) in self.running.iter().zip(logits).enumerate() {
            let top = highest(scores)?;
            let log_sum = top + scores.iter().map(|logit| (logit - top).exp()).sum::<f32>().ln();
            scores.iter_mut().for_each(|score| *score -= log_sum);
            step.constrain(scores, &hypothesis.ids);
            let candidate = |token: u32, divisor: f64, noise: f64| {
                let score = hypothesis.score + f64::from(scores[token as usize]) / divisor;
                Candidate { beam, token, score, rank: score + noise }
            };
            if sampling.temperature == 0.0 {
                best.extend((0..scores.len() as u32).map(|token| candidate(token, 1.0, 0.0)));
            } else {
                let gumbel =
                    |token: u32| -(-uniform(&[self.seed, step.number as u64, beam as u64, token.into()]).ln()).ln();
                let allowed = candidates(scores, highest(scores)?, sampling).into_iter();
                best.extend(allowed.map(|(token, _)| candidate(token, sampling.temperature, gumbel(token))));
            }
            if best.len() > count {
                best.select_nth_unstable_by(count, better_first);
                best.truncate(count);
            }
        }
        best.retain(|candidate| candidate.score.is_finite());
        best.sort_by(better_first);
        Ok(best)
    }
}
