//! The training loop.

use std::time::Instant;

use anyhow::{Result, ensure};
use luthier_models::Training;
use luthier_prompts::Rows;
use luthier_protocol::{Environment, Evaluated, Event, Failure, Progress, RunFolder};
use luthier_tensors::random::{hash, hash_name};
use tch::{Kind, Tensor};

use super::{
    Interrupted,
    batches::{Order, PassLimits},
    job::Job,
    journal::Journal,
    objective::next_token_losses,
    optimizer::Optimizer,
    results::RowLosses,
    sequences::{self, RowSequence},
};
use crate::{caller::Caller, model::Model};

/// The first steps after a start compile kernels and fault in memory, and do not count towards the speed.
const UNTIMED_STEPS: usize = 3;

pub struct Trainer<'a> {
    pub(super) job: &'a Job,
    pub(super) run: &'a RunFolder,
    pub(super) caller: &'a Caller,
    pub(super) model: Model,
    pub(super) optimizer: Optimizer,
    pub(super) journal: Journal,
    pub(super) limits: PassLimits,
    pub(super) progress: Progress,
    /// The latest evaluation's step and losses, so that the final one need not repeat it.
    pub(super) evaluated: Option<(usize, RowLosses)>,
    pub(super) order: Order,
    pub(super) environment: Environment,
    /// When this process began the run, and the seconds that earlier ones had spent.
    pub(super) clock: (Instant, f64),
    pub(super) last_save: Instant,
}

impl<'a> Trainer<'a> {
    pub fn train(&mut self) -> Result<()> {
        let (steps, settings, first_step) = (self.job.schedule.steps, &self.job.recipe.training, self.progress.step);
        let mut longest_step: f64 = 0.0;
        loop {
            let (step, due) = (self.progress.step, self.due_evaluation());
            // Saved before the work that would pass the limit. A row costs less to evaluate than to train on.
            let work_ahead = longest_step * (1 + due.map_or(0, |(_, rows)| rows.div_ceil(settings.batch_size))) as f64;
            let is_timed = self.last_save.elapsed().as_secs_f64() + work_ahead >= settings.checkpoint_minutes * 60.0;
            let is_counted = step == steps || settings.checkpoint_every.is_some_and(|every| step.is_multiple_of(every));
            if step > first_step && (is_timed || is_counted) {
                self.save_checkpoint()?;
            }
            if let Some((rows, count)) = due {
                self.evaluate(rows, count)?;
            }
            if step == steps {
                return Ok(());
            }
            longest_step = longest_step.max(self.step(step >= first_step + UNTIMED_STEPS)?);
        }
    }

    /// One optimiser step; gives its seconds. Nothing changes unless it completes.
    fn step(&mut self, is_timed: bool) -> Result<f64> {
        let (start, done, settings) = (Instant::now(), self.progress.step, &self.job.recipe.training);
        let sequences = sequences::read(&self.job.train, self.order.batch(done).iter().copied())?;
        let tokens = sequences.iter().map(|sequence| sequence.ids().len() as u64).sum();
        // The whole step's count, so that passes of any size add up to the same gradient.
        let learned = sequences.iter().map(|sequence| sequence.learned().count()).sum::<usize>() as f64;

        let mut parts = Vec::new();
        for pass in self.passes(sequences) {
            self.ensure_not_stopped()?;
            let seed = |sequence: &RowSequence| {
                hash(&[settings.seed, hash_name("dropout"), done as u64, sequence.row as u64, sequence.part as u64])
            };
            let training =
                Training { dropout_seeds: &pass.iter().map(seed).collect::<Vec<_>>(), recompute: settings.recompute };
            let part = next_token_losses(&self.model, &pass, Some(training)).sum / learned;
            part.backward();
            parts.push(part.detach());
        }
        let (loss, gradient_norm) =
            (Tensor::stack(&parts, 0).sum(Kind::Double).double_value(&[]), self.optimizer.gradient_norm());
        let (step, learning_rate) = (done + 1, self.job.schedule.rate(done));
        ensure!(
            loss.is_finite() && gradient_norm.is_finite(),
            Failure::diverged(&format!("the loss or its gradient is not finite at step {step} (loss {loss})"))
        );
        self.optimizer.step(step, learning_rate, gradient_norm);

        let (seconds, progress) = (start.elapsed().as_secs_f64(), &mut self.progress);
        progress.step = step;
        progress.tokens += tokens;
        progress.loss_sum += loss;
        progress.first_loss.get_or_insert(loss);
        if is_timed {
            progress.timed_tokens += tokens;
            progress.timed_seconds += seconds;
        }
        let epoch = step as f64 / self.order.steps_per_epoch() as f64;
        self.journal.record(&Event::Step { step, epoch, loss, learning_rate, gradient_norm, tokens, seconds })?;
        Ok(seconds)
    }

    /// The validation rows and how many of them to score, if this step awaits that.
    fn due_evaluation(&self) -> Option<(&'a Rows, usize)> {
        let (validation, recipe, step) = (self.job.validation.as_ref()?, &self.job.recipe, self.progress.step);
        let is_due = match step {
            0 => recipe.evaluation.before_training,
            _ => step.is_multiple_of(validation.every) || step == self.job.schedule.steps,
        };
        let most_rows =
            recipe.evaluation.batches.map_or(usize::MAX, |batches| batches.saturating_mul(recipe.training.batch_size));
        let is_done = self.progress.latest.is_some_and(|latest| latest.step == step);
        (is_due && !is_done).then(|| (&validation.rows, validation.rows.count().min(most_rows)))
    }

    fn evaluate(&mut self, rows: &Rows, count: usize) -> Result<()> {
        let (step, losses) = (self.progress.step, self.row_losses(rows, count)?);
        let latest = Evaluated { step, loss: losses.mean() };
        self.journal.record(&Event::Evaluated { step, scores: self.scores(latest.loss) })?;
        (self.progress.latest, self.evaluated) = (Some(latest), Some((step, losses)));
        if step > 0 && self.progress.best.is_none_or(|best| latest.loss < best.loss) {
            self.progress.best = Some(latest);
            self.save_checkpoint()?;
        }
        Ok(())
    }

    pub fn save_checkpoint(&mut self) -> Result<()> {
        if self.progress.step == 0 {
            return Ok(());
        }
        let checkpoints = self.run.checkpoints();
        self.last_save = Instant::now();
        (self.progress.seconds, self.progress.events_bytes) = (self.seconds(), self.journal.sync()?);
        checkpoints.save(&self.progress, &self.environment, |folder| self.optimizer.save(folder))?;
        checkpoints.prune(self.job.recipe.training.keep_checkpoints, self.progress.best.map(|best| best.step))?;
        self.journal.record(&Event::Checkpoint { step: self.progress.step })?;
        self.caller.hold_still()
    }

    pub(super) fn passes(&self, sequences: Vec<RowSequence>) -> Vec<Vec<RowSequence>> {
        self.limits.pack(sequences, |sequence| sequence.ids().len())
    }

    pub(super) fn ensure_not_stopped(&self) -> Result<()> {
        ensure!(!self.caller.wants_stop(), Interrupted);
        Ok(())
    }

    pub(super) fn seconds(&self) -> f64 {
        self.clock.0.elapsed().as_secs_f64() + self.clock.1
    }
}
