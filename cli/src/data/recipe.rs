//! `luthier data preview` and `prepare`: a recipe's data, as its run would have it.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use indicatif::HumanCount;
use luthier_fetch::Need;
use luthier_prompts::{Dataset, Preparation, Rows};
use luthier_recipe::Task;
use serde_json::json;

use super::sources;
use crate::{
    models,
    progress::{RowCounter, log, printable},
    train::RecipeArguments,
};

fn dataset(arguments: &RecipeArguments) -> Result<Dataset> {
    let recipe = arguments.load()?;
    let ((inputs, _held), found) =
        (sources::find_inputs(&recipe.data)?, models::of_recipe(&recipe, None, Need::Config)?);
    let counter = RowCounter::new("tokenising");
    let on_progress = &|_: &str, rows: usize| {
        if rows > 0 {
            counter.count();
        }
        Ok(())
    };
    let preparation =
        Preparation { recipe: &recipe, inputs: &inputs, now: None, cache: &sources::cache()?, on_progress };
    let (model, _held) = preparation.model(found.as_ref().map(|found| &found.folders))?;
    let dataset = preparation.run(&model, &luthier_weights::AdapterConfig::model_config(&model)?.0)?;
    dataset.warnings.iter().for_each(|warning| log(&format!("warning: {warning}")));
    Ok(dataset)
}

pub fn prepare(arguments: &RecipeArguments, json: bool) -> Result<()> {
    let Dataset { train, validation, tokens, was_cached, .. } = dataset(arguments)?;
    let (train, validation) = (train.count(), validation.as_ref().map_or(0, Rows::count));
    let counts =
        json!({"train_rows": train, "validation_rows": validation, "tokens": tokens, "was_cached": was_cached});
    let verb = if was_cached { "Found" } else { "Stored" };
    let line = format!(
        "{verb} {} tokens in the cache: {train} training rows, {validation} for validation",
        HumanCount(tokens)
    );
    Ok(writeln!(io::stdout(), "{}", if json { counts.to_string() } else { line })?)
}

pub fn preview(arguments: &RecipeArguments, json: bool) -> Result<()> {
    let (Dataset { format, labelling, train, validation, .. }, mut out) =
        (dataset(arguments)?, BufWriter::new(io::stdout().lock()));
    for (split, rows) in [("train", train)].into_iter().chain(validation.map(|rows| ("validation", rows))) {
        for example in (0..rows.count()).map(|row| rows.get(row)) {
            let luthier_prompts::Example { line, sequences, answer, .. } = example?;
            let target =
                labelling.task.has_head().then(|| serde_json::from_str::<serde_json::Value>(&answer)).transpose()?;
            for (index, sequence) in sequences.into_iter().enumerate() {
                let side =
                    if labelling.task == Task::Seq2seq { &["source", "target"] } else { &["rejected", "chosen"] }
                        .get(index)
                        .filter(|_| labelling.task.sides() > 1);
                if json {
                    let mut row =
                        json!({"split": split, "line": line, "input_ids": sequence.ids, "labels": sequence.labels()});
                    side.into_iter().for_each(|side| row["side"] = json!(side));
                    target.iter().for_each(|target| row["target"] = target.clone());
                    writeln!(out, "{row}")?;
                } else {
                    let side = side.map(|side| format!(", {side}")).unwrap_or_default();
                    let spans = format
                        .spans(&sequence)?
                        .into_iter()
                        .chain(target.iter().map(|target| (target.to_string(), true)));
                    writeln!(
                        out,
                        "--- {split}, line {line}{side}, {} tokens\n{}",
                        sequence.ids.len(),
                        bracketed(spans)
                    )?;
                }
            }
        }
    }
    Ok(out.flush()?)
}

/// What is learned goes in ⟦brackets⟧.
pub fn bracketed(spans: impl IntoIterator<Item = (String, bool)>) -> String {
    printable(
        &spans.into_iter().map(|(text, learned)| if learned { format!("⟦{text}⟧") } else { text }).collect::<String>(),
    )
}
