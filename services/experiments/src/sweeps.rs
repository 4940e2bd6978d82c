//! Sweeps. Their runs are ordinary experiments, created together.

use actix_web::{
    HttpResponse, delete, get, post,
    web::{Json, Path},
};
use deadpool_postgres::Transaction;
use luthier_api::{Page, PageQuery, Status, SubmitOptions, Sweep, SweepRequest, SweepRun, new_id};
use luthier_platform::{ApiError, ApiResult, Body, Caller, Found, Idempotency, Paging, Query, Sql};
use luthier_recipe::{Metric, part_from_value};
use serde_json::json;
use tokio_postgres::{Row, types};

use crate::{State, create::Draft, lifecycle::Run};

fn describe(row: &Row) -> ApiResult<Sweep> {
    Ok(Sweep {
        id: row.get("id"),
        name: row.get("name"),
        metric: row.get("metric"),
        created_at: row.get("created_at"),
        runs: None,
    })
}

fn parse_metric(name: &str) -> ApiResult<Metric> {
    part_from_value(name.into(), "metric").map_err(ApiError::of_keys)
}

async fn show(state: &State, caller: &Caller, id: &str) -> ApiResult<Sweep> {
    let client = state.client().await?;
    let row = client
        .row("SELECT * FROM sweeps WHERE id = $1 AND project = $2", &[&id, &caller.project])
        .await?
        .found("sweep", id)?;
    let (sweep, mut runs) = (describe(&row)?, Vec::new());
    let select = "SELECT id, varied, status, (summary->'validation'->>$2)::float8 FROM sweep_runs JOIN experiments ON number = experiment
        WHERE sweep = $1 ORDER BY number";
    for run in client.rows(select, &[&row.get::<_, i64>("number"), &sweep.metric]).await? {
        let (values, status) = (run.get::<_, types::Json<_>>(1).0, run.get::<_, &str>(2).parse()?);
        runs.push(SweepRun { run: run.get(0), values, status, score: run.get(3) });
    }
    let metric = parse_metric(&sweep.metric)?;
    runs.sort_by(|a, b| metric.compare(a.score, b.score));
    Ok(Sweep { runs: Some(runs), ..sweep })
}

/// Create a sweep
///
/// Queues an experiment for each combination, or none if any is not valid.
#[utoipa::path(params(SubmitOptions), request_body = SweepRequest, responses((status = 201, body = Sweep)))]
#[post("/api/v1/sweeps")]
pub async fn create_sweep(
    state: State,
    caller: Caller,
    idempotency: Idempotency,
    options: Query<SubmitOptions>,
    body: Body<SweepRequest>,
) -> ApiResult<HttpResponse> {
    let (SweepRequest { recipe, vary, runs, metric, seed }, id) = (&body.0, new_id("swp"));
    let metric = metric.as_deref().map_or(Ok(Metric::Loss), parse_metric)?;
    let sweep = luthier_recipe::Sweep { vary: vary.clone(), runs: *runs, metric, seed: seed.unwrap_or_default() };
    let variants = sweep.variants(&recipe.0, Ok).map_err(|error| ApiError::invalid("vary", error))?;
    let options =
        SubmitOptions { tags: Some(format!("{},{id}", options.0.tags.clone().unwrap_or_default())), ..options.0 };
    let drafts = variants
        .iter()
        .map(|variant| Draft::runnable(&state, variant.recipe.clone(), options.clone()))
        .collect::<ApiResult<Vec<_>>>()?;
    let keys = vary.keys().cloned().collect::<Vec<_>>().join(", ");
    let name = format!("{:.200}", recipe.0["name"].as_str().unwrap_or(&keys));

    let fill = async |sql: &Transaction<'_>, runs: &[Run]| {
        let insert = "INSERT INTO sweeps (id, project, name, metric) VALUES ($1, $2, $3, $4) RETURNING number";
        let number: i64 = sql.rows(insert, &[&id, &caller.project, &name, &metric.to_string()]).await?[0].get(0);
        for (run, variant) in runs.iter().zip(&variants) {
            sql.run("INSERT INTO sweep_runs VALUES ($1, $2, $3)", &[&run.number(), &number, &json!(variant.values)])
                .await?;
            run.tell(sql, Status::Queued, None).await?;
        }
        Ok(())
    };
    let id = Draft::create_all(&drafts, &state, &caller, (&idempotency, json!(body.0)), Some(&id), fill).await?;
    Ok(HttpResponse::Created().json(show(&state, &caller, &id).await?))
}

/// List sweeps
#[utoipa::path(params(PageQuery), responses((status = 200, body = Page<Sweep>)))]
#[get("/api/v1/sweeps")]
pub async fn list_sweeps(state: State, caller: Caller, query: Query<PageQuery>) -> ApiResult<Json<Page<Sweep>>> {
    Paging::newest(query.0, &state.backend.database, "sweeps", ("project", &caller.project), describe).await.map(Json)
}

/// Show a sweep, with its runs ranked
#[utoipa::path(responses((status = 200, body = Sweep)))]
#[get("/api/v1/sweeps/{id}")]
pub async fn get_sweep(state: State, caller: Caller, id: Path<String>) -> ApiResult<Json<Sweep>> {
    show(&state, &caller, &id).await.map(Json)
}

/// Delete a sweep
///
/// Its experiments stay as they are.
#[utoipa::path(responses((status = 204)))]
#[delete("/api/v1/sweeps/{id}")]
pub async fn delete_sweep(state: State, caller: Caller, id: Path<String>) -> ApiResult<HttpResponse> {
    let delete = "DELETE FROM sweeps WHERE id = $1 AND project = $2 RETURNING id";
    state.client().await?.row(delete, &[&*id, &caller.project]).await?.found("sweep", &id)?;
    Ok(HttpResponse::NoContent().finish())
}
