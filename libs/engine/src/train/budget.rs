//! Sizes the passes, and refuses a run that would not fit in memory or on disk.

use anyhow::Result;
use luthier_arch::{Footprint, ModelConfig};
use luthier_protocol::{RunFolder, atomic::ensure_room};
use luthier_recipe::Recipe;
use luthier_tensors::device::is_fused;
use luthier_weights::Plan;

use super::{batches::PassLimits, job::Job};
use crate::hardware::Hardware;

/// The tokenizer, logs and predictions.
const SMALL_FILE_BYTES: u64 = 16 << 20;
const ADVICE: &str =
    "lower data.max_length or training.micro_batch_size, set training.recompute, or use LoRA or a smaller model";

pub struct Budget {
    pub footprint: Footprint,
}

impl Budget {
    /// Needs no data, so that a model that can never fit is refused at once.
    pub fn new(recipe: &Recipe, config: &ModelConfig, plan: &Plan, hardware: &Hardware) -> Result<Self> {
        let luthier_models::Placement { device, kind } = hardware.placement;
        let work =
            plan.workload(recipe, config, kind.elt_size_in_bytes() as u64, is_fused(device, kind), device.is_cuda());
        let footprint = Footprint::of(config, &work);
        let advice = match (&plan.adapter, plan.quantization) {
            (None, _) => "use LoRA, another training.optimizer, or a smaller model",
            (_, None) => "set `quantization: nf4`, or use a smaller model",
            _ => "use a smaller model",
        };
        hardware.ensure_memory(footprint.fixed_bytes, advice)?;
        Ok(Self { footprint })
    }

    pub fn plan(&self, job: &Job, hardware: &Hardware, run: &RunFolder) -> Result<PassLimits> {
        let (footprint, training) = (&self.footprint, &job.recipe.training);
        let tokens = footprint.pass_tokens(hardware.memory()?.dependable, hardware.threads);
        let limits = PassLimits { tokens, sequences: training.micro_batch_size.get() };
        let longest = if job.recipe.augmentation.random_parent > 0.0 {
            job.labelling.max_length
        } else {
            job.train.longest_sequence()
        };
        let longest = longest * job.recipe.task.sides();
        hardware.ensure_memory(footprint.peak_bytes(tokens, training.pass_rows(), longest), ADVICE)?;

        // A new checkpoint is whole before an old one goes, and the best one stays as well.
        let most_checkpoints = training.keep_checkpoints + 1 + usize::from(job.validation.is_some());
        let interval =
            training.checkpoint_every.or(job.recipe.evaluation.every).filter(|_| job.recipe.evaluation.checkpoint);
        let checkpoints = most_checkpoints
            .min(job.schedule.steps.div_ceil(interval.unwrap_or(1)))
            .saturating_sub(run.checkpoints().steps().len())
            .max(1) as u64;
        let saved = if job.trainee.plan.adapter.is_none() && job.schedule.steps > 0 {
            footprint.parameters
        } else {
            footprint.trained_parameters
        };
        ensure_room(run.path(), checkpoints * footprint.checkpoint_bytes() + saved * 4 + SMALL_FILE_BYTES)?;
        Ok(limits)
    }
}
