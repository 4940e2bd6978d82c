//! The three ways to a dataset: an upload, an import from elsewhere, and a combination of others.

use actix_multipart::Multipart;
use actix_web::{HttpResponse, post};
use luthier_api::{
    Content, Dataset, DatasetCombination, DatasetFile, DatasetImport, DatasetStatus, DatasetUpload, ReadingDocument,
    dataset_hash, new_id,
};
use luthier_fetch::data::MOST_FILES;
use luthier_platform::{
    ApiError, ApiResult, Body, Caller, Idempotency, JSON_BYTES, Sql, blobs::Received, ensure_field, ensure_name,
    ensure_word, next_part, read_limited,
};
use luthier_recipe::Reading;
use serde_json::json;

use crate::{
    State,
    catalogue::{self, COLUMNS, describe, find},
    contents, fetching, importer,
};

#[derive(Default)]
struct Draft {
    name: String,
    origin: Option<String>,
    fingerprint: Option<String>,
    request: Option<DatasetImport>,
    files: Vec<DatasetFile>,
    received: Vec<Received>,
}

pub fn reading(document: Option<&ReadingDocument>) -> ApiResult<Reading> {
    let read = |document: &ReadingDocument| {
        luthier_recipe::part_from_value(document.0.clone(), "reading").map_err(ApiError::of_keys)
    };
    document.map_or_else(|| Ok(Reading::default()), read)
}

pub fn total_bytes(files: &[DatasetFile]) -> i64 {
    let sizes: std::collections::HashMap<_, _> =
        files.iter().flat_map(DatasetFile::contents).map(|content| (&content.hash, content.bytes)).collect();
    sizes.values().sum()
}

/// Upload a dataset
///
/// The reply waits up to three seconds for the import; a larger dataset is `importing` for a while longer. One that
/// cannot be read is `failed`, with the reason. The same content, read in the same way, gives the dataset that has it.
#[utoipa::path(request_body(content = inline(DatasetUpload), content_type = "multipart/form-data"), responses((status = 201, body = Dataset)))]
#[post("/api/v1/datasets")]
pub async fn create_dataset(
    state: State,
    caller: Caller,
    idempotency: Idempotency,

    mut parts: Multipart,
) -> ApiResult<HttpResponse> {
    let (mut draft, mut how) = (Draft::default(), Reading::default());
    while let Some((field, file_name, part)) = next_part(&mut parts).await? {
        match field.as_str() {
            "name" => draft.name = String::from_utf8_lossy(&read_limited(part, JSON_BYTES).await?).into(),
            "reading" => {
                let document = serde_json::from_slice(&read_limited(part, JSON_BYTES).await?);
                how = reading(Some(&document.map_err(|error| ApiError::invalid("reading", error))?))?;
            }
            "file" | "train" | "validation" | "test" | "target" => {
                let name = file_name.unwrap_or_default().replace('\\', "/");
                let name =
                    name.split('/').filter(|part| !part.trim_matches('.').is_empty()).collect::<Vec<_>>().join("/");
                ensure_field(
                    (1..=1024).contains(&name.len()) && !name.contains(char::is_control),
                    &field,
                    "expected a file, with a name of up to 1024 bytes",
                )?;
                ensure_field(
                    draft.received.len() < MOST_FILES,
                    &field,
                    format!("expected at most {MOST_FILES} files; pack them in a zip archive"),
                )?;
                let blob = state.blobs.receive(format!("datasets/{}", new_id("file")), part).await?;
                let content = Content { name, bytes: blob.bytes, hash: blob.hash.clone() };
                draft.received.push(blob);
                match draft.files.last_mut().filter(|last| last.target.is_none()) {
                    Some(source) if field == "target" => source.target = Some(content),
                    _ if field == "target" => {
                        return Err(ApiError::invalid("target", "it must follow the file that it translates"));
                    }
                    _ => {
                        let split = if field == "file" { String::new() } else { field };
                        draft.files.push(DatasetFile {
                            content,
                            target: None,
                            split,
                            inner_split: None,
                            reading: Reading::default(),
                        });
                    }
                }
            }
            _ => {
                return Err(ApiError::invalid(
                    &field,
                    "expected `file`, `train`, `validation`, `test`, `target`, `reading` or `name`",
                ));
            }
        }
    }
    draft.files.iter_mut().for_each(|file| file.reading = how.clone());
    let first = draft.files.first().ok_or_else(|| ApiError::invalid("file", "expected a file"))?;
    if draft.name.is_empty() {
        draft.name = format!("{:.200}", first.content.name);
    }
    // Among several files, names choose the splits.
    let names: Vec<_> = draft
        .files
        .iter()
        .filter(|file| file.split.is_empty() && draft.files.len() > 1)
        .map(|file| &file.content.name)
        .collect();
    draft.fingerprint =
        Some(blake3::hash(json!([dataset_hash(&draft.files), names]).to_string().as_bytes()).to_string());
    draft.create(&state, &caller, &idempotency).await
}

/// Import a dataset
///
/// From a URL, S3, Azure Blob Storage, Kaggle, the Hub, or a folder that the admin has allowed. The source is looked
/// up at once, and fetched as for an upload. One that is known not to have changed gives the dataset that has it.
#[utoipa::path(request_body = DatasetImport, responses((status = 201, body = Dataset)))]
#[post("/api/v1/datasets/import")]
pub async fn import_dataset(
    state: State,
    caller: Caller,
    idempotency: Idempotency,
    body: Body<DatasetImport>,
) -> ApiResult<HttpResponse> {
    let (request, how) = (&body.0, reading(body.0.reading.as_ref())?);
    let listing = fetching::list(&state, &caller, request).await?;
    let origin = format!("{:.2000}", listing.origin);
    let plain_name = || {
        format!(
            "{:.200}",
            request.hub.as_deref().or(origin.trim_end_matches('/').rsplit('/').next()).unwrap_or_default()
        )
    };
    let identity = |versions| {
        json!([request.from, request.hub, request.source, request.target, request.split, how, versions]).to_string()
    };
    let fingerprint = listing.versions().map(|versions| blake3::hash(identity(versions).as_bytes()).to_string());
    let name = request.name.clone().unwrap_or_else(plain_name);
    Draft { name, origin: Some(origin), fingerprint, request: Some(body.0), ..Draft::default() }
        .create(&state, &caller, &idempotency)
        .await
}

/// Combine datasets
///
/// The new one has their files, without a copy. With one part and a `reading`, this reads a dataset anew, even one
/// that failed.
#[utoipa::path(request_body = DatasetCombination, responses((status = 201, body = Dataset)))]
#[post("/api/v1/datasets/combine")]
pub async fn combine_datasets(
    state: State,
    caller: Caller,
    idempotency: Idempotency,
    body: Body<DatasetCombination>,
) -> ApiResult<HttpResponse> {
    let (DatasetCombination { parts, name, reading: how }, client) = (body.0, state.client().await?);
    let (how, mut files, mut names) = (reading(how.as_ref())?, Vec::new(), Vec::new());
    ensure_field((1..=100).contains(&parts.len()), "parts", "expected 1 to 100")?;
    for part in parts {
        let dataset = describe(&find(&client, &caller, &part.dataset, COLUMNS).await?)?;
        let mut own = catalogue::files(&client, &caller, &part.dataset).await?;
        own.retain(|file| part.split.as_ref().is_none_or(|split| file.split == *split));
        let has_files = dataset.status != DatasetStatus::Importing && !own.is_empty();
        ensure_field(has_files, "parts", format!("{} has no such split, or has not been imported", dataset.id))?;
        part.into.iter().try_for_each(|split| ensure_word("parts.into", split))?;
        let joined = |file: DatasetFile| DatasetFile {
            reading: how.or(&file.reading),
            split: part.into.clone().unwrap_or(file.split),
            ..file
        };
        files.extend(own.into_iter().map(joined));
        ensure_field(files.len() <= MOST_FILES, "parts", format!("expected at most {MOST_FILES} files in all"))?;
        names.push(dataset.name);
    }
    drop(client);
    let (name, fingerprint) =
        (name.unwrap_or_else(|| format!("{:.200}", names.join(" + "))), Some(dataset_hash(&files)));
    Draft { name, fingerprint, files, ..Draft::default() }.create(&state, &caller, &idempotency).await
}

impl Draft {
    async fn create(self, state: &State, caller: &Caller, idempotency: &Idempotency) -> ApiResult<HttpResponse> {
        ensure_name("name", &self.name)?;
        let id = self.insert(state, caller, idempotency).await?;
        Ok(HttpResponse::Created()
            .json(describe(&importer::QUEUE.begin(&state.backend, caller, &id, |_| false).await?)?))
    }

    /// Gives the id of the new dataset, or of one that is the same.
    async fn insert(&self, state: &State, caller: &Caller, idempotency: &Idempotency) -> ApiResult<String> {
        let (Self { name, origin, fingerprint, request, files, received }, project) = (self, &caller.project);
        let mut client = state.client().await?;
        let transaction = client.transaction().await?;
        contents::lock(&transaction, project).await?;
        // A failure may have been the machine's, so it is tried again.
        let same = "SELECT id FROM datasets WHERE project = $1 AND $2 IN (fingerprint, hash) AND status <> 'failed' ORDER BY number LIMIT 1";
        let same: Option<String> = transaction.row(same, &[project, fingerprint]).await?.map(|row| row.get(0));
        let id = same.clone().unwrap_or_else(|| new_id("ds"));
        if let Some(earlier) = idempotency.earlier(&transaction, project, &(name, request, files), &id).await? {
            return Ok(earlier);
        }
        if same.is_none() {
            let insert = "INSERT INTO datasets (id, project, name, origin, fingerprint, request, files, bytes) VALUES ($1, $2, $3, $4, $5, $6, $7, $8)";
            let request = request.as_ref().map(|request| json!(request));
            transaction
                .run(insert, &[&id, project, name, origin, fingerprint, &request, &json!(files), &total_bytes(files)])
                .await?;
            let hashes = files.iter().flat_map(DatasetFile::contents).map(|content| &content.hash);
            contents::add(&transaction, project, &id, received, hashes).await?;
        }
        transaction.commit().await?;
        Ok(id)
    }
}
