//! How much memory and disk a training run needs.

use crate::{DecoderConfig, Layout};

/// The parts of a recipe that decide the footprint.
pub struct Workload {
    /// Bytes a value in arithmetic: 2 for bf16, 4 for fp32.
    pub value_bytes: u64,
    /// The adapter's parameters; absent when every weight is trained.
    pub adapter_parameters: Option<u64>,
    pub adapter_dropout: bool,
    pub recompute: bool,
    /// Unfused ops keep their intermediate results for the backward pass.
    pub fused: bool,
}

pub struct Footprint {
    pub parameters: u64,
    pub trained_parameters: u64,
    /// Weights, gradients and optimiser state.
    pub fixed_bytes: u64,
    /// Activations, for each token of a pass.
    pub token_bytes: u64,
    /// Keys and values, with room to grow, for each token of a generated sequence.
    pub cache_token_bytes: u64,
}

impl Footprint {
    pub fn of(config: &DecoderConfig, work: &Workload) -> Self {
        let layout = Layout::of(config);
        let sizes = || layout.tensors().into_iter().map(|tensor| tensor.elements() as u64);
        let parameters = sizes().sum();
        // A trained value is fp32, with a gradient and two moments; the largest tensor's gradient exists twice more.
        let fixed_bytes = match work.adapter_parameters {
            Some(adapter) => parameters * work.value_bytes + adapter * 16,
            None => parameters * (16 + if work.fused { 0 } else { work.value_bytes }) + sizes().max().unwrap_or(0) * 8,
        };
        let (queries, keys) = (config.heads * config.head_width, config.key_heads * config.head_width);
        let mut values = 2 * config.width + 3 * (queries + keys) + 3 * config.mlp_width;
        if work.adapter_dropout {
            values += layout.blocks[0].linears().map(|linear| linear.inputs).sum::<usize>();
        }
        let residual_bytes = 4 * config.width as u64;
        let block_bytes = (2 * residual_bytes + values as u64 * work.value_bytes) * if work.fused { 1 } else { 2 };
        let layers = layout.blocks.len() as u64;
        let kept_bytes = layers * if work.recompute { residual_bytes } else { block_bytes };
        let trained_parameters = work.adapter_parameters.unwrap_or(parameters);
        let cache_token_bytes = 3 * layers * keys as u64 * work.value_bytes;
        Self {
            parameters,
            trained_parameters,
            fixed_bytes,
            token_bytes: kept_bytes + 2 * block_bytes,
            cache_token_bytes,
        }
    }

    /// Weights and two moments, in fp32.
    pub fn checkpoint_bytes(&self) -> u64 {
        self.trained_parameters * 12
    }
}
