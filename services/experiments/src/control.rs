//! What users do to an experiment. Each action is safe to repeat.

use std::time::Duration;

use actix_web::{
    HttpResponse, delete, patch, post,
    web::{Json, Path},
};
use luthier_api::{Action, BatchOutcome, BatchRequest, Experiment, ExperimentChanges, Page, Status};
use luthier_platform::{ApiError, ApiResult, Body, Caller, Sql, blobs, chores, ensure_field, outbox};
use serde_json::json;

use crate::{State, browse, create, files, lifecycle::Run};

async fn act(state: &State, caller: &Caller, id: &str, action: Action) -> ApiResult<()> {
    use Status::*;
    let mut client = state.client().await?;
    let sql = client.transaction().await?;
    let run = Run::lock(&sql, caller, id).await?;
    let order = async |stop: Option<Status>| {
        sql.run("UPDATE experiments SET stop = $2 WHERE number = $1", &[&run.number(), &stop.map(Status::as_str)])
            .await
            .map(drop)
    };
    match (action, run.status(), run.stop()) {
        (Action::Delete, ..) => remove(&sql, &run).await?,
        (Action::Cancel, Running, _) => order(Some(Cancelled)).await?,
        (Action::Cancel, Queued | Paused, _) => run.move_to(&sql, Cancelled, None).await?,
        (Action::Pause, Running, None | Some(Paused)) => order(Some(Paused)).await?,
        (Action::Pause, Queued, _) => run.move_to(&sql, Paused, None).await?,
        (Action::Resume, Running, Some(Paused)) | (Action::Retry, Running, Some(Cancelled)) => order(None).await?,
        (Action::Resume, Paused, _) | (Action::Retry, Failed | Cancelled, _) => {
            // An uploaded run may name files that only its own machine has.
            let [_, recipe] = run.recipes(&sql).await?;
            create::Draft::runnable(state, recipe, Default::default())?;
            let requeue = "UPDATE experiments SET queued = nextval('queue_order'), not_before = now(), fruitless = 0, error = NULL WHERE number = $1";
            sql.run(requeue, &[&run.number()]).await?;
            run.move_to(&sql, Queued, None).await?;
        }
        (Action::Cancel, Cancelled, _)
        | (Action::Pause, Paused, _)
        | (Action::Resume | Action::Retry, Queued | Running, None) => {}
        (_, status, stop) => {
            let state = stop.map_or(status.to_string(), |stop| format!("being {stop}"));
            let advice = match stop.unwrap_or(status) {
                Paused => "; resume it",
                Failed | Cancelled => "; retry takes it on from its last checkpoint",
                _ => "",
            };
            return Err(ApiError::conflict(format!("cannot {action} {id}, whose status is `{state}`{advice}")));
        }
    }
    sql.commit().await?;
    drop(client);
    state.announce(id);
    if action == Action::Delete {
        // So that its datasets can be deleted at once. The chore sees to it otherwise.
        let _ = create::release(state, id).await;
    }
    Ok(())
}

/// A worker that has the run finds its token stale, and stops.
async fn remove(sql: &impl Sql, run: &Run) -> ApiResult<()> {
    files::replace(sql, run, "", &[]).await?;
    if let Some(prefix) = run.attempt_prefix() {
        blobs::hasten(sql, &prefix).await?;
    }
    chores::schedule(sql, create::RELEASE, &[run.id()], Duration::ZERO).await?;
    sql.run("DELETE FROM experiments WHERE number = $1", &[&run.number()]).await?;
    outbox::record(sql, run.project(), "experiment.deleted", run.id(), json!({})).await
}

async fn act_and_show(state: &State, caller: &Caller, id: &str, action: Action) -> ApiResult<Json<Experiment>> {
    act(state, caller, id, action).await?;
    browse::show(&state.client().await?, caller, id).await.map(Json)
}

/// Cancel an experiment
///
/// A running one saves a checkpoint first, and is `running` until then.
#[utoipa::path(responses((status = 200, body = Experiment)))]
#[post("/api/v1/experiments/{id}/cancel")]
pub async fn cancel_experiment(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<Experiment>> {
    act_and_show(&state, &caller, &id, Action::Cancel).await
}

/// Pause an experiment
///
/// A running one saves a checkpoint and its model first, and is `running` until then.
#[utoipa::path(responses((status = 200, body = Experiment)))]
#[post("/api/v1/experiments/{id}/pause")]
pub async fn pause_experiment(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<Experiment>> {
    act_and_show(&state, &caller, &id, Action::Pause).await
}

/// Resume a paused experiment
///
/// It joins the back of the queue.
#[utoipa::path(responses((status = 200, body = Experiment)))]
#[post("/api/v1/experiments/{id}/resume")]
pub async fn resume_experiment(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<Experiment>> {
    act_and_show(&state, &caller, &id, Action::Resume).await
}

/// Retry a failed or cancelled experiment
///
/// It joins the back of the queue, and goes on from its last checkpoint.
#[utoipa::path(responses((status = 200, body = Experiment)))]
#[post("/api/v1/experiments/{id}/retry")]
pub async fn retry_experiment(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<Experiment>> {
    act_and_show(&state, &caller, &id, Action::Retry).await
}

/// Delete an experiment
///
/// With its checkpoints, model, metrics and logs. A running one is stopped without saving.
#[utoipa::path(responses((status = 204)))]
#[delete("/api/v1/experiments/{id}")]
pub async fn delete_experiment(state: State, caller: Caller, id: Path<String>) -> ApiResult<HttpResponse> {
    act(&state, &caller, &id, Action::Delete).await.map(|()| HttpResponse::NoContent().finish())
}

/// Act on several experiments
///
/// Each succeeds or fails by itself.
#[utoipa::path(request_body = BatchRequest, responses((status = 200, body = Page<BatchOutcome>)))]
#[post("/api/v1/experiments/batch")]
pub async fn act_on_experiments(
    state: State,
    caller: Caller,
    body: Body<BatchRequest>,
) -> ApiResult<Json<Page<BatchOutcome>>> {
    ensure_field(body.0.ids.len() <= 1000, "ids", "expected at most 1000")?;
    let mut items = Vec::new();
    for id in body.0.ids {
        match act(&state, &caller, &id, body.0.action).await {
            Err(error) if error.status() >= 500 => return Err(error),
            outcome => items.push(BatchOutcome { id, error: outcome.err().map(|error| *error.problem) }),
        }
    }
    Ok(Json(Page { items, next: None }))
}

/// Rename or tag an experiment, or change its priority
#[utoipa::path(request_body = ExperimentChanges, responses((status = 200, body = Experiment)))]
#[patch("/api/v1/experiments/{id}")]
pub async fn update_experiment(
    state: State,
    caller: Caller,
    id: Path<String>,
    body: Body<ExperimentChanges>,
) -> ApiResult<Json<Experiment>> {
    let (mut client, ExperimentChanges { name, tags, priority }) = (state.client().await?, body.0);
    let sql = client.transaction().await?;
    let run = Run::lock(&sql, &caller, &id).await?;
    let (name, tags) = (name.unwrap_or_else(|| run.0.get("name")), tags.unwrap_or_else(|| run.0.get("tags")));
    let (tags, search) = create::labels(&id, &name, run.0.get("model"), tags.iter().map(String::as_str))?;
    let update =
        "UPDATE experiments SET name = $2, tags = $3, search = $4, priority = coalesce($5, priority) WHERE number = $1";
    sql.run(update, &[&run.number(), &name, &tags, &search, &priority]).await?;
    sql.commit().await?;
    browse::show(&client, &caller, &id).await.map(Json)
}
