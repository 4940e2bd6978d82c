//! What can be made again, kept within a budget: models, data and tokens. Entries lie at `ROOT/GROUP/NAME`.

use std::{
    fs::{self, File},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::atomic;

/// Tells backup programs, and [`Cache::open`], that the folder is a cache.
const TAG: &str = "CACHEDIR.TAG";
const TAG_TEXT: &str = "Signature: 8a477f597d28d172789f06886806bc55\n# Luthier's cache.\n";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cache {
    root: PathBuf,
    budget: u64,
}

/// An entry's folder, which stays until this is dropped.
pub struct Held {
    pub folder: PathBuf,
    _lock: File,
}

/// A folder for one job. It is removed when dropped; after a crash, when the next is made.
pub struct Scratch(Held);

impl Scratch {
    pub fn folder(&self) -> &Path {
        &self.0.folder
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.folder());
    }
}

impl Cache {
    /// Refuses a folder that holds anything else, since trimming would delete it.
    pub fn open(root: &Path, budget_gib: f64) -> Result<Self> {
        let open = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(root)?;
            let is_empty = fs::read_dir(root)?
                .flatten()
                .all(|entry| [TAG, "lost+found"].iter().any(|name| entry.file_name() == *name));
            if fs::read_to_string(root.join(TAG)).is_ok_and(|text| text == TAG_TEXT) {
                return Ok(root.canonicalize()?);
            }
            ensure!(is_empty, "it holds other files");
            fs::write(root.join(TAG), TAG_TEXT)?;
            Ok(root.canonicalize()?)
        };
        let root = open().with_context(|| format!("cannot keep a cache in {}", root.display()))?;
        Ok(Self { root, budget: (budget_gib * f64::from(1 << 30)) as u64 })
    }

    /// Makes the entry if need be, and marks it as just used.
    pub fn hold(&self, group: &str, name: &str) -> Result<Held> {
        let folder = self.root.join(group).join(name);
        let hold = || loop {
            fs::create_dir_all(&folder)?;
            let lock = File::open(&folder)?;
            lock.lock_shared()?;
            // It may have been evicted during the wait.
            if lock.metadata()?.nlink() > 0 && folder.exists() {
                return lock.set_modified(SystemTime::now()).map(|()| lock);
            }
        };
        Ok(Held { _lock: hold().with_context(|| format!("cannot use {}", folder.display()))?, folder })
    }

    pub fn scratch(&self, name: &str) -> Result<Scratch> {
        for folder in fs::read_dir(self.root.join("scratch")).into_iter().flatten().flatten().map(|entry| entry.path())
        {
            if let Some(_unused) = File::open(&folder).ok().filter(|lock| lock.try_lock().is_ok()) {
                let _ = fs::remove_dir_all(folder);
            }
        }
        self.hold("scratch", name).map(Scratch)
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
