//! Rows as what a model learns from: conversations, preferences, translations, labelled or scored text, or text.

mod layout;
mod messages;
mod names;
mod sample;
#[cfg(test)]
mod tests;
mod trees;

use anyhow::{Context, Result};
use luthier_recipe::{BadRows, Reading};
use serde::{Deserialize, Serialize};

use self::{layout::Layout, trees::Trees};
pub use self::{
    layout::Shape,
    messages::{Conversation, Message, Role, is_message_list},
    names::{is_known, is_required},
    sample::{Sample, number},
};
use crate::{BadRow, Entry, Input, Keys, Report, Row, entries};

/// A file's shape is judged by its first rows.
const HEAD_ROWS: usize = 1000;
const HEAD_BYTES: usize = 4 << 20;

/// A row that is kept.
#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Record {
    #[serde(flatten)]
    pub row: Row,
    /// What a model would learn from: `messages` and any `tools`, with `chosen` and `rejected` for a preference;
    /// `source` and `target`; or `text`, with any `text_pair`, `labels` or `scores`. Null where the shape cannot be told,
    /// and for a row that is only a prompt in a tree.
    #[schema(value_type = Option<Object>)]
    pub sample: Option<Sample>,
    #[serde(skip)]
    pub keys: Keys,
}

impl Record {
    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        self.row.bytes() + self.sample.iter().flat_map(Sample::texts).map(|(text, _)| text.len()).sum::<usize>()
    }
}

/// Gives `keep` each usable row among the first `limit`, in order. Without `wanted`, the shape is the first file's.
pub fn read_records(
    input: &Input,
    wanted: Option<Shape>,
    limit: Option<usize>,
    report: &mut Report,
    mut keep: impl FnMut(Record) -> Result<()>,
) -> Result<()> {
    let mut left = limit.unwrap_or(usize::MAX);
    for file in &input.files {
        let mut all = entries(file);
        let next = || {
            let entry = (left > 0).then(|| all.next())??;
            left -= usize::from(!matches!(entry, Ok(Entry::Note(_))));
            Some(entry)
        };
        assemble(std::iter::from_fn(next), &file.reading, wanted, report, &mut keep)?;
    }
    Ok(())
}

/// Like [`read_records`], for rows that have been read already.
pub fn assemble(
    entries: impl Iterator<Item = Result<Entry>>,
    reading: &Reading,
    wanted: Option<Shape>,
    report: &mut Report,
    keep: &mut dyn FnMut(Record) -> Result<()>,
) -> Result<()> {
    report.skips_bad_rows = reading.bad_rows == Some(BadRows::Skip);
    let mut assembler = Assembler { reading, wanted, report, keep, file: File::default(), document: 0 };
    for entry in entries {
        match entry? {
            Entry::Row(row) => assembler.push(row)?,
            Entry::Bad(row) => assembler.report.add_bad(row),
            Entry::Note(note) => assembler.report.add_note(note),
        }
    }
    assembler.end_file()
}

struct Assembler<'a> {
    reading: &'a Reading,
    wanted: Option<Shape>,
    report: &'a mut Report,
    keep: &'a mut dyn FnMut(Record) -> Result<()>,
    file: File,
    /// The unit of the latest row.
    document: u64,
}

/// Each of an archive's files has its own columns and its own trees.
#[derive(Default)]
struct File {
    name: std::sync::Arc<str>,
    head: Vec<Row>,
    head_bytes: usize,
    is_judged: bool,
    layout: Option<Layout>,
    trees: Option<Trees>,
}

impl Assembler<'_> {
    fn push(&mut self, row: Row) -> Result<()> {
        if row.file != self.file.name {
            self.end_file()?;
            self.file.name = row.file.clone();
        }
        if self.file.is_judged {
            return self.shape(row);
        }
        self.file.head_bytes += row.bytes();
        self.file.head.push(row);
        if self.file.head.len() < HEAD_ROWS && self.file.head_bytes < HEAD_BYTES { Ok(()) } else { self.judge() }
    }

    fn judge(&mut self) -> Result<()> {
        let (head, name) = (std::mem::take(&mut self.file.head), &self.file.name);
        self.file.is_judged = true;
        let is_first = self.report.kept == 0;
        let wanted = self.wanted.or(self.report.shape);
        // The first file's direction holds for all.
        let mut reading = self.reading.clone();
        if reading.source_language.is_none() && reading.target_language.is_none() {
            (reading.source_language, reading.target_language) = self.report.direction.clone().unzip();
        }
        match Layout::find(&head, &reading, wanted) {
            _ if wanted.is_none() && !is_first => {}
            Err(error) if wanted.is_none() && self.reading.columns.given().is_empty() => {
                self.report.add_note(format!("{name}: {error:#}"))
            }
            found => {
                let layout = found.with_context(|| format!("cannot use {name}"))?;
                layout.note().into_iter().for_each(|note| self.report.add_note(format!("{name}: {note}")));
                if self.report.shape.replace(layout.shape).is_none() {
                    (self.report.columns, self.report.advice) = (layout.columns(), layout.advice(&head));
                }
                if let (Some((source, target)), None) =
                    (&layout.direction, reading.source_language.or(reading.target_language))
                {
                    self.report.add_note(format!(
                        "{name}: translating `{source}` into `{target}`; data.source_language and data.target_language turn that round"
                    ));
                    self.report.direction.clone_from(&layout.direction);
                }
                self.file.trees = layout.is_tree().then(Trees::new).transpose()?;
                self.file.layout = Some(layout);
            }
        }
        head.into_iter().try_for_each(|row| self.shape(row))
    }

    fn shape(&mut self, row: Row) -> Result<()> {
        let Some(layout) = &mut self.file.layout else { return self.settle(row, Ok(None), None) };
        let place = || format!("cannot use {}: line {} brings new columns", row.file, row.line);
        if let Some(note) = layout.admit(&row, self.reading).with_context(place)? {
            self.report.add_note(format!("{}: {note}", row.file));
        }
        if let Some(trees) = &mut self.file.trees {
            return trees.push(&row, layout);
        }
        let sample = layout.sample(&[], &row);
        self.settle(row, sample.map(Some), None)
    }

    /// `root` is the unit of the row's tree.
    fn settle(&mut self, row: Row, sample: Result<Option<Sample>, BadRow>, root: Option<u64>) -> Result<()> {
        let sample = match sample {
            Ok(sample) => sample,
            Err(row) => {
                self.report.add_bad(row);
                return Ok(());
            }
        };
        let mut keys = sample.as_ref().map_or_else(|| sample::keys_of_cells(&row.cells), Sample::keys);
        if row.continues {
            (keys.opening, keys.unit) = (self.document, self.document);
        }
        keys.unit = root.unwrap_or(keys.unit);
        self.document = keys.unit;
        self.report.kept += 1;
        (self.keep)(Record { row, sample, keys })
    }

    fn end_file(&mut self) -> Result<()> {
        if !self.file.head.is_empty() {
            self.judge()?;
        }
        let File { layout: Some(layout), trees: Some(trees), .. } = std::mem::take(&mut self.file) else {
            return Ok(());
        };
        trees.walk(&layout, |row, sample, root| self.settle(row, sample, Some(root)))
    }
}
