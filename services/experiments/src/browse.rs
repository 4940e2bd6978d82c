//! Showing and listing experiments.

use actix_web::{
    get,
    web::{Json, Path},
};
use luthier_api::{Experiment, ExperimentQuery, Order, Page, PageQuery, RecipeDocument, Sort, Status};
use luthier_platform::{ApiError, ApiResult, Caller, Found, Paging, Query, Sql, jobs::json_of};
use tokio_postgres::{
    Row,
    types::{self, ToSql},
};

use crate::{State, devices};

fn describe(row: &Row) -> ApiResult<Experiment> {
    let (status, step, steps): (Status, i64, Option<i64>) =
        (row.get::<_, &str>("status").parse()?, row.get("step"), row.get("steps"));
    let step_seconds = row.get::<_, Option<f64>>("step_seconds").filter(|_| status == Status::Running);
    Ok(Experiment {
        id: row.get("id"),
        name: row.get("name"),
        tags: row.get("tags"),
        status,
        reason: row.get::<_, Option<&str>>("stop").map(|status| format!("saving, and then {status}")),
        error: row.get::<_, Option<_>>("error").filter(|_| status == Status::Failed),
        priority: row.get("priority"),
        model: row.get("model"),
        step,
        steps,
        progress: steps.map_or(0.0, |steps| (step as f64 / steps.max(1) as f64).clamp(0.0, 1.0)),
        seconds_left: steps.zip(step_seconds).map(|(steps, seconds)| (steps - step) as f64 * seconds),
        loss: row.get("loss"),
        validation_loss: row.get("validation_loss"),
        worker: row.get("worker"),
        device: row.get("device"),
        attempts: row.get("attempts"),
        parent: row.get("parent"),
        created_at: row.get("created_at"),
        started_at: row.get("started_at"),
        finished_at: row.get("finished_at"),
        summary: row.get::<_, Option<types::Json<_>>>("summary").map(|summary| summary.0),
        published: json_of(row, "published")?,
        recipe: None,
    })
}

/// With its recipe.
pub async fn show(sql: &impl Sql, caller: &Caller, id: &str) -> ApiResult<Experiment> {
    let find = "SELECT experiments.*, resolved FROM experiments JOIN recipes ON experiment = number WHERE id = $1 AND project = $2";
    let row = sql.row(find, &[&id, &caller.project]).await?.found("experiment", id)?;
    let mut experiment = Experiment { recipe: Some(RecipeDocument(row.get("resolved"))), ..describe(&row)? };
    devices::explain_waits(sql, std::slice::from_mut(&mut experiment)).await?;
    Ok(experiment)
}

/// Show an experiment
#[utoipa::path(responses((status = 200, body = Experiment)))]
#[get("/api/v1/experiments/{id}")]
pub async fn get_experiment(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<Experiment>> {
    show(&state.client().await?, &caller, &id).await.map(Json)
}

/// The last item's sort key, as text or as a number, and its place in the order of creation.
type Cursor = (Option<String>, Option<f64>, i64);

/// List experiments
#[utoipa::path(params(ExperimentQuery), responses((status = 200, body = Page<Experiment>)))]
#[get("/api/v1/experiments")]
pub async fn list_experiments(
    state: State,
    caller: Caller,
    query: Query<ExperimentQuery>,
) -> ApiResult<Json<Page<Experiment>>> {
    let ExperimentQuery { search, status, tag, dataset, sort, order, limit, cursor } = query.0;
    let (paging, sort) = (Paging::<Cursor>::new(PageQuery { limit, cursor })?, sort.unwrap_or(Sort::Created));
    let is_falling = order.map_or(sort == Sort::Created, |order| order == Order::Desc);
    let (direction, beyond, absent) = if is_falling { ("DESC", '<', "-1e308") } else { ("ASC", '>', "1e308") };
    let key = match sort {
        Sort::Created => "number".into(),
        Sort::Name => "lower(name)".into(),
        Sort::Loss | Sort::ValidationLoss => format!("coalesce({sort}, {absent}::float8)"),
    };

    // Only the conditions that apply are written, so that each form of the query gets its own plan.
    let (search, status) = (search.map(|text| text.to_lowercase()), status.map(Status::as_str));
    let (mut conditions, mut values) =
        (String::new(), Vec::<&(dyn ToSql + Sync)>::from([&caller.project as _, &paging.wanted as _]));
    let mut bind = |value| {
        values.push(value);
        format!("${}", values.len())
    };
    conditions.extend(search.as_ref().map(|text| format!(" AND strpos(search, {}) > 0", bind(text))));
    conditions.extend(status.as_ref().map(|status| format!(" AND status = {}", bind(status))));
    conditions.extend(tag.as_ref().map(|tag| format!(" AND {} = ANY(tags)", bind(tag))));
    conditions.extend(dataset.as_ref().map(|dataset| format!(" AND {} = ANY(datasets)", bind(dataset))));
    if let Some((name, value, number)) = &paging.after {
        let last_key = match (name, value, sort) {
            (None, None, Sort::Created) => bind(number),
            (Some(name), None, Sort::Name) => bind(name),
            (None, Some(value), Sort::Loss | Sort::ValidationLoss) => bind(value),
            _ => return Err(ApiError::invalid("cursor", "it is from a list with another sort")),
        };
        conditions += &format!(" AND ({key}, number) {beyond} ({last_key}, {})", bind(number));
    }
    let select = format!(
        "SELECT * FROM (SELECT number, {key} AS key FROM experiments WHERE project = $1{conditions}
            ORDER BY key {direction}, number {direction} LIMIT $2) AS page
        JOIN experiments USING (number) ORDER BY key {direction}, number {direction}"
    );
    let client = state.client().await?;
    let cursor = |row: &Row| (row.try_get("key").ok(), row.try_get("key").ok(), row.get("number"));
    let mut page = paging.page(client.rows(&select, &values).await?, cursor, describe)?;
    devices::explain_waits(&client, &mut page.items).await?;
    Ok(Json(page))
}
