//! Projects, keys, secrets and webhooks.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::common::words;

words! {
    /// A viewer reads. An editor also changes datasets and experiments. An admin also manages keys, secrets and webhooks.
    Role { Viewer = "viewer", Editor = "editor", Admin = "admin" }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewProject {
    #[schema(pattern = "^[A-Za-z0-9_-]{1,64}$")]
    pub name: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewKey {
    #[schema(min_length = 1, max_length = 200)]
    pub name: String,
    pub role: Role,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Key {
    pub id: String,
    pub project: String,
    pub name: String,
    pub role: Role,
    pub created_at: Timestamp,
    pub revoked_at: Option<Timestamp>,
    /// The bearer key. Only the reply that creates it has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretValue {
    #[schema(min_length = 1, max_length = 16384, format = Password)]
    pub value: String,
}

/// A secret's value can be replaced, but never read.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Secret {
    /// Its name.
    pub id: String,
    pub updated_at: Timestamp,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewWebhook {
    #[schema(format = "uri", max_length = 8000)]
    pub url: String,
    /// Event types, such as `luthier.experiment.succeeded`. Every type when empty.
    #[serde(default)]
    pub events: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Webhook {
    pub id: String,
    pub url: String,
    pub events: Vec<String>,
    pub created_at: Timestamp,
    /// Signs each delivery, as Standard Webhooks describes. Only the reply that creates the webhook has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}

words! {
    DeliveryStatus { Pending = "pending", Delivered = "delivered", Failed = "failed" }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Delivery {
    /// The event's id.
    pub id: String,
    pub event: String,
    pub status: DeliveryStatus,
    pub attempts: i32,
    /// Why the last attempt failed.
    pub error: Option<String>,
    pub created_at: Timestamp,
}

/// A CloudEvents 1.0 event, as sent on NATS and to webhooks.
#[derive(Debug, Serialize, Deserialize)]
pub struct CloudEvent {
    pub specversion: String,
    pub id: String,
    pub source: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub subject: String,
    pub time: Timestamp,
    pub project: String,
    pub data: serde_json::Value,
}

pub const EVENT_TYPES: [&str; 21] = [
    "luthier.artifact.ready",
    "luthier.artifact.failed",
    "luthier.artifact.cancelled",
    "luthier.artifact.deleted",
    "luthier.dataset.ready",
    "luthier.dataset.failed",
    "luthier.dataset.deleted",
    "luthier.experiment.queued",
    "luthier.experiment.running",
    "luthier.experiment.checkpoint",
    "luthier.experiment.paused",
    "luthier.experiment.succeeded",
    "luthier.experiment.failed",
    "luthier.experiment.cancelled",
    "luthier.experiment.deleted",
    "luthier.model.ready",
    "luthier.model.failed",
    "luthier.model.deleted",
    "luthier.publication.ready",
    "luthier.publication.failed",
    "luthier.publication.cancelled",
];
