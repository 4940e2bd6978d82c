//! CSV and its relatives. Every cell is text. The `csv` crate cannot serve here: it lets a stray quote swallow the
//! rows after it, and drops the quotes of `"a" b`.

use anyhow::Result;
use luthier_recipe::Reading;
use memchr::{memchr, memchr2, memrchr};

use super::{
    Sink,
    dialects::Head,
    grid::{Grid, SAMPLE_ROWS},
    text::{ROW_BYTES, Text, UNDECODED},
};
use crate::counted;

#[derive(Clone, Copy)]
pub struct Dialect {
    /// The newline, where there is one column.
    pub delimiter: u8,
    pub newline: u8,
    pub quote: Option<u8>,
    /// Whether a quote within quotes is written `\"`.
    pub has_backslashes: bool,
    /// Typed by hand, a file may have a space after every delimiter.
    pub is_spaced: bool,
}

#[derive(Default)]
pub struct Record {
    pub cells: Vec<String>,
    is_undecoded: bool,
    /// A cell was in quotes, and could not have done without.
    pub needs_quotes: bool,
    /// A cell starts with a quote that does not end it, which is kept as text.
    pub has_stray: bool,
    /// Such a quote has no partner on its line.
    is_unclosed: bool,
}

enum Quoted {
    /// The bytes up to the next delimiter or newline, and the cell.
    Cell(usize, Vec<u8>),
    Stray {
        is_unclosed: bool,
    },
}

impl Dialect {
    pub fn record(self, bytes: &[u8], is_end: bool) -> Option<(usize, Record)> {
        // With whole lines, only an open quote needs more.
        let bytes = if is_end { bytes } else { &bytes[..=memrchr(self.newline, bytes)?] };
        let (mut at, mut record) = (0, Record::default());
        loop {
            at += usize::from(self.is_spaced && at > 0 && bytes.get(at) == Some(&b' '));
            let rest = &bytes[at..];
            let opening = self.quote.filter(|quote| rest.first() == Some(quote));
            let (length, cell) = match opening.map(|quote| self.quoted(rest, quote, is_end)) {
                Some(None) => return None,
                Some(Some(Quoted::Cell(length, cell))) => {
                    let is_special =
                        |&byte: &u8| byte == self.delimiter || byte == self.newline || Some(byte) == self.quote;
                    record.needs_quotes = record.needs_quotes || cell.iter().any(is_special);
                    (length, cell)
                }
                stray => {
                    record.has_stray |= stray.is_some();
                    record.is_unclosed |= matches!(stray, Some(Some(Quoted::Stray { is_unclosed: true })));
                    let length = memchr2(self.delimiter, self.newline, rest).unwrap_or(rest.len());
                    let is_crlf = rest.get(length) == Some(&b'\n') && rest[..length].ends_with(b"\r");
                    (length, rest[..length - usize::from(is_crlf)].to_vec())
                }
            };
            record.cells.push(String::from_utf8(cell).unwrap_or_else(|error| {
                record.is_undecoded = true;
                String::from_utf8_lossy(error.as_bytes()).into()
            }));
            at += length + 1;
            if bytes.get(at - 1).is_none_or(|&byte| byte == self.newline) || record.cells.len() > 1 << 16 {
                return Some((at.min(bytes.len()), record));
            }
        }
    }

    fn quoted(self, bytes: &[u8], quote: u8, is_end: bool) -> Option<Quoted> {
        let (mut at, mut cell, escape) = (1, Vec::new(), if self.has_backslashes { b'\\' } else { quote });
        loop {
            let Some(length) = memchr2(quote, escape, &bytes[at..]) else {
                return is_end.then_some(Quoted::Stray { is_unclosed: true });
            };
            cell.extend_from_slice(&bytes[at..at + length]);
            at += length + 1;
            match (bytes[at - 1], bytes.get(at)) {
                (first, Some(&second)) if first == escape && (second == quote || second == escape) => {
                    cell.push(second);
                    at += 1;
                }
                (first, _) if first != quote => cell.push(first),
                _ => break,
            }
        }
        let is_padding =
            |&&byte: &&u8| (byte == b' ' || byte == b'\r') && byte != self.delimiter && byte != self.newline;
        at += bytes[at..].iter().take_while(is_padding).count();
        Some(match bytes.get(at) {
            Some(&next) if next != self.delimiter && next != self.newline => {
                Quoted::Stray { is_unclosed: memchr(self.newline, &cell).is_some() }
            }
            _ => Quoted::Cell(at, cell),
        })
    }
}

pub fn read(text: &mut Text, reading: &Reading, sink: &mut Sink) -> Result<()> {
    let (dialect, quoted_rows) = Head::of(text).detect(reading)?;
    text.newline = dialect.newline;
    if dialect.quote.is_none() && reading.quote.is_none() {
        sink.note("read with quotes as text, since most have no partner; if that is wrong, set data.quote");
    }
    if text.head().starts_with(b"sep=") {
        text.take(ROW_BYTES, |bytes, is_end| dialect.record(bytes, is_end))?;
    }
    let sample = Head::of(text).sample(dialect, SAMPLE_ROWS);
    let advice = format!("quote cells that hold `{}` or a line break", char::from(dialect.delimiter).escape_default());
    let mut grid =
        Grid::new(&sample.iter().map(|record| &record.cells[..]).collect::<Vec<_>>(), reading, Some(advice))?;
    let (width, mut strays) = (grid.width(), (0, 0));
    // Two stray quotes can pass for a quoted cell, which the row's width then gives away.
    let record = |bytes: &[u8], is_end| {
        let (length, record) = dialect.record(bytes, is_end)?;
        let is_suspect = record.cells.len() != width && record.needs_quotes && quoted_rows <= 1;
        let unquoted = is_suspect.then(|| Dialect { quote: None, ..dialect }.record(bytes, is_end)).flatten();
        Some(unquoted.filter(|(_, record)| record.cells.len() == width).unwrap_or((length, record)))
    };
    // Or, where nothing else is quoted, that each of its lines is as wide as a row.
    let may_be_rows = |bytes: &[u8]| {
        let mut lines = bytes.strip_suffix(&[dialect.newline]).unwrap_or(bytes).split(|&byte| byte == dialect.newline);
        let is_row = |line: &[u8]| memchr::memchr_iter(dialect.delimiter, line).count() + 1 == width;
        quoted_rows <= 1 && reading.quote.is_none() && width > 1 && lines.clone().count() > 2 && lines.all(is_row)
    };
    while let Some((line, bytes, record)) = text.take(ROW_BYTES, record)? {
        if record.is_undecoded && grid.is_in_rows() {
            sink.bad(line, None, UNDECODED.into())?;
        } else if record.is_unclosed && quoted_rows > 0 && grid.is_in_rows() {
            sink.bad(line, None, "a cell's opening quote is not closed".into())?;
        } else if record.needs_quotes && may_be_rows(bytes) {
            anyhow::bail!(
                "line {line} starts one quoted cell, or several rows between stray quotes; say which with `data.quote: '\"'` or `none` (--quote)"
            );
        } else {
            strays =
                if record.has_stray { (strays.0 + 1, if strays.0 == 0 { line } else { strays.1 }) } else { strays };
            grid.push(line, record.cells, sink)?;
        }
    }
    if let (count @ 1.., first) = strays {
        sink.note(&format!("stray quotes were kept as text in {}, the first at line {first}", counted(count, "row")));
    }
    grid.finish(sink);
    Ok(())
}
