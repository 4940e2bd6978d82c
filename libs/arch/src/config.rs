//! A Transformers `config.json`, reduced to one description of a decoder. Absent keys take Transformers' defaults.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Rope, read_json};

const MAX_LAYERS: usize = 1024;
const MAX_SIZE: usize = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Gpt2,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    Relu,
}

#[derive(Clone, Debug)]
pub struct DecoderConfig {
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
    /// Absent where positions are a learned embedding.
    pub rope: Option<Rope>,
    pub tied_head: bool,
    pub query_key_value_bias: bool,
    pub attention_output_bias: bool,
    pub mlp_bias: bool,
}

impl DecoderConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        Self::parse(&read_json(&path)?).with_context(|| path.display().to_string())
    }

    pub fn parse(json: &Value) -> Result<Self> {
        let keys = Keys(json);
        let family = match keys.required::<String>("model_type")?.as_str() {
            "llama" => Family::Llama,
            "mistral" => Family::Mistral,
            "qwen2" => Family::Qwen2,
            "qwen3" => Family::Qwen3,
            "gpt2" => Family::Gpt2,
            other => bail!(
                "the architecture `{other}` is not supported; Luthier trains llama, mistral, qwen2, qwen3 and gpt2"
            ),
        };
        refuse_unsupported(json)?;
        let config = if family == Family::Gpt2 { Self::parse_gpt2(keys)? } else { Self::parse_rotary(family, keys)? };
        ensure!(config.windows.len() <= MAX_LAYERS, "more than {MAX_LAYERS} layers are not supported");
        ensure!(config.heads % config.key_heads == 0, "`num_key_value_heads` must divide `num_attention_heads`");
        Ok(config)
    }

    fn parse_gpt2(keys: Keys) -> Result<Self> {
        let (width, heads) = (keys.size("n_embd", 768)?, keys.size("n_head", 12)?);
        ensure!(width % heads == 0, "`n_head` must divide `n_embd`");
        Ok(Self {
            family: Family::Gpt2,
            vocabulary: keys.size("vocab_size", 50257)?,
            width,
            mlp_width: keys.size("n_inner", 4 * width)?,
            heads,
            key_heads: heads,
            head_width: width / heads,
            context: keys.size("n_positions", 1024)?,
            norm_epsilon: keys.or("layer_norm_epsilon", 1e-5)?,
            activation: activation(keys, "activation_function", "gelu_new")?,
            windows: vec![None; keys.size("n_layer", 12)?],
            rope: None,
            tied_head: keys.or("tie_word_embeddings", true)?,
            query_key_value_bias: true,
            attention_output_bias: true,
            mlp_bias: true,
        })
    }

    fn parse_rotary(family: Family, keys: Keys) -> Result<Self> {
        let (vocabulary, mlp_width, context, key_heads) = match family {
            Family::Llama => (32000, 11008, 2048, None),
            Family::Mistral => (32000, 14336, 131_072, Some(8)),
            _ => (151_936, 22016, 32768, Some(32)),
        };
        let (width, heads) = (keys.size("hidden_size", 4096)?, keys.size("num_attention_heads", 32)?);
        let key_heads = if keys.0.get("num_key_value_heads").is_some() { None } else { key_heads };
        let head_width = keys.size("head_dim", if family == Family::Qwen3 { 128 } else { width / heads })?;
        ensure!(head_width % 2 == 0, "an odd `head_dim` is not supported");
        let context = keys.size("max_position_embeddings", context)?;
        let rope = Rope::parse(keys, head_width, context)?;
        let attention_bias = matches!(family, Family::Llama | Family::Qwen3) && keys.or("attention_bias", false)?;
        Ok(Self {
            family,
            vocabulary: keys.size("vocab_size", vocabulary)?,
            width,
            mlp_width: keys.size("intermediate_size", mlp_width)?,
            heads,
            key_heads: keys.size("num_key_value_heads", key_heads.unwrap_or(heads))?,
            head_width,
            context: context.max(rope.stretched_context),
            norm_epsilon: keys.or("rms_norm_eps", 1e-6)?,
            activation: activation(keys, "hidden_act", "silu")?,
            windows: windows(family, keys)?,
            rope: Some(rope),
            tied_head: keys.or("tie_word_embeddings", false)?,
            query_key_value_bias: attention_bias || family == Family::Qwen2,
            attention_output_bias: attention_bias,
            mlp_bias: family == Family::Llama && keys.or("mlp_bias", false)?,
        })
    }
}

fn refuse_unsupported(json: &Value) -> Result<()> {
    let supported_values = [
        ("quantization_config", Value::Null),
        ("auto_map", Value::Null),
        ("per_layer_config", Value::Null),
        ("is_causal", true.into()),
        ("add_cross_attention", false.into()),
        ("scale_attn_weights", true.into()),
        ("scale_attn_by_inverse_layer_idx", false.into()),
        ("rope_interleaved", false.into()),
    ];
    for (key, supported) in supported_values {
        ensure!(json[key].is_null() || json[key] == supported, "`{key}: {}` is not supported", json[key]);
    }
    Ok(())
}

fn activation(keys: Keys, key: &str, default: &str) -> Result<Activation> {
    Ok(match keys.or(key, default.to_owned())?.as_str() {
        "silu" | "swish" => Activation::Silu,
        "gelu" => Activation::Gelu,
        "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" => Activation::GeluTanh,
        "relu" => Activation::Relu,
        other => bail!("`{key}: {other}` is not supported"),
    })
}

fn windows(family: Family, keys: Keys) -> Result<Vec<Option<usize>>> {
    let layers = keys.size("num_hidden_layers", 32)?;
    // Null means no window, and an absent key the default one.
    let window = (keys.0.get("sliding_window") != Some(&Value::Null)).then(|| keys.size("sliding_window", 4096));
    let layer_types = keys.optional::<Vec<String>>("layer_types")?;
    match family {
        Family::Mistral => {
            ensure!(layer_types.is_none(), "`layer_types` is not supported for mistral");
            Ok(vec![window.transpose()?; layers])
        }
        Family::Qwen2 | Family::Qwen3 if keys.or("use_sliding_window", false)? => {
            let window = window.transpose()?;
            let Some(layer_types) = layer_types else {
                let first_windowed = keys.or("max_window_layers", 28)?;
                return Ok((0..layers).map(|layer| window.filter(|_| layer >= first_windowed)).collect());
            };
            ensure!(layer_types.len() == layers, "`layer_types` needs one entry for each of {layers} layers");
            let of_type = |name: &String| match name.as_str() {
                "full_attention" => Ok(None),
                "sliding_attention" => Ok(window),
                other => bail!("the layer type `{other}` is not supported"),
            };
            layer_types.iter().map(of_type).collect()
        }
        _ => match layer_types.iter().flatten().find(|name| *name != "full_attention") {
            Some(other) => bail!("the layer type `{other}` is not supported here"),
            None => Ok(vec![None; layers]),
        },
    }
}

/// Typed access to a JSON object, with errors that name the key.
#[derive(Clone, Copy)]
pub struct Keys<'a>(pub &'a Value);

impl Keys<'_> {
    pub fn optional<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        serde_json::from_value(self.0[key].clone()).with_context(|| format!("`{key}`"))
    }

    pub fn required<T: DeserializeOwned>(self, key: &str) -> Result<T> {
        self.optional(key)?.with_context(|| format!("`{key}` is missing"))
    }

    pub fn or<T: DeserializeOwned>(self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    fn size(self, key: &str, default: usize) -> Result<usize> {
        let size = self.or(key, default)?;
        ensure!((1..=MAX_SIZE).contains(&size), "`{key}` must be from 1 to {MAX_SIZE}, not {size}");
        Ok(size)
    }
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
            let message = format!("{:#}", DecoderConfig::parse(&config).unwrap_err());
            assert!(message.contains(name), "{config}: {message}");
        }
    }

    #[test]
    fn a_null_window_is_none_and_an_absent_one_is_the_default() {
        let window = |config| DecoderConfig::parse(&config).unwrap().windows[31];
        assert_eq!(window(json!({"model_type": "mistral"})), Some(4096));
        assert_eq!(window(json!({"model_type": "mistral", "sliding_window": null})), None);
        assert_eq!(window(json!({"model_type": "qwen2", "sliding_window": 8})), None);
        assert_eq!(window(json!({"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": true})), Some(8));
    }
}
