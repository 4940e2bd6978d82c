//! Base models that the platform holds, and what it publishes to the Hub.

use jiff::Timestamp;
use luthier_protocol::JobProgress;
use luthier_recipe::Recipe;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{ArtifactKind, Binary, Dtype, FieldError, JobStatus, RunFile, common::words};

/// The answer when the Hub, and not Luthier, is unavailable.
pub const HUB_UNAVAILABLE: u16 = 424;

words! {
    /// Which of a model's files. Each includes those before it.
    Need { Tokenizer = "tokenizer", Config = "config", Weights = "weights" }
}

impl Need {
    /// As much of `self` as the recipe has use for.
    pub fn within(self, recipe: &Recipe) -> Self {
        match recipe.model.described() {
            Some(_) => Self::Tokenizer,
            None if recipe.pretrained => self,
            None => Self::Config,
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ModelRequest {
    /// A Hub id, with any `@REVISION`.
    pub model: String,
    /// The name of the secret that holds a Hub token, for a private or gated model.
    pub secret: Option<String>,
}

/// From a service or a worker that is about to read a model. It is no part of the public API.
#[derive(Serialize, Deserialize)]
pub struct ModelClaim {
    pub model: String,
    pub need: Need,
    pub secret: Option<String>,
    /// The experiment for whose sake the model must stay.
    pub holder: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct BaseModel {
    pub id: String,
    /// A recipe's `model` is this, with or without `@` and the commit.
    pub name: String,
    /// The Hub's; or for an upload, a hash of its files.
    pub commit: String,
    pub uploaded: bool,
    pub status: JobStatus,
    pub progress: Option<JobProgress>,
    pub error: Option<String>,
    /// Checking a recipe fetches a model without its weights.
    #[schema(inline)]
    pub holds: Option<Need>,
    #[serde(flatten)]
    pub verdict: ModelVerdict,
    pub bytes: i64,
    pub files: Vec<RunFile>,
    pub created_at: Timestamp,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct ModelVerdict {
    /// Whether Luthier can train it. Null until its files have been read.
    pub trainable: Option<bool>,
    /// Why it cannot.
    pub reason: Option<String>,
    /// Its class in Transformers, or `adapter`.
    pub architecture: Option<String>,
    pub parameters: Option<u64>,
    pub license: Option<String>,
}

/// A Transformers folder, or a PEFT adapter.
#[derive(ToSchema)]
pub struct ModelUpload {
    /// In the form of a Hub id, such as `team/model`. It takes the place of the Hub's model of that name.
    pub name: String,
    #[schema(inline)]
    pub file: Vec<Binary>,
}

/// Give `experiment` or `artifact`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PublicationRequest {
    pub experiment: Option<String>,
    /// What is made of the experiment: `merged`, `adapter` or `gguf`. `merged` when absent.
    pub format: Option<ArtifactKind>,
    pub dtype: Option<Dtype>,
    pub step: Option<u32>,
    pub artifact: Option<String>,
    /// `NAME` or `ACCOUNT/NAME`. When absent, the token's owner and the experiment's name.
    pub repository: Option<String>,
    /// True when absent. A private publication never goes to a public repository.
    pub private: Option<bool>,
    /// The name of the secret that holds a Hub token with write access.
    pub secret: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Publication {
    pub id: String,
    pub status: JobStatus,
    pub progress: Option<JobProgress>,
    pub error: Option<String>,
    pub artifact: String,
    pub experiment: Option<String>,
    pub published: Option<Published>,
    pub created_at: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Published {
    pub repository: String,
    pub url: String,
    pub commit: String,
    pub private: bool,
    pub kind: ArtifactKind,
    /// The card's code that uses the model, from this repository.
    pub usage: Option<String>,
}

impl PublicationRequest {
    /// Only a model is published from a run: anything else would replace its card, or show its rows.
    pub fn kind_of(format: Option<ArtifactKind>) -> Result<ArtifactKind, FieldError> {
        match format.unwrap_or(ArtifactKind::Merged) {
            kind @ (ArtifactKind::Merged | ArtifactKind::Adapter | ArtifactKind::Gguf) => Ok(kind),
            kind => Err(FieldError {
                field: "format".into(),
                message: format!("expected merged, adapter or gguf, not {kind}"),
            }),
        }
    }
}
