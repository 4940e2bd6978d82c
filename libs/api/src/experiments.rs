//! Experiments, and the workers that run them.

use jiff::Timestamp;
use luthier_protocol::Summary;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use crate::{Binary, FieldError, Problem, Published, common::words};

words! {
    Status {
        Queued = "queued",
        Running = "running",
        Paused = "paused",
        Succeeded = "succeeded",
        Failed = "failed",
        Cancelled = "cancelled",
    }
}

impl Status {
    /// Whether it goes on without being asked to.
    pub fn is_active(self) -> bool {
        matches!(self, Self::Queued | Self::Running)
    }
}

// The gateway puts the schema that `luthier-recipe` derives in this one's place.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Recipe, value_type = Object)]
pub struct RecipeDocument(pub Value);

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Experiment {
    pub id: String,
    pub name: String,
    pub tags: Vec<String>,
    pub status: Status,
    /// Why it is waiting, or what it is about to do.
    pub reason: Option<String>,
    /// Why it failed.
    pub error: Option<String>,
    pub priority: i32,
    pub model: String,
    pub step: i64,
    /// Known once it has started.
    pub steps: Option<i64>,
    /// From 0 to 1.
    pub progress: f64,
    pub seconds_left: Option<f64>,
    /// Of the latest step.
    pub loss: Option<f64>,
    /// The latest; when done, that of the kept weights.
    pub validation_loss: Option<f64>,
    /// The worker and device of the latest attempt.
    pub worker: Option<String>,
    pub device: Option<String>,
    /// How many times a worker has taken it.
    pub attempts: i32,
    /// The experiment that it clones, extends, scores or starts from.
    pub parent: Option<String>,
    pub created_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub summary: Option<Summary>,
    /// Where its model was last published.
    pub published: Option<Published>,
    /// Left out of lists. Once the run has saved, every default is filled in and the model is pinned.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recipe: Option<RecipeDocument>,
}

/// What else its exports need. It is no part of the public API.
#[derive(Serialize, Deserialize)]
pub struct ExperimentContext {
    pub secret: Option<String>,
    /// Names, by id.
    pub datasets: std::collections::BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SubmitOptions {
    /// Higher goes first. Equal priorities are first in, first out.
    #[param(default = 0)]
    pub priority: Option<i32>,
    /// Separated by commas.
    pub tags: Option<String>,
    /// The name of the secret that holds a Hub token, for a private or gated model, and a judge's or MLflow's address and key.
    pub secret: Option<String>,
}

words! {
    Sort { Created = "created", Name = "name", Loss = "loss", ValidationLoss = "validation_loss" }
}

words! {
    Order { Asc = "asc", Desc = "desc" }
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ExperimentQuery {
    /// Part of an id, name, model or tag, in any letter case.
    pub search: Option<String>,
    #[param(inline)]
    pub status: Option<Status>,
    pub tag: Option<String>,
    /// Only experiments that use this dataset.
    pub dataset: Option<String>,
    /// `created` when absent. Experiments without the value come last.
    #[param(inline)]
    pub sort: Option<Sort>,
    /// When absent, the newest first, and otherwise ascending.
    #[param(inline)]
    pub order: Option<Order>,
    #[param(minimum = 1, maximum = 1000, default = 50)]
    pub limit: Option<u32>,
    pub cursor: Option<String>,
}

/// What is absent stays as it is.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExperimentChanges {
    #[schema(min_length = 1, max_length = 200)]
    pub name: Option<String>,
    /// Replaces all tags.
    #[schema(max_items = 50)]
    pub tags: Option<Vec<String>>,
    pub priority: Option<i32>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CloneRequest {
    /// Settings to change, each as `KEY=YAML`.
    #[serde(default)]
    #[schema(max_items = 200)]
    pub set: Vec<String>,
    /// Start from the trained weights, with a new optimiser and schedule.
    #[serde(default)]
    pub weights: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct EvaluationRequest {
    /// An experiment's id, or any other model that a recipe takes.
    pub model: String,
    /// A dataset, as `data.validation` takes it. When absent, the experiment's own validation rows.
    #[serde(default)]
    pub data: Option<Value>,
    /// Settings to change, each as `KEY=YAML`, such as `evaluation.metrics=[bleu]`.
    #[serde(default)]
    #[schema(max_items = 200)]
    pub set: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ConfigImportRequest {
    /// The text of an H2O LLM Studio `cfg.yaml`.
    pub config: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ConfigImport {
    /// Its data is still named by H2O's paths.
    #[schema(value_type = Object)]
    pub recipe: Value,
    /// Where the run will differ from H2O's, and what is left to do.
    pub notes: Vec<String>,
}

/// Give one of the two.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExtendRequest {
    /// How many more steps.
    #[schema(minimum = 1)]
    pub steps: Option<u32>,
    /// How many more epochs, for a run that was given in epochs.
    #[schema(minimum = 1)]
    pub epochs: Option<u32>,
}

/// A local run folder.
#[derive(ToSchema)]
pub struct RunUpload {
    /// The run's `recipe.yaml` as JSON, with datasets' ids in place of its files where it may be resumed or cloned.
    pub recipe: String,
    /// Each with its path within the run folder as its file name.
    #[schema(inline)]
    pub file: Vec<Binary>,
}

words! {
    Action { Cancel = "cancel", Pause = "pause", Resume = "resume", Retry = "retry", Delete = "delete" }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BatchRequest {
    pub action: Action,
    #[schema(max_items = 1000)]
    pub ids: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct BatchOutcome {
    pub id: String,
    /// Null where the action was taken.
    pub error: Option<Problem>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct RecipeCheck {
    /// The recipe can run if there are none.
    pub errors: Vec<FieldError>,
    pub warnings: Vec<String>,
    /// The first training rows, as the model sees them.
    pub rows: Vec<LabelledRow>,
    pub memory: Option<MemoryEstimate>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LabelledRow {
    /// Where the row starts in its file.
    pub line: usize,
    pub ids: Vec<u32>,
    /// For each token, whether the model learns to write it.
    pub learned: Vec<bool>,
    /// The same tokens as text, in runs that are learned or not.
    pub spans: Vec<Span>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Span {
    pub text: String,
    pub learned: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct MemoryEstimate {
    pub parameters: u64,
    pub trained_parameters: u64,
    /// The kind of device and the precision that the estimate assumes.
    pub device: String,
    pub precision: String,
    /// At the peak of training, with the longest row that was read.
    pub bytes: u64,
    pub checkpoint_bytes: u64,
}

/// A worker's CPU or one of its GPUs. It runs one experiment at a time.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Device {
    pub worker: String,
    /// `cpu` or `cuda:N`.
    pub name: String,
    /// The maker's name for it.
    pub model: String,
    pub memory_bytes: i64,
    /// The worker's cores.
    pub cores: i32,
    pub labels: Vec<String>,
    /// Whether any run has it, of this project or not.
    pub busy: bool,
}
