//! The base models that a project holds: listing, showing, downloading and deleting.

use std::time::Duration;

use actix_web::{
    HttpRequest, HttpResponse, delete, get,
    web::{Json, Path},
};
use luthier_api::{BaseModel, Binary, FileQuery, Need, Page, PageQuery, RunFile};
use luthier_platform::{ApiError, ApiResult, Caller, Found, Paging, Query, Sql, blobs, chores, jobs::json_of, outbox};
use serde_json::json;
use tokio_postgres::Row;

use crate::State;

const WITH_FILES: &str =
    "(SELECT *, (SELECT json_agg(json_build_object('path', path, 'bytes', bytes, 'hash', hash) ORDER BY path)
    FROM files WHERE model = id) AS files FROM models) AS models";

pub fn need_in(row: &Row, column: &str) -> Option<Need> {
    row.get::<_, Option<&str>>(column)?.parse().ok()
}

fn describe(row: &Row) -> ApiResult<BaseModel> {
    let files: Vec<RunFile> = json_of(row, "files")?.unwrap_or_default();
    Ok(BaseModel {
        id: row.get("id"),
        name: row.get("name"),
        commit: row.get("commit"),
        uploaded: row.get("uploaded"),
        status: row.get::<_, &str>("status").parse()?,
        progress: json_of(row, "progress")?,
        error: row.get("error"),
        holds: need_in(row, "holds"),
        verdict: json_of(row, "verdict")?.unwrap_or_default(),
        bytes: files.iter().map(|file| file.bytes).sum(),
        files,
        created_at: row.get("created_at"),
    })
}

pub async fn show(state: &State, caller: &Caller, id: &str) -> ApiResult<BaseModel> {
    let find = format!("SELECT * FROM {WITH_FILES} WHERE id = $1 AND project = $2");
    describe(&state.client().await?.row(&find, &[&id, &caller.project]).await?.found("model", id)?)
}

/// List base models
///
/// The newest first.
#[utoipa::path(params(PageQuery), responses((status = 200, body = Page<BaseModel>)))]
#[get("/api/v1/models")]
pub async fn list_models(state: State, caller: Caller, query: Query<PageQuery>) -> ApiResult<Json<Page<BaseModel>>> {
    Paging::newest(query.0, &state.backend.database, WITH_FILES, ("project", &caller.project), describe).await.map(Json)
}

/// Show a base model
#[utoipa::path(responses((status = 200, body = BaseModel)))]
#[get("/api/v1/models/{id}")]
pub async fn get_model(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<BaseModel>> {
    show(&state, &caller, &id).await.map(Json)
}

/// Download one of a base model's files
///
/// A `Range` header asks for part of it.
#[utoipa::path(params(FileQuery), responses(
    (status = 200, body = inline(Binary), content_type = "application/octet-stream"),
    (status = 206, body = inline(Binary), content_type = "application/octet-stream"),
))]
#[get("/api/v1/models/{id}/file")]
pub async fn download_model_file(
    state: State,
    caller: Caller,
    id: Path<String>,
    query: Query<FileQuery>,
    request: HttpRequest,
) -> ApiResult<HttpResponse> {
    let (find, path) = (
        "SELECT blob, bytes, hash FROM files JOIN models ON id = model WHERE id = $1 AND project = $2 AND path = $3",
        &query.0.path,
    );
    let row = state.client().await?.row(find, &[&*id, &caller.project, path]).await?.found("file", path)?;
    state.blobs.reply(&request, (row.get(0), 0), path, row.get(1), row.get(2)).await
}

/// Delete a base model
///
/// Refused with 409 while there is an experiment that has trained on it. A download that is under way stops.
#[utoipa::path(responses((status = 204)))]
#[delete("/api/v1/models/{id}")]
pub async fn delete_model(state: State, caller: Caller, id: Path<String>) -> ApiResult<HttpResponse> {
    let (mut client, id) = (state.client().await?, id.as_str());
    let transaction = client.transaction().await?;
    // Pinning, and sharing its blobs, take locks that conflict with this one.
    transaction
        .row("SELECT FROM models WHERE id = $1 AND project = $2 FOR UPDATE", &[&id, &caller.project])
        .await?
        .found("model", id)?;
    let holders = transaction.rows("SELECT holder FROM pins WHERE model = $1 LIMIT 5", &[&id]).await?;
    if !holders.is_empty() {
        let names = holders.iter().map(|holder| holder.get(0)).collect::<Vec<&str>>().join(", ");
        return Err(ApiError::conflict(format!("experiments need this model, among them {names}; delete those first")));
    }
    let files = transaction.rows("DELETE FROM files WHERE model = $1 RETURNING blob", &[&id]).await?;
    chores::schedule(
        &transaction,
        blobs::REMOVAL,
        &files.iter().map(|file| file.get(0)).collect::<Vec<_>>(),
        Duration::ZERO,
    )
    .await?;
    transaction.run("DELETE FROM models WHERE id = $1", &[&id]).await?;
    outbox::record(&transaction, &caller.project, "model.deleted", id, json!({})).await?;
    transaction.commit().await?;
    [chores::TOPIC, outbox::TOPIC].iter().for_each(|topic| state.backend.bus.wake(topic));
    Ok(HttpResponse::NoContent().finish())
}

#[delete("/internal/pins/{holder}")]
pub async fn release(state: State, holder: Path<String>) -> ApiResult<HttpResponse> {
    state.client().await?.run("DELETE FROM pins WHERE holder = $1", &[&*holder]).await?;
    Ok(HttpResponse::NoContent().finish())
}
