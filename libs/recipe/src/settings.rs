//! Every setting, with its default and range. The doc comments are the user's reference.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Data;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Recipe {
    /// A label for the run.
    #[serde(default)]
    pub name: Option<String>,
    /// What the model learns: to answer, or to continue plain text.
    pub task: Task,
    /// A Hub id, with `@REVISION` if you wish, or a Transformers folder.
    #[schemars(length(min = 1))]
    pub model: String,
    pub data: Data,
    /// `none` trains every weight.
    #[serde(default = "default_lora")]
    pub lora: OrNone<Lora>,
    #[serde(default)]
    pub training: Training,
    #[serde(default)]
    pub evaluation: Evaluation,
    #[serde(default)]
    pub resources: Resources,
    #[serde(default)]
    pub parallel: Parallel,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    Chat,
    Text,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Lora {
    /// The adapter's inner width.
    #[schemars(range(min = 1, max = 4096))]
    pub rank: usize,
    /// The adapter's output is scaled by `alpha / rank`. When absent, twice the rank.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub alpha: Option<f64>,
    /// Dropout on the adapter's input.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub dropout: f64,
    /// The layers to adapt, such as `[q_proj, v_proj]`. When absent, every linear layer of the blocks.
    #[schemars(length(min = 1))]
    pub targets: Option<Vec<String>>,
}

impl Default for Lora {
    fn default() -> Self {
        Self { rank: 16, alpha: None, dropout: 0.0, targets: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Training {
    /// Times through the data. 3 when neither this nor `steps` is given.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub epochs: Option<usize>,
    /// Optimiser steps, in place of `epochs`.
    #[schemars(range(min = 1))]
    pub steps: Option<usize>,
    /// Rows in one optimiser step.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub batch_size: usize,
    /// The most rows in one pass through the model. It changes speed and memory, never the maths.
    pub micro_batch_size: AutoCount,
    /// The peak rate. When absent, 2e-4 with LoRA and 2e-5 without.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub learning_rate: Option<f64>,
    /// The rate at which the cosine and linear schedules end.
    #[schemars(range(min = 0))]
    pub min_learning_rate: f64,
    /// How the rate falls after the warm-up.
    pub schedule: Schedule,
    /// Steps in which the rate rises from zero. When absent, 3% of all steps, rounded down.
    pub warmup_steps: Option<usize>,
    /// AdamW's two decay rates.
    #[schemars(inner(range(min = 0, max = 0.999_999)))]
    pub betas: [f64; 2],
    /// AdamW's epsilon.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub epsilon: f64,
    /// AdamW's weight decay. Biases and norms have none.
    #[schemars(range(min = 0))]
    pub weight_decay: f64,
    /// The largest norm of a step's gradient; 0 for no clipping.
    #[schemars(range(min = 0))]
    pub gradient_clip: f64,
    /// Whether each epoch takes the rows in a new order.
    pub shuffle: bool,
    /// Fixes the validation split, the data order, the adapter's first values and dropout.
    pub seed: u64,
    /// `auto` is bf16 where the hardware has it. Trained weights and optimiser state are always fp32.
    pub precision: Precision,
    /// Keep only each block's input for the backward pass: far less memory, for about half as much time again.
    pub recompute: bool,
    /// Also save a checkpoint every N steps.
    #[schemars(range(min = 1))]
    pub checkpoint_every: Option<usize>,
    /// The most minutes between checkpoints.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub checkpoint_minutes: f64,
    /// How many of the newest checkpoints stay. The best one stays as well.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub keep_checkpoints: usize,
    /// The weights that become `model/` and are scored; `best` has the lowest validation loss.
    pub keep: Keep,
}

impl Default for Training {
    fn default() -> Self {
        Self {
            epochs: None,
            steps: None,
            batch_size: 8,
            micro_batch_size: AutoCount::Auto(AutoWord::Auto),
            learning_rate: None,
            min_learning_rate: 0.0,
            schedule: Schedule::Cosine,
            warmup_steps: None,
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            weight_decay: 0.0,
            gradient_clip: 1.0,
            shuffle: true,
            seed: 0,
            precision: Precision::Auto,
            recompute: false,
            checkpoint_every: None,
            checkpoint_minutes: 10.0,
            keep_checkpoints: 2,
            keep: Keep::Last,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Schedule {
    Cosine,
    Linear,
    Constant,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    #[default]
    Auto,
    Fp32,
    Bf16,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Keep {
    Last,
    Best,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Evaluation {
    /// Steps between evaluations. When absent, one epoch. The last step is always evaluated.
    #[schemars(range(min = 1))]
    pub every: Option<usize>,
    /// What is reported. The loss always is.
    pub metrics: Vec<Metric>,
    /// Also evaluate the untrained model.
    pub before_training: bool,
    /// The most batches in an evaluation on the way. The final one is always complete.
    #[schemars(range(min = 1))]
    pub batches: Option<usize>,
    /// How many validation rows get a generated answer in `predictions.jsonl`.
    pub predictions: usize,
    /// The most tokens in such an answer.
    #[schemars(range(min = 1))]
    pub max_new_tokens: usize,
}

impl Default for Evaluation {
    fn default() -> Self {
        Self {
            every: None,
            metrics: vec![Metric::Loss, Metric::Perplexity],
            before_training: false,
            batches: None,
            predictions: 32,
            max_new_tokens: 128,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    Loss,
    Perplexity,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Resources {
    /// `cpu`, `cuda` (the GPU with the most free memory), `cuda:N`, or `auto`: a GPU if there is one.
    #[schemars(with = "String")]
    pub device: DeviceChoice,
    /// CPU threads. When absent, one for each core.
    #[schemars(range(min = 1, max = 1024))]
    pub threads: Option<usize>,
    /// The least memory that the device must have, in GiB.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub memory_gib: Option<f64>,
    /// On the platform: a worker's name, one of its labels, or part of its GPU's name, such as `H100`.
    #[schemars(length(min = 1))]
    pub worker: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum DeviceChoice {
    #[default]
    Auto,
    Cpu,
    Cuda(Option<usize>),
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(None)),
            (_, Some(Ok(index))) => Ok(Self::Cuda(Some(index))),
            _ => Err(format!("expected `auto`, `cpu`, `cuda` or `cuda:N`, found {text:?}")),
        }
    }
}

impl TryFrom<String> for DeviceChoice {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<DeviceChoice> for String {
    fn from(choice: DeviceChoice) -> Self {
        match choice {
            DeviceChoice::Auto => "auto".into(),
            DeviceChoice::Cpu => "cpu".into(),
            DeviceChoice::Cuda(None) => "cuda".into(),
            DeviceChoice::Cuda(Some(index)) => format!("cuda:{index}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Parallel {
    /// Replicas of the model. A run uses one device.
    #[schemars(range(min = 1, max = 1))]
    pub data: usize,
    /// Stages of layers.
    #[schemars(range(min = 1, max = 1))]
    pub pipeline: usize,
    /// Shards of each layer.
    #[schemars(range(min = 1, max = 1))]
    pub tensor: usize,
}

impl Default for Parallel {
    fn default() -> Self {
        Self { data: 1, pipeline: 1, tensor: 1 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum OrNone<T> {
    None(NoneWord),
    Some(T),
}

impl<T> OrNone<T> {
    pub fn get(&self) -> Option<&T> {
        match self {
            Self::None(_) => None,
            Self::Some(value) => Some(value),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum NoneWord {
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum AutoCount {
    Auto(AutoWord),
    Count(#[schemars(range(min = 1))] usize),
}

impl AutoCount {
    pub fn get(self) -> Option<usize> {
        match self {
            Self::Auto(_) => None,
            Self::Count(count) => Some(count),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AutoWord {
    Auto,
}

fn default_lora() -> OrNone<Lora> {
    OrNone::Some(Lora::default())
}

// The defaults that depend on other settings, the model or the data. Each is stored when first asked for, so that the
// recipe saved with a run has them filled in.

impl Lora {
    pub fn resolve_alpha(&mut self) -> f64 {
        *self.alpha.get_or_insert(2.0 * self.rank as f64)
    }
}

impl Training {
    /// The most rows in a pass.
    pub fn pass_rows(&self) -> usize {
        self.micro_batch_size.get().unwrap_or(usize::MAX).min(self.batch_size)
    }

    pub fn resolve_steps(&mut self, steps_per_epoch: usize) -> usize {
        self.steps.unwrap_or_else(|| *self.epochs.get_or_insert(3) * steps_per_epoch)
    }

    pub fn resolve_warmup_steps(&mut self, steps: usize) -> usize {
        *self.warmup_steps.get_or_insert(steps.saturating_mul(3) / 100)
    }
}

impl Recipe {
    pub fn resolve_learning_rate(&mut self) -> f64 {
        *self.training.learning_rate.get_or_insert(if self.lora.get().is_some() { 2e-4 } else { 2e-5 })
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Splits a Hub reference, `ID@REVISION`. A folder's absolute path has no revision.
pub fn split_revision(model: &str) -> (&str, Option<&str>) {
    model
        .split_once('@')
        .filter(|_| !model.starts_with('/'))
        .map_or((model, None), |(id, revision)| (id, Some(revision)))
}
