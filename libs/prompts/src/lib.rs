//! Samples to labelled tokens, with the model's own chat template. Training, chat and exports all go through one
//! [`ChatFormat`], so they agree on every token.

mod dataset;
mod encoder;
mod format;
mod labeller;
mod labels;
mod measure;
mod store;
mod template;
mod text_stream;
mod tokenizer;

pub use dataset::{Dataset, Preparation, Rows};
pub use format::{ChatFormat, FormatOptions, is_reasoned};
pub use labeller::{Example, Labeller};
pub use labels::{Labelled, Sequence, ensure_in_vocabulary};
pub use measure::Measurer;
pub use text_stream::TextStream;
