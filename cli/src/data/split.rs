//! `luthier data split`

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use luthier_protocol::atomic;
use luthier_tables::{Input, Record, Report, Sample, Shape, describe_overlap, hold_out, read_records};
use serde_json::json;

use super::Source;
use crate::progress::log;

#[derive(clap::Args)]
pub struct Arguments {
    /// A new folder, for train.jsonl and validation.jsonl
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
    /// The share to hold out
    #[arg(long, default_value_t = 0.05, value_name = "SHARE")]
    validation: f64,
    /// The same as a recipe's training.seed holds out the same conversations
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    source: Source,
}

pub fn run(Arguments { source, output, validation: share, seed }: &Arguments, json: bool) -> Result<()> {
    ensure!(0.0 < *share && *share < 1.0, "--validation: expected a share between 0 and 1");
    ensure!(output.symlink_metadata().is_err(), "{} already exists; choose another --output", output.display());
    let ((input, _held), mut report, mut keys, mut text_bytes) =
        (source.one_split()?, Report::default(), Vec::new(), 0);
    read_records(&input, None, None, &mut report, |record| {
        text_bytes += text(&record).len();
        keys.push((record.keys, record.sample.is_some()));
        Ok(())
    })?;
    report.warnings().iter().for_each(|warning| log(&format!("warning: {warning}")));
    report.ensure_usable(&input.name())?;
    // The prompts of a tree are part of its conversations, and no rows of their own.
    let is_shaped = report.shape.is_some();
    let keys: Vec<_> =
        keys.into_iter().filter(|(_, has_sample)| *has_sample == is_shaped).map(|(keys, _)| keys).collect();
    let is_text = report.shape == Some(Shape::Text);
    let is_one_text = is_text && keys.iter().all(|own| own.unit == keys[0].unit);
    let mut counts = [0, 0];
    atomic::write_folder(output, |folder| {
        let create = |side| {
            File::create(folder.join(side).with_extension(if is_one_text { "txt" } else { "jsonl" }))
                .map(BufWriter::new)
        };
        let mut files = [create("train")?, create("validation")?];
        counts = match is_one_text {
            true => write_tail(&input, text_bytes - (text_bytes as f64 * share) as usize, &mut files)?,
            false => {
                let held = hold_out(&keys, *share, *seed, is_text)?;
                describe_overlap(&keys, &held).inspect(|warning| log(&format!("warning: {warning}")));
                write_rows(&input, is_shaped, held, &mut files)?
            }
        };
        Ok(files.iter_mut().try_for_each(Write::flush)?)
    })?;
    let ([train, validation], unit) = (counts, if is_one_text { "bytes" } else { "rows" });
    let line = format!("Wrote {train} {unit} for training and {validation} for validation in {}", output.display());
    let result = json!({"output": output, "unit": unit, "train": train, "validation": validation});
    Ok(writeln!(io::stdout(), "{}", if json { result.to_string() } else { line })?)
}

fn text(record: &Record) -> &str {
    if let Some(Sample::Text { text }) = &record.sample { text } else { "" }
}

/// Rows are written as they are assembled, so that they read back the same with no settings.
fn write_rows(input: &Input, is_shaped: bool, held: Vec<bool>, files: &mut [impl Write; 2]) -> Result<[usize; 2]> {
    let (mut held, mut counts) = (held.into_iter(), [0, 0]);
    read_records(input, None, None, &mut Report::default(), |Record { row, sample, .. }| {
        if sample.is_some() != is_shaped {
            return Ok(());
        }
        let side = usize::from(held.next().context("the data changed while it was being read")?);
        counts[side] += 1;
        Ok(writeln!(files[side], "{}", sample.map_or(row.cells.into(), |sample| json!(sample)))?)
    })?;
    Ok(counts)
}

/// The tail starts after the last white space within `train_bytes`.
fn write_tail(input: &Input, train_bytes: usize, files: &mut [impl Write; 2]) -> Result<[usize; 2]> {
    let mut counts = [0, 0];
    read_records(input, None, None, &mut Report::default(), |record| {
        let (text, room) = (text(&record), if counts[1] > 0 { 0 } else { train_bytes - counts[0] });
        let start = &text[..text.floor_char_boundary(room)];
        let gap = || start.rfind('\n').filter(|at| start.len() - at < 1000).or(start.rfind(' ')).map(|at| at + 1);
        let (head, tail) = text.split_at(if room < text.len() { gap().unwrap_or(start.len()) } else { text.len() });
        for (side, part) in [head, tail].into_iter().enumerate() {
            files[side].write_all(part.as_bytes())?;
            counts[side] += part.len();
        }
        Ok(())
    })?;
    Ok(counts)
}
