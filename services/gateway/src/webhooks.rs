//! A project's webhooks.

use actix_web::{
    HttpResponse, delete, get, post,
    web::{Json, Path},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use luthier_api::{Delivery, EVENT_TYPES, NewWebhook, Page, PageQuery, Role, Webhook, new_id};
use luthier_platform::{
    ApiError, ApiResult, Body, Caller, Found, Idempotency, NoQuery, Paging, Query, Sql, ensure_field,
};
use tokio_postgres::Row;

use crate::{State, delivery::signing_key};

const MOST_WEBHOOKS: i64 = 100;
const FIND: &str = "SELECT * FROM webhooks WHERE id = $1 AND project = $2";

fn describe(row: &Row) -> ApiResult<Webhook> {
    Ok(Webhook {
        id: row.get("id"),
        url: without_password(row.get("url")),
        events: row.get("events"),
        created_at: row.get("created_at"),
        secret: None,
    })
}

fn without_password(text: &str) -> String {
    let Some(mut url) = url::Url::parse(text).ok().filter(|url| url.password().is_some()) else { return text.into() };
    let _ = url.set_password(Some("hidden"));
    url.into()
}

/// Create a webhook
///
/// For admins. Each later event of the project is posted to it as a CloudEvent.
#[utoipa::path(request_body = NewWebhook, responses((status = 201, body = Webhook)))]
#[post("/api/v1/webhooks")]
pub async fn create_webhook(
    state: State,
    _: Query<NoQuery>,
    caller: Caller,
    idempotency: Idempotency,
    body: Body<NewWebhook>,
) -> ApiResult<HttpResponse> {
    caller.ensure_role(Role::Admin)?;
    let (NewWebhook { url, events }, project) = (&body.0, &caller.project);
    let url = state.network.check(url).map_err(|error| ApiError::invalid("url", error))?;
    let are_known = events.iter().all(|event| EVENT_TYPES.contains(&event.as_str()));
    ensure_field(are_known, "events", format_args!("expected some of {}", EVENT_TYPES.join(", ")))?;

    let mut client = state.backend.database.client().await?;
    let (transaction, fresh_id) = (client.transaction().await?, new_id("wh"));
    let earlier = idempotency.earlier(&transaction, project, &body.0, &fresh_id).await?;
    let insert = "INSERT INTO webhooks (id, project, url, events) SELECT $1, $2, $3, $4
        WHERE (SELECT count(*) FROM webhooks WHERE project = $2) < $5";
    if earlier.is_none()
        && transaction.run(insert, &[&fresh_id, project, &url.as_str(), events, &MOST_WEBHOOKS]).await? == 0
    {
        return Err(ApiError::conflict(format!("a project may have {MOST_WEBHOOKS} webhooks")));
    }
    let id = earlier.unwrap_or(fresh_id);
    let row = transaction.row(FIND, &[&id, project]).await?.found("webhook", &id)?;
    transaction.commit().await?;
    let secret = format!("whsec_{}", BASE64_STANDARD.encode(signing_key(&state.backend, &id)));
    Ok(HttpResponse::Created().json(Webhook { secret: Some(secret), ..describe(&row)? }))
}

/// List webhooks
///
/// For admins.
#[utoipa::path(params(PageQuery), responses((status = 200, body = Page<Webhook>)))]
#[get("/api/v1/webhooks")]
pub async fn list_webhooks(state: State, caller: Caller, query: Query<PageQuery>) -> ApiResult<Json<Page<Webhook>>> {
    caller.ensure_role(Role::Admin)?;
    Paging::newest(query.0, &state.backend.database, "webhooks", ("project", &caller.project), describe).await.map(Json)
}

/// Delete a webhook
///
/// For admins. Deliveries that are still pending are dropped.
#[utoipa::path(responses((status = 204)))]
#[delete("/api/v1/webhooks/{id}")]
pub async fn delete_webhook(
    state: State,
    _: Query<NoQuery>,
    caller: Caller,
    id: Path<String>,
) -> ApiResult<HttpResponse> {
    caller.ensure_role(Role::Admin)?;
    let sql = "DELETE FROM webhooks WHERE id = $1 AND project = $2 RETURNING id";
    state.backend.database.client().await?.row(sql, &[&*id, &caller.project]).await?.found("webhook", &id)?;
    Ok(HttpResponse::NoContent().finish())
}

/// List a webhook's deliveries
///
/// For admins. The newest first, of the last two weeks.
#[utoipa::path(params(PageQuery), responses((status = 200, body = Page<Delivery>)))]
#[get("/api/v1/webhooks/{id}/deliveries")]
pub async fn list_deliveries(
    state: State,
    caller: Caller,
    id: Path<String>,
    query: Query<PageQuery>,
) -> ApiResult<Json<Page<Delivery>>> {
    caller.ensure_role(Role::Admin)?;
    let database = &state.backend.database;
    database.client().await?.row(FIND, &[&*id, &caller.project]).await?.found("webhook", &id)?;
    let describe = |row: &Row| {
        Ok(Delivery {
            id: row.get("event_id"),
            event: row.get("event_type"),
            status: row.get::<_, &str>("status").parse()?,
            attempts: row.get("attempts"),
            error: row.get("error"),
            created_at: row.get("created_at"),
        })
    };
    Paging::newest(query.0, database, "deliveries", ("webhook", &id), describe).await.map(Json)
}
