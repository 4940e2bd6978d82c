//! Architectures and LoRA. A model is an embedding, blocks and a head, over packed tokens, written once as a forward
//! pass over ops that may be fused.

mod block;
mod cache;
mod layers;
mod lora;
mod network;
mod parameters;
mod positions;
mod stack;

pub use cache::Cache;
pub use lora::Lora;
pub use network::{Input, Network, Span, Training};
pub use parameters::{Parameter, Placement, read_tensor};
