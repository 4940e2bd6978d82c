//! What shows how a model is coming along, beside its scores: an estimate of its training loss, and samples of text.

use anyhow::Result;
use luthier_arch::random::hash;
use luthier_prompts::Rows;
use luthier_protocol::{Event, Sampling};

use super::trainer::Trainer;
use crate::generate::generate;

/// For a recipe that answers greedily, which makes a young model repeat itself. It is nanoGPT's.
const TEMPERATURE: f64 = 0.8;
const OPENING_TOKENS: usize = 8;

impl Trainer<'_> {
    /// Without dropout, on about `count` rows that are spread over the training data.
    pub(super) fn estimate_train_loss(&self, count: usize) -> Result<f64> {
        let rows = &self.job.train;
        let count = count.min(rows.count());
        let chosen: Vec<_> = (0..count).map(|place| place * rows.count() / count).collect();
        Ok(self.loss(&self.measure_rows(rows, &chosen)?))
    }

    pub(super) fn samples(&self, rows: &Rows, step: usize) -> Result<Vec<Event>> {
        let (settings, format, usual) = (&self.job.recipe.evaluation, &self.model.format, self.sampling());
        let count = settings.samples.unwrap_or(0);
        let sample = |number: usize| {
            let prompt = match &self.job.sample_prompt {
                Some(prompt) => prompt.clone(),
                None => {
                    self.question(rows, number * rows.count() / count)?.0.into_iter().take(OPENING_TOKENS).collect()
                }
            };
            let temperature = if usual.temperature > 0.0 { usual.temperature } else { TEMPERATURE };
            let sampling = Sampling { temperature, seed: hash(&[usual.seed, number as u64]), ..usual.clone() };
            let text = generate(&self.model, &[&prompt], &sampling, self.caller, |_| {})?.remove(0).text;
            self.ensure_not_stopped()?;
            Ok(Event::Sample { step, prompt: format.decode(&prompt)?, text })
        };
        (0..count).map(sample).collect()
    }
}
