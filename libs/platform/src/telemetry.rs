//! JSON logs with a request id, and Prometheus metrics.

use std::{
    sync::{LazyLock, PoisonError, RwLock},
    time::Instant,
};

use actix_web::{
    Error, HttpMessage, HttpResponse,
    body::BoxBody,
    dev::{ServiceRequest, ServiceResponse},
    http::header::{self, HeaderName, HeaderValue},
    middleware::Next,
};
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};
use tracing_subscriber::EnvFilter;

use crate::{ApiError, Caller, ensure_word};

pub const REQUEST_ID: &str = "x-request-id";

type Requests = Family<[(&'static str, String); 3], Histogram>;

static REGISTRY: LazyLock<RwLock<Registry>> = LazyLock::new(|| RwLock::new(Registry::with_prefix("luthier")));
static REQUESTS: LazyLock<Requests> = LazyLock::new(|| {
    let family = Requests::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 8)));
    register("http_request_seconds", "Time until a reply begins", family)
});

tokio::task_local! {
    static CURRENT_REQUEST: String;
}

pub fn current_request_id() -> Option<String> {
    CURRENT_REQUEST.try_with(String::clone).ok()
}

/// One JSON object a line on standard error. `LUTHIER_LOG` sets the levels.
pub fn start_logging() {
    // The libraries' own debug lines can hold credentials and queries' values, so a bare level is Luthier's alone.
    let levels = std::env::var("LUTHIER_LOG").unwrap_or("info".into());
    let filter = EnvFilter::new(if levels.contains('=') { levels } else { format!("warn,luthier={levels}") });
    tracing_subscriber::fmt().json().flatten_event(true).with_env_filter(filter).with_writer(std::io::stderr).init();
}

pub fn register<M: Metric + Clone>(name: &str, help: &str, metric: M) -> M {
    REGISTRY.write().unwrap_or_else(PoisonError::into_inner).register(name, help, metric.clone());
    metric
}

pub async fn metrics() -> HttpResponse {
    let mut text = String::new();
    encode(&mut text, &REGISTRY.read().unwrap_or_else(PoisonError::into_inner))
        .expect("writing to a string cannot fail");
    HttpResponse::Ok().content_type("application/openmetrics-text; version=1.0.0; charset=utf-8").body(text)
}

pub async fn observe(request: ServiceRequest, next: Next<BoxBody>) -> Result<ServiceResponse, Error> {
    let given =
        request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(|id| ensure_word("", id).is_ok());
    let (start, id) = (Instant::now(), given.map_or_else(luthier_api::new_token, str::to_owned));
    let mut response = CURRENT_REQUEST.scope(id.clone(), next.call(request)).await?;

    let (request, status, seconds) = (response.request(), response.status().as_u16(), start.elapsed().as_secs_f64());
    // A label takes few values, whatever callers send.
    let method = ["GET", "POST", "PUT", "PATCH", "DELETE"]
        .into_iter()
        .find(|&known| request.method() == known)
        .unwrap_or("other");
    let route = request.match_pattern().unwrap_or("other".into());
    let is_routine = route == "/readyz" || (status < 400 && (method == "GET" || !route.starts_with("/api/")));
    REQUESTS
        .get_or_create(&[("method", method.into()), ("route", route), ("status", status.to_string())])
        .observe(seconds);
    // What a caller got wrong is told to the caller alone, since it may quote the request.
    let cause = response.response().error().and_then(|error| error.as_error::<ApiError>()?.cause.as_deref());
    let (path, project) = (request.path(), request.extensions().get::<Caller>().map(|caller| caller.project.clone()));
    match status {
        _ if is_routine => tracing::debug!(request_id = id, method, path, project, status, seconds),
        500.. => tracing::error!(request_id = id, method, path, project, status, seconds, cause),
        _ => tracing::info!(request_id = id, method, path, project, status, seconds),
    }
    response.headers_mut().insert(HeaderName::from_static(REQUEST_ID), HeaderValue::from_str(&id)?);
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    Ok(response)
}
