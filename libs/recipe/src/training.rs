//! What is trained, and how. The doc comments are the user's reference.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{AutoCount, AutoWord};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Lora {
    /// The adapter's inner width; 16 when absent. A starting adapter supplies all of these but `dropout`.
    #[schemars(range(min = 1, max = 4096))]
    pub rank: Option<usize>,
    /// The adapter's output is scaled by `alpha / rank`. When absent, twice the rank.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub alpha: Option<f64>,
    /// Dropout on the adapter's input.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub dropout: f64,
    /// The layers to adapt, such as `[q_proj, v_proj]`. When absent, every linear layer of the blocks.
    #[schemars(length(min = 1))]
    pub targets: Option<Vec<String>>,
    /// Scale by `alpha / sqrt(rank)`.
    pub rslora: Option<bool>,
    /// DoRA: also learn the length of each output's weights.
    pub dora: Option<bool>,
    /// Layers to train in full, by parts of their names. When absent, `[embed, head]` if tokens are added.
    pub unfreeze: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Quantization {
    Nf4,
    Int8,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Training {
    /// Times through the data; 0 only evaluates. 3 when neither this nor `steps` is given.
    #[schemars(range(max = 1_000_000))]
    pub epochs: Option<usize>,
    /// Optimiser steps, in place of `epochs`.
    #[schemars(range(min = 1))]
    pub steps: Option<usize>,
    /// Rows in one optimiser step.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub batch_size: usize,
    /// The most rows in one pass through the model. It changes speed and memory, never the maths.
    pub micro_batch_size: AutoCount,
    /// Leave out an epoch's last batch if it is short, and not the only one.
    pub drop_last: bool,
    /// When absent, the task's first: see [Tasks](tasks.md).
    pub loss: Option<Loss>,
    /// See [Optimisers](tuning.md#optimisers).
    pub optimizer: Optimizer,
    /// The peak rate. When absent, [by task and optimiser](tuning.md#optimisers): 2e-4 for chat with LoRA and AdamW.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub learning_rate: Option<f64>,
    /// Other peak rates for some weights, by parts of their names, as in `{head: 1e-5}`. The longest match counts.
    pub learning_rates: BTreeMap<String, f64>,
    /// The rate at which a falling schedule ends.
    #[schemars(range(min = 0))]
    pub min_learning_rate: f64,
    /// A share of the peak, at which a falling rate is held once it gets there.
    #[schemars(range(min = 0, max = 1))]
    pub learning_rate_floor: f64,
    /// How the rate falls after the warm-up.
    pub schedule: Schedule,
    /// The polynomial schedule's exponent. 2 when absent.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub power: Option<f64>,
    /// How many times `cosine_with_restarts` falls. 2 when absent.
    #[schemars(range(min = 1))]
    pub cycles: Option<usize>,
    /// Steps in which the rate rises from zero. When absent, 3% of all steps, rounded down.
    pub warmup_steps: Option<usize>,
    /// The warm-up in epochs, in place of `warmup_steps`.
    #[schemars(range(min = 0))]
    pub warmup_epochs: Option<f64>,
    /// The step at which a falling rate gets to its end, and stays. When absent, the last.
    #[schemars(range(min = 1))]
    pub decay_steps: Option<usize>,
    /// The two decay rates of the Adam optimisers. `[0.9, 0.999]` when absent.
    #[schemars(inner(range(min = 0, max = 0.999_999)))]
    pub betas: Option<[f64; 2]>,
    /// For `sgd` and `rmsprop`. 0.9 when absent.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub momentum: Option<f64>,
    /// Keeps the optimiser from dividing by zero. When absent, as in PyTorch.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub epsilon: Option<f64>,
    /// Biases and norms have none.
    #[schemars(range(min = 0))]
    pub weight_decay: f64,
    /// The largest norm of a step's gradient; 0 for no clipping.
    #[schemars(range(min = 0))]
    pub gradient_clip: f64,
    /// The model's own dropout. When absent, an encoder-decoder has its config's, and a pretrained decoder has none.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub dropout: Option<f64>,
    /// With `lora: none`, the weights that stay as they are, by parts of their names.
    pub freeze: Vec<String>,
    /// Whether each epoch takes the rows in a new order.
    pub shuffle: bool,
    /// Fixes the validation split, the data order, first values, dropout and augmentations.
    pub seed: u64,
    /// `auto` is bf16 where the hardware has it, fp16 on other GPUs, and fp32 on other CPUs. Trained weights are always fp32.
    pub precision: Precision,
    /// Keep only each block's input for the backward pass: far less memory, for about half as much time again.
    pub recompute: bool,
    /// Write every Nth step to the log. Each step is in the events and the charts either way.
    #[schemars(range(min = 1))]
    pub log_every: Option<usize>,
    /// Also save a checkpoint every N steps.
    #[schemars(range(min = 1))]
    pub checkpoint_every: Option<usize>,
    /// The most minutes between checkpoints.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub checkpoint_minutes: f64,
    /// How many of the newest checkpoints stay. The best one stays as well.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub keep_checkpoints: usize,
    /// The weights that become `model/` and are scored. When absent, `last`; with `patience`, `best`.
    pub keep: Option<Keep>,
    /// Stop early, after this many evaluations in a row that are no better than the best.
    #[schemars(range(min = 1))]
    pub patience: Option<usize>,
}

impl Default for Training {
    fn default() -> Self {
        Self {
            epochs: None,
            steps: None,
            batch_size: 8,
            micro_batch_size: AutoCount::Auto(AutoWord::Auto),
            drop_last: false,
            loss: None,
            optimizer: Optimizer::Adamw,
            learning_rate: None,
            learning_rates: BTreeMap::new(),
            min_learning_rate: 0.0,
            learning_rate_floor: 0.0,
            schedule: Schedule::Cosine,
            power: None,
            cycles: None,
            warmup_steps: None,
            warmup_epochs: None,
            decay_steps: None,
            betas: None,
            momentum: None,
            epsilon: None,
            weight_decay: 0.0,
            gradient_clip: 1.0,
            dropout: None,
            freeze: Vec::new(),
            shuffle: true,
            seed: 0,
            precision: Precision::Auto,
            recompute: false,
            log_every: None,
            checkpoint_every: None,
            checkpoint_minutes: 10.0,
            keep_checkpoints: 2,
            keep: None,
            patience: None,
        }
    }
}

impl Training {
    /// The most rows in a pass.
    pub fn pass_rows(&self) -> usize {
        self.micro_batch_size.get().unwrap_or(usize::MAX).min(self.batch_size)
    }

    pub fn steps_per_epoch(&self, rows: usize) -> usize {
        if self.drop_last { (rows / self.batch_size).max(1) } else { rows.div_ceil(self.batch_size) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Loss {
    TokenMean,
    RowMean,
    Dpo,
    Hinge,
    Ipo,
    KtoPair,
    Cpo,
    Simpo,
    Orpo,
    CrossEntropy,
    BinaryCrossEntropy,
    Mse,
    Mae,
}

impl Loss {
    /// Whether it compares the model with the one that training began from.
    pub fn has_reference(self) -> bool {
        matches!(self, Self::Dpo | Self::Hinge | Self::Ipo | Self::KtoPair)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Optimizer {
    Adamw,
    Adam,
    #[serde(rename = "adamw_8bit")]
    Adamw8bit,
    Sgd,
    Rmsprop,
    Adadelta,
    Adagrad,
    Adafactor,
}

impl Optimizer {
    pub fn is_adam(self) -> bool {
        matches!(self, Self::Adamw | Self::Adam | Self::Adamw8bit)
    }

    pub fn has_momentum(self) -> bool {
        matches!(self, Self::Sgd | Self::Rmsprop)
    }

    /// Of its state, for each trained value.
    pub fn state_bytes(self) -> u64 {
        match self {
            Self::Adafactor => 0,
            Self::Adamw8bit => 2,
            Self::Sgd | Self::Adagrad => 4,
            Self::Adamw | Self::Adam | Self::Rmsprop | Self::Adadelta => 8,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Schedule {
    Cosine,
    Linear,
    Constant,
    Polynomial,
    CosineWithRestarts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    #[default]
    Auto,
    Fp32,
    Bf16,
    Fp16,
}

impl Precision {
    /// What `auto` comes to on a device.
    pub fn on(self, is_gpu: bool, has_bf16: bool) -> Self {
        match self {
            Self::Auto if has_bf16 => Self::Bf16,
            Self::Auto if is_gpu => Self::Fp16,
            Self::Auto => Self::Fp32,
            chosen => chosen,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Keep {
    Last,
    Best,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Preference {
    /// Scales the rewards. When absent, 0.1; for `simpo`, 2.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub beta: Option<f64>,
    /// For `simpo`, the margin that the chosen answer should win by. 0.5 when absent.
    #[schemars(range(min = 0))]
    pub margin: Option<f64>,
    /// The weight of the chosen answers' own loss. When absent, 1 for `cpo` and `orpo`, and otherwise 0.
    #[schemars(range(min = 0))]
    pub likelihood_weight: Option<f64>,
    /// An answer's log-probability, from its tokens'. When absent, `mean` for `ipo`, `simpo` and `orpo`, and otherwise `sum`.
    pub log_probability: Option<Reduction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reduction {
    Sum,
    Mean,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Augmentation {
    /// NEFTune's alpha: noise on the embeddings, within `alpha / sqrt(tokens * width)`.
    #[schemars(range(min = 0))]
    pub neftune: f64,
    /// The chance that a token is hidden from the model.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub token_mask: f64,
    /// The chance that an earlier turn of a conversation is left out.
    #[schemars(range(min = 0, max = 1))]
    pub skip_parent: f64,
    /// The chance that a random row takes the place of a conversation's first earlier turn, or comes before it.
    #[schemars(range(min = 0, max = 1))]
    pub random_parent: f64,
}

impl Augmentation {
    pub fn changes_turns(&self) -> bool {
        self.skip_parent > 0.0 || self.random_parent > 0.0
    }

    pub fn changes_tokens(&self) -> bool {
        self.changes_turns() || self.token_mask > 0.0
    }
}
