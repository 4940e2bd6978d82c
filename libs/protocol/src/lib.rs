//! What passes between the engine and its callers: JSON lines on its standard input and output, and the run folder.

pub mod atomic;
mod cache;
mod checkpoints;
mod emissions;
mod failure;
pub mod launch;
mod messages;
mod meter;
pub mod model_files;
mod run_folder;
mod wording;

pub use cache::{Cache, Held, Scratch};
pub use checkpoints::{Checkpoint, Checkpoints, Environment, Evaluated, Progress};
pub use emissions::*;
pub use failure::{BadInput, Failure, Fault};
pub use messages::*;
pub use meter::{JobProgress, Meter};
pub use run_folder::{Manifest, Prediction, RunFolder, Scores, Status, Summary};
pub use wording::{describe_evaluation, describe_scores};
