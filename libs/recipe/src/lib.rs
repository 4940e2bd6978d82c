//! The recipe: what to train, on what, and how. A setting is declared once, in `settings`; its checks and the
//! reference page derive from that declaration through the JSON Schema.

mod changes;
mod load;
mod schema;
mod settings;

pub use changes::forbidden_changes;
pub use load::{from_value, load, load_document, set, to_yaml};
pub use schema::{reference_table, schema};
pub use settings::*;
