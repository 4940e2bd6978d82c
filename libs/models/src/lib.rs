//! Architectures and LoRA. A model is an embedding, blocks and a head, over packed tokens, written once as a forward
//! pass over ops that may be fused.

mod block;
mod cache;
mod decoder;
mod layers;
mod lora;
mod parameters;

pub use cache::Cache;
pub use decoder::{Decoder, Input, Span, Training};
pub use lora::Lora;
pub use parameters::{Parameter, Placement, read_tensor};
