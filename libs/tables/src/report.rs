//! What became of the rows that were read.

use std::{collections::BTreeMap, fmt};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Row, Shape, counted};

const MOST_LISTED: usize = 10_000;
const MOST_NOTES: usize = 50;
/// In a message: reasons, and lines for each.
const REASONS_SHOWN: usize = 50;
const LINES_SHOWN: usize = 50;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct BadRow {
    pub file: String,
    pub line: usize,
    /// The column at fault, where it is one.
    pub field: Option<String>,
    pub reason: String,
}

impl BadRow {
    pub fn new(row: &Row, field: Option<&str>, reason: impl fmt::Display) -> Self {
        Self { file: row.file.to_string(), line: row.line, field: field.map(Into::into), reason: format!("{reason:#}") }
    }
}

impl fmt::Display for BadRow {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&place_and_reason(&self.file, &[self.line], &self.field, &self.reason))
    }
}

fn place_and_reason(file: &str, lines: &[usize], field: &Option<String>, reason: &str) -> String {
    let numbers: Vec<_> = lines.iter().map(usize::to_string).collect();
    let field = field.as_ref().map(|field| format!(", `{field:.60}`")).unwrap_or_default();
    format!("{file}, line{} {}{field}: {reason}", if lines.len() == 1 { "" } else { "s" }, numbers.join(", "))
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub kept: usize,
    pub bad: usize,
    /// Those of them in which something is empty.
    pub empty: usize,
    /// The first ten thousand.
    pub bad_rows: Vec<BadRow>,
    /// Whether the file that is being read may have bad rows, and whether one that may not has had any.
    pub skips_bad_rows: bool,
    is_refused: bool,
    /// The languages to translate from and into, where they were guessed.
    pub(crate) direction: Option<(String, String)>,
    pub notes: Vec<String>,
    pub shape: Option<Shape>,
    /// Each role's column, in the first file.
    pub columns: BTreeMap<String, String>,
    /// Added to a refusal.
    pub advice: Option<String>,
}

impl Report {
    pub fn add_bad(&mut self, row: BadRow) {
        self.bad += 1;
        self.is_refused |= !self.skips_bad_rows;
        self.empty += usize::from(row.reason.ends_with("is empty"));
        if self.bad_rows.len() < MOST_LISTED {
            self.bad_rows.push(BadRow { reason: format!("{:.500}", row.reason), ..row });
        }
    }

    /// Counts as bad the rows of `refused`, which had been kept.
    pub fn withdraw(&mut self, refused: Self) {
        (self.kept, self.bad) = (self.kept - refused.bad, self.bad + refused.bad);
        self.is_refused |= refused.bad > 0 && !self.skips_bad_rows;
        self.bad_rows.extend(refused.bad_rows.into_iter().take(MOST_LISTED - self.bad_rows.len()));
    }

    /// For rows that are only the start of a file: a parent may lie past them.
    pub fn forget_orphans(&mut self) {
        self.bad_rows.retain(|row| row.field.is_none() || row.field.as_ref() != self.columns.get("parent_id"));
        self.bad = self.bad_rows.len();
        self.is_refused &= self.bad > 0;
    }

    pub fn add_note(&mut self, note: String) {
        if self.notes.len() < MOST_NOTES && !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// Fails on bad rows, unless they are to be skipped, and where none is left of `what`.
    pub fn ensure_usable(&self, what: &str) -> Result<()> {
        let advice = self.advice.as_ref().map(|advice| format!("\n{advice}")).unwrap_or_default();
        ensure!(self.kept + self.bad > 0, "{what} has no rows");
        ensure!(self.kept > 0, "{what} has no usable rows:{}{advice}", self.listing());
        if self.is_refused {
            bail!(
                "{} of {} cannot be used:{}\nRepair them, or leave them out with `data.bad_rows: skip` (--skip-bad-rows).",
                self.bad,
                counted(self.kept + self.bad, "row"),
                self.listing()
            );
        }
        Ok(())
    }

    pub fn warnings(&self) -> Vec<String> {
        let skipped = (self.bad > 0 && !self.is_refused)
            .then(|| format!("skipped {} of {}:{}", self.bad, counted(self.kept + self.bad, "row"), self.listing()));
        self.notes.iter().cloned().chain(skipped).collect()
    }

    /// A line for each file, field and reason.
    fn listing(&self) -> String {
        let mut lines: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        self.bad_rows
            .iter()
            .for_each(|row| lines.entry((&row.file, &row.field, &row.reason)).or_default().push(row.line));
        let mut groups: Vec<_> = lines.into_iter().collect();
        groups.iter_mut().for_each(|(_, lines)| lines.sort_unstable());
        groups.sort_by_key(|((file, ..), lines)| (*file, lines[0]));
        let (mut listing, mut shown) = (String::new(), 0);
        for ((file, field, reason), lines) in groups.into_iter().take(REASONS_SHOWN) {
            let lines = &lines[..lines.len().min(LINES_SHOWN)];
            listing += &format!("\n  {}", place_and_reason(file, lines, field, reason));
            shown += lines.len();
        }
        if shown < self.bad {
            listing += &format!(
                "\n  and {} more; `bad-rows` lists them, under `luthier data` or `luthier datasets`",
                self.bad - shown
            );
        }
        listing
    }
}
