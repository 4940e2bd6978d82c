//! Listing, showing, downloading and deleting.

use actix_web::{
    HttpRequest, HttpResponse, delete, get,
    web::{Json, Path},
};
use luthier_api::{Binary, ContentQuery, Dataset, DatasetFile, DatasetQuery, DatasetSplit, Page, PageQuery};
use luthier_platform::{ApiError, ApiResult, Caller, Found, Paging, Query, Sql, chores, jobs::json_of, outbox};
use luthier_tables::Shape;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio_postgres::Row;

use crate::{State, contents};

/// What [`describe`] needs. The other columns can be large.
pub const COLUMNS: &str = "id, number, name, status, error, origin, bytes, hash, progress, outline, created_at";

#[derive(Default, Serialize, Deserialize)]
pub struct Outline {
    pub shape: Option<Shape>,
    pub bad_rows: usize,
    pub columns: Vec<String>,
    pub splits: Vec<DatasetSplit>,
}

pub fn describe(row: &Row) -> ApiResult<Dataset> {
    let Outline { shape, bad_rows, columns, splits } = json_of(row, "outline")?.unwrap_or_default();
    Ok(Dataset {
        id: row.get("id"),
        name: row.get("name"),
        status: row.get::<_, &str>("status").parse()?,
        progress: json_of(row, "progress")?,
        error: row.get("error"),
        origin: row.get("origin"),
        bytes: row.get("bytes"),
        hash: row.get("hash"),
        rows: (!splits.is_empty()).then(|| splits.iter().map(|split| split.rows).sum()),
        shape,
        bad_rows,
        columns,
        splits,
        created_at: row.get("created_at"),
    })
}

pub async fn find(sql: &impl Sql, caller: &Caller, id: &str, columns: &str) -> ApiResult<Row> {
    sql.row(&format!("SELECT {columns} FROM datasets WHERE id = $1 AND project = $2"), &[&id, &caller.project])
        .await?
        .found("dataset", id)
}

pub async fn files(sql: &impl Sql, caller: &Caller, id: &str) -> ApiResult<Vec<DatasetFile>> {
    Ok(json_of(&find(sql, caller, id, "files").await?, "files")?.unwrap_or_default())
}

/// List datasets
///
/// The newest first.
#[utoipa::path(params(DatasetQuery), responses((status = 200, body = Page<Dataset>)))]
#[get("/api/v1/datasets")]
pub async fn list_datasets(state: State, caller: Caller, query: Query<DatasetQuery>) -> ApiResult<Json<Page<Dataset>>> {
    let DatasetQuery { hash, limit, cursor } = query.0;
    let paging = Paging::<i64>::new(PageQuery { limit, cursor })?;
    let sql = format!(
        "SELECT {COLUMNS} FROM datasets WHERE project = $1 AND ($2::text IS NULL OR hash = $2) AND number < $3
        ORDER BY number DESC LIMIT $4"
    );
    let before = paging.after.unwrap_or(i64::MAX);
    let rows = state.client().await?.rows(&sql, &[&caller.project, &hash, &before, &paging.wanted]).await?;
    paging.page(rows, |row| row.get("number"), describe).map(Json)
}

/// Show a dataset
#[utoipa::path(responses((status = 200, body = Dataset)))]
#[get("/api/v1/datasets/{id}")]
pub async fn get_dataset(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<Dataset>> {
    describe(&find(&state.client().await?, &caller, &id, COLUMNS).await?).map(Json)
}

/// List a dataset's files
///
/// All on one page. A zip archive is listed once for each split within it.
#[utoipa::path(responses((status = 200, body = Page<DatasetFile>)))]
#[get("/api/v1/datasets/{id}/files")]
pub async fn list_dataset_files(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<Page<DatasetFile>>> {
    Ok(Json(Page { items: files(&state.client().await?, &caller, &id).await?, next: None }))
}

/// Download a dataset's file
///
/// The bytes as they arrived. A `Range` header asks for part of them.
#[utoipa::path(params(ContentQuery), responses(
    (status = 200, body = inline(Binary), content_type = "application/octet-stream"),
    (status = 206, body = inline(Binary), content_type = "application/octet-stream"),
))]
#[get("/api/v1/datasets/{id}/content")]
pub async fn download_dataset(
    state: State,
    caller: Caller,
    id: Path<String>,
    query: Query<ContentQuery>,
    request: HttpRequest,
) -> ApiResult<HttpResponse> {
    let client = state.client().await?;
    let files = files(&client, &caller, &id).await?;
    let mut all = files.iter().flat_map(DatasetFile::contents);
    let content = match &query.0.hash {
        Some(hash) => all.find(|content| content.hash == *hash).found("file", hash)?,
        None => {
            let only = all.next().filter(|first| all.all(|other| other.hash == first.hash));
            only.ok_or_else(|| {
                ApiError::invalid("hash", "the dataset has not exactly one file; give the `hash` of one")
            })?
        }
    };
    let key = contents::key(&client, &caller.project, &content.hash).await?;
    drop(client);
    state.blobs.reply(&request, (&key, 0), &content.name, content.bytes, &content.hash).await
}

/// Delete a dataset
///
/// Refused with 409 while an experiment uses it. An import that is under way stops.
#[utoipa::path(responses((status = 204)))]
#[delete("/api/v1/datasets/{id}")]
pub async fn delete_dataset(state: State, caller: Caller, id: Path<String>) -> ApiResult<HttpResponse> {
    let (mut client, id) = (state.client().await?, id.as_str());
    let transaction = client.transaction().await?;
    contents::lock(&transaction, &caller.project).await?;
    // Pinning takes a lock that conflicts with this one.
    let lock = "SELECT FROM datasets WHERE id = $1 AND project = $2 FOR UPDATE";
    transaction.row(lock, &[&id, &caller.project]).await?.found("dataset", id)?;
    let holders = transaction.rows("SELECT holder FROM pins WHERE dataset = $1 LIMIT 5", &[&id]).await?;
    if !holders.is_empty() {
        let names = holders.iter().map(|holder| holder.get(0)).collect::<Vec<&str>>().join(", ");
        return Err(ApiError::conflict(format!(
            "experiments use this dataset, among them {names}; delete those first"
        )));
    }
    contents::release(&transaction, &caller.project, id).await?;
    transaction.run("DELETE FROM datasets WHERE id = $1", &[&id]).await?;
    outbox::record(&transaction, &caller.project, "dataset.deleted", id, json!({})).await?;
    transaction.commit().await?;
    [chores::TOPIC, outbox::TOPIC].iter().for_each(|topic| state.backend.bus.wake(topic));
    Ok(HttpResponse::NoContent().finish())
}
