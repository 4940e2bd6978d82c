//! The hub service, the one that talks with the Hub about models: base models come in, and publications go out.

mod catalogue;
mod fetcher;
mod intake;
mod publications;
mod publisher;
mod verdict;

use std::{net::SocketAddr, path::PathBuf};

use actix_web::{HttpRequest, rt::spawn, web};
use anyhow::Result;
use clap::Args;
use luthier_api::HUB_UNAVAILABLE;
use luthier_fetch::data::Credentials;
use luthier_platform::{
    ApiError, ApiResult, ArtifactsUrl, Backend, BackendSettings, Caller, ExperimentsUrl, Peer,
    blobs::{BlobSettings, Blobs},
    chores::{self, Chore},
    jobs::{Job, Queue},
    server::{self, Check, Service},
};
use luthier_protocol::Cache;
use utoipa_actix_web::service_config::ServiceConfig;

const MIGRATIONS: [(&str, &str); 1] = [("V1__hub", include_str!("../migrations/V1__hub.sql"))];
static MODELS: Queue = Queue { table: "models", noun: "model", working: "working", at_a_time: 8, at_end: "" };
static PUBLICATIONS: Queue =
    Queue { table: "publications", noun: "publication", working: "working", at_a_time: 4, at_end: "" };

/// HF_ENDPOINT names another Hub, and HF_HUB_OFFLINE=1 keeps it from fetching.
#[derive(Args)]
pub struct Settings {
    #[arg(long, env = "LUTHIER_LISTEN", default_value = "127.0.0.1:7475", value_name = "ADDRESS")]
    listen: SocketAddr,
    #[command(flatten)]
    backend: BackendSettings,
    #[command(flatten)]
    blobs: BlobSettings,
    #[command(flatten)]
    experiments: ExperimentsUrl,
    #[command(flatten)]
    artifacts: ArtifactsUrl,
    /// Holds the files that are on their way to or from the Hub
    #[arg(long, env = "LUTHIER_CACHE_DIR", value_name = "DIR")]
    cache_dir: PathBuf,
}

struct Hub {
    backend: Backend,
    blobs: Blobs,
    experiments: Peer,
    artifacts: Peer,
    cache: Cache,
}

type State = web::Data<Hub>;

pub async fn run(settings: Settings) -> Result<()> {
    let backend = Backend::connect("hub", &settings.backend, &MIGRATIONS).await?;
    let state = State::new(Hub {
        blobs: Blobs::open(&settings.blobs, &backend.database).await?,
        experiments: settings.experiments.peer(&backend),
        artifacts: settings.artifacts.peer(&backend),
        cache: Cache::open(&settings.cache_dir, 1.0)?,
        backend: backend.clone(),
    });
    let [store, fetching, publishing] = [state.clone(), state.clone(), state.clone()];
    spawn(chores::work(backend.clone(), async move |removal: &Chore| {
        store.blobs.remove_unless_named(&removal.subject).await
    }));
    spawn(MODELS.work(backend.clone(), async move |job: &Job| fetcher::fetch(&fetching, job).await));
    spawn(PUBLICATIONS.work(backend, async move |job: &Job| publisher::publish(&publishing, job).await));
    server::serve(state, settings.listen).await
}

/// A route with a fixed name comes before the one with `{id}` in its place.
pub fn public_routes(routes: &mut ServiceConfig) {
    routes
        .service(intake::fetch_model)
        .service(catalogue::list_models)
        .service(intake::upload_model)
        .service(catalogue::get_model)
        .service(catalogue::delete_model)
        .service(catalogue::download_model_file)
        .service(publications::create_publication)
        .service(publications::list_publications)
        .service(publications::get_publication)
        .service(publications::cancel_publication);
}

impl Service for Hub {
    fn routes(&self, routes: &mut web::ServiceConfig) {
        public_routes(&mut ServiceConfig::new(routes));
        routes.service(intake::claim_model).service(catalogue::release);
    }

    async fn admit(&self, request: &HttpRequest) -> ApiResult<Option<Caller>> {
        server::admit_gateway(request, &self.backend.secret)
    }

    async fn checks(&self) -> Vec<Check> {
        self.backend.checks().await.into_iter().chain([self.blobs.check().await]).collect()
    }
}

impl Hub {
    async fn client(&self) -> ApiResult<deadpool_postgres::Client> {
        self.backend.database.client().await
    }

    async fn credentials(&self, caller: &Caller, secret: Option<&str>) -> ApiResult<Credentials> {
        Ok(Credentials::of_secret(self.experiments.secret(caller, secret).await?))
    }
}

/// What a later try may not meet is the Hub's fault, and all else `field`'s. No message quotes the token.
fn blame(field: &str, credentials: &Credentials, error: anyhow::Error) -> ApiError {
    match (luthier_fetch::is_transient(&error), credentials.hide(error)) {
        (true, error) => ApiError::new(HUB_UNAVAILABLE, error.to_string()),
        (false, error) => ApiError::invalid(field, error),
    }
}
