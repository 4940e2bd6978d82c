//! The recipe: what to train, on what, and how. A setting is declared once, in `settings` or `data`; its checks and the
//! reference page derive from that declaration through the JSON Schema.

mod changes;
mod data;
mod load;
mod schema;
mod settings;

pub use changes::forbidden_changes;
pub use data::*;
pub use load::{anchor_sources, from_value, load, load_document, part_from_value, set, to_yaml};
pub use schema::{reference_table, schema};
pub use settings::*;
