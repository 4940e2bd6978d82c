//! What an experiment produces: live updates, logs, metrics and files.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use luthier_protocol::{Checkpoints, RunFolder};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};
use walkdir::WalkDir;

use crate::{Experiment, Status, common::words};

words! {
    Level { Info = "info", Warning = "warning", Error = "error" }
}

/// The `data` of one server-sent event.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Update {
    Status {
        status: Status,
        message: Option<String>,
    },
    Log {
        level: Level,
        message: String,
    },
    /// Step `step + 1` of `steps` is about to begin.
    Started {
        step: i64,
        steps: i64,
    },
    Step {
        step: i64,
        epoch: f64,
        loss: f64,
        learning_rate: f64,
        gradient_norm: f64,
        tokens: u64,
        seconds: f64,
    },
    Evaluated {
        step: i64,
        scores: BTreeMap<String, f64>,
    },
    /// The checkpoint is safe in the blob store.
    Checkpoint {
        step: i64,
    },
    /// The run went back to a checkpoint. Forget every step and evaluation after `step`: they will be sent again.
    Rewind {
        step: i64,
    },
}

impl Update {
    /// Its line in the log, if it has one.
    pub fn log_line(&self) -> Option<(Level, String)> {
        let message = match self {
            Self::Log { level, message } => return Some((*level, message.clone())),
            Self::Status { status, message } => {
                let level = if *status == Status::Failed { Level::Error } else { Level::Info };
                return Some((level, message.as_ref().map_or(status.to_string(), |why| format!("{status}: {why}"))));
            }
            Self::Started { .. } | Self::Step { .. } => return None,
            Self::Evaluated { step, scores } => luthier_protocol::describe_evaluation(*step as usize, scores),
            Self::Checkpoint { step } => format!("stored the checkpoint of step {step}"),
            Self::Rewind { step } => format!("went back to step {step}"),
        };
        Some((Level::Info, message))
    }
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StreamQuery {
    /// Start after the event with this id. A `Last-Event-ID` header takes its place.
    pub after: Option<i64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LogLine {
    pub time: Timestamp,
    pub level: Level,
    pub message: String,
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct MetricsQuery {
    /// Separated by commas. Every metric when absent.
    pub names: Option<String>,
    /// The most points in a series.
    #[param(minimum = 4, maximum = 10000, default = 1000)]
    pub points: Option<u32>,
    /// The first step.
    pub from: Option<i64>,
    /// The last step.
    pub to: Option<i64>,
}

/// One metric. Where points are left out, the first, the last, and the lowest and highest of each stretch stay.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Series {
    /// `loss`, `learning_rate`, `gradient_norm`, `tokens_per_second`, a preference run's own scores, or `validation_` and a score's name.
    pub name: String,
    /// The points in the range, before any were left out.
    pub count: i64,
    pub steps: Vec<i64>,
    pub values: Vec<f64>,
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct CompareQuery {
    /// Up to 20, separated by commas.
    pub ids: String,
    /// Only the settings that differ.
    pub differences: Option<bool>,
    /// Metrics, separated by commas. `loss,validation_loss` when absent.
    pub names: Option<String>,
    #[param(minimum = 4, maximum = 10000, default = 1000)]
    pub points: Option<u32>,
}

/// Each list is in the order of the ids.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Comparison {
    pub experiments: Vec<Experiment>,
    pub settings: Vec<Setting>,
    pub metrics: Vec<Vec<Series>>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Setting {
    pub key: String,
    pub values: Vec<Value>,
}

/// A file of a run, an artifact or a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RunFile {
    pub path: String,
    pub bytes: i64,
    /// BLAKE3, in hex.
    pub hash: String,
}

impl RunFile {
    /// Whether a path is fit to be joined to a folder: relative, and of plain names.
    pub fn is_plain(path: &str) -> bool {
        let is_name = |name: &str| {
            !name.is_empty()
                && !name.starts_with('.')
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        path.len() <= 200 && path.split('/').all(is_name)
    }

    /// As [`Self::is_plain`], for names that people chose.
    pub fn is_inside(path: &str) -> bool {
        let is_name =
            |name: &str| (1..=255).contains(&name.len()) && !name.starts_with('.') && !name.contains(char::is_control);
        path.split('/').all(is_name)
    }

    /// The files of a run folder that Luthier wrote and still needs, each with its path within it.
    pub fn paths_in(folder: &Path) -> anyhow::Result<Vec<(String, PathBuf)>> {
        let named = [RunFolder::SUMMARY, RunFolder::PREDICTIONS, RunFolder::CONFUSION];
        let is_kept = |path: &str| {
            Self::is_state(path)
                || named.contains(&path)
                || Self::is_in(path, &["model", RunFolder::FORMAT, RunFolder::TENSORBOARD])
        };
        let mut files = Vec::new();
        for entry in WalkDir::new(folder).max_depth(3).sort_by_file_name() {
            let entry = entry?;
            let path = entry.path().strip_prefix(folder)?.to_string_lossy().into_owned();
            if entry.path().is_file() && Self::is_plain(&path) && is_kept(&path) {
                files.push((path, entry.into_path()));
            }
        }
        Ok(files)
    }

    /// Whether the engine needs the file to go on. It writes the others anew.
    pub fn is_state(path: &str) -> bool {
        let named = [RunFolder::MANIFEST, RunFolder::RECIPE, RunFolder::EVENTS, RunFolder::REFERENCE];
        named.contains(&path)
            || Checkpoints::step_of(path).is_some()
            || Self::is_in(path, &[RunFolder::BASE, RunFolder::START])
    }

    pub fn is_in(path: &str, folders: &[&str]) -> bool {
        path.split_once('/').is_some_and(|(folder, _)| folders.contains(&folder))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ScriptFormat {
    #[default]
    Script,
    Notebook,
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ScriptQuery {
    /// `script` when absent.
    #[param(inline)]
    pub format: Option<ScriptFormat>,
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct FileQuery {
    /// As the list of files gives it.
    pub path: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Checkpoint {
    pub step: usize,
    pub bytes: i64,
    pub files: Vec<RunFile>,
}
