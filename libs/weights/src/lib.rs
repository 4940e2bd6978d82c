//! Work on weight files without libtorch. Tensors stream through, one at a time.

mod adapter;
mod base_model;
mod export;
mod float;
mod reader;
mod writer;

pub use adapter::{Adapter, AdapterConfig};
pub use base_model::BaseModel;
pub use export::{export_adapter, export_merged};
pub use float::FloatType;
pub use reader::{StoredTensor, TensorFiles};
pub use writer::write_tensors;
