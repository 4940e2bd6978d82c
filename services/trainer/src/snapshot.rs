//! The run folder at one moment, as hard links, so that the engine can go on and prune while it is uploaded.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use luthier_api::RunFile;
use luthier_protocol::Summary;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::attempt::Attempt;

pub struct Snapshot {
    links: TempDir,
    pub files: Vec<Version>,
    /// With the engine's defaults filled in, and the user's own `resources`.
    pub recipe: Value,
    pub summary: Option<Summary>,
}

/// Equal only for the same bytes: the engine replaces its files, or appends to them.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Version {
    pub path: String,
    pub bytes: u64,
    inode: u64,
    modified: std::time::SystemTime,
}

impl Version {
    pub fn of(file: &Path, path: &str) -> Result<Self> {
        let metadata = fs::metadata(file)?;
        Ok(Self { path: path.into(), bytes: metadata.len(), inode: metadata.ino(), modified: metadata.modified()? })
    }
}

impl Snapshot {
    /// The engine must be holding still, or gone.
    pub fn take(attempt: &Attempt) -> Result<Self> {
        let (run, links, mut files) =
            (attempt.run_folder(), TempDir::with_prefix_in("waiting-", &attempt.folder)?, Vec::new());
        for (path, file) in RunFile::paths_in(run.path())? {
            fs::hard_link(&file, links.path().join(files.len().to_string()))
                .context("the worker's folder must allow hard links")?;
            files.push(Version::of(&file, &path)?);
        }
        let (mut recipe, asked) = (json!(run.recipe()?.context("the run has no recipe")?), &attempt.assignment.recipe);
        recipe["resources"] = asked["resources"].clone();
        Ok(Self { links, files, recipe, summary: run.summary()? })
    }

    pub fn link(&self, index: usize) -> PathBuf {
        self.links.path().join(index.to_string())
    }
}
