//! `luthier train`

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;
use clap::Args;
use indicatif::HumanCount;
use luthier_protocol::{BadInput, Event, Request, RunFolder, Status, Summary, TrainRequest};
use luthier_recipe::{Recipe, split_revision};

use crate::{
    INTERRUPTED,
    engine::Engine,
    models,
    progress::{TrainingDisplay, describe_scores},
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
    // A run stays on the commit that it began with, wherever the Hub's main branch has gone since.
    if let Some(saved) = RunFolder::new(&output).recipe().bad_input()?
        && split_revision(&saved.model).0 == recipe.model
    {
        recipe.model = saved.model;
    }
    let base = models::find_base(&recipe.model).bad_input()?;
    recipe.model = base.pinned;
    engine.send(&Request::Train(Box::new(TrainRequest { recipe, base: base.folder, output: output.clone() })));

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
        Some(format!("Try it: luthier chat {output}")),
    ];
    lines.into_iter().flatten().collect::<Vec<_>>().join("\n")
}
