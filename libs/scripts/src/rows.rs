//! A side of the data as JSON Lines of tokens, under Transformers' names.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::Path,
};

use anyhow::Result;
use luthier_prompts::{Rows, Sequence, target_of};
use luthier_recipe::Task;
use serde_json::json;

use crate::settings::Experiment;

pub fn write(path: &Path, rows: Option<&Rows>, Experiment { recipe, config, dataset, .. }: &Experiment) -> Result<()> {
    let mut out = BufWriter::new(File::create(path)?);
    let Some(rows) = rows else { return Ok(()) };
    for number in 0..rows.count() {
        let example = rows.get(number)?;
        let first = &example.sequences[0].ids;
        let labelled = |sequence: &Sequence| json!({"input_ids": sequence.ids, "labels": sequence.labels()});
        let mut row = match &config.task_head {
            Some(head) => json!({"input_ids": first, "target": target_of(head, &example.answer)?}),
            None if recipe.task == Task::Seq2seq => {
                json!({"input_ids": first, "labels": example.sequences[1].ids[1..], "target": example.answer})
            }
            None => json!({
                "sequences": example.sequences.iter().map(labelled).collect::<Vec<_>>(),
                "prompt_tokens": example.prompt_tokens,
                "target": (recipe.task != Task::Text).then_some(&example.answer),
            }),
        };
        if dataset.format.continues_text() {
            row["goes_on"] = rows.sequel(number, &example)?.is_some().into();
        }
        writeln!(out, "{row}")?;
    }
    Ok(out.flush()?)
}
