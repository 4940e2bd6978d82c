//! What a server reads for a caller: only allowed folders, and never with the machine's own token.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use luthier_protocol::{Cache, Held, RunFolder};

use crate::{Model, Need, Whole, from_hub, hub, hub_id};

/// A model that a server has agreed to read for a caller.
#[derive(Clone)]
pub enum Source {
    Folder(PathBuf),
    Hub(String),
}

/// Where `path` really lies, if that is within one of `allowed`.
pub fn allowed_path(path: &Path, allowed: &[PathBuf]) -> Result<PathBuf> {
    let is_allowed =
        |real: &PathBuf| allowed.iter().flat_map(|root| root.canonicalize()).any(|root| real.starts_with(root));
    path.canonicalize().ok().filter(|real| path.is_absolute() && is_allowed(real)).with_context(|| refusal(path))
}

/// One message, so that a caller cannot tell which paths exist.
fn refusal(path: &Path) -> String {
    format!(
        "{} is not in a folder that the server may read, links and all; an admin allows folders with --allow-folder",
        path.display()
    )
}

impl Source {
    /// `reference` is a Hub id, or the absolute path of a folder that really lies within one of `allowed`.
    pub fn new(reference: &str, allowed: &[PathBuf]) -> Result<Self> {
        if !reference.starts_with('/') {
            return hub_id(reference).map(|_| Self::Hub(reference.into()));
        }
        let real = allowed_path(reference.as_ref(), allowed)?;
        // A Hub cache's snapshot is made of links, so links may stay; but each must end in an allowed folder too.
        let is_fit = |file: fs::DirEntry| !file.path().exists() || allowed_path(&file.path(), allowed).is_ok();
        let is_allowed = fs::read_dir(&real).is_ok_and(|files| files.flatten().all(is_fit));
        is_allowed.then_some(Self::Folder(real)).with_context(|| refusal(reference.as_ref()))
    }

    /// What a token fetched serves that project alone. No error quotes the token.
    pub fn fetch(
        &self,
        cache: &Cache,
        project: &str,
        token: Option<&str>,
        need: Need,
    ) -> Result<(Model, Option<Held>)> {
        let reference = match self {
            Self::Folder(folder) => {
                return Ok((Model { pinned: folder.to_string_lossy().into(), folder: folder.clone() }, None));
            }
            Self::Hub(reference) => reference,
        };
        let group = if token.is_some() { format!("private-{project}") } else { "public".into() };
        let held = cache.hold(&group, &hub::cache_entry(hub_id(reference)?.0))?;
        let access =
            hub::Access { cache: held.folder.with_file_name(""), token: token.map(|token| token.trim().into()) };
        let model = from_hub(reference, Some(access), need, drop).map_err(|error| {
            let message =
                token.iter().fold(format!("{error:#}"), |message, token| message.replace(token.trim(), "[secret]"));
            if hub::is_transient(&error) { std::io::Error::other(message).into() } else { anyhow!(message) }
        })?;
        Ok((model, Some(held)))
    }
}

/// Finds models for one project.
#[derive(Clone)]
pub struct ServerModels {
    pub cache: Cache,
    pub allowed: Vec<PathBuf>,
    pub project: String,
    pub token: Option<String>,
}

impl ServerModels {
    /// The recipe's model or a new one's tokenizer, and the cache entries that hold it. `run` has the files of an earlier experiment.
    pub fn find(
        &self,
        recipe: &luthier_recipe::Recipe,
        run: &RunFolder,
        need: Need,
    ) -> Result<(Option<Whole>, Vec<Held>)> {
        let Some(reference) = recipe.model.reference() else { return Ok((None, Vec::new())) };
        let (mut held, allowed) = (Vec::new(), [&self.allowed[..], &[run.path().into()]].concat());
        let mut find = |reference: &str| {
            let source = match Source::new(reference, &allowed)? {
                Source::Folder(run) if RunFolder::new(&run).is_run() => {
                    Source::new(&RunFolder::new(run).model().to_string_lossy(), &allowed)?
                }
                source => source,
            };
            let (model, entry) =
                source.fetch(&self.cache, &self.project, self.token.as_deref(), need.within(recipe))?;
            held.extend(entry);
            Ok(model)
        };
        let inherited = recipe.earlier_experiment().map(|_| run.inherited_model()).transpose()?;
        let whole = find(&inherited.map_or(reference.to_owned(), |folder| folder.to_string_lossy().into()))?
            .with_base(&mut find)?;
        Ok((Some(whole), held))
    }
}
