//! The values that a new model starts with.

use crate::{Layout, ModelConfig, TensorLayout};

/// Of a matrix, as in Transformers and nanoGPT.
const DEVIATION: f64 = 0.02;

impl ModelConfig {
    /// A tensor's mean and deviation. With `is_damped`, as in GPT-2, the layers that add to the residual stream start
    /// smaller in a deeper model.
    pub fn first_values(&self, tensor: &TensorLayout, is_damped: bool) -> (f64, f64) {
        let (layer, per_root) =
            (tensor.module().rsplit('.').next().unwrap_or_default(), |count: usize| (count as f64).sqrt().recip());
        let [_, inputs] = tensor.shape[..] else {
            return ((tensor.name.ends_with(".weight") && !self.family.is_gemma()).into(), 0.0);
        };
        let deviation = match layer {
            _ if tensor.name == Layout::LOGIT_BIAS => 0.0,
            "shared" if self.family.is_t5() => 1.0,
            // T5 does not scale its attention scores.
            "q" => per_root(inputs * self.head_width),
            "relative_attention_bias" => per_root(self.width),
            _ if self.family.is_t5() => per_root(inputs),
            "c_proj" | "o_proj" | "down_proj" if is_damped => DEVIATION * per_root(2 * self.windows.len()),
            _ => DEVIATION,
        };
        (0.0, deviation)
    }
}
