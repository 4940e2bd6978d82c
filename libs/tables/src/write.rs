//! CSV for spreadsheets.

use std::{
    fs::File,
    io::{BufReader, BufWriter, Seek, Write},
};

use anyhow::{Result, ensure};
use serde_json::{Deserializer, Value};

use crate::{Cells, as_text, read::MAX_COLUMNS};

/// No cell that it writes is run as a formula: one that could be gets an apostrophe in front. Rows wait in a
/// temporary file, since the last one may bring a new column.
pub struct CsvWriter {
    rows: BufWriter<File>,
    columns: Cells,
}

impl CsvWriter {
    pub fn new() -> Result<Self> {
        Ok(Self { rows: BufWriter::new(tempfile::tempfile()?), columns: Cells::new() })
    }

    pub fn push(&mut self, cells: &Cells) -> Result<()> {
        cells.keys().for_each(|name| _ = self.columns.entry(name).or_insert_with(|| name.as_str().into()));
        ensure!(self.columns.len() <= MAX_COLUMNS, "the rows have more than {MAX_COLUMNS} columns in all");
        Ok(serde_json::to_writer(&mut self.rows, cells)?)
    }

    pub fn finish(self, mut out: impl Write) -> Result<()> {
        let mut rows = self.rows.into_inner()?;
        rows.rewind()?;
        // Without the mark, Excel does not take the file for UTF-8.
        out.write_all("\u{feff}".as_bytes())?;
        for cells in
            [Ok(self.columns.clone())].into_iter().chain(Deserializer::from_reader(BufReader::new(rows)).into_iter())
        {
            let cells: Cells = cells?;
            let line: Vec<_> =
                self.columns.keys().map(|name| cell(&as_text(cells.get(name).unwrap_or(&Value::Null)))).collect();
            write!(out, "{}\r\n", line.join(","))?;
        }
        Ok(())
    }
}

/// Always in quotes, which keep it whole where a spreadsheet splits at semicolons too.
fn cell(text: &str) -> String {
    let is_formula =
        text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    let is_number = text.parse::<f64>().is_ok_and(f64::is_finite);
    format!("\"{}{}\"", if is_formula && !is_number { "'" } else { "" }, text.replace('"', "\"\""))
}
