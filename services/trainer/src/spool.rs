//! Events wait in a file, for as long as an outage lasts, until the service has stored them.

use std::{cell::Cell, fs::File, io::BufRead, os::unix::fs::FileExt, path::Path, time::Duration};

use anyhow::{Context, Result};
use luthier_api::worker::{Claim, Orders, Report};
use luthier_protocol::Event;
use reqwest::Method;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use crate::attempt::{Attempt, is_stale};

const BATCH_BYTES: u64 = 256 << 10;
const LONGEST_MESSAGE: usize = 16 << 10;
/// Events that come faster than this travel together.
const GATHERING: Duration = Duration::from_millis(200);
/// With the gathering, the lease is renewed every second.
const IDLE: Duration = Duration::from_millis(800);
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Spool {
    file: File,
    /// In bytes, as is `stored`.
    written: Cell<u64>,
    stored: watch::Sender<u64>,
    news: Notify,
}

impl Spool {
    pub fn new(folder: &Path) -> Result<Self> {
        Ok(Self {
            file: tempfile::tempfile_in(folder)?,
            written: 0.into(),
            stored: watch::Sender::new(0),
            news: Notify::new(),
        })
    }

    pub fn push(&self, mut event: Event) -> Result<()> {
        if let Event::Note { message } | Event::Warning { message } = &mut event {
            message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
        }
        let line = serde_json::to_string(&event)? + "\n";
        self.file
            .write_all_at(line.as_bytes(), self.written.get())
            .context("the worker cannot keep the run's events")?;
        self.written.set(self.written.get() + line.len() as u64);
        self.news.notify_one();
        Ok(())
    }

    pub fn note(&self, message: &str) -> Result<()> {
        self.push(Event::Note { message: message.into() })
    }

    pub fn warn(&self, message: &str) -> Result<()> {
        self.push(Event::Warning { message: message.into() })
    }

    /// Waits until the service has every event so far.
    pub async fn flush(&self) {
        let written = self.written.get();
        let _ = self.stored.subscribe().wait_for(|&stored| stored >= written).await;
    }

    /// Sends events and renews the lease. It returns only when the run is this attempt's no more.
    pub async fn report(&self, attempt: &Attempt<'_>, claim: &Claim) -> Result<()> {
        let mut first = 0;
        loop {
            let start = *self.stored.borrow();
            let mut bytes = vec![0; BATCH_BYTES.min(self.written.get() - start) as usize];
            self.file.read_exact_at(&mut bytes, start)?;
            let is_behind = bytes.len() as u64 == BATCH_BYTES;
            bytes.truncate(bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1));
            let events = bytes.lines().map(|line| Event::parse(&line?)).collect::<Result<_>>()?;
            let (report, client) = (Report { first, events, claim: claim.clone() }, &attempt.client);
            let request = || client.request(Method::POST, &["attempt", "report"]).json(&report).timeout(PATIENCE);
            let sent = client.persist(async || attempt.worker.note_contact(client.exchange(request()).await)).await;
            let orders: Orders = match sent {
                // Whatever else is wrong may pass, and if it does not, the lease runs out.
                Err(error) if !is_stale(&error) => {
                    tracing::warn!(cause = format!("{error:#}"), "a report was refused");
                    sleep(GATHERING + IDLE).await;
                    continue;
                }
                sent => sent?,
            };
            if orders.stop {
                attempt.stop.cancel();
            }
            first += report.events.len() as i64;
            self.stored.send_replace(start + bytes.len() as u64);
            if !is_behind {
                sleep(GATHERING).await;
                let _ = timeout(IDLE, self.news.notified()).await;
            }
        }
    }
}
