//! Asking for a publication, and following it.

use actix_web::{
    HttpResponse, get, post,
    web::{Json, Path},
};
use luthier_api::{Artifact, ArtifactRequest, Page, PageQuery, Publication, PublicationRequest, new_id};
use luthier_fetch::publish::check_name;
use luthier_platform::{
    ApiError, ApiResult, Body, Caller, Idempotency, Paging, Query, Sql, ensure_field, ensure_word, jobs::json_of,
};
use reqwest::Method;
use tokio_postgres::Row;

use crate::{PUBLICATIONS, State};

fn describe(row: &Row) -> ApiResult<Publication> {
    Ok(Publication {
        id: row.get("id"),
        status: row.get::<_, &str>("status").parse()?,
        progress: json_of(row, "progress")?,
        error: row.get("error"),
        artifact: row.get("artifact"),
        experiment: row.get("experiment"),
        published: json_of(row, "published")?,
        created_at: row.get("created_at"),
    })
}

pub async fn artifact(state: &State, caller: &Caller, id: &str) -> ApiResult<Artifact> {
    ensure_word("artifact", id)?;
    state
        .artifacts
        .json(Method::GET, &format!("/api/v1/artifacts/{id}"), caller)
        .await
        .map_err(|error| error.blaming("artifact"))
}

/// Publish to the Hub
///
/// An experiment's merged model, adapter or GGUF, with its card and recipe; or any artifact. All of it lands in one
/// commit. The reply waits a few seconds for it.
#[utoipa::path(request_body = PublicationRequest, responses((status = 201, body = Publication)))]
#[post("/api/v1/publications")]
pub async fn create_publication(
    state: State,
    caller: Caller,
    idempotency: Idempotency,
    body: Body<PublicationRequest>,
) -> ApiResult<HttpResponse> {
    let PublicationRequest { experiment, format, dtype, step, artifact: given, repository, private, secret } =
        body.0.clone();
    repository.iter().try_for_each(|name| check_name(name)).map_err(|error| ApiError::invalid("repository", error))?;
    ensure_field(
        state.credentials(&caller, Some(&secret)).await?.hub_token().is_some(),
        "secret",
        "it has no Hub token",
    )?;
    let artifact: Artifact = match (given, &experiment) {
        (Some(id), None) if (format, dtype, step) == (None, None, None) => artifact(&state, &caller, &id).await?,
        (None, Some(_)) => {
            let request = ArtifactRequest {
                experiment,
                dtype,
                step,
                ..ArtifactRequest::new(
                    PublicationRequest::kind_of(format).map_err(|error| ApiError::fields(vec![error]))?,
                )
            };
            let reply = state
                .artifacts
                .call(Method::POST, "/api/v1/artifacts", Some(&caller), |call| call.json(&request))
                .await?;
            serde_json::from_slice(&reply).map_err(anyhow::Error::from)?
        }
        _ => {
            return Err(ApiError::invalid(
                "",
                "give `experiment`, with any `format`, `dtype` and `step`; or `artifact` alone",
            ));
        }
    };
    let (mut client, mut id) = (state.client().await?, new_id("pub"));
    let transaction = client.transaction().await?;
    if let Some(earlier) = idempotency.earlier(&transaction, &caller.project, &body.0, &id).await? {
        id = earlier;
    } else {
        let insert = "INSERT INTO publications (id, project, artifact, experiment, repository, private, secret) VALUES ($1, $2, $3, $4, $5, $6, $7)";
        let private = private.unwrap_or(true);
        transaction
            .run(
                insert,
                &[&id, &caller.project, &artifact.id, &artifact.request.experiment, &repository, &private, &secret],
            )
            .await?;
    }
    transaction.commit().await?;
    drop(client);
    Ok(HttpResponse::Created().json(describe(&PUBLICATIONS.begin(&state.backend, &caller, &id, |_| false).await?)?))
}

/// List publications
///
/// The newest first.
#[utoipa::path(params(PageQuery), responses((status = 200, body = Page<Publication>)))]
#[get("/api/v1/publications")]
pub async fn list_publications(
    state: State,
    caller: Caller,
    query: Query<PageQuery>,
) -> ApiResult<Json<Page<Publication>>> {
    Paging::newest(query.0, &state.backend.database, "publications", ("project", &caller.project), describe)
        .await
        .map(Json)
}

/// Show a publication
#[utoipa::path(responses((status = 200, body = Publication)))]
#[get("/api/v1/publications/{id}")]
pub async fn get_publication(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<Publication>> {
    describe(&PUBLICATIONS.find(&state.client().await?, &caller, &id).await?).map(Json)
}

/// Cancel a publication
///
/// Unless its commit is already on its way, the repository gets none of its files.
#[utoipa::path(responses((status = 200, body = Publication)))]
#[post("/api/v1/publications/{id}/cancel")]
pub async fn cancel_publication(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<Publication>> {
    describe(&PUBLICATIONS.cancel(&state.backend, &caller, &id).await?).map(Json)
}
