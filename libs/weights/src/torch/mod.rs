//! PyTorch's checkpoints. A pickle is read as data: nothing that it names is imported or called.

mod container;
pub mod pickle;
pub mod repickle;
mod tensors;
mod weights;

use std::collections::HashMap;

use self::pickle::{Graph, Id};
use crate::view::View;

pub(crate) use tensors::storage_class;

pub(crate) struct Checkpoint {
    pub graph: Graph,
    pub root: Id,
    /// Each as bytes, by its key.
    pub storages: HashMap<String, View>,
    /// The most that its tensors may add up to.
    most_bytes: u64,
}
