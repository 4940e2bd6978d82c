//! `luthier data`

pub mod display;
mod options;
mod recipe;
pub mod sources;
mod split;

use std::io::{self, Write};

use anyhow::{Result, anyhow};
use clap::Subcommand;
use luthier_prompts::{ChatFormat, Measurer};
use luthier_protocol::BadInput;
use luthier_tables::{DataFile, Entry, Record, Report, entries, inspect, read_records};

use self::{display::RowPrinter, sources::Found};
pub use self::{
    options::{PlaceOptions, ReadingOptions, RowOptions, TokenOptions},
    recipe::bracketed,
};
use crate::{
    models,
    progress::{RowCounter, log, printable},
    train::RecipeArguments,
};

#[derive(Subcommand)]
pub enum Command {
    /// Print every row as it is read, or as it is assembled
    Show {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        rows: RowOptions,
    },
    /// Check every row, and show the shape, columns, lengths, labels, duplicates and overlap
    Inspect {
        #[command(flatten)]
        source: Source,
        /// More data, to compare with as the split `validation`
        #[arg(long, value_name = "DATA")]
        validation: Option<String>,
        #[command(flatten)]
        tokens: TokenOptions,
    },
    /// List the rows that cannot be used, by line, field and reason
    BadRows {
        #[command(flatten)]
        source: Source,
        /// Print CSV, for a spreadsheet
        #[arg(long)]
        csv: bool,
    },
    /// Write a training and a validation file, keeping duplicates and trees together and labels in balance
    Split(split::Arguments),
    /// Print a recipe's rows as the model sees them, with what it learns in ⟦brackets⟧
    Preview(RecipeArguments),
    /// Tokenise a recipe's data into the cache, so that its runs start at once
    Prepare(RecipeArguments),
}

#[derive(clap::Args)]
pub struct Source {
    #[command(flatten)]
    place: PlaceOptions,
    #[command(flatten)]
    reading: ReadingOptions,
}

pub fn run(command: Command, json: bool) -> Result<()> {
    let outcome = match command {
        Command::Show { source, rows } => show(&source, rows, json),
        Command::Inspect { source, validation, tokens } => describe(&source, validation, tokens, json),
        Command::BadRows { source, csv } => display::print_bad_rows(
            &inspect(&source.all_splits()?.files, |_, _| Ok(())).bad_input()?.bad_rows,
            json,
            csv,
        ),
        Command::Split(arguments) => split::run(&arguments, json),
        Command::Preview(arguments) => recipe::preview(&arguments, json),
        Command::Prepare(arguments) => recipe::prepare(&arguments, json),
    };
    let is_closed = |error: &anyhow::Error| {
        error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    };
    if outcome.as_ref().is_err_and(is_closed) { outcome } else { outcome.bad_input() }
}

fn show(source: &Source, options: RowOptions, json: bool) -> Result<()> {
    let (input, _held) = source.one_split()?;
    let search = options.search.as_deref().map(str::to_lowercase);
    let (mut printer, mut report) = (RowPrinter::new(&options, json)?, Report::default());
    let mut print = |record: Record| {
        if search.as_ref().is_none_or(|text| record.row.contains(text)) { printer.print(record) } else { Ok(()) }
    };
    let read = match options.assembled {
        true => read_records(&input, None, None, &mut report, print),
        false => input.files.iter().flat_map(entries).try_for_each(|entry| {
            report.skips_bad_rows = source.reading.skip_bad_rows;
            match entry? {
                Entry::Bad(row) => report.add_bad(row),
                Entry::Note(note) => report.add_note(note),
                Entry::Row(row) => {
                    report.kept += 1;
                    print(Record { row, sample: None, keys: Default::default() })?;
                }
            }
            Ok(())
        }),
    };
    let is_cut_short = read.as_ref().is_err_and(|error| error.is::<display::Enough>());
    let printed = printer.finish();
    report.warnings().iter().for_each(|warning| log(&format!("warning: {warning}")));
    printed?;
    match read {
        Err(error) if !is_cut_short => Err(error),
        _ if report.kept + report.bad == 0 => {
            log(&format!("warning: {} has no rows", input.name()));
            Ok(())
        }
        _ => report.ensure_usable(&input.name()),
    }
}

fn describe(source: &Source, validation: Option<String>, tokens: TokenOptions, json: bool) -> Result<()> {
    let Found { mut files, held: _held } = source.all_splits()?;
    let more = validation
        .map(|name| sources::find_input(&PlaceOptions::named(name).place()?, &source.reading.reading()?, true))
        .transpose()?;
    files.extend(
        more.iter()
            .flat_map(|(input, _)| input.files.clone())
            .map(|file| DataFile { split: "validation".into(), ..file }),
    );
    let model = tokens
        .model
        .as_deref()
        .map(|name| models::find(name.as_ref(), luthier_fetch::Need::Config))
        .transpose()?
        .map(|model| model.folders);
    let format = model.as_ref().map(|model| ChatFormat::read(model, &Default::default())).transpose()?;
    let mut measurer = format
        .as_ref()
        .zip(model.as_ref())
        .map(|(format, model)| Measurer::new(format, &model.base, tokens.max_length))
        .transpose()?;
    let (counter, mut first) = (RowCounter::new("reading"), None);
    let found = inspect(&files, |split, record| {
        counter.count();
        if let Some(measurer) = measurer.as_mut().filter(|_| first.get_or_insert_with(|| split.to_owned()) == split) {
            measurer.push(record);
        }
        Ok(())
    })?;
    drop(counter);
    writeln!(
        io::stdout(),
        "{}",
        printable(&display::insight(&found.insight, measurer.map(Measurer::finish).as_ref(), json))
    )?;
    found.refusal.map_or(Ok(()), |refusal| Err(anyhow!(refusal)))
}
