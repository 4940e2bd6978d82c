//! What passes between the engine and its callers: JSON lines on its standard input and output, and the run folder.

pub mod atomic;
mod checkpoints;
mod failure;
mod messages;
mod run_folder;

pub use checkpoints::{Checkpoint, Checkpoints, Environment, Evaluated, Progress};
pub use failure::{BadInput, Failure};
pub use messages::*;
pub use run_folder::{Manifest, Prediction, RunFolder, Scores, Status, Summary};
