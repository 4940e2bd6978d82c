//! Work on weight files without libtorch. Tensors stream through, one at a time.

mod adapter;
mod base_model;
mod export;
mod float;
mod merge;
mod plan;
mod quantise;
mod reader;
mod writer;

pub use adapter::{Adapter, AdapterConfig, LoraLayer};
pub use base_model::BaseModel;
pub use export::{export_adapter, export_merged};
pub use float::FloatType;
pub use plan::Plan;
pub use quantise::{Blocks, byte_values};
pub use reader::{StoredTensor, TensorFiles};
pub use writer::write_tensors;
