//! `luthier evaluate`: a run that trains nothing.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Result, ensure};
use clap::Args;
use luthier_arch::Problem;
use luthier_fetch::Need;
use luthier_protocol::{BadInput, RunFolder, Status};
use luthier_recipe::{Recipe, Task, anchor_sources, evaluation_recipe, from_value, parse_yaml, with_overrides};
use luthier_weights::AdapterConfig;
use serde_json::{Value, json};

use crate::{
    models,
    train::{describe_success, exit_code, train},
};

#[derive(Args)]
pub struct Arguments {
    /// A run, an export, a PEFT adapter, a Transformers folder or a Hub id
    #[arg(value_name = "RUN_OR_MODEL")]
    model: String,
    #[command(flatten)]
    scoring: Scoring,
    /// Keep each row's prediction and scores in this folder
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
}

#[derive(Args)]
pub struct Scoring {
    /// Anything that a recipe's data.validation takes [default: the run's own validation rows]
    #[arg(long, value_name = "SOURCE")]
    data: Option<String>,
    /// Separated by commas, as in bleu,rouge_l [default: the run's, or the task's]
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    metrics: Vec<String>,
    /// Change a setting, as in `--set evaluation.beams=4` or `--set task=text`
    #[arg(long, value_name = "KEY=YAML")]
    set: Vec<String>,
}

impl Scoring {
    pub fn data(&self) -> Result<Option<Value>> {
        let Some(text) = &self.data else { return Ok(None) };
        let mut source = if text.starts_with(['{', '[']) { parse_yaml(text.as_bytes())? } else { json!(text) };
        anchor_sources(&mut source, &std::env::current_dir()?);
        Ok(Some(source))
    }

    pub fn assignments(&self) -> Vec<String> {
        let metrics = (!self.metrics.is_empty()).then(|| format!("evaluation.metrics={}", json!(self.metrics)));
        let no_judge =
            (metrics.is_some() && !self.metrics.contains(&"judge".into())).then(|| "evaluation.judge=null".into());
        metrics.into_iter().chain(no_judge).chain(self.set.iter().cloned()).collect()
    }
}

pub fn run(Arguments { model, scoring, output }: Arguments, json: bool) -> Result<ExitCode> {
    let (mut recipe, passing) = (recipe(&model, &scoring).bad_input()?, tempfile::tempdir()?);
    if output.is_none() {
        recipe.evaluation.predictions = 0;
    }
    let summary = train(recipe, output.as_deref().unwrap_or(passing.path()))?;
    if json || summary.status == Status::Succeeded {
        writeln!(io::stdout(), "{}", if json { serde_json::to_string(&summary)? } else { describe_success(&summary) })?;
    }
    Ok(exit_code(&summary))
}

fn recipe(model: &str, scoring: &Scoring) -> Result<Recipe> {
    let (own, data) = (RunFolder::new(Path::new(model)).recipe()?, scoring.data()?);
    ensure!(
        data.is_some() || own.as_ref().is_some_and(|own| own.data.validation.get().is_some()),
        "give --data: {model} has no validation rows of its own"
    );
    let by_head = || {
        let (config, _) = AdapterConfig::model_config(&models::find(model.as_ref(), Need::Config)?.folders)?;
        let task = match config.task_head.map(|head| head.problem) {
            Some(Problem::Regression) => Task::Regression,
            Some(_) => Task::Classification,
            None if config.encoder.is_some() => Task::Seq2seq,
            None => Task::Chat,
        };
        anyhow::Ok(json!({ "task": task }))
    };
    let trained = own.map_or_else(by_head, |own| Ok(json!(own)))?;
    let changes = scoring.assignments();
    from_value(with_overrides(evaluation_recipe(&trained, model, data, &changes), &changes)?)
}
