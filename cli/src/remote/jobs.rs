//! Waiting for an artifact, a base model or a publication.

use std::time::Duration;

use anyhow::{Result, anyhow};
use luthier_api::{Artifact, BaseModel, Client, JobStatus, Publication};
use luthier_protocol::{BadInput, JobProgress};
use serde::de::DeserializeOwned;

use super::size;
use crate::progress::{JobDisplay, clear, log};

pub trait Job: DeserializeOwned {
    /// Its id, status, progress and error.
    fn state(&self) -> (&str, JobStatus, &Option<JobProgress>, &Option<String>);
}

macro_rules! jobs {
    ($($name:ty),+) => {$(
        impl Job for $name {
            fn state(&self) -> (&str, JobStatus, &Option<JobProgress>, &Option<String>) {
                (&self.id, self.status, &self.progress, &self.error)
            }
        }
    )+};
}
jobs!(Artifact, BaseModel, Publication);

/// Any end but `ready` is an error.
pub async fn wait<T: Job>(client: &Client, resource: &str, mut job: T) -> Result<T> {
    let mut display = JobDisplay::default();
    clear();
    if let (id, JobStatus::Working, ..) = job.state() {
        log(&format!("Waiting for {id}, which goes on if you stop this; `luthier {resource} show` follows it"));
    }
    loop {
        match job.state() {
            (_, JobStatus::Ready, ..) => return Ok(job),
            (id, JobStatus::Working, progress, _) => {
                display.show(progress.clone());
                tokio::time::sleep(Duration::from_millis(200)).await;
                job = client.get(&[resource, id], &()).await?;
            }
            (_, _, _, Some(error)) => return Err(anyhow!("{error}")).bad_input(),
            (id, status, ..) => return Err(anyhow!("{id} was {status}")),
        }
    }
}

pub fn status(job: &impl Job) -> String {
    match job.state() {
        (_, status, _, Some(error)) => format!("{status}: {error}"),
        (_, _, Some(JobProgress { stage, bytes, total_bytes: Some(total) }), _) => {
            format!("{stage}: {} of {}", size(*bytes as i64), size(*total as i64))
        }
        (_, _, Some(JobProgress { stage, .. }), _) if !stage.is_empty() => stage.clone(),
        (_, status, ..) => status.to_string(),
    }
}
