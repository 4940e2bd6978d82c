//! Asking for an artifact, and uploading one. What the project has already is not made or stored again.

use actix_multipart::Multipart;
use actix_web::{HttpResponse, post};
use luthier_api::{Artifact, ArtifactKind, ArtifactRequest, ArtifactUpload, RunFile, new_id};
use luthier_platform::{
    ApiError, ApiResult, Body, Caller, Idempotency, Sql,
    blobs::{self, Received},
    ensure_field, next_part, outbox,
};
use serde_json::{Value, json};

use crate::catalogue::Stored;
use crate::{
    QUEUE, State,
    catalogue::{Outcome, describe, stored},
    from_experiment::Source,
};

struct Draft {
    name: String,
    request: ArtifactRequest,
    inputs: Vec<RunFile>,
    /// Whatever else the result depends on.
    circumstances: Value,
    upload: Option<(Received, RunFile)>,
}

fn stem(path: &str) -> String {
    std::path::Path::new(path).file_stem().unwrap_or_default().to_string_lossy().into()
}

/// Make an artifact
///
/// From an experiment, one of its checkpoints, or another artifact. The reply waits up to three seconds for it. Asking
/// again gives the same artifact, unless that failed, was cancelled or deleted, or what it is made from has changed.
#[utoipa::path(request_body = ArtifactRequest, responses((status = 201, body = Artifact)))]
#[post("/api/v1/artifacts")]
pub async fn create_artifact(
    state: State,
    caller: Caller,
    idempotency: Idempotency,
    body: Body<ArtifactRequest>,
) -> ApiResult<HttpResponse> {
    let request = body.0;
    request.check().map_err(|error| ApiError::fields(vec![error]))?;
    let (name, inputs, circumstances) = match (&request.experiment, &request.source) {
        (Some(id), _) => {
            let source = Source::find(&state, &caller, id, &request).await?;
            (source.experiment.name.clone(), source.files.clone(), source.circumstances(request.kind))
        }
        (_, id) => {
            let source = stored(&state, &caller, id.as_deref().unwrap_or_default(), request.file.as_deref()).await;
            let Stored { file, paths, .. } = source.map_err(|error| error.blaming("source"))?;
            if !crate::from_file::takes_archive(request.kind) && request.file.is_none() && paths.len() > 1 {
                return Err(ApiError::invalid(
                    "file",
                    format!("the source has several; name one of {:.500}", paths.join(", ")),
                ));
            }
            // The experiment of an earlier import may be gone.
            (stem(&file.path), vec![file], json!((request.kind == ArtifactKind::ImportH2o).then(|| idempotency.seed())))
        }
    };
    Draft { name, request, inputs, circumstances, upload: None }.create(&state, &caller, &idempotency).await
}

/// Upload a file
///
/// It can then be the `source` of other artifacts, or be published.
#[utoipa::path(request_body(content = inline(ArtifactUpload), content_type = "multipart/form-data"), responses((status = 201, body = Artifact)))]
#[post("/api/v1/artifacts/upload")]
pub async fn upload_artifact(
    state: State,
    caller: Caller,
    idempotency: Idempotency,
    mut parts: Multipart,
) -> ApiResult<HttpResponse> {
    let (field, name, part) = next_part(&mut parts).await?.ok_or_else(|| ApiError::invalid("file", "missing"))?;
    let path = name.as_deref().and_then(|name| name.rsplit(['/', '\\']).next()).unwrap_or_default().to_owned();
    ensure_field(
        field == "file" && RunFile::is_inside(&path),
        &field,
        "expected `file`, with a name of up to 200 bytes that does not start with a dot",
    )?;
    let blob = state.blobs.receive(format!("artifacts/{}", new_id("file")), part).await?;
    ensure_field(next_part(&mut parts).await?.is_none(), "file", "expected one file; pack several in a zip archive")?;
    let file = RunFile { path, bytes: blob.bytes, hash: blob.hash.clone() };
    let (name, request, circumstances) = (stem(&file.path), ArtifactRequest::new(ArtifactKind::Upload), json!(file));
    Draft { name, request, inputs: Vec::new(), circumstances, upload: Some((blob, file)) }
        .create(&state, &caller, &idempotency)
        .await
}

impl Draft {
    async fn create(self, state: &State, caller: &Caller, idempotency: &Idempotency) -> ApiResult<HttpResponse> {
        let id = self.insert(state, &caller.project, idempotency).await?;
        Ok(HttpResponse::Created().json(describe(&QUEUE.begin(&state.backend, caller, &id, |_| false).await?)?))
    }

    async fn insert(&self, state: &State, project: &str, idempotency: &Idempotency) -> ApiResult<String> {
        let (Self { name, request, inputs, circumstances, upload }, mut client) = (self, state.client().await?);
        // A later release may make it better.
        let release = upload.is_none().then_some(env!("CARGO_PKG_VERSION"));
        let fingerprint =
            blake3::hash(json!([request, name, inputs, circumstances, release]).to_string().as_bytes()).to_string();
        let (transaction, new) = (client.transaction().await?, new_id("art"));
        let insert = "INSERT INTO artifacts (id, project, name, fingerprint, request, experiment, inputs) VALUES ($1, $2, $3, $4, $5, $6, $7)
            ON CONFLICT (project, fingerprint) WHERE status IN ('working', 'ready') DO UPDATE SET name = artifacts.name RETURNING id";
        let id: String = transaction
            .rows(insert, &[&new, &project, name, &fingerprint, &json!(request), &request.experiment, &json!(inputs)])
            .await?[0]
            .get(0);
        if let Some(earlier) =
            idempotency.earlier(&transaction, project, &(request, upload.as_ref().map(|(_, file)| file)), &id).await?
        {
            return Ok(earlier);
        }
        if let Some((blob, file)) = upload.as_ref().filter(|_| id == new) {
            let outcome = Outcome { content: Some(file.clone()), files: vec![(file.clone(), 0)], ..Outcome::default() };
            let finish = "UPDATE artifacts SET status = 'ready', blob = $2, hash = $3, outcome = $4 WHERE id = $1";
            transaction.run(finish, &[&id, &blob.key, &blob.hash, &json!(outcome)]).await?;
            blobs::claim(&transaction, &blob.key).await?;
            outbox::record(&transaction, project, "artifact.ready", &id, json!({})).await?;
        }
        transaction.commit().await?;
        Ok(id)
    }
}
