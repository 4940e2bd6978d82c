//! `luthier data preview` and `prepare`: a recipe's data, as its run would have it.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use indicatif::HumanCount;
use luthier_arch::DecoderConfig;
use luthier_prompts::{Dataset, Preparation, Rows};
use serde_json::json;

use super::sources;
use crate::{
    models,
    progress::{RowCounter, log, printable},
    train::RecipeArguments,
};

fn dataset(arguments: &RecipeArguments) -> Result<Dataset> {
    let mut recipe = arguments.load()?;
    let ((inputs, _held), base) = (sources::find_inputs(&recipe.data)?, models::find_tokenizer(&recipe.model)?);
    let (config, counter) = (DecoderConfig::read(&base)?, RowCounter::new("tokenising"));
    recipe.data.resolve_max_length(config.context)?;
    let on_progress = &|_: &str, rows: usize| {
        if rows > 0 {
            counter.count();
        }
        Ok(())
    };
    let (cache, vocabulary) = (&sources::cache()?, config.vocabulary);
    let dataset =
        Preparation { recipe: &recipe, inputs: &inputs, base: &base, vocabulary, now: None, cache, on_progress }
            .run()?;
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
    let (Dataset { format, train, validation, .. }, mut out) =
        (dataset(arguments)?, BufWriter::new(io::stdout().lock()));
    for (split, rows) in [("train", train)].into_iter().chain(validation.map(|rows| ("validation", rows))) {
        for example in (0..rows.count()).map(|row| rows.get(row)) {
            let luthier_prompts::Example { line, sequences, .. } = example?;
            for sequence in sequences {
                if json {
                    // Transformers' names, and its -100 for a token that is not learned.
                    let label = |(&id, &learned): (&u32, &bool)| if learned { i64::from(id) } else { -100 };
                    let labels: Vec<_> = sequence.ids.iter().zip(&sequence.learned).map(label).collect();
                    writeln!(
                        out,
                        "{}",
                        json!({"split": split, "line": line, "input_ids": sequence.ids, "labels": labels})
                    )?;
                } else {
                    writeln!(
                        out,
                        "--- {split}, line {line}, {} tokens\n{}",
                        sequence.ids.len(),
                        bracketed(format.spans(&sequence)?)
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
