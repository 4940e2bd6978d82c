//! A run folder's files in the blob store: checkpoints, the model and predictions among them.

use std::{collections::BTreeMap, time::Duration};

use actix_web::{
    HttpRequest, HttpResponse, get,
    web::{Json, Path},
};
use futures_util::{Stream, StreamExt, TryStreamExt};
use luthier_api::{Binary, Checkpoint, FileQuery, Page, PageQuery, RunFile, worker::StoredFile};
use luthier_platform::{ApiError, ApiResult, Caller, Found, Paging, Query, Sql, blobs, chores, ensure_field};
use luthier_protocol::{Checkpoints, Prediction, RunFolder, Summary};
use tokio_postgres::types;
use tokio_util::{
    codec::{FramedRead, LinesCodec, LinesCodecError},
    io::StreamReader,
};

use crate::{State, lifecycle::Run};

const LONGEST_LINE: usize = 16 << 20;
/// A page of predictions ends early once it has this much.
const PAGE_BYTES: u64 = 8 << 20;

pub async fn of(sql: &impl Sql, run: &Run) -> ApiResult<Vec<StoredFile>> {
    let rows = sql
        .rows("SELECT blob, path, bytes, hash FROM files WHERE experiment = $1 ORDER BY path", &[&run.number()])
        .await?;
    let stored = |row: &tokio_postgres::Row| StoredFile {
        key: row.get(0),
        file: RunFile { path: row.get(1), bytes: row.get(2), hash: row.get(3) },
    };
    Ok(rows.iter().map(stored).collect())
}

/// Makes `files` the whole folder. Each is either there already, or a new upload whose key has `prefix`. Blobs that
/// drop out are removed only after this commits.
pub async fn replace(sql: &impl Sql, run: &Run, prefix: &str, files: &[StoredFile]) -> ApiResult<()> {
    let old = sql.rows("DELETE FROM files WHERE experiment = $1 RETURNING blob", &[&run.number()]).await?;
    let mut old: Vec<&str> = old.iter().map(|row| row.get(0)).collect();
    for StoredFile { key, file } in files.iter().filter(|stored| !old.contains(&stored.key.as_str())) {
        ensure_field(key.starts_with(prefix) && RunFile::is_plain(&file.path), "files", "a file is not this run's")?;
        blobs::claim(sql, key).await?;
    }
    share(sql, run, files).await?;
    old.retain(|key| files.iter().all(|stored| stored.key != *key));
    chores::schedule(sql, blobs::REMOVAL, &old, Duration::ZERO).await
}

/// Adds files whose blobs are claimed already. Whichever experiment has them must be locked.
pub async fn share(sql: &impl Sql, run: &Run, files: &[StoredFile]) -> ApiResult<()> {
    let insert = "INSERT INTO files SELECT $1, file->>'path', key, (file->>'bytes')::bigint, file->>'hash'
        FROM json_to_recordset($2) AS new (key text, file json)";
    sql.run(insert, &[&run.number(), &types::Json(files)]).await.map(drop)
}

/// Records the newest stored checkpoint's step, and any summary. Gives the row as it then is.
pub async fn note_results(sql: &impl Sql, run: &Run, saved_step: i64, summary: Option<&Summary>) -> ApiResult<Run> {
    let loss = summary.and_then(|summary| summary.validation.as_ref()?.get("loss"));
    let update =
        "UPDATE experiments SET fruitless = CASE WHEN $2 > saved_step THEN 0 ELSE fruitless END, saved_step = $2,
        summary = $3, validation_loss = coalesce($4, validation_loss) WHERE number = $1 RETURNING *";
    Ok(Run(sql.rows(update, &[&run.number(), &saved_step, &summary.map(types::Json), &loss]).await?.remove(0)))
}

pub async fn reply(state: &State, request: &HttpRequest, run: &Run, path: &str) -> ApiResult<HttpResponse> {
    let files = of(&state.client().await?, run).await?;
    let StoredFile { key, file } = files.iter().find(|stored| stored.file.path == path).found("file", path)?;
    state.blobs.reply(request, (key, 0), path, file.bytes, &file.hash).await
}

/// A file's lines, from a byte offset.
pub async fn lines(
    state: &State,
    stored: &StoredFile,
    from: u64,
) -> ApiResult<impl Stream<Item = ApiResult<String>> + Unpin + use<>> {
    let (chunks, path) =
        (state.blobs.read(&stored.key, from..stored.file.bytes as u64).await?, stored.file.path.clone());
    Ok(FramedRead::new(StreamReader::new(chunks), LinesCodec::new_with_max_length(LONGEST_LINE)).map_err(
        move |error| match error {
            LinesCodecError::Io(error) if error.kind() != std::io::ErrorKind::InvalidData => {
                ApiError::unavailable("the blob store", error)
            }
            error => ApiError::invalid("", format_args!("cannot read {path}: {error}")),
        },
    ))
}

async fn of_id(state: &State, caller: &Caller, id: &str) -> ApiResult<Vec<StoredFile>> {
    let client = state.client().await?;
    of(&client, &Run::find(&client, caller, id).await?).await
}

/// List an experiment's files
///
/// Together they are a run folder, as `luthier train` writes it.
#[utoipa::path(responses((status = 200, body = Page<RunFile>)))]
#[get("/api/v1/experiments/{id}/files")]
pub async fn list_files(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<Page<RunFile>>> {
    Ok(Json(Page {
        items: of_id(&state, &caller, &id).await?.into_iter().map(|stored| stored.file).collect(),
        next: None,
    }))
}

/// Download one of an experiment's files
///
/// A `Range` header asks for part of it.
#[utoipa::path(params(FileQuery), responses(
    (status = 200, body = inline(Binary), content_type = "application/octet-stream"),
    (status = 206, body = inline(Binary), content_type = "application/octet-stream"),
))]
#[get("/api/v1/experiments/{id}/file")]
pub async fn download_file(
    state: State,
    caller: Caller,
    id: Path<String>,
    query: Query<FileQuery>,
    request: HttpRequest,
) -> ApiResult<HttpResponse> {
    let run = Run::find(&state.client().await?, &caller, &id).await?;
    reply(&state, &request, &run, &query.0.path).await
}

/// List an experiment's checkpoints
///
/// The oldest first.
#[utoipa::path(responses((status = 200, body = Page<Checkpoint>)))]
#[get("/api/v1/experiments/{id}/checkpoints")]
pub async fn list_checkpoints(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<Page<Checkpoint>>> {
    let mut by_step: BTreeMap<usize, Vec<RunFile>> = BTreeMap::new();
    for StoredFile { file, .. } in of_id(&state, &caller, &id).await? {
        if let Some(step) = Checkpoints::step_of(&file.path) {
            by_step.entry(step).or_default().push(file);
        }
    }
    let checkpoint = |(step, files): (usize, Vec<RunFile>)| Checkpoint {
        step,
        bytes: files.iter().map(|file| file.bytes).sum(),
        files,
    };
    Ok(Json(Page { items: by_step.into_iter().map(checkpoint).collect(), next: None }))
}

/// List an experiment's predictions
///
/// One for each validation row, once it has succeeded.
#[utoipa::path(params(PageQuery), responses((status = 200, body = Page<Prediction>)))]
#[get("/api/v1/experiments/{id}/predictions")]
pub async fn list_predictions(
    state: State,
    caller: Caller,
    id: Path<String>,
    query: Query<PageQuery>,
) -> ApiResult<Json<Page<Prediction>>> {
    let (mut paging, files) = (Paging::<u64>::new(query.0)?, of_id(&state, &caller, &id).await?);
    // Each line, with the offset of its end.
    let (start, mut rows) = (paging.after.unwrap_or(0), Vec::<(u64, String)>::new());
    if let Some(stored) = files.iter().find(|stored| stored.file.path == RunFolder::PREDICTIONS) {
        let mut lines = lines(&state, stored, start).await?;
        while (rows.len() as i64) < paging.wanted
            && let Some(line) = lines.next().await.transpose()?
        {
            let offset = rows.last().map_or(start, |(end, _)| *end);
            rows.push((offset + line.len() as u64 + 1, line));
            if offset - start > PAGE_BYTES {
                paging.wanted = rows.len() as i64;
            }
        }
    }
    let parse = |(_, line): &(u64, String)| {
        serde_json::from_str(line).map_err(|_| ApiError::invalid("cursor", "no prediction starts there"))
    };
    paging.page(rows, |(end, _)| *end, parse).map(Json)
}
