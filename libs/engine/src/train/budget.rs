//! Sizes the passes, and refuses a run that would not fit in memory or on disk.

use anyhow::Result;
use luthier_arch::{Footprint, Workload};
use luthier_protocol::{RunFolder, atomic::ensure_room};
use luthier_recipe::Training;
use luthier_tensors::{device::is_fused, ops::Losses};
use luthier_weights::{AdapterConfig, BaseModel};

use super::{batches::PassLimits, job::Job};
use crate::hardware::Hardware;

/// Up to eight CPU threads gain little from a pass with more activations than this, within these counts of tokens.
const CPU_ACTIVATION_BYTES: u64 = 768 << 20;
const CPU_TOKENS: [u64; 2] = [512, 4096];
const GPU_TOKENS: u64 = 32768;
const BYTES_PER_LOGIT: u64 = 10;
/// The tokenizer, logs and predictions.
const SMALL_FILE_BYTES: u64 = 16 << 20;
const ADVICE: &str =
    "lower data.max_length or training.micro_batch_size, set training.recompute, or use LoRA or a smaller model";

pub struct Budget {
    pub footprint: Footprint,
    work: Workload,
    /// Needed whatever the size of a pass.
    fixed_bytes: u64,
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
        let adapter_layers = adapter.map(|adapter| adapter.layers(&base.layout)).transpose()?;
        let work = Workload {
            value_bytes: placement.kind.elt_size_in_bytes() as u64,
            adapter_parameters: adapter_layers
                .map(|layers| layers.iter().map(|(_, [a, b])| (a.elements() + b.elements()) as u64).sum()),
            adapter_dropout: adapter.is_some_and(|adapter| adapter.dropout > 0.0),
            recompute: training.recompute,
            fused: is_fused(placement.device, placement.kind),
        };
        let footprint = Footprint::of(&base.config, &work);
        let fixed_bytes = footprint.fixed_bytes + Losses::most_logits(placement.device) as u64 * BYTES_PER_LOGIT;
        hardware.ensure_memory(
            fixed_bytes,
            if adapter.is_some() { "use a smaller model" } else { "use LoRA or a smaller model" },
        )?;
        Ok(Self { footprint, work, fixed_bytes })
    }

    pub fn plan(&self, job: &Job, hardware: &Hardware, run: &RunFolder) -> Result<PassLimits> {
        let (Self { footprint, work, fixed_bytes }, training) = (self, &job.recipe.training);
        let worthwhile = if hardware.placement.device.is_cuda() {
            GPU_TOKENS
        } else {
            // Recomputation is asked for to save memory, not to spend it on larger passes.
            let token_bytes = Footprint::of(&job.base.config, &Workload { recompute: false, ..*work }).token_bytes;
            (CPU_ACTIVATION_BYTES / token_bytes).clamp(CPU_TOKENS[0], CPU_TOKENS[1])
                * (hardware.threads as u64).div_ceil(8)
        };
        let fitting = (hardware.memory()?.dependable / 4 * 3).saturating_sub(*fixed_bytes) / footprint.token_bytes;
        let limits =
            PassLimits { tokens: worthwhile.min(fitting).max(1) as usize, sequences: training.micro_batch_size.get() };

        let longest = job.train.longest_sequence();
        let most_rows = limits.sequences.unwrap_or(usize::MAX).min(training.batch_size);
        let largest_pass = limits.tokens.min(longest * most_rows).max(longest) as u64;
        hardware.ensure_memory(fixed_bytes + largest_pass * footprint.token_bytes, ADVICE)?;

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
