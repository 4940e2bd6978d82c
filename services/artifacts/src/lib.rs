//! The artifacts service: exports of experiments, and work on the weight files that users bring.

mod archive;
mod catalogue;
mod create;
mod from_experiment;
mod from_file;
mod job;

use std::{net::SocketAddr, path::PathBuf};

use actix_web::{HttpRequest, rt::spawn, web};
use anyhow::Result;
use clap::Args;
use luthier_platform::{
    ApiResult, Backend, BackendSettings, Caller, ExperimentsUrl, HubUrl, Peer,
    blobs::{BlobSettings, Blobs},
    chores::{self, Chore},
    jobs::{Job, Queue},
    server::{self, Check, Service},
};
use luthier_protocol::Cache;
use utoipa_actix_web::service_config::ServiceConfig;

const MIGRATIONS: [(&str, &str); 1] = [("V1__artifacts", include_str!("../migrations/V1__artifacts.sql"))];
static QUEUE: Queue = Queue { table: "artifacts", noun: "artifact", working: "working", at_a_time: 4, at_end: "" };

#[derive(Args)]
pub struct Settings {
    #[arg(long, env = "LUTHIER_LISTEN", default_value = "127.0.0.1:7474", value_name = "ADDRESS")]
    listen: SocketAddr,
    #[command(flatten)]
    backend: BackendSettings,
    #[command(flatten)]
    blobs: BlobSettings,
    #[command(flatten)]
    experiments: ExperimentsUrl,
    #[command(flatten)]
    hub: HubUrl,
    /// This service's own folder, for the files that it is working on and for base models
    #[arg(long, env = "LUTHIER_CACHE_DIR", value_name = "DIR")]
    cache_dir: PathBuf,
    /// The disk space for base models that are not in use
    #[arg(long, env = "LUTHIER_CACHE_GIB", default_value_t = 50.0, value_name = "N")]
    cache_gib: f64,
    /// Folders in which an experiment's model may lie, separated by commas
    #[arg(long, env = "LUTHIER_ALLOW_FOLDER", value_delimiter = ',', value_name = "DIR")]
    allow_folder: Vec<PathBuf>,
}

struct Artifacts {
    backend: Backend,
    blobs: Blobs,
    experiments: Peer,
    hub: Peer,
    cache: Cache,
    settings: Settings,
}

type State = web::Data<Artifacts>;

pub async fn run(settings: Settings) -> Result<()> {
    let backend = Backend::connect("artifacts", &settings.backend, &MIGRATIONS).await?;
    let state = State::new(Artifacts {
        blobs: Blobs::open(&settings.blobs, &backend.database).await?,
        experiments: settings.experiments.peer(&backend),
        hub: settings.hub.peer(&backend),
        cache: Cache::open(&settings.cache_dir, settings.cache_gib)?,
        backend: backend.clone(),
        settings,
    });
    let (store, builder) = (state.blobs.clone(), state.clone());
    spawn(chores::work(backend.clone(), async move |removal: &Chore| store.remove(&removal.subject).await));
    spawn(QUEUE.work(backend, async move |job: &Job| job::build(&builder, job).await));
    server::serve(state.clone(), state.settings.listen).await
}

/// A route with a fixed name comes before the one with `{id}` in its place.
pub fn public_routes(routes: &mut ServiceConfig) {
    routes
        .service(create::create_artifact)
        .service(catalogue::list_artifacts)
        .service(create::upload_artifact)
        .service(catalogue::get_artifact)
        .service(catalogue::delete_artifact)
        .service(catalogue::cancel_artifact)
        .service(catalogue::download_artifact)
        .service(catalogue::download_artifact_file);
}

impl Service for Artifacts {
    fn routes(&self, routes: &mut web::ServiceConfig) {
        public_routes(&mut ServiceConfig::new(routes));
    }

    async fn admit(&self, request: &HttpRequest) -> ApiResult<Option<Caller>> {
        server::admit_gateway(request, &self.backend.secret)
    }

    async fn checks(&self) -> Vec<Check> {
        self.backend.checks().await.into_iter().chain([self.blobs.check().await]).collect()
    }
}

impl Artifacts {
    async fn client(&self) -> ApiResult<deadpool_postgres::Client> {
        self.backend.database.client().await
    }
}
