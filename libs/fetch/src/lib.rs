//! Finds a model: in a folder, in the standard Hugging Face cache, or on the Hub. `data` fetches datasets, and
//! `publish` sends to the Hub.

pub mod data;
mod hub;
pub mod network;
pub mod publish;
mod server;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use luthier_protocol::ModelFolders;
use luthier_recipe::Recipe;
use luthier_weights::AdapterConfig;

pub use hub::{Access, Download, commit_of, fetch_commit, is_transient};
pub use luthier_api::Need;
pub use network::Network;
pub use server::{ServerModels, Source, allowed_path};

pub struct Model {
    pub folder: PathBuf,
    /// Always names these same files: an absolute path, or `ID@COMMIT`.
    pub pinned: String,
}

/// `reference` is a folder, or a Hub id with an optional `@REVISION`.
pub fn find(reference: &str, need: Need, on_download: impl Fn(Download) + Send + Sync + 'static) -> Result<Model> {
    let path = Path::new(reference);
    if path.is_dir() {
        let folder = path.canonicalize()?;
        return Ok(Model { pinned: folder.to_string_lossy().into_owned(), folder });
    }
    let (id, revision) = hub_id(reference)?;
    let (folder, commit) = hub::fetch(id, revision, need, on_download)?;
    Ok(Model { folder, pinned: format!("{id}@{commit}") })
}

/// A model with all that it needs.
pub struct Whole {
    pub folders: ModelFolders,
    /// As [`Model::pinned`], for the model itself and for its base model, which differ where it is an adapter.
    pub pinned: String,
    pub base_name: String,
}

impl Whole {
    /// Its lasting name, if it is an adapter.
    pub fn adapter_name(&self) -> Option<String> {
        self.folders.adapter.as_ref().map(|_| self.pinned.clone())
    }

    /// Pins the recipe to what was `found` for it. Gives the folders and the base model's name, as the engine takes them.
    pub fn settle(found: Option<Self>, recipe: &mut Recipe) -> (Option<ModelFolders>, String) {
        let Some(Self { folders, pinned, base_name }) = found else { return (None, String::new()) };
        if recipe.earlier_experiment().is_none() {
            recipe.model.pin(&pinned);
        }
        (Some(folders), if recipe.model.described().is_some() { String::new() } else { base_name })
    }
}

impl Model {
    /// For an adapter, what to find as its base model.
    pub fn base_reference(&self) -> Result<Option<String>> {
        let config = AdapterConfig::read(&self.folder)?;
        config
            .map(|config| config.base_reference(&self.folder))
            .transpose()
            .with_context(|| format!("the base model of {}", self.pinned))
    }

    /// `base` is what became of the search for [`Self::base_reference`].
    pub fn with_base(self, base: Option<Result<Model>>) -> Result<Whole> {
        let Self { folder, pinned } = self;
        let Some(base) = base else { return Ok(Whole { folders: folder.into(), base_name: pinned.clone(), pinned }) };
        let is_in_folder = AdapterConfig::read(&folder)?.is_some_and(|config| config.extras.base_hash.is_some());
        let hint = if is_in_folder { " (if it has moved, repeat the train command with the new folder)" } else { "" };
        let base = base.with_context(|| format!("the base model of {pinned}{hint}"))?;
        Ok(Whole { folders: ModelFolders { base: base.folder, adapter: Some(folder) }, pinned, base_name: base.pinned })
    }
}

/// A Hub reference's id and revision.
pub fn hub_id(reference: &str) -> Result<(&str, &str)> {
    let (id, revision) = luthier_recipe::split_revision(reference);
    let is_name = |part: &str| {
        (1..=96).contains(&part.len())
            && !part.starts_with(['.', '-'])
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    ensure!(
        id.split('/').count() <= 2 && id.split('/').all(is_name),
        "the model `{reference}` is neither a folder nor a Hub id"
    );
    let revision = revision.unwrap_or("main");
    ensure!(
        revision.len() <= 250 && revision.split('/').all(|part| !part.is_empty() && part != ".."),
        "`{revision}` is not a revision"
    );
    Ok((id, revision))
}
