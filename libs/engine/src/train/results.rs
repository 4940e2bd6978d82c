//! Evaluation, and what a run leaves: `model/`, `predictions.jsonl` and `summary.json`.

use anyhow::{Context, Result, ensure};
use luthier_arch::Footprint;
use luthier_prompts::{Rows, Sequence};
use luthier_protocol::{Checkpoint, Event, Failure, Prediction, Sampling, Scores, Status, Summary, atomic};
use luthier_recipe::{Keep, Metric, Task};
use luthier_weights::FloatType;

use super::{objective::next_token_losses, sequences, trainer::Trainer};
use crate::generate::generate;

/// Rows packed together for evaluation, and answers generated together.
const ROWS_AT_A_TIME: usize = 256;
const ANSWERS_AT_A_TIME: usize = 16;

/// For each row, the sum of its losses and their number.
pub struct RowLosses(Vec<(f64, usize)>);

impl RowLosses {
    /// Over all learned tokens.
    pub fn mean(&self) -> f64 {
        self.0.iter().map(|(sum, _)| sum).sum::<f64>() / self.0.iter().map(|(_, count)| count).sum::<usize>() as f64
    }
}

impl Trainer<'_> {
    pub(super) fn row_losses(&self, from: &Rows, count: usize) -> Result<RowLosses> {
        let mut rows = vec![(0.0, 0); count];
        for first in (0..rows.len()).step_by(ROWS_AT_A_TIME) {
            for pass in self.passes(sequences::read(from, first..count.min(first + ROWS_AT_A_TIME))?) {
                self.ensure_not_stopped()?;
                let losses = Vec::<f64>::try_from(tch::no_grad(|| next_token_losses(&self.model, &pass, None).each))?;
                let owners = pass.iter().flat_map(|sequence| sequence.learned().map(|_| sequence.row));
                for (row, loss) in owners.zip(losses) {
                    rows[row] = (rows[row].0 + loss, rows[row].1 + 1);
                }
            }
        }
        let losses = RowLosses(rows);
        ensure!(
            losses.mean().is_finite(),
            Failure::diverged(&format!("the validation loss is not finite at step {}", self.progress.step))
        );
        Ok(losses)
    }

    pub(super) fn scores(&self, loss: f64) -> Scores {
        let score = |metric: &Metric| match metric {
            Metric::Loss => ("loss".into(), loss),
            // JSON has no infinity.
            Metric::Perplexity => ("perplexity".into(), loss.exp().min(f64::MAX)),
        };
        [Metric::Loss].iter().chain(&self.job.recipe.evaluation.metrics).map(score).collect()
    }

    /// Saves and scores the weights that the recipe keeps.
    pub fn write_results(&mut self) -> Result<Summary> {
        let (job, last) = (self.job, self.progress.step);
        let kept_step =
            self.progress.best.filter(|_| job.recipe.training.keep == Keep::Best).map_or(last, |best| best.step);
        if kept_step != last {
            let best = self.run.checkpoints().open(kept_step, &[Checkpoint::WEIGHTS]);
            self.optimizer
                .restore_weights(&best.context("cannot use the best checkpoint")?.folder.join(Checkpoint::WEIGHTS))?;
        }
        self.write_model()?;

        let mut scores = None;
        if let Some(rows) = job.validation.as_ref().map(|validation| &validation.rows) {
            let losses = match self.evaluated.take() {
                Some((step, losses)) if step == kept_step && losses.0.len() == rows.count() => losses,
                _ => self.row_losses(rows, rows.count())?,
            };
            self.write_predictions(rows, &losses)?;
            scores = Some(self.scores(losses.mean()));
        } else {
            self.run.write_predictions(std::iter::empty())?;
        }
        Ok(Summary { validation: scores, kept_step: Some(kept_step), ..self.summary(Status::Succeeded) })
    }

    /// Saves, and leaves the model as it stands for the user to try.
    pub fn pause(&mut self) -> Result<Summary> {
        let step = self.progress.step;
        if step == 0 {
            return Ok(self.summary(Status::Paused));
        }
        self.save_checkpoint()?;
        self.write_model()?;
        Ok(Summary { kept_step: Some(step), ..self.summary(Status::Paused) })
    }

    fn write_model(&self) -> Result<()> {
        let job = self.job;
        if self.run.model().exists() {
            atomic::remove_folder(&self.run.model())?;
        }
        atomic::write_folder(&self.run.model(), |folder| {
            self.model.format.save(folder, job.base.config.context)?;
            match &job.adapter {
                Some(adapter) => {
                    adapter.save(folder, &job.base, |layout, out| self.optimizer.write_weight(layout, out))
                }
                None => {
                    job.base.save_as(folder, FloatType::Fp32, |layout, out| self.optimizer.write_weight(layout, out))
                }
            }
        })
    }

    /// A row's last prompt and its answer; of plain text, its first half and the rest.
    fn question(&self, rows: &Rows, row: usize) -> Result<(Vec<u32>, String)> {
        let mut example = rows.get(row)?;
        let Sequence { mut ids, learned } = example.sequences.pop().unwrap_or_default();
        if self.job.recipe.task == Task::Text {
            example.answer = self.model.format.decode(&ids.split_off(ids.len() / 2))?;
        } else {
            ids.truncate(learned.iter().rposition(|is_learned| !is_learned).map_or(0, |place| place + 1));
        }
        Ok((ids, example.answer))
    }

    fn write_predictions(&self, rows: &Rows, losses: &RowLosses) -> Result<()> {
        let settings = &self.job.recipe.evaluation;
        let prompts = (0..rows.count().min(settings.predictions))
            .map(|row| Ok(self.question(rows, row)?.0))
            .collect::<Result<Vec<_>>>()?;
        if !prompts.is_empty() {
            self.journal.record(&Event::Note {
                message: format!("answering {} validation rows for predictions.jsonl", prompts.len()),
            })?;
        }
        let sampling = Sampling { max_new_tokens: settings.max_new_tokens, ..Sampling::default() };
        let mut answers = Vec::new();
        // The caches get the memory that a pass's activations had.
        let Footprint { token_bytes, cache_token_bytes, .. } = self.job.budget.footprint;
        let longest = prompts.iter().map(Vec::len).max().unwrap_or(0).saturating_add(settings.max_new_tokens);
        let fitting = self.limits.tokens * (token_bytes / cache_token_bytes) as usize / longest;
        for group in prompts.chunks(fitting.clamp(1, ANSWERS_AT_A_TIME)) {
            answers.extend(generate(
                &self.model,
                &group.iter().map(Vec::as_slice).collect::<Vec<_>>(),
                &sampling,
                self.caller,
                |_| {},
            )?);
            self.ensure_not_stopped()?;
        }
        let prediction = |(row, &(sum, count)): (usize, &(f64, usize))| {
            let (prompt, target) = self.question(rows, row)?;
            Ok(Prediction {
                input: self.model.format.decode(&prompt)?,
                target,
                prediction: answers.get(row).map(|answer| answer.text.clone()),
                scores: self.scores(sum / count as f64),
            })
        };
        self.run.write_predictions(losses.0.iter().enumerate().map(prediction))
    }

    pub fn summary(&self, status: Status) -> Summary {
        let progress = &self.progress;
        Summary {
            status,
            steps: progress.step,
            tokens: progress.tokens,
            tokens_per_second: (progress.timed_tokens > 0)
                .then(|| progress.timed_tokens as f64 / progress.timed_seconds),
            seconds: self.seconds(),
            peak_rss_mib: luthier_tensors::peak_rss_mib(),
            first_loss: progress.first_loss,
            train_loss: (progress.step > 0).then(|| progress.loss_sum / progress.step as f64),
            validation: None,
            kept_step: None,
            error: None,
        }
    }

    pub fn close(&self, summary: &Summary) -> Result<()> {
        self.journal.record_quietly(&Event::Finished(summary.clone()))?;
        self.run.write_summary(summary)
    }
}
