//! One publication: its artifact is awaited and fetched, published, and noted on its experiment.

use std::time::Duration;

use luthier_api::{Artifact, JobStatus};
use luthier_fetch::publish::Repository;
use luthier_platform::{ApiError, ApiResult, jobs::Job};
use reqwest::Method;
use serde_json::json;

use crate::{State, blame, publications::artifact};

pub async fn publish(state: &State, job: &Job) -> ApiResult<()> {
    let (id, credentials) = (job.row.get("artifact"), state.credentials(&job.owner, job.row.get("secret")).await?);
    let (name, refused) = (artifact(state, &job.owner, id).await?.name, |error| blame("", &credentials, error));
    let mut repository =
        Repository::choose(credentials.clone(), job.row.get("repository"), &name, job.row.get("private"))
            .await
            .map_err(refused)?;

    let Artifact { files, request, .. } = built(state, job, id).await?;
    let (scratch, xet) = (state.cache.scratch(&job.token)?, state.cache.hold("xet", &job.owner.project)?);
    let client = state.artifacts.client(&job.owner)?;
    job.meter.begin("fetching the artifact", files.iter().map(|file| file.bytes as u64).sum());
    for file in &files {
        let fetched = client.download_into(&["artifacts", id, "file"], file, scratch.folder(), &job.meter).await;
        fetched.map_err(|error| ApiError::of_call("", error))?;
    }
    repository.xet_cache = Some(xet.folder.clone());
    let published =
        luthier_exports::publish(&repository, scratch.folder(), request.kind, &job.meter).await.map_err(refused)?;

    if let Some(experiment) = request.experiment.filter(|_| published.usage.is_some()) {
        let path = format!("/internal/experiments/{experiment}/published");
        state.experiments.call(Method::PUT, &path, Some(&job.owner), |call| call.json(&published)).await?;
    }
    let mut client = state.client().await?;
    let transaction = client.transaction().await?;
    job.set(&transaction, "published = $3", &[&json!(published)]).await?;
    job.end(transaction, None).await
}

async fn built(state: &State, job: &Job, id: &str) -> ApiResult<Artifact> {
    job.meter.begin("waiting for the artifact", 0);
    loop {
        let artifact = artifact(state, &job.owner, id).await?;
        match artifact.status {
            JobStatus::Ready => return Ok(artifact),
            JobStatus::Working => tokio::time::sleep(Duration::from_millis(200)).await,
            status => {
                return Err(ApiError::invalid("", artifact.error.unwrap_or(format!("its artifact was {status}"))));
            }
        }
    }
}
