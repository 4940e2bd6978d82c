//! Work on weight files without libtorch. Tensors stream through, a part at a time.

mod adapter;
mod base_model;
mod convert;
mod export;
mod float;
mod gguf;
mod h2o;
mod inspect;
pub mod lora;
mod merge;
mod origin;
pub mod package;
mod plan;
mod quantise;
mod reader;
mod torch;
mod trainee;
mod view;
mod weight_file;
mod writer;

pub use adapter::{Adapter, AdapterConfig, LoraLayer};
pub use base_model::BaseModel;
pub use convert::convert;
pub use export::{export_adapter, export_merged};
pub use float::FloatType;
pub use gguf::{Gguf, GgufType, Prompting, export_gguf};
pub use h2o::H2oCheckpoint;
pub use inspect::{LoraReport, TensorReport, WeightsReport, inspect};
pub use origin::Origin;
pub use plan::Plan;
pub use quantise::{Blocks, byte_values};
pub use reader::{StoredTensor, TensorFiles};
pub use trainee::{Trainee, save_checkpoint_as_model};
pub use writer::write_tensors;

#[cfg(test)]
fn seeded() -> proptest::prelude::ProptestConfig {
    proptest::prelude::ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(7), ..Default::default() }
}
