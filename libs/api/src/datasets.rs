//! Datasets.

use std::path::PathBuf;

use jiff::Timestamp;
use luthier_recipe::Reading;
use luthier_tables::{DataFile, Shape, Stored};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use crate::{Binary, common::words};

words! {
    DatasetStatus { Importing = "importing", Ready = "ready", Failed = "failed" }
}

/// Files, their splits, and how they are read. Once imported, it never changes.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Dataset {
    pub id: String,
    pub name: String,
    pub status: DatasetStatus,
    /// While it is being imported.
    pub progress: Option<ImportProgress>,
    /// Why it cannot be used.
    pub error: Option<String>,
    /// Where it was imported from.
    pub origin: Option<String>,
    /// Of its files, as they are stored.
    pub bytes: i64,
    /// Its content's address: equal for the same bytes in the same splits, read in the same way. Null until the files
    /// have arrived.
    pub hash: Option<String>,
    /// Null where it cannot be told; a recipe then has to name the columns.
    pub shape: Option<Shape>,
    /// Those that are kept, in all splits.
    pub rows: Option<usize>,
    pub bad_rows: usize,
    pub columns: Vec<String>,
    pub splits: Vec<DatasetSplit>,
    pub created_at: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DatasetSplit {
    pub name: String,
    pub rows: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct ImportProgress {
    /// Downloaded so far, and in all where that is known.
    pub bytes: u64,
    pub total_bytes: Option<u64>,
    /// Read so far.
    pub rows: u64,
}

// The gateway puts the schema that `luthier-recipe` derives in this one's place.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Reading, value_type = Object)]
pub struct ReadingDocument(pub Value);

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DatasetFile {
    #[serde(flatten)]
    pub content: Content,
    /// The other side of parallel text.
    pub target: Option<Content>,
    pub split: String,
    /// Of a zip archive, the split whose files are read.
    pub inner_split: Option<String>,
    #[schema(value_type = ReadingDocument)]
    pub reading: Reading,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Content {
    /// Its extension says its format.
    pub name: String,
    pub bytes: i64,
    /// BLAKE3, in hex.
    pub hash: String,
}

impl DatasetFile {
    pub fn contents(&self) -> impl Iterator<Item = &Content> {
        [&self.content].into_iter().chain(&self.target)
    }

    /// `path` says where a content lies on this machine.
    pub fn at(&self, path: impl Fn(&Content) -> PathBuf) -> DataFile {
        let stored = |content: &Content| Stored { name: content.name.clone(), path: path(content) };
        let Self { content, target, split, inner_split, reading } = self;
        let (split, inner_split, reading) = (split.clone(), inner_split.clone(), reading.clone());
        DataFile { content: stored(content), target: target.as_ref().map(stored), split, inner_split, reading }
    }
}

/// Each file field may be repeated, up to 10,000 files in all.
#[derive(ToSchema)]
pub struct DatasetUpload {
    /// Files whose names, or whose members' names in a zip archive, say their splits.
    #[schema(value_type = Option<String>, format = Binary, nullable = false)]
    pub file: Option<Binary>,
    /// Files of the split `train`, whatever their names.
    #[schema(value_type = Option<String>, format = Binary, nullable = false)]
    pub train: Option<Binary>,
    #[schema(value_type = Option<String>, format = Binary, nullable = false)]
    pub validation: Option<Binary>,
    #[schema(value_type = Option<String>, format = Binary, nullable = false)]
    pub test: Option<Binary>,
    /// The line-by-line translation of the file before it.
    #[schema(value_type = Option<String>, format = Binary, nullable = false)]
    pub target: Option<Binary>,
    /// A `Reading`, as JSON.
    #[schema(nullable = false)]
    pub reading: Option<String>,
    /// When absent, the first file's.
    #[schema(nullable = false)]
    pub name: Option<String>,
}

/// Give one of `from`, `hub`, and `source` with `target`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DatasetImport {
    /// `https://`, `s3://BUCKET/KEY`, `az://CONTAINER/BLOB`, `kaggle://OWNER/DATASET`, or an allowed path on the server.
    pub from: Option<String>,
    /// A Hub dataset's id, with `@REVISION` if you wish.
    pub hub: Option<String>,
    pub subset: Option<String>,
    /// Only this split. When absent, all.
    pub split: Option<String>,
    /// The two sides of parallel text, each like `from`.
    pub source: Option<String>,
    pub target: Option<String>,
    /// The stored secret that holds the credentials.
    pub secret: Option<String>,
    pub name: Option<String>,
    pub reading: Option<ReadingDocument>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DatasetCombination {
    #[schema(min_items = 1, max_items = 100)]
    pub parts: Vec<DatasetPart>,
    pub name: Option<String>,
    /// Goes before each part's own.
    pub reading: Option<ReadingDocument>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DatasetPart {
    pub dataset: String,
    /// Only this split. When absent, all.
    pub split: Option<String>,
    /// The split that its rows join. When absent, they keep theirs.
    pub into: Option<String>,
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

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ContentQuery {
    /// A file's hash. Needed only where the dataset has several files.
    pub hash: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RowQuery {
    /// When absent, the first.
    pub split: Option<String>,
    /// Only rows with this text in a cell, in any letter case.
    pub search: Option<String>,
    #[param(minimum = 1, maximum = 1000, default = 50)]
    pub limit: Option<u32>,
    pub cursor: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct TokenQuery {
    /// As in a recipe.
    pub model: String,
    /// When absent, 2048 or the model's context, whichever is less.
    #[param(minimum = 4)]
    pub max_length: Option<usize>,
    /// When absent, the first.
    pub split: Option<String>,
    /// The secret that holds a Hub token. Naming one needs the editor role.
    pub secret: Option<String>,
}

/// The content address of a dataset with these files. Of a name, only what says its format counts.
pub fn dataset_hash(files: &[DatasetFile]) -> String {
    let mut hasher = blake3::Hasher::new();
    for file in files {
        let contents: Vec<_> =
            file.contents().map(|content| (luthier_tables::extension(&content.name), &content.hash)).collect();
        // Without what is absent, so that a later release's new settings change no address.
        let mut reading = serde_json::json!(file.reading);
        reading["columns"] = serde_json::json!(file.reading.columns.given());
        reading.as_object_mut().into_iter().for_each(|settings| settings.retain(|_, value| !value.is_null()));
        reading.sort_all_objects();
        hasher.update(serde_json::json!([contents, file.split, file.inner_split, reading]).to_string().as_bytes());
    }
    hasher.finalize().to_string()
}
