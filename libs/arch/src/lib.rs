//! What is known of a model without libtorch: its config, its tensors' names and shapes, its first values and its memory needs.

mod config;
mod head;
mod keys;
mod layout;
mod memory;
pub mod random;
mod rope;
mod seq2seq;
mod start;

use std::{fs, path::Path};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

pub use config::{Activation, DropoutRates, Family, ModelConfig, Positions};
pub use head::{Problem, TaskHead};
use keys::Keys;
pub use layout::{
    BlockLayout, CrossLayout, Expansion, Layout, LinearLayout, NormLayout, Projections, StackLayout, TensorLayout,
};
pub use memory::{Footprint, Workload, most_logits};
pub use rope::{Rope, Scaling};

/// The values of a quantised weight that share a scale.
pub const BLOCK: usize = 64;

/// Reads one of the JSON files of a model or run folder.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Like [`read_json`], for a file that a folder need not have.
pub fn read_optional_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    path.exists().then(|| read_json(path)).transpose()
}
