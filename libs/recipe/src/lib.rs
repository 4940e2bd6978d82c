//! The recipe: what to train, on what, and how. A setting is declared once, as a field; its checks and the reference
//! page derive from that declaration through the JSON Schema.

mod changes;
mod checks;
mod data;
mod defaults;
mod evaluation;
pub mod h2o;
mod language;
mod load;
mod model;
mod schema;
mod settings;
mod sweep;
mod training;

pub use changes::forbidden_changes;
pub use data::*;
pub use evaluation::*;
pub use language::*;
pub use load::{
    anchor_sources, from_value, load, load_document, parse_yaml, part_from_value, read_yaml, set, to_yaml,
    with_overrides,
};
pub use model::*;
pub use schema::{reference_table, schema};
pub use settings::*;
pub use sweep::{Sweep, Variant, fingerprint};
pub use training::*;
