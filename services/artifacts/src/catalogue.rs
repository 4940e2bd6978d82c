//! Listing, showing, downloading, cancelling and deleting.

use std::time::Duration;

use actix_web::{
    HttpRequest, HttpResponse, delete, get, post,
    web::{Json, Path},
};
use luthier_api::{Artifact, ArtifactQuery, Binary, FileQuery, Page, PageQuery, RunFile};
use luthier_platform::{ApiError, ApiResult, Caller, Found, Paging, Query, Sql, blobs, chores, jobs::json_of, outbox};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio_postgres::Row;

use crate::{QUEUE, State, job::discard_attempts};

#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    pub content: Option<RunFile>,
    /// Each with where it starts in the blob.
    pub files: Vec<(RunFile, u64)>,
    pub notes: Vec<String>,
    pub base_model: Option<String>,
    pub imported: Option<String>,
}

/// One file's place in the blob store.
pub struct Stored {
    /// Of all the artifact's files.
    pub paths: Vec<String>,
    pub key: String,
    pub start: u64,
    pub file: RunFile,
}

pub fn describe(row: &Row) -> ApiResult<Artifact> {
    let Outcome { content, files, notes, base_model, imported } = json_of(row, "outcome")?.unwrap_or_default();
    Ok(Artifact {
        id: row.get("id"),
        name: row.get("name"),
        status: row.get::<_, &str>("status").parse()?,
        progress: json_of(row, "progress")?,
        error: row.get("error"),
        request: json_of(row, "request")?.found("request of", row.get("id"))?,
        inputs: json_of(row, "inputs")?.unwrap_or_default(),
        base_model,
        content,
        files: files.into_iter().map(|(file, _)| file).collect(),
        notes,
        imported,
        created_at: row.get("created_at"),
    })
}

/// The file of that path, or else the whole download.
pub async fn stored(state: &State, caller: &Caller, id: &str, path: Option<&str>) -> ApiResult<Stored> {
    let row = QUEUE.find(&state.client().await?, caller, id).await?;
    let Some(Outcome { content: Some(content), files, .. }) = json_of(&row, "outcome")? else {
        return Err(ApiError::conflict(format!("{id} has no files: it is {}", row.get::<_, &str>("status"))));
    };
    let paths = files.iter().map(|(file, _)| file.path.clone()).collect();
    let (file, start) = path
        .map_or(Ok((content, 0)), |path| files.into_iter().find(|(file, _)| file.path == path).found("file", path))?;
    Ok(Stored { key: row.get("blob"), start, file, paths })
}

/// List artifacts
///
/// The newest first.
#[utoipa::path(params(ArtifactQuery), responses((status = 200, body = Page<Artifact>)))]
#[get("/api/v1/artifacts")]
pub async fn list_artifacts(
    state: State,
    caller: Caller,
    query: Query<ArtifactQuery>,
) -> ApiResult<Json<Page<Artifact>>> {
    let ArtifactQuery { experiment, hash, limit, cursor } = query.0;
    let paging = Paging::<i64>::new(PageQuery { limit, cursor })?;
    let sql = "SELECT * FROM artifacts WHERE project = $1 AND ($2::text IS NULL OR experiment = $2) AND ($3::text IS NULL OR hash = $3)
        AND number < $4 ORDER BY number DESC LIMIT $5";
    let before = paging.after.unwrap_or(i64::MAX);
    let rows = state.client().await?.rows(sql, &[&caller.project, &experiment, &hash, &before, &paging.wanted]).await?;
    paging.page(rows, |row| row.get("number"), describe).map(Json)
}

/// Show an artifact
#[utoipa::path(responses((status = 200, body = Artifact)))]
#[get("/api/v1/artifacts/{id}")]
pub async fn get_artifact(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<Artifact>> {
    describe(&QUEUE.find(&state.client().await?, &caller, &id).await?).map(Json)
}

/// Cancel an artifact that is being made
#[utoipa::path(responses((status = 200, body = Artifact)))]
#[post("/api/v1/artifacts/{id}/cancel")]
pub async fn cancel_artifact(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<Artifact>> {
    let row = QUEUE.cancel(&state.backend, &caller, &id).await?;
    discard_attempts(&state.client().await?, &id).await?;
    describe(&row).map(Json)
}

async fn reply(
    state: &State,
    request: &HttpRequest,
    Stored { key, start, file, .. }: Stored,
) -> ApiResult<HttpResponse> {
    state.blobs.reply(request, (&key, start), &file.path, file.bytes, &file.hash).await
}

/// Download an artifact
///
/// Its one file, or a zip archive of them all. A `Range` header asks for part of it.
#[utoipa::path(responses(
    (status = 200, body = inline(Binary), content_type = "application/octet-stream"),
    (status = 206, body = inline(Binary), content_type = "application/octet-stream"),
))]
#[get("/api/v1/artifacts/{id}/content")]
pub async fn download_artifact(
    state: State,
    caller: Caller,
    id: Path<String>,
    request: HttpRequest,
) -> ApiResult<HttpResponse> {
    reply(&state, &request, stored(&state, &caller, &id, None).await?).await
}

/// Download one of an artifact's files
///
/// A `Range` header asks for part of it.
#[utoipa::path(params(FileQuery), responses(
    (status = 200, body = inline(Binary), content_type = "application/octet-stream"),
    (status = 206, body = inline(Binary), content_type = "application/octet-stream"),
))]
#[get("/api/v1/artifacts/{id}/file")]
pub async fn download_artifact_file(
    state: State,
    caller: Caller,
    id: Path<String>,
    query: Query<FileQuery>,
    request: HttpRequest,
) -> ApiResult<HttpResponse> {
    reply(&state, &request, stored(&state, &caller, &id, Some(&query.0.path)).await?).await
}

/// Delete an artifact
///
/// One that is being made stops. Those that were made from it stay.
#[utoipa::path(responses((status = 204)))]
#[delete("/api/v1/artifacts/{id}")]
pub async fn delete_artifact(state: State, caller: Caller, id: Path<String>) -> ApiResult<HttpResponse> {
    let mut client = state.client().await?;
    let transaction = client.transaction().await?;
    let delete = "DELETE FROM artifacts WHERE id = $1 AND project = $2 RETURNING blob";
    let row = transaction.row(delete, &[&*id, &caller.project]).await?.found("artifact", &id)?;
    chores::schedule(&transaction, blobs::REMOVAL, row.get::<_, Option<&str>>(0).as_slice(), Duration::ZERO).await?;
    discard_attempts(&transaction, &id).await?;
    outbox::record(&transaction, &caller.project, "artifact.deleted", &id, json!({})).await?;
    transaction.commit().await?;
    [chores::TOPIC, outbox::TOPIC].iter().for_each(|topic| state.backend.bus.wake(topic));
    Ok(HttpResponse::NoContent().finish())
}
