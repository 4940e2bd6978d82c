//! Samples to labelled tokens, with the model's own chat template. Training, chat and exports all go through one
//! [`ChatFormat`], so they agree on every token.

mod dataset;
mod encoder;
mod examples;
mod format;
mod labeller;
mod labels;
mod languages;
mod measure;
mod new_model;
mod sentencepiece;
mod settle;
mod store;
mod targets;
mod template;
mod text_stream;
mod tokenizer;
mod translation;

pub use dataset::{Dataset, Preparation, Rows};
pub use examples::{Details, Example, Labelling};
pub use format::{ChatFormat, FormatOptions, is_reasoned};
pub use labeller::Labeller;
pub use labels::{Labelled, Sequence, ensure_in_vocabulary};
pub use measure::Measurer;
pub use new_model::Corpus;
pub use targets::{Targets, target_of};
pub use text_stream::TextStream;
pub use translation::Translator;
