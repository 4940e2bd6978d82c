//! libtorch glue and fused kernels: the only `unsafe` and the only C++.
//!
//! Each op has a plain form in tensor calls, which is its test reference and its path on other devices, and a fused
//! form for CPUs. Like `tch`, ops panic on errors; [`catch`] turns that into a `Result`.

#![allow(unsafe_code)]

mod autograd;
mod cpu;
pub mod device;
mod memory;
pub mod ops;
pub mod optimizer;
mod shim;

pub use autograd::{catch, recompute};
pub use memory::{keep_freed_pages, peak_rss_mib, tensor_filled_by, with_bytes};
