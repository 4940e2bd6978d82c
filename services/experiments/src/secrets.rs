//! A project's secrets, encrypted. A value leaves only for the worker or the import that it is named for.

use actix_web::{
    HttpResponse, delete, get, put,
    web::{Json, Path},
};
use luthier_api::{Page, PageQuery, Role, Secret, SecretValue};
use luthier_fetch::data::Credentials;
use luthier_platform::{ApiError, ApiResult, Body, Caller, Found, Paging, Query, Sql, ensure_field, ensure_word};
use tokio_postgres::Row;

use crate::State;

fn describe(row: &Row) -> ApiResult<Secret> {
    Ok(Secret { id: row.get("name"), updated_at: row.get("updated_at") })
}

pub async fn reveal(state: &State, project: &str, name: Option<&str>) -> ApiResult<Option<String>> {
    let Some(name) = name else { return Ok(None) };
    let row = state
        .client()
        .await?
        .row("SELECT sealed FROM secrets WHERE project = $1 AND name = $2", &[&project, &name])
        .await?;
    let row = row.found("secret", name).map_err(|error| ApiError::invalid("secret", error))?;
    state
        .backend
        .secret
        .open(&format!("{project}/{name}"), row.get(0))
        .map(Some)
        .map_err(|error| ApiError::invalid("secret", error))
}

#[get("/internal/secrets/{id}")]
pub async fn reveal_secret(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<Option<String>>> {
    reveal(&state, &caller.project, Some(&id)).await.map(Json)
}

pub async fn credentials(state: &State, project: &str, name: Option<&str>) -> ApiResult<Credentials> {
    Ok(Credentials::of_secret(reveal(state, project, name).await?))
}

/// Set a secret
///
/// For admins. Editors can then name it in their experiments and imports.
#[utoipa::path(request_body = SecretValue, responses((status = 200, body = Secret)))]
#[put("/api/v1/secrets/{id}")]
pub async fn set_secret(
    state: State,
    caller: Caller,
    id: Path<String>,
    body: ApiResult<Body<SecretValue>>,
) -> ApiResult<Json<Secret>> {
    caller.ensure_role(Role::Admin)?;
    ensure_word("id", &id)?;
    // The parser's own message may quote the value.
    let value = body.map(|body| body.0.value).unwrap_or_default();
    let is_fit = !value.trim().is_empty() && value.len() <= 16384;
    ensure_field(is_fit, "value", "expected a JSON object whose `value` is text of 1 to 16384 bytes")?;
    let sealed = state.backend.secret.seal(&format!("{}/{id}", caller.project), &value)?;
    let upsert = "INSERT INTO secrets (project, name, sealed) VALUES ($1, $2, $3)
        ON CONFLICT (project, name) DO UPDATE SET sealed = $3, updated_at = now() RETURNING name, updated_at";
    describe(&state.client().await?.rows(upsert, &[&caller.project, &*id, &sealed]).await?[0]).map(Json)
}

/// List secrets' names
#[utoipa::path(params(PageQuery), responses((status = 200, body = Page<Secret>)))]
#[get("/api/v1/secrets")]
pub async fn list_secrets(state: State, caller: Caller, query: Query<PageQuery>) -> ApiResult<Json<Page<Secret>>> {
    Paging::newest(query.0, &state.backend.database, "secrets", ("project", &caller.project), describe).await.map(Json)
}

/// Delete a secret
///
/// For admins. An experiment that names it fails when a worker next takes it.
#[utoipa::path(responses((status = 204)))]
#[delete("/api/v1/secrets/{id}")]
pub async fn delete_secret(state: State, caller: Caller, id: Path<String>) -> ApiResult<HttpResponse> {
    caller.ensure_role(Role::Admin)?;
    let delete = "DELETE FROM secrets WHERE project = $1 AND name = $2 RETURNING name";
    state.client().await?.row(delete, &[&caller.project, &*id]).await?.found("secret", &id)?;
    Ok(HttpResponse::NoContent().finish())
}
