//! Calls from one service to another's replicas.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use actix_web::{HttpResponse, body::SizedStream, http::StatusCode};
use anyhow::anyhow;
use luthier_api::{Client, Problem};
use reqwest::{Method, RequestBuilder, Response, header};
use url::Url;

use crate::{
    ApiError, ApiResult, Caller, Secret,
    telemetry::{REQUEST_ID, current_request_id},
};

thread_local! {
    /// One for each thread, so that a call and its connection stay on one event loop.
    static HTTP: reqwest::Client = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(2))
        // Less than a server keeps an idle connection.
        .pool_idle_timeout(Duration::from_secs(30))
        .build()
        .expect("the TLS library starts");
}

/// The headers of an answer that reach the caller.
const PASSED_BACK: [&str; 7] =
    ["content-type", "content-range", "content-disposition", "accept-ranges", "cache-control", "etag", "retry-after"];

#[derive(Clone)]
pub struct Peer {
    name: String,
    replicas: Vec<Url>,
    token: String,
    turn: Arc<AtomicUsize>,
}

impl Peer {
    pub fn new(service: &str, replicas: &[Url], secret: &Secret) -> Self {
        let (name, token) = (format!("the {service} service"), secret.service_token());
        Self { name, replicas: replicas.into(), token, turn: Arc::default() }
    }

    /// Replicas take turns, and one that cannot be connected to is passed over. `target` is a path and a query.
    pub async fn send(
        &self,
        method: Method,
        target: &str,
        caller: Option<&Caller>,
        mut finish: impl FnMut(RequestBuilder) -> RequestBuilder,
    ) -> ApiResult<Response> {
        let (turn, mut failure) = (self.turn.fetch_add(1, Relaxed), anyhow!("it has no address"));
        for replica in self.replicas.iter().cycle().skip(turn % self.replicas.len().max(1)).take(self.replicas.len()) {
            let url = format!("{}{target}", replica.as_str().trim_end_matches('/'));
            let mut request = HTTP.with(|http| http.request(method.clone(), url)).bearer_auth(&self.token);
            if let Some(caller) = caller {
                request = request.header(Caller::HEADER, caller.header_value());
            }
            if let Some(id) = current_request_id() {
                request = request.header(REQUEST_ID, id);
            }
            match finish(request).send().await {
                Ok(response) if response.status() == 401 => failure = anyhow!("it has another LUTHIER_SECRET"),
                Ok(response) => return Ok(response),
                Err(error) if error.is_connect() || method == Method::GET => failure = error.without_url().into(),
                Err(error) => return Err(ApiError::unavailable(&self.name, error.without_url())),
            }
        }
        Err(ApiError::unavailable(&self.name, failure))
    }

    /// A short call's whole answer. A refusal becomes this request's error.
    pub async fn call(
        &self,
        method: Method,
        target: &str,
        caller: Option<&Caller>,
        finish: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> ApiResult<bytes::Bytes> {
        let response =
            self.send(method, target, caller, |request| finish(request).timeout(Duration::from_secs(20))).await?;
        let broken = |error| ApiError::unavailable(&self.name, error);
        if response.status().is_success() {
            return response.bytes().await.map_err(broken);
        }
        Err(response.json::<Problem>().await.map_err(broken)?.into())
    }

    pub async fn json<T: serde::de::DeserializeOwned>(
        &self,
        method: Method,
        target: &str,
        caller: &Caller,
    ) -> ApiResult<T> {
        Ok(serde_json::from_slice(&self.call(method, target, Some(caller), |request| request).await?)
            .map_err(anyhow::Error::from)?)
    }

    /// For transfers: the public API of the replica whose turn it is.
    pub fn client(&self, caller: &Caller) -> ApiResult<Client> {
        let replica = self.replicas.iter().cycle().nth(self.turn.fetch_add(1, Relaxed) % self.replicas.len().max(1));
        let replica =
            replica.cloned().ok_or_else(|| ApiError::unavailable(&self.name, anyhow!("it has no address")))?;
        let client = Client::over(HTTP.with(Clone::clone), replica, &self.token, Duration::from_secs(20))?;
        Ok(client.within("api").within("v1").with_header(Caller::HEADER, &caller.header_value())?)
    }

    /// Of the experiments service: a stored secret's value.
    pub async fn secret(&self, caller: &Caller, name: Option<&str>) -> ApiResult<Option<String>> {
        let Some(name) = name else { return Ok(None) };
        crate::ensure_word("secret", name)?;
        self.json(Method::GET, &format!("/internal/secrets/{name}"), caller).await
    }

    /// Streams a peer's answer on to this service's caller, for as long as `may_go_on` before each chunk.
    pub fn pass_back(response: Response, may_go_on: impl AsyncFn() -> bool + 'static) -> HttpResponse {
        let status = StatusCode::from_u16(response.status().as_u16()).unwrap_or(StatusCode::BAD_GATEWAY);
        let mut reply = HttpResponse::build(status);
        for name in PASSED_BACK {
            response.headers().get(name).inspect(|value| _ = reply.insert_header((name, value.as_bytes())));
        }
        let length =
            response.headers().contains_key(header::CONTENT_LENGTH).then(|| response.content_length()).flatten();
        let chunks = futures_util::stream::try_unfold((response, may_go_on), |(mut response, may_go_on)| async move {
            let Some(chunk) = response.chunk().await? else { return Ok(None) };
            anyhow::ensure!(may_go_on().await, "the caller lost its access");
            Ok(Some((chunk, (response, may_go_on))))
        });
        match length {
            _ if status == StatusCode::NO_CONTENT => reply.finish(),
            Some(length) => reply.body(SizedStream::new(length, chunks)),
            None => reply.streaming(chunks),
        }
    }
}
