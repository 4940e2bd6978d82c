//! Data files to rows, and rows to conversations. Rows read = rows kept + rows reported, and text arrives unchanged.

mod chains;
mod columns;
mod conversation;
mod delimited;
mod json;
mod text;

use std::{borrow::Cow, fs, path::Path};

use anyhow::{Context, Result, bail, ensure};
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

/// How much of a file [`read_head`] is meant to be given.
pub const HEAD_BYTES: usize = 4 << 20;
const MAX_FILE_BYTES: u64 = 4 << 30;

/// Reads the first `limit` rows of a JSON, JSON Lines or CSV file.
pub fn read(path: &Path, encoding: Option<&str>, limit: Option<usize>) -> Result<Table> {
    let load = || {
        ensure!(!path.to_string_lossy().contains("://"), "only local files are read; download it first");
        ensure!(fs::metadata(path)?.len() <= MAX_FILE_BYTES, "a data file may hold at most 4 GiB");
        Ok(Cow::from(fs::read(path)?))
    };
    parse(path, load, true, encoding, limit)
}

/// Like [`read`], from the first bytes of the file `name`. Unless they are the whole file, a row that they cut is
/// left out, and there may be no rows.
pub fn read_head(
    name: &Path,
    bytes: &[u8],
    is_whole: bool,
    encoding: Option<&str>,
    limit: Option<usize>,
) -> Result<Table> {
    parse(name, || Ok(bytes.into()), is_whole, encoding, limit)
}

fn parse<'a>(
    name: &Path,
    load: impl FnOnce() -> Result<Cow<'a, [u8]>>,
    is_whole: bool,
    encoding: Option<&str>,
    limit: Option<usize>,
) -> Result<Table> {
    let parse = || {
        let extension = name.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        if ["parquet", "xlsx", "xls", "ods", "arrow", "gz", "zst", "zip"].contains(&extension.as_str()) {
            bail!(".{extension} files are not supported; save the rows as JSON, JSON Lines or CSV");
        }
        let bytes = load()?;
        // An ASCII byte below 0x30 ends a character in every encoding but UTF-16, where a pair must stay whole too.
        let is_end = |&end: &usize| end % 2 == 0 && bytes[end - 1] < 0x30 && !(0xd8..0xdc).contains(&bytes[end - 2]);
        let end = if is_whole { bytes.len() } else { (2..=bytes.len()).rfind(is_end).unwrap_or(0) };
        let (text, guessed_encoding) = text::decode(&bytes[..end], encoding)?;
        let is_json = match extension.as_str() {
            "json" | "jsonl" | "ndjson" => true,
            "csv" | "tsv" => false,
            _ => text.trim_start().starts_with(['{', '[']),
        };
        let limit = limit.unwrap_or(usize::MAX);
        let rows = match (is_json, is_whole) {
            (true, true) => json::rows(&text, limit)?,
            (true, false) => json::rows(&json::whole_rows(&text), limit)?,
            (false, _) => delimited::rows(&text, limit, is_whole)?,
        };
        Ok(Table { rows, guessed_encoding })
    };
    parse().with_context(|| format!("cannot read {}", name.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_cut_anywhere_gives_the_first_rows_unchanged() {
        let files = [
            ("a.jsonl", "{\"a\": \"é 😀 日本\"}\n".repeat(9)),
            ("a.json", format!("[\n{}{{}}]", " {\"a\": [\"é 😀\", {}]},\n".repeat(9))),
            ("a.csv", format!("prompt;answer\r\n{}", "\"é;\n😀\";日 本\r\n".repeat(9))),
        ];
        for (name, text) in files {
            let wide = "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect();
            for bytes in [text.into_bytes(), wide] {
                let head = |end, is_whole| read_head(name.as_ref(), &bytes[..end], is_whole, None, None).unwrap().rows;
                let all = head(bytes.len(), true);
                (bytes.len() / 4..bytes.len())
                    .for_each(|end| assert!(all.starts_with(&head(end, false)), "{name} {end}"));
                assert!(head(bytes.len() - 1, false).len() >= 7, "{name}");
            }
        }
    }
}
