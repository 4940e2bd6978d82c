//! The datasets service: it takes files in, reads every row, and shows what it found.

mod catalogue;
mod contents;
mod create;
mod fetching;
mod importer;
mod pages;
mod pins;
mod preview;

use std::{net::SocketAddr, path::PathBuf};

use actix_web::{HttpRequest, rt::spawn, web};
use anyhow::Result;
use clap::Args;
use luthier_fetch::{Network, data::Credentials, network};
use luthier_platform::{
    ApiResult, Backend, BackendSettings, Caller, ExperimentsUrl, HubUrl, Peer,
    blobs::{BlobSettings, Blobs},
    chores::{self, Chore},
    jobs::Job,
    server::{self, Check, Service},
};
use luthier_protocol::Cache;
use utoipa_actix_web::service_config::ServiceConfig;

const MIGRATIONS: [(&str, &str); 1] = [("V1__datasets", include_str!("../migrations/V1__datasets.sql"))];

#[derive(Args)]
pub struct Settings {
    #[arg(long, env = "LUTHIER_LISTEN", default_value = "127.0.0.1:7472", value_name = "ADDRESS")]
    listen: SocketAddr,
    #[command(flatten)]
    backend: BackendSettings,
    #[command(flatten)]
    blobs: BlobSettings,
    #[command(flatten)]
    experiments: ExperimentsUrl,
    #[command(flatten)]
    hub: HubUrl,
    /// Holds the files that are being imported, and up to 1 GiB of models' tokenizers
    #[arg(long, env = "LUTHIER_CACHE_DIR", value_name = "DIR")]
    cache_dir: PathBuf,
    /// Folders from which callers may import data, or name a model, separated by commas
    #[arg(long, env = "LUTHIER_ALLOW_FOLDER", value_delimiter = ',', value_name = "DIR")]
    allow_folder: Vec<PathBuf>,
    /// Private addresses from which callers may import data, as in 10.0.0.0/8
    #[arg(long, env = "LUTHIER_ALLOW_NETWORK", value_delimiter = ',', value_parser = network::parse, value_name = "CIDR")]
    allow_network: Vec<ipnet::IpNet>,
    /// The most that one import may download
    #[arg(long, env = "LUTHIER_UPLOAD_LIMIT_MIB", default_value_t = 256 << 10, value_name = "N")]
    upload_limit_mib: u32,
}

struct Datasets {
    backend: Backend,
    blobs: Blobs,
    experiments: Peer,
    hub: Peer,
    cache: Cache,
    network: Network,
    settings: Settings,
}

type State = web::Data<Datasets>;

pub async fn run(settings: Settings) -> Result<()> {
    let backend = Backend::connect("datasets", &settings.backend, &MIGRATIONS).await?;
    let state = State::new(Datasets {
        blobs: Blobs::open(&settings.blobs, &backend.database).await?,
        experiments: settings.experiments.peer(&backend),
        hub: settings.hub.peer(&backend),
        cache: Cache::open(&settings.cache_dir, 1.0)?,
        network: Network::new(settings.allow_network.clone()),
        backend: backend.clone(),
        settings,
    });
    let (store, importing) = (state.blobs.clone(), state.clone());
    spawn(chores::work(backend.clone(), async move |removal: &Chore| store.remove(&removal.subject).await));
    spawn(importer::QUEUE.work(backend, async move |job: &Job| importer::import(&importing, job).await));
    server::serve(state.clone(), state.settings.listen).await
}

/// A route with a fixed name comes before the one with `{id}` in its place.
pub fn public_routes(routes: &mut ServiceConfig) {
    routes
        .service(create::create_dataset)
        .service(catalogue::list_datasets)
        .service(create::import_dataset)
        .service(create::combine_datasets)
        .service(catalogue::get_dataset)
        .service(catalogue::delete_dataset)
        .service(catalogue::list_dataset_files)
        .service(catalogue::download_dataset)
        .service(preview::get_insight)
        .service(preview::list_rows)
        .service(preview::list_bad_rows)
        .service(preview::measure_tokens);
}

impl Service for Datasets {
    fn routes(&self, routes: &mut web::ServiceConfig) {
        public_routes(&mut ServiceConfig::new(routes));
        routes.service(pins::pin).service(pins::release);
    }

    async fn admit(&self, request: &HttpRequest) -> ApiResult<Option<Caller>> {
        server::admit_gateway(request, &self.backend.secret)
    }

    async fn checks(&self) -> Vec<Check> {
        self.backend.checks().await.into_iter().chain([self.blobs.check().await]).collect()
    }
}

impl Datasets {
    async fn client(&self) -> ApiResult<deadpool_postgres::Client> {
        self.backend.database.client().await
    }

    async fn credentials(&self, caller: &Caller, secret: Option<&str>) -> ApiResult<Credentials> {
        Ok(Credentials::of_secret(self.experiments.secret(caller, secret).await?))
    }
}
