//! A run folder that `luthier train` wrote becomes an experiment.

use actix_multipart::Multipart;
use actix_web::{HttpResponse, post};
use deadpool_postgres::Transaction;
use futures_util::StreamExt;
use luthier_api::{Experiment, RunFile, RunUpload, Status, SubmitOptions, new_token, worker::StoredFile};
use luthier_platform::{
    ApiError, ApiResult, Caller, Idempotency, JSON_BYTES, Query, Sql, ensure_field, next_part, read_limited,
};
use luthier_protocol::{self as protocol, Checkpoints, Event, RunFolder, Summary};
use serde_json::{Value, json};

use crate::{
    State,
    create::{Draft, parse_recipe},
    files,
    lifecycle::Run,
    updates,
};

const MOST_FILES: usize = 4000;
const EVENTS_AT_A_TIME: usize = 5000;

/// Upload a local run
///
/// It keeps its status, metrics and files. One that had not finished is `paused`, and can be resumed here.
#[utoipa::path(
    params(SubmitOptions),
    request_body(content = inline(RunUpload), content_type = "multipart/form-data"),
    responses((status = 201, body = Experiment)),
)]
#[post("/api/v1/experiments/import")]
pub async fn import_run(
    state: State,
    caller: Caller,
    idempotency: Idempotency,
    options: Query<SubmitOptions>,
    mut parts: Multipart,
) -> ApiResult<HttpResponse> {
    let (prefix, mut submitted, mut blobs, mut stored) =
        (format!("runs/import-{}-", new_token()), None, Vec::new(), Vec::<StoredFile>::new());
    while let Some((field, path, part)) = next_part(&mut parts).await? {
        if field == "recipe" {
            let recipe = serde_json::from_slice::<Value>(&read_limited(part, JSON_BYTES).await?);
            submitted = Some(recipe.map_err(|error| ApiError::invalid("recipe", error))?);
            continue;
        }
        let overlaps = |a: &str, b: &str| format!("{a}/").starts_with(&format!("{b}/"));
        let is_new = |path: &String| {
            !stored.iter().any(|known| overlaps(path, &known.file.path) || overlaps(&known.file.path, path))
        };
        let path =
            path.filter(|path| field == "file" && RunFile::is_plain(path) && is_new(path) && stored.len() < MOST_FILES);
        let path = path.ok_or_else(|| {
            ApiError::invalid(&field, "expected `recipe`, or `file` with a new path in the run folder as its name")
        })?;
        let blob = state.blobs.receive(format!("{prefix}{}", blobs.len()), part).await?;
        stored.push(StoredFile {
            key: blob.key.clone(),
            file: RunFile { path, bytes: blob.bytes, hash: blob.hash.clone() },
        });
        blobs.push(blob);
    }
    let submitted = submitted.ok_or_else(|| ApiError::invalid("recipe", "missing"))?;
    let find = |path: &str| stored.iter().find(|stored| stored.file.path == path);
    ensure_field(find(RunFolder::MANIFEST).is_some(), "file", "there is no run.json, so this is not a run folder")?;
    let summary = match find(RunFolder::SUMMARY) {
        Some(StoredFile { key, file }) => {
            let text = state.blobs.read_whole(key, 0..file.bytes.min(JSON_BYTES as i64) as u64).await?;
            Some(
                serde_json::from_slice::<Summary>(&text)
                    .map_err(|error| ApiError::invalid("file", format_args!("summary.json: {error}")))?,
            )
        }
        None => None,
    };

    let request = json!([submitted, stored.iter().map(|stored| &stored.file).collect::<Vec<_>>()]);
    let fill = async |sql: &Transaction<'_>, run: &Run| {
        files::replace(sql, run, &prefix, &stored).await?;
        if let Some(events) = find(RunFolder::EVENTS) {
            replay(&state, sql, run, events).await?;
        }
        let saved_step = stored.iter().filter_map(|stored| Checkpoints::step_of(&stored.file.path)).max().unwrap_or(0);
        let run = files::note_results(sql, run, saved_step as i64, summary.as_ref()).await?;
        let (status, error) = match summary.as_ref().map(|summary| (summary.status, summary.error.clone())) {
            Some((protocol::Status::Succeeded, _)) => (Status::Succeeded, None),
            Some((protocol::Status::Failed, error)) => (Status::Failed, error),
            _ => (Status::Paused, None),
        };
        sql.run("UPDATE experiments SET error = $2 WHERE number = $1", &[&run.number(), &error]).await?;
        run.move_to(sql, status, error).await
    };
    let draft =
        Draft { recipe: parse_recipe(&submitted)?, submitted, options: options.0, parent: None, inheritance: None };
    // Dropping the blobs removes those that were not claimed, as after a refusal or a repeat.
    draft.create(&state, &caller, (&idempotency, request), fill).await
}

async fn replay(state: &State, sql: &impl Sql, run: &Run, file: &StoredFile) -> ApiResult<()> {
    let (mut lines, mut events, mut number, mut step) =
        (files::lines(state, file, 0).await?.peekable(), Vec::new(), 0, 0);
    while let Some(line) = lines.next().await.transpose()? {
        number += 1;
        let bad_line =
            |why: &dyn std::fmt::Display| ApiError::invalid("file", format_args!("events.jsonl, line {number}: {why}"));
        match serde_json::from_str(&line) {
            Ok(Event::Step { step: next, .. }) if next != step + 1 => {
                return Err(bad_line(&format_args!("step {next} follows step {step}")));
            }
            Ok(Event::Started { step: at, .. } | Event::Evaluated { step: at, .. }) if at > u32::MAX as usize => {
                return Err(bad_line(&"too many steps"));
            }
            Ok(event) => {
                if let Event::Step { step: at, .. } | Event::Started { step: at, .. } = event {
                    step = at;
                }
                events.push(event);
            }
            // A kill can cut the last line short.
            Err(error) if error.is_eof() && std::pin::Pin::new(&mut lines).peek().await.is_none() => {}
            Err(error) => return Err(bad_line(&error)),
        }
        if events.len() == EVENTS_AT_A_TIME {
            updates::ingest(sql, run.number(), &std::mem::take(&mut events)).await?;
        }
    }
    updates::ingest(sql, run.number(), &events).await
}
