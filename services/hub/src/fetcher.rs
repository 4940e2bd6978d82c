//! Brings a model's files from the Hub to the blob store. Those that an earlier attempt stored are not fetched again.

use std::{fs, path::Path};

use luthier_api::{Need, RunFile, new_id};
use luthier_fetch::{Access, Download, fetch_commit};
use luthier_platform::{ApiError, ApiResult, Sql, jobs::Job};
use serde_json::json;

use crate::{State, blame, catalogue::need_in, intake::add_file, verdict};

pub async fn fetch(state: &State, job: &Job) -> ApiResult<()> {
    let (wanted, scratch) = (need_in(&job.row, "wanted").unwrap_or(Need::Weights), state.cache.scratch(&job.token)?);
    let (name, commit, is_upload): (_, _, bool) = (job.row.get("name"), job.row.get("commit"), job.row.get("uploaded"));
    let folder = Access::snapshot(scratch.folder(), name, commit);
    fs::create_dir_all(&folder).map_err(anyhow::Error::from)?;
    let is_shared = !is_upload && share_with_twin(state, job, wanted).await?;
    for file in state.client().await?.rows("SELECT path, blob, bytes FROM files WHERE model = $1", &[&job.id]).await? {
        state.blobs.copy_to(file.get(1), 0..file.get::<_, i64>(2) as u64, &folder.join(file.get::<_, &str>(0))).await?;
    }
    // Whoever needs only the tokenizer does not wait for the weights.
    let (mut refusal, stages) = (None, if wanted == Need::Weights { vec![Need::Config, wanted] } else { vec![wanted] });
    for need in stages.into_iter().filter(|_| !is_upload && !is_shared) {
        match download(state, job, scratch.folder(), need).await {
            Err(error) if error.status() == 422 => refusal = Some(error.to_string()),
            fetched => fetched?,
        }
        if refusal.is_some() {
            break;
        }
        store(state, job, &folder, need).await?;
    }

    let (place, label) = (folder.clone(), String::from(name));
    let mut verdict =
        tokio::task::spawn_blocking(move || verdict::of(&place, &label, wanted)).await.map_err(anyhow::Error::from)?;
    if refusal.is_some() {
        // Without its config, the fault may be the token's, and not the model's.
        (verdict.trainable, verdict.reason) =
            if folder.join("config.json").exists() { (Some(false), refusal.clone()) } else { (None, None) };
    }
    let mut client = state.client().await?;
    let (transaction, holds) = (client.transaction().await?, refusal.is_none().then(|| wanted.as_str()));
    job.set(&transaction, "verdict = $3, holds = coalesce($4, holds)", &[&json!(verdict), &holds]).await?;
    if refusal.is_none() {
        let point = "UPDATE revisions r SET model = id FROM models m WHERE id = $1 AND (r.project, r.name, r.revision) = (m.project, m.name, m.revision)";
        transaction.run(point, &[&job.id]).await?;
        job.set(&transaction, "revision = NULL", &[]).await?;
    }
    job.end(transaction, refusal).await
}

/// Takes the files of another project's copy, if that was fetched without a token.
async fn share_with_twin(state: &State, job: &Job, wanted: Need) -> ApiResult<bool> {
    let mut client = state.client().await?;
    let transaction = client.transaction().await?;
    let find = "SELECT id FROM models WHERE (name, commit) = ($1, $2) AND open AND holds = $3 AND id <> $4 LIMIT 1 FOR KEY SHARE";
    let values = [job.row.get::<_, &str>("name"), job.row.get("commit"), wanted.as_str(), &job.id];
    let Some(twin) = transaction.row(find, &[&values[0], &values[1], &values[2], &values[3]]).await? else {
        return Ok(false);
    };
    job.hold(&transaction).await?;
    let share =
        "INSERT INTO files SELECT $1, path, blob, bytes, hash FROM files WHERE model = $2 ON CONFLICT DO NOTHING";
    transaction.run(share, &[&job.id, &twin.get::<_, &str>(0)]).await?;
    Ok(transaction.commit().await.map(|()| true)?)
}

async fn download(state: &State, job: &Job, cache: &Path, need: Need) -> ApiResult<()> {
    let (credentials, meter) = (state.credentials(&job.owner, job.row.get("secret")).await?, job.meter.clone());
    let (token, (name, commit)) = (credentials.hub_token(), (job.row.get("name"), job.row.get("commit")));
    job.set(&state.client().await?, "open = open AND $3", &[&token.is_none()]).await?;
    let show = move |Download { bytes, total_bytes, .. }| {
        meter.begin("downloading", total_bytes);
        let _ = meter.advance(bytes);
    };
    fetch_commit(name, commit, Access { cache: cache.into(), token }, need, show)
        .await
        .map_err(|error| blame("", &credentials, error))
}

async fn store(state: &State, job: &Job, folder: &Path, need: Need) -> ApiResult<()> {
    let known = state.client().await?.rows("SELECT path FROM files WHERE model = $1", &[&job.id]).await?;
    let names = fs::read_dir(folder)
        .map_err(anyhow::Error::from)?
        .flatten()
        .map(|entry| entry.file_name().to_string_lossy().into_owned());
    for path in names.filter(|path| known.iter().all(|row| row.get::<_, &str>(0) != path)) {
        if !RunFile::is_plain(&path) {
            return Err(ApiError::invalid(
                "",
                format!("the name of its file {path:.200} has characters that are not supported"),
            ));
        }
        let blob =
            state.blobs.receive_file(format!("models/{}", new_id("file")), &folder.join(&path), &job.meter).await?;
        let mut client = state.client().await?;
        let transaction = client.transaction().await?;
        job.hold(&transaction).await?;
        add_file(&transaction, &job.id, &path, &blob).await?;
        transaction.commit().await?;
    }
    // The weights count as held once they have been looked at.
    if need < Need::Weights {
        job.set(&state.client().await?, "holds = $3", &[&need.as_str()]).await?;
        state.backend.bus.wake(&job.id);
    }
    Ok(())
}
