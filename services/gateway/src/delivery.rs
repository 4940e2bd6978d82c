//! Events from NATS become deliveries in Postgres, which are signed and posted until they are accepted.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use async_nats::jetstream::consumer::pull;
use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::StreamExt;
use luthier_api::{CloudEvent, DeliveryStatus};
use luthier_platform::{
    Backend, Sql,
    chores::{self, Chore},
    outbox,
};

use crate::Gateway;

const DELIVER: &str = "deliver";
const FORGET: &str = "forget delivery";
/// With pauses that double up to an hour, about a day.
const MOST_ATTEMPTS: i32 = 36;
/// Longer than an event can be published again, so that it is known for a repeat.
const REMEMBERED: Duration = Duration::from_secs(14 * 24 * 3600);

pub fn signing_key(backend: &Backend, webhook: &str) -> [u8; 32] {
    backend.secret.derive(&[b"webhook", webhook.as_bytes()]).into()
}

pub async fn collect(backend: Backend) {
    loop {
        if let Err(error) = collect_until_quiet(&backend).await {
            tracing::debug!(cause = format!("{error:#}"), "cannot read events");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

/// The consumer is looked up anew each time, because NATS may have been wiped.
async fn collect_until_quiet(backend: &Backend) -> Result<()> {
    let config = pull::Config {
        durable_name: Some("webhooks".into()),
        ack_wait: Duration::from_secs(10),
        ..pull::Config::default()
    };
    let consumer = outbox::stream(&backend.bus).await?.get_or_create_consumer("webhooks", config).await?;
    let mut messages = consumer.batch().max_messages(200).expires(Duration::from_secs(3)).messages().await?;
    while let Some(message) = messages.next().await.transpose().map_err(|error| anyhow!(error))? {
        if let Ok(event) = serde_json::from_slice::<CloudEvent>(&message.payload) {
            enqueue(backend, &event).await?;
        }
        message.ack().await.map_err(|error| anyhow!(error))?;
    }
    Ok(())
}

async fn enqueue(backend: &Backend, event: &CloudEvent) -> Result<()> {
    let mut client = backend.database.client().await?;
    let transaction = client.transaction().await?;
    let insert = "INSERT INTO deliveries (webhook, event_id, event_type, body) SELECT id, $1, $2, $3 FROM webhooks
        WHERE project = $4 AND created_at <= $5 AND (events = '{}' OR $2 = ANY(events)) FOR KEY SHARE
        ON CONFLICT DO NOTHING RETURNING number::text";
    let rows = transaction
        .rows(insert, &[&event.id, &event.kind, &serde_json::to_string(event)?, &event.project, &event.time])
        .await?;
    let numbers: Vec<&str> = rows.iter().map(|row| row.get(0)).collect();
    if !numbers.is_empty() {
        chores::schedule(&transaction, DELIVER, &numbers, Duration::ZERO).await?;
        chores::schedule(&transaction, FORGET, &numbers, REMEMBERED).await?;
        transaction.commit().await?;
        backend.bus.wake(chores::TOPIC);
    }
    Ok(())
}

pub async fn perform(gateway: &Gateway, chore: &Chore) -> Result<()> {
    let (database, number) = (&gateway.backend.database, chore.subject.parse::<i64>()?);
    if chore.kind == FORGET {
        return Ok(database
            .client()
            .await?
            .run("DELETE FROM deliveries WHERE number = $1", &[&number])
            .await
            .map(drop)?);
    }
    let find = "SELECT id, url, event_id, body FROM deliveries JOIN webhooks ON id = webhook
        WHERE deliveries.number = $1 AND status = 'pending'";
    let Some(row) = database.client().await?.row(find, &[&number]).await? else { return Ok(()) };
    let outcome = post(gateway, row.get(0), row.get(1), row.get(2), row.get(3)).await;
    let status = match outcome {
        Ok(()) => DeliveryStatus::Delivered,
        Err(_) if chore.attempt >= MOST_ATTEMPTS => DeliveryStatus::Failed,
        Err(_) => DeliveryStatus::Pending,
    };
    let error = outcome.as_ref().err().map(|error| error.root_cause().to_string());
    let record = "UPDATE deliveries SET status = $2, attempts = $3, error = $4 WHERE number = $1";
    database.client().await?.run(record, &[&number, &status.as_str(), &chore.attempt, &error]).await?;
    if status == DeliveryStatus::Pending { outcome } else { Ok(()) }
}

/// Signed as Standard Webhooks describes.
async fn post(gateway: &Gateway, webhook: &str, url: &str, id: &str, body: &str) -> Result<()> {
    let (time, key) = (
        jiff::Timestamp::now().as_second(),
        hmac::Key::new(hmac::HMAC_SHA256, &signing_key(&gateway.backend, webhook)),
    );
    let signature = BASE64_STANDARD.encode(hmac::sign(&key, format!("{id}.{time}.{body}").as_bytes()));
    let request =
        gateway.network.post(url)?.header("content-type", "application/cloudevents+json").body(body.to_owned());
    let request = request
        .header("webhook-id", id)
        .header("webhook-timestamp", time)
        .header("webhook-signature", format!("v1,{signature}"));
    // The address may hold a token, and the error is logged.
    let status = request.send().await.map_err(reqwest::Error::without_url)?.status();
    ensure!(status.is_success(), "the receiver answered {status}");
    Ok(())
}
