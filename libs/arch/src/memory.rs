//! How much memory and disk a training run needs.

use crate::{Layout, ModelConfig};

/// Up to eight CPU threads gain little from a pass with more activations than this, within these counts of tokens.
const CPU_ACTIVATION_BYTES: u64 = 768 << 20;
const CPU_TOKENS: [u64; 2] = [512, 4096];
const GPU_TOKENS: u64 = 32768;
/// With its gradient and temporaries.
const BYTES_PER_LOGIT: u64 = 10;
/// With its dropout mask, and some padding.
const BYTES_PER_SCORE: u64 = 16;

/// The most logits that the loss holds at once.
pub fn most_logits(on_gpu: bool) -> usize {
    if on_gpu { 1 << 27 } else { 3 << 23 }
}

/// The parts of a recipe that decide the footprint.
pub struct Workload {
    /// Bytes a value in arithmetic: 2 for bf16 and fp16, 4 for fp32.
    pub value_bytes: u64,
    /// The sizes of the model's own tensors that are trained.
    pub trained: Vec<u64>,
    pub adapter_parameters: u64,
    /// Of the optimiser, for each trained value.
    pub state_bytes: u64,
    /// How many frozen values are quantised, and the bits that each takes.
    pub quantised: (u64, f64),
    /// DoRA keeps each adapted layer's output.
    pub dora: bool,
    pub adapter_dropout: bool,
    pub recompute: bool,
    /// Unfused ops keep their intermediate results for the backward pass.
    pub fused: bool,
    /// The keys of each query whose scores are kept for the backward pass.
    pub scored_keys: usize,
    pub on_gpu: bool,
}

pub struct Footprint {
    pub parameters: u64,
    pub trained_parameters: u64,
    /// Weights, gradients, optimiser state and logits: needed whatever the size of a pass.
    pub fixed_bytes: u64,
    /// Activations, for each token of a pass.
    pub token_bytes: u64,
    /// Keys and values, with room to grow, for each token of a generated sequence.
    pub cache_token_bytes: u64,
    /// A larger pass would be no faster; on a CPU, for each eight threads.
    worthwhile_tokens: u64,
    on_gpu: bool,
}

impl Footprint {
    pub fn of(config: &ModelConfig, work: &Workload) -> Self {
        let layout = Layout::of(config);
        let parameters: u64 = layout.tensors().iter().map(|tensor| tensor.elements() as u64).sum();
        let (own, (quantised, bits)) = (work.trained.iter().sum::<u64>(), work.quantised);
        let trained_parameters = own + work.adapter_parameters;
        let frozen_bytes = (parameters - own - quantised) * work.value_bytes + (quantised as f64 * bits / 8.0) as u64;
        // A trained value is fp32, and has a gradient; the largest tensor's gradient exists twice more.
        let fixed_bytes = frozen_bytes
            + trained_parameters * (8 + work.state_bytes)
            + own * if work.fused { 0 } else { work.value_bytes }
            + work.trained.iter().max().unwrap_or(&0) * 8;
        let (queries, keys) = (config.heads * config.head_width, config.key_heads * config.head_width);
        let mut values = 2 * config.width + 3 * (queries + keys) + 3 * config.mlp_width;
        if config.encoder.is_some() {
            values += config.width + 2 * (queries + keys);
        }
        if work.adapter_dropout {
            values += layout.decoder.blocks[0].linears().map(|linear| linear.inputs).sum::<usize>();
        }
        if work.dora {
            values += layout.decoder.blocks[0].linears().map(|linear| linear.outputs).sum::<usize>();
        }
        let residual_bytes = 4 * config.width as u64;
        let block_bytes = (2 * residual_bytes + values as u64 * work.value_bytes) * if work.fused { 1 } else { 2 }
            + (work.scored_keys * config.heads) as u64 * BYTES_PER_SCORE;
        // A token passes through the encoder or the decoder.
        let layers =
            config.encoder.iter().map(|encoder| encoder.windows.len()).fold(config.windows.len(), usize::max) as u64;
        let kept_bytes = layers * if work.recompute { residual_bytes } else { block_bytes };
        let cache_token_bytes = 3 * layers * keys as u64 * work.value_bytes;
        // Recomputation is asked for to save memory, not to spend it on larger passes.
        let cpu_tokens = (CPU_ACTIVATION_BYTES / ((layers + 2) * block_bytes)).clamp(CPU_TOKENS[0], CPU_TOKENS[1]);
        Self {
            parameters,
            trained_parameters,
            fixed_bytes: fixed_bytes + most_logits(work.on_gpu) as u64 * BYTES_PER_LOGIT,
            token_bytes: kept_bytes + 2 * block_bytes,
            cache_token_bytes,
            worthwhile_tokens: if work.on_gpu { GPU_TOKENS } else { cpu_tokens },
            on_gpu: work.on_gpu,
        }
    }

    /// The most tokens in a pass, on a device with this much memory.
    pub fn pass_tokens(&self, memory: u64, threads: usize) -> usize {
        let worthwhile = self.worthwhile_tokens * if self.on_gpu { 1 } else { threads.div_ceil(8) as u64 };
        let fitting = (memory / 4 * 3).saturating_sub(self.fixed_bytes) / self.token_bytes;
        worthwhile.min(fitting).max(1) as usize
    }

    /// The tokens in the caches of all answers that are generated together. They get what a pass's activations had, or
    /// up to a GiB that is spare, since each step reads every weight however few answers it serves.
    pub fn cache_tokens(&self, memory: u64, pass_tokens: usize) -> usize {
        let spare = (memory / 2).saturating_sub(self.fixed_bytes) / 2;
        (spare.min(1 << 30).max(pass_tokens as u64 * self.token_bytes) / self.cache_token_bytes) as usize
    }

    /// With passes of up to `pass_tokens` and `pass_rows`. The longest row has a pass to itself if need be.
    pub fn peak_bytes(&self, pass_tokens: usize, pass_rows: usize, longest_row: usize) -> u64 {
        self.fixed_bytes + pass_tokens.min(longest_row * pass_rows).max(longest_row) as u64 * self.token_bytes
    }

    /// At most: weights and two moments, in fp32.
    pub fn checkpoint_bytes(&self) -> u64 {
        self.trained_parameters * 12
    }
}
