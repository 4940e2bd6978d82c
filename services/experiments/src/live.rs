//! The live stream, and the log that is drawn from it.

use std::{
    fmt::Write,
    time::{Duration, Instant},
};

use actix_web::{
    HttpRequest, HttpResponse, get,
    web::{Bytes, Json, Path},
};
use futures_util::{StreamExt, stream};
use luthier_api::{LogLine, Page, PageQuery, StreamQuery, Update};
use luthier_platform::{ApiError, ApiResult, Caller, Paging, Query, Sql};

use crate::{State, lifecycle::Run};

const KEEP_ALIVE: Duration = Duration::from_secs(5);

/// Follow an experiment
///
/// Server-sent events, from its beginning. Each `update` event has an id and an `Update` as its data; rejoin with the
/// last id as `Last-Event-ID`, and none is missed. An `end` event closes the stream once the experiment is neither
/// queued nor running.
#[utoipa::path(params(StreamQuery), responses((status = 200, body = String, content_type = "text/event-stream")))]
#[get("/api/v1/experiments/{id}/events")]
pub async fn follow_experiment(
    state: State,
    caller: Caller,
    id: Path<String>,
    query: Query<StreamQuery>,
    request: HttpRequest,
) -> ApiResult<HttpResponse> {
    let last = request.headers().get("last-event-id").map(|last| last.to_str().ok().and_then(|last| last.parse().ok()));
    let last = last
        .map(|last| last.ok_or_else(|| ApiError::invalid("Last-Event-ID", "expected an event's id")))
        .transpose()?;
    let experiment = Run::find(&state.client().await?, &caller, &id).await?.number();
    let start = Some((state.backend.bus.watch(&id), state, last.or(query.0.after).unwrap_or(0)));
    let events = stream::unfold(start, move |place| async move {
        let ((mut watch, state, mut after), quiet) = (place?, Instant::now());
        loop {
            // After a failure the stream just closes, and the client rejoins.
            let text = match next_events(&state, experiment, &mut after).await.ok()? {
                None => return Some(("event: end\ndata: {}\n\n".into(), None)),
                Some(text) if !text.is_empty() => text,
                Some(_) if quiet.elapsed() >= KEEP_ALIVE => ":\n\n".into(),
                Some(_) if watch.wait().await => continue,
                Some(_) => return None,
            };
            return Some((text, Some((watch, state, after))));
        }
    });
    let events = stream::iter([":\n\n".to_owned()]).chain(events).map(|text| ApiResult::Ok(Bytes::from(text)));
    Ok(HttpResponse::Ok()
        .content_type("text/event-stream")
        .insert_header(("cache-control", "no-store"))
        .streaming(events))
}

/// `None` when there are no more and the experiment is at rest.
async fn next_events(state: &State, experiment: i64, after: &mut i64) -> ApiResult<Option<String>> {
    let client = state.client().await?;
    // Asked first: whatever brought it to rest is then among the updates.
    let active = "SELECT FROM experiments WHERE number = $1 AND status IN ('queued', 'running')";
    let is_active = client.row(active, &[&experiment]).await?.is_some();
    let select = "SELECT number, data FROM updates WHERE experiment = $1 AND number > $2 ORDER BY number LIMIT 2000";
    let mut text = String::new();
    for row in client.rows(select, &[&experiment, &*after]).await? {
        *after = row.get(0);
        let _ = write!(text, "event: update\nid: {after}\ndata: {}\n\n", row.get::<_, &str>(1));
    }
    Ok((is_active || !text.is_empty()).then_some(text))
}

/// Read an experiment's log
///
/// The oldest line first.
#[utoipa::path(params(PageQuery), responses((status = 200, body = Page<LogLine>)))]
#[get("/api/v1/experiments/{id}/logs")]
pub async fn list_logs(
    state: State,
    caller: Caller,
    id: Path<String>,
    query: Query<PageQuery>,
) -> ApiResult<Json<Page<LogLine>>> {
    let (client, paging) = (state.client().await?, Paging::<i64>::new(query.0)?);
    let run = Run::find(&client, &caller, &id).await?;
    let select = "SELECT number, time, data FROM updates WHERE experiment = $1 AND kind <> 'step' AND kind <> 'started'
        AND number > $2 ORDER BY number LIMIT $3";
    let rows = client.rows(select, &[&run.number(), &paging.after.unwrap_or(0), &paging.wanted]).await?;
    let line = |row: &tokio_postgres::Row| {
        let update: Update = serde_json::from_str(row.get(2)).map_err(anyhow::Error::from)?;
        let (level, message) = update.log_line().ok_or_else(|| anyhow::anyhow!("{update:?} has no line"))?;
        Ok(LogLine { time: row.get(1), level, message })
    };
    paging.page(rows, |row| row.get(0), line).map(Json)
}
