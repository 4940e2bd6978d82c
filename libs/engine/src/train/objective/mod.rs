//! What a task minimises. An objective measures a few numbers for each row, a pass at a time, and makes a loss of the
//! whole batch's; so the loss never depends on how rows are packed.

mod head;
mod next_token;
mod packing;
mod preference;

use anyhow::Result;
use luthier_arch::TaskHead;
use luthier_models::Training;
use luthier_prompts::{Example, Sequence};
use luthier_recipe::{Loss, Metric, Recipe, Task};
use tch::Tensor;

pub use self::head::confusion;
use crate::model::Model;

pub trait Objective {
    /// What the loss needs to know of a row.
    fn given(&self, example: &Example) -> Result<Vec<f64>>;

    /// Whether a row's sequences must share a pass. If not, their outputs are added up.
    fn keeps_rows_whole(&self) -> bool {
        false
    }

    /// Whether one row's gradient depends on the others' outputs.
    fn couples_rows(&self) -> bool {
        false
    }

    /// f64 `[parts, outputs]`
    fn measure(&self, model: &Model, pass: &[Part], training: Option<Training>) -> Tensor;

    /// From f64 `[rows, outputs]` and `[rows, given]`.
    fn loss(&self, outputs: &Tensor, given: &Tensor) -> Tensor;

    /// Any metric but the loss and those of generated text.
    fn score(&self, metric: Metric, rows: &[Measured]) -> Option<f64>;

    /// The metrics that are also reported for each training step.
    fn step_metrics(&self) -> &'static [Metric] {
        &[]
    }
}

/// The sequences of a row that go through the model together.
pub struct Part {
    /// Its row's place in the batch.
    pub row: usize,
    pub learned_in_row: usize,
    pub seed: u64,
    pub tokens: usize,
    /// What an encoder reads.
    pub source: Option<Vec<u32>>,
    pub sequences: Vec<Sequence>,
}

#[derive(Clone, Default)]
pub struct Measured {
    pub outputs: Vec<f64>,
    pub given: Vec<f64>,
}

pub fn of(recipe: &Recipe, head: Option<&TaskHead>) -> Box<dyn Objective> {
    match (head, recipe.task) {
        (Some(head), _) => Box::new(head::Head { head: head.clone(), loss: recipe.loss() }),
        (None, Task::Preference) => Box::new(preference::Preference::of(recipe)),
        _ => Box::new(next_token::NextToken { by_row: recipe.loss() == Loss::RowMean }),
    }
}

/// `[rows, values]`
pub fn table<'a>(rows: impl ExactSizeIterator<Item = &'a Vec<f64>>) -> Tensor {
    let count = rows.len() as i64;
    Tensor::from_slice(&rows.flatten().copied().collect::<Vec<_>>()).view([count, -1])
}

/// JSON has no infinity.
fn perplexity(losses: f64, tokens: f64) -> f64 {
    (losses / tokens).exp().min(f64::MAX)
}
