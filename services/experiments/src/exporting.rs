//! What the artifacts and hub services ask and tell of an experiment.

use actix_web::{
    HttpResponse, get, put,
    web::{Json, Path},
};
use luthier_api::{Dataset, ExperimentContext, Published};
use luthier_platform::{ApiResult, Body, Caller, Sql};
use reqwest::Method;
use serde_json::json;

use crate::{State, lifecycle::Run};

#[get("/internal/experiments/{id}")]
pub async fn context(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<ExperimentContext>> {
    let run = Run::find(&state.client().await?, &caller, &id).await?;
    let mut context = ExperimentContext { secret: run.0.get("secret"), datasets: Default::default() };
    for id in run.0.get::<_, Vec<&str>>("datasets") {
        let Dataset { id, name, .. } =
            state.datasets.json(Method::GET, &format!("/api/v1/datasets/{id}"), &caller).await?;
        context.datasets.insert(id, name);
    }
    Ok(Json(context))
}

/// The experiment may have been deleted meanwhile.
#[put("/internal/experiments/{id}/published")]
pub async fn note_publication(
    state: State,
    caller: Caller,
    id: Path<String>,
    body: Body<Published>,
) -> ApiResult<HttpResponse> {
    let update = "UPDATE experiments SET published = $3 WHERE id = $1 AND project = $2";
    state.client().await?.run(update, &[&*id, &caller.project, &json!(body.0)]).await?;
    Ok(HttpResponse::NoContent().finish())
}
