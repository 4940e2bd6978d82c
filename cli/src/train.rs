//! `luthier train`

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;
use clap::Args;
use indicatif::HumanCount;
use luthier_protocol::{BadInput, Event, Request, RunFolder, Status, Summary, TrainRequest, describe_scores};
use luthier_recipe::Recipe;

use crate::{
    INTERRUPTED,
    data::sources,
    engine::Engine,
    models,
    progress::{TrainingDisplay, log},
};

#[derive(Args)]
pub struct RecipeArguments {
    /// A YAML or JSON recipe
    recipe: PathBuf,
    /// Change a setting, as in `--set training.epochs=2`
    #[arg(long, value_name = "KEY=YAML")]
    set: Vec<String>,
}

impl RecipeArguments {
    pub fn load(&self) -> Result<Recipe> {
        luthier_recipe::load(&self.recipe, &self.set).bad_input()
    }

    pub fn load_document(&self) -> Result<serde_json::Value> {
        luthier_recipe::load_document(&self.recipe, &self.set).bad_input()
    }
}

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    recipe: RecipeArguments,
    /// The run's folder
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
}

pub fn run(Arguments { recipe, output }: Arguments, json: bool) -> Result<ExitCode> {
    let mut recipe = recipe.load()?;
    let mut engine = Engine::start()?;
    RunFolder::new(&output).keep_revision(&mut recipe).bad_input()?;
    if recipe.resources.worker.is_some() {
        log("warning: resources.worker is for `luthier submit`; training on this machine");
    }
    let ((inputs, _held), cache) = (sources::find_inputs(&recipe.data).bad_input()?, sources::cache()?);
    let base = models::find_base(&recipe.model).bad_input()?;
    recipe.model = base.pinned;
    engine.send(&Request::Train(Box::new(TrainRequest {
        recipe,
        base: base.folder,
        inputs,
        cache,
        output: output.clone(),
        supervision: None,
    })));

    let mut display = TrainingDisplay::default();
    let summary = loop {
        match engine.next_event()? {
            Event::Finished(summary) => break summary,
            event => display.show(&event),
        }
    };
    drop(display);
    engine.wait()?;
    writeln!(io::stdout(), "{}", if json { serde_json::to_string(&summary)? } else { describe(&summary, &output) })?;
    Ok(if summary.status == Status::Succeeded { ExitCode::SUCCESS } else { INTERRUPTED.into() })
}

fn describe(summary: &Summary, output: &Path) -> String {
    let (steps, output) = (summary.steps, output.display());
    if summary.status != Status::Succeeded {
        return format!("Paused after step {steps}, and saved in {output}. The same command resumes.");
    }
    format!("{}\nTry it: luthier chat {output}", describe_success(summary))
}

pub fn describe_success(summary: &Summary) -> String {
    let steps = summary.steps;
    let speed = summary.tokens_per_second.map(|speed| format!(", {speed:.0} a second")).unwrap_or_default();
    let lines = [
        Some(format!("Trained {steps} steps in {:.1} seconds", summary.seconds)),
        Some(format!("  tokens       {}{speed}", HumanCount(summary.tokens))),
        summary
            .first_loss
            .zip(summary.train_loss)
            .map(|(first, mean)| format!("  loss         {first:.4} at first, {mean:.4} on average")),
        summary.validation.as_ref().map(|scores| format!("  validation   {}", describe_scores(scores))),
        summary.kept_step.filter(|&kept| kept != steps).map(|kept| format!("  kept         step {kept}, the best")),
        Some(format!("  peak memory  {} MiB", summary.peak_rss_mib)),
    ];
    lines.into_iter().flatten().collect::<Vec<_>>().join("\n")
}
