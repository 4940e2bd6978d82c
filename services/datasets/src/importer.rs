//! The import: a leased job that fetches a dataset's files if need be, and reads every row. If its replica dies,
//! another starts it again.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use actix_web::rt::spawn;
use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use luthier_api::{
    Content, DatasetFile, DatasetImport, DatasetSplit, ImportProgress, Role, dataset_hash, new_id, new_token,
};
use luthier_platform::{ApiError, ApiResult, Caller, Sql, blobs::Received, outbox};
use luthier_recipe::Place;
use luthier_tables::{DataFile, Input, Inspection, Stored, arrange, inspect};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio_postgres::{Row, types::ToSql};
use tokio_util::io::ReaderStream;

use crate::{
    State,
    catalogue::{Outline, json_of},
    contents,
    create::{reading, total_bytes},
    fetching,
    pages::{PageWriter, Pages},
};

pub const TOPIC: &str = "imports";
const AT_A_TIME: usize = 4;
const LEASE_SECONDS: f64 = 10.0;
const MOST_ATTEMPTS: i32 = 4;

#[derive(Default)]
pub struct Progress {
    pub bytes: AtomicU64,
    pub total_bytes: AtomicU64,
    rows: AtomicU64,
    is_over: AtomicBool,
}

struct Job {
    state: State,
    id: String,
    owner: Caller,
    token: String,
    progress: Arc<Progress>,
}

pub async fn work(state: State) {
    let (running, mut watch) = (Rc::new(()), state.backend.bus.watch(TOPIC));
    loop {
        while Rc::strong_count(&running) <= AT_A_TIME
            && let Ok(Some(row)) = take(&state).await
        {
            let owner = Caller { project: row.get("project"), role: Role::Editor };
            let job = Job {
                state: state.clone(),
                id: row.get("id"),
                owner,
                token: row.get("token"),
                progress: Arc::default(),
            };
            let place = running.clone();
            spawn(async move {
                job.run(row).await;
                drop(place);
                job.state.backend.bus.wake(TOPIC);
            });
        }
        if !watch.wait().await {
            return;
        }
    }
}

async fn take(state: &State) -> ApiResult<Option<Row>> {
    let take = "UPDATE datasets SET token = $1, lease_until = now() + make_interval(secs => $2), attempts = attempts + 1
        WHERE id = (SELECT id FROM datasets WHERE status = 'importing' AND lease_until < now() ORDER BY number LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED)
        RETURNING id, project, token, attempts, request, files";
    state.client().await?.row(take, &[&new_token(), &LEASE_SECONDS]).await
}

impl Job {
    async fn run(&self, row: Row) {
        let outcome = tokio::select! {
            outcome = self.import(row) => outcome,
            () = self.keep_lease() => Ok(()),
        };
        self.progress.is_over.store(true, Relaxed);
        let Err(error) = outcome else { return };
        tracing::warn!(dataset = self.id, cause = %error, "an import did not succeed");
        // If this fails too, the lease runs out.
        let _ = match error.status() {
            // An outage is no fault of the dataset's.
            503 => self.change("attempts = attempts - 1", &[], &[], None).await,
            500.. => Ok(()),
            _ => self.finish(Some(error.to_string()), "", &[], &[]).await,
        };
    }

    /// Returns when the import is this job's no more.
    async fn keep_lease(&self) {
        let renew = "UPDATE datasets SET lease_until = now() + make_interval(secs => $3), progress = $4 WHERE id = $1 AND token = $2";
        loop {
            tokio::time::sleep(Duration::from_millis(500)).await;
            let [bytes, total, rows] = [&self.progress.bytes, &self.progress.total_bytes, &self.progress.rows]
                .map(|count| count.load(Relaxed));
            let progress = json!(ImportProgress { bytes, total_bytes: (total > 0).then_some(total), rows });
            let renewed = async {
                self.state.client().await?.run(renew, &[&self.id, &self.token, &LEASE_SECONDS, &progress]).await
            };
            if matches!(renewed.await, Ok(0)) {
                return;
            }
        }
    }

    async fn import(&self, row: Row) -> ApiResult<()> {
        if row.get::<_, i32>("attempts") > MOST_ATTEMPTS {
            return Err(ApiError::invalid(
                "",
                format!("the import broke off {MOST_ATTEMPTS} times; the service's log says why"),
            ));
        }
        let mut files: Vec<DatasetFile> = json_of(&row, "files")?.unwrap_or_default();
        let request: Option<DatasetImport> = json_of(&row, "request")?;
        if let Some(request) = request.as_ref().filter(|_| files.is_empty()) {
            let (how, received);
            (files, received) =
                fetching::list(&self.state, &self.owner, request).await?.fetch(&self.state, &self.progress).await?;
            how = reading(request.reading.as_ref())?;
            files.iter_mut().for_each(|file| file.reading = how.clone());
            self.change("files = $3, bytes = $4", &[&json!(files), &total_bytes(&files)], &received, None).await?;
        }

        let entry = self.state.cache.hold("imports", &self.token)?;
        // Removed when dropped; after a crash, when the cache is next trimmed.
        let scratch = Scratch(entry.folder.clone());
        let mut paths = HashMap::new();
        for content in files.iter().flat_map(DatasetFile::contents) {
            if !paths.contains_key(&content.hash) {
                paths.insert(content.hash.clone(), self.local_copy(content, &scratch.0).await?);
            }
        }
        let (rows_path, progress, split) =
            (scratch.0.join("rows"), self.progress.clone(), request.and_then(|request| request.split));
        let (path, cache) = (rows_path.clone(), self.state.cache.clone());
        let read = tokio::task::spawn_blocking(move || {
            cache.trim().and_then(|()| read(&files, &paths, split, &path, &progress))
        });
        let (files, inspection, mut pages) = read.await.map_err(anyhow::Error::from)?.map_err(blame)?;

        let rows =
            ReaderStream::with_capacity(tokio::fs::File::open(rows_path).await.map_err(anyhow::Error::from)?, 1 << 20);
        let rows = self.state.blobs.receive(format!("datasets/{}", new_id("rows")), rows).await?;
        pages.hash.clone_from(&rows.hash);
        let Inspection { insight, bad_rows, refusal } = inspection;
        let outline = Outline {
            shape: insight.shape,
            bad_rows: insight.splits.iter().map(|split| split.bad_rows).sum(),
            columns: insight
                .splits
                .iter()
                .take(1)
                .flat_map(|split| &split.columns)
                .map(|column| column.name.clone())
                .collect(),
            splits: insight
                .splits
                .iter()
                .map(|split| DatasetSplit { name: split.name.clone(), rows: split.rows })
                .collect(),
        };
        let found = ", files = $5, hash = $6, outline = $7, insight = $8, bad_rows = $9, pages = $10";
        self.finish(
            refusal,
            found,
            &[&json!(files), &dataset_hash(&files), &json!(outline), &json!(insight), &json!(bad_rows), &json!(pages)],
            &[rows],
        )
        .await
    }

    async fn local_copy(&self, content: &Content, scratch: &Path) -> ApiResult<PathBuf> {
        let key = contents::key(&self.state.client().await?, &self.owner.project, &content.hash).await?;
        let mut chunks = self.state.blobs.read(&key, 0..content.bytes as u64).await?;
        if let Some(path) = self.state.blobs.path(&key) {
            return Ok(path);
        }
        let path = scratch.join(&content.hash);
        let mut file = tokio::fs::File::create(&path).await.map_err(anyhow::Error::from)?;
        while let Some(chunk) =
            chunks.try_next().await.map_err(|error| ApiError::unavailable("the blob store", error))?
        {
            file.write_all(&chunk).await.map_err(anyhow::Error::from)?;
        }
        file.flush().await.map_err(anyhow::Error::from)?;
        Ok(path)
    }

    /// `more` sets further columns, from `$5` on.
    async fn finish(
        &self,
        error: Option<String>,
        more: &str,
        values: &[&(dyn ToSql + Sync)],
        received: &[Received],
    ) -> ApiResult<()> {
        // Postgres text holds no NUL, and the message may quote the file.
        let (status, error) =
            (if error.is_some() { "failed" } else { "ready" }, error.map(|error| error.replace('\0', "\u{fffd}")));
        let columns = format!("status = $3, error = $4, token = NULL, request = NULL, progress = NULL{more}");
        self.change(&columns, &[&[&status as _, &error as _], values].concat(), received, Some(status)).await?;
        [&self.id, outbox::TOPIC].iter().for_each(|topic| self.state.backend.bus.wake(topic));
        Ok(())
    }

    /// Sets `columns`, whose values start at `$3`, unless the import has passed to another job.
    async fn change(
        &self,
        columns: &str,
        values: &[&(dyn ToSql + Sync)],
        received: &[Received],
        event: Option<&str>,
    ) -> ApiResult<()> {
        let (mut client, project) = (self.state.client().await?, &self.owner.project);
        let transaction = client.transaction().await?;
        contents::lock(&transaction, project).await?;
        let update = format!("UPDATE datasets SET {columns} WHERE id = $1 AND token = $2");
        if transaction.run(&update, &[&[&self.id as _, &self.token as _], values].concat()).await? == 0 {
            return Err(ApiError::conflict("the dataset was deleted, or another replica has taken it"));
        }
        contents::add(&transaction, project, &self.id, received, [].iter()).await?;
        if let Some(event) = event {
            outbox::record(&transaction, project, &format!("dataset.{event}"), &self.id, json!({})).await?;
        }
        Ok(transaction.commit().await?)
    }
}

struct Scratch(PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

/// What the system refused is the machine's fault, and all else the data's.
fn blame(error: anyhow::Error) -> ApiError {
    let cause = error.root_cause().downcast_ref::<std::io::Error>().and_then(std::io::Error::raw_os_error);
    // A damaged archive can lead to a seek that the system calls invalid.
    const INVALID_ARGUMENT: i32 = 22;
    if cause.is_some_and(|code| code != INVALID_ARGUMENT) { error.into() } else { ApiError::invalid("", error) }
}

/// Settles the files' splits, and writes their rows to `rows`.
fn read(
    files: &[DatasetFile],
    paths: &HashMap<String, PathBuf>,
    split: Option<String>,
    rows: &Path,
    progress: &Progress,
) -> Result<(Vec<DatasetFile>, Inspection, Pages)> {
    let mut arranged = arrange(files.iter().map(|file| file.at(|content| paths[&content.hash].clone())).collect())?;
    if split.is_some() {
        arranged = Input::new(arranged, &Place { split, ..Place::default() }, &Default::default(), false)?.files;
    }
    let mut writer = PageWriter::new(rows)?;
    let inspection = inspect(&arranged, |split, record| {
        ensure!(!progress.is_over.load(Relaxed), "the import was stopped");
        progress.rows.fetch_add(1, Relaxed);
        writer.push(split, &record)
    })?;
    let by_path: HashMap<_, _> =
        files.iter().flat_map(DatasetFile::contents).map(|content| (&paths[&content.hash], content)).collect();
    let content = |stored: Stored| {
        anyhow::Ok(Content { name: stored.name, ..(*by_path.get(&stored.path).context("a file is unknown")?).clone() })
    };
    let file = |DataFile { content: own, target, split, inner_split, reading }| {
        anyhow::Ok(DatasetFile {
            content: content(own)?,
            target: target.map(content).transpose()?,
            split,
            inner_split,
            reading,
        })
    };
    Ok((arranged.into_iter().map(file).collect::<Result<_>>()?, inspection, writer.finish()?))
}
