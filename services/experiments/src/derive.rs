//! New experiments from old ones, which stay as they are.

use actix_web::{HttpResponse, post, web::Path};
use deadpool_postgres::Transaction;
use luthier_api::{CloneRequest, Experiment, ExtendRequest, RunFile, Status, SubmitOptions};
use luthier_platform::{ApiError, ApiResult, Body, Caller, Idempotency, Sql, ensure_field};
use luthier_protocol::{Checkpoint, Checkpoints, RunFolder, Summary};
use luthier_recipe::{Lora, Recipe};
use serde_json::{Value, json};
use tokio_postgres::types::Json;

use crate::{
    State,
    create::{Draft, parse_recipe},
    files,
    lifecycle::Run,
};

/// With the parent's tags, priority and secret, and a name after the parent's.
fn child_of(state: &State, parent: &Run, mut recipe: Value, name: Option<&str>) -> ApiResult<Draft> {
    if let Some(suffix) = name {
        recipe["name"] =
            format!("{:.180} {suffix}", parent.0.get::<_, &str>("name").trim_end_matches(&format!(" {suffix}"))).into();
    }
    let tags = Some(parent.0.get::<_, Vec<&str>>("tags").join(","));
    let options = SubmitOptions { priority: parent.0.get("priority"), tags, secret: parent.0.get("secret") };
    Ok(Draft { parent: Some(parent.id().into()), ..Draft::runnable(state, recipe, options)? })
}

/// Clone an experiment
///
/// Queues the recipe as it was submitted, with any changes. With `weights`, the model and the shape of `lora` must stay.
#[utoipa::path(request_body = CloneRequest, responses((status = 201, body = Experiment)))]
#[post("/api/v1/experiments/{id}/clone")]
pub async fn clone_experiment(
    state: State,
    caller: Caller,
    idempotency: Idempotency,
    id: Path<String>,
    body: Body<CloneRequest>,
) -> ApiResult<HttpResponse> {
    let (client, CloneRequest { set, weights }) = (state.client().await?, &body.0);
    let parent = Run::find(&client, &caller, &id).await?;
    let [submitted, resolved] = parent.recipes(&client).await?;
    drop(client);
    let mut recipe = submitted.clone();
    ensure_field(set.len() <= 200, "set", "expected at most 200 changes")?;
    for assignment in set {
        luthier_recipe::set(&mut recipe, assignment)
            .map_err(|error| ApiError::invalid("set", error.context(assignment.clone())))?;
    }
    let suffix = (recipe["name"] == submitted["name"]).then_some("(clone)");
    if *weights {
        let shape =
            |recipe: Recipe| (recipe.model, recipe.lora.get().cloned().map(|lora| Lora { dropout: 0.0, ..lora }));
        let is_same = shape(parse_recipe(&recipe)?) == shape(parse_recipe(&submitted)?);
        ensure_field(
            is_same,
            "set",
            "the weights fit only the same `model` and `lora`; of those, only lora.dropout may change",
        )?;
        recipe["model"] = resolved["model"].clone();
    }
    let fill = async |sql: &Transaction<'_>, run: &Run| {
        if *weights {
            let parent = Run::lock(sql, &caller, &id).await?;
            let kept = parent.0.get::<_, Option<Json<Summary>>>("summary").and_then(|summary| summary.0.kept_step);
            let path = Checkpoints::path_of(
                kept.unwrap_or(parent.0.get::<_, i64>("saved_step") as usize),
                Checkpoint::WEIGHTS,
            );
            let stored = files::of(sql, &parent).await?.into_iter().find(|stored| stored.file.path == path);
            let mut stored =
                stored.ok_or_else(|| ApiError::conflict("the experiment has no checkpoint to take weights from"))?;
            stored.file.path = RunFolder::INITIAL_WEIGHTS.into();
            files::share(sql, run, &[stored]).await?;
        }
        run.tell(sql, Status::Queued, None).await
    };
    child_of(&state, &parent, recipe, suffix)?.create(&state, &caller, (&idempotency, json!(body.0)), fill).await
}

/// Extend a finished experiment
///
/// A new experiment goes on from its last step, with its optimiser state, data order and metrics. The learning rate
/// follows the schedule of the longer run.
#[utoipa::path(request_body = ExtendRequest, responses((status = 201, body = Experiment)))]
#[post("/api/v1/experiments/{id}/extend")]
pub async fn extend_experiment(
    state: State,
    caller: Caller,
    idempotency: Idempotency,
    id: Path<String>,
    body: Body<ExtendRequest>,
) -> ApiResult<HttpResponse> {
    let client = state.client().await?;
    let parent = Run::find(&client, &caller, &id).await?;
    let [_, mut recipe] = parent.recipes(&client).await?;
    drop(client);
    let step = parent.0.get::<_, i64>("step");
    if parent.status() != Status::Succeeded || parent.0.get::<_, i64>("saved_step") != step {
        return Err(ApiError::conflict(
            "only an experiment that has succeeded, and has its last checkpoint, can be extended",
        ));
    }
    let training = &mut recipe["training"];
    (training["steps"], training["epochs"]) = match (body.0.steps, body.0.epochs, training["epochs"].as_i64()) {
        (Some(more @ 1..), None, _) => (json!(step.saturating_add(more.into())), Value::Null),
        (None, Some(more @ 1..), Some(epochs)) => (Value::Null, json!(epochs + i64::from(more))),
        (None, Some(1..), None) => {
            return Err(ApiError::invalid("epochs", "the run was given in steps; extend it by `steps`"));
        }
        _ => return Err(ApiError::invalid("", "give `steps` or `epochs`, as a number above 0")),
    };
    let fill = async |sql: &Transaction<'_>, run: &Run| {
        let parent = Run::lock(sql, &caller, &id).await?;
        // Without recipe.yaml, the engine takes the new recipe for the folder's own.
        let mut stored = files::of(sql, &parent).await?;
        stored.retain(|stored| RunFile::is_state(&stored.file.path) && stored.file.path != RunFolder::RECIPE);
        files::share(sql, run, &stored).await?;
        for copy in [
            "INSERT INTO updates SELECT $1, number, kind, step, time, data FROM updates WHERE experiment = $2 AND step IS NOT NULL",
            "INSERT INTO metrics SELECT $1, name, block, count, low_step, low, high_step, high, steps, points FROM metrics WHERE experiment = $2",
            "UPDATE experiments SET (step, saved_step, loss, validation_loss, last_update) =
                (SELECT step, saved_step, loss, validation_loss, last_update FROM experiments WHERE number = $2) WHERE number = $1",
        ] {
            sql.run(copy, &[&run.number(), &parent.number()]).await?;
        }
        run.tell(sql, Status::Queued, Some(format!("to go on from step {step} of {id}"))).await
    };
    child_of(&state, &parent, recipe, Some("(extended)"))?
        .create(&state, &caller, (&idempotency, json!(body.0)), fill)
        .await
}
