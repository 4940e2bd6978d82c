//! A service's HTTP server: health, readiness, metrics, a guard on everything else, and a clean stop.

use std::{
    net::SocketAddr,
    sync::{Arc, LazyLock},
    time::Duration,
};

use actix_web::{
    App, HttpMessage, HttpRequest, HttpResponse, HttpServer,
    body::BoxBody,
    dev::ServiceRequest,
    middleware::{Next, from_fn},
    web::{self, ServiceConfig},
};
use anyhow::{Context, Result};
use futures_util::future::LocalBoxFuture;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

pub use crate::telemetry::register;
use crate::{ApiError, ApiResult, Caller, Credential, Secret, telemetry};

/// Cancelled by SIGTERM or SIGINT. Long waits end on it, so that requests drain.
pub static STOPPING: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);

const DRAIN_SECONDS: u64 = 10;

pub struct Check {
    name: &'static str,
    passed: bool,
    is_required: bool,
}

impl Check {
    pub fn required(name: &'static str, passed: bool) -> Self {
        Self { name, passed, is_required: true }
    }

    /// Shown, but no reason to keep requests away.
    pub fn optional(name: &'static str, passed: bool) -> Self {
        Self { name, passed, is_required: false }
    }
}

#[allow(async_fn_in_trait)]
pub trait Service: Send + Sync + 'static {
    /// Handlers reach the service as `web::Data<Self>`.
    fn routes(&self, routes: &mut ServiceConfig);

    /// Decides on every request but `/healthz` and `/readyz`, and says whose it is.
    async fn admit(&self, request: &HttpRequest) -> ApiResult<Option<Caller>>;

    async fn checks(&self) -> Vec<Check>;
}

/// [`Service::admit`] for a service behind the gateway.
pub fn admit_gateway(request: &HttpRequest, secret: &Secret) -> ApiResult<Option<Caller>> {
    let is_trusted = Credential::of(request.headers()) == Some(Credential::new(&secret.service_token()));
    match request.path() {
        _ if is_trusted => Ok(Caller::from_headers(request.headers())),
        "/metrics" => Ok(None),
        _ => Err(ApiError::new(401, "this service takes calls only through the gateway")),
    }
}

/// A [`Service`] of any type, so that the server is compiled once for all.
trait AnyService: Send + Sync {
    fn routes(&self, routes: &mut ServiceConfig);
    fn admit<'a>(&'a self, request: &'a HttpRequest) -> LocalBoxFuture<'a, ApiResult<Option<Caller>>>;
    fn checks(&self) -> LocalBoxFuture<'_, Vec<Check>>;
}

impl<S: Service> AnyService for web::Data<S> {
    fn routes(&self, routes: &mut ServiceConfig) {
        S::routes(self, routes.app_data(self.clone()));
    }

    fn admit<'a>(&'a self, request: &'a HttpRequest) -> LocalBoxFuture<'a, ApiResult<Option<Caller>>> {
        Box::pin(S::admit(self, request))
    }

    fn checks(&self) -> LocalBoxFuture<'_, Vec<Check>> {
        Box::pin(S::checks(self))
    }
}

/// Serves until a signal comes and the requests under way are done.
pub async fn serve<S: Service>(service: web::Data<S>, address: SocketAddr) -> Result<()> {
    listen(Arc::new(service), address).await
}

async fn listen(service: Arc<dyn AnyService>, address: SocketAddr) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        tracing::info!("stopping");
        STOPPING.cancel();
    };
    let application = move || {
        let guarded = service.clone();
        let guard = move |request: ServiceRequest, next: Next<BoxBody>| {
            let service = guarded.clone();
            async move {
                let is_open = ["/healthz", "/readyz"].contains(&request.path());
                match if is_open { Ok(None) } else { service.admit(request.request()).await } {
                    Ok(caller) => caller.into_iter().for_each(|caller| _ = request.extensions_mut().insert(caller)),
                    Err(error) => return Ok(request.error_response(error)),
                }
                next.call(request).await
            }
        };
        App::new()
            .app_data(web::Data::from(service.clone()))
            .wrap(from_fn(guard))
            .wrap(from_fn(telemetry::observe))
            .route("/healthz", web::get().to(async || web::Json(serde_json::json!({"status": "ok"}))))
            .route("/readyz", web::get().to(readiness))
            .route("/metrics", web::get().to(telemetry::metrics))
            .configure(|routes| service.routes(routes))
            .default_service(web::to(async || {
                ApiResult::<HttpResponse>::Err(ApiError::new(404, "there is no such route; /docs lists them"))
            }))
    };
    let workers = std::thread::available_parallelism()?.get().min(8);
    // Without half-closed connections, a handler ends when its caller leaves.
    let server = HttpServer::new(application).workers(workers).h1_allow_half_closed(false).tcp_nodelay(true);
    let server = server.keep_alive(Duration::from_secs(75)).shutdown_timeout(DRAIN_SECONDS).shutdown_signal(stop);
    let server = server.bind(address).with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!(address = %server.addrs()[0], "listening");
    Ok(server.run().await?)
}

async fn readiness(service: web::Data<dyn AnyService>) -> HttpResponse {
    let checks = service.checks().await;
    let is_ready = !STOPPING.is_cancelled() && checks.iter().all(|check| check.passed || !check.is_required);
    let checks: serde_json::Map<_, _> = checks.iter().map(|check| (check.name.into(), check.passed.into())).collect();
    let mut reply = if is_ready { HttpResponse::Ok() } else { HttpResponse::ServiceUnavailable() };
    reply.json(serde_json::json!({"ready": is_ready, "checks": checks}))
}
