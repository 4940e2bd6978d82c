//! Recipes from H2O LLM Studio's configurations.

use actix_web::{post, web::Json};
use luthier_api::{ConfigImport, ConfigImportRequest};
use luthier_platform::{ApiError, ApiResult, Body, Caller};
use luthier_recipe::{h2o, parse_yaml};

/// Turn an H2O LLM Studio configuration into a recipe
///
/// Nothing is created.
#[utoipa::path(request_body = ConfigImportRequest, responses((status = 200, body = ConfigImport)))]
#[post("/api/v1/experiments/import-config")]
pub async fn import_config(_: Caller, body: Body<ConfigImportRequest>) -> ApiResult<Json<ConfigImport>> {
    let imported = parse_yaml(body.0.config.as_bytes()).and_then(|config| h2o::import(&config));
    let h2o::Import { recipe, notes } = imported.map_err(|error| ApiError::invalid("config", error))?;
    Ok(Json(ConfigImport { recipe, notes }))
}
