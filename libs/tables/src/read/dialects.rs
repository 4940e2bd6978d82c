//! A CSV's dialect: the one in which its first rows look most like a table.

use std::cmp::Reverse;

use anyhow::{Result, bail};
use luthier_recipe::Reading;
use memchr::{memchr2, memmem};

use super::{
    delimited::{Dialect, Record},
    grid::{self, Fit, SAMPLE_ROWS},
    text::Text,
};
use crate::is_blank;

/// In the order in which they win a tie.
const DELIMITERS: [u8; 4] = *b"\t;,|";
/// Quotes may be rare, so more rows are searched for them.
const QUOTE_ROWS: usize = 2000;

/// The start of a file.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    bytes: &'a [u8],
    is_whole: bool,
}

impl<'a> Head<'a> {
    pub fn of(text: &'a Text) -> Self {
        Self { bytes: text.head(), is_whole: text.is_whole() }
    }

    /// The first records that are not blank.
    pub fn sample(mut self, dialect: Dialect, most: usize) -> Vec<Record> {
        let next = || {
            let (length, record) = dialect.record(self.bytes, self.is_whole).filter(|_| !self.bytes.is_empty())?;
            self.bytes = &self.bytes[length..];
            Some(record)
        };
        std::iter::from_fn(next).filter(|record| !record.cells.iter().all(|cell| is_blank(cell))).take(most).collect()
    }

    fn fit(self, dialect: Dialect) -> Fit {
        grid::fit(&self.sample(dialect, SAMPLE_ROWS).iter().map(|record| &record.cells[..]).collect::<Vec<_>>())
    }

    /// How many rows have stray quotes, and how many need the quotes that they have.
    fn quoting(self, dialect: Dialect) -> (usize, usize) {
        let sample = self.sample(dialect, QUOTE_ROWS);
        (
            sample.iter().filter(|record| record.has_stray).count(),
            sample.iter().filter(|record| record.needs_quotes).count(),
        )
    }

    /// Also gives how many rows show that the file quotes its cells.
    pub fn detect(self, reading: &Reading) -> Result<(Dialect, usize)> {
        let (newline, stated_quote) = (self.newline(), character("quote", &reading.quote)?);
        let one_column = Dialect {
            delimiter: newline,
            newline,
            quote: stated_quote.unwrap_or(Some(b'"')),
            has_backslashes: false,
            is_spaced: false,
        };
        let announced = self.bytes.strip_prefix(b"sep=").and_then(|rest| rest.first().copied());
        let stated = character("delimiter", &reading.delimiter)?.map(|stated| stated.unwrap_or(newline)).or(announced);
        let delimiters = stated.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref);
        let candidates = delimiters
            .iter()
            .flat_map(|&delimiter| self.variants(Dialect { delimiter, ..one_column }, stated_quote.is_some()));
        let fitting = candidates
            .map(|dialect| (self.fit(dialect), dialect))
            .filter(|(fit, _)| fit.has_columns || stated.is_some());
        let best = fitting
            .min_by_key(|&(fit, dialect)| (Reverse(fit), self.quoting(dialect).0))
            .map_or(one_column, |(_, dialect)| dialect);

        let ((strays, needed), is_header_quoted) = (self.quoting(best), self.bytes.starts_with(b"\""));
        // Many a TSV is written without quoting. Where most opening quotes are strays, the others are text too.
        let is_unquoted = strays > needed && best.delimiter == b'\t' && !is_header_quoted && stated_quote.is_none();
        Ok(if is_unquoted {
            (Dialect { quote: None, ..best }, 0)
        } else {
            (best, needed + usize::from(is_header_quoted))
        })
    }

    /// Excel's Macintosh CSV ends every row with CR alone.
    fn newline(self) -> u8 {
        let is_first = memchr2(b'\r', b'\n', self.bytes).is_some_and(|at| self.bytes[at] == b'\r');
        let is_ever_paired = memmem::find(self.bytes, b"\r\n").is_some_and(|at| !self.bytes[..at].contains(&b'"'));
        if is_first && !is_ever_paired && self.bytes.last() != Some(&b'\n') { b'\r' } else { b'\n' }
    }

    /// The ways of quoting that a delimiter may go with, the likeliest first.
    fn variants(self, plain: Dialect, is_quote_stated: bool) -> Vec<Dialect> {
        let sample = self.sample(plain, 10);
        let is_spaced = |record: &Record| record.cells[1..].iter().all(|cell| cell.starts_with(' '));
        let mut wide = sample.iter().filter(|record| record.cells.len() > 1);
        // A quoted cell with the delimiter in it is cut in two here, so the header decides.
        let header = wide.clone().find(|record| grid::known_names(&record.cells) > 1);
        let plain = Dialect {
            is_spaced: header.map_or_else(|| wide.clone().count() > 1 && wide.all(is_spaced), is_spaced),
            ..plain
        };
        let (mut variants, single) = (vec![plain], Dialect { quote: Some(b'\''), ..plain });
        variants.extend(memmem::find(self.bytes, b"\\\"").map(|_| Dialect { has_backslashes: true, ..plain }));
        let opens_cells = self.bytes.starts_with(b"'")
            || [plain.delimiter, plain.newline]
                .iter()
                .any(|&before| memmem::find(self.bytes, &[before, b'\'']).is_some());
        if !is_quote_stated && opens_cells && self.quoting(single).0 == 0 {
            variants.insert(if self.bytes.starts_with(b"'") { 0 } else { variants.len() }, single);
        }
        variants
    }

    /// Whether text that is not named as a table is one all the same.
    pub fn is_table(self) -> bool {
        self.detect(&Reading::default()).is_ok_and(|(dialect, _)| {
            let (fit, sample) = (self.fit(dialect), self.sample(dialect, SAMPLE_ROWS));
            // Prose and code are indented with tabs too.
            let is_tabbed = dialect.delimiter == b'\t'
                && sample.len() > 1
                && sample.iter().all(|record| !record.cells[0].is_empty());
            fit.has_columns && ((fit.known_names >= 2 && fit.per_mille >= 500) || (is_tabbed && fit.per_mille == 1000))
        })
    }
}

/// A setting, where it is given.
fn character(key: &str, setting: &Option<String>) -> Result<Option<Option<u8>>> {
    Ok(match setting.as_deref().map(str::as_bytes) {
        None => None,
        Some(b"none") => Some(None),
        Some(b"tab" | b"\\t") => Some(Some(b'\t')),
        Some([byte]) if !b"\r\n".contains(byte) => Some(Some(*byte)),
        _ => bail!("data.{key}: expected one ASCII character, `tab` or `none`"),
    })
}
