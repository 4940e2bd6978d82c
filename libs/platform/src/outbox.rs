//! CloudEvents. Each is stored with the change that it tells of, and published from there at least once.

use std::time::{Duration, Instant};

use anyhow::Result;
use async_nats::{
    HeaderMap,
    jetstream::stream::{Config, Stream},
};
use luthier_api::{CloudEvent, EVENT_TYPES, new_id};
use serde_json::{Value, json};
use tokio_postgres::types::Json;

use crate::{ApiResult, Backend, Bus, Sql};

/// The topic to wake after committing an event.
pub const TOPIC: &str = "outbox";
const KEPT: Duration = Duration::from_secs(7 * 24 * 3600);
const BATCH: i64 = 500;

/// `kind` is as in `experiment.succeeded`, and `id` is the resource's.
pub async fn record(sql: &impl Sql, project: &str, kind: &str, id: &str, mut data: Value) -> ApiResult<()> {
    data["id"] = id.into();
    let event = CloudEvent {
        specversion: "1.0".into(),
        id: new_id("evt"),
        source: format!("/luthier/projects/{project}"),
        kind: format!("luthier.{kind}"),
        subject: id.into(),
        time: jiff::Timestamp::now(),
        project: project.into(),
        data,
    };
    assert!(EVENT_TYPES.contains(&event.kind.as_str()), "{kind} is not a documented event");
    sql.run("INSERT INTO outbox (event) VALUES ($1)", &[&Json(event)]).await.map(drop)
}

/// The stream of all events, made if it is missing.
pub async fn stream(bus: &Bus) -> Result<Stream> {
    anyhow::ensure!(bus.is_connected(), "NATS is not connected");
    let config = Config {
        name: "LUTHIER".into(),
        subjects: vec!["luthier.events.>".into()],
        max_age: KEPT,
        ..Config::default()
    };
    Ok(bus.jetstream().get_or_create_stream(config).await?)
}

pub(crate) async fn relay(backend: Backend) {
    let (mut watch, mut pruned, mut was_failing) = (backend.bus.watch(TOPIC), Instant::now(), false);
    loop {
        let published = publish(&backend).await;
        if let (Err(error), false) = (&published, was_failing) {
            tracing::warn!(cause = format!("{error:#}"), "events are waiting to be published");
        }
        was_failing = published.is_err();
        if pruned.elapsed().as_secs() >= 600 && prune(&backend).await.is_ok() {
            pruned = Instant::now();
        }
        if !matches!(published, Ok(BATCH)) && !watch.wait().await {
            return;
        }
    }
}

/// How many events went out.
async fn publish(Backend { database, bus, .. }: &Backend) -> Result<i64> {
    let mut client = database.client().await?;
    // Read before the stream's state, which then cannot be older than it.
    let sql = "SELECT created, last_sequence, EXISTS (SELECT FROM outbox WHERE NOT published) FROM outbox_stream";
    let known = client.rows(sql, &[]).await?.remove(0);
    let info = stream(bus).await?.cached_info().clone();
    let (created, mut last) = ((info.created.unix_timestamp_nanos() / 1000) as i64, info.state.last_sequence as i64);
    let has_lost_events = known.get::<_, i64>(0) != created || known.get::<_, i64>(1) > last;
    if !has_lost_events && !known.get::<_, bool>(2) {
        return Ok(0);
    }

    let transaction = client.transaction().await?;
    // One replica publishes at a time, which keeps the order.
    if transaction.row("SELECT FROM outbox_stream FOR UPDATE SKIP LOCKED", &[]).await?.is_none() {
        return Ok(0);
    }
    if has_lost_events {
        transaction.run("UPDATE outbox SET published = false WHERE published", &[]).await?;
    }
    let rows = transaction
        .rows("SELECT number, event FROM outbox WHERE NOT published ORDER BY number LIMIT $1", &[&BATCH])
        .await?;
    let (jetstream, mut acknowledgements) = (bus.jetstream(), Vec::new());
    for Json(event) in rows.iter().map(|row| row.get::<_, Json<CloudEvent>>(1)) {
        let mut headers = HeaderMap::new();
        headers.insert("Nats-Msg-Id", event.id.as_str());
        headers.insert("Content-Type", "application/cloudevents+json");
        let subject = format!("luthier.events.{}.{}", event.project, event.kind.trim_start_matches("luthier."));
        acknowledgements.push(jetstream.publish_with_headers(subject, headers, json!(event).to_string().into()).await?);
    }
    for acknowledgement in acknowledgements {
        last = last.max(acknowledgement.await?.sequence as i64);
    }
    let numbers: Vec<i64> = rows.iter().map(|row| row.get(0)).collect();
    transaction.run("UPDATE outbox SET published = true WHERE number = ANY($1)", &[&numbers]).await?;
    transaction.run("UPDATE outbox_stream SET created = $1, last_sequence = $2", &[&created, &last]).await?;
    transaction.commit().await?;
    Ok(numbers.len() as i64)
}

async fn prune(backend: &Backend) -> ApiResult<u64> {
    let client = backend.database.client().await?;
    client.run("DELETE FROM idempotency WHERE created_at < now() - interval '1 day'", &[]).await?;
    let sql = "DELETE FROM outbox WHERE published AND created_at < now() - make_interval(secs => $1)";
    client.run(sql, &[&KEPT.as_secs_f64()]).await
}
