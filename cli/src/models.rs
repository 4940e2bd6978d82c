//! What a model's name stands for: a run, an adapter, a Transformers folder or a Hub id.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use luthier_fetch::Model;
use luthier_protocol::{ModelFolders, RunFolder, Status};
use luthier_weights::AdapterConfig;

use crate::progress::{download_display, log};

/// A model to start training from.
pub fn find_base(name: &str) -> Result<Model> {
    let folder = trained_folder(Path::new(name))?;
    ensure!(
        AdapterConfig::read(&folder)?.is_none(),
        "{name} is a LoRA adapter; to train on from it, first write it out with `luthier export --format merged`"
    );
    luthier_fetch::find(&folder.to_string_lossy(), download_display())
}

/// The folder with a model's config and tokenizer. Its weights are not downloaded.
pub fn find_tokenizer(name: &str) -> Result<PathBuf> {
    match Path::new(name).is_dir() {
        true => Ok(find(name.as_ref())?.base),
        false => luthier_fetch::find_without_weights(name),
    }
}

/// A model to run or export, with its base model where it is an adapter.
pub fn find(name: &Path) -> Result<ModelFolders> {
    let folder = trained_folder(name)?;
    let Some(config) = AdapterConfig::read(&folder)? else {
        return Ok(ModelFolders {
            base: luthier_fetch::find(&folder.to_string_lossy(), download_display())?.folder,
            adapter: None,
        });
    };
    let base_name =
        config.base_model_name_or_path + &config.revision.map(|revision| format!("@{revision}")).unwrap_or_default();
    let hint = if config.base_hash.is_some() {
        " (if it has moved, repeat the train command with the new folder)"
    } else {
        ""
    };
    let base = luthier_fetch::find(&base_name, download_display());
    let base = base.with_context(|| format!("the base model of {}{hint}", name.display()))?.folder;
    Ok(ModelFolders { base, adapter: Some(folder) })
}

/// A run's `model/`; any other name as it is.
pub fn trained_folder(name: &Path) -> Result<PathBuf> {
    let run = RunFolder::new(name);
    if run.manifest()?.is_none() {
        return Ok(name.into());
    }
    let summary = run.summary()?;
    let state = match summary.as_ref().map(|summary| (summary.status, &summary.error)) {
        Some((Status::Succeeded, _)) => return Ok(run.model()),
        Some((_, Some(error))) => format!("the run in {} failed ({error})", name.display()),
        _ => format!("the run in {} has not finished", name.display()),
    };
    ensure!(
        run.model().exists(),
        "{state}, and has no model yet; a run writes one when it ends or is paused with Ctrl-C"
    );
    log(&format!("warning: {state}; using the model that it last wrote"));
    Ok(run.model())
}
