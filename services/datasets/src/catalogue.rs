//! Listing, showing, downloading and deleting.

use std::time::Duration;

use actix_web::{
    HttpRequest, HttpResponse, delete, get,
    web::{Json, Path},
};
use luthier_api::{Binary, Dataset, DatasetQuery, DatasetStatus, Page, PageQuery};
use luthier_platform::{ApiError, ApiResult, Caller, Found, Paging, Query, Sql, blobs, chores, outbox};
use serde_json::json;
use tokio_postgres::{Row, types};

use crate::State;

pub fn describe(row: &Row) -> Dataset {
    let error: Option<String> = row.get("error");
    Dataset {
        id: row.get("id"),
        name: row.get("name"),
        status: if error.is_some() { DatasetStatus::Failed } else { DatasetStatus::Ready },
        error,
        bytes: row.get("bytes"),
        hash: row.get("hash"),
        encoding: row.get("encoding"),
        rows: row.get("rows"),
        columns: row.get::<_, types::Json<_>>("columns").0,
        created_at: row.get("created_at"),
    }
}

pub async fn find(sql: &impl Sql, caller: &Caller, id: &str) -> ApiResult<Row> {
    sql.row("SELECT * FROM datasets WHERE id = $1 AND project = $2", &[&id, &caller.project])
        .await?
        .found("dataset", id)
}

/// List datasets
///
/// The newest first.
#[utoipa::path(params(DatasetQuery), responses((status = 200, body = Page<Dataset>)))]
#[get("/api/v1/datasets")]
pub async fn list_datasets(state: State, caller: Caller, query: Query<DatasetQuery>) -> ApiResult<Json<Page<Dataset>>> {
    let DatasetQuery { hash, limit, cursor } = query.0;
    let paging = Paging::<i64>::new(PageQuery { limit, cursor })?;
    let sql = "SELECT * FROM datasets WHERE project = $1 AND ($2::text IS NULL OR hash = $2) AND number < $3
        ORDER BY number DESC LIMIT $4";
    let before = paging.after.unwrap_or(i64::MAX);
    let rows =
        state.backend.database.client().await?.rows(sql, &[&caller.project, &hash, &before, &paging.wanted]).await?;
    paging.page(rows, |row| row.get("number"), |row| Ok(describe(row))).map(Json)
}

/// Show a dataset
#[utoipa::path(responses((status = 200, body = Dataset)))]
#[get("/api/v1/datasets/{id}")]
pub async fn get_dataset(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<Dataset>> {
    Ok(Json(describe(&find(&state.backend.database.client().await?, &caller, &id).await?)))
}

/// Download a dataset
///
/// The bytes that were uploaded. A `Range` header asks for part of them.
#[utoipa::path(responses(
    (status = 200, body = inline(Binary), content_type = "application/octet-stream"),
    (status = 206, body = inline(Binary), content_type = "application/octet-stream"),
))]
#[get("/api/v1/datasets/{id}/content")]
pub async fn download_dataset(
    state: State,
    caller: Caller,
    id: Path<String>,
    request: HttpRequest,
) -> ApiResult<HttpResponse> {
    let row = find(&state.backend.database.client().await?, &caller, &id).await?;
    state.blobs.reply(&request, row.get("blob"), row.get("name"), row.get("bytes"), row.get("hash")).await
}

/// Delete a dataset
///
/// Refused with 409 while an experiment uses it.
#[utoipa::path(responses((status = 204)))]
#[delete("/api/v1/datasets/{id}")]
pub async fn delete_dataset(state: State, caller: Caller, id: Path<String>) -> ApiResult<HttpResponse> {
    let (mut client, id) = (state.backend.database.client().await?, id.as_str());
    let transaction = client.transaction().await?;
    // Pinning takes a lock that conflicts with this one.
    let lock = "SELECT blob FROM datasets WHERE id = $1 AND project = $2 FOR UPDATE";
    let row = transaction.row(lock, &[&id, &caller.project]).await?.found("dataset", id)?;
    let holders = transaction.rows("SELECT holder FROM pins WHERE dataset = $1 LIMIT 5", &[&id]).await?;
    if !holders.is_empty() {
        let names = holders.iter().map(|holder| holder.get(0)).collect::<Vec<&str>>().join(", ");
        return Err(ApiError::conflict(format!(
            "experiments use this dataset, among them {names}; delete those first"
        )));
    }
    transaction.run("DELETE FROM datasets WHERE id = $1", &[&id]).await?;
    chores::schedule(&transaction, blobs::REMOVAL, &[row.get(0)], Duration::ZERO).await?;
    outbox::record(&transaction, &caller.project, "dataset.deleted", id, json!({})).await?;
    transaction.commit().await?;
    Ok(HttpResponse::NoContent().finish())
}
