//! `luthier sweep`: one local run after another.

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use luthier_api::{Status, SweepRun};
use luthier_protocol::{BadInput, Failure, Fault};
use luthier_recipe::{Sweep, Variant, fingerprint, from_value, parse_yaml, part_from_value, with_overrides};
use serde_json::Value;

use crate::{
    INTERRUPTED,
    progress::{log, table},
    train::{RecipeArguments, train},
};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    search: Search,
    /// Holds a folder for each run
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
}

#[derive(Args)]
pub struct Search {
    #[command(flatten)]
    pub recipe: RecipeArguments,
    /// As in `lora.rank=[8,16]`, or with --runs `training.learning_rate={min: 1e-5, max: 1e-3, log: true}`; may be repeated
    #[arg(long, required = true, value_name = "KEY=YAML")]
    vary: Vec<String>,
    /// Draw this many combinations at random [default: the whole grid]
    #[arg(long, value_name = "N")]
    runs: Option<usize>,
    /// The validation metric to rank by
    #[arg(long, default_value = "loss")]
    metric: String,
    /// For the random draws
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

impl Search {
    pub fn sweep(&self) -> Result<Sweep> {
        let parse = |text: &String| {
            let (key, choices) = text.split_once('=').context("expected KEY=VALUES")?;
            anyhow::Ok((key.to_owned(), parse_yaml(choices.as_bytes())?))
        };
        let vary =
            self.vary.iter().map(|text| parse(text).with_context(|| format!("--vary {text}"))).collect::<Result<_>>();
        let metric = part_from_value(self.metric.as_str().into(), "--metric").bad_input()?;
        Ok(Sweep { vary: vary.bad_input()?, runs: self.runs, metric, seed: self.seed })
    }
}

pub fn run(Arguments { search, output }: &Arguments, json: bool) -> Result<ExitCode> {
    let sweep = search.sweep()?;
    let variants = sweep.variants(&search.recipe.load_document()?, |recipe| with_overrides(recipe, &[])).bad_input()?;
    let (count, mut runs, mut first_failure) = (variants.len(), Vec::new(), None);
    for Variant { values, recipe } in variants {
        // Named for its values, so that a wider sweep finds the runs that it has already.
        let folder = output.join(format!("run-{:.8}", fingerprint(&serde_json::to_string(&values)?)));
        log(&format!("run {} of {count}: {}", runs.len() + 1, recipe["name"].as_str().unwrap_or_default()));
        let (status, score) = match train(from_value(recipe)?, &folder) {
            Ok(summary) if summary.status != luthier_protocol::Status::Succeeded => {
                log("Paused. The same command resumes.");
                return Ok(INTERRUPTED.into());
            }
            Ok(summary) => {
                (Status::Succeeded, summary.validation.and_then(|scores| scores.get(&search.metric).copied()))
            }
            Err(error) => {
                log(&format!("error: {error:#}"));
                first_failure.get_or_insert(Failure::from(&error).fault);
                (Status::Failed, None)
            }
        };
        runs.push(SweepRun { run: folder.to_string_lossy().into(), values, status, score });
    }
    runs.sort_by(|a, b| sweep.metric.compare(a.score, b.score));
    let lines = if json {
        runs.iter().map(|run| serde_json::json!(run).to_string()).collect()
    } else {
        vec![ranking(sweep.metric, &runs)]
    };
    writeln!(io::stdout(), "{}", lines.join("\n"))?;
    match first_failure.filter(|_| runs.iter().all(|run| run.status == Status::Failed)) {
        Some(Fault::Input) => Err(anyhow!("every run failed")).bad_input(),
        Some(_) => Err(anyhow!("every run failed")),
        None => Ok(ExitCode::SUCCESS),
    }
}

pub fn ranking(metric: impl std::fmt::Display, runs: &[SweepRun]) -> String {
    let keys = runs.iter().take(1).flat_map(|run| run.values.keys().cloned());
    let header = ["RUN".into(), "STATUS".into(), metric.to_string().to_uppercase()].into_iter().chain(keys).collect();
    let row = |SweepRun { run, values, status, score }: &SweepRun| {
        let values = values.values().map(|value: &Value| value.as_str().map_or(value.to_string(), Into::into));
        [run.clone(), status.to_string(), score.map(|score| format!("{score:.4}")).unwrap_or_default()]
            .into_iter()
            .chain(values)
            .collect()
    };
    table([header].into_iter().chain(runs.iter().map(row)))
}
