//! What passes over HTTP, and a client that sends it. Doc comments here are part of the OpenAPI document.

mod access;
mod client;
mod common;
mod datasets;
mod experiments;
mod results;
mod sweeps;
pub mod worker;

pub use access::*;
pub use client::{Client, Transfer, hash_file};
pub use common::*;
pub use datasets::*;
pub use experiments::*;
pub use results::*;
pub use sweeps::*;
