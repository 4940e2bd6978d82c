//! Other services hold datasets here, so that none is deleted while it is needed.

use actix_web::{
    HttpResponse, delete, put,
    web::{Json, Path},
};
use luthier_api::Dataset;
use luthier_platform::{ApiResult, Caller, Found, Sql};

use crate::{
    State,
    catalogue::{COLUMNS, describe},
};

#[put("/internal/pins/{holder}/{id}")]
pub async fn pin(state: State, caller: Caller, path: Path<(String, String)>) -> ApiResult<Json<Dataset>> {
    let sql = format!(
        "WITH held AS (SELECT {COLUMNS} FROM datasets WHERE id = $1 AND project = $2 FOR KEY SHARE),
        pinned AS (INSERT INTO pins SELECT id, $3 FROM held ON CONFLICT DO NOTHING) SELECT * FROM held"
    );
    let (holder, id) = path.into_inner();
    describe(&state.client().await?.row(&sql, &[&id, &caller.project, &holder]).await?.found("dataset", &id)?).map(Json)
}

#[delete("/internal/pins/{holder}")]
pub async fn release(state: State, holder: Path<String>) -> ApiResult<HttpResponse> {
    state.client().await?.run("DELETE FROM pins WHERE holder = $1", &[&*holder]).await?;
    Ok(HttpResponse::NoContent().finish())
}
