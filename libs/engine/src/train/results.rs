//! What a run leaves: `model/`, `predictions.jsonl` and `summary.json`.

use std::io::Write;

use anyhow::{Context, Result};
use luthier_arch::TensorLayout;
use luthier_prompts::Rows;
use luthier_protocol::{Checkpoint, Event, Prediction, RunFolder, Status, Summary, atomic};
use luthier_recipe::Keep;
use luthier_tensors::with_bytes;
use luthier_weights::FloatType;

use super::{
    evaluation::{Evaluation, signatures, text_scores},
    objective::Measured,
    trainer::Trainer,
};

impl Trainer<'_> {
    /// Saves and scores the weights that the recipe keeps.
    pub fn write_results(&mut self) -> Result<Summary> {
        let (job, last) = (self.job, self.progress.step);
        let kept_step =
            self.progress.best.filter(|_| job.recipe.training.keep == Some(Keep::Best)).map_or(last, |best| best.step);
        if kept_step != last {
            let best = self
                .run
                .checkpoints()
                .open(kept_step, &[Checkpoint::WEIGHTS])
                .context("cannot use the best checkpoint")?;
            self.optimizer.restore_weights(&best)?;
            self.model.note_change();
        }
        if last > 0 {
            self.write_model()?;
        }

        let mut scored = None;
        if let Some(rows) = job.validation.as_ref().map(|validation| &validation.rows) {
            let known = [self.latest.take(), self.best.take()].into_iter().flatten();
            let mut evaluation =
                match known.into_iter().find(|known| known.step == kept_step && known.rows.len() == rows.count()) {
                    Some(known) => known,
                    None => self.assess(rows, rows.count(), kept_step)?,
                };
            if evaluation.answers.is_empty() && !job.recipe.task.has_head() {
                evaluation.answers = self.answers(rows, rows.count().min(job.recipe.evaluation.predictions))?;
            }
            self.write_predictions(rows, &evaluation)?;
            scored = Some((evaluation.scores, evaluation.answers_per_second));
        } else {
            self.run.write_predictions(std::iter::empty())?;
        }
        let (validation, speed) = scored.unzip();
        Ok(Summary {
            signatures: validation.as_ref().map(|_| signatures(&job.recipe.evaluation)).unwrap_or_default(),
            validation,
            answers_per_second: speed.flatten(),
            kept_step: (last > 0).then_some(kept_step),
            ..self.summary(Status::Succeeded)
        })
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
        let trainee = &self.job.trainee;
        if self.run.model().exists() {
            atomic::remove_folder(&self.run.model())?;
        }
        let trained = |layout: &TensorLayout, out: &mut dyn Write| {
            self.optimizer.weight(layout).map(|trained| Ok(with_bytes(trained, |bytes| out.write_all(bytes))?))
        };
        atomic::write_folder(&self.run.model(), |folder| {
            self.model.format.save(folder, &trainee.base.config)?;
            trainee.save(folder, trained)
        })
    }

    /// With this, any checkpoint can be exported, without the data and while the run goes on.
    pub fn write_format(&self) -> Result<()> {
        let base = &self.job.trainee.base;
        if self.run.format().exists() {
            atomic::remove_folder(&self.run.format())?;
        }
        atomic::write_folder(&self.run.format(), |folder| {
            self.model.format.save(folder, &base.config)?;
            base.save_config(folder, FloatType::Fp32)
        })
    }

    fn write_predictions(&self, rows: &Rows, evaluation: &Evaluation) -> Result<()> {
        let (head, settings) = (self.job.trainee.base.config.task_head.as_ref(), &self.job.recipe.evaluation);
        let prediction = |(row, measured): (usize, &Measured)| {
            let ((prompt, target), answer) = (self.question(rows, row)?, evaluation.answers.get(row));
            let mut scores = self.scores(std::slice::from_ref(measured));
            scores.extend(answer.map(|answer| text_scores(settings, &[(answer, &target)], true)).unwrap_or_default());
            let mut prediction = Prediction {
                input: self.model.format.decode(&prompt)?,
                target,
                prediction: answer.cloned(),
                scores,
                ..Prediction::default()
            };
            if let Some(head) = head {
                prediction.target = head.describe(&measured.given);
                prediction.prediction = Some(head.describe(&head.decide(&measured.outputs)));
                prediction.outputs = Some(head.activate(&measured.outputs));
            }
            match evaluation.verdicts.get(row) {
                Some(Ok(verdict)) => {
                    prediction.scores.insert("judge".into(), verdict.score);
                    prediction.explanation = Some(verdict.explanation.clone());
                }
                Some(Err(error)) => prediction.judge_error = Some(error.clone()),
                None => {}
            }
            Ok(prediction)
        };
        self.run.write_predictions(evaluation.rows.iter().enumerate().map(prediction))?;
        let write = |matrix: String| atomic::write_file(&self.run.path().join(RunFolder::CONFUSION), matrix.as_bytes());
        head.and_then(|head| super::objective::confusion(head, &evaluation.rows)).map_or(Ok(()), write)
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
            peak_gpu_mib: self.hardware.peak_gpu_mib(),
            answers_per_second: None,
            signatures: Default::default(),
            emissions: Some(self.meter.read()),
        }
    }

    pub fn close(&self, summary: &Summary) -> Result<()> {
        self.journal.record_quietly(&Event::Finished(summary.clone()))?;
        self.run.write_summary(summary)
    }
}
