//! The blob store. A blob is written once under a key that is never used again, and exists only once a row names it:
//! until then a chore stands ready to remove it.

mod folder;
mod reply;
mod s3;

use std::{
    fmt::Display,
    ops::Range,
    path::{Path, PathBuf},
    time::Duration,
};

use actix_web::rt::spawn;
use anyhow::{Result, anyhow};
use bytes::Bytes;
use clap::Args;
use futures_util::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use luthier_protocol::Meter;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use self::{folder::Folder, s3::Bucket};
use crate::{ApiError, ApiResult, Database, Sql, chores, input::broken_body, server::Check};

/// The kind of chore that removes the blob whose key is its subject.
pub const REMOVAL: &str = "remove blob";
/// How long a blob may take to be written and claimed.
const GRACE: Duration = Duration::from_secs(24 * 3600);
const SILENCE: Duration = Duration::from_secs(120);
const NAME: &str = "the blob store";

pub type Chunks = BoxStream<'static, std::io::Result<Bytes>>;

#[derive(Args)]
pub struct BlobSettings {
    /// A folder, or s3://BUCKET/PREFIX with the usual AWS_ variables
    #[arg(long, env = "LUTHIER_BLOBS", value_name = "PLACE")]
    blobs: String,
}

#[derive(Clone)]
pub struct Blobs {
    store: Store,
    database: Database,
}

#[derive(Clone)]
enum Store {
    Folder(Folder),
    S3(Bucket),
}

/// A blob that no row names yet. Dropped, it is removed.
pub struct Received {
    pub key: String,
    pub bytes: i64,
    /// BLAKE3, in hex.
    pub hash: String,
    remover: Option<Database>,
}

impl Received {
    /// Call it after the commit of [`claim`], or to leave the claim to a later request.
    pub fn keep(mut self) {
        self.remover = None;
    }
}

impl Drop for Received {
    fn drop(&mut self) {
        let (Some(database), key) = (self.remover.take(), self.key.clone()) else { return };
        // This only hastens the chore, so a claim that committed unseen is safe.
        spawn(async move { hasten(&database.client().await?, &key).await });
    }
}

/// In the transaction that writes the blob's row.
pub async fn claim(sql: &impl Sql, key: &str) -> ApiResult<()> {
    let is_there = chores::withdraw(sql, REMOVAL, key).await?;
    if is_there { Ok(()) } else { Err(ApiError::conflict("an upload waited too long to be used, and was removed")) }
}

/// Removes now the unclaimed blobs whose keys start so.
pub async fn hasten(sql: &impl Sql, prefix: &str) -> ApiResult<()> {
    sql.run("UPDATE chores SET due = now() WHERE kind = $1 AND starts_with(subject, $2)", &[&REMOVAL, &prefix])
        .await
        .map(drop)
}

impl Blobs {
    pub async fn open(settings: &BlobSettings, database: &Database) -> Result<Self> {
        let store = match settings.blobs.split_once("://") {
            None => Store::Folder(Folder::open(settings.blobs.as_ref(), &database.client().await?).await?),
            Some(("s3", place)) => Store::S3(Bucket::open(place).await),
            Some((scheme, _)) => anyhow::bail!("the blob store is a folder or s3://BUCKET, not {scheme}://"),
        };
        Ok(Self { store, database: database.clone() })
    }

    /// Stores a request's body. `key` is `GROUP/NAME`.
    pub async fn receive<E: Display>(
        &self,
        key: String,
        body: impl Stream<Item = Result<Bytes, E>> + Unpin,
    ) -> ApiResult<Received> {
        chores::schedule(&self.database.client().await?, REMOVAL, &[&key], GRACE).await?;
        let mut received = Received { key, bytes: 0, hash: String::new(), remover: Some(self.database.clone()) };
        let (mut hasher, mut source) = (blake3::Hasher::new(), body);
        let next = async || {
            let chunk = tokio::time::timeout(SILENCE, source.next())
                .await
                .map_err(|_| ApiError::new(408, "the body stopped arriving"))?;
            Ok(chunk.transpose().map_err(broken_body)?.inspect(|chunk| _ = hasher.update(chunk)))
        };
        let written = match &self.store {
            Store::Folder(folder) => folder.write(&received.key, next).await,
            Store::S3(bucket) => bucket.write(&received.key, next).await,
        };
        written.map_err(unavailable)?;
        (received.bytes, received.hash) = (hasher.count() as i64, hasher.finalize().to_string());
        Ok(received)
    }

    pub async fn read(&self, key: &str, range: Range<u64>) -> ApiResult<Chunks> {
        let chunks = match &self.store {
            _ if range.is_empty() => return Ok(futures_util::stream::empty().boxed()),
            Store::Folder(folder) => folder.read(key, range).await,
            Store::S3(bucket) => bucket.read(key, range).await,
        };
        chunks.map_err(unavailable)?.ok_or_else(|| anyhow!("{NAME} has lost {key}, or the end of it").into())
    }

    /// Puts part of a blob at `path`, for reading: where it is the whole of a file in a folder, as a link to that.
    pub async fn copy_to(&self, key: &str, range: Range<u64>, path: &Path) -> ApiResult<()> {
        let (is_whole, mut chunks) = (
            |file: &PathBuf| range.start == 0 && file.metadata().is_ok_and(|file| file.len() == range.end),
            self.read(key, range.clone()).await?,
        );
        if let Store::Folder(folder) = &self.store
            && let Some(file) = Some(folder.0.join(key)).filter(is_whole)
        {
            return Ok(tokio::fs::symlink(file, path).await.map_err(anyhow::Error::from)?);
        }
        let mut file = tokio::fs::File::create(path).await.map_err(anyhow::Error::from)?;
        while let Some(chunk) = chunks.try_next().await.map_err(|error| ApiError::unavailable(NAME, error))? {
            file.write_all(&chunk).await.map_err(anyhow::Error::from)?;
        }
        Ok(file.flush().await.map_err(anyhow::Error::from)?)
    }

    /// Stores a file, as [`Self::receive`] does a body.
    pub async fn receive_file(&self, key: String, path: &Path, meter: &Meter) -> ApiResult<Received> {
        let file = tokio::fs::File::open(path).await.map_err(anyhow::Error::from)?;
        meter.begin("storing", file.metadata().await.map_err(anyhow::Error::from)?.len());
        self.receive(
            key,
            ReaderStream::with_capacity(file, 1 << 20).inspect_ok(|chunk| _ = meter.advance(chunk.len() as u64)),
        )
        .await
    }

    /// For a range that is known to be small.
    pub async fn read_whole(&self, key: &str, range: Range<u64>) -> ApiResult<Vec<u8>> {
        crate::read_limited(self.read(key, range).await?, usize::MAX)
            .await
            .map_err(|error| ApiError::unavailable(NAME, error))
    }

    /// Also removes what an unfinished write left.
    pub async fn remove(&self, key: &str) -> Result<()> {
        match &self.store {
            Store::Folder(folder) => folder.remove(key).await,
            Store::S3(bucket) => bucket.remove(key).await,
        }
    }

    /// For a service whose `files` rows may share a `blob`.
    pub async fn remove_unless_named(&self, key: &str) -> Result<()> {
        let is_named =
            self.database.client().await?.row("SELECT FROM files WHERE blob = $1 LIMIT 1", &[&key]).await?.is_some();
        if is_named { Ok(()) } else { self.remove(key).await }
    }

    pub async fn check(&self) -> Check {
        let is_there = match &self.store {
            Store::Folder(folder) => folder.ensure_present().await.is_ok(),
            Store::S3(bucket) => bucket.is_present().await,
        };
        Check::optional("blobs", is_there)
    }
}

fn unavailable(error: anyhow::Error) -> ApiError {
    error.downcast().unwrap_or_else(|error: anyhow::Error| {
        match error.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
            Some(std::io::ErrorKind::StorageFull) => ApiError::new(503, format!("{NAME} is full")),
            _ => ApiError::unavailable(NAME, error),
        }
    })
}
