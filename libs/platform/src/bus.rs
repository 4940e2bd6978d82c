//! NATS, and wake-up calls between replicas. A lost call costs a second, since whoever waits also looks by itself.

use std::{sync::Arc, time::Duration};

use actix_web::rt::spawn;
use anyhow::{Context, Result};
use async_nats::{Client, ConnectOptions, ServerAddr, connection::State, jetstream};
use futures_util::{FutureExt, StreamExt};
use percent_encoding::percent_decode_str;
use tokio::{sync::broadcast, time::timeout};

use crate::server::STOPPING;

const LONGEST_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Bus {
    client: Client,
    subject: String,
    wakes: broadcast::Sender<Arc<str>>,
}

impl Bus {
    /// Returns at once, and connects whenever a server is there.
    pub(crate) async fn connect(urls: &str, service: &str, tls: rustls::ClientConfig) -> Result<Self> {
        let servers: Result<Vec<ServerAddr>, _> = urls.split(',').map(str::parse).collect();
        let servers = servers.ok().context("cannot read the NATS URL")?;
        let mut options = ConnectOptions::new()
            .name(format!("luthier-{service}"))
            .tls_client_config(tls)
            .no_echo()
            .retry_on_initial_connect()
            .reconnect_delay_callback(|tries| Duration::from_millis(50 * tries.min(40) as u64))
            .event_callback(|event| async move { tracing::info!(%event, "NATS") });
        if !servers.iter().any(ServerAddr::tls_required) {
            options = options.tls_optional();
        }
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        options = match (servers[0].username().map(decode), servers[0].password().map(decode)) {
            (Some(user), Some(password)) => options.user_and_password(user, password),
            (Some(token), None) => options.token(token),
            _ => options,
        };
        let (client, subject) = (options.connect(servers).await?, format!("luthier.wake.{service}"));
        let bus = Self { client, subject, wakes: broadcast::Sender::new(1024) };
        let (mut messages, wakes) = (bus.client.subscribe(bus.subject.clone()).await?, bus.wakes.clone());
        spawn(async move {
            while let Some(message) = messages.next().await {
                let _ = wakes.send(String::from_utf8_lossy(&message.payload).into());
            }
        });
        Ok(bus)
    }

    pub fn is_connected(&self) -> bool {
        self.client.connection_state() == State::Connected
    }

    pub fn jetstream(&self) -> jetstream::Context {
        jetstream::new(self.client.clone())
    }

    /// Wakes whoever watches `topic`, in every replica of this service. Call it after the commit.
    pub fn wake(&self, topic: &str) {
        let _ = self.wakes.send(topic.into());
        if self.is_connected() {
            self.client.publish(self.subject.clone(), topic.to_owned().into()).now_or_never();
        }
    }

    /// Call it before looking at the database, so that no change falls between the look and the wait.
    pub fn watch(&self, topic: &str) -> Watch {
        Watch { topic: topic.into(), wakes: self.wakes.subscribe() }
    }
}

pub struct Watch {
    topic: String,
    wakes: broadcast::Receiver<Arc<str>>,
}

impl Watch {
    /// Returns when it is time to look again, or with `false` when the service is stopping.
    pub async fn wait(&mut self) -> bool {
        let woken = async { while self.wakes.recv().await.is_ok_and(|topic| *topic != self.topic) {} };
        let waited = STOPPING.run_until_cancelled(timeout(LONGEST_WAIT, woken)).await;
        // The coming look covers every call so far.
        self.wakes = self.wakes.resubscribe();
        waited.is_some()
    }
}
