//! The engine's requests and events, one JSON object a line.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, bail};
use luthier_recipe::{Direction, Precision, Recipe, Resources};
use luthier_tables::{Inputs, Message};
use serde::{Deserialize, Serialize};

use crate::{Cache, Environment, Failure, Scores, Summary};

/// Raised when a message changes so that one side would misread the other.
pub const PROTOCOL_VERSION: u32 = 1;

/// An engine's first request is `Train` or `Load`. It exits when its standard input closes.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Request {
    /// Trains or resumes; answered by progress events, then `Finished` or `Failed`.
    Train(Box<TrainRequest>),
    /// Loads a model for the requests below; answered by `Loaded`.
    Load(LoadRequest),
    /// Answered by `Text` events, then `Answered`.
    Generate { messages: Vec<Message>, sampling: Sampling },
    /// Writes the logits of packed sequences to a safetensors file; answered by `Written`. With `cached`, the
    /// sequences are the parts of one, and pass in turn through a key-value cache. A model with an encoder takes `sources` too.
    Logits {
        sequences: Vec<Vec<u32>>,
        #[serde(default)]
        sources: Vec<Vec<u32>>,
        cached: bool,
        output: PathBuf,
    },
    /// Saves and ends the training, or cuts the current answer short.
    Stop,
    /// Answers a `Checkpoint` event under [`Supervision`].
    Proceed,
    /// Answers a `Judge` event: for each prompt, the reply or why there is none.
    Judged { replies: Vec<Result<String, String>> },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TrainRequest {
    pub recipe: Recipe,
    /// What `recipe.model` stands for; for a new model, the tokenizer that it names, if any.
    pub model: Option<ModelFolders>,
    /// The base model's lasting name: an absolute path, or `ID@COMMIT`.
    pub base_name: String,
    /// The files that `recipe.data` stands for.
    pub inputs: Inputs,
    /// Where their tokens are kept.
    pub cache: Cache,
    pub output: PathBuf,
    pub supervision: Option<Supervision>,
    /// Grams of carbon dioxide a kilowatt-hour.
    pub grid_intensity: f64,
}

/// A supervised engine sends `Working` events, and leaves its folder still after a `Checkpoint` until told to proceed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Supervision {
    /// An existing file, locked for as long as the engine uses its device.
    pub device_lock: PathBuf,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LoadRequest {
    pub model: ModelFolders,
    #[serde(default)]
    pub precision: Precision,
    #[serde(default)]
    pub resources: Resources,
    /// For a model with an encoder, in place of what it was trained for.
    #[serde(default)]
    pub direction: Direction,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelFolders {
    /// A Transformers folder.
    pub base: PathBuf,
    /// A PEFT adapter on it.
    pub adapter: Option<PathBuf>,
}

impl From<PathBuf> for ModelFolders {
    fn from(base: PathBuf) -> Self {
        Self { base, adapter: None }
    }
}

impl ModelFolders {
    /// The folder whose tokenizer and template the model uses.
    pub fn format(&self) -> &std::path::Path {
        self.adapter.as_ref().filter(|folder| crate::model_files::has_vocabulary(folder)).unwrap_or(&self.base)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Sampling {
    pub max_new_tokens: usize,
    /// 0 is greedy.
    pub temperature: f64,
    pub top_k: Option<usize>,
    pub top_p: Option<f64>,
    pub stop: Vec<String>,
    pub seed: u64,
    pub min_new_tokens: usize,
    pub max_seconds: Option<f64>,
    pub beams: usize,
    pub repetition_penalty: f64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            max_new_tokens: 512,
            temperature: 0.0,
            top_k: None,
            top_p: None,
            stop: Vec::new(),
            seed: 0,
            min_new_tokens: 0,
            max_seconds: None,
            beams: 1,
            repetition_penalty: 1.0,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event {
    /// Always the first line.
    Ready {
        protocol: u32,
    },
    Note {
        message: String,
    },
    Warning {
        message: String,
    },
    /// Step `step + 1` is about to begin; `step` is above 0 on a resume.
    Started {
        step: usize,
        steps: usize,
        train_rows: usize,
        validation_rows: usize,
        parameters: u64,
        trained_parameters: u64,
        environment: Environment,
    },
    Step {
        step: usize,
        epoch: f64,
        loss: f64,
        learning_rate: f64,
        gradient_norm: f64,
        tokens: u64,
        seconds: f64,
        /// By device.
        #[serde(default)]
        peak_memory_mib: BTreeMap<String, u64>,
        /// The objective's own measures of the step's rows.
        #[serde(default, skip_serializing_if = "Scores::is_empty")]
        scores: Scores,
    },
    /// Asks the caller, which alone has credentials and a network, to put these to the judge.
    Judge {
        model: String,
        prompts: Vec<String>,
    },
    Evaluated {
        step: usize,
        scores: Scores,
        /// On training rows, without dropout.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        estimated_train_loss: Option<f64>,
    },
    /// `text` continues `prompt`.
    Sample {
        step: usize,
        prompt: String,
        text: String,
    },
    Checkpoint {
        step: usize,
    },
    /// A sign of life during a long step, evaluation or wait.
    Working,
    Finished(Summary),
    Loaded {
        device: String,
        precision: Precision,
    },
    Text {
        text: String,
    },
    Answered(Answer),
    Written,
    Failed(Failure),
}

impl Event {
    pub fn parse(line: &str) -> Result<Self> {
        let event = serde_json::from_str(line);
        match event.context("cannot read the engine's reply; are `luthier` and `luthier-engine` from one build?")? {
            Self::Ready { protocol } if protocol != PROTOCOL_VERSION => {
                bail!("luthier-engine speaks protocol {protocol}, but `luthier` speaks {PROTOCOL_VERSION}")
            }
            event => Ok(event),
        }
    }

    /// Its step and its points, under the names that charts and trackers use.
    pub fn points(&self) -> (usize, Vec<(String, f64)>) {
        match self {
            Self::Step {
                step, loss, learning_rate, gradient_norm, tokens, seconds, scores, peak_memory_mib, ..
            } => {
                let speed = *tokens as f64 / seconds.max(1e-9);
                let usual = [
                    ("loss", *loss),
                    ("learning_rate", *learning_rate),
                    ("gradient_norm", *gradient_norm),
                    ("tokens_per_second", speed),
                ];
                let memory = peak_memory_mib
                    .iter()
                    .map(|(device, mib)| (format!("peak_mib_{}", device.replace(':', "")), *mib as f64));
                (
                    *step,
                    usual
                        .into_iter()
                        .map(|(name, value)| (name.into(), value))
                        .chain(memory)
                        .chain(scores.clone())
                        .collect(),
                )
            }
            Self::Evaluated { step, scores, estimated_train_loss } => {
                let estimate = estimated_train_loss.map(|loss| ("estimated_train_loss".into(), loss));
                (
                    *step,
                    scores.iter().map(|(name, score)| (format!("validation_{name}"), *score)).chain(estimate).collect(),
                )
            }
            _ => (0, Vec::new()),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub text: String,
    pub finish: Finish,
    pub prompt_tokens: usize,
    pub tokens: usize,
    pub seconds: f64,
    /// A classifier's probability for each label, or a regression's numbers.
    #[serde(default, skip_serializing_if = "Scores::is_empty")]
    pub outputs: Scores,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    /// An end token or a stop string.
    Stop,
    /// `max_new_tokens`, `max_seconds`, or the model's context.
    Length,
    Cancelled,
}
