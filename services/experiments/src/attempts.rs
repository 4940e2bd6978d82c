//! What a worker does with the run that it holds. Every call shows the attempt's token, and one that has lost its
//! lease changes nothing.

use actix_web::{
    HttpRequest, HttpResponse, get, post, put,
    web::{Json, Path, Payload},
};
use luthier_api::{
    FileQuery, ModelClaim, RunFile, Update, new_token,
    worker::{ATTEMPT_HEADER, Commit, Folder, Orders, Report, STALE, StoredFile},
};
use luthier_platform::{ApiError, ApiResult, Body, Found, Peer, Query, Sql, outbox};
use luthier_protocol::Checkpoints;
use reqwest::Method;
use serde_json::json;

use crate::{State, files, lifecycle::Run, updates};

/// Renews the lease, and in a transaction takes the experiment's lock.
async fn hold(state: &State, sql: &impl Sql, request: &HttpRequest) -> ApiResult<Run> {
    let token = request.headers().get(ATTEMPT_HEADER).and_then(|token| token.to_str().ok());
    let renew = "UPDATE experiments SET lease_until = now() + make_interval(secs => $2) WHERE token = $1 RETURNING *";
    let row = sql.row(renew, &[&token, &f64::from(state.settings.lease_seconds)]).await?;
    row.map(Run).ok_or_else(|| ApiError::new(STALE, "this attempt does not hold the run any more"))
}

#[post("/worker/v1/attempt/report")]
pub async fn report(state: State, request: HttpRequest, body: Body<Report>) -> ApiResult<Json<Orders>> {
    let (mut client, Report { first, claim, events }) = (state.client().await?, body.0);
    let transaction = client.transaction().await?;
    let run = hold(&state, &transaction, &request).await?;
    let known = usize::try_from(run.0.get::<_, i64>("reported") - first);
    // Only a database that has lost commits knows less than it acknowledged.
    let known = known.map_err(|_| ApiError::new(STALE, "the attempt's earlier events are missing"))?;
    let fresh = events.get(known..).unwrap_or_default();
    if !fresh.is_empty() {
        updates::ingest(&transaction, run.number(), fresh).await?;
        transaction
            .run(
                "UPDATE experiments SET reported = reported + $2 WHERE number = $1",
                &[&run.number(), &(fresh.len() as i64)],
            )
            .await?;
    }
    crate::devices::announce(&transaction, &claim).await?;
    transaction.commit().await?;
    if !fresh.is_empty() {
        state.backend.bus.wake(run.id());
    }
    Ok(Json(Orders { stop: run.stop().is_some() }))
}

#[put("/worker/v1/attempt/blob")]
pub async fn upload(
    state: State,
    request: HttpRequest,
    query: Query<FileQuery>,
    body: Payload,
) -> ApiResult<Json<StoredFile>> {
    let prefix = hold(&state, &state.client().await?, &request).await?.attempt_prefix().unwrap_or_default();
    let blob = state.blobs.receive(prefix + &new_token()[..8], body).await?;
    hold(&state, &state.client().await?, &request).await?;
    let stored = StoredFile {
        key: blob.key.clone(),
        file: RunFile { path: query.0.path, bytes: blob.bytes, hash: blob.hash.clone() },
    };
    blob.keep();
    Ok(Json(stored))
}

#[post("/worker/v1/attempt/commit")]
pub async fn commit(state: State, request: HttpRequest, body: Body<Commit>) -> ApiResult<HttpResponse> {
    let (mut client, Commit { folder, ending }) = (state.client().await?, body.0);
    let transaction = client.transaction().await?;
    let mut run = hold(&state, &transaction, &request).await?;
    if let Some(folder) = folder {
        run = store_folder(&transaction, &run, folder).await?;
    }
    if let Some(ending) = ending {
        run.end_attempt(&transaction, ending, state.settings.retry_limit).await?;
    }
    transaction.commit().await?;
    state.announce(run.id());
    Ok(HttpResponse::NoContent().finish())
}

async fn store_folder(sql: &impl Sql, run: &Run, Folder { files, recipe, summary }: Folder) -> ApiResult<Run> {
    files::replace(sql, run, &run.attempt_prefix().unwrap_or_default(), &files).await?;
    sql.run("UPDATE recipes SET resolved = $2 WHERE experiment = $1", &[&run.number(), &recipe]).await?;
    let step = files.iter().filter_map(|stored| Checkpoints::step_of(&stored.file.path)).max().unwrap_or(0) as i64;
    if step > run.0.get("saved_step") {
        updates::append(sql, run.number(), &[Update::Checkpoint { step }]).await?;
        outbox::record(sql, run.project(), "experiment.checkpoint", run.id(), json!({"step": step})).await?;
    }
    files::note_results(sql, run, step, summary.as_ref()).await
}

#[get("/worker/v1/attempt/file")]
pub async fn fetch_file(state: State, request: HttpRequest, query: Query<FileQuery>) -> ApiResult<HttpResponse> {
    let run = hold(&state, &state.client().await?, &request).await?;
    files::reply(&state, &request, &run, &query.0.path).await
}

#[get("/worker/v1/attempt/datasets/{id}")]
pub async fn fetch_dataset(state: State, request: HttpRequest, id: Path<String>) -> ApiResult<HttpResponse> {
    let run = hold(&state, &state.client().await?, &request).await?;
    let id = run.0.get::<_, Vec<&str>>("datasets").into_iter().find(|own| *own == *id).found("dataset", &id)?;
    pass_on(&state.datasets, &format!("/api/v1/datasets/{id}/content"), &request, &run).await
}

/// The model stays for as long as the experiment does.
#[post("/worker/v1/attempt/models/claim")]
pub async fn claim_model(state: State, request: HttpRequest, body: Body<ModelClaim>) -> ApiResult<HttpResponse> {
    let run = hold(&state, &state.client().await?, &request).await?;
    let claim = ModelClaim { secret: run.0.get("secret"), holder: Some(run.id().into()), ..body.0 };
    let response =
        state.hub.send(Method::POST, "/api/v1/models/claim", Some(&run.owner()), |call| call.json(&claim)).await?;
    Ok(Peer::pass_back(response, async || true))
}

#[get("/worker/v1/attempt/models/{model:mdl_[0-9a-f]+(?:/file)?}")]
pub async fn read_model(state: State, request: HttpRequest, model: Path<String>) -> ApiResult<HttpResponse> {
    let run = hold(&state, &state.client().await?, &request).await?;
    pass_on(&state.hub, &format!("/api/v1/models/{model}"), &request, &run).await
}

/// Reads `path` of another service, with the request's query and range, on the experiment's behalf.
async fn pass_on(service: &Peer, path: &str, request: &HttpRequest, run: &Run) -> ApiResult<HttpResponse> {
    let range = request.headers().get("range").map_or(&b"bytes=0-"[..], |range| range.as_bytes());
    let (target, owner) = (format!("{path}?{}", request.query_string()), run.owner());
    let response = service.send(Method::GET, &target, Some(&owner), |request| request.header("range", range)).await?;
    Ok(Peer::pass_back(response, async || true))
}
