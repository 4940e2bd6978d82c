//! Stores snapshots. One is being sent and at most one waits: a newer one takes the waiting one's place.

use std::{cell::RefCell, collections::HashMap, path::Path, time::Duration};

use anyhow::{Result, ensure};
use luthier_api::{
    Client, FileQuery, hash_file,
    worker::{Commit, Ending, Folder, StoredFile},
};
use luthier_protocol::Failure;
use reqwest::Method;
use tokio::sync::Notify;

use crate::{
    attempt::{Attempt, is_stale},
    snapshot::{Snapshot, Version},
    staging::quietly,
};

/// Failures in a row, other than outages, that end the attempt.
const MOST_REFUSALS: u32 = 5;

#[derive(Default)]
pub struct Uploader {
    waiting: RefCell<Option<Snapshot>>,
    ending: RefCell<Option<Ending>>,
    news: Notify,
    /// Files that the service has.
    known: RefCell<HashMap<Version, StoredFile>>,
}

impl Uploader {
    pub fn know(&self, file: &Path, stored: &StoredFile) -> Result<()> {
        self.known.borrow_mut().insert(Version::of(file, &stored.file.path)?, stored.clone());
        Ok(())
    }

    pub fn offer(&self, snapshot: Snapshot) {
        self.waiting.replace(Some(snapshot));
        self.news.notify_one();
    }

    /// The ending is committed together with the last snapshot.
    pub fn finish(&self, snapshot: Option<Snapshot>, ending: Ending) {
        snapshot.into_iter().for_each(|snapshot| self.offer(snapshot));
        self.ending.replace(Some(ending));
        self.news.notify_one();
    }

    /// Returns once the ending is committed.
    pub async fn work(&self, attempt: &Attempt<'_>) -> Result<()> {
        let (mut snapshot, mut failures, mut refusals) = (None, 0, 0);
        loop {
            snapshot = self.waiting.take().or(snapshot);
            let ending = self.ending.borrow().clone();
            if snapshot.is_none() && ending.is_none() {
                self.news.notified().await;
                continue;
            }
            match self.store(attempt, snapshot.as_ref(), ending.clone()).await {
                Ok(()) if ending.is_some() => return Ok(()),
                Ok(()) => (snapshot, failures, refusals) = (None, 0, 0),
                Err(error) if is_stale(&error) => return Err(error),
                Err(error) => {
                    (failures, refusals) = (failures + 1, refusals + u32::from(!Client::is_outage(&error)));
                    if refusals == MOST_REFUSALS {
                        let failure = Failure::from(&error.context("cannot store the run's files"));
                        return self.store(attempt, None, Some(Ending::Failed(failure))).await;
                    }
                    if !Client::is_outage(&error) {
                        // An upload may have expired.
                        self.known.borrow_mut().clear();
                    }
                    if failures == 1 {
                        attempt.spool.warn(&format!("a checkpoint is waiting on the worker: {error:#}"))?;
                    }
                    tokio::time::sleep(Duration::from_millis(250) * failures.min(8)).await;
                }
            }
        }
    }

    async fn store(&self, attempt: &Attempt<'_>, snapshot: Option<&Snapshot>, ending: Option<Ending>) -> Result<()> {
        let mut folder = None;
        if let Some(snapshot) = snapshot {
            let mut files = Vec::new();
            for (index, version) in snapshot.files.iter().enumerate() {
                files.push(self.upload(&attempt.client, &snapshot.link(index), version).await?);
            }
            folder = Some(Folder { files, recipe: snapshot.recipe.clone(), summary: snapshot.summary.clone() });
        }
        // A run resumes after its checkpoint, so the steps before it must be stored first.
        attempt.spool.flush().await;
        attempt.client.post::<()>(&["attempt", "commit"], &Commit { folder, ending }).await?;
        self.known.borrow_mut().retain(|version, _| snapshot.is_some_and(|snapshot| snapshot.files.contains(version)));
        Ok(())
    }

    async fn upload(&self, client: &Client, link: &Path, version: &Version) -> Result<StoredFile> {
        if let Some(stored) = self.known.borrow().get(version) {
            return Ok(stored.clone());
        }
        let request =
            client.request(Method::PUT, &["attempt", "blob"]).query(&FileQuery { path: version.path.clone() });
        let request = request.header("content-type", "application/octet-stream").body(Client::file_body(
            link,
            version.bytes,
            quietly(),
        ));
        let stored: StoredFile = client.exchange(request).await?;
        ensure!(stored.file.hash == hash_file(link, version.bytes).await?, "{} changed on its way", version.path);
        self.known.borrow_mut().insert(version.clone(), stored.clone());
        Ok(stored)
    }
}
