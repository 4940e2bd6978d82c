//! Several experiments side by side.

use actix_web::{get, web::Json};
use luthier_api::{CompareQuery, Comparison, MetricsQuery, Setting};
use luthier_platform::{ApiResult, Caller, Query, ensure_field};
use serde_json::Value;

use crate::{State, browse, lifecycle::Run, metrics};

/// Compare experiments
#[utoipa::path(params(CompareQuery), responses((status = 200, body = Comparison)))]
#[get("/api/v1/experiments/compare")]
pub async fn compare_experiments(
    state: State,
    caller: Caller,
    query: Query<CompareQuery>,
) -> ApiResult<Json<Comparison>> {
    let CompareQuery { ids, differences, names, points } = query.0;
    ensure_field(ids.split(',').count() <= 20, "ids", "expected at most 20")?;
    let wanted =
        MetricsQuery { names: names.or(Some("loss,validation_loss".into())), points, ..MetricsQuery::default() };
    let (client, mut experiments, mut metrics, mut recipes) =
        (state.client().await?, Vec::new(), Vec::new(), Vec::new());
    for id in ids.split(',').map(str::trim) {
        let mut experiment = browse::show(&client, &caller, id).await?;
        recipes.extend(experiment.recipe.take().map(|recipe| recipe.0));
        experiments.push(experiment);
        metrics.push(metrics::read(&client, Run::find(&client, &caller, id).await?.number(), &wanted).await?);
    }
    let mut settings = side_by_side("", recipes.iter().collect());
    settings
        .retain(|setting| differences != Some(true) || setting.values.iter().any(|value| *value != setting.values[0]));
    Ok(Json(Comparison { experiments, settings, metrics }))
}

/// A row for each key that any recipe has. A recipe that has a word in a section's place shows it in each of its rows.
fn side_by_side(path: &str, values: Vec<&Value>) -> Vec<Setting> {
    let Some(section) = values.iter().find_map(|value| value.as_object()) else {
        return vec![Setting { key: path.into(), values: values.into_iter().cloned().collect() }];
    };
    let below = |key: &String| {
        let inner = values.iter().map(|&value| if value.is_object() { &value[key] } else { value }).collect();
        side_by_side(format!("{path}.{key}").trim_start_matches('.'), inner)
    };
    section.keys().flat_map(below).collect()
}
