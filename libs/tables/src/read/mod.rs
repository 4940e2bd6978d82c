//! A file's rows. Each format pushes them into a [`Sink`], on a thread of its own.

pub mod archive;
mod delimited;
mod dialects;
mod grid;
mod json;
pub mod nanogpt;
mod parquet;
mod plain;
#[cfg(test)]
mod tests;
mod text;
mod workbook;

use std::{
    fs::File,
    io::{self, Read, Seek},
    mem,
    sync::{
        Arc,
        mpsc::{SyncSender, sync_channel},
    },
    thread,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use luthier_recipe::{Format, Reading};

use self::text::Text;
use crate::{BadRow, Cells, DataFile, Entry, Row};

const BATCH_BYTES: usize = 1 << 18;
pub const MAX_COLUMNS: usize = 16384;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Csv,
    Json,
    Text,
    Parquet,
    Workbook,
    Zip,
    /// Data, in a format that is not read.
    Unread,
    Unknown,
}

/// In lower case, and looking past `.gz` and `.zst`.
pub fn extension(name: &str) -> String {
    let name = name.to_lowercase();
    let mut parts = name.rsplit('/').next().unwrap_or_default().split('.').skip(1);
    parts.by_ref().filter(|part| !["gz", "gzip", "zst", "zstd"].contains(part)).last().unwrap_or_default().into()
}

impl Kind {
    pub fn of(name: &str) -> Self {
        match extension(name).as_str() {
            "csv" | "tsv" | "tab" | "psv" => Self::Csv,
            "json" | "jsonl" | "ndjson" => Self::Json,
            "txt" | "text" | "md" | "markdown" | "rst" => Self::Text,
            "parquet" | "pq" => Self::Parquet,
            "xlsx" | "xlsm" => Self::Workbook,
            "zip" => Self::Zip,
            "xls" | "xlsb" | "ods" | "numbers" | "arrow" | "feather" | "pkl" | "tar" | "tgz" | "7z" | "rar" | "bz2"
            | "xz" => Self::Unread,
            _ => Self::Unknown,
        }
    }
}

/// Every row of a file, with the bad ones and any notes. An error ends it.
pub fn entries(file: &DataFile) -> impl Iterator<Item = Result<Entry>> + use<> {
    let ((sender, batches), file) = (sync_channel(2), file.clone());
    let name = file.content.name.clone();
    let reader = thread::spawn(move || {
        let mut sink =
            Sink { file: file.content.name.as_str().into(), sender, batch: Vec::new(), batch_bytes: 0, room: 0 };
        let outcome = read(&file, &mut sink).with_context(|| format!("cannot read {}", sink.file));
        sink.flush().and(outcome)
    });
    // Some damage makes the Parquet and workbook libraries panic.
    let ending = move || reader.join().unwrap_or_else(|_| Err(anyhow!("cannot read {name}: it is damaged"))).err();
    batches.into_iter().flatten().map(Ok).chain(std::iter::once_with(ending).flatten().map(Err))
}

pub struct Sink {
    file: Arc<str>,
    sender: SyncSender<Vec<Entry>>,
    batch: Vec<Entry>,
    batch_bytes: usize,
    /// How many more bytes of rows the file may give.
    room: u64,
}

impl Sink {
    fn row(&mut self, line: usize, cells: Cells) -> Result<()> {
        self.piece(line, cells, false)
    }

    fn piece(&mut self, line: usize, cells: Cells, continues: bool) -> Result<()> {
        ensure!(cells.len() <= MAX_COLUMNS, "line {line} has more than {MAX_COLUMNS} columns");
        let row = Row { file: self.file.clone(), line, cells, continues };
        self.push(row.bytes(), Entry::Row(row))
    }

    fn bad(&mut self, line: usize, field: Option<&str>, reason: String) -> Result<()> {
        let row = BadRow { file: self.file.to_string(), line, field: field.map(Into::into), reason };
        self.push(256, Entry::Bad(row))
    }

    fn note(&mut self, note: &str) {
        self.batch.push(Entry::Note(format!("{}: {note}", self.file)));
    }

    /// A recipe's settings serve all of its files, so one that is of no use for this file is no error.
    fn note_unused(&mut self, reading: &Reading, used: &[&str]) {
        let given = serde_json::json!(reading);
        let keys = ["format", "encoding", "delimiter", "quote", "header", "sheet"].into_iter();
        keys.filter(|key| !given[key].is_null() && !used.contains(key))
            .for_each(|key| self.note(&format!("data.{key} does not apply to it")));
    }

    fn push(&mut self, bytes: usize, entry: Entry) -> Result<()> {
        self.room = self.room.checked_sub(bytes as u64).context(archive::TOO_LARGE)?;
        self.batch.push(entry);
        self.batch_bytes += bytes;
        if self.batch_bytes >= BATCH_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        self.batch_bytes = 0;
        self.sender.send(mem::take(&mut self.batch)).ok().context("no more rows are wanted")
    }
}

fn read(DataFile { content, target, inner_split, reading, .. }: &DataFile, sink: &mut Sink) -> Result<()> {
    let mut file = File::open(&content.path)?;
    sink.room = archive::most_expanded(file.metadata()?.len());
    if crate::files::holds_ids(&content.name) {
        sink.note_unused(reading, &[]);
        return nanogpt::read(file, target.as_ref().map(|meta| meta.path.as_path()), sink);
    } else if let Some(target) = target {
        let other = File::open(&target.path).with_context(|| target.name.clone())?;
        sink.room += archive::most_expanded(other.metadata()?.len());
        let text = |file| Text::new(archive::expand(file)?, reading);
        return plain::parallel(text(file)?, text(other).with_context(|| target.name.clone())?, &target.name, sink);
    }
    let mut start = Vec::new();
    (&mut file).take(4).read_to_end(&mut start)?;
    file.rewind()?;
    match Kind::of(&content.name) {
        Kind::Zip => archive::each_member(file, inner_split.as_deref(), |name, member| {
            sink.file = format!("{}/{name}", content.name).into();
            ensure!(Kind::of(name) != Kind::Zip, "an archive within an archive is not read; unpack it first");
            read_stream(name, member, reading, sink)
        }),
        _ if start == b"PAR1" => parquet::read(file, reading, sink),
        _ => read_stream(&content.name, file, reading, sink),
    }
}

/// By what the content starts with, and then by the name.
fn read_stream(name: &str, stored: impl Read, reading: &Reading, sink: &mut Sink) -> Result<()> {
    let (start, mut stream) = archive::peek(archive::expand(stored)?, 8)?;
    let (kind, extension) = (Kind::of(name), extension(name));
    let is_zip = start.starts_with(b"PK\x03\x04");
    // Other programs export text under the name .xls.
    if (kind == Kind::Unread && extension != "xls")
        || start.starts_with(b"\xd0\xcf\x11\xe0")
        || start.starts_with(b"%PDF")
    {
        bail!(
            "this format, or a workbook with a password, is not read; save the rows as CSV, JSON Lines, Parquet or xlsx, and pack them with zip, gzip or zstd"
        );
    }
    if is_zip || kind == Kind::Parquet {
        // These are read from their end.
        let mut copy = tempfile::tempfile()?;
        io::copy(&mut stream, &mut copy)?;
        return if is_zip { workbook::read(copy, reading, sink) } else { parquet::read(copy, reading, sink) };
    }
    ensure!(kind != Kind::Workbook, "it is not an xlsx workbook; if it is text, end its name in .csv");
    let mut text = Text::new(stream, reading)?;
    let head = text.head();
    let format = reading.format.unwrap_or_else(|| match kind {
        Kind::Json => Format::Json,
        Kind::Text if extension != "txt" => Format::Text,
        _ if json::is_json(head) => Format::Json,
        Kind::Csv => Format::Csv,
        _ if reading.delimiter.is_some() || reading.header.is_some() || dialects::Head::of(&text).is_table() => {
            Format::Csv
        }
        _ => Format::Text,
    });
    sink.note_unused(
        reading,
        if format == Format::Csv {
            &["format", "encoding", "delimiter", "quote", "header"]
        } else {
            &["format", "encoding"]
        },
    );
    match format {
        Format::Csv => delimited::read(&mut text, reading, sink),
        Format::Json => json::read(&mut text, matches!(extension.as_str(), "jsonl" | "ndjson"), sink),
        Format::Text => plain::document(&mut text, sink),
        Format::Lines => plain::lines(&mut text, sink),
    }?;
    text.note_guess(sink);
    Ok(())
}
