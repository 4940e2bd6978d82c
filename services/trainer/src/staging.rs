//! Brings a run's model, data and stored files to this worker.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use luthier_api::{Content, ContentQuery, DatasetFile, FileQuery, RunFile, Transfer};
use luthier_fetch::{Need, ServerModels, Source, Whole};
use luthier_protocol::{BadInput, Checkpoints, Held, Supervision, TrainRequest};
use luthier_recipe::{Data, DeviceChoice, Recipe};
use luthier_tables::{Input, Inputs};
use reqwest::Method;
use tokio::{fs, task::spawn_blocking};

use crate::attempt::{Attempt, is_stale};

const HUB_TRIES: u32 = 4;

/// The request for the engine, and the cache entries that must stay while it runs.
pub async fn stage(attempt: &Attempt<'_>) -> Result<(TrainRequest, Vec<Held>)> {
    let mut recipe = luthier_recipe::from_value(attempt.assignment.recipe.clone()).bad_input()?;
    // A folder that this worker may not read may be open to another.
    recipe.model.reference().map(|name| Source::new(name, &attempt.worker.settings.allow_folder)).transpose()?;
    let model = async { restore(attempt).await.map(|()| model(attempt, &recipe))?.await };
    let ((model, model_entries), (inputs, mut held)) = tokio::try_join!(model, inputs(attempt, &recipe.data))?;
    held.extend(model_entries);
    let cache = attempt.worker.cache.clone();
    spawn_blocking(move || {
        cache.trim().inspect_err(|error| tracing::warn!(cause = format!("{error:#}"), "cannot trim the cache"))
    });

    let (model, base_name) = Whole::settle(model, &mut recipe);
    // The engine sees no GPU but its own.
    recipe.resources.device =
        if attempt.slot.gpu_uuid.is_some() { DeviceChoice::Cuda(None) } else { DeviceChoice::Cpu };
    let supervision = Some(Supervision { device_lock: attempt.slot.lock_file()? });
    Ok((
        TrainRequest {
            recipe,
            model,
            base_name,
            grid_intensity: attempt.worker.settings.grid_intensity,
            inputs,
            cache: attempt.worker.cache.clone(),
            output: "run".into(),
            supervision,
        },
        held,
    ))
}

async fn model(attempt: &Attempt<'_>, recipe: &Recipe) -> Result<(Option<Whole>, Vec<Held>)> {
    let (worker, run, mut tries) = (attempt.worker, attempt.run_folder(), 0);
    loop {
        let mut models =
            ServerModels::new(&worker.cache, &worker.settings.allow_folder, attempt.client.within("attempt"), None);
        let mut fetch =
            std::pin::pin!(async { Ok((models.of_recipe(recipe, &run, Need::Weights).await?, models.into_held())) });
        let fetched = match tokio::time::timeout(Duration::from_secs(2), &mut fetch).await {
            Ok(fetched) => fetched,
            Err(_) => attempt.spool.note("downloading the model").map(|()| fetch)?.await,
        };
        tries += 1;
        match fetched {
            Err(error) if is_stale(&error) => return Err(error),
            Err(error) if !luthier_fetch::is_transient(&error) => return Err(error).bad_input(),
            Err(error) if tries < HUB_TRIES => attempt.spool.warn(&format!("{error:#}; trying again"))?,
            result => return result,
        }
        tokio::time::sleep(Duration::from_secs(1 << tries)).await;
    }
}

async fn inputs(attempt: &Attempt<'_>, data: &Data) -> Result<(Inputs, Vec<Held>)> {
    let (mut inputs, mut held) = (Inputs::default(), Vec::new());
    for (key, place) in data.places() {
        let found = place.dataset_id().and_then(|id| attempt.assignment.datasets.get_key_value(id));
        let (id, files) = found.with_context(|| format!("{key} is not a dataset")).bad_input()?;
        let entry = attempt.worker.cache.hold("datasets", id)?;
        let path = |content: &Content| entry.folder.join(&content.hash);
        let input =
            Input::new(files.iter().map(|file| file.at(path)).collect(), &place, &data.reading, key != "data.train")
                .bad_input()?;
        let wanted = files.iter().filter(|file| file.split == input.files[0].split).flat_map(DatasetFile::contents);
        for content in wanted.filter(|content| !path(content).exists()) {
            let aside = tempfile::NamedTempFile::new_in(&entry.folder)?;
            let request = attempt
                .client
                .request(Method::GET, &["attempt", "datasets", id])
                .query(&ContentQuery { hash: Some(content.hash.clone()) });
            attempt.client.download(request, aside.path(), content.bytes, &content.hash, &quietly()).await?;
            fs::File::open(aside.path()).await?.sync_all().await?;
            // Another run may be reading the copy that it made meanwhile.
            let _ = aside.persist_noclobber(path(content));
        }
        inputs.push(key, input);
        held.push(entry);
    }
    Ok((inputs, held))
}

/// What the engine needs of the run folder. It writes the results anew.
async fn restore(attempt: &Attempt<'_>) -> Result<()> {
    let mut damaged = BTreeSet::new();
    for stored in &attempt.assignment.files {
        let RunFile { path, bytes, hash } = &stored.file;
        let step = Checkpoints::step_of(path);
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
            Err(error) if step.is_some() && !is_stale(&error) && !error.is::<std::io::Error>() => {
                attempt.spool.warn(&format!("cannot fetch {path}: {error}"))?;
                damaged.extend(step);
            }
            Err(error) => return Err(error.context(format!("cannot fetch {path}"))),
        }
    }
    // Starting over would replace checkpoints that may yet come back.
    let mut steps = attempt.assignment.files.iter().filter_map(|stored| Checkpoints::step_of(&stored.file.path));
    ensure!(
        damaged.is_empty() || steps.any(|step| !damaged.contains(&step)),
        "the blob store gives none of its checkpoints whole; repair that and retry, or clone it to start over"
    );
    Ok(())
}

pub fn quietly() -> Transfer {
    Arc::new(drop)
}
