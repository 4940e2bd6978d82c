//! Finds a model: in a folder, in the standard Hugging Face cache, or on the Hub. `data` fetches datasets.

pub mod data;
mod hub;
pub mod network;
mod server;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use luthier_protocol::ModelFolders;
use luthier_recipe::Recipe;
use luthier_weights::AdapterConfig;

pub use hub::{Download, is_transient};
pub use network::Network;
pub use server::{ServerModels, Source, allowed_path};

pub struct Model {
    pub folder: PathBuf,
    /// Always names these same files: an absolute path, or `ID@COMMIT`.
    pub pinned: String,
}

/// Which of a Hub model's files are fetched. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Need {
    Tokenizer,
    Config,
    Weights,
}

impl Need {
    /// As much of `self` as the recipe has use for.
    pub fn within(self, recipe: &Recipe) -> Self {
        match recipe.model.described() {
            Some(_) => Self::Tokenizer,
            None if recipe.pretrained => self,
            None => Self::Config,
        }
    }
}

/// `reference` is a folder, or a Hub id with an optional `@REVISION`.
pub fn find(reference: &str, need: Need, on_download: impl Fn(Download) + Send + Sync + 'static) -> Result<Model> {
    let path = Path::new(reference);
    if path.is_dir() {
        let folder = path.canonicalize()?;
        return Ok(Model { pinned: folder.to_string_lossy().into_owned(), folder });
    }
    from_hub(reference, None, need, on_download)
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
    /// For an adapter, `find` is asked for its base model.
    pub fn with_base(self, find: impl FnOnce(&str) -> Result<Model>) -> Result<Whole> {
        let Self { folder, pinned } = self;
        let Some(config) = AdapterConfig::read(&folder)? else {
            return Ok(Whole { folders: folder.into(), base_name: pinned.clone(), pinned });
        };
        let hint = if config.extras.base_hash.is_some() {
            " (if it has moved, repeat the train command with the new folder)"
        } else {
            ""
        };
        let base = config.base_reference(&folder).and_then(|reference| find(&reference));
        let base = base.with_context(|| format!("the base model of {pinned}{hint}"))?;
        Ok(Whole { folders: ModelFolders { base: base.folder, adapter: Some(folder) }, pinned, base_name: base.pinned })
    }
}

/// Without `access`, the user's own cache and token serve.
fn from_hub(
    reference: &str,
    access: Option<hub::Access>,
    need: Need,
    on_download: impl Fn(Download) + Send + Sync + 'static,
) -> Result<Model> {
    let (id, revision) = hub_id(reference)?;
    let (folder, commit) = hub::fetch(id, revision, access, need, on_download)?;
    Ok(Model { folder, pinned: format!("{id}@{commit}") })
}

/// A Hub reference's id and revision.
fn hub_id(reference: &str) -> Result<(&str, &str)> {
    let (id, revision) = luthier_recipe::split_revision(reference);
    let is_name = |part: &str| {
        !part.is_empty()
            && !part.starts_with(['.', '-'])
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    ensure!(
        id.split('/').count() <= 2 && id.split('/').all(is_name),
        "the model `{reference}` is neither a folder nor a Hub id"
    );
    let revision = revision.unwrap_or("main");
    ensure!(revision.split('/').all(|part| !part.is_empty() && part != ".."), "`{revision}` is not a revision");
    Ok((id, revision))
}
