//! Reads a recipe file, applies `--set` overrides and anchors its paths.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{NewModel, NoneWord, OrNone, Recipe, Task, checks, data::is_path, schema};

const MAX_RECIPE_BYTES: u64 = 1 << 20;

/// `overrides` are `KEY=YAML`. Paths in the file start at its folder, and those in overrides at the current one.
pub fn load(path: &Path, overrides: &[String]) -> Result<Recipe> {
    from_value(load_document(path, overrides)?)
}

/// The checked recipe as it was written, without its defaults.
pub fn load_document(path: &Path, overrides: &[String]) -> Result<Value> {
    let read = || {
        let mut recipe = read_yaml(path)?;
        anchor_paths(&mut recipe, std::path::absolute(path)?.parent().unwrap_or(path));
        with_overrides(recipe, overrides)
    };
    read().with_context(|| format!("recipe {}", path.display()))
}

/// Applies a command line's `--set`, and checks the result.
pub fn with_overrides(mut recipe: Value, overrides: &[String]) -> Result<Value> {
    for assignment in overrides {
        set(&mut recipe, assignment).with_context(|| format!("--set {assignment}"))?;
    }
    anchor_paths(&mut recipe, &std::env::current_dir()?);
    from_value(recipe.clone()).map(|_| recipe)
}

pub fn read_yaml(path: &Path) -> Result<Value> {
    let file = File::open(path)?;
    ensure!(file.metadata()?.len() <= MAX_RECIPE_BYTES, "expected a YAML or JSON file of at most 1 MiB");
    parse_yaml(file)
}

pub fn to_yaml(recipe: &impl serde::Serialize) -> Result<String> {
    Ok(serde_saphyr::to_string(recipe)?)
}

pub fn parse_yaml(text: impl Read) -> Result<Value> {
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    Ok(serde_saphyr::from_reader_with_options(text, options)?)
}

/// Applies `KEY=YAML`.
pub fn set(recipe: &mut Value, assignment: &str) -> Result<()> {
    let (path, text) = assignment.split_once('=').context("expected KEY=VALUE")?;
    ensure!(path.split('.').count() <= 8, "no key has that many parts");
    let value = match parse_yaml(text.as_bytes())? {
        // On a command line, ` #` starts no comment.
        Value::String(parsed) if text.trim().starts_with(&parsed) && !parsed.is_empty() => text.trim().into(),
        value => value,
    };
    for rival in checks::RIVALS.iter().filter(|pair| pair.contains(&path)).flatten().filter(|key| **key != path) {
        let (section, key) = rival.split_once('.').unwrap_or_default();
        recipe.get_mut(section).and_then(Value::as_object_mut).map(|section| section.shift_remove(key));
    }
    let slot = path.split('.').fold(recipe, |section, key| {
        if !section.is_object() {
            *section = json!({});
        }
        &mut section[key]
    });
    *slot = value;
    Ok(())
}

fn anchor_paths(recipe: &mut Value, folder: &Path) {
    let is_new = recipe["model"].is_object();
    if let Some(Value::String(model)) = recipe.pointer_mut(if is_new { "/model/tokenizer" } else { "/model" })
        && !model.is_empty()
        && !(is_new && NewModel::is_made_from_data(model))
        && (folder.join(&model).is_dir() || model.starts_with(['.', '~']))
    {
        *model = anchored(model, folder);
    }
    for pointer in ["/data/train", "/data/validation"] {
        recipe
            .pointer_mut(pointer)
            .filter(|sources| *sources != "none")
            .into_iter()
            .for_each(|sources| anchor_sources(sources, folder));
    }
}

/// Makes the paths in a source, or a list of them, absolute.
pub fn anchor_sources(sources: &mut Value, folder: &Path) {
    match sources {
        Value::String(name) if !name.is_empty() && is_path(name) => *name = anchored(name, folder),
        Value::Array(sources) => sources.iter_mut().for_each(|source| anchor_sources(source, folder)),
        Value::Object(place) => {
            let names = place.iter_mut().filter(|(key, _)| ["from", "source", "target"].contains(&key.as_str()));
            names.for_each(|(_, name)| anchor_sources(name, folder));
        }
        _ => {}
    }
}

fn anchored(name: &str, folder: &Path) -> String {
    let path = match (name.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => folder.join(name),
    };
    // A file keeps its own name, since a link's target may lack the extension.
    let real = match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if !path.is_dir() => parent.canonicalize().map(|parent| parent.join(name)),
        _ => path.canonicalize(),
    };
    real.unwrap_or(path).to_string_lossy().into_owned()
}

/// Checks a part of a recipe that stands alone, under the name `key`.
pub fn part_from_value<T: JsonSchema + DeserializeOwned>(value: Value, key: &str) -> Result<T> {
    let problems = schema::problems::<T>(&value, key);
    ensure!(problems.is_empty(), "{}", problems.join("\n  "));
    serde_path_to_error::deserialize(value).map_err(|error| anyhow!("{error}"))
}

/// Checks a recipe that is already parsed. Each problem is a line, which starts with its key where it has one.
pub fn from_value(value: Value) -> Result<Recipe> {
    let (has_lora, mut recipe) = (value.get("lora").is_some(), part_from_value::<Recipe>(value, "")?);
    if !has_lora && (recipe.task == Task::Seq2seq || recipe.is_fresh()) {
        recipe.lora = OrNone::None(NoneWord::None);
    }
    recipe.data.check()?;
    checks::check(&recipe)?;
    recipe.resolve();
    Ok(recipe)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::Validation;

    pub fn recipe_with(overrides: &[&str]) -> Result<Recipe> {
        let mut recipe = json!({"task": "chat", "model": "org/name", "data": {"train": "rows.json"}});
        for assignment in overrides {
            set(&mut recipe, assignment)?;
        }
        from_value(recipe)
    }

    #[test]
    fn errors_name_the_key_and_the_fix() {
        for (assignment, expected) in [
            ("training.learning_rat=1", "training.learning_rat: unknown key; did you mean `training.learning_rate`?"),
            ("epochs=1", "did you mean `training.epochs`?"),
            ("training.num_train_epochs=1", "did you mean `training.epochs`?"),
            ("training.lr=1", "did you mean `training.learning_rate`?"),
            ("lora.r=8", "did you mean `lora.rank`?"),
            ("training.batch_size=0", "training.batch_size: expected a whole number (at least 1"),
            ("training.batch_size=1.5", "found 1.5"),
            ("training.seed=-1", "training.seed: expected a whole number (at least 0)"),
            ("training.betas=[0.9]", "a list of 2"),
            ("training.betas=[0.9, 1]", "training.betas"),
            ("training.micro_batch_size=0", "`auto` or a whole number (at least 1)"),
            ("training.shuffle=no", "`true` or `false`"),
            ("lora=false", "lora: expected `none` or a mapping"),
            ("lora.dropout=1", "below 1"),
            ("data.validation=1.0", "above 0, below 1"),
            ("data={}", "data.train: missing"),
            ("data.train=[a.csv, {form: b.csv}]", "data.train.form: unknown key; did you mean `data.train.from`?"),
            ("data.train={source: a.en}", "`source` with `target`"),
            ("data.train=[a.csv, {from: b.csv, weight: 2}]", "every source a `weight`"),
            ("task=dance", "task: expected `chat`"),
            ("parallel.data=2", "parallel.data: expected `1`"),
            ("resources.device=tpu", "resources.device: expected `auto`"),
            ("training={epochs: 1, steps: 2}", "not both"),
            ("training.loss=dpo", "`task: chat` takes `token_mean`, `row_mean`"),
            ("evaluation.metrics=[auc]", "`task: chat` has `loss`, `perplexity`"),
            ("evaluation.metrics=[judge]", "evaluation.judge.model"),
            ("preference.beta=1", "preference.beta needs `task: preference`"),
            ("training.freeze=[embed]", "`lora: none`"),
            ("training.momentum=0.5", "`sgd` or `rmsprop`"),
            ("training.cycles=2", "cosine_with_restarts"),
            ("training.learning_rates.head=0", "above 0"),
            ("model={layers: 2}", "a new model learns `task: text`"),
            ("model={heads: 5}", "5 does not divide the width, 384"),
            ("model={n_layers: 5}", "did you mean `model.layers`?"),
            ("model={vocabulary: 500}", "`tokenizer: bpe`"),
            ("data.prefix=a", "`task: seq2seq`"),
            ("evaluation.bleu_tokenizer=zh", "`bleu` among"),
            ("training.min_learning_rate=1", "above the learning rate"),
        ] {
            let message = format!("{:#}", recipe_with(&[assignment]).unwrap_err());
            assert!(message.contains(expected), "{assignment}: {message}");
        }
    }

    #[test]
    fn text_on_the_command_line_keeps_its_hash_sign() {
        let prompt = |assignment| recipe_with(&[assignment]).unwrap().data.system_prompt.unwrap();
        assert_eq!([prompt("data.system_prompt=Be #1"), prompt("data.system_prompt='Be #1'")], ["Be #1", "Be #1"]);
    }

    #[test]
    fn setting_steps_replaces_epochs() {
        let training = recipe_with(&["training.epochs=2", "training.steps=7"]).unwrap().training;
        assert_eq!((training.epochs, training.steps), (None, Some(7)));
    }

    #[test]
    fn a_saved_recipe_reads_back_unchanged() {
        for prompt in ["none", "no", "007", "1e3", " a: b\n\n  # c \n", "~", "null", "\u{2028}\t\r"] {
            let mut recipe = recipe_with(&["training.learning_rate=2e-4", "data.columns.prompt=2"]).unwrap();
            recipe.data.system_prompt = Some(prompt.into());
            assert_eq!(recipe.data.validation, OrNone::Some(Validation::Share(0.05)));
            assert_eq!(from_value(parse_yaml(to_yaml(&recipe).unwrap().as_bytes()).unwrap()).unwrap(), recipe);
        }
    }
}
