//! The datasets service: data files in, and the same bytes out.

mod catalogue;
mod pins;
mod upload;

use std::net::SocketAddr;

use actix_web::{HttpRequest, rt::spawn, web};
use anyhow::Result;
use clap::Args;
use luthier_platform::{
    ApiResult, Backend, BackendSettings, Caller,
    blobs::{BlobSettings, Blobs},
    chores::{self, Chore},
    server::{self, Check, Service},
};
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
}

struct Datasets {
    backend: Backend,
    blobs: Blobs,
}

type State = web::Data<Datasets>;

pub async fn run(settings: Settings) -> Result<()> {
    let backend = Backend::connect("datasets", &settings.backend, &MIGRATIONS).await?;
    let blobs = Blobs::open(&settings.blobs, &backend.database).await?;
    let store = blobs.clone();
    spawn(chores::work(backend.clone(), async move |removal: &Chore| store.remove(&removal.subject).await));
    server::serve(State::new(Datasets { backend, blobs }), settings.listen).await
}

pub fn public_routes(routes: &mut ServiceConfig) {
    routes
        .service(upload::create_dataset)
        .service(catalogue::list_datasets)
        .service(catalogue::get_dataset)
        .service(catalogue::download_dataset)
        .service(catalogue::delete_dataset);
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
