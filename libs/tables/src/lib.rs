//! Data files to rows, and rows to samples. Everything streams, rows read = rows kept + rows reported, and text
//! arrives unchanged.

mod files;
mod insight;
mod read;
mod report;
mod shapes;
mod split;
mod write;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use files::{DataFile, Input, Inputs, MAX_FILES, Stored, arrange, gather, is_data, pair, splits_by_name};
pub use insight::{
    Bucket, ColumnInsight, Count, Histogram, Insight, Inspection, LengthCounts, Lengths, Repeats, SplitInsight,
    TokenInsight, inspect,
};
pub use read::{entries, extension};
pub use report::{BadRow, Report};
pub use shapes::{Conversation, Message, Record, Role, Sample, Shape, assemble, read_records};
pub use split::{Keys, describe_overlap, hold_out, mix, sample};
pub use write::CsvWriter;

/// The column of text that comes as GPT-2's tokens.
const GPT2_IDS: &str = "gpt2_ids";

pub type Cells = Map<String, Value>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Row {
    #[schema(value_type = String)]
    pub file: Arc<str>,
    /// Where the row starts in its file, from 1. In Parquet, the row's number.
    pub line: usize,
    #[schema(value_type = Object)]
    pub cells: Cells,
    /// Whether this is the next piece of the long text in the row before.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub continues: bool,
}

/// What reading a file gives.
#[derive(Debug)]
pub enum Entry {
    Row(Row),
    Bad(BadRow),
    /// Something that was guessed or passed over.
    Note(String),
}

impl Row {
    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        fn size(value: &Value) -> usize {
            16 + match value {
                Value::String(text) => text.len(),
                Value::Array(items) => items.iter().map(size).sum(),
                Value::Object(fields) => fields.values().map(size).sum(),
                _ => 0,
            }
        }
        16 + self.cells.values().map(size).sum::<usize>()
    }

    /// Whether any cell holds `text`, which must be in lower case.
    pub fn contains(&self, text: &str) -> bool {
        fn holds(value: &Value, wanted: &str) -> bool {
            match value {
                Value::Null => false,
                Value::String(text) if wanted.is_ascii() => text.to_ascii_lowercase().contains(wanted),
                Value::String(text) => text.to_lowercase().contains(wanted),
                Value::Array(items) => items.iter().any(|item| holds(item, wanted)),
                Value::Object(fields) => fields.values().any(|field| holds(field, wanted)),
                other => other.to_string().contains(wanted),
            }
        }
        self.cells.values().any(|cell| holds(cell, text))
    }
}

/// A value as text: JSON, unless it is text already.
fn as_text(value: &Value) -> std::borrow::Cow<'_, str> {
    match value {
        Value::Null => "".into(),
        Value::String(text) => text.into(),
        other => other.to_string().into(),
    }
}

fn is_blank(text: &str) -> bool {
    text.trim_start().is_empty()
}

fn listed<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    names.into_iter().take(20).map(|name| format!("`{:.60}`", name.as_ref())).collect::<Vec<_>>().join(", ")
}

/// As in "1 row" and "2 rows".
fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
