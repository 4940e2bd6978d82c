//! `luthier submit`, and following an experiment to its end.

use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::Args;
use indicatif::HumanCount;
use luthier_api::{Client, Experiment, Level, RecipeCheck, Status, SubmitOptions, Update};
use luthier_protocol::BadInput;
use luthier_recipe::Place;
use reqwest::Method;
use serde_json::Value;

use super::{Server, importing, or_blank, size};
use crate::{
    data::bracketed,
    progress::{TrainingDisplay, log},
    train::{RecipeArguments, describe_success},
};

#[derive(Args)]
pub struct Options {
    /// Higher goes first [default: 0]
    #[arg(long, allow_negative_numbers = true, value_name = "N")]
    priority: Option<i32>,
    /// May be repeated
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<String>,
    /// The stored secret with the credentials for a private model, imported data, a judge and MLflow
    #[arg(long, value_name = "NAME")]
    pub secret: Option<String>,
}

impl From<Options> for SubmitOptions {
    fn from(Options { priority, tags, secret }: Options) -> Self {
        Self { priority, secret, tags: (!tags.is_empty()).then(|| tags.join(",")) }
    }
}

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    recipe: RecipeArguments,
    #[command(flatten)]
    options: Options,
    /// Follow the experiment until it ends; Ctrl-C leaves it running
    #[arg(long)]
    wait: bool,
    /// Start nothing: show errors, warnings, the first rows as the model sees them, and the memory needed
    #[arg(long, conflicts_with = "wait")]
    check: bool,
}

pub async fn run(server: &Server, Arguments { recipe, options, wait, check }: Arguments) -> Result<ExitCode> {
    let (client, mut document) = (&server.client, recipe.load_document()?);
    make_datasets(client, &mut document, options.secret.as_deref()).await?;
    let request = client.request(Method::POST, if check { &["experiments", "check"] } else { &["experiments"] });
    let request = request.query(&SubmitOptions::from(options)).json(&document);
    if check {
        return print_check(server, &client.call(request).await?);
    }
    started(server, client.call(request).await?, wait).await
}

/// Puts datasets in the place of a checked recipe's other sources. Its defaults stay open, for clones to change.
pub async fn make_datasets(client: &Client, document: &mut Value, secret: Option<&str>) -> Result<()> {
    let data = luthier_recipe::from_value(document.clone())?.data;
    let mut numbers = std::collections::HashMap::new();
    for (key, place) in data.places() {
        let number: usize = *numbers.entry(key).and_modify(|number| *number += 1).or_default();
        let reading = place.reading(&data.reading);
        let id = match place.is_path() {
            _ if place.dataset_id().is_some() => continue,
            true => importing::upload(client, &Place { split: None, ..place.clone() }, &reading, None).await?.id,
            false => importing::import(client, &place, &reading, None, secret.map(Into::into)).await?.id,
        };
        let sources = &mut document["data"][key.trim_start_matches("data.")];
        let source = if sources.is_array() { &mut sources[number] } else { sources };
        match source.as_object_mut() {
            Some(keys) => {
                keys.retain(|key, _| ["split", "weight", "columns"].contains(&key.as_str()));
                keys.insert("from".into(), id.into());
            }
            None => *source = id.into(),
        }
    }
    Ok(())
}

fn print_check(server: &Server, check: &RecipeCheck) -> Result<ExitCode> {
    if server.json || check.errors.is_empty() {
        server.print(check, |check| {
            let rows = check.rows.iter().map(|row| {
                let text = bracketed(row.spans.iter().map(|span| (span.text.clone(), span.learned)));
                format!("--- line {}, {} tokens\n{text}\n", row.line, row.ids.len())
            });
            let memory = check.memory.iter().map(|memory| {
                let (trained, all, peak) = (HumanCount(memory.trained_parameters), HumanCount(memory.parameters), size(memory.bytes as i64));
                let checkpoint = size(memory.checkpoint_bytes as i64);
                format!("\nTrains {trained} of {all} parameters: about {peak} on {} in {}, and {checkpoint} for each checkpoint", memory.device, memory.precision)
            });
            rows.chain(memory).collect()
        })?;
    }
    check.warnings.iter().for_each(|warning| log(&format!("warning: {warning}")));
    let errors: Vec<_> = check.errors.iter().map(ToString::to_string).collect();
    if errors.is_empty() { Ok(ExitCode::SUCCESS) } else { Err(anyhow!(errors.join("\n"))).bad_input() }
}

pub async fn started(server: &Server, experiment: Experiment, wait: bool) -> Result<ExitCode> {
    log(&format!("{} is {}: {}", experiment.id, experiment.status, or_blank(&experiment.reason)));
    if wait {
        return follow(server, &experiment.id).await;
    }
    server.print(&experiment, |experiment| experiment.id.clone()).map(|()| ExitCode::SUCCESS)
}

pub async fn follow(server: &Server, id: &str) -> Result<ExitCode> {
    let mut display = TrainingDisplay::default();
    let show = |update: Update| {
        match update {
            Update::Started { step, steps } => display.begin(step as u64, steps as u64),
            Update::Step { step, loss, tokens, seconds, .. } => display.show_step(step as u64, loss, tokens, seconds),
            Update::Checkpoint { .. }
            | Update::Status { message: None, .. }
            | Update::Status { status: Status::Failed, .. } => {}
            _ => update
                .log_line()
                .into_iter()
                .for_each(|(level, line)| log(&if level == Level::Info { line } else { format!("{level}: {line}") })),
        }
        Ok(())
    };
    server.client.follow(&["experiments", id, "events"], show).await?;
    drop(display);
    let experiment: Experiment = server.client.get(&["experiments", id], &()).await?;
    let success = experiment.summary.as_ref().filter(|_| experiment.status == Status::Succeeded);
    if server.json || success.is_some() {
        let next = format!("Fetch it: luthier experiments download {id} --output runs/{id}");
        server.print(&experiment, |_| format!("{}\n{next}", or_blank(&success.map(describe_success))))?;
    }
    match experiment.error {
        _ if success.is_some() => Ok(ExitCode::SUCCESS),
        Some(error) => Err(anyhow!("{id} failed: {error}")),
        None => Err(anyhow!("{id} is {}, after step {}", experiment.status, experiment.step)),
    }
}
