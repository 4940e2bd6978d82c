//! `events.jsonl`: what the caller is told, kept with the run.

use std::{
    fs::{File, OpenOptions},
    io::Write,
    path::PathBuf,
};

use anyhow::{Context, Result};
use luthier_protocol::Event;

use super::tensorboard::Board;
use crate::caller::emit;

pub struct Journal {
    file: File,
    path: PathBuf,
    board: std::cell::RefCell<Option<Board>>,
}

impl Journal {
    /// Drops what came after the first `length` bytes, so that each step is recorded once.
    pub fn open(path: PathBuf, length: u64) -> Result<Self> {
        let open = || {
            let file = OpenOptions::new().create(true).append(true).open(&path)?;
            file.set_len(length.min(file.metadata()?.len())).map(|()| file)
        };
        Ok(Self { file: open().with_context(|| format!("cannot write {}", path.display()))?, path, board: None.into() })
    }

    /// From now on the metrics also go to TensorBoard's files in `folder`, which begin with those so far.
    pub fn mirror_to(&self, folder: &std::path::Path, created: i64) -> Result<()> {
        self.board.replace(self.unless_failed(Board::replay(&self.path, folder, created))?);
        Ok(())
    }

    /// A tracker's failure never fails a run.
    fn unless_failed(&self, board: Result<Board>) -> Result<Option<Board>> {
        let warn =
            |error| self.record(&Event::Warning { message: format!("TensorBoard gets no more metrics: {error:#}") });
        board.map(Some).or_else(|error| warn(error).map(|()| None))
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        emit(event);
        self.record_quietly(event)?;
        if let Some(mut board) = self.board.take() {
            self.board.replace(self.unless_failed(board.record(event).map(|()| board))?);
        }
        Ok(())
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
