//! An experiment whose model is an earlier one has that model's files in its own folder, as shared blobs, so that it
//! outlasts the other's deletion.

use std::path::Path;

use futures_util::TryStreamExt;
use luthier_api::{RunFile, worker::StoredFile};
use luthier_platform::{ApiError, ApiResult, Caller, Sql, ensure_field};
use luthier_protocol::RunFolder;

use crate::{State, files, lifecycle::Run};

/// A config or a tokenizer is never as large.
const MOST_SMALL_BYTES: i64 = 100 << 20;

pub enum Inheritance {
    /// The model that this experiment trained.
    ResultOf(String),
    /// The model that this experiment started from.
    SameAs(String),
}

impl Inheritance {
    /// Under their paths in the new experiment. The old one stays locked until `sql` ends.
    pub async fn files(&self, sql: &impl Sql, caller: &Caller) -> ApiResult<Vec<StoredFile>> {
        let (Self::ResultOf(id) | Self::SameAs(id)) = self;
        let parent = Run::lock(sql, caller, id)
            .await
            .map_err(|error| if error.status() == 404 { ApiError::invalid("model", error) } else { error })?;
        let mut stored = files::of(sql, &parent).await?;
        let has = |prefix: &str| stored.iter().any(|stored| stored.file.path.starts_with(prefix));
        let (folders, target): (&[_], _) = match self {
            Self::SameAs(_) => (&[RunFolder::BASE, RunFolder::START], ""),
            Self::ResultOf(_) if has("model/adapter_config.json") => (&["model", RunFolder::BASE], RunFolder::START),
            Self::ResultOf(_) => (&["model"], RunFolder::BASE),
        };
        ensure_field(
            target.is_empty() || has("model/"),
            "model",
            format!("{id} has no model; an experiment writes one when it succeeds or is paused"),
        )?;
        stored.retain(|stored| RunFile::is_in(&stored.file.path, folders));
        for StoredFile { file, .. } in stored.iter_mut().filter(|stored| stored.file.path.starts_with("model/")) {
            file.path = file.path.replacen("model", target, 1);
        }
        Ok(stored)
    }

    pub async fn fetch_without_weights(&self, state: &State, caller: &Caller, folder: &Path) -> ApiResult<()> {
        let stored = self.files(&state.client().await?, caller).await?;
        for StoredFile { key, file } in stored
            .iter()
            .filter(|stored| !stored.file.path.ends_with(".safetensors") && stored.file.bytes < MOST_SMALL_BYTES)
        {
            let chunks: Vec<_> =
                state.blobs.read(key, 0..file.bytes as u64).await?.try_collect().await.map_err(anyhow::Error::from)?;
            let path = folder.join(&file.path);
            tokio::fs::create_dir_all(path.parent().unwrap_or(folder)).await.map_err(anyhow::Error::from)?;
            tokio::fs::write(path, chunks.concat()).await.map_err(anyhow::Error::from)?;
        }
        Ok(())
    }
}
