//! Large files' bytes: by Xet, through Hugging Face's own crate, or by LFS, whole or in parts.

use std::{io::SeekFrom, ops::Range, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use luthier_protocol::Meter;
use reqwest::{Body, Method, RequestBuilder, Url, header};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncSeekExt};
use tokio_util::io::ReaderStream;
use xet::xet_session::{Sha256Policy, XetConfig, XetSessionBuilder};

use super::{
    File, Repository,
    api::{PATIENCE, json_of},
    commit::BATCH,
};

const PARTS_AT_A_TIME: usize = 4;
/// Bytes a second, below which a transfer counts as stalled.
const SLOWEST: u64 = 20_000;

pub fn uses_xet() -> bool {
    !crate::hub::is_on("HF_HUB_DISABLE_XET")
}

fn as_lfs(request: RequestBuilder, body: &Value) -> RequestBuilder {
    let kind = "application/vnd.git-lfs+json";
    request.header(header::ACCEPT, kind).header(header::CONTENT_TYPE, kind).body(body.to_string())
}

impl Repository {
    /// The Hub chooses the transfer. Its addresses expire, so each file asks for its own when its turn comes.
    pub(super) async fn send_by_lfs(&self, files: &[&File], meter: &Meter) -> Result<()> {
        let (owner, name) = self.id.split_once('/').unwrap_or_default();
        let url = self.api.url(&[owner, &format!("{name}.git"), "info", "lfs", "objects", "batch"])?;
        let transfers: Vec<_> = ["basic", "multipart"].into_iter().chain(uses_xet().then_some("xet")).collect();
        let is_small = |file: &&File| file.bytes < 1 << 20;
        for batch in files.chunk_by(|a, b| is_small(a) && is_small(b)).flat_map(|alike| alike.chunks(BATCH)) {
            let object = |file: &&File| json!({"oid": file.sha256, "size": file.bytes});
            let objects: Vec<_> = batch.iter().map(object).collect();
            let body = json!({"operation": "upload", "transfers": transfers, "objects": objects, "hash_algo": "sha256", "ref": {"name": "main"}});
            let reply =
                json_of(self.api.send(|| Ok(as_lfs(self.api.request(Method::POST, url.clone())?, &body))).await?)
                    .await?;
            for file in batch {
                let answer =
                    reply["objects"].as_array().into_iter().flatten().find(|answer| answer["oid"] == file.sha256);
                let send = async {
                    let answer = answer.context("the Hub said nothing of it")?;
                    ensure!(answer["error"].is_null(), "the Hub refuses it: {}", answer["error"]["message"]);
                    let (upload, verify) = (&answer["actions"]["upload"], &answer["actions"]["verify"]);
                    match upload {
                        // Xet finds out by itself what is there already.
                        _ if reply["transfer"] == "xet" => return self.send_by_xet(file, meter).await.map(drop),
                        Value::Null => return meter.advance(file.bytes).map(drop),
                        _ if upload["header"]["chunk_size"].is_null() => {
                            drop(self.put(file, &upload["href"], 0..file.bytes, meter).await?)
                        }
                        _ => self.put_in_parts(file, upload, meter).await?,
                    }
                    if !verify.is_null() {
                        self.api
                            .send(|| {
                                Ok(as_lfs(self.api.request(Method::POST, self.link(&verify["href"])?)?, &object(file)))
                            })
                            .await?;
                    }
                    Ok(())
                };
                send.await.with_context(|| format!("uploading {}", file.name))?;
            }
        }
        Ok(())
    }

    /// A mirror may pass on the Hub's own address.
    fn link(&self, href: &Value) -> Result<Url> {
        let (href, endpoint) = (href.as_str().context("the Hub gave no address")?, self.api.url(&[""])?);
        Ok(endpoint.join(href.strip_prefix("https://huggingface.co/").unwrap_or(href))?)
    }

    /// Gives the ETag.
    async fn put(&self, file: &File, href: &Value, range: Range<u64>, meter: &Meter) -> Result<Option<String>> {
        let (start, bytes) = (range.start, range.end - range.start);
        let request = || {
            let part = tokio::fs::File::open(file.path.clone()).and_then(move |mut file| async move {
                file.seek(SeekFrom::Start(start)).await.map(|_| ReaderStream::with_capacity(file.take(bytes), 1 << 20))
            });
            let request = self
                .api
                .request(Method::PUT, self.link(href)?)?
                .timeout(PATIENCE + Duration::from_secs(bytes / SLOWEST));
            Ok(request.header(header::CONTENT_LENGTH, bytes).body(Body::wrap_stream(part.try_flatten_stream())))
        };
        let response = self.api.send(request).await?;
        meter.advance(bytes)?;
        Ok(response.headers().get(header::ETAG).and_then(|tag| tag.to_str().ok()).map(Into::into))
    }

    async fn put_in_parts(&self, file: &File, upload: &Value, meter: &Meter) -> Result<()> {
        let (keys, size) = (upload["header"].as_object().into_iter().flatten(), &upload["header"]["chunk_size"]);
        let mut parts: Vec<(u64, _)> = keys.filter_map(|(key, href)| Some((key.parse().ok()?, href))).collect();
        parts.sort_by_key(|(number, _)| *number);
        let size = size.as_u64().or(size.as_str().and_then(|text| text.parse().ok())).unwrap_or(0);
        ensure!(size > 0 && parts.len() as u64 == file.bytes.div_ceil(size), "the Hub's parts do not add up to it");
        let send = async |(index, (_, href)): (u64, (u64, &Value))| {
            let Some(tag) = self.put(file, href, index * size..file.bytes.min((index + 1) * size), meter).await? else {
                bail!("a part got no ETag")
            };
            Ok(json!({"partNumber": index + 1, "etag": tag}))
        };
        let parts: Vec<_> = stream::iter((0..).zip(parts)).map(&send).buffered(PARTS_AT_A_TIME).try_collect().await?;
        let body = json!({"oid": file.sha256, "parts": parts});
        self.api
            .send(|| Ok(as_lfs(self.api.http.post(self.link(&upload["href"])?).timeout(PATIENCE), &body)))
            .await
            .map(drop)
    }

    /// Gives its Xet hash. Each file is finished by itself, so that a crash loses no more than one.
    pub(super) async fn send_by_xet(&self, file: &File, meter: &Meter) -> Result<String> {
        let path = self.path(&["xet-write-token", "main"]);
        let access = self.api.call(Method::GET, &path, None).await?;
        let (Some(url), Some(token), Some(expiry)) =
            (access["casUrl"].as_str(), access["accessToken"].as_str(), access["exp"].as_u64())
        else {
            bail!("the Hub gave no Xet token");
        };
        ensure!(url.starts_with("https://") || url.starts_with("http://"), "the Hub names no Xet server");
        let headers = [(header::AUTHORIZATION, format!("Bearer {}", self.api.token).parse()?)].into_iter().collect();
        let builder =
            XetSessionBuilder::new_with_config(XetConfig::builder_from_env().telemetry_enabled(false).build());
        let session = self.xet_cache.iter().fold(builder, XetSessionBuilder::with_cache_dir).build()?;
        let send = async {
            let commit = session.new_upload_commit()?.with_endpoint(url).with_token_info(token, expiry);
            let commit = commit.with_token_refresh_url(self.api.url(&path)?, headers).build().await?;
            let upload = commit.upload_from_path(file.path.clone(), Sha256Policy::from_hex(&file.sha256)).await?;
            let finish = async {
                anyhow::Ok((upload.finalize_ingestion().await?.xet_info.hash().to_owned(), commit.commit().await?).0)
            };
            let (mut finish, mut counted) = (std::pin::pin!(finish), 0);
            loop {
                let finished = tokio::time::timeout(Duration::from_millis(200), &mut finish).await;
                let done = commit.progress().total_bytes_completed.max(counted);
                meter.advance(done - std::mem::replace(&mut counted, done))?;
                if let Ok(finished) = finished {
                    return finished;
                }
            }
        };
        let _stop_when_dropped = scopeguard::guard(&session, |session| drop(session.abort()));
        send.await.map_err(|error| std::io::Error::other(format!("{error:#}")).into())
    }
}
