//! Datasets.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Binary, common::words};

words! {
    DatasetStatus { Ready = "ready", Failed = "failed" }
}

/// A data file. It never changes.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Dataset {
    pub id: String,
    /// The file's name, whose extension says its format.
    pub name: String,
    pub status: DatasetStatus,
    /// Why it cannot be read.
    pub error: Option<String>,
    pub bytes: i64,
    /// BLAKE3 of the file, in hex.
    pub hash: String,
    /// As stated at upload.
    pub encoding: Option<String>,
    /// Null for a file over 4 MiB, of which only the start is read before training.
    pub rows: Option<i64>,
    pub columns: Vec<String>,
    pub created_at: Timestamp,
}

#[derive(ToSchema)]
pub struct DatasetUpload {
    /// JSON, JSON Lines or CSV.
    #[schema(value_type = String, format = Binary)]
    pub file: Binary,
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct DatasetOptions {
    /// The file's text encoding, such as `windows-1252`. Detected when absent.
    pub encoding: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct DatasetQuery {
    /// Only datasets with this hash.
    pub hash: Option<String>,
    #[param(minimum = 1, maximum = 1000, default = 50)]
    pub limit: Option<u32>,
    pub cursor: Option<String>,
}
