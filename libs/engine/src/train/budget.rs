//! Sizes the passes, and refuses a run that would not fit in memory or on disk.

use anyhow::Result;
use luthier_arch::{Footprint, Workload};
use luthier_protocol::{RunFolder, atomic::ensure_room};
use luthier_recipe::Training;
use luthier_tensors::device::is_fused;
use luthier_weights::{AdapterConfig, BaseModel};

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
    pub fn new(
        base: &BaseModel,
        adapter: Option<&AdapterConfig>,
        training: &Training,
        hardware: &Hardware,
    ) -> Result<Self> {
        let placement = hardware.placement;
        let work = Workload {
            value_bytes: placement.kind.elt_size_in_bytes() as u64,
            adapter_parameters: adapter
                .map(|adapter| base.layout.lora_parameters(&adapter.target_modules, adapter.rank))
                .transpose()?,
            adapter_dropout: adapter.is_some_and(|adapter| adapter.dropout > 0.0),
            recompute: training.recompute,
            fused: is_fused(placement.device, placement.kind),
            on_gpu: placement.device.is_cuda(),
        };
        let footprint = Footprint::of(&base.config, &work);
        hardware.ensure_memory(
            footprint.fixed_bytes,
            if adapter.is_some() { "use a smaller model" } else { "use LoRA or a smaller model" },
        )?;
        Ok(Self { footprint })
    }

    pub fn plan(&self, job: &Job, hardware: &Hardware, run: &RunFolder) -> Result<PassLimits> {
        let (footprint, training) = (&self.footprint, &job.recipe.training);
        let tokens = footprint.pass_tokens(hardware.memory()?.dependable, hardware.threads);
        let limits = PassLimits { tokens, sequences: training.micro_batch_size.get() };
        let longest = job.train.longest_sequence();
        hardware.ensure_memory(footprint.peak_bytes(tokens, training.pass_rows(), longest), ADVICE)?;

        // A new checkpoint is whole before an old one goes, and the best one stays as well.
        let most_checkpoints = training.keep_checkpoints + 1 + usize::from(job.validation.is_some());
        let checkpoints =
            most_checkpoints.min(job.schedule.steps).saturating_sub(run.checkpoints().steps().len()).max(1) as u64;
        ensure_room(
            run.path(),
            checkpoints * footprint.checkpoint_bytes() + footprint.trained_parameters * 4 + SMALL_FILE_BYTES,
        )?;
        Ok(limits)
    }
}
