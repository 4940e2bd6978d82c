//! A model's config as GGUF's keys. What llama.cpp would compute otherwise is made up for, or refused.

use anyhow::{Result, bail, ensure};
use luthier_arch::{Activation, Family, ModelConfig, Rope, Scaling};

use super::file::Value;

#[derive(Default)]
pub struct Settings {
    pub architecture: &'static str,
    /// Each follows the architecture's name.
    pub keys: Vec<(&'static str, Value)>,
    /// Tensors that describe the positions.
    pub tables: Vec<(&'static str, Vec<f32>)>,
    /// Multiplies the queries, where llama.cpp scales the attention scores by another number.
    pub query_gain: f32,
    pub context: usize,
    pub notes: Vec<String>,
}

impl Settings {
    pub fn of(config: &ModelConfig) -> Result<Self> {
        let (architecture, activation) = match config.family {
            Family::Llama | Family::Mistral => ("llama", Activation::Silu),
            Family::Qwen2 => ("qwen2", Activation::Silu),
            Family::Qwen3 => ("qwen3", Activation::Silu),
            Family::Phi3 => ("phi3", Activation::Silu),
            Family::Gemma2 => ("gemma2", Activation::GeluTanh),
            Family::Gemma3 => ("gemma3", Activation::GeluTanh),
            Family::GptNeoX => ("gptneox", Activation::GeluTanh),
            Family::Gpt2 => ("gpt2", Activation::GeluTanh),
            _ => bail!("it has an encoder, and only decoders are written"),
        };
        let (family, is_llama) = (config.family, architecture == "llama");
        let mut settings = Self { architecture, query_gain: 1.0, context: config.context, ..Self::default() };
        ensure!(config.task_head.is_none(), "it gives labels or numbers, and not text");
        ensure!(config.tied_head || family != Family::Gemma2, "llama.cpp has no place for a Gemma 2 head of its own");
        let has_biases = is_llama || matches!(family, Family::Qwen2 | Family::GptNeoX | Family::Gpt2);
        ensure!(has_biases || !config.query_key_value_bias, "llama.cpp has no place for its attention biases");
        let has_head_width = is_llama || family == Family::Qwen3 || family.is_gemma();
        ensure!(
            has_head_width || config.heads * config.head_width == config.width,
            "llama.cpp has no place for its `head_dim`"
        );
        if (config.activation, activation) == (Activation::Gelu, Activation::GeluTanh) {
            settings.notes.push("llama.cpp approximates this model's GELU, to within 0.0005".into());
        } else {
            ensure!(
                config.activation == activation,
                "llama.cpp would use {activation:?} for its {:?}",
                config.activation
            );
        }
        settings.windows(config)?;
        config.rope.iter().try_for_each(|rope| settings.positions(rope, is_llama, family))?;
        let sizes = [
            ("context_length", settings.context),
            ("vocab_size", config.vocabulary),
            ("embedding_length", config.width),
            ("block_count", config.windows.len()),
            ("feed_forward_length", config.mlp_width),
            ("attention.head_count", config.heads),
            ("attention.head_count_kv", config.key_heads),
            ("attention.key_length", config.head_width),
            ("attention.value_length", config.head_width),
        ];
        settings.keys.extend(sizes.map(|(key, size)| (key, size.into())));
        let epsilon = if config.gated { "attention.layer_norm_rms_epsilon" } else { "attention.layer_norm_epsilon" };
        settings.put(epsilon, config.norm_epsilon);
        if family == Family::GptNeoX {
            settings.put("use_parallel_residual", config.parallel_residual);
        }
        Ok(settings)
    }

    fn put(&mut self, key: &'static str, value: impl Into<Value>) {
        self.keys.push((key, value.into()));
    }

    fn windows(&mut self, config: &ModelConfig) -> Result<()> {
        let (window, layers) = (config.windows.iter().flatten().min().copied(), config.windows.len());
        if !config.family.is_gemma() {
            if let Some(window) = window.filter(|window| *window < self.context) {
                self.notes
                    .push(format!("its context is {window} tokens, since llama.cpp does not apply its sliding window"));
                self.context = window;
            }
            return Ok(());
        }
        let period = config.windows.iter().position(Option::is_none).unwrap_or(layers) + 1;
        let is_regular = (0..layers).all(|layer| config.windows[layer].is_none() == (layer + 1).is_multiple_of(period));
        ensure!(is_regular && window.is_some(), "its layers with windows follow no pattern that llama.cpp has");
        self.put("attention.sliding_window", window.unwrap_or_default());
        self.put("attention.sliding_window_pattern", period);
        if let Some(rope) = &config.window_rope {
            ensure!(rope.scaling == Scaling::None, "llama.cpp does not scale the positions of layers with windows");
            self.put("rope.freq_base_swa", rope.theta);
        }
        if config.family == Family::Gemma2 {
            ensure!(
                config.attention_cap.and(config.logit_cap).is_some(),
                "llama.cpp caps all of Gemma 2's scores and logits"
            );
        }
        let caps = [("attn_logit_softcapping", config.attention_cap), ("final_logit_softcapping", config.logit_cap)];
        self.keys.extend(caps.into_iter().filter_map(|(key, cap)| Some((key, cap?.into()))));
        // llama.cpp knows the 27B models, which scale otherwise, by their depth.
        let is_largest = layers == if config.family == Family::Gemma2 { 46 } else { 62 };
        let assumed = if is_largest { config.width / config.heads } else { config.head_width };
        self.query_gain = (config.attention_scale * (assumed as f64).sqrt()) as f32;
        Ok(())
    }

    fn positions(&mut self, rope: &Rope, is_llama: bool, family: Family) -> Result<()> {
        let pairs = rope.frequencies.len();
        self.put("rope.dimension_count", 2 * pairs);
        self.put("rope.freq_base", rope.theta);
        let plain = |pair: usize| rope.theta.powf(-(pair as f64) / pairs as f64);
        let divisors = || (0..pairs).map(|pair| (plain(pair) / f64::from(rope.frequencies[pair])) as f32).collect();
        match rope.scaling {
            Scaling::None => {}
            Scaling::Linear(factor) => {
                self.put("rope.scaling.type", "linear");
                self.put("rope.scaling.factor", factor);
            }
            Scaling::Yarn { factor, trained_context } => {
                self.put("rope.scaling.type", "yarn");
                self.put("rope.scaling.factor", factor);
                self.put("rope.scaling.original_context_length", trained_context);
            }
            Scaling::Other if is_llama => {
                self.tables.push(("rope_freqs.weight", divisors()));
                self.query_gain = rope.amplitude.powi(2) as f32;
            }
            Scaling::Other if family == Family::Phi3 => {
                self.tables
                    .extend(["rope_factors_long.weight", "rope_factors_short.weight"].map(|name| (name, divisors())));
                self.put("rope.scaling.attn_factor", rope.amplitude);
                self.put("rope.scaling.original_context_length", self.context);
            }
            Scaling::Other => bail!("llama.cpp does not have its RoPE scaling for this architecture"),
        }
        Ok(())
    }
}
