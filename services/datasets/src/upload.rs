//! A streamed upload, and a look at its first rows.

use actix_multipart::Multipart;
use actix_web::{HttpResponse, post, web};
use futures_util::TryStreamExt;
use luthier_api::{Dataset, DatasetOptions, DatasetUpload, new_id};
use luthier_platform::{
    ApiError, ApiResult, Caller, Idempotency, Query, Sql, blobs, ensure_field, ensure_name, next_part, outbox,
};
use luthier_tables::HEAD_BYTES;
use serde_json::json;

use crate::{
    State,
    catalogue::{describe, find},
};

/// Upload a dataset
///
/// A file that cannot be read is still stored, with the status `failed` and the reason.
#[utoipa::path(
    params(DatasetOptions),
    request_body(content = inline(DatasetUpload), content_type = "multipart/form-data"),
    responses((status = 201, body = Dataset)),
)]
#[post("/api/v1/datasets")]
pub async fn create_dataset(
    state: State,
    caller: Caller,
    idempotency: Idempotency,
    options: Query<DatasetOptions>,
    mut parts: Multipart,
) -> ApiResult<HttpResponse> {
    let one_part = "expected one multipart field, `file`, with a file name";
    let Some((field, Some(name), part)) = next_part(&mut parts).await? else {
        return Err(ApiError::invalid("file", one_part));
    };
    ensure_field(field == "file", &field, one_part)?;
    let name = name.rsplit(['/', '\\']).next().unwrap_or_default().to_owned();
    ensure_name("file", &name)?;
    ensure_field(name.len() <= 255 && !name.trim_matches('.').is_empty(), "file", "that cannot be a file's name")?;

    let (id, encoding, mut head) = (new_id("ds"), options.0.encoding, Vec::new());
    let body = part.inspect_ok(|chunk| head.extend_from_slice(&chunk[..chunk.len().min(HEAD_BYTES - head.len())]));
    let blob = state.blobs.receive(format!("datasets/{id}"), body).await?;
    ensure_field(next_part(&mut parts).await?.is_none(), "file", one_part)?;
    let (is_whole, file, stated) = (blob.bytes as usize == head.len(), name.clone(), encoding.clone());
    let look =
        web::block(move || inspect(&file, &head, is_whole, stated.as_deref())).await.map_err(anyhow::Error::from)?;
    // Postgres text holds no NUL, and the message may quote the file.
    let error = look.as_ref().err().map(|error| format!("{error:#}").replace('\0', "\u{fffd}"));
    let (rows, columns) = look.unwrap_or_default();

    let mut client = state.backend.database.client().await?;
    let transaction = client.transaction().await?;
    if let Some(earlier) = idempotency.earlier(&transaction, &caller.project, &(&name, &blob.hash), &id).await? {
        return Ok(HttpResponse::Created().json(describe(&find(&transaction, &caller, &earlier).await?)));
    }
    blobs::claim(&transaction, &blob.key).await?;
    let insert = "INSERT INTO datasets (id, project, name, blob, bytes, hash, encoding, error, rows, columns)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) RETURNING *";
    let (project, columns) = (&caller.project, json!(columns));
    let row = transaction
        .rows(insert, &[&id, project, &name, &blob.key, &blob.bytes, &blob.hash, &encoding, &error, &rows, &columns])
        .await?;
    let dataset = describe(&row[0]);
    outbox::record(&transaction, project, &format!("dataset.{}", dataset.status), &id, json!({})).await?;
    transaction.commit().await?;
    blob.keep();
    state.backend.bus.wake(outbox::TOPIC);
    Ok(HttpResponse::Created().json(dataset))
}

/// The number of rows, where that is known, and the first row's columns.
fn inspect(
    name: &str,
    head: &[u8],
    is_whole: bool,
    encoding: Option<&str>,
) -> anyhow::Result<(Option<i64>, Vec<String>)> {
    let rows = luthier_tables::read_head(name.as_ref(), head, is_whole, encoding, (!is_whole).then_some(1000))?.rows;
    anyhow::ensure!(!is_whole || !rows.is_empty(), "{name} has no rows");
    let columns = rows.first().map(|row| row.cells.keys().cloned().collect());
    Ok((is_whole.then_some(rows.len() as i64), columns.unwrap_or_default()))
}
