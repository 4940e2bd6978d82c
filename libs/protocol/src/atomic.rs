//! Files and folders that appear whole or not at all: written aside, synced, then renamed.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::fs::Advice;
use serde::Serialize;
use walkdir::WalkDir;

const PARTIAL_SUFFIX: &str = ".partial";

pub fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    publish(path, |aside| Ok(fs::write(aside, bytes)?))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_file(path, (serde_json::to_string_pretty(value)? + "\n").as_bytes())
}

/// `fill` puts files in an empty folder, which then becomes `path`. That must be absent or empty.
pub fn write_folder(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    publish(path, |aside| {
        fs::create_dir_all(aside)?;
        fill(aside)
    })
}

/// Renames first, so that a kill cannot leave part of the folder under its own name.
pub fn remove_folder(path: &Path) -> Result<()> {
    let aside = aside(path);
    discard(&aside);
    fs::rename(path, &aside)
        .and_then(|()| fs::remove_dir_all(&aside))
        .with_context(|| format!("cannot remove {}", path.display()))
}

/// Whether `path` is what an interrupted write left behind.
pub fn is_partial(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with('.') && name.ends_with(PARTIAL_SUFFIX)
}

pub fn discard_partials(folder: &Path) {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| is_partial(path)).for_each(|path| discard(&path));
}

/// `write` makes a file or folder, which then becomes `path`.
pub fn publish(path: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let aside = Aside::begin(path)?;
    write(aside.path()).with_context(|| format!("cannot write {}", path.display()))?;
    aside.publish()
}

/// Where a file or folder is written before it takes its name. Dropped, it is removed.
pub struct Aside {
    path: PathBuf,
    target: PathBuf,
}

impl Aside {
    pub fn begin(target: &Path) -> Result<Self> {
        let target = std::path::absolute(target)?;
        let path = aside(&target);
        discard(&path);
        Ok(Self { path, target })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Sends what `write` has written to the disk while it goes on, so that little is left to wait for at the end.
    pub fn filling<T>(&self, write: impl FnOnce(&Path) -> T) -> T {
        let (writing, done) = mpsc::channel::<()>();
        thread::scope(|scope| {
            scope.spawn(move || {
                while done.recv_timeout(Duration::from_millis(30)) == Err(RecvTimeoutError::Timeout) {
                    let files = WalkDir::new(&self.path)
                        .max_depth(1)
                        .into_iter()
                        .flatten()
                        .filter(|entry| entry.file_type().is_file());
                    // This starts the writing and does not wait for it, so any error is left for the last sync to report.
                    files
                        .flat_map(|entry| File::open(entry.path()))
                        .for_each(|file| _ = rustix::fs::fadvise(file, 0, None, Advice::DontNeed));
                }
            });
            (write(&self.path), drop(writing)).0
        })
    }

    pub fn publish(self) -> Result<()> {
        self.publish_one(&self.path)
    }

    /// `path` is what was written, or a file within it, which alone takes the name.
    pub fn publish_one(&self, path: &Path) -> Result<()> {
        let attempt = || {
            for entry in WalkDir::new(path).contents_first(true) {
                File::open(entry?.path())?.sync_all()?;
            }
            fs::rename(path, &self.target)?;
            anyhow::Ok(File::open(self.target.parent().unwrap_or(&self.target))?.sync_all()?)
        };
        attempt().with_context(|| format!("cannot write {}", self.target.display()))
    }
}

impl Drop for Aside {
    fn drop(&mut self) {
        discard(&self.path);
    }
}

fn aside(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}{PARTIAL_SUFFIX}", path.file_name().unwrap_or_default().to_string_lossy()))
}

fn discard(path: &Path) {
    // Whatever cannot be removed fails the next write, which reports it.
    let _ = fs::remove_dir_all(path).or_else(|_| fs::remove_file(path));
}

/// Fails unless `path` is absent, or an empty folder.
pub fn ensure_new(path: &Path) -> Result<()> {
    let is_free =
        path.symlink_metadata().is_err() || fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none());
    anyhow::ensure!(is_free, "{} already exists; remove it or choose another output", path.display());
    Ok(())
}

/// Fails unless the volume that will hold `path` has room for `bytes`.
pub fn ensure_room(path: &Path, bytes: u64) -> Result<()> {
    let path = std::path::absolute(path)?;
    let free = fs4::available_space(path.ancestors().find(|folder| folder.exists()).unwrap_or(&path))?;
    let (needed_mib, free_mib) = (bytes.div_ceil(1 << 20), free >> 20);
    anyhow::ensure!(
        bytes <= free,
        "not enough disk space for {}: {needed_mib} MiB needed, {free_mib} MiB free",
        path.display()
    );
    Ok(())
}
