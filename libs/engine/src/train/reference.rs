//! The starting model's outputs for every row that a preference run will use. They are computed once, in the passes
//! that training will use, and kept with the run.

use std::time::Instant;

use anyhow::Result;
use luthier_protocol::{Event, RunFolder, atomic};

use super::{evaluation::ROWS_AT_A_TIME, job::Job, passes::Batch, trainer::Trainer};

/// Validation rows have the first slots. Training rows follow, once for each epoch if augmentation changes them.
pub struct Reference {
    /// NaN where they are not known. Empty where the loss has no reference.
    outputs: Vec<[f64; 2]>,
    first_training_slot: usize,
    slots_an_epoch: usize,
    pub is_missing: bool,
}

impl Reference {
    pub fn new(job: &Job) -> Self {
        let first_training_slot = job.validation.as_ref().map_or(0, |validation| validation.rows.count());
        let slots_an_epoch = if job.recipe.augmentation.changes_tokens() { job.train.count() } else { 0 };
        Self { outputs: Vec::new(), first_training_slot, slots_an_epoch, is_missing: false }
    }

    pub fn training_slot(&self, epoch: usize, row: usize) -> usize {
        self.first_training_slot + epoch * self.slots_an_epoch + row
    }

    /// Puts the slot's outputs at the end of what a row is given.
    pub fn fill(&self, slot: usize, mut given: Vec<f64>) -> Vec<f64> {
        self.outputs.get(slot).zip(given.last_chunk_mut()).into_iter().for_each(|(known, place)| *place = *known);
        given
    }

    fn is_known(&self, slot: usize) -> bool {
        self.outputs.get(slot).is_some_and(|outputs| !outputs[0].is_nan())
    }
}

impl Trainer<'_> {
    /// The model must have its starting weights.
    pub(super) fn complete_reference(&mut self) -> Result<()> {
        if !self.job.recipe.loss().has_reference() {
            return Ok(());
        } else if self.job.recipe.only_evaluates() {
            return self.use_base_as_reference();
        }
        let (path, manifest) = (self.run.path().join(RunFolder::REFERENCE), serde_json::to_vec(&self.job.manifest)?);
        let checksum = |values: &[u8]| *blake3::Hasher::new().update(&manifest).update(values).finalize().as_bytes();
        let stored = std::fs::read(&path).unwrap_or_default();
        if let Some((_, values)) = stored.split_first_chunk().filter(|(sum, values)| **sum == checksum(values)) {
            self.reference.outputs = values.chunks_exact(16).map(bytemuck::pod_read_unaligned).collect();
        }
        let save = |reference: &Reference| {
            let values = bytemuck::cast_slice(&reference.outputs);
            atomic::write_file(&path, &[&checksum(values), values].concat())
        };
        let (start, mut count, mut saved) = (Instant::now(), 0, Instant::now());
        let outcome = self.each_unknown_batch(|trainer, batch| {
            if count == 0 {
                trainer
                    .journal
                    .record(&Event::Note { message: "scoring the answers with the starting model".into() })?;
            }
            count += batch.slots.len();
            trainer.keep_as_reference(batch)?;
            let is_due = saved.elapsed().as_secs_f64() > trainer.job.recipe.training.checkpoint_minutes * 60.0;
            if is_due { save(&trainer.reference).map(|()| saved = Instant::now()) } else { Ok(()) }
        });
        if count > 0 {
            save(&self.reference)?;
            self.journal.record(&Event::Note {
                message: format!("scored {count} pairs in {:.2} seconds", start.elapsed().as_secs_f64()),
            })?;
        }
        outcome
    }

    /// A model that is only scored has its start at hand only if that is its base model without the adapter.
    fn use_base_as_reference(&mut self) -> Result<()> {
        let job = self.job;
        if job.trainee.start.as_ref().is_none_or(|start| start.config.extras.continues)
            || !job.trainee.base.replaced.is_empty()
        {
            let message = "the loss, rewards and accuracy are left out, since they need the model that this one began from; \
                `--set training.loss=simpo` gives ones that need no reference";
            self.reference.is_missing = true;
            return self.journal.record(&Event::Warning { message: message.into() });
        }
        let adapter = self.model.adapter.take();
        let outcome = self.each_unknown_batch(Self::keep_as_reference);
        self.model.adapter = adapter;
        outcome
    }

    fn each_unknown_batch(&mut self, mut each: impl FnMut(&mut Self, &Batch) -> Result<()>) -> Result<()> {
        let (job, epoch) = (self.job, self.order.steps_per_epoch);
        for rows in job.validation.iter().map(|validation| &validation.rows) {
            for first in (0..rows.count()).step_by(ROWS_AT_A_TIME) {
                if !self.reference.is_known(first) {
                    each(self, &self.validation_batch(rows, first..rows.count().min(first + ROWS_AT_A_TIME))?)?;
                }
            }
        }
        // With `drop_last`, a later epoch brings rows that the first left out.
        let is_repeated = self.reference.slots_an_epoch == 0 && !job.recipe.training.drop_last;
        for step in 0..job.schedule.steps.min(if is_repeated { epoch } else { usize::MAX }) {
            let slots = self.order.batch(step).iter().map(|&row| self.reference.training_slot(step / epoch, row));
            let unknown: Vec<_> = slots.map(|slot| !self.reference.is_known(slot)).collect();
            if unknown.contains(&true) {
                let mut batch = self.training_batch(step)?;
                batch.passes.iter_mut().for_each(|pass| pass.retain(|part| unknown[part.row]));
                batch.passes.retain(|pass| !pass.is_empty());
                each(self, &batch)?;
            }
        }
        Ok(())
    }

    fn keep_as_reference(&mut self, batch: &Batch) -> Result<()> {
        let rows = self.measure(batch, None)?;
        for row in batch.passes.iter().flatten().map(|part| part.row) {
            let (outputs, slot) = (&mut self.reference.outputs, batch.slots[row]);
            outputs.resize(outputs.len().max(slot + 1), [f64::NAN; 2]);
            outputs[slot].copy_from_slice(&rows[row].outputs);
        }
        Ok(())
    }
}
