//! `luthier train`

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Result, anyhow};
use clap::Args;
use indicatif::HumanCount;
use luthier_fetch::{Need, Network, Whole, data::Credentials};
use luthier_integrations::Integrations;
use luthier_protocol::{
    BadInput, Event, Held, Request, RunFolder, Status, Summary, TrainRequest, USUAL_GRID_INTENSITY, describe_scores,
    parse_grid_intensity,
};
use luthier_recipe::Recipe;

use crate::{
    INTERRUPTED, block_on,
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
    let summary = train(recipe.load()?, &output)?;
    writeln!(io::stdout(), "{}", if json { serde_json::to_string(&summary)? } else { describe(&summary, &output) })?;
    Ok(exit_code(&summary))
}

pub fn exit_code(summary: &Summary) -> ExitCode {
    if summary.status == Status::Succeeded { ExitCode::SUCCESS } else { INTERRUPTED.into() }
}

pub fn train(recipe: Recipe, output: &Path) -> Result<Summary> {
    let mut engine = Engine::start()?;
    let (request, _held) = request(recipe, output).bad_input()?;
    let name = std::path::absolute(output)?.to_string_lossy().into_owned();
    let integrations =
        Integrations::start(&request.recipe, &name, Credentials::of_user(), Network::unguarded()).bad_input()?;
    engine.send(&Request::Train(request.into()));
    let outcome = follow(&mut engine, &integrations);
    block_on(async { Ok(integrations.finish().await) })?.inspect(|warning| log(&format!("warning: {warning}")));
    outcome.and_then(|summary| engine.wait().map(|()| summary))
}

/// With the cache entries that must stay while it runs.
fn request(mut recipe: Recipe, output: &Path) -> Result<(TrainRequest, Vec<Held>)> {
    let run = RunFolder::new(output);
    run.keep_revision(&mut recipe)?;
    if recipe.resources.worker.is_some() {
        log("warning: resources.worker is for `luthier submit`; training on this machine");
    }
    let ((inputs, held), cache) = (sources::find_inputs(&recipe.data)?, sources::cache()?);
    let grid_intensity =
        std::env::var("LUTHIER_GRID_INTENSITY").map_or(Ok(USUAL_GRID_INTENSITY), |text| parse_grid_intensity(&text));
    let grid_intensity = grid_intensity.map_err(|error| anyhow!("LUTHIER_GRID_INTENSITY: {error}"))?;
    let (model, base_name) = Whole::settle(models::of_recipe(&recipe, Some(&run), Need::Weights)?, &mut recipe);
    Ok((
        TrainRequest {
            recipe,
            model,
            base_name,
            inputs,
            cache,
            output: output.into(),
            supervision: None,
            grid_intensity,
        },
        held,
    ))
}

fn follow(engine: &mut Engine, integrations: &Integrations) -> Result<Summary> {
    // One runtime serves all of the judge's calls, since their connections belong to it.
    let (mut display, runtime) =
        (TrainingDisplay::default(), tokio::runtime::Builder::new_current_thread().enable_all().build()?);
    loop {
        let event = engine.next_event()?;
        integrations.observe(&event).inspect(|warning| log(&format!("warning: {warning}")));
        match event {
            Event::Finished(summary) => return Ok(summary),
            Event::Judge { model, prompts } => {
                engine.send(&Request::Judged { replies: runtime.block_on(integrations.judge(&model, &prompts)) })
            }
            event => display.show(&event),
        }
    }
}

fn describe(summary: &Summary, output: &Path) -> String {
    let (steps, output) = (summary.steps, output.display());
    if summary.status != Status::Succeeded {
        return format!("Paused after step {steps}, and saved in {output}. The same command resumes.");
    }
    let next = if steps == 0 {
        format!("Each row is in {output}/predictions.jsonl")
    } else {
        format!("Try it: luthier chat {output}")
    };
    format!("{}\n{next}", describe_success(summary))
}

pub fn describe_success(summary: &Summary) -> String {
    let steps = summary.steps;
    if let (0, Some(scores)) = (steps, &summary.validation) {
        let row = |(name, score): (&String, &f64)| {
            vec![name.clone(), format!("{score:.4}"), summary.signatures.get(name).cloned().unwrap_or_default()]
        };
        return crate::progress::table(scores.iter().map(row));
    }
    let speed = summary.tokens_per_second.map(|speed| format!(", {speed:.0} a second")).unwrap_or_default();
    let on_gpu = summary.peak_gpu_mib.map(|mib| format!(", and {mib} MiB on the GPU")).unwrap_or_default();
    let lines = [
        Some(format!("Trained {steps} steps in {:.1} seconds", summary.seconds)),
        Some(format!("  tokens       {}{speed}", HumanCount(summary.tokens))),
        summary
            .first_loss
            .zip(summary.train_loss)
            .map(|(first, mean)| format!("  loss         {first:.4} at first, {mean:.4} on average")),
        summary.validation.as_ref().map(|scores| format!("  validation   {}", describe_scores(scores))),
        summary.kept_step.filter(|&kept| kept != steps).map(|kept| format!("  kept         step {kept}, the best")),
        summary.signatures.get("bleu").map(|signature| format!("  BLEU is      {signature}")),
        Some(format!("  peak memory  {} MiB{on_gpu}", summary.peak_rss_mib)),
        summary.emissions.as_ref().map(|emissions| format!("  energy       {emissions}")),
    ];
    lines.into_iter().flatten().collect::<Vec<_>>().join("\n")
}
