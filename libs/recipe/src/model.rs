//! The model that a run starts from: one that exists, or a new one. The doc comments are the user's reference.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Model {
    Name(#[schemars(length(min = 1))] String),
    New(NewModel),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NewModel {
    /// A new model's style: see [Training from scratch](pretraining.md).
    pub architecture: Architecture,
    /// `characters`; `bpe`, which is trained on the data; or the Hub id or folder of a tokenizer, such as `gpt2`.
    #[schemars(length(min = 1))]
    pub tokenizer: String,
    /// The most tokens that `bpe` learns. 8192 when absent.
    #[schemars(range(min = 257, max = 1_000_000))]
    pub vocabulary: Option<usize>,
    /// Blocks of attention and MLP.
    #[schemars(range(min = 1, max = 1024))]
    pub layers: usize,
    /// Attention heads, which share the width.
    #[schemars(range(min = 1, max = 1024))]
    pub heads: usize,
    /// The values that stand for each token.
    #[schemars(range(min = 2, max = 65536))]
    pub width: usize,
    /// The most tokens that the model sees.
    #[schemars(range(min = 4, max = 1_048_576))]
    pub context: usize,
    /// On the embeddings, the attention weights, and what each block adds.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub dropout: f64,
    /// Whether layers learn a bias. When absent, in `gpt2` they do, and in `llama` they do not.
    pub bias: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Architecture {
    Gpt2,
    Llama,
}

impl Default for NewModel {
    fn default() -> Self {
        Self {
            architecture: Architecture::Gpt2,
            tokenizer: Self::CHARACTERS.into(),
            vocabulary: None,
            layers: 6,
            heads: 6,
            width: 384,
            context: 256,
            dropout: 0.0,
            bias: None,
        }
    }
}

impl NewModel {
    pub const CHARACTERS: &str = "characters";
    pub const BPE: &str = "bpe";

    pub(crate) fn is_made_from_data(tokenizer: &str) -> bool {
        [Self::CHARACTERS, Self::BPE].contains(&tokenizer)
    }

    pub(crate) fn resolve(&mut self) {
        self.bias.get_or_insert(self.architecture == Architecture::Gpt2);
        self.vocabulary = self.vocabulary.or((self.tokenizer == Self::BPE).then_some(8192));
    }

    /// Its `config.json`, but for what depends on the tokenizer.
    pub fn config(&self) -> Value {
        let Self { layers, heads, width, context, dropout, bias, .. } = self;
        let mut config = match self.architecture {
            // Transformers' GPT-2 always has biases. With `bias: false` they stay at zero.
            Architecture::Gpt2 => json!({
                "model_type": "gpt2", "n_layer": layers, "n_head": heads, "n_embd": width, "n_positions": context,
                "activation_function": "gelu", "attn_pdrop": dropout, "bias": bias,
            }),
            Architecture::Llama => json!({
                "model_type": "llama", "num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": width,
                "intermediate_size": (8 * width / 3).next_multiple_of(32), "max_position_embeddings": context,
                "rms_norm_eps": 1e-5, "attention_dropout": dropout, "attention_bias": bias, "mlp_bias": bias,
            }),
        };
        (config["embd_pdrop"], config["resid_pdrop"], config["tie_word_embeddings"]) =
            (json!(dropout), json!(dropout), json!(true));
        config
    }
}

impl Model {
    pub fn name(&self) -> Option<&str> {
        if let Self::Name(name) = self { Some(name) } else { None }
    }

    pub fn described(&self) -> Option<&NewModel> {
        if let Self::New(model) = self { Some(model) } else { None }
    }

    /// What must be found: the model, or a new one's tokenizer.
    pub fn reference(&self) -> Option<&str> {
        self.name().or(self
            .described()
            .map(|model| model.tokenizer.as_str())
            .filter(|name| !NewModel::is_made_from_data(name)))
    }

    /// Gives [`Self::reference`] another name.
    pub fn pin(&mut self, pinned: &str) {
        if self.reference().is_some() {
            let (Self::Name(name) | Self::New(NewModel { tokenizer: name, .. })) = self;
            *name = pinned.into();
        }
    }
}

/// Without any revision.
impl fmt::Display for Model {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Name(name) => formatter.write_str(crate::split_revision(name).0),
            Self::New(NewModel { architecture, layers, width, .. }) => {
                write!(formatter, "new {architecture} {layers}x{width}")
            }
        }
    }
}
