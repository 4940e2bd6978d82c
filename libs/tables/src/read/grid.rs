//! Rows of cells, from a CSV or a sheet: where the header is, if there is one, and each row under it.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use luthier_recipe::{Column, Reading};

use super::Sink;
use crate::{
    Cells, counted, is_blank,
    shapes::{is_known, is_required, number},
};

/// How many rows are looked at to find the header and the delimiter.
pub const SAMPLE_ROWS: usize = 100;
const MOST_TITLES: usize = 20;

/// How much a sample looks like a table. Greater is better.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fit {
    pub has_columns: bool,
    pub known_names: usize,
    /// The share of the rows that are as wide as the first of the table.
    pub per_mille: usize,
}

pub fn fit(sample: &[&[String]]) -> Fit {
    let start = table_start(sample);
    let Some(first) = sample.get(start) else { return Fit::default() };
    let matching = sample[start..].iter().filter(|row| row.len() == first.len()).count();
    let known_names = known_names(first);
    let has_columns = first.len() > 1 && (known_names > 0 || 2 * matching > sample.len() || is_header_like(first));
    Fit { has_columns, known_names, per_mille: 1000 * matching / sample.len() }
}

#[derive(Clone, Copy, PartialEq)]
enum Look {
    Empty,
    Number,
    Word,
    Sentence,
}

fn look(cell: &str) -> Look {
    let cell = cell.trim();
    match cell.split_whitespace().take(5).count() {
        0 => Look::Empty,
        _ if number(cell).is_ok()
            || (cell.starts_with(|c: char| c.is_ascii_digit()) && !cell.contains(char::is_alphabetic)) =>
        {
            Look::Number
        }
        words
            if words > 4
                || cell.len() > 60
                || cell.contains('\n')
                || cell.ends_with(['.', '?', '!', '。', '？', '！']) =>
        {
            Look::Sentence
        }
        _ => Look::Word,
    }
}

fn is_header_like(row: &[String]) -> bool {
    row.iter().all(|cell| matches!(look(cell), Look::Word | Look::Empty))
}

pub fn known_names(row: &[String]) -> usize {
    let known = row.iter().filter(|cell| is_known(cell)).count();
    // One alone may be a label in a row of data.
    if known > 1 || is_header_like(row) { known } else { 0 }
}

fn filled(row: &[String]) -> usize {
    row.iter().filter(|cell| !is_blank(cell)).count()
}

/// Up to the last cell that is filled.
fn used(row: &[String]) -> usize {
    row.iter().rposition(|cell| !is_blank(cell)).map_or(0, |last| last + 1)
}

/// The first row that is not a title.
fn table_start(sample: &[&[String]]) -> usize {
    let early = &sample[..sample.len().min(MOST_TITLES)];
    let mut widths: Vec<_> = sample.iter().map(|row| filled(row)).collect();
    widths.sort_unstable();
    let usual = widths.chunk_by(|a, b| a == b).max_by_key(|same| same.len()).map_or(0, |same| same[0]);
    // pandas leaves its index column unnamed.
    let is_wide = |row: &&[String]| filled(row) > 1 || (row.len() == 2 && is_blank(&row[0]));
    let is_lone_name = early.first().is_some_and(|row| row.len() == 1 && is_known(&row[0]));
    let first =
        early.iter().position(is_wide).filter(|&first| usual > 1 || !is_lone_name && is_header_like(early[first]));
    // A title may have a comma in it, but a table's own rows may have known names as their values.
    let is_after_titles = |&named: &usize| {
        let wide: Vec<_> = early[..named].iter().filter(|row| filled(row) >= filled(early[named])).collect();
        wide.is_empty()
            || (wide.len() <= 2 && is_header_like(early[named]) && wide.iter().all(|row| known_names(row) == 0))
    };
    let named = early.iter().position(|row| known_names(row) > 1).filter(is_after_titles);
    match (named, first) {
        (Some(named), _) => named,
        _ if is_lone_name => 0,
        (None, Some(first)) if known_names(early[first]) > 0 => first,
        (None, Some(first)) => {
            let full = early.iter().position(|row| filled(row) >= usual).filter(|&full| full > first);
            full.filter(|&full| {
                is_header_like(early[full]) && matches!(judge(&sample[full..]), Verdict::Header | Verdict::NoSign)
            })
            .unwrap_or(first)
        }
        (None, None) => early.iter().take(3).position(|row| known_names(row) > 0 && filled(row) == 1).unwrap_or(0),
    }
}

#[derive(PartialEq)]
enum Verdict {
    Header,
    Row,
    NoSign,
    Conflict,
}

/// What a table's first row is. Each column votes, by whether its first cell is unlike the rest.
fn judge(table: &[&[String]]) -> Verdict {
    let [first, rest @ ..] = table else { return Verdict::Header };
    let is_counting = first.len() > 1
        && first.iter().skip(1).zip(0..).all(|(name, at): (_, usize)| {
            name.parse() == Ok(at + usize::from(first[0] == "0")) && ["", "0"].contains(&first[0].as_str())
        });
    let recurs = |column: usize| rest.iter().any(|row| row != first && row.get(column) == first.get(column));
    if known_names(first) > 1
        || is_counting
        || (is_header_like(first) && (0..first.len()).any(|at| is_known(&first[at]) && !recurs(at)))
    {
        return Verdict::Header;
    }
    let (mut names, mut data) = (0, 0);
    for (column, cell) in first.iter().enumerate() {
        let below = || rest.iter().filter_map(|row| row.get(column)).filter(|cell| !is_blank(cell));
        let alike = below().filter(|other| look(other) == look(cell)).count();
        match look(cell) {
            Look::Empty => {}
            Look::Word if recurs(column) => data += 1,
            Look::Word => names += usize::from(5 * alike < below().count()),
            _ if alike > 0 || rest.is_empty() => data += 1,
            _ => names += 1,
        }
    }
    match (names, data) {
        (0, 0) => Verdict::NoSign,
        (_, 0) => Verdict::Header,
        (0, _) => Verdict::Row,
        _ => Verdict::Conflict,
    }
}

pub struct Grid {
    names: Vec<String>,
    header: Option<Vec<String>>,
    /// The rows still to pass over: titles, then the header.
    to_skip: usize,
    /// The fewest cells that a row may have.
    least: usize,
    /// What to say of a row of another width. A sheet has none, since its rows cannot be miscut.
    advice: Option<String>,
    notes: Vec<String>,
    blank_rows: usize,
    repeated_headers: usize,
}

impl Grid {
    /// `sample` has the first rows that are not blank.
    pub fn new(sample: &[&[String]], reading: &Reading, advice: Option<String>) -> Result<Self> {
        let start = table_start(sample);
        let first = sample.get(start).copied().unwrap_or_default();
        let verdict = judge(&sample[start..]);
        // Whoever counts columns may well have no names for them.
        let is_by_position = reading.columns.given().iter().any(|(_, column)| matches!(column, Column::Position(_)));
        let is_open = verdict == Verdict::Conflict || (verdict == Verdict::NoSign && is_by_position);
        let Some(is_named) = reading.header.or((!is_open).then_some(verdict != Verdict::Row)) else {
            bail!(
                "{:.200} may be column names, or the first row; say which with `data.header: true` or `false` (--header)",
                format!("{first:?}")
            );
        };
        let mut notes = Vec::new();
        // Without a header, one cell of two is more likely a row that lacks the other.
        let titles = if is_named {
            start
        } else {
            sample[..start].iter().take_while(|row| row.len() < first.len() || filled(first) > 2).count()
        };
        notes.extend((titles > 0).then(|| format!("passed over {} above the table", counted(titles, "line"))));
        // R numbers its rows, and gives that column no place in the header.
        let is_numbered = sample.len() > start + 1
            && sample[start + 1..]
                .iter()
                .zip(1..)
                .all(|(row, number)| row.len() == first.len() + 1 && row[0].parse() == Ok(number));
        let names: Vec<String> = match is_named {
            true => {
                is_numbered.then(String::new).into_iter().chain(first.iter().map(|name| name.trim().into())).collect()
            }
            false => (1..=sample[titles..].iter().map(|row| used(row)).max().unwrap_or(0).min(first.len()))
                .map(|place| format!("column {place}"))
                .collect(),
        };
        let mut seen = HashSet::new();
        if let Some(twice) = names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            bail!("two columns are named `{twice:.60}`; rename one, or set `data.header: false` if that row is data");
        }
        match (reading.header, is_named) {
            (None, false) => notes.push("read as having no header; if that is wrong, set `data.header: true`".into()),
            (None, true) if verdict == Verdict::NoSign => {
                notes.push(format!(
                    "read {} as the header; if it is a row, set `data.header: false`",
                    crate::listed(first)
                ));
            }
            _ => {}
        }
        // People leave out empty cells at the end of a row, but a row without its answer was cut in two.
        let least = match known_names(first) {
            1.. if is_named => names.iter().rposition(|name| is_required(name)).map_or(1, |last| last + 1),
            _ => used(&names),
        };
        let (header, to_skip) = (is_named.then(|| first.into()), titles + usize::from(is_named));
        Ok(Self { names, header, to_skip, least, advice, notes, blank_rows: 0, repeated_headers: 0 })
    }

    pub fn width(&self) -> usize {
        self.names.len()
    }

    pub fn is_in_rows(&self) -> bool {
        self.to_skip == 0
    }

    pub fn push(&mut self, line: usize, mut cells: Vec<String>, sink: &mut Sink) -> Result<()> {
        let is_header = |header: &Vec<String>| {
            header.len() > 1 && header.iter().eq(cells.iter().map(|cell| cell.trim_start_matches('\u{feff}')))
        };
        if filled(&cells) == 0 {
            self.blank_rows += usize::from(self.to_skip == 0 && cells.len() > 1);
            return Ok(());
        } else if self.to_skip > 0 {
            self.to_skip -= 1;
            return Ok(());
        } else if self.header.as_ref().is_some_and(is_header) {
            // Files were joined end to end.
            self.repeated_headers += 1;
            return Ok(());
        }
        ensure!(!self.names.is_empty(), "line {line} starts a first row of more than 1 MiB; is a quote left open?");
        let used = used(&cells);
        if let Some(advice) = self.advice.as_ref().filter(|_| used > self.width() || cells.len() < self.least) {
            let reason =
                format!("it has {}, but the table has {}; {advice}", counted(cells.len(), "cell"), self.width());
            return sink.bad(line, self.names.get(cells.len()).map(String::as_str), reason);
        }
        cells.resize(used.max(self.width()), String::new());
        let mut row = Cells::with_capacity(self.width());
        for (index, cell) in cells.into_iter().enumerate() {
            match self.names.get(index).filter(|name| !name.is_empty()) {
                Some(name) => row.insert(name.clone(), cell.into()),
                None if cell.is_empty() => None,
                None => row.insert(format!("column {}", index + 1), cell.into()),
            };
        }
        sink.row(line, row)
    }

    pub fn finish(self, sink: &mut Sink) {
        let passed = [(self.blank_rows, "row", " of empty cells"), (self.repeated_headers, "repeat", " of the header")];
        let passed = passed
            .iter()
            .filter(|(count, ..)| *count > 0)
            .map(|(count, noun, rest)| format!("passed over {}{rest}", counted(*count, noun)));
        self.notes.into_iter().chain(passed).for_each(|note| sink.note(&note));
    }
}
