//! `luthier data`

use std::{
    io::{self, BufWriter, Write},
    path::PathBuf,
};

use anyhow::Result;
use clap::Subcommand;
use luthier_arch::DecoderConfig;
use luthier_prompts::{ChatFormat, Dataset, Example};
use luthier_protocol::BadInput;
use luthier_tables::Row;
use serde_json::json;

use crate::{
    models,
    progress::{log, printable},
    train::RecipeArguments,
};

#[derive(Subcommand)]
pub enum Command {
    /// Print every row of a file as it is read
    Show {
        /// A JSON, JSON Lines or CSV file
        file: PathBuf,
        /// The file's text encoding, such as windows-1252 [default: detected]
        #[arg(long)]
        encoding: Option<String>,
    },
    /// Print a recipe's rows as the model sees them, with what it learns in ⟦brackets⟧
    Preview(RecipeArguments),
}

pub fn run(command: Command, json: bool) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match command {
        Command::Show { file, encoding } => {
            let table = luthier_tables::read(&file, encoding.as_deref(), None).bad_input()?;
            table
                .guessed_encoding
                .inspect(|name| log(&format!("warning: read as {name}; if that is wrong, give --encoding")));
            if table.rows.is_empty() {
                log(&format!("warning: {} has no rows", file.display()));
            }
            table.rows.iter().try_for_each(|row| show(row, json, &mut out))?;
        }
        Command::Preview(recipe) => preview(&recipe, json, &mut out)?,
    }
    Ok(out.flush()?)
}

fn show(Row { line, cells }: &Row, json: bool, out: &mut impl Write) -> Result<()> {
    if json {
        return Ok(writeln!(out, "{}", serde_json::to_string(cells)?)?);
    }
    writeln!(out, "line {line}")?;
    Ok(cells.iter().try_for_each(|(name, value)| writeln!(out, "  {}: {value}", name.escape_debug()))?)
}

fn preview(recipe: &RecipeArguments, json: bool, out: &mut impl Write) -> Result<()> {
    let mut recipe = recipe.load()?;
    let mut read = || {
        let base = models::find_base(&recipe.model)?.folder;
        anyhow::Ok((
            recipe.data.resolve_max_length(DecoderConfig::read(&base)?.context)?,
            Dataset::read(&recipe, &base, None)?,
        ))
    };
    let (max_length, Dataset { format, train, validation }) = read().bad_input()?;
    for (split, part) in [("train", train)].into_iter().chain(validation.map(|part| ("validation", part))) {
        let report = part.label(&format, max_length, |example| print_example(&example, split, &format, json, out));
        let report =
            report.or_else(|error| if error.is::<io::Error>() { Err(error) } else { Err(error).bad_input() })?;
        out.flush()?;
        report.0.iter().for_each(|note| log(&format!("warning: {note}")));
    }
    Ok(())
}

fn print_example(example: &Example, split: &str, format: &ChatFormat, json: bool, out: &mut impl Write) -> Result<()> {
    let line = example.conversation.line;
    for sequence in &example.labelled.sequences {
        if json {
            // Transformers' names, and its -100 for a token that is not learned.
            let labels: Vec<_> = sequence
                .ids
                .iter()
                .zip(&sequence.learned)
                .map(|(&id, &learned)| if learned { i64::from(id) } else { -100 })
                .collect();
            writeln!(out, "{}", json!({"split": split, "line": line, "input_ids": sequence.ids, "labels": labels}))?;
            continue;
        }
        writeln!(out, "--- {split}, line {line}, {} tokens", sequence.ids.len())?;
        writeln!(out, "{}", bracketed(format.spans(sequence)?))?;
    }
    Ok(())
}

/// What is learned goes in ⟦brackets⟧.
pub fn bracketed(spans: impl IntoIterator<Item = (String, bool)>) -> String {
    printable(
        &spans.into_iter().map(|(text, learned)| if learned { format!("⟦{text}⟧") } else { text }).collect::<String>(),
    )
}
