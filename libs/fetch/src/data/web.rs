//! Files over HTTP, with retries. A failure that may pass is an `io::Error`.

use std::{env, io, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use percent_encoding::percent_decode_str;
use reqwest::{RequestBuilder, Response, StatusCode, Url, header};

use super::{Credentials, Origin, RemoteFile};
use crate::{Network, network::is_refusal};

pub const RETRIES: u32 = 5;

pub struct Resource {
    request: RequestBuilder,
    /// The answer that is being read.
    response: Option<Response>,
    /// The first answer's ETag, or its date.
    validator: Option<String>,
    /// Bytes given so far, and how many of this answer's are among them.
    given: u64,
    to_skip: u64,
}

fn header_of<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// In seconds: until the Hub's window of requests ends, if none are left in it, or else `Retry-After`.
pub fn asked_pause(response: &Response) -> Option<u64> {
    let limit = |key: &str| {
        header_of(response, "ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix(key)?.parse::<u64>().ok())
    };
    let window = limit("t=").filter(|_| limit("r=") == Some(0)).map(|seconds| seconds.saturating_add(1));
    window.or_else(|| header_of(response, "retry-after")?.parse().ok())
}

pub fn passing(error: reqwest::Error) -> anyhow::Error {
    let is_final = is_refusal(&error) || error.is_builder() || error.is_redirect();
    let cause = anyhow::Error::from(error.without_url()).root_cause().to_string();
    if is_final { anyhow::anyhow!(cause) } else { io::Error::other(cause).into() }
}

async fn pause(tries: u32, asked: Option<u64>) {
    tokio::time::sleep(
        asked.map_or(Duration::from_millis(200 << tries), |seconds| Duration::from_secs(seconds.min(60))),
    )
    .await;
}

pub async fn send(request: &RequestBuilder) -> Result<Response> {
    let mut tries = 0;
    loop {
        let (error, asked) =
            match request.try_clone().context("the credentials have characters that none has")?.send().await {
                Ok(response) if response.status().is_success() => return Ok(response),
                Ok(response) => match response.status() {
                    status if status.is_server_error() || [408, 429].contains(&status.as_u16()) => {
                        (io::Error::other(format!("the server answered {status}")).into(), asked_pause(&response))
                    }
                    status => {
                        bail!("the server answered {status}; check the name, and, if it is private, the credentials")
                    }
                },
                Err(error) => (passing(error), None),
            };
        if tries == RETRIES || !error.is::<io::Error>() {
            return Err(error);
        }
        pause(tries, asked).await;
        tries += 1;
    }
}

impl Resource {
    pub fn new(request: RequestBuilder) -> Self {
        Self { request, response: None, validator: None, given: 0, to_skip: 0 }
    }

    async fn connect(&mut self) -> Result<&mut Response> {
        if self.response.is_none() {
            let mut request = self.request.try_clone().context("the credentials have characters that none has")?;
            if self.given > 0 {
                request = request.header(header::RANGE, format!("bytes={}-", self.given));
            }
            let response = send(&request).await?;
            let validator = header_of(&response, "etag").or(header_of(&response, "last-modified")).map(Into::into);
            ensure!(
                self.given == 0 || validator.is_some(),
                "the connection broke, and the server cannot tell whether the file is still the same"
            );
            ensure!(self.given == 0 || validator == self.validator, "it changed while it was being downloaded");
            // A server may send the whole file again.
            self.to_skip = if response.status() == StatusCode::PARTIAL_CONTENT { 0 } else { self.given };
            (self.validator, self.response) = (validator, Some(response));
        }
        self.response.as_mut().context("it has no answer")
    }

    async fn next(&mut self) -> Result<Option<Bytes>> {
        let mut tries = 0;
        loop {
            match self.connect().await?.chunk().await {
                Ok(None) => return Ok(None),
                Ok(Some(mut chunk)) => {
                    self.to_skip -= chunk.split_to(chunk.len().min(self.to_skip as usize)).len() as u64;
                    self.given += chunk.len() as u64;
                    if !chunk.is_empty() {
                        return Ok(Some(chunk));
                    }
                }
                Err(error) if tries == RETRIES => return Err(passing(error)),
                Err(_) => {
                    pause(tries, None).await;
                    (self.response, tries) = (None, tries + 1);
                }
            }
        }
    }

    pub fn content(self) -> BoxStream<'static, Result<Bytes>> {
        futures_util::stream::try_unfold(self, |mut resource| async move {
            Ok(resource.next().await?.map(|chunk| (chunk, resource)))
        })
        .boxed()
    }
}

/// Named as the server says, or else by the first address that has an extension.
async fn file(request: RequestBuilder, asked: &Url) -> Result<RemoteFile> {
    let mut resource = Resource::new(request);
    let response = resource.connect().await?;
    let kind = header_of(response, "content-type").unwrap_or_default().split(';').next().unwrap_or_default();
    ensure!(
        kind != "text/html",
        "that is a web page; give the address of the file itself, often behind a Raw or Download link"
    );
    let stated =
        header_of(response, "content-disposition").and_then(|text| text.split("filename=").nth(1)?.split(';').next());
    let names = [stated, Some(asked.path()), Some(response.url().path())].into_iter().flatten();
    let names: Vec<_> =
        names.map(|name| percent_decode_str(name.trim_matches(['"', ' '])).decode_utf8_lossy().into_owned()).collect();
    let mut names = names.iter().filter_map(|name| name.rsplit(['/', '\\']).next());
    let by_kind =
        || format!("download.{}", kind.rsplit(['/', '-']).next().filter(|end| !end.is_empty()).unwrap_or("bin"));
    let name = names
        .clone()
        .find(|name| luthier_tables::is_data(name))
        .or(names.find(|name| name.contains('.')))
        .map_or_else(by_kind, Into::into);
    let bytes = response.content_length();
    // A date is too coarse to tell two versions apart.
    let version = header_of(response, "etag").map(|tag| format!("{tag} {bytes:?}"));
    let name = format!("{:.200}", name.replace(char::is_control, "_"));
    Ok(RemoteFile { name, split: String::new(), bytes, version, origin: Origin::Web(resource.into()) })
}

pub async fn url(address: &str, credentials: &Credentials, network: &Network) -> Result<RemoteFile> {
    let url = network.check(address)?;
    let mut request = network.downloads().get(url.clone());
    // Whoever chooses the address must not be able to have the credential sent to a server of their own.
    let prefix = credentials.get("LUTHIER_DATA_URL_PREFIX").and_then(|prefix| Url::parse(prefix).ok());
    let is_meant = prefix.is_some_and(|prefix| {
        prefix.origin() == url.origin() && std::path::Path::new(url.path()).starts_with(prefix.path())
    });
    if let Some(value) = credentials.get("LUTHIER_DATA_URL_AUTHORIZATION").filter(|_| is_meant) {
        request = request.header(header::AUTHORIZATION, value);
    }
    file(request, &url).await
}

/// A service's address, which the machine's settings choose, and a path under it.
pub fn endpoint<'a>(variable: &str, usual: &str, path: impl IntoIterator<Item = &'a str>) -> Result<Url> {
    let mut url = Url::parse(&env::var(variable).unwrap_or(usual.into())).with_context(|| variable.to_owned())?;
    url.path_segments_mut()
        .iter_mut()
        .zip([path])
        .for_each(|(segments, path)| _ = segments.pop_if_empty().extend(path));
    Ok(url)
}

/// `name` is `OWNER/DATASET`, perhaps with `/versions/N`, or `competitions/NAME`. Either comes as a zip archive.
pub async fn kaggle(name: &str, credentials: &Credentials) -> Result<RemoteFile> {
    let parts: Vec<_> = name.trim_start_matches("datasets/").trim_end_matches('/').split('/').collect();
    let (path, version) = match parts[..] {
        _ if parts.iter().any(|part| part.trim_matches('.').is_empty()) => bail!("that is not a name on Kaggle"),
        ["competitions", name] => (["competitions", "data", "download-all", name], None),
        [owner, name] => (["datasets", "download", owner, name], None),
        [owner, name, "versions", version] => (["datasets", "download", owner, name], Some(version)),
        _ => bail!("expected kaggle://OWNER/DATASET, with /versions/N if you wish, or kaggle://competitions/NAME"),
    };
    let mut url = endpoint("KAGGLE_API_ENDPOINT", "https://www.kaggle.com", ["api", "v1"].into_iter().chain(path))?;
    version.inspect(|version| _ = url.query_pairs_mut().append_pair("dataset_version_number", version));
    let request = Network::unguarded().downloads().get(url.clone());
    let request = match (credentials.get("KAGGLE_API_TOKEN"), credentials.get("KAGGLE_USERNAME")) {
        (Some(token), _) => request.bearer_auth(token),
        (_, Some(user)) => request.basic_auth(user, credentials.get("KAGGLE_KEY")),
        _ => request,
    };
    Ok(RemoteFile { name: format!("{}.zip", path[3]), ..file(request, &url).await? })
}
