//! What a model's name stands for: a run, an adapter, a Transformers folder or a Hub id.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use luthier_fetch::Model;
use luthier_protocol::{ModelFolders, RunFolder};
use luthier_weights::{AdapterConfig, BaseModel};

use crate::progress::download_display;

/// A model to start training from.
pub fn find_base(name: &str) -> Result<Model> {
    let folder = trained_folder(Path::new(name))?;
    ensure!(
        AdapterConfig::read(&folder)?.is_none(),
        "{name} is a LoRA adapter; to train on from it, first write it out with `luthier export --format merged`"
    );
    luthier_fetch::find(&folder.to_string_lossy(), download_display())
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
    let base = luthier_fetch::find(&base_name, download_display())
        .with_context(|| format!("the base model of {}", name.display()))?
        .folder;
    if let Some(expected) = RunFolder::new(name).manifest()?.and_then(|manifest| manifest.base_hash) {
        ensure!(
            BaseModel::open(&base)?.hash()? == expected,
            "the base model in {base_name} has changed since {} was trained on it",
            name.display()
        );
    }
    Ok(ModelFolders { base, adapter: Some(folder) })
}

/// A run's `model/`; any other name as it is.
pub fn trained_folder(name: &Path) -> Result<PathBuf> {
    let run = RunFolder::new(name);
    if run.manifest()?.is_none() {
        return Ok(name.into());
    }
    ensure!(
        run.model().exists(),
        "the run in {} has not finished; the `luthier train` command that began it resumes it",
        name.display()
    );
    Ok(run.model())
}
