//! New experiments from old ones, which stay as they are.

use actix_web::{HttpResponse, post, web::Path};
use deadpool_postgres::Transaction;
use luthier_api::{CloneRequest, EvaluationRequest, Experiment, ExtendRequest, RunFile, Status, SubmitOptions};
use luthier_platform::{ApiError, ApiResult, Body, Caller, Idempotency, Query, Sql, ensure_field};
use luthier_protocol::RunFolder;
use luthier_recipe::evaluation_recipe;
use serde_json::{Value, json};

use crate::{State, create::Draft, files, inherit::Inheritance, lifecycle::Run};

/// With the parent's tags, priority and secret, and a name after the parent's.
fn child_of(state: &State, parent: &Run, mut recipe: Value, name: Option<&str>) -> ApiResult<Draft> {
    if let Some(suffix) = name {
        recipe["name"] =
            format!("{:.180} {suffix}", parent.0.get::<_, &str>("name").trim_end_matches(&format!(" {suffix}"))).into();
    }
    let tags = Some(parent.0.get::<_, Vec<&str>>("tags").join(","));
    let options = SubmitOptions { priority: parent.0.get("priority"), tags, secret: parent.0.get("secret") };
    let draft = Draft::runnable(state, recipe, options)?;
    // The experiment that both start from may be gone by now.
    let shared = draft.recipe.earlier_experiment().filter(|&model| model == parent.0.get::<_, &str>("model"));
    let inheritance = shared.map(|_| Inheritance::SameAs(parent.id().into())).or(draft.inheritance);
    Ok(Draft { parent: Some(parent.id().into()), inheritance, ..draft })
}

fn apply(recipe: &mut Value, assignments: &[String]) -> ApiResult<()> {
    ensure_field(assignments.len() <= 200, "set", "expected at most 200 changes")?;
    assignments.iter().try_for_each(|assignment| {
        luthier_recipe::set(recipe, assignment)
            .map_err(|error| ApiError::invalid("set", error.context(assignment.clone())))
    })
}

/// Score a model on a dataset
///
/// Queues an experiment that trains nothing. Its summary has the scores, and its predictions each row's.
#[utoipa::path(params(SubmitOptions), request_body = EvaluationRequest, responses((status = 201, body = Experiment)))]
#[post("/api/v1/experiments/evaluate")]
pub async fn evaluate_model(
    state: State,
    caller: Caller,
    idempotency: Idempotency,
    options: Query<SubmitOptions>,
    body: Body<EvaluationRequest>,
) -> ApiResult<HttpResponse> {
    let (EvaluationRequest { model, data, set }, mut options, mut trained) =
        (&body.0, options.0, json!({"task": "chat"}));
    let mut name = model.rsplit('/').next().unwrap_or(model).to_owned();
    if luthier_recipe::is_experiment_id(model) {
        let client = state.client().await?;
        let parent = Run::find(&client, &caller, model).await?;
        ([_, trained], name) = (parent.recipes(&client).await?, parent.0.get("name"));
        options.secret = options.secret.or(parent.0.get("secret"));
    }
    ensure_field(
        data.is_some() || trained["data"].is_object(),
        "data",
        "missing, and only an experiment has rows of its own",
    )?;
    let mut recipe = evaluation_recipe(&trained, model, data.clone(), set);
    recipe["name"] = format!("{name:.180} (evaluation)").into();
    apply(&mut recipe, set)?;
    let queue = async |sql: &Transaction<'_>, run: &Run| run.tell(sql, Status::Queued, None).await;
    Draft::runnable(&state, recipe, options)?.create(&state, &caller, (&idempotency, json!(body.0)), queue).await
}

/// Clone an experiment
///
/// Queues the recipe as it was submitted, with any changes. With `weights`, its `model` is this experiment.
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
    let [submitted, _] = parent.recipes(&client).await?;
    drop(client);
    let mut recipe = submitted.clone();
    apply(&mut recipe, set)?;
    let suffix = (recipe["name"] == submitted["name"]).then_some("(clone)");
    if *weights {
        ensure_field(
            recipe["model"] == submitted["model"],
            "set",
            "with `weights`, the model is this experiment's own",
        )?;
        (recipe["model"], recipe["pretrained"]) = (parent.id().into(), true.into());
    }
    let fill = async |sql: &Transaction<'_>, run: &Run| run.tell(sql, Status::Queued, None).await;
    child_of(&state, &parent, recipe, suffix)?.create(&state, &caller, (&idempotency, json!(body.0)), fill).await
}

/// Extend a finished experiment
///
/// A new experiment goes on from its last step, with its optimiser state, data order and metrics. The learning rate
/// follows the schedule of the longer run, and it does not stop early.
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
    // A run that stopped early would stop again at once.
    training["patience"] = Value::Null;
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
        let is_inherited = |path: &str| RunFile::is_in(path, &[RunFolder::BASE, RunFolder::START]);
        stored.retain(|stored| {
            RunFile::is_state(&stored.file.path)
                && stored.file.path != RunFolder::RECIPE
                && !is_inherited(&stored.file.path)
        });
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
