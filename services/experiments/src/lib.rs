//! The experiments service: the queue, each run's state and results, and the other end of every worker.

mod attempts;
mod browse;
mod check;
mod compare;
mod control;
mod create;
mod derive;
mod devices;
mod exporting;
mod files;
mod h2o;
mod import;
mod inherit;
mod lifecycle;
mod live;
mod metrics;
mod queue;
mod script;
mod secrets;
mod sweeps;
mod updates;

use std::{net::SocketAddr, path::PathBuf};

use actix_web::{HttpRequest, rt::spawn, web};
use anyhow::Result;
use clap::Args;
use luthier_fetch::ServerModels;
use luthier_platform::{
    ApiResult, Backend, BackendSettings, Caller, DatasetsUrl, HubUrl, Peer,
    blobs::{self, BlobSettings, Blobs},
    chores::{self, Chore},
    server::{self, Check, Service},
};
use luthier_protocol::Cache;
use utoipa_actix_web::service_config::ServiceConfig;

const MIGRATIONS: [(&str, &str); 2] = [
    ("V1__experiments", include_str!("../migrations/V1__experiments.sql")),
    ("V2__published", include_str!("../migrations/V2__published.sql")),
];

#[derive(Args)]
pub struct Settings {
    #[arg(long, env = "LUTHIER_LISTEN", default_value = "127.0.0.1:7471", value_name = "ADDRESS")]
    listen: SocketAddr,
    #[command(flatten)]
    backend: BackendSettings,
    #[command(flatten)]
    blobs: BlobSettings,
    #[command(flatten)]
    datasets: DatasetsUrl,
    #[command(flatten)]
    hub: HubUrl,
    /// Holds up to 1 GiB of models' tokenizers, for checking recipes
    #[arg(long, env = "LUTHIER_CACHE_DIR", value_name = "DIR")]
    cache_dir: PathBuf,
    /// Folders in which a recipe may name a model, separated by commas
    #[arg(long, env = "LUTHIER_ALLOW_FOLDER", value_delimiter = ',', value_name = "DIR")]
    allow_folder: Vec<PathBuf>,
    /// How long a worker may be silent before its run goes to another
    #[arg(long, env = "LUTHIER_LEASE_SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u32).range(6..), value_name = "N")]
    lease_seconds: u32,
    /// A run fails after this many attempts in a row that store no newer checkpoint
    #[arg(long, env = "LUTHIER_RETRY_LIMIT", default_value_t = 3, value_parser = clap::value_parser!(i32).range(1..), value_name = "N")]
    retry_limit: i32,
}

struct Experiments {
    backend: Backend,
    blobs: Blobs,
    datasets: Peer,
    hub: Peer,
    cache: Cache,
    settings: Settings,
}

type State = web::Data<Experiments>;

pub async fn run(settings: Settings) -> Result<()> {
    let backend = Backend::connect("experiments", &settings.backend, &MIGRATIONS).await?;
    let state = State::new(Experiments {
        blobs: Blobs::open(&settings.blobs, &backend.database).await?,
        datasets: settings.datasets.peer(&backend),
        hub: settings.hub.peer(&backend),
        cache: Cache::open(&settings.cache_dir, 1.0)?,
        backend: backend.clone(),
        settings,
    });
    let tidier = state.clone();
    spawn(chores::work(backend, async move |chore: &Chore| match chore.kind.as_str() {
        blobs::REMOVAL => tidier.blobs.remove_unless_named(&chore.subject).await,
        _ => Ok(create::release(&tidier, &chore.subject).await?),
    }));
    server::serve(state.clone(), state.settings.listen).await
}

/// A route with a fixed name comes before the one with `{id}` in its place.
pub fn public_routes(routes: &mut ServiceConfig) {
    routes
        .service(create::create_experiment)
        .service(browse::list_experiments)
        .service(check::check_recipe)
        .service(import::import_run)
        .service(h2o::import_config)
        .service(derive::evaluate_model)
        .service(compare::compare_experiments)
        .service(control::act_on_experiments)
        .service(browse::get_experiment)
        .service(control::update_experiment)
        .service(control::delete_experiment)
        .service(control::cancel_experiment)
        .service(control::pause_experiment)
        .service(control::resume_experiment)
        .service(control::retry_experiment)
        .service(derive::clone_experiment)
        .service(derive::extend_experiment)
        .service(live::follow_experiment)
        .service(live::list_logs)
        .service(metrics::get_metrics)
        .service(files::list_files)
        .service(files::download_file)
        .service(files::list_checkpoints)
        .service(files::list_predictions)
        .service(script::download_script)
        .service(sweeps::create_sweep)
        .service(sweeps::list_sweeps)
        .service(sweeps::get_sweep)
        .service(sweeps::delete_sweep)
        .service(devices::list_devices)
        .service(secrets::list_secrets)
        .service(secrets::set_secret)
        .service(secrets::delete_secret);
}

impl Service for Experiments {
    fn routes(&self, routes: &mut web::ServiceConfig) {
        public_routes(&mut ServiceConfig::new(routes));
        routes.service(queue::pulse).service(queue::claim_run).service(queue::leave);
        routes.service(attempts::report).service(attempts::upload).service(attempts::commit);
        routes.service(attempts::fetch_file).service(attempts::fetch_dataset).service(secrets::reveal_secret);
        routes.service(attempts::claim_model).service(attempts::read_model);
        routes.service(exporting::context).service(exporting::note_publication);
    }

    async fn admit(&self, request: &HttpRequest) -> ApiResult<Option<Caller>> {
        server::admit_gateway(request, &self.backend.secret)
    }

    async fn checks(&self) -> Vec<Check> {
        self.backend.checks().await.into_iter().chain([self.blobs.check().await]).collect()
    }
}

impl Experiments {
    async fn client(&self) -> ApiResult<deadpool_postgres::Client> {
        self.backend.database.client().await
    }

    fn models(&self, caller: &Caller, secret: Option<&str>) -> ApiResult<ServerModels> {
        Ok(ServerModels::new(&self.cache, &self.settings.allow_folder, self.hub.client(caller)?, secret))
    }

    /// After a commit that changed an experiment's status or files.
    fn announce(&self, id: &str) {
        [id, queue::TOPIC, luthier_platform::outbox::TOPIC, chores::TOPIC]
            .iter()
            .for_each(|topic| self.backend.bus.wake(topic));
    }
}
