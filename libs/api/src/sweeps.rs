//! Sweeps: one recipe with many settings, ranked by a metric.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::{RecipeDocument, Status};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SweepRequest {
    pub recipe: RecipeDocument,
    /// For each of the recipe's dotted keys to vary: a list of values, or `{min, max, log}`.
    pub vary: BTreeMap<String, Value>,
    /// How many combinations to draw at random. When absent, every one is run.
    #[schema(minimum = 1, maximum = 200)]
    pub runs: Option<usize>,
    /// The validation metric to rank by. `loss` when absent.
    pub metric: Option<String>,
    /// For the random draws. 0 when absent.
    pub seed: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Sweep {
    /// Each of its experiments has this as a tag.
    pub id: String,
    pub name: String,
    pub metric: String,
    pub created_at: Timestamp,
    /// The best first, and those without a score last. Left out of lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runs: Option<Vec<SweepRun>>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SweepRun {
    /// An experiment's id, or a local run's folder.
    pub run: String,
    pub values: BTreeMap<String, Value>,
    pub status: Status,
    /// Of the kept weights, once it has succeeded.
    pub score: Option<f64>,
}
