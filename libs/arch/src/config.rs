//! A Transformers `config.json`, reduced to one description of a model. Absent keys take Transformers' defaults.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::{Keys, Rope, TaskHead, read_json};

const MAX_LAYERS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Gemma2,
    Gemma3,
    Phi3,
    GptNeoX,
    Gpt2,
    T5,
    Mt5,
    Bart,
    MBart,
    Marian,
    M2m100,
}

/// Each with its `model_type`, and its Transformers classes for text and, without an encoder, for labels.
const FAMILIES: [(Family, &str, [&str; 2]); 15] = [
    (Family::Llama, "llama", ["LlamaForCausalLM", "LlamaForSequenceClassification"]),
    (Family::Mistral, "mistral", ["MistralForCausalLM", "MistralForSequenceClassification"]),
    (Family::Qwen2, "qwen2", ["Qwen2ForCausalLM", "Qwen2ForSequenceClassification"]),
    (Family::Qwen3, "qwen3", ["Qwen3ForCausalLM", "Qwen3ForSequenceClassification"]),
    (Family::Gemma2, "gemma2", ["Gemma2ForCausalLM", "Gemma2ForSequenceClassification"]),
    (Family::Gemma3, "gemma3_text", ["Gemma3ForCausalLM", "Gemma3TextForSequenceClassification"]),
    (Family::Phi3, "phi3", ["Phi3ForCausalLM", "Phi3ForSequenceClassification"]),
    (Family::GptNeoX, "gpt_neox", ["GPTNeoXForCausalLM", "GPTNeoXForSequenceClassification"]),
    (Family::Gpt2, "gpt2", ["GPT2LMHeadModel", "GPT2ForSequenceClassification"]),
    (Family::T5, "t5", ["T5ForConditionalGeneration", ""]),
    (Family::Mt5, "mt5", ["MT5ForConditionalGeneration", ""]),
    (Family::Bart, "bart", ["BartForConditionalGeneration", ""]),
    (Family::MBart, "mbart", ["MBartForConditionalGeneration", ""]),
    (Family::Marian, "marian", ["MarianMTModel", ""]),
    (Family::M2m100, "m2m_100", ["M2M100ForConditionalGeneration", ""]),
];

impl Family {
    /// Its embeddings are scaled up, and its norms store their gain less one.
    pub fn is_gemma(self) -> bool {
        matches!(self, Self::Gemma2 | Self::Gemma3)
    }

    pub fn is_t5(self) -> bool {
        matches!(self, Self::T5 | Self::Mt5)
    }

    pub fn is_like_bart(self) -> bool {
        matches!(self, Self::Bart | Self::MBart | Self::Marian | Self::M2m100)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    Relu,
}

/// Other than by rotation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Positions {
    /// The table's first `offset` rows are not used.
    Learned { offset: usize },
    /// Sines and then cosines, whose frequency falls to 1e-4 in `steps`.
    Sinusoidal { offset: usize, steps: usize },
    /// A learned bias on the attention scores, the same for all distances past `distance`.
    Relative { buckets: usize, distance: usize },
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DropoutRates {
    pub embedding: f64,
    /// On what attention and the MLP add.
    pub residual: f64,
    pub attention: f64,
    /// Within the MLP.
    pub activation: f64,
    /// After the last norm.
    pub output: f64,
}

impl DropoutRates {
    /// At each place where the family has dropout.
    pub fn everywhere(family: Family, rate: f64) -> Self {
        let [activation, output] =
            [family.is_t5() || family.is_like_bart(), family.is_t5()].map(|has| if has { rate } else { 0.0 });
        Self { embedding: rate, residual: rate, attention: rate, activation, output }
    }
}

/// The decoder, and all that is not the encoder's own.
#[derive(Clone, Debug)]
pub struct ModelConfig {
    pub family: Family,
    pub vocabulary: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    pub context: usize,
    pub norm_epsilon: f64,
    pub activation: Activation,
    /// One entry a layer: how many tokens a query sees, itself included, where that is limited.
    pub windows: Vec<Option<usize>>,
    pub positions: Option<Positions>,
    pub rope: Option<Rope>,
    /// For the layers with a window, where they have their own.
    pub window_rope: Option<Rope>,
    pub attention_scale: f64,
    /// Attention scores and logits pass through `cap * tanh(x / cap)`.
    pub attention_cap: Option<f64>,
    pub logit_cap: Option<f64>,
    /// The MLP reads the block's input, and not the attention's result.
    pub parallel_residual: bool,
    /// In place of the head that gives tokens.
    pub task_head: Option<TaskHead>,
    pub tied_head: bool,
    pub query_key_value_bias: bool,
    pub attention_output_bias: bool,
    pub mlp_bias: bool,
    /// False where biases are stored, but stay at zero.
    pub learns_biases: bool,
    pub gated: bool,
    /// Norms follow each sum, and do not precede each layer.
    pub post_norm: bool,
    /// False for an encoder.
    pub causal: bool,
    pub embedding_scale: f64,
    /// On what the head reads.
    pub output_scale: f64,
    /// The token whose embedding learns nothing from being read.
    pub padding: Option<usize>,
    pub dropout: DropoutRates,
    pub encoder: Option<Box<ModelConfig>>,
}

impl ModelConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        Self::parse(&read_json(&path)?).with_context(|| path.display().to_string())
    }

    pub fn parse(json: &Value) -> Result<Self> {
        let keys = Keys(json);
        let name: String = keys.required("model_type")?;
        let Some(&(family, ..)) = FAMILIES.iter().find(|(_, known, _)| *known == name) else {
            let known = FAMILIES.map(|(_, name, _)| name).join(", ");
            bail!("the architecture `{name}` is not supported; Luthier trains {known}");
        };
        refuse_unsupported(family, json)?;
        let config = match family {
            Family::Gpt2 => Self::parse_gpt2(keys)?,
            _ if family.is_t5() => Self::parse_t5(family, keys)?,
            _ if family.is_like_bart() => Self::parse_bart(family, keys)?,
            _ => Self::parse_rotary(family, keys)?,
        };
        let layers = config.encoder.as_ref().map_or(0, |encoder| encoder.windows.len()).max(config.windows.len());
        ensure!(layers <= MAX_LAYERS, "more than {MAX_LAYERS} layers are not supported");
        ensure!(config.heads % config.key_heads == 0, "`num_key_value_heads` must divide `num_attention_heads`");
        Ok(config)
    }

    /// Its class in Transformers.
    pub fn class(&self) -> &'static str {
        let classes = FAMILIES.iter().find(|(family, ..)| *family == self.family);
        classes.map_or("", |(.., classes)| classes[usize::from(self.task_head.is_some())])
    }

    /// A block as GPT-2 has it, from which each family departs.
    pub(crate) fn plain(family: Family, [vocabulary, width, layers, heads, context]: [usize; 5]) -> Self {
        Self {
            family,
            vocabulary,
            width,
            mlp_width: 4 * width,
            heads,
            key_heads: heads,
            head_width: width / heads,
            context,
            norm_epsilon: 1e-5,
            activation: Activation::GeluTanh,
            windows: vec![None; layers],
            positions: None,
            rope: None,
            window_rope: None,
            attention_scale: ((width / heads) as f64).sqrt().recip(),
            attention_cap: None,
            logit_cap: None,
            parallel_residual: false,
            task_head: None,
            tied_head: true,
            query_key_value_bias: true,
            attention_output_bias: true,
            mlp_bias: true,
            learns_biases: true,
            gated: false,
            post_norm: false,
            causal: true,
            embedding_scale: 1.0,
            output_scale: 1.0,
            padding: None,
            dropout: DropoutRates::default(),
            encoder: None,
        }
    }

    fn parse_gpt2(keys: Keys) -> Result<Self> {
        let (width, heads) = (keys.size("n_embd", 768)?, keys.size("n_head", 12)?);
        ensure!(width % heads == 0, "`n_head` must divide `n_embd`");
        let sizes =
            [keys.size("vocab_size", 50257)?, width, keys.size("n_layer", 12)?, heads, keys.size("n_positions", 1024)?];
        Ok(Self {
            mlp_width: keys.size("n_inner", 4 * width)?,
            norm_epsilon: keys.or("layer_norm_epsilon", 1e-5)?,
            activation: named_activation(keys, "activation_function", "gelu_new")?,
            positions: Some(Positions::Learned { offset: 0 }),
            task_head: TaskHead::parse(keys)?,
            tied_head: keys.or("tie_word_embeddings", true)?,
            learns_biases: keys.or("bias", true)?,
            ..Self::plain(Family::Gpt2, sizes)
        })
    }

    fn parse_rotary(family: Family, keys: Keys) -> Result<Self> {
        use Family::*;
        let ([vocabulary, width, mlp_width, layers, heads, context], key_heads, head_width) = match family {
            Llama => ([32000, 4096, 11008, 32, 32, 2048], None, None),
            Mistral => ([32000, 4096, 14336, 32, 32, 131_072], Some(8), None),
            Gemma2 => ([256_000, 2304, 9216, 26, 8, 8192], Some(4), Some(256)),
            Gemma3 => ([262_208, 2304, 9216, 26, 8, 131_072], Some(4), Some(256)),
            Phi3 => ([32064, 3072, 8192, 32, 32, 4096], None, None),
            GptNeoX => ([50432, 6144, 24576, 44, 64, 2048], None, None),
            _ => ([151_936, 4096, 22016, 32, 32, 32768], Some(32), (family == Qwen3).then_some(128)),
        };
        let (width, heads) = (keys.size("hidden_size", width)?, keys.size("num_attention_heads", heads)?);
        let key_heads = if keys.0.get("num_key_value_heads").is_some() { None } else { key_heads };
        let head_width = keys.size("head_dim", head_width.unwrap_or(width / heads))?;
        ensure!(head_width % 2 == 0, "an odd `head_dim` is not supported");
        let (rope, window_rope) =
            Rope::parse(family, keys, head_width, keys.size("max_position_embeddings", context)?)?;
        let (is_gemma, is_neox) = (family.is_gemma(), family == GptNeoX);
        let attention_bias = !matches!(family, Mistral | Qwen2 | Phi3) && keys.or("attention_bias", is_neox)?;
        let scale_by = if is_gemma { keys.or("query_pre_attn_scalar", 256.0)? } else { head_width as f64 };
        let cap = |key, usual: f64| keys.nullable(key, (family == Gemma2).then_some(usual));
        let plain = Self::plain(family, [keys.size("vocab_size", vocabulary)?, width, 0, heads, rope.context]);
        Ok(Self {
            mlp_width: keys.size("intermediate_size", mlp_width)?,
            key_heads: if is_neox { heads } else { keys.size("num_key_value_heads", key_heads.unwrap_or(heads))? },
            head_width,
            norm_epsilon: match family {
                GptNeoX => keys.or("layer_norm_eps", 1e-5)?,
                _ => keys.or("rms_norm_eps", if family == Phi3 { 1e-5 } else { 1e-6 })?,
            },
            activation: match is_gemma {
                true => named_activation(keys, "hidden_activation", "gelu_pytorch_tanh")?,
                false => named_activation(keys, "hidden_act", if is_neox { "gelu" } else { "silu" })?,
            },
            windows: windows(family, keys, keys.size("num_hidden_layers", layers)?)?,
            rope: Some(rope),
            window_rope,
            attention_scale: scale_by.sqrt().recip(),
            attention_cap: cap("attn_logit_softcapping", 50.0)?.filter(|_| family == Gemma2),
            logit_cap: cap("final_logit_softcapping", 30.0)?.filter(|_| is_gemma),
            parallel_residual: is_neox && keys.or("use_parallel_residual", true)?,
            task_head: TaskHead::parse(keys)?,
            tied_head: keys.or("tie_word_embeddings", is_gemma)?,
            query_key_value_bias: attention_bias || family == Qwen2,
            attention_output_bias: attention_bias,
            mlp_bias: is_neox || (family == Llama && keys.or("mlp_bias", false)?),
            gated: !is_neox,
            embedding_scale: if is_gemma { (width as f64).sqrt() } else { 1.0 },
            ..plain
        })
    }
}

fn refuse_unsupported(family: Family, json: &Value) -> Result<()> {
    let supported_values = [
        ("quantization_config", Value::Null),
        // Phi-3 was published with the code that Transformers then took in.
        ("auto_map", if family == Family::Phi3 { json["auto_map"].clone() } else { Value::Null }),
        ("per_layer_config", Value::Null),
        ("is_causal", true.into()),
        ("use_bidirectional_attention", false.into()),
        ("add_cross_attention", false.into()),
        ("scale_attn_weights", true.into()),
        ("scale_attn_by_inverse_layer_idx", false.into()),
        ("rope_interleaved", false.into()),
        ("share_encoder_decoder_embeddings", true.into()),
    ];
    for (key, supported) in supported_values {
        ensure!(json[key].is_null() || json[key] == supported, "`{key}: {}` is not supported", json[key]);
    }
    Ok(())
}

pub(crate) fn named_activation(keys: Keys, key: &str, default: &str) -> Result<Activation> {
    Ok(match keys.or(key, default.to_owned())?.as_str() {
        "silu" | "swish" => Activation::Silu,
        "gelu" => Activation::Gelu,
        "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" => Activation::GeluTanh,
        "relu" => Activation::Relu,
        other => bail!("`{key}: {other}` is not supported"),
    })
}

fn windows(family: Family, keys: Keys, layers: usize) -> Result<Vec<Option<usize>>> {
    let window = keys.nullable("sliding_window", (family != Family::Phi3).then_some(4096))?;
    let is_qwen = matches!(family, Family::Qwen2 | Family::Qwen3) && keys.or("use_sliding_window", false)?;
    let (is_mixed, is_everywhere) = (is_qwen || family.is_gemma(), matches!(family, Family::Mistral | Family::Phi3));
    ensure!(window != Some(0) || !(is_mixed || is_everywhere), "`sliding_window` must be 1 or more");
    let Some(layer_types) = keys.optional::<Vec<String>>("layer_types")? else {
        let first_windowed = keys.or("max_window_layers", 28)?;
        let period = if family == Family::Gemma3 { keys.size("sliding_window_pattern", 6)? } else { 2 };
        let has_window = |layer: usize| {
            is_everywhere
                || (is_qwen && layer >= first_windowed)
                || (family.is_gemma() && !(layer + 1).is_multiple_of(period))
        };
        return Ok((0..layers).map(|layer| window.filter(|_| has_window(layer))).collect());
    };
    let of_type = |name: &String| match name.as_str() {
        "full_attention" if !is_everywhere => Ok(None),
        "sliding_attention" if is_mixed => Ok(window),
        other => bail!("the layer type `{other}` is not supported here"),
    };
    let windows: Vec<_> = layer_types.iter().map(of_type).collect::<Result<_>>()?;
    ensure!(windows.len() == layers, "`layer_types` needs one entry for each of {layers} layers");
    Ok(windows)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn unsupported_features_are_refused_by_name() {
        for (config, name) in [
            (json!({"model_type": "mamba"}), "mamba"),
            (json!({"model_type": "llama", "quantization_config": {"bits": 4}}), "quantization_config"),
            (json!({"model_type": "llama", "auto_map": {"AutoModel": "a.B"}}), "auto_map"),
            (json!({"model_type": "llama", "hidden_act": "xielu"}), "xielu"),
            (json!({"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 2}}), "dynamic"),
            (json!({"model_type": "llama", "partial_rotary_factor": 0.5}), "partial_rotary_factor"),
            (json!({"model_type": "llama", "num_attention_heads": 0}), "num_attention_heads"),
            (json!({"model_type": "qwen3", "layer_types": ["linear_attention"]}), "linear_attention"),
            (json!({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": true}), "inverse_layer_idx"),
        ] {
            let message = format!("{:#}", ModelConfig::parse(&config).unwrap_err());
            assert!(message.contains(name), "{config}: {message}");
        }
    }

    #[test]
    fn a_null_window_is_none_and_an_absent_one_is_the_default() {
        let window = |config| ModelConfig::parse(&config).unwrap().windows[31];
        assert_eq!(window(json!({"model_type": "mistral"})), Some(4096));
        assert_eq!(window(json!({"model_type": "mistral", "sliding_window": null})), None);
        assert_eq!(window(json!({"model_type": "qwen2", "sliding_window": 8})), None);
        assert_eq!(window(json!({"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": true})), Some(8));
    }
}
