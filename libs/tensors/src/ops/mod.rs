//! The operations that models are written in. Weights may be stored in any float type; arithmetic is in the type of
//! the activations.

mod attention;
mod cross_entropy;
mod dropout;
mod linear;
mod padded_attention;
mod pointwise;
#[cfg(test)]
mod reference;
mod weight;

pub use attention::{Attention, Segments};
pub use cross_entropy::{Head, token_losses};
pub(crate) use dropout::Mask;
pub use dropout::{Dropout, DropoutKeys, noise};
pub use linear::{Linear, LowRank};
pub use pointwise::{Norm, Rotation, activate};
pub use weight::{Quantised, Weight};

fn is_fused(activations: &tch::Tensor) -> bool {
    crate::device::is_fused(activations.device(), activations.kind())
}
