//! What passes over HTTP, and a client that sends it. Doc comments here are part of the OpenAPI document.

mod access;
mod artifacts;
mod client;
mod common;
mod datasets;
mod experiments;
mod hub;
mod results;
mod sweeps;
mod transfer;
pub mod worker;

pub use access::*;
pub use artifacts::*;
pub use client::{Client, Transfer, hash_file};
pub use common::*;
pub use datasets::*;
pub use experiments::*;
pub use hub::*;
pub use results::*;
pub use sweeps::*;
