//! The recipe's top level, and where it runs. The doc comments are the user's reference.

use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Augmentation, Data, Evaluation, Lora, Model, Preference, Quantization, Training};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Recipe {
    /// A label for the run.
    #[serde(default)]
    pub name: Option<String>,
    /// What the model learns: to answer, to continue text, to prefer one answer, to translate or rewrite, to give labels, or to give numbers.
    pub task: Task,
    /// A Hub id, with `@REVISION` if you wish; a Transformers folder; a PEFT adapter; an earlier run or experiment; or a new model's keys.
    pub model: Model,
    /// `false` takes the model's shape and tokenizer, and starts from random weights.
    #[serde(default = "yes")]
    pub pretrained: bool,
    pub data: Data,
    /// `none` trains every weight, and is the default for `task: seq2seq` and for random weights.
    #[serde(default = "default_lora")]
    pub lora: OrNone<Lora>,
    /// How the frozen weights under LoRA are held. When absent, as the starting adapter had them, or else `none`.
    #[serde(default)]
    pub quantization: Option<OrNone<Quantization>>,
    #[serde(default)]
    pub training: Training,
    #[serde(default)]
    pub preference: Preference,
    #[serde(default)]
    pub augmentation: Augmentation,
    #[serde(default)]
    pub evaluation: Evaluation,
    #[serde(default)]
    pub tracking: Tracking,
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
    Preference,
    Seq2seq,
    Classification,
    Regression,
}

impl Task {
    /// Whether the model gives labels or numbers, and not text.
    pub fn has_head(self) -> bool {
        matches!(self, Self::Classification | Self::Regression)
    }

    /// How many sequences of a row go through the model together.
    pub fn sides(self) -> usize {
        if matches!(self, Self::Preference | Self::Seq2seq) { 2 } else { 1 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Tracking {
    /// Write the metrics to `tensorboard/` in the run folder.
    pub tensorboard: bool,
    /// Send the metrics to the MLflow experiment of this name, at `MLFLOW_TRACKING_URI`.
    #[schemars(length(min = 1))]
    pub mlflow: Option<String>,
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

fn yes() -> bool {
    true
}

/// Shows a setting's value as a recipe has it.
macro_rules! displayed_as_written {
    ($($word:ty),*) => {$(
        impl std::fmt::Display for $word {
            fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                self.serialize(formatter)
            }
        }
    )*};
}
displayed_as_written!(
    Task,
    crate::Architecture,
    crate::BleuTokenizer,
    crate::Precision,
    crate::Loss,
    crate::Metric,
    crate::Optimizer,
    Quantization
);

impl Recipe {
    /// Whether it scores the model and trains nothing.
    pub fn only_evaluates(&self) -> bool {
        self.training.epochs == Some(0)
    }

    /// The experiment whose trained model it starts from.
    pub fn earlier_experiment(&self) -> Option<&str> {
        self.model.name().filter(|name| is_experiment_id(name))
    }

    /// Whether its weights start at random.
    pub fn is_fresh(&self) -> bool {
        !self.pretrained || self.model.described().is_some()
    }
}

pub fn is_experiment_id(name: &str) -> bool {
    crate::data::is_id("exp_", name)
}

/// Splits a Hub reference, `ID@REVISION`. A folder's absolute path has no revision.
pub fn split_revision(model: &str) -> (&str, Option<&str>) {
    model
        .split_once('@')
        .filter(|_| !model.starts_with('/'))
        .map_or((model, None), |(id, revision)| (id, Some(revision)))
}
