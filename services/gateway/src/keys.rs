//! Projects and their API keys. Only a key's hash is stored.

use actix_web::{
    HttpResponse, delete, get, post,
    web::{Json, Path},
};
use luthier_api::{Key, NewKey, NewProject, Page, PageQuery, Role, new_id};
use luthier_platform::{
    ApiError, ApiResult, Backend, Body, Caller, Credential, Found, Idempotency, NoQuery, Paging, Query, Sql,
    ensure_name, ensure_word,
};
use tokio_postgres::Row;

use crate::State;

/// It exists from the start, and its admins create the others.
pub const DEFAULT_PROJECT: &str = "default";
const INSERT: &str =
    "INSERT INTO keys (id, project, name, role, hash) VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING";

fn describe(row: &Row) -> ApiResult<Key> {
    Ok(Key {
        id: row.get("id"),
        project: row.get("project"),
        name: row.get("name"),
        role: row.get::<_, &str>("role").parse()?,
        created_at: row.get("created_at"),
        revoked_at: row.get("revoked_at"),
        key: None,
    })
}

/// A key that was revoked stays revoked.
pub async fn add_first(backend: &Backend, project: &str, key: &str) -> ApiResult<()> {
    let (client, hash) = (backend.database.client().await?, Credential::new(key).0);
    client.row("SELECT FROM projects WHERE name = $1", &[&project]).await?.found("project", project)?;
    client.run(INSERT, &[&new_id("key"), &project, &"first", &Role::Admin.as_str(), &hash.as_slice()]).await.map(drop)
}

/// In a project of its own if `new_project` is given.
async fn issue(
    state: &State,
    caller: &Caller,
    idempotency: &Idempotency,
    key: &NewKey,
    new_project: Option<&str>,
) -> ApiResult<HttpResponse> {
    let mut client = state.backend.database.client().await?;
    let (transaction, fresh_id) = (client.transaction().await?, new_id("key"));
    let earlier = idempotency.earlier(&transaction, &caller.project, &(key, new_project), &fresh_id).await?;
    let id = earlier.as_ref().unwrap_or(&fresh_id);
    // A repeated request gets the same key, though nothing that is stored could give it.
    let secret = format!(
        "lk_{:.48}",
        state.backend.secret.derive(&[b"API key", id.as_bytes(), &idempotency.seed()]).to_string()
    );
    if earlier.is_none() {
        if let Some(name) = new_project
            && transaction.run("INSERT INTO projects VALUES ($1) ON CONFLICT DO NOTHING", &[&name]).await? == 0
        {
            return Err(ApiError::conflict(format!("there is already a project `{name}`")));
        }
        let (project, hash) = (new_project.unwrap_or(&caller.project), Credential::new(&secret).0);
        transaction.run(INSERT, &[id, &project, &key.name, &key.role.as_str(), &hash.as_slice()]).await?;
    }
    let row = transaction.row("SELECT * FROM keys WHERE id = $1", &[id]).await?.found("key", id)?;
    transaction.commit().await?;
    Ok(HttpResponse::Created().json(Key { key: Some(secret), ..describe(&row)? }))
}

/// Create a project
///
/// For admins of the `default` project. The reply is the new project's first admin key.
#[utoipa::path(request_body = NewProject, responses((status = 201, body = Key)))]
#[post("/api/v1/projects")]
pub async fn create_project(
    state: State,
    _: Query<NoQuery>,
    caller: Caller,
    idempotency: Idempotency,
    body: Body<NewProject>,
) -> ApiResult<HttpResponse> {
    caller.ensure_role(Role::Admin)?;
    if caller.project != DEFAULT_PROJECT {
        return Err(ApiError::new(403, "only admins of the default project create projects"));
    }
    ensure_word("name", &body.0.name)?;
    issue(&state, &caller, &idempotency, &NewKey { name: "first".into(), role: Role::Admin }, Some(&body.0.name)).await
}

/// Create a key
///
/// For admins. It reaches the same project as the key that creates it.
#[utoipa::path(request_body = NewKey, responses((status = 201, body = Key)))]
#[post("/api/v1/keys")]
pub async fn create_key(
    state: State,
    _: Query<NoQuery>,
    caller: Caller,
    idempotency: Idempotency,
    body: Body<NewKey>,
) -> ApiResult<HttpResponse> {
    caller.ensure_role(Role::Admin)?;
    ensure_name("name", &body.0.name)?;
    issue(&state, &caller, &idempotency, &body.0, None).await
}

/// List keys
///
/// For admins.
#[utoipa::path(params(PageQuery), responses((status = 200, body = Page<Key>)))]
#[get("/api/v1/keys")]
pub async fn list_keys(state: State, caller: Caller, query: Query<PageQuery>) -> ApiResult<Json<Page<Key>>> {
    caller.ensure_role(Role::Admin)?;
    Paging::newest(query.0, &state.backend.database, "keys", ("project", &caller.project), describe).await.map(Json)
}

/// Revoke a key
///
/// For admins. A project's last admin key cannot be revoked.
#[utoipa::path(responses((status = 204)))]
#[delete("/api/v1/keys/{id}")]
pub async fn revoke_key(state: State, _: Query<NoQuery>, caller: Caller, id: Path<String>) -> ApiResult<HttpResponse> {
    caller.ensure_role(Role::Admin)?;
    let (mut client, project) = (state.backend.database.client().await?, &caller.project);
    let transaction = client.transaction().await?;
    transaction.run("SELECT FROM projects WHERE name = $1 FOR NO KEY UPDATE", &[project]).await?;
    let revoke =
        "UPDATE keys SET revoked_at = coalesce(revoked_at, now()) WHERE id = $1 AND project = $2 RETURNING hash";
    let row = transaction.row(revoke, &[&*id, project]).await?.found("key", &id)?;
    let admins = "SELECT FROM keys WHERE project = $1 AND role = 'admin' AND revoked_at IS NULL LIMIT 1";
    if transaction.row(admins, &[project]).await?.is_none() {
        return Err(ApiError::conflict("this is the project's last admin key; create another first"));
    }
    transaction.commit().await?;
    state.admission.forget(Credential(blake3::Hash::from_slice(row.get(0)).map_err(anyhow::Error::from)?));
    Ok(HttpResponse::NoContent().finish())
}
