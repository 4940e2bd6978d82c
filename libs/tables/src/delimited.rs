//! CSV and its relatives, with a header. Every cell is text.

use anyhow::{Result, bail, ensure};
use csv::{ReaderBuilder, StringRecord};
use regex::Regex;
use serde_json::Map;

use crate::{Row, text::Lines};

const DELIMITERS: [u8; 4] = *b",\t;|";
/// How many records are looked at to find the header and the delimiter.
const SAMPLE_RECORDS: usize = 50;
const MAX_COLUMNS: usize = 16384;

struct Record {
    start: usize,
    end: usize,
    cells: StringRecord,
}

/// Unless the text `is_whole`, its last record may be cut, and is left out.
pub fn rows(text: &str, limit: usize, is_whole: bool) -> Result<Vec<Row>> {
    // Reversed, so that the first delimiter wins a tie.
    let candidates = DELIMITERS.iter().rev().map(|&delimiter| (delimiter, find_header(text, delimiter)));
    let (delimiter, (header_index, _)) = candidates.max_by_key(|(_, (_, fit))| *fit).unwrap_or((b',', (0, 0)));
    let (cell, separator) = (cell_pattern(delimiter), format!(r"\x{delimiter:02x}"));
    // Typed by hand, a file may have a space after every delimiter, which its header shows.
    let header = records(text, delimiter).nth(header_index).filter(|header| header.cells.len() > 1);
    let text: &str = &if header.is_some_and(|header| header.cells.iter().skip(1).all(|name| name.starts_with(' '))) {
        Regex::new(&format!(r"({cell})(?:({separator}) ?|([\r\n]|$))"))?.replace_all(text, "$1$2$3")
    } else {
        text.into()
    };
    // The `csv` crate lets a quote that is never closed swallow the rows after it, and drops the quotes of `"a" b`.
    let well_quoted = Regex::new(&format!(r"^{cell}(?:{separator}{cell})*[\r\n]*$"))?;

    let mut records = records(text, delimiter).skip(header_index);
    let Some(header) = records.next() else { return Ok(Vec::new()) };
    let mut lines = Lines::new(text);
    let header_line = lines.at(header.start);
    ensure!(header.cells.len() <= MAX_COLUMNS, "line {header_line}: more than {MAX_COLUMNS} columns");
    let names: Vec<_> = header.cells.iter().map(str::trim).collect();
    if let Some(twice) =
        names.iter().enumerate().find(|(index, name)| !name.is_empty() && names[..*index].contains(name))
    {
        bail!("line {header_line}: two columns are named `{}`", twice.1);
    }

    let row = |record: Record| {
        let line = lines.at(record.start);
        ensure!(
            well_quoted.is_match(&text[record.start..record.end]),
            "line {line}: a cell's opening quote is not closed at its end"
        );
        ensure!(
            record.cells.iter().skip(names.len()).all(is_blank),
            "line {line} has {} cells, but the header on line {header_line} has {}; quote cells that hold `{}`",
            record.cells.len(),
            names.len(),
            char::from(delimiter).escape_default(),
        );
        let mut cells = Map::new();
        for (index, name) in names.iter().enumerate() {
            match (*name, record.cells.get(index).unwrap_or_default()) {
                ("", "") => None,
                ("", cell) => cells.insert(format!("column {}", index + 1), cell.into()),
                (name, cell) => cells.insert(name.into(), cell.into()),
            };
        }
        Ok(Row { line, cells })
    };
    // Files that were joined end to end repeat their header.
    let is_row = |record: &Record| record.cells != header.cells && (is_whole || record.end < text.len());
    records.filter(is_row).take(limit).map(row).collect()
}

/// The records that are not blank.
fn records(text: &str, delimiter: u8) -> impl Iterator<Item = Record> {
    let mut reader =
        ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let all = std::iter::from_fn(move || {
        let (start, mut cells) = (reader.position().byte() as usize, StringRecord::new());
        let found = reader.read_record(&mut cells).expect("a flexible reader of text in memory cannot fail");
        let end = reader.position().byte() as usize;
        found.then(|| Record { start: end - text[start..end].trim_start_matches(['\r', '\n']).len(), end, cells })
    });
    all.filter(|record| !record.cells.iter().all(is_blank))
}

/// The header's place among the records, past any titles, and how well the delimiter fits the file.
fn find_header(text: &str, delimiter: u8) -> (usize, usize) {
    let sample: Vec<_> = records(text, delimiter).take(SAMPLE_RECORDS).collect();
    let fit = |index: usize| {
        let names: Vec<_> = sample[index].cells.iter().filter(|cell| !is_blank(cell)).collect();
        let width = sample[index].cells.len();
        let is_name = |cell: &&str| cell.len() <= 100 && !cell.contains(['\n', '"']);
        // pandas leaves its index column unnamed.
        let is_indexed = width == 2 && is_blank(&sample[index].cells[0]);
        if (names.len() < 2 && !is_indexed) || !names.iter().all(is_name) {
            return 0;
        }
        let matching = sample[index..].iter().filter(|record| record.cells.len() == width).count();
        // Known column names settle it where prose holds more commas than the file has delimiters.
        matching + SAMPLE_RECORDS * names.iter().filter(|name| crate::columns::is_known(name)).count()
    };
    (0..sample.len()).rev().map(|index| (index, fit(index))).max_by_key(|(_, fit)| *fit).unwrap_or((0, 0))
}

/// Matches one cell: in quotes that close at its end, or not starting with a quote.
fn cell_pattern(delimiter: u8) -> String {
    format!(r#"(?:"(?:[^"]|"")*" *|[^"\x{delimiter:02x}\r\n][^\x{delimiter:02x}\r\n]*|)"#)
}

fn is_blank(cell: &str) -> bool {
    cell.trim().is_empty()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn cells(text: &str) -> Vec<Vec<String>> {
        let texts = |row: Row| row.cells.values().map(|cell| cell.as_str().unwrap().to_owned()).collect();
        rows(text, usize::MAX, true).unwrap().into_iter().map(texts).collect()
    }

    #[test]
    fn files_as_people_save_them_give_the_same_rows() {
        for text in [
            "prompt,answer\n\"a, b, c\",NA\n007,null\n",
            "Prompt;Answer\r\na, b, c;NA\r\n\r\n;\r\n007;null",
            "prompt, answer\n\"a, b, c\", NA\n007, \"null\"\n",
            "sep=;\nprompt;answer\na, b, c;NA\n007;null\n",
            "Support chats, 2026\n\nprompt,answer\n\"a, b, c\",NA\nprompt,answer\n007,null\n",
            "Export\t\t\nprompt\tanswer\t\na, b, c\tNA\t\n007\tnull\t\n",
        ] {
            assert_eq!(cells(text), [["a, b, c", "NA"], ["007", "null"]], "{text}");
        }
    }

    #[test]
    fn an_unnamed_index_column_does_not_hide_the_header() {
        assert_eq!(cells(",text\n0,hello\n1,bye\n"), [["0", "hello"], ["1", "bye"]]);
    }

    #[test]
    fn damage_is_refused_with_its_line() {
        for text in ["a,b\n\n1,2\n\"3,4\n5,6\n", "a,b\n1,\"x\ny\"\n3,4,5\n6,7\n", "a,b\r\n1,2\r\n\r\n\"3\" inch,4\r\n"]
        {
            let message = rows(text, usize::MAX, true).unwrap_err().to_string();
            assert!(message.starts_with("line 4"), "{message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn text_arrives_unchanged(
            pairs in prop::collection::vec(["x[a ,;|\t\n\r\"é\u{2029}]{0,12}", "[a ,;|\t\n\r\"]{0,12}"], 1..8),
            delimiter in prop::sample::select(&DELIMITERS[..]),
        ) {
            let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
            writer.write_record(["prompt", "answer"]).unwrap();
            pairs.iter().for_each(|pair| writer.write_record(pair).unwrap());
            prop_assert_eq!(cells(&String::from_utf8(writer.into_inner().unwrap()).unwrap()), pairs);
        }
    }
}
