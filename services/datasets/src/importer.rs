//! The import: a leased job that fetches a dataset's files if need be, and reads every row.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::atomic::Ordering::Relaxed,
};

use anyhow::{Context, Result};
use deadpool_postgres::{Client, Transaction};
use luthier_api::{Content, DatasetFile, DatasetImport, DatasetSplit, dataset_hash, new_id};
use luthier_platform::{
    ApiError, ApiResult,
    blobs::Received,
    jobs::{Job, Queue, json_of},
};
use luthier_protocol::Meter;
use luthier_recipe::Place;
use luthier_tables::{DataFile, Input, Inspection, Stored, arrange, inspect};
use serde_json::json;

use crate::{
    State,
    catalogue::Outline,
    contents,
    create::{reading, total_bytes},
    fetching,
    pages::{PageWriter, Pages},
};

pub static QUEUE: Queue =
    Queue { table: "datasets", noun: "dataset", working: "importing", at_a_time: 4, at_end: ", request = NULL" };

pub async fn import(state: &State, job: &Job) -> ApiResult<()> {
    let mut files: Vec<DatasetFile> = json_of(&job.row, "files")?.unwrap_or_default();
    let request: Option<DatasetImport> = json_of(&job.row, "request")?;
    if let Some(request) = request.as_ref().filter(|_| files.is_empty()) {
        let (how, received);
        (files, received) = fetching::list(state, &job.owner, request).await?.fetch(state, &job.meter).await?;
        how = reading(request.reading.as_ref())?;
        files.iter_mut().for_each(|file| file.reading = how.clone());
        let mut client = state.client().await?;
        let transaction = adding(&mut client, job, &received).await?;
        job.set(&transaction, "files = $3, bytes = $4", &[&json!(files), &total_bytes(&files)]).await?;
        transaction.commit().await?;
    }
    let (scratch, mut paths) = (state.cache.scratch(&job.token)?, HashMap::new());
    for Content { hash, bytes, .. } in files.iter().flat_map(DatasetFile::contents) {
        if paths.insert(hash.clone(), scratch.folder().join(hash)).is_none() {
            let key = contents::key(&state.client().await?, &job.owner.project, hash).await?;
            state.blobs.copy_to(&key, 0..*bytes as u64, &paths[hash]).await?;
        }
    }

    let (rows, meter, split) =
        (scratch.folder().join("rows"), job.meter.clone(), request.and_then(|request| request.split));
    let read = tokio::task::spawn_blocking(move || read(&files, &paths, split, &rows, &meter));
    let (files, inspection, mut pages) = read.await.map_err(anyhow::Error::from)?.map_err(blame)?;
    let rows = [state
        .blobs
        .receive_file(format!("datasets/{}", new_id("rows")), &scratch.folder().join("rows"), &job.meter)
        .await?];
    pages.hash.clone_from(&rows[0].hash);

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
    let mut client = state.client().await?;
    let transaction = adding(&mut client, job, &rows).await?;
    let found = "files = $3, hash = $4, outline = $5, insight = $6, bad_rows = $7, pages = $8";
    job.set(
        &transaction,
        found,
        &[&json!(files), &dataset_hash(&files), &json!(outline), &json!(insight), &json!(bad_rows), &json!(pages)],
    )
    .await?;
    job.end(transaction, refusal).await
}

/// A transaction in which the dataset, if it is still this job's, has these blobs too.
async fn adding<'a>(client: &'a mut Client, job: &Job, received: &[Received]) -> ApiResult<Transaction<'a>> {
    let transaction = client.transaction().await?;
    contents::lock(&transaction, &job.owner.project).await?;
    job.hold(&transaction).await?;
    contents::add(&transaction, &job.owner.project, &job.id, received, [].iter()).await.map(|()| transaction)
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
    meter: &Meter,
) -> Result<(Vec<DatasetFile>, Inspection, Pages)> {
    let mut arranged = arrange(files.iter().map(|file| file.at(|content| paths[&content.hash].clone())).collect())?;
    if split.is_some() {
        arranged = Input::new(arranged, &Place { split, ..Place::default() }, &Default::default(), false)?.files;
    }
    let mut writer = PageWriter::new(rows)?;
    let inspection = inspect(&arranged, |split, record| {
        meter.advance(0)?;
        meter.rows.fetch_add(1, Relaxed);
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
