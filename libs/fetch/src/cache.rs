//! A server's own cache of models and datasets, kept within a budget. Entries lie at `ROOT/GROUP/NAME`.

use std::{
    fs::{self, File},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, anyhow};
use luthier_protocol::atomic;
use walkdir::WalkDir;

use crate::{Model, from_hub, hub, hub_id};

#[derive(Clone)]
pub struct Cache {
    root: PathBuf,
    budget: u64,
}

/// An entry's folder, which stays until this is dropped.
pub struct Held {
    pub folder: PathBuf,
    _lock: File,
}

/// A model that a server has agreed to read for a caller.
#[derive(Clone)]
pub enum Source {
    Folder(PathBuf),
    Hub(String),
}

impl Source {
    /// `reference` is a Hub id, or the absolute path of a folder that really lies within one of `allowed`.
    pub fn new(reference: &str, allowed: &[PathBuf]) -> Result<Self> {
        if !reference.starts_with('/') {
            return hub_id(reference).map(|_| Self::Hub(reference.into()));
        }
        let is_allowed =
            |real: &Path| allowed.iter().flat_map(|root| root.canonicalize()).any(|root| real.starts_with(root));
        // A Hub cache's snapshot is made of links, so links may stay; but each must end in an allowed folder too.
        let files_are_allowed = |folder: &Path| {
            let files = fs::read_dir(folder).into_iter().flatten().flatten();
            files.flat_map(|file| file.path().canonicalize()).all(|real| is_allowed(&real))
        };
        let real = Path::new(reference).canonicalize().ok();
        // One message, so that a caller cannot tell which paths exist.
        real.filter(|real| real.is_dir() && is_allowed(real) && files_are_allowed(real)).map(Self::Folder).with_context(|| {
            format!("{reference} is not a folder that the server may read, links and all; an admin allows folders with --allow-folder")
        })
    }
}

impl Cache {
    pub fn open(root: &Path, budget: u64) -> Result<Self> {
        let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(root).and_then(|()| root.canonicalize());
        Ok(Self { root: made.with_context(|| format!("cannot keep a cache in {}", root.display()))?, budget })
    }

    /// Makes the entry if need be, and marks it as just used.
    pub fn hold(&self, group: &str, name: &str) -> Result<Held> {
        let folder = self.root.join(group).join(name);
        loop {
            fs::create_dir_all(&folder)?;
            let lock = File::open(&folder)?;
            lock.lock_shared()?;
            // It may have been evicted during the wait.
            if lock.metadata()?.nlink() > 0 && folder.exists() {
                lock.set_modified(SystemTime::now())?;
                return Ok(Held { folder, _lock: lock });
            }
        }
    }

    /// What a token fetched serves that project alone. No error quotes the token.
    pub fn model(
        &self,
        source: &Source,
        project: &str,
        token: Option<&str>,
        weights: bool,
    ) -> Result<(Model, Option<Held>)> {
        let reference = match source {
            Source::Folder(folder) => {
                return Ok((Model { pinned: folder.to_string_lossy().into(), folder: folder.clone() }, None));
            }
            Source::Hub(reference) => reference,
        };
        let group = if token.is_some() { format!("private-{project}") } else { "public".into() };
        let held = self.hold(&group, &hub::cache_entry(hub_id(reference)?.0))?;
        let access =
            hub::Access { cache: self.root.join(group), token: token.map(|token| token.trim().into()), weights };
        let model = from_hub(reference, Some(access), drop).map_err(|error| {
            let message =
                token.iter().fold(format!("{error:#}"), |message, token| message.replace(token.trim(), "[secret]"));
            if hub::is_transient(&error) { std::io::Error::other(message).into() } else { anyhow!(message) }
        })?;
        Ok((model, Some(held)))
    }

    /// Evicts the entries that were used longest ago, other than those that are held, until the rest fit.
    pub fn trim(&self) -> Result<()> {
        let size = |folder: &Path| {
            WalkDir::new(folder)
                .into_iter()
                .flatten()
                .flat_map(|file| file.metadata())
                .map(|file| file.len())
                .sum::<u64>()
        };
        let entries = WalkDir::new(&self.root).min_depth(2).max_depth(2).into_iter().flatten();
        // `.locks` is the Hub client's.
        let entries = entries.filter(|entry| entry.file_type().is_dir() && entry.file_name() != ".locks");
        let mut entries: Vec<_> = entries
            .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, size(entry.path()), entry.into_path())))
            .collect();
        entries.sort();
        let mut total: u64 = entries.iter().map(|(_, bytes, _)| bytes).sum();
        for (_, bytes, folder) in entries {
            if total > self.budget
                && let Ok(lock) = File::open(&folder)
                && lock.try_lock().is_ok()
            {
                atomic::remove_folder(&folder)?;
                total -= bytes;
            }
        }
        Ok(())
    }
}
