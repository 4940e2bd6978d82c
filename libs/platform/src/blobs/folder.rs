//! Blobs as files, each written aside, synced and renamed.

use std::{
    io::{ErrorKind, SeekFrom},
    ops::Range,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::{
    fs::{self, File},
    io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt, BufWriter},
};
use tokio_util::io::ReaderStream;

use super::Chunks;
use crate::{ApiResult, Sql};

const BUFFER_BYTES: usize = 1 << 20;
/// Tells the store from the empty folder that an unmounted volume leaves.
const MARKER: &str = ".luthier-blobs";

#[derive(Clone)]
pub struct Folder(pub PathBuf);

impl Folder {
    /// Only an installation's first start makes the store.
    pub async fn open(root: &Path, sql: &impl Sql) -> Result<Self> {
        if sql.row("SELECT FROM blob_folder", &[]).await?.is_none() {
            let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(root);
            made.and_then(|()| std::fs::File::create(root.join(MARKER))?.sync_all())
                .with_context(|| format!("cannot keep blobs in {}", root.display()))?;
            sql.run("INSERT INTO blob_folder VALUES (true) ON CONFLICT DO NOTHING", &[]).await?;
        }
        Ok(Self(std::path::absolute(root)?))
    }

    pub async fn ensure_present(&self) -> Result<()> {
        fs::metadata(self.0.join(MARKER)).await.map(drop).with_context(|| {
            format!("{} is not the blob store, which has the file {MARKER}; is its volume mounted?", self.0.display())
        })
    }

    pub async fn write(&self, key: &str, mut next: impl AsyncFnMut() -> ApiResult<Option<Bytes>>) -> Result<()> {
        self.ensure_present().await?;
        let (path, aside) = (self.0.join(key), self.aside(key));
        let group = path.parent().unwrap_or(&self.0);
        if fs::create_dir(group).await.is_ok() {
            File::open(&self.0).await?.sync_all().await?;
        }
        let mut file = BufWriter::with_capacity(BUFFER_BYTES, File::create(&aside).await?);
        while let Some(chunk) = next().await? {
            file.write_all(&chunk).await?;
        }
        file.flush().await?;
        file.get_ref().sync_all().await?;
        fs::rename(&aside, &path).await?;
        Ok(File::open(group).await?.sync_all().await?)
    }

    pub async fn read(&self, key: &str, range: Range<u64>) -> Result<Option<Chunks>> {
        let mut file = match File::open(self.0.join(key)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return self.ensure_present().await.map(|()| None),
            opened => opened?,
        };
        let is_whole = file.metadata().await?.len() >= range.end;
        file.seek(SeekFrom::Start(range.start)).await?;
        Ok(is_whole.then(|| ReaderStream::with_capacity(file.take(range.end - range.start), BUFFER_BYTES).boxed()))
    }

    pub async fn remove(&self, key: &str) -> Result<()> {
        for path in [self.aside(key), self.0.join(key)] {
            match fs::remove_file(path).await {
                Err(error) if error.kind() == ErrorKind::NotFound => self.ensure_present().await?,
                removed => removed?,
            }
        }
        Ok(())
    }

    fn aside(&self, key: &str) -> PathBuf {
        self.0.join(format!("{key}.partial"))
    }
}
