//! What every service shares. Postgres is the truth; NATS carries news of it, and the blob store holds bytes.

mod addresses;
mod backend;
pub mod blobs;
mod bus;
mod caller;
pub mod chores;
mod database;
mod error;
mod idempotency;
mod input;
pub mod jobs;
pub mod outbox;
mod paging;
mod peer;
mod secret;
pub mod server;
mod telemetry;

pub use addresses::{ArtifactsUrl, DatasetsUrl, ExperimentsUrl, HubUrl};
pub use backend::{Backend, BackendSettings};
pub use bus::Bus;
pub use caller::Caller;
pub use database::{Database, Sql};
pub use error::{ApiError, ApiResult, Found};
pub use idempotency::Idempotency;
pub use input::{Body, JSON_BYTES, NoQuery, Query, ensure_field, ensure_name, ensure_word, next_part, read_limited};
pub use paging::Paging;
pub use peer::Peer;
pub use secret::{Credential, Secret};
pub use telemetry::start_logging;
