//! Brings a run's model, data and stored files to this worker.

use std::{os::unix::fs::symlink, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use luthier_api::{Dataset, FileQuery, RunFile, Transfer};
use luthier_fetch::{Held, Model, Source};
use luthier_protocol::{BadInput, Checkpoints, Supervision, TrainRequest};
use luthier_recipe::DeviceChoice;
use reqwest::Method;
use tokio::{fs, task::spawn_blocking};

use crate::attempt::{Attempt, is_stale};

const HUB_TRIES: u32 = 4;

/// The request for the engine, and the cache entries that must stay while it runs.
pub async fn stage(attempt: &Attempt<'_>) -> Result<(TrainRequest, Vec<Held>)> {
    let mut recipe = luthier_recipe::from_value(attempt.assignment.recipe.clone()).bad_input()?;
    // A folder that this worker may not read may be open to another.
    let source = Source::new(&recipe.model, &attempt.worker.settings.allow_folder)?;
    let data = async {
        let mut held = Vec::new();
        for (key, source) in recipe.data.sources() {
            let dataset = attempt.assignment.datasets.iter().find(|dataset| *source == *dataset.id);
            let (entry, link) =
                dataset_file(attempt, dataset.with_context(|| format!("{key} is not a dataset")).bad_input()?).await?;
            held.push(entry);
            *source = link;
        }
        Ok(held)
    };
    let ((model, model_entry), mut held, ()) = tokio::try_join!(model(attempt, source), data, restore(attempt))?;
    held.extend(model_entry);
    let cache = attempt.worker.cache.clone();
    spawn_blocking(move || {
        cache.trim().inspect_err(|error| tracing::warn!(cause = format!("{error:#}"), "cannot trim the cache"))
    });

    recipe.model = model.pinned;
    // The engine sees no GPU but its own.
    recipe.resources.device =
        if attempt.slot.gpu_uuid.is_some() { DeviceChoice::Cuda(None) } else { DeviceChoice::Cpu };
    let supervision = Some(Supervision { device_lock: attempt.slot.lock_file()? });
    Ok((TrainRequest { recipe, base: model.folder, output: "run".into(), supervision }, held))
}

async fn model(attempt: &Attempt<'_>, source: Source) -> Result<(Model, Option<Held>)> {
    let mut tries = 0;
    loop {
        let (cache, source) = (attempt.worker.cache.clone(), source.clone());
        let (project, token) = (attempt.assignment.project.clone(), attempt.assignment.hub_token.clone());
        let mut fetch = spawn_blocking(move || cache.model(&source, &project, token.as_deref(), true));
        let fetched = match tokio::time::timeout(Duration::from_secs(2), &mut fetch).await {
            Ok(fetched) => fetched,
            Err(_) => attempt.spool.note("downloading the model").map(|()| fetch)?.await,
        };
        tries += 1;
        match fetched? {
            Err(error) if !luthier_fetch::is_transient(&error) => return Err(error).bad_input(),
            Err(error) if tries < HUB_TRIES => attempt.spool.warn(&format!("{error:#}; trying again"))?,
            result => return result,
        }
        tokio::time::sleep(Duration::from_secs(1 << tries)).await;
    }
}

/// The cache's entry, and a link to it under the dataset's own name, relative to the engine's folder.
async fn dataset_file(attempt: &Attempt<'_>, dataset: &Dataset) -> Result<(Held, PathBuf)> {
    let entry = attempt.worker.cache.hold("datasets", &dataset.hash)?;
    let content = entry.folder.join("content");
    if !content.exists() {
        let aside = tempfile::NamedTempFile::new_in(&entry.folder)?;
        let request = attempt.client.request(Method::GET, &["attempt", "datasets", &dataset.id]);
        attempt.client.download(request, aside.path(), dataset.bytes, &dataset.hash, &quietly()).await?;
        fs::File::open(aside.path()).await?.sync_all().await?;
        aside.persist(&content)?;
    }
    let link: PathBuf = ["data", &dataset.id, &dataset.name].iter().collect();
    if !attempt.folder.join(&link).exists() {
        fs::create_dir_all(attempt.folder.join("data").join(&dataset.id)).await?;
        symlink(content, attempt.folder.join(&link))?;
    }
    Ok((entry, link))
}

/// What the engine needs of the run folder. It writes the results anew.
async fn restore(attempt: &Attempt<'_>) -> Result<()> {
    for stored in &attempt.assignment.files {
        let RunFile { path, bytes, hash } = &stored.file;
        let is_checkpoint = Checkpoints::step_of(path).is_some();
        if !RunFile::is_plain(path) || !RunFile::is_state(path) {
            continue;
        }
        let target = attempt.run_folder().path().join(path);
        fs::create_dir_all(target.parent().unwrap_or(&target)).await?;
        let request =
            attempt.client.request(Method::GET, &["attempt", "file"]).query(&FileQuery { path: path.clone() });
        match attempt.client.download(request, &target, *bytes, hash, &quietly()).await {
            Ok(()) => attempt.uploader.know(&target, stored)?,
            // The store lost or damaged it. The engine finds that too, and falls back on the checkpoint before.
            Err(error) if is_checkpoint && !is_stale(&error) && !error.is::<std::io::Error>() => {
                attempt.spool.warn(&format!("cannot fetch {path}: {error}"))?;
            }
            Err(error) => return Err(error.context(format!("cannot fetch {path}"))),
        }
    }
    Ok(())
}

pub fn quietly() -> Transfer {
    Arc::new(drop)
}
