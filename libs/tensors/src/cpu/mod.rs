//! The fused CPU kernels. Matrix tiles go to oneDNN's compiled micro-kernels; all that is round them is Rust,
//! compiled for AVX-512 and AVX2 and chosen at run time. No result depends on the number of threads.

/// Compiles each function for every instruction set, and picks one at run time.
macro_rules! vectorised {
    ($($function:item)*) => {$(
        #[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2+fma", "x86_64+avx2+fma"))]
        $function
    )*};
}

/// Runs `$body` with `$element` as the Rust type of a tensor kind.
macro_rules! with_element {
    ($kind:expr, $element:ident => $body:expr) => {
        if $kind == tch::Kind::BFloat16 {
            type $element = half::bf16;
            $body
        } else {
            type $element = f32;
            $body
        }
    };
}

pub mod activations;
pub mod attention;
pub mod decoding;
mod math;
pub mod matmul;
mod matrix;
pub mod norms;
pub mod rows;
mod workers;

use std::sync::LazyLock;

use tch::{Device, Kind, Tensor};

pub use workers::values;

/// Whether the kernels run on this CPU in this type, which a small product tries.
pub fn has_kernels(kind: Kind) -> bool {
    fn works(kind: Kind) -> bool {
        let _guard = tch::no_grad_guard();
        let square = (Tensor::arange(64 * 64, (Kind::Float, Device::Cpu)).remainder(7) - 3).view([64, 64]);
        let operand = square.to_kind(kind);
        let product = || Ok(matmul::matmul(&[[&operand, &operand]], &matmul::Finish::new(Kind::Float)));
        crate::catch(product).is_ok_and(|product| product.equal(&square.matmul(&square)))
    }
    static FP32: LazyLock<bool> =
        LazyLock::new(|| is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && works(Kind::Float));
    static BF16: LazyLock<bool> = LazyLock::new(|| is_x86_feature_detected!("avx512bf16") && works(Kind::BFloat16));
    (kind == Kind::Float && *FP32) || (kind == Kind::BFloat16 && *BF16)
}
