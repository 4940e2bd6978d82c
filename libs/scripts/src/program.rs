//! Joins the modules under `python/` that a task needs into one script or notebook. A line that starts with `# %%`
//! opens a cell, and gives its title.

use std::collections::BTreeSet;

use luthier_recipe::{Metric, Recipe, Task};
use serde_json::{Value, json};

use crate::Form;

const CELL: &str = "\n# %% ";
const SETTINGS_PLACE: &str = "SETTINGS: Json = {}";
const STANDARD_MODULES: [&str; 6] = ["collections", "functools", "json", "math", "pathlib", "typing"];

macro_rules! module {
    ($name:literal) => {
        include_str!(concat!("../python/", $name, ".py"))
    };
}

fn modules(recipe: &Recipe) -> Vec<&'static str> {
    let task = match recipe.task {
        Task::Chat | Task::Text => vec![module!("token_losses"), module!("next_token")],
        Task::Seq2seq => vec![module!("translation"), module!("next_token")],
        Task::Preference => vec![module!("token_losses"), module!("preference")],
        Task::Classification | Task::Regression => vec![module!("labels")],
    };
    let generates = recipe.evaluation.metrics().iter().any(|metric| metric.needs_text() && *metric != Metric::Judge);
    let first = [module!("experiment"), module!("model")].into_iter();
    first.chain(task).chain(generates.then_some(module!("answers"))).chain([module!("training")]).collect()
}

pub fn assemble(recipe: &Recipe, settings: &Value, differences: &[String], form: Form) -> String {
    let (mut imports, mut cells) = (BTreeSet::new(), Vec::new());
    for source in modules(recipe) {
        let mut parts = source.split(CELL);
        let lines = parts
            .next()
            .unwrap_or_default()
            .lines()
            .filter(|line| line.starts_with("import ") || line.starts_with("from "));
        for line in lines.filter(|line| !line.starts_with("from .")) {
            let package = line.split([' ', '.']).nth(1).unwrap_or_default();
            imports.insert((!STANDARD_MODULES.contains(&package), line.starts_with("from"), line));
        }
        cells.extend(parts.filter_map(|cell| cell.split_once('\n')).map(|(title, code)| (title, code.trim())));
    }
    let import_lines = |outside: bool| {
        imports.iter().filter(|import| import.0 == outside).map(|import| import.2).collect::<Vec<_>>().join("\n")
    };
    let imports = format!("{}\n\n{}", import_lines(false), import_lines(true));
    let mut about = format!(
        "Trains a `{}` experiment of Luthier with Transformers and Accelerate, on one device.\n\n\
         It reads its rows and its tokenizer from the folder beside it, and needs:\n\n    \
         pip install torch \"transformers>=5\" accelerate peft sentencepiece sacrebleu rouge-score scikit-learn\n",
        recipe.task
    );
    if !differences.is_empty() {
        about += &differences.iter().fold("\nWhere it differs from Luthier:\n".into(), |list: String, difference| {
            format!("{list}\n- {difference}")
        });
        about.push('\n');
    }
    // The settings go in last, so that nothing in them is taken for a part of the code.
    let filled = |code: &str| code.replacen(SETTINGS_PLACE, &format!("SETTINGS: Json = {}", literal(settings, 0)), 1);
    if form == Form::Script {
        let cells: Vec<_> = cells.iter().map(|(title, code)| format!("\n{CELL}{title}\n{}\n", filled(code))).collect();
        return format!("\"\"\"{about}\"\"\"\n\n{imports}\n{}", cells.concat());
    }
    let text = |source: String| json!({"cell_type": "markdown", "metadata": {}, "source": source});
    let code = |source: String| json!({"cell_type": "code", "metadata": {}, "source": source, "outputs": [], "execution_count": null});
    let titled = cells.iter().flat_map(|(title, source)| [text(format!("## {title}")), code(filled(source))]);
    let cells: Vec<_> = [text(about), code(imports)].into_iter().chain(titled).collect();
    let kernel = json!({"name": "python3", "display_name": "Python 3", "language": "python"});
    format!("{:#}\n", json!({"nbformat": 4, "nbformat_minor": 4, "metadata": {"kernelspec": kernel}, "cells": cells}))
}

/// As Python writes it. A JSON string or number is a Python one too.
fn literal(value: &Value, depth: usize) -> String {
    let indent = |depth: usize| "    ".repeat(depth);
    match value {
        Value::Null => "None".into(),
        Value::Bool(flag) => if *flag { "True" } else { "False" }.into(),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(|item| literal(item, depth)).collect::<Vec<_>>().join(", "))
        }
        Value::Object(entries) if !entries.is_empty() => {
            let line = |(key, value): (&String, &Value)| {
                format!("{}{}: {},\n", indent(depth + 1), json!(key), literal(value, depth + 1))
            };
            format!("{{\n{}{}}}", entries.iter().map(line).collect::<String>(), indent(depth))
        }
        plain => plain.to_string(),
    }
}
