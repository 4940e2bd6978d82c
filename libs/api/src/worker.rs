//! What a trainer worker and the experiments service say to each other. It is no part of the public API.

use luthier_protocol::{Event, Failure, Summary};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{DatasetFile, Device, RunFile};

pub const PREFIX: &str = "/worker/v1";
/// Carries the attempt's token on every call under `attempt/`.
pub const ATTEMPT_HEADER: &str = "luthier-attempt";
/// The answer to an attempt that has lost its lease.
pub const STALE: u16 = 410;

/// Announces a device and, unless it is busy, waits a while for a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    /// Of the worker's folder and its host's boot, so that it outlasts the worker's restart.
    pub identity: String,
    pub device: Device,
    /// Equal for two workers exactly where they share the device.
    pub hardware: String,
    pub has_bf16: bool,
    /// Chosen by the worker, so that a claim whose answer is lost can be repeated.
    pub token: String,
}

#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub experiment: String,
    pub project: String,
    pub recipe: Value,
    /// For the judge and the tracker that the recipe asks for.
    pub credentials: std::collections::BTreeMap<String, String>,
    /// Each dataset's files, by its id.
    pub datasets: std::collections::BTreeMap<String, Vec<DatasetFile>>,
    /// The run folder as it was last committed.
    pub files: Vec<StoredFile>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredFile {
    pub key: String,
    pub file: RunFile,
}

/// Renews the lease.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// How many of the attempt's events came before these. Those that are already stored are skipped.
    pub first: i64,
    pub events: Vec<Event>,
    /// The one that began the attempt, which keeps its device announced.
    pub claim: Claim,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Orders {
    /// Save and end.
    pub stop: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Commit {
    /// Replaces the whole run folder.
    pub folder: Option<Folder>,
    pub ending: Option<Ending>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Folder {
    pub files: Vec<StoredFile>,
    /// With every default filled in.
    pub recipe: Value,
    pub summary: Option<Summary>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Succeeded,
    /// On the service's order, or because the worker is leaving.
    Stopped,
    Failed(Failure),
}
