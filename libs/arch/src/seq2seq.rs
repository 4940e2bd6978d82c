//! The configs and blocks of models with an encoder: T5 and mT5; and BART, mBART, Marian and M2M100, which differ
//! only in where their norms stand and in their positions.

use anyhow::{Result, ensure};

use crate::{
    BlockLayout, CrossLayout, DropoutRates, Expansion, Family, Keys, LinearLayout, ModelConfig, NormLayout, Positions,
    Projections, StackLayout, TensorLayout, config::named_activation,
};

/// T5's positions are relative, so it has no limit of its own.
const T5_CONTEXT: usize = 16384;

impl ModelConfig {
    pub(crate) fn parse_t5(family: Family, keys: Keys) -> Result<Self> {
        let is_multilingual = family == Family::Mt5;
        let [vocabulary, mlp_width, layers, heads] =
            if is_multilingual { [250_112, 1024, 8, 6] } else { [32128, 2048, 6, 8] };
        let (width, layers) = (keys.size("d_model", 512)?, keys.size("num_layers", layers)?);
        let feed: String = keys.or("feed_forward_proj", if is_multilingual { "gated-gelu" } else { "relu" }.into())?;
        let usual = if feed == "gated-gelu" { "gelu_new" } else { feed.trim_start_matches("gated-") };
        let (buckets, distance) =
            (keys.size("relative_attention_num_buckets", 32)?, keys.size("relative_attention_max_distance", 128)?);
        ensure!(
            buckets >= 4 && 2 * distance > buckets,
            "the relative attention needs 4 or more buckets, and a distance above half of them"
        );
        let (tied_head, rate) = (keys.or("tie_word_embeddings", true)?, keys.rate("dropout_rate", 0.1)?);
        let is_scaled = !is_multilingual && keys.or("scale_decoder_outputs", tied_head)?;
        let encoder = Self {
            mlp_width: keys.size("d_ff", mlp_width)?,
            head_width: keys.size("d_kv", 64)?,
            norm_epsilon: keys.or("layer_norm_epsilon", 1e-6)?,
            activation: named_activation(keys, "dense_act_fn", usual)?,
            gated: feed.starts_with("gated-"),
            positions: Some(Positions::Relative { buckets, distance }),
            attention_scale: 1.0,
            causal: false,
            dropout: DropoutRates::everywhere(family, rate),
            tied_head,
            ..Self::plain(
                family,
                [keys.size("vocab_size", vocabulary)?, width, layers, keys.size("num_heads", heads)?, T5_CONTEXT],
            )
        };
        Ok(Self {
            windows: vec![None; keys.size("num_decoder_layers", layers)?],
            output_scale: if is_scaled { (width as f64).sqrt().recip() } else { 1.0 },
            causal: true,
            encoder: Some(encoder.clone().into()),
            ..encoder
        })
    }

    pub(crate) fn parse_bart(family: Family, keys: Keys) -> Result<Self> {
        let (is_m2m, width) = (family == Family::M2m100, keys.size("d_model", 1024)?);
        ensure!(keys.or("tie_word_embeddings", true)?, "`tie_word_embeddings: false` is not supported");
        let (vocabulary, padding) = match family {
            Family::Marian => (58101, 58100),
            Family::M2m100 => (128_112, 1),
            _ => (50265, 1),
        };
        let (vocabulary, padding) = (keys.size("vocab_size", vocabulary)?, keys.or("pad_token_id", padding)?);
        ensure!(padding < vocabulary, "`pad_token_id` is past the vocabulary");
        ensure!(width >= 4 && width % 2 == 0, "`d_model` must be even, and 4 or more");
        let rate = keys.rate("dropout", 0.1)?;
        let stack = |side: &str| {
            let (layers, heads) =
                (keys.size(&format!("{side}_layers"), 12)?, keys.size(&format!("{side}_attention_heads"), 16)?);
            ensure!(width % heads == 0, "`{side}_attention_heads` must divide `d_model`");
            Ok(Self {
                mlp_width: keys.size(&format!("{side}_ffn_dim"), 4096)?,
                activation: named_activation(keys, "activation_function", if is_m2m { "relu" } else { "gelu" })?,
                positions: Some(match family {
                    Family::Marian => Positions::Sinusoidal { offset: 0, steps: width / 2 },
                    Family::M2m100 => Positions::Sinusoidal { offset: padding + 1, steps: width / 2 - 1 },
                    _ => Positions::Learned { offset: 2 },
                }),
                embedding_scale: if keys.or("scale_embedding", is_m2m)? { (width as f64).sqrt() } else { 1.0 },
                padding: Some(padding),
                post_norm: matches!(family, Family::Bart | Family::Marian),
                causal: side == "decoder",
                dropout: DropoutRates {
                    embedding: rate,
                    residual: rate,
                    attention: keys.rate("attention_dropout", if is_m2m { 0.1 } else { 0.0 })?,
                    activation: keys.rate("activation_dropout", 0.0)?,
                    output: 0.0,
                },
                ..Self::plain(family, [vocabulary, width, layers, heads, keys.size("max_position_embeddings", 1024)?])
            })
        };
        Ok(Self { encoder: Some(stack("encoder")?.into()), ..stack("decoder")? })
    }
}

impl StackLayout {
    pub(crate) fn of_seq2seq(config: &ModelConfig) -> Self {
        let (side, is_t5) = (if config.causal { "decoder" } else { "encoder" }, config.family.is_t5());
        let (root, blocks) = if is_t5 { (side.to_owned(), "block") } else { (format!("model.{side}"), "layers") };
        let norm = |name: &str| NormLayout::new(&format!("{root}.{name}"), config.width, config.family);
        let table =
            |name: &str, shape: [usize; 2]| TensorLayout { name: format!("{root}.{name}.weight"), shape: shape.into() };
        Self {
            positions: match config.positions {
                Some(Positions::Learned { offset }) => {
                    Some(table("embed_positions", [config.context + offset, config.width]))
                }
                Some(Positions::Relative { buckets, .. }) => {
                    Some(table("block.0.layer.0.SelfAttention.relative_attention_bias", [buckets, config.heads]))
                }
                _ => None,
            },
            embedding_norm: matches!(config.family, Family::Bart | Family::MBart).then(|| norm("layernorm_embedding")),
            blocks: (0..config.windows.len()).map(|layer| block(config, &format!("{root}.{blocks}.{layer}"))).collect(),
            final_norm: (!config.post_norm).then(|| norm(if is_t5 { "final_layer_norm" } else { "layer_norm" })),
        }
    }
}

fn block(config: &ModelConfig, prefix: &str) -> BlockLayout {
    let (&ModelConfig { family, width, mlp_width, .. }, is_t5) = (config, config.family.is_t5());
    let norm = |name: &str| NormLayout::new(&format!("{prefix}.{name}"), width, family);
    let linear =
        |name: String, inputs, outputs| LinearLayout::new(format!("{prefix}.{name}"), [inputs, outputs], false, !is_t5);
    let attention = |module: &str| {
        let [query, key, value, output] =
            if is_t5 { ["q", "k", "v", "o"] } else { ["q_proj", "k_proj", "v_proj", "out_proj"] };
        let inner = config.heads * config.head_width;
        (
            [query, key, value].map(|name| linear(format!("{module}.{name}"), width, inner)),
            linear(format!("{module}.{output}"), inner, width),
        )
    };
    let [own, own_norm, cross, cross_norm] = match is_t5 {
        true => ["layer.0.SelfAttention", "layer.0.layer_norm", "layer.1.EncDecAttention", "layer.1.layer_norm"],
        false => ["self_attn", "self_attn_layer_norm", "encoder_attn", "encoder_attn_layer_norm"],
    };
    let (last, (projections, attention_output)) = (format!("layer.{}", 1 + usize::from(config.causal)), attention(own));
    let in_mlp = |t5: &str, bart: &str| if is_t5 { format!("{last}.{t5}") } else { bart.into() };
    let up = |name: &str| linear(in_mlp(&format!("DenseReluDense.{name}"), "fc1"), width, mlp_width);
    BlockLayout {
        attention_norm: norm(own_norm),
        projections: Projections::Separate(projections),
        query_key_norms: None,
        attention_output,
        cross: config.causal.then(|| attention(cross)).map(|(projections, output)| CrossLayout {
            norm: norm(cross_norm),
            projections,
            output,
        }),
        mlp_norm: norm(&in_mlp("layer_norm", "final_layer_norm")),
        expansion: if config.gated { Expansion::Gated(["wi_0", "wi_1"].map(up)) } else { Expansion::Plain(up("wi")) },
        down: linear(in_mlp("DenseReluDense.wo", "fc2"), mlp_width, width),
        output_norms: None,
    }
}
