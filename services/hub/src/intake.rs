//! The three ways by which a project comes to hold a model: it fetches one, uploads one, or runs something that needs one.

use actix_multipart::Multipart;
use actix_web::{HttpResponse, post, web::Json};
use luthier_api::{BaseModel, ModelClaim, ModelRequest, ModelUpload, Need, RunFile, new_id};
use luthier_fetch::{commit_of, hub_id};
use luthier_platform::{
    ApiError, ApiResult, Body, Caller, JSON_BYTES, Sql,
    blobs::{self, Received},
    ensure_field, next_part, read_limited,
};
use serde_json::json;

use crate::{
    MODELS, State, blame,
    catalogue::{need_in, show},
};

const MOST_FILES: usize = 1000;

struct Intake<'a> {
    name: &'a str,
    revision: &'a str,
    commit: String,
    claim: &'a ModelClaim,
    uploads: &'a [(String, Received)],
}

/// Fetch a base model
///
/// From the Hub into the blob store, at the commit that its revision stands for now. Recipes that name it get that
/// commit until it is fetched again. The reply waits up to three seconds for it.
#[utoipa::path(request_body = ModelRequest, responses((status = 201, body = BaseModel)))]
#[post("/api/v1/models")]
pub async fn fetch_model(state: State, caller: Caller, body: Body<ModelRequest>) -> ApiResult<HttpResponse> {
    let claim = ModelClaim { model: body.0.model, need: Need::Weights, secret: body.0.secret, holder: None };
    Ok(HttpResponse::Created().json(take(&state, &caller, &claim, true).await?))
}

/// It is in no document, so the gateway does not route to it.
#[post("/api/v1/models/claim")]
pub async fn claim_model(state: State, caller: Caller, body: Body<ModelClaim>) -> ApiResult<Json<BaseModel>> {
    take(&state, &caller, &body.0, false).await.map(Json)
}

async fn take(state: &State, caller: &Caller, claim: &ModelClaim, asks_anew: bool) -> ApiResult<BaseModel> {
    let (name, revision) = hub_id(&claim.model).map_err(|error| ApiError::invalid("model", error))?;
    let find = "SELECT commit, holds, status FROM models WHERE project = $1 AND name = $2
        AND (commit = $3 OR id = (SELECT model FROM revisions r WHERE (r.project, r.name, revision) = ($1, $2, $3)))";
    let known = state.client().await?.row(find, &[&caller.project, &name, &revision]).await?;
    // Since a failure, the Hub's model may have been mended.
    let serves = |row: &tokio_postgres::Row| {
        need_in(row, "holds") >= Some(claim.need) || row.get::<_, &str>("status") != "failed"
    };
    let commit = match known.filter(|row| serves(row) && (!asks_anew || row.get::<_, &str>("commit") == revision)) {
        Some(row) => row.get("commit"),
        None => {
            let credentials = state.credentials(caller, claim.secret.as_deref()).await?;
            commit_of(name, revision, credentials.hub_token()).await.map_err(|error| blame("", &credentials, error))?
        }
    };
    Intake { name, revision, commit, claim, uploads: &[] }.begin(state, caller).await
}

/// Upload a base model
///
/// Recipes then name it as they would a Hub model. The same files under the same name are the same model.
#[utoipa::path(request_body(content = inline(ModelUpload), content_type = "multipart/form-data"), responses((status = 201, body = BaseModel)))]
#[post("/api/v1/models/upload")]
pub async fn upload_model(state: State, caller: Caller, mut parts: Multipart) -> ApiResult<HttpResponse> {
    let (mut model, mut uploads) = (String::new(), Vec::<(String, Received)>::new());
    let check_name = |name: &str| {
        let is_fit = hub_id(name).is_ok_and(|(id, _)| id == name) && !luthier_recipe::is_experiment_id(name);
        ensure_field(is_fit, "name", "expected a name in the form of a Hub id, such as team/model")
    };
    while let Some((field, path, part)) = next_part(&mut parts).await? {
        if field == "name" {
            model = String::from_utf8_lossy(&read_limited(part, JSON_BYTES).await?).into();
            check_name(&model)?;
            continue;
        }
        let is_new = |path: &String| uploads.len() < MOST_FILES && uploads.iter().all(|(known, _)| known != path);
        let path =
            path.filter(|path| field == "file" && RunFile::is_plain(path) && !path.contains('/') && is_new(path));
        let path = path.ok_or_else(|| {
            ApiError::invalid(&field, "expected `name`, or `file` with a new name of letters, digits, `-`, `_` and `.`")
        })?;
        uploads.push((path, state.blobs.receive(format!("models/{}", new_id("file")), part).await?));
    }
    check_name(&model)?;
    let fetched =
        "SELECT id FROM models WHERE project = $1 AND name = $2 AND NOT uploaded AND holds IS NOT NULL LIMIT 1";
    if let Some(row) = state.client().await?.row(fetched, &[&caller.project, &model]).await? {
        let id: &str = row.get("id");
        return Err(ApiError::conflict(format!(
            "recipes know `{model}` as the Hub's model; choose another name, or delete {id}"
        )));
    }
    ensure_field(!uploads.is_empty(), "file", "missing")?;
    uploads.sort_by(|(a, _), (b, _)| a.cmp(b));
    let listing = json!(uploads.iter().map(|(path, blob)| (path, &blob.hash)).collect::<Vec<_>>()).to_string();
    let (commit, claim) = (
        format!("{:.40}", blake3::hash(listing.as_bytes()).to_hex()),
        ModelClaim { model, need: Need::Weights, secret: None, holder: None },
    );
    let intake = Intake { name: &claim.model, revision: "main", commit, claim: &claim, uploads: &uploads };
    Ok(HttpResponse::Created().json(intake.begin(&state, &caller).await?))
}

impl Intake<'_> {
    async fn begin(&self, state: &State, caller: &Caller) -> ApiResult<BaseModel> {
        let id = self.record(state, &caller.project).await?;
        MODELS.begin(&state.backend, caller, &id, |row| need_in(row, "holds") >= Some(self.claim.need)).await?;
        show(state, caller, &id).await
    }

    async fn record(&self, state: &State, project: &str) -> ApiResult<String> {
        let (Self { name, revision, commit, claim: ModelClaim { need, secret, holder, .. }, uploads }, new) =
            (self, new_id("mdl"));
        let mut client = state.client().await?;
        let (transaction, is_upload) = (client.transaction().await?, !uploads.is_empty());
        let insert = "INSERT INTO models (id, project, name, commit, uploaded, open, secret, wanted) VALUES ($1, $2, $3, $4, $5, NOT $5, $6, $7)
            ON CONFLICT (project, name, commit) DO UPDATE SET name = excluded.name RETURNING id, wanted, holds, status";
        let row = transaction
            .rows(insert, &[&new, &project, name, commit, &is_upload, secret, &need.as_str()])
            .await?
            .remove(0);
        let (id, is_coming): (String, _) =
            (row.get("id"), row.get::<_, &str>("status") == "working" && need_in(&row, "wanted") >= Some(*need));
        if need_in(&row, "holds") < Some(*need) && !is_coming {
            let again = "UPDATE models SET wanted = $2, secret = $3, status = 'working', error = NULL, token = NULL,
                lease_until = '-infinity', attempts = 0 WHERE id = $1";
            transaction.run(again, &[&id, &need.as_str(), secret]).await?;
        }
        for (path, blob) in uploads.iter().filter(|_| id == new) {
            add_file(&transaction, &id, path, blob).await?;
        }
        if revision != commit {
            // What recipes get now stays until its successor is whole.
            let is_whole = need_in(&row, "holds") == Some(Need::Weights);
            let point = "INSERT INTO revisions VALUES ($1, $2, $3, $4) ON CONFLICT (project, name, revision) DO UPDATE SET model = $4 WHERE $5 OR revisions.model = $4";
            if transaction.run(point, &[&project, name, revision, &id, &is_whole]).await? == 0 {
                transaction.run("UPDATE models SET revision = $2 WHERE id = $1", &[&id, revision]).await?;
            }
        }
        if let Some(holder) = holder {
            transaction.run("INSERT INTO pins VALUES ($1, $2) ON CONFLICT DO NOTHING", &[&id, holder]).await?;
        }
        transaction.commit().await?;
        Ok(id)
    }
}

pub async fn add_file(sql: &impl Sql, model: &str, path: &str, blob: &Received) -> ApiResult<()> {
    sql.run("INSERT INTO files VALUES ($1, $2, $3, $4, $5)", &[&model, &path, &blob.key, &blob.bytes, &blob.hash])
        .await?;
    blobs::claim(sql, &blob.key).await
}
