//! What a server reads for a caller: allowed folders, and models that the hub service holds for the caller's project.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use luthier_api::{BaseModel, Client, HUB_UNAVAILABLE, JobStatus, ModelClaim, Problem, RunFile};
use luthier_protocol::{Cache, Held, Meter, RunFolder, model_files};
use luthier_recipe::Recipe;

use crate::{Model, Need, Whole, hub_id};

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
}

/// Finds models for one project. Their files stay in the cache until this is dropped.
pub struct ServerModels {
    cache: Cache,
    allowed: Vec<PathBuf>,
    /// Reaches the hub service's `models`.
    store: Client,
    secret: Option<String>,
    held: Vec<Held>,
    pub meter: Arc<Meter>,
}

impl ServerModels {
    /// `secret` names the one with the Hub token.
    pub fn new(cache: &Cache, allowed: &[PathBuf], store: Client, secret: Option<&str>) -> Self {
        Self {
            cache: cache.clone(),
            allowed: allowed.into(),
            store,
            secret: secret.map(Into::into),
            held: Vec::new(),
            meter: Arc::default(),
        }
    }

    pub fn into_held(self) -> Vec<Held> {
        self.held
    }

    /// The recipe's model, or a new one's tokenizer. `run` has the files of an earlier experiment.
    pub async fn of_recipe(&mut self, recipe: &Recipe, run: &RunFolder, need: Need) -> Result<Option<Whole>> {
        let Some(reference) = recipe.model.reference() else { return Ok(None) };
        let inherited = recipe.earlier_experiment().map(|_| run.inherited_model()).transpose()?;
        let reference = inherited.map_or(reference.to_owned(), |folder| folder.to_string_lossy().into());
        self.find_whole(&reference, run, need.within(recipe)).await.map(Some)
    }

    /// With any base model. Either may lie in `run`.
    pub async fn find_whole(&mut self, reference: &str, run: &RunFolder, need: Need) -> Result<Whole> {
        self.allowed.push(run.path().into());
        let model = self.find(reference, need).await?;
        let base = match model.base_reference()? {
            Some(reference) => Some(self.find(&reference, need).await),
            None => None,
        };
        model.with_base(base)
    }

    /// An `io::Error` is one that a later try may not meet.
    pub async fn find(&mut self, reference: &str, need: Need) -> Result<Model> {
        let source = match Source::new(reference, &self.allowed)? {
            Source::Folder(run) if RunFolder::new(&run).is_run() => {
                Source::new(&RunFolder::new(run).model().to_string_lossy(), &self.allowed)?
            }
            source => source,
        };
        match source {
            Source::Folder(folder) => Ok(Model { pinned: folder.to_string_lossy().into(), folder }),
            Source::Hub(reference) => {
                self.download(&reference, need).await.map_err(|error| match error.downcast_ref::<Problem>() {
                    Some(problem) if problem.status == HUB_UNAVAILABLE => io::Error::other(problem.to_string()).into(),
                    _ => error,
                })
            }
        }
    }

    async fn download(&mut self, reference: &str, need: Need) -> Result<Model> {
        let claim = ModelClaim { model: reference.into(), need, secret: self.secret.clone(), holder: None };
        let mut model: BaseModel = self.store.post(&["models", "claim"], &claim).await?;
        self.meter.begin("waiting for the base model", 0);
        while model.holds < Some(need) {
            model = match (model.status, model.error) {
                (_, Some(error)) => bail!(error),
                (JobStatus::Working, _) => {
                    tokio::time::sleep(Duration::from_millis(200)).await;
                    self.store.get(&["models", &model.id], &()).await?
                }
                // Another caller's smaller request came after this one's failure.
                _ => self.store.post(&["models", "claim"], &claim).await?,
            };
        }
        ensure!(RunFile::is_plain(&model.id), "the hub service names no model");
        let held = self.cache.hold("models", &model.id)?;
        model.files.retain(|file| {
            (need == Need::Weights || !model_files::is_weights(&file.path)) && !held.folder.join(&file.path).exists()
        });
        self.meter.begin("downloading the base model", model.files.iter().map(|file| file.bytes as u64).sum());
        for file in &model.files {
            self.store.download_into(&["models", &model.id, "file"], file, &held.folder, &self.meter).await?;
        }
        let (folder, cache) = (held.folder.clone(), self.cache.clone());
        self.held.push(held);
        tokio::task::spawn_blocking(move || cache.trim()).await??;
        Ok(Model { folder, pinned: format!("{}@{}", model.name, model.commit) })
    }
}
