//! A sheet of an xlsx workbook. Every cell is text, as in a CSV.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufReader},
    ops::ControlFlow,
};

use anyhow::{Context, Result, bail, ensure};
use calamine::{DataRef, Reader, SheetType, SheetVisible, Xlsx};
use luthier_recipe::Reading;

use super::{
    MAX_COLUMNS, Sink,
    archive::Zip,
    grid::{self, Grid, SAMPLE_ROWS},
};
use crate::{is_blank, listed};

/// A workbook keeps its text in one list, which has to be read whole.
const TEXT_BYTES: u64 = 512 << 20;

type Workbook = Xlsx<BufReader<File>>;

pub fn read(file: File, reading: &Reading, sink: &mut Sink) -> Result<()> {
    sink.note_unused(reading, &["header", "sheet"]);
    let mut zip = Zip::open(file.try_clone()?)?;
    let names = zip.names()?;
    ensure!(
        names.iter().any(|name| name.contains("workbook")),
        "it is a zip archive but no workbook; end its name in .zip"
    );
    // The library trusts the sizes that an archive states.
    for (index, name) in names.iter().enumerate() {
        let bytes = io::copy(&mut zip.member(index)?, &mut io::sink())?;
        ensure!(
            bytes <= TEXT_BYTES || name.contains("worksheets/"),
            "it holds more than 512 MiB of text; save it as CSV"
        );
    }
    let mut workbook = Workbook::new(BufReader::new(file))?;
    let (sheet, sample) = choose_sheet(&mut workbook, reading, sink)?;
    let mut grid = Grid::new(&slices(&sample), reading, None)?;
    let (merges, mut merged) = (workbook.merge_cells_by_sheet_name(&sheet)?, HashMap::new());
    let last_lines: HashMap<_, _> = merges
        .iter()
        .map(|cells| ((cells.start.0 as usize + 1, cells.start.1 as usize), cells.end.0 as usize + 1))
        .collect();
    let has_empty = each_row(&mut workbook, &sheet, |line, mut cells| {
        cells.resize(cells.len().max(grid.width()), String::new());
        // A cell that is merged down the sheet counts in each of its rows.
        for (column, cell) in cells.iter_mut().enumerate().filter(|_| !merges.is_empty() && grid.is_in_rows()) {
            match (last_lines.get(&(line, column)), merged.get(&column)) {
                (Some(&last), _) => _ = merged.insert(column, (last, cell.clone())),
                (None, Some((last, text))) if line <= *last => cell.clone_from(text),
                _ => {}
            }
        }
        grid.push(line, cells, sink).map(ControlFlow::Continue)
    })?;
    let mut reader = workbook.worksheet_cells_reader(&sheet)?;
    while has_empty && let Some(cell) = reader.next_cell_with_formula()? {
        let is_unsaved = cell.formula.is_some() && cell.value == DataRef::Empty;
        ensure!(
            !is_unsaved,
            "line {} has a formula with no saved value; open the workbook in a spreadsheet, and save it",
            cell.pos.0 + 1
        );
    }
    grid.finish(sink);
    Ok(())
}

fn slices(rows: &[Vec<String>]) -> Vec<&[String]> {
    rows.iter().map(Vec::as_slice).collect()
}

/// The sheet that is named, the only one with rows, or the only one with known columns; and its first rows.
fn choose_sheet(workbook: &mut Workbook, reading: &Reading, sink: &mut Sink) -> Result<(String, Vec<Vec<String>>)> {
    let (all, mut candidates) = (workbook.sheets_metadata().to_vec(), Vec::new());
    for sheet in &all {
        let is_shown = sheet.typ == SheetType::WorkSheet && sheet.visible == SheetVisible::Visible;
        if reading
            .sheet
            .as_ref()
            .map_or(is_shown, |name| name.trim().to_lowercase() == sheet.name.trim().to_lowercase())
        {
            let mut sample = Vec::new();
            each_row(workbook, &sheet.name, |_, cells| {
                sample.extend(cells.iter().any(|cell| !is_blank(cell)).then_some(cells));
                Ok(if sample.len() < SAMPLE_ROWS { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
            })?;
            candidates.extend((!sample.is_empty()).then(|| (sheet.name.clone(), sample)));
        }
    }
    if candidates.len() > 1 {
        let names = listed(candidates.iter().map(|(name, _)| name));
        let first = candidates[0].0.clone();
        candidates.retain(|(_, sample)| grid::fit(&slices(sample)).known_names > 0);
        let [(chosen, _)] = &candidates[..] else {
            bail!("the sheets {names} have rows; choose with `data.sheet: {first}` (--sheet)")
        };
        sink.note(&format!("read the sheet `{chosen}`, of {names}; data.sheet chooses another"));
    }
    let which = reading.sheet.as_ref().map(|name| format!(" named `{name}`")).unwrap_or_default();
    candidates
        .pop()
        .with_context(|| format!("no sheet{which} has rows; it has {}", listed(all.iter().map(|sheet| &sheet.name))))
}

/// Gives whether any stored cell has no value.
fn each_row(
    workbook: &mut Workbook,
    sheet: &str,
    mut each: impl FnMut(usize, Vec<String>) -> Result<ControlFlow<()>>,
) -> Result<bool> {
    let mut has_empty = false;
    let (mut reader, mut current, mut cells) = (workbook.worksheet_cells_reader(sheet)?, 0, Vec::new());
    while let Some((cell, style)) = reader.next_cell_with_style_id()? {
        let (line, column) = (cell.get_position().0 as usize + 1, cell.get_position().1 as usize);
        if line != current && !cells.is_empty() && each(current, std::mem::take(&mut cells))?.is_break() {
            return Ok(has_empty);
        }
        ensure!(column < MAX_COLUMNS, "line {line} has more than {MAX_COLUMNS} columns");
        let format = reader.styles().get(style).and_then(|style| style.number_format.as_ref());
        let text = as_shown(cell.get_value(), format.map_or("", |format| &format.format_code));
        has_empty |= *cell.get_value() == DataRef::Empty;
        if !text.is_empty() {
            cells.resize(cells.len().max(column + 1), String::new());
            (current, cells[column]) = (line, text);
        }
    }
    if cells.is_empty() { Ok(has_empty) } else { each(current, cells).map(|_| has_empty) }
}

fn as_shown(value: &DataRef, format: &str) -> String {
    match value {
        DataRef::Empty => String::new(),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => text.clone(),
        DataRef::SharedString(text) => (*text).into(),
        DataRef::Bool(value) => value.to_string().to_uppercase(),
        DataRef::Error(error) => error.to_string(),
        DataRef::Int(number) => as_shown(&DataRef::Float(*number as f64), format),
        DataRef::Float(number) if format.ends_with('%') => as_shown(&DataRef::Float(number * 100.0), "") + "%",
        DataRef::Float(number) => {
            // Excel shows 15 digits, and the format 000 shows 7 as 007.
            let width = if format.bytes().all(|byte| byte == b'0') { format.len() } else { 0 };
            format!("{:0width$}", format!("{number:.14e}").parse().unwrap_or(*number))
        }
        DataRef::DateTime(time) => {
            let (year, month, day, hour, minute, second, _) = time.to_ymd_hms_milli();
            let (date, clock) = (format!("{year}-{month:02}-{day:02}"), format!("{hour:02}:{minute:02}:{second:02}"));
            match time.as_f64() {
                days if time.is_duration() || days < 1.0 => {
                    format!("{:02}{}", days as u64 * 24 + u64::from(hour), &clock[2..])
                }
                days if days.fract() == 0.0 => date,
                _ => format!("{date} {clock}"),
            }
        }
    }
}
