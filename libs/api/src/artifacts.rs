//! Files that are made from experiments, or from other files.

use jiff::Timestamp;
use luthier_protocol::JobProgress;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Binary, FieldError, RunFile, common::words};

words! {
    /// A job that waits its turn is `working`, and has no progress yet.
    JobStatus { Working = "working", Ready = "ready", Failed = "failed", Cancelled = "cancelled" }
}

words! {
    /// The first seven are made from an `experiment`, and the next five from a `source`; `package` is made from either.
    ArtifactKind {
        Merged = "merged",
        Adapter = "adapter",
        Gguf = "gguf",
        Card = "card",
        Predictions = "predictions",
        Logs = "logs",
        Package = "package",
        Convert = "convert",
        RescaleLora = "rescale_lora",
        StripTextEncoders = "strip_text_encoders",
        Inspect = "inspect",
        ImportH2o = "import_h2o",
        Upload = "upload",
    }
}

words! {
    /// The last two are for GGUF.
    Dtype {
        #[serde(alias = "f32")]
        Fp32 = "fp32",
        Bf16 = "bf16",
        #[serde(alias = "f16")]
        Fp16 = "fp16",
        #[serde(alias = "Q8_0")]
        Q8_0 = "q8_0",
        #[serde(alias = "Q4_0")]
        Q4_0 = "q4_0",
    }
}

/// A setting that does not apply to the kind is refused.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ArtifactRequest {
    pub kind: ArtifactKind,
    pub experiment: Option<String>,
    /// One of the experiment's checkpoints, in place of its finished model.
    pub step: Option<u32>,
    /// An artifact's id: a weights file, or for `package` and `import_h2o`, a zip archive of the run's folder.
    pub source: Option<String>,
    /// Which of the source's files, where it has several.
    pub file: Option<String>,
    /// When absent, a merged model is fp32, GGUF is fp16, and a file's floats keep their type.
    pub dtype: Option<Dtype>,
    /// For `convert`: the checkpoint's entry that has the weights, where that is not the usual one.
    pub key: Option<String>,
    /// For `rescale_lora`.
    #[schema(minimum = 0.01, maximum = 100)]
    pub factor: Option<f64>,
    /// For `strip_text_encoders`: keep those that are not CLIP.
    pub clip_only: Option<bool>,
    /// For `package`: a pattern of paths in the archive. `**/*.ckpt` when absent.
    pub checkpoints: Option<String>,
    /// For `package`: the folder in the archive that has the model's source.
    pub code: Option<String>,
    /// For `package`: the model's class, as in `my_models.Net`.
    pub class: Option<String>,
    /// For `package`: fail if any checkpoint does.
    pub strict: Option<bool>,
    /// For `import_h2o`: the secret with a Hub token, where the run's backbone is private or gated.
    pub secret: Option<String>,
}

impl ArtifactRequest {
    pub fn new(kind: ArtifactKind) -> Self {
        serde_json::from_value(serde_json::json!({"kind": kind})).expect("only the kind is required")
    }

    /// The settings that are given, by name.
    pub fn settings(&self) -> serde_json::Map<String, serde_json::Value> {
        let all = serde_json::json!(self).as_object().cloned().unwrap_or_default();
        all.into_iter().filter(|(key, value)| key != "kind" && !value.is_null()).collect()
    }

    pub fn check(&self) -> Result<(), FieldError> {
        use ArtifactKind::*;
        let (kind, given) = (self.kind, self.settings());
        let refuse = |field: &str, message: String| Err(FieldError { field: field.into(), message });
        let (required, optional) = match kind {
            Package if self.experiment.is_none() => ("source", "checkpoints code class strict"),
            Merged | Gguf | Package => ("experiment", "step dtype"),
            Adapter => ("experiment", "step"),
            Card | Predictions | Logs => ("experiment", ""),
            Convert => ("source", "file dtype key"),
            RescaleLora => ("source factor", "file dtype"),
            StripTextEncoders => ("source", "file dtype clip_only"),
            Inspect => ("source", "file"),
            ImportH2o => ("source", "secret"),
            Upload => return refuse("kind", "a file is uploaded to /api/v1/artifacts/upload".into()),
        };
        let is_in = |list: &str, key: &str| list.split(' ').any(|own| own == key);
        if let Some(factor) = self.factor.filter(|factor| !(0.01..=100.0).contains(factor)) {
            return refuse("factor", format!("expected 0.01 to 100, not {factor}"));
        }
        if let Some(missing) = required.split(' ').find(|key| !given.contains_key(*key)) {
            return refuse(missing, format!("missing, and `{kind}` needs it"));
        }
        if let Some(stray) = given.keys().find(|key| !is_in(required, key) && !is_in(optional, key)) {
            return refuse(stray, format!("it does not apply to `{kind}`"));
        }
        match self.dtype {
            Some(dtype @ (Dtype::Q8_0 | Dtype::Q4_0)) if kind != Gguf => {
                refuse("dtype", format!("{dtype} is for `gguf`"))
            }
            _ => Ok(()),
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Artifact {
    pub id: String,
    /// The experiment's, or the source's without its ending.
    pub name: String,
    pub status: JobStatus,
    pub progress: Option<JobProgress>,
    pub error: Option<String>,
    pub request: ArtifactRequest,
    /// The files that it was made from, with their checksums.
    pub inputs: Vec<RunFile>,
    /// The pinned base model that went into it.
    pub base_model: Option<String>,
    /// Its download: its one file, or a zip archive of them all.
    pub content: Option<RunFile>,
    pub files: Vec<RunFile>,
    /// What was left out or changed on the way, and what its user should know.
    pub notes: Vec<String>,
    /// The experiment that `import_h2o` made.
    pub imported: Option<String>,
    pub created_at: Timestamp,
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ArtifactQuery {
    /// Only those made from this experiment.
    pub experiment: Option<String>,
    /// Only those whose download has this BLAKE3.
    pub hash: Option<String>,
    #[param(minimum = 1, maximum = 1000, default = 50)]
    pub limit: Option<u32>,
    pub cursor: Option<String>,
}

#[derive(ToSchema)]
pub struct ArtifactUpload {
    #[schema(inline)]
    pub file: Binary,
}
