//! Conversations to labelled tokens, with the model's own chat template. Training, chat and exports all go through
//! one [`ChatFormat`], so they agree on every token.

mod dataset;
mod format;
mod labels;
mod template;
mod text_stream;
mod tokenizer;

pub use dataset::{Dataset, Example, Part, Report};
pub use format::{ChatFormat, FormatOptions};
pub use labels::{Labelled, Sequence};
pub use text_stream::TextStream;
