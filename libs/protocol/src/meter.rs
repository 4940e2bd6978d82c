//! How far a long job is, and the way to stop it.

use std::sync::{
    Arc, Mutex, PoisonError,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Default)]
pub struct Meter {
    stage: Mutex<&'static str>,
    bytes: AtomicU64,
    total_bytes: AtomicU64,
    pub rows: AtomicU64,
    pub is_stopped: Arc<AtomicBool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct JobProgress {
    /// Such as `downloading` or `merging`. The counts are this stage's.
    pub stage: String,
    pub bytes: u64,
    pub total_bytes: Option<u64>,
}

impl Meter {
    /// A `total_bytes` of 0 is not known.
    pub fn begin(&self, stage: &'static str, total_bytes: u64) {
        *self.stage.lock().unwrap_or_else(PoisonError::into_inner) = stage;
        self.bytes.store(0, Relaxed);
        self.total_bytes.store(total_bytes, Relaxed);
    }

    /// Gives the stage's bytes so far, or fails if the job is to stop.
    pub fn advance(&self, bytes: u64) -> Result<u64> {
        ensure!(!self.is_stopped.load(Relaxed), "stopped on request");
        Ok(self.bytes.fetch_add(bytes, Relaxed) + bytes)
    }

    pub fn read(&self) -> JobProgress {
        JobProgress {
            stage: (*self.stage.lock().unwrap_or_else(PoisonError::into_inner)).into(),
            bytes: self.bytes.load(Relaxed),
            total_bytes: Some(self.total_bytes.load(Relaxed)).filter(|total| *total > 0),
        }
    }

    /// Gives all of `source` to `each`, a megabyte at a time.
    pub fn pass(
        &self,
        mut source: impl std::io::Read,
        mut each: impl FnMut(&[u8]) -> std::io::Result<()>,
    ) -> Result<()> {
        let mut buffer = vec![0; 1 << 20];
        loop {
            let count = source.read(&mut buffer)?;
            if count == 0 {
                return Ok(());
            }
            each(&buffer[..count])?;
            self.advance(count as u64)?;
        }
    }
}
