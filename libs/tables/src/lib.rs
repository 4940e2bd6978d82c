//! Data files to rows, and rows to conversations. Rows read = rows kept + rows reported, and text arrives unchanged.

mod chains;
mod columns;
mod conversation;
mod delimited;
mod json;
mod text;

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value};

pub use conversation::{Conversation, Conversations, Message, Role, Skipped, conversations};

pub struct Table {
    pub rows: Vec<Row>,
    /// The encoding that was guessed, where it is not Unicode.
    pub guessed_encoding: Option<&'static str>,
}

#[derive(Debug, PartialEq)]
pub struct Row {
    /// Where the row starts in its file, from 1.
    pub line: usize,
    pub cells: Map<String, Value>,
}

/// Reads the first `limit` rows of a JSON, JSON Lines or CSV file.
pub fn read(path: &Path, encoding: Option<&str>, limit: Option<usize>) -> Result<Table> {
    let read = || {
        if path.to_string_lossy().contains("://") {
            bail!("only local files are read; download it first");
        }
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        if ["parquet", "xlsx", "xls", "ods", "arrow", "gz", "zst", "zip"].contains(&extension.as_str()) {
            bail!(".{extension} files are not supported; save the rows as JSON, JSON Lines or CSV");
        }
        let (text, guessed_encoding) = text::read(path, encoding)?;
        let is_json = match extension.as_str() {
            "json" | "jsonl" | "ndjson" => true,
            "csv" | "tsv" => false,
            _ => text.trim_start().starts_with(['{', '[']),
        };
        let limit = limit.unwrap_or(usize::MAX);
        let rows = if is_json { json::rows(&text, limit)? } else { delimited::rows(&text, limit)? };
        Ok(Table { rows, guessed_encoding })
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
