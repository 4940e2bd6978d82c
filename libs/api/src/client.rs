//! A client that waits out an outage. Every request that it repeats is safe to repeat.

use std::{
    io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use eventsource_stream::Eventsource;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt};
use reqwest::{
    Body, Method, RequestBuilder, Response, Url,
    header::{HeaderMap, HeaderName, HeaderValue, RANGE},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncWriteExt, BufWriter},
    time::{sleep, timeout},
};
use tokio_util::io::ReaderStream;

use crate::{IDEMPOTENCY_KEY, Page, Problem, Update, new_token};

const CHUNK_BYTES: usize = 1 << 20;
/// How long a server that has never answered is waited for.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
/// The longest wait for an answer to a small request, or for the next part of a long answer.
const SILENCE: Duration = Duration::from_secs(120);

/// Told how many more bytes have moved.
pub type Transfer = Arc<dyn Fn(u64) + Send + Sync>;

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: Url,
    headers: HeaderMap,
    patience: Duration,
    has_answered: Arc<AtomicBool>,
}

impl Client {
    /// Paths start at `url`. A request is repeated for up to `patience` while the server is unavailable.
    pub fn new(url: &str, key: &str, patience: Duration) -> Result<Self> {
        let url = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.context("the server's address must start with http:// or https://")?;
        let mut http = reqwest::Client::builder().connect_timeout(Duration::from_secs(10));
        if matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            http = http.no_proxy();
        }
        if url.scheme() == "http" {
            // Loading the system's certificates would take longer than most requests.
            http = http.tls_certs_only([]);
        }
        Self::over(http.build()?, url, key, patience)
    }

    pub fn over(http: reqwest::Client, url: Url, key: &str, patience: Duration) -> Result<Self> {
        let client = Self { http, url, headers: HeaderMap::new(), patience, has_answered: Arc::default() };
        client
            .with_header("authorization", &format!("Bearer {}", key.trim()))
            .context("the key has characters that no key has")
    }

    /// With paths that start one step further in.
    pub fn within(&self, part: &str) -> Self {
        let mut client = self.clone();
        client.url.path_segments_mut().iter_mut().for_each(|segments| _ = segments.pop_if_empty().push(part));
        client
    }

    pub fn with_header(&self, name: &'static str, value: &str) -> Result<Self> {
        let (mut client, mut value) = (self.clone(), HeaderValue::from_str(value)?);
        value.set_sensitive(true);
        client.headers.insert(HeaderName::from_static(name), value);
        Ok(client)
    }

    /// Each part of `path` is escaped, so that users' text cannot name another route.
    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.url.clone();
        // The URL parser would drop a part that is only dots.
        let parts = path.iter().map(|part| if part.trim_matches('.').is_empty() { "-" } else { part });
        url.path_segments_mut().iter_mut().for_each(|segments| _ = segments.pop_if_empty().extend(parts.clone()));
        self.http.request(method, url).headers(self.headers.clone())
    }

    /// Repeats `attempt` while it fails for want of the server.
    pub async fn persist<T>(&self, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let (mut first_failure, mut pause) = (None, Duration::from_millis(50));
        loop {
            let error = match attempt().await {
                Err(error) if Self::is_outage(&error) => error,
                result => return result,
            };
            let is_known = self.has_answered.load(Relaxed) || self.patience == Duration::MAX;
            if first_failure.get_or_insert_with(Instant::now).elapsed()
                >= if is_known { self.patience } else { FIRST_PATIENCE }
            {
                return Err(error);
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }

    pub fn is_outage(error: &anyhow::Error) -> bool {
        error.is::<Unreachable>()
            || error.downcast_ref::<Problem>().is_some_and(|problem| matches!(problem.status, 408 | 429 | 502..=504))
    }

    /// Sends once. A refusal is a [`Problem`].
    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|error| self.unreachable(error))?;
        self.has_answered.store(true, Relaxed);
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let problem = response.json().await.unwrap_or_else(|_| Problem {
            status: status.as_u16(),
            title: status.to_string(),
            detail: format!("{} answered {status}, and not as Luthier does", self.url),
            errors: Vec::new(),
        });
        Err(problem.into())
    }

    /// Sends once, and reads a JSON answer. An empty one is `null`.
    pub async fn exchange<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let body = self.send(request).await?.bytes().await.map_err(|error| self.unreachable(error))?;
        serde_json::from_slice(if body.is_empty() { b"null" } else { &body }).context("cannot read the server's answer")
    }

    /// Sends a request without a streamed body until it is answered.
    pub async fn call<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let request = request.header(IDEMPOTENCY_KEY, new_token()).timeout(SILENCE);
        self.persist(async || self.exchange(request.try_clone().context("the request cannot be repeated")?).await).await
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str], query: &impl Serialize) -> Result<T> {
        self.call(self.request(Method::GET, path).query(query)).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &[&str], body: &impl Serialize) -> Result<T> {
        self.call(self.request(Method::POST, path).json(body)).await
    }

    pub async fn delete(&self, path: &[&str]) -> Result<()> {
        self.call(self.request(Method::DELETE, path)).await
    }

    /// The first `most` items, through as many pages as that takes.
    pub async fn list<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &impl Serialize,
        most: usize,
    ) -> Result<Vec<T>> {
        let (mut items, mut cursor) = (Vec::new(), None);
        while items.len() < most {
            let paging = crate::PageQuery { limit: Some((most - items.len()).min(1000) as u32), cursor };
            let page: Page<T> = self.call(self.request(Method::GET, path).query(query).query(&paging)).await?;
            items.extend(page.items);
            let Some(next) = page.next else { break };
            cursor = Some(next);
        }
        Ok(items)
    }

    /// The first `bytes` of a file, as a streamed body.
    pub fn file_body(path: &Path, bytes: u64, on_transfer: Transfer) -> Body {
        let chunks =
            File::open(path.to_owned()).map_ok(move |file| ReaderStream::with_capacity(file.take(bytes), CHUNK_BYTES));
        Body::wrap_stream(chunks.try_flatten_stream().inspect_ok(move |chunk| on_transfer(chunk.len() as u64)))
    }

    /// Writes an answer of `bytes` bytes to `path`, going on from where a connection broke, and checks its BLAKE3.
    pub async fn download(
        &self,
        request: RequestBuilder,
        path: &Path,
        bytes: i64,
        hash: &str,
        on_transfer: &Transfer,
    ) -> Result<()> {
        let unwritable = || format!("cannot write {}", path.display());
        let mut file = BufWriter::with_capacity(CHUNK_BYTES, File::create(path).await.with_context(unwritable)?);
        let mut hasher = blake3::Hasher::new();
        let mut rest = async || {
            let request = request.try_clone().context("the request cannot be repeated")?;
            let request = request.header(RANGE, format!("bytes={}-", hasher.count()));
            let mut response =
                timeout(SILENCE, self.send(request)).await.map_err(|error| self.unreachable(error))??;
            while let Some(chunk) = self.in_time(response.chunk()).await? {
                file.write_all(&chunk).await.with_context(unwritable)?;
                hasher.update(&chunk);
                on_transfer(chunk.len() as u64);
            }
            Ok(())
        };
        if bytes > 0 {
            self.persist(&mut rest).await?;
        }
        file.flush().await.with_context(unwritable)?;
        ensure!(
            hasher.finalize().to_hex().as_str() == hash,
            "what arrived for {} does not match its checksum",
            path.display()
        );
        Ok(())
    }

    /// Gives each of an experiment's updates once, rejoining after any break, until the experiment comes to rest.
    pub async fn follow(&self, path: &[&str], mut on_update: impl FnMut(Update) -> Result<()>) -> Result<()> {
        let mut last = String::from("0");
        let patient = Self { patience: Duration::MAX, ..self.clone() };
        let listen = async || {
            let response = self.send(self.request(Method::GET, path).header("last-event-id", &last)).await?;
            let mut events = response.bytes_stream().eventsource();
            while let Some(event) = self.in_time(async { events.next().await.transpose() }).await? {
                match event.event.as_str() {
                    "end" => return Ok(()),
                    "update" => on_update(serde_json::from_str(&event.data)?).map(|()| last = event.id)?,
                    _ => {}
                }
            }
            Err(self.unreachable(anyhow!("the stream broke off")))
        };
        patient.persist(listen).await
    }

    async fn in_time<T, E: Into<anyhow::Error>>(&self, read: impl Future<Output = Result<T, E>>) -> Result<T> {
        timeout(SILENCE, read).await.map_err(|error| self.unreachable(error))?.map_err(|error| self.unreachable(error))
    }

    fn unreachable(&self, error: impl Into<anyhow::Error>) -> anyhow::Error {
        let place = self.url.origin().ascii_serialization();
        Unreachable(format!("cannot reach Luthier at {place}: {}", error.into().root_cause())).into()
    }
}

#[derive(Debug)]
struct Unreachable(String);

impl std::fmt::Display for Unreachable {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Unreachable {}

/// BLAKE3 of the first `bytes` of a file, in hex.
pub async fn hash_file(path: &Path, bytes: u64) -> Result<String> {
    let owned = path.to_owned();
    let hash = move || {
        let start = io::Read::take(std::fs::File::open(owned)?, bytes);
        io::Result::Ok(blake3::Hasher::new().update_reader(start)?.finalize().to_string())
    };
    tokio::task::spawn_blocking(hash).await?.with_context(|| format!("cannot read {}", path.display()))
}
