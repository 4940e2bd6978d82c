//! The gateway: the only public port. It checks keys and limits, and passes requests on to the services.

mod admission;
mod delivery;
mod document;
mod keys;
mod proxy;
mod webhooks;

use std::{net::SocketAddr, num::NonZeroU32, time::Duration};

use actix_web::{HttpRequest, rt::spawn, web};
use anyhow::{Result, ensure};
use clap::Args;
use luthier_fetch::{Network, network};
use luthier_platform::{
    ApiResult, ArtifactsUrl, Backend, BackendSettings, Caller, Credential, DatasetsUrl, ExperimentsUrl, HubUrl, Peer,
    chores,
    server::{self, Check, Service},
};
use reqwest::Method;
use utoipa_actix_web::service_config::ServiceConfig;

use crate::admission::Admission;
pub use crate::document::{Routes, Services};

const MIGRATIONS: [(&str, &str); 1] = [("V1__gateway", include_str!("../migrations/V1__gateway.sql"))];

#[derive(Args)]
pub struct Settings {
    #[arg(long, env = "LUTHIER_LISTEN", default_value = "127.0.0.1:7470", value_name = "ADDRESS")]
    listen: SocketAddr,
    #[command(flatten)]
    backend: BackendSettings,
    #[command(flatten)]
    experiments: ExperimentsUrl,
    #[command(flatten)]
    datasets: DatasetsUrl,
    #[command(flatten)]
    artifacts: ArtifactsUrl,
    #[command(flatten)]
    hub: HubUrl,
    /// Becomes an admin key, unless it is known already
    #[arg(long, env = "LUTHIER_API_KEY", hide_env_values = true, value_name = "KEY")]
    first_key: Option<String>,
    /// The project of that key; name another to regain one whose admin keys are lost
    #[arg(long, env = "LUTHIER_FIRST_KEY_PROJECT", default_value = keys::DEFAULT_PROJECT, value_name = "NAME")]
    first_key_project: String,
    /// What workers must show: at least 32 random characters
    #[arg(long, env = "LUTHIER_WORKER_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    worker_token: String,
    /// Requests a second for each key
    #[arg(long, env = "LUTHIER_RATE_LIMIT", default_value = "20000", value_name = "N")]
    rate_limit: NonZeroU32,
    /// The largest upload, in MiB
    #[arg(long, env = "LUTHIER_UPLOAD_LIMIT_MIB", default_value = "262144", value_name = "N")]
    upload_limit_mib: NonZeroU32,
    /// Private addresses that webhooks may call, as in 10.0.0.0/8 or 127.0.0.1; separated by commas
    #[arg(long, env = "LUTHIER_ALLOW_NETWORK", value_delimiter = ',', value_parser = network::parse, value_name = "CIDR")]
    allow_network: Vec<ipnet::IpNet>,
}

struct Gateway {
    backend: Backend,
    admission: Admission,
    network: Network,
    services: Services,
    experiments: Peer,
    datasets: Peer,
    artifacts: Peer,
    hub: Peer,
    upload_bytes: u64,
    document: web::Bytes,
}

type State = web::Data<Gateway>;

pub async fn run(settings: Settings, services: Services) -> Result<()> {
    ensure!(settings.worker_token.len() >= 32, "LUTHIER_WORKER_TOKEN must have at least 32 characters");
    let backend = Backend::connect("gateway", &settings.backend, &MIGRATIONS).await?;
    if let Some(key) = &settings.first_key {
        let least = if settings.listen.ip().is_loopback() { 8 } else { 24 };
        ensure!(
            key.trim().len() >= least,
            "on {}, LUTHIER_API_KEY must have at least {least} characters",
            settings.listen.ip()
        );
        keys::add_first(&backend, &settings.first_key_project, key).await?;
    }
    let state = State::new(Gateway {
        admission: Admission::new(Credential::new(&settings.worker_token), settings.rate_limit),
        network: Network::new(settings.allow_network),
        experiments: settings.experiments.peer(&backend),
        datasets: settings.datasets.peer(&backend),
        artifacts: settings.artifacts.peer(&backend),
        hub: settings.hub.peer(&backend),
        upload_bytes: u64::from(settings.upload_limit_mib.get()) << 20,
        document: services.document().into(),
        services,
        backend: backend.clone(),
    });
    spawn(pulse(state.clone()));
    spawn(delivery::collect(backend.clone()));
    let sender = state.clone();
    spawn(chores::work(backend, async move |chore: &chores::Chore| delivery::perform(&sender, chore).await));
    server::serve(state, settings.listen).await
}

/// Leases run out only while this arrives, since only then could a worker have renewed its own.
async fn pulse(state: State) {
    loop {
        let _ = state.experiments.call(Method::POST, "/internal/pulse", None, |request| request).await;
        state.admission.forget_idle();
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn own_routes(routes: &mut ServiceConfig) {
    routes
        .service(keys::create_project)
        .service(keys::create_key)
        .service(keys::list_keys)
        .service(keys::revoke_key)
        .service(webhooks::create_webhook)
        .service(webhooks::list_webhooks)
        .service(webhooks::delete_webhook)
        .service(webhooks::list_deliveries);
}

impl Service for Gateway {
    fn routes(&self, routes: &mut web::ServiceConfig) {
        proxy::add_routes(routes, self);
        own_routes(&mut ServiceConfig::new(routes));
        document::add_routes(routes);
    }

    async fn admit(&self, request: &HttpRequest) -> ApiResult<Option<Caller>> {
        self.admission.admit(request, &self.backend.database).await
    }

    async fn checks(&self) -> Vec<Check> {
        let mut checks = self.backend.checks().await;
        let is_ready = async |peer: &Peer| peer.call(Method::GET, "/readyz", None, |request| request).await.is_ok();
        checks.extend([
            Check::required("experiments", is_ready(&self.experiments).await),
            Check::required("datasets", is_ready(&self.datasets).await),
            // Runs that are under way go on without these.
            Check::optional("artifacts", is_ready(&self.artifacts).await),
            Check::optional("hub", is_ready(&self.hub).await),
        ]);
        checks
    }
}
