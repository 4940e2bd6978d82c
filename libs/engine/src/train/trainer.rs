//! The training loop.

use std::time::Instant;

use anyhow::{Result, ensure};
use luthier_models::Training;
use luthier_prompts::Rows;
use luthier_protocol::{Environment, Evaluated, Event, Failure, Progress, RunFolder};
use luthier_recipe::{Metric, Precision};

use super::{
    Interrupted,
    batches::{Order, PassLimits},
    energy::Meter,
    evaluation::Evaluation,
    job::Job,
    journal::Journal,
    objective::{Measured, Objective},
    optimizer::Optimizer,
    passes::Batch,
    reference::Reference,
};
use crate::{caller::Caller, hardware::Hardware, model::Model};

/// In fp16 the loss is scaled so that small gradients survive: by 2^16 at first, and by twice as much after this
/// many steps without an overflow.
const FIRST_LOSS_SCALE: i32 = 16;
const LEAST_LOSS_SCALE: i32 = -16;
const LOSS_SCALE_STEPS: usize = 200;
/// The first steps after a start compile kernels and fault in memory, and do not count towards the speed.
const UNTIMED_STEPS: usize = 3;

pub struct Trainer<'a> {
    pub(super) job: &'a Job,
    pub(super) run: &'a RunFolder,
    pub(super) caller: &'a Caller,
    pub(super) hardware: &'a Hardware,
    pub(super) meter: Meter,
    pub(super) model: Model,
    pub(super) objective: Box<dyn Objective>,
    pub(super) optimizer: Optimizer,
    pub(super) reference: Reference,
    pub(super) journal: Journal,
    pub(super) limits: PassLimits,
    pub(super) progress: Progress,
    /// These two evaluations are kept, so that the final one need not repeat either.
    pub(super) latest: Option<Evaluation>,
    pub(super) best: Option<Evaluation>,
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
            } else if let Some(patience) =
                settings.patience.filter(|&patience| self.progress.disappointments >= patience)
            {
                self.journal.record(&Event::Note {
                    message: format!("stopping early: {patience} evaluations have brought no gain"),
                })?;
                return self.save_checkpoint();
            }
            longest_step = longest_step.max(self.step(step >= first_step + UNTIMED_STEPS)?);
        }
    }

    /// One optimiser step; gives its seconds. Nothing changes unless it completes.
    fn step(&mut self, is_timed: bool) -> Result<f64> {
        let (start, done) = (Instant::now(), self.progress.step);
        let (batch, step, learning_rate) = (self.training_batch(done)?, done + 1, self.job.schedule.rate(done));
        let tokens = batch.passes.iter().flatten().map(|part| part.tokens).sum::<usize>() as u64;
        let (rows, gradient_norm, scale) = self.gradients(&batch)?;
        let loss = self.loss(&rows);
        ensure!(
            loss.is_finite() && gradient_norm.is_finite(),
            Failure::diverged(&format!(
                "the loss or its gradient is not finite at step {step} (loss {loss}, in {})",
                self.environment.precision
            ))
        );
        self.optimizer.step(step, learning_rate, gradient_norm, scale);
        self.model.note_change();

        let scores = self.scores_by(self.objective.step_metrics(), &rows);
        let (seconds, progress) = (start.elapsed().as_secs_f64(), &mut self.progress);
        progress.step = step;
        progress.tokens += tokens;
        progress.loss_sum += loss;
        progress.first_loss.get_or_insert(loss);
        if is_timed {
            progress.timed_tokens += tokens;
            progress.timed_seconds += seconds;
        }
        let epoch = step as f64 / self.order.steps_per_epoch as f64;
        let peak_memory_mib = self.hardware.peak_memory_mib();
        let event =
            Event::Step { step, epoch, loss, learning_rate, gradient_norm, tokens, seconds, peak_memory_mib, scores };
        self.journal.record(&event)?;
        if let Some(message) = self
            .job
            .recipe
            .training
            .log_every
            .filter(|&every| step.is_multiple_of(every))
            .and_then(|_| event.describe_step())
        {
            self.journal.record(&Event::Note { message })?;
        }
        Ok(seconds)
    }

    /// The rows' outputs, the gradient's norm, and the factor by which the parameters' gradients are too large.
    fn gradients(&mut self, batch: &Batch) -> Result<(Vec<Measured>, f64, f64)> {
        let (recipe, step, is_scaled) =
            (&self.job.recipe, self.progress.step, self.environment.precision == Precision::Fp16);
        let training = Training {
            recompute: recipe.training.recompute,
            noise: recipe.augmentation.neftune,
            dropout: self.job.trainee.plan.dropout,
        };
        let (mut exponent, mut since) = match self.progress.loss_scale {
            _ if !is_scaled => (0, step),
            Some((exponent, since)) if step < since + LOSS_SCALE_STEPS => (exponent, since),
            known => (known.map_or(FIRST_LOSS_SCALE, |(exponent, _)| exponent + 1), step),
        };
        loop {
            let scale = 2f64.powi(exponent);
            let rows = self.descend(batch, training, scale)?;
            let norm = self.optimizer.gradient_norm() / scale;
            if !is_scaled || norm.is_finite() || exponent == LEAST_LOSS_SCALE || !self.loss(&rows).is_finite() {
                self.progress.loss_scale = is_scaled.then_some((exponent, since));
                return Ok((rows, norm, scale));
            }
            // The step is taken again, not skipped.
            self.optimizer.forget_gradients();
            (exponent, since) = (exponent - 1, step);
        }
    }

    /// The validation rows and how many of them to score, if this step awaits that.
    fn due_evaluation(&self) -> Option<(&'a Rows, usize)> {
        let (validation, recipe, step) = (self.job.validation.as_ref()?, &self.job.recipe, self.progress.step);
        let is_due = match step {
            0 => recipe.evaluation.before_training || recipe.only_evaluates(),
            _ => step.is_multiple_of(validation.every) || step == self.job.schedule.steps,
        };
        let most_rows =
            recipe.evaluation.batches.map_or(usize::MAX, |batches| batches.saturating_mul(recipe.training.batch_size));
        let is_done = self.progress.latest.is_some_and(|latest| latest.step == step);
        (is_due && !is_done).then(|| (&validation.rows, validation.rows.count().min(most_rows)))
    }

    fn evaluate(&mut self, rows: &Rows, count: usize) -> Result<()> {
        let (step, settings) = (self.progress.step, &self.job.recipe.evaluation);
        let evaluation = self.assess(rows, count, step)?;
        let estimated_train_loss =
            (settings.train_loss == Some(true)).then(|| self.estimate_train_loss(count)).transpose()?;
        let samples = self.samples(rows, step)?;
        self.journal.record(&Event::Evaluated { step, scores: evaluation.scores.clone(), estimated_train_loss })?;
        samples.iter().try_for_each(|sample| self.journal.record(sample))?;
        let latest = Evaluated { step, score: evaluation.scores.get(&settings.best_by.to_string()).copied() };
        if latest.score.is_none() && step > 0 {
            let message = format!(
                "`{}` has no value on these rows, so this evaluation cannot be the best or stop the run",
                settings.best_by
            );
            self.journal.record(&Event::Warning { message })?;
        }
        // One that lacks its score, or a tenth of the judge's, neither wins nor disappoints.
        let is_patchy = settings.best_by == Metric::Judge
            && evaluation.verdicts.iter().filter(|verdict| verdict.is_err()).count() * 10 > count;
        let competes = step > 0 && latest.score.is_some() && !is_patchy;
        let is_best =
            competes && settings.best_by.compare(latest.score, self.progress.best.and_then(|best| best.score)).is_lt();
        self.progress.disappointments = if is_best { 0 } else { self.progress.disappointments + usize::from(competes) };
        if is_best {
            (self.progress.best, self.best) = (Some(latest), Some(evaluation.clone()));
        }
        (self.progress.latest, self.latest) = (Some(latest), Some(evaluation));
        if is_best || settings.checkpoint { self.save_checkpoint() } else { Ok(()) }
    }

    pub fn save_checkpoint(&mut self) -> Result<()> {
        if self.progress.step == 0 {
            return Ok(());
        }
        let checkpoints = self.run.checkpoints();
        self.last_save = Instant::now();
        (self.progress.seconds, self.progress.events_bytes) = (self.seconds(), self.journal.sync()?);
        self.progress.emissions = self.meter.read();
        checkpoints.save(&self.progress, &self.environment, |folder| self.optimizer.save(folder))?;
        checkpoints.prune(self.job.recipe.training.keep_checkpoints, self.progress.best.map(|best| best.step))?;
        self.journal.record(&Event::Checkpoint { step: self.progress.step })?;
        self.caller.hold_still()
    }

    pub(super) fn ensure_not_stopped(&self) -> Result<()> {
        ensure!(!self.caller.wants_stop(), Interrupted);
        Ok(())
    }

    pub(super) fn seconds(&self) -> f64 {
        self.clock.0.elapsed().as_secs_f64() + self.clock.1
    }
}
