//! `events.jsonl`: what the caller is told, kept with the run.

use std::{
    fs::{File, OpenOptions},
    io::Write,
    path::PathBuf,
};

use anyhow::{Context, Result};
use luthier_protocol::Event;

use crate::caller::emit;

pub struct Journal {
    file: File,
    path: PathBuf,
}

impl Journal {
    /// Drops what came after the first `length` bytes, so that each step is recorded once.
    pub fn open(path: PathBuf, length: u64) -> Result<Self> {
        let open = || {
            let file = OpenOptions::new().create(true).append(true).open(&path)?;
            file.set_len(length.min(file.metadata()?.len())).map(|()| file)
        };
        Ok(Self { file: open().with_context(|| format!("cannot write {}", path.display()))?, path })
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        emit(event);
        self.record_quietly(event)
    }

    pub fn record_quietly(&self, event: &Event) -> Result<()> {
        let line = serde_json::to_string(event)? + "\n";
        (&self.file).write_all(line.as_bytes()).with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Its length, once all of it is on disk.
    pub fn sync(&self) -> Result<u64> {
        let length = self.file.sync_data().and_then(|()| self.file.metadata()).map(|metadata| metadata.len());
        length.with_context(|| format!("cannot write {}", self.path.display()))
    }
}
