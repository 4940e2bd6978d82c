//! `luthier experiments`

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::{Args, Subcommand};
use indicatif::HumanDuration;
use luthier_api::{
    Action, BatchOutcome, BatchRequest, CloneRequest, EvaluationRequest, Experiment, ExperimentChanges,
    ExperimentQuery, ExtendRequest, Order, Page, Sort, Status, SubmitOptions,
};
use luthier_protocol::BadInput;
use reqwest::Method;

use super::{Limit, Server, decimal, details, local_time, or_blank, results, runs, submit};
use crate::{BAD_INPUT, progress::log, train::describe_success};

#[derive(Args)]
pub struct Ids {
    #[arg(required = true)]
    ids: Vec<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// List experiments
    List {
        /// Part of an id, name, model or tag
        #[arg(long, value_name = "TEXT")]
        search: Option<String>,
        /// queued, running, paused, succeeded, failed or cancelled
        #[arg(long)]
        status: Option<Status>,
        #[arg(long)]
        tag: Option<String>,
        /// Only those that use this dataset
        #[arg(long, value_name = "ID")]
        dataset: Option<String>,
        /// created, name, loss or validation_loss [default: the newest first]
        #[arg(long, value_name = "KEY")]
        sort: Option<Sort>,
        /// asc or desc
        #[arg(long)]
        order: Option<Order>,
        #[command(flatten)]
        limit: Limit,
    },
    /// Show an experiment's status, progress and results
    Show {
        id: String,
        /// Print its recipe instead
        #[arg(long)]
        recipe: bool,
    },
    /// Follow an experiment until it ends; Ctrl-C leaves it running
    Watch { id: String },
    #[command(flatten)]
    Results(results::Command),
    /// Rename an experiment
    Rename { id: String, name: String },
    /// Add tags to an experiment, or remove them
    Tag {
        id: String,
        #[arg(required = true)]
        tags: Vec<String>,
        #[arg(long)]
        remove: bool,
    },
    /// Change an experiment's priority; higher goes first
    Priority {
        id: String,
        #[arg(allow_negative_numbers = true)]
        priority: i32,
    },
    /// Start a new experiment from an experiment's recipe
    Clone {
        id: String,
        /// Change a setting, as in `--set training.epochs=2`; other data is named by its dataset's id
        #[arg(long, value_name = "KEY=YAML")]
        set: Vec<String>,
        /// Start from its trained weights
        #[arg(long)]
        weights: bool,
        /// Follow the new experiment until it ends
        #[arg(long)]
        wait: bool,
    },
    /// Score an experiment or another model, as a new experiment, and wait for the scores
    Evaluate {
        #[arg(value_name = "ID_OR_MODEL")]
        model: String,
        #[command(flatten)]
        scoring: crate::evaluate::Scoring,
        #[command(flatten)]
        options: submit::Options,
    },
    /// Train a finished experiment for longer, as a new one
    Extend {
        id: String,
        /// How many more steps
        #[arg(long, required_unless_present = "epochs", conflicts_with = "epochs", value_name = "N")]
        steps: Option<u32>,
        /// How many more epochs
        #[arg(long, value_name = "N")]
        epochs: Option<u32>,
        /// Follow the new experiment until it ends
        #[arg(long)]
        wait: bool,
    },
    /// Upload a run that `luthier train` wrote, with its data
    Upload {
        run: PathBuf,
        #[command(flatten)]
        options: submit::Options,
    },
    /// Download an experiment as a run folder, for `luthier chat` and `luthier export`
    Download {
        id: String,
        /// The folder to create
        #[arg(long, short, value_name = "DIR")]
        output: PathBuf,
        /// Leave out the checkpoints, which only resuming needs
        #[arg(long)]
        no_checkpoints: bool,
    },
    /// Fetch an experiment as a Python script that does the same training, zipped with its rows
    Script {
        id: String,
        /// A Jupyter notebook, in place of the script
        #[arg(long)]
        notebook: bool,
        /// The zip archive to create
        #[arg(long, short, value_name = "FILE")]
        output: PathBuf,
    },
    /// Save and stop experiments, to be resumed
    Pause(Ids),
    /// Queue paused experiments again
    Resume(Ids),
    /// Save and stop experiments
    Cancel(Ids),
    /// Queue failed or cancelled experiments again, from their last checkpoints
    Retry(Ids),
    /// Delete experiments, with their checkpoints and models
    Delete(Ids),
}

pub async fn run(server: &Server, command: Command) -> Result<ExitCode> {
    let client = &server.client;
    let change = async |id: &str, changes: ExperimentChanges| {
        server.print(&client.call(client.request(Method::PATCH, &["experiments", id]).json(&changes)).await?, describe)
    };
    match command {
        Command::List { search, status, tag, dataset, sort, order, limit } => {
            let query = ExperimentQuery { search, status, tag, dataset, sort, order, ..ExperimentQuery::default() };
            print_list(server, &client.list(&["experiments"], &query, limit.most()).await?)?;
        }
        Command::Show { id, recipe } => {
            let experiment: Experiment = client.get(&["experiments", &id], &()).await?;
            match &experiment.recipe {
                Some(document) if recipe => {
                    let yaml = luthier_recipe::to_yaml(&luthier_recipe::from_value(document.0.clone())?)?;
                    server.print(document, |_| yaml.trim_end().into())?;
                }
                _ => server.print(&experiment, describe)?,
            }
        }
        Command::Watch { id } => {
            return submit::started(server, client.get(&["experiments", &id], &()).await?, true).await;
        }
        Command::Results(command) => results::run(server, command).await?,
        Command::Rename { id, name } => {
            change(&id, ExperimentChanges { name: Some(name), ..Default::default() }).await?
        }
        Command::Priority { id, priority } => {
            change(&id, ExperimentChanges { priority: Some(priority), ..Default::default() }).await?
        }
        Command::Tag { id, tags: named, remove } => {
            let mut tags = client.get::<Experiment>(&["experiments", &id], &()).await?.tags;
            if remove {
                tags.retain(|tag| !named.contains(tag))
            } else {
                tags.extend(named)
            }
            change(&id, ExperimentChanges { tags: Some(tags), ..Default::default() }).await?;
        }
        Command::Evaluate { model, scoring, options } => {
            let mut data = scoring.data().bad_input()?;
            if let Some(source) = &mut data {
                // How its rows are to be read is for the experiment's recipe to say.
                let mut carrier = serde_json::json!({"task": "chat", "model": model, "data": {"train": source}});
                submit::make_datasets(client, &mut carrier, options.secret.as_deref()).await?;
                *source = carrier["data"]["train"].take();
            }
            let request =
                client.request(Method::POST, &["experiments", "evaluate"]).query(&SubmitOptions::from(options));
            let experiment =
                client.call(request.json(&EvaluationRequest { model, data, set: scoring.assignments() })).await?;
            return submit::started(server, experiment, true).await;
        }
        Command::Clone { id, set, weights, wait } => {
            return submit::started(
                server,
                client.post(&["experiments", &id, "clone"], &CloneRequest { set, weights }).await?,
                wait,
            )
            .await;
        }
        Command::Extend { id, steps, epochs, wait } => {
            return submit::started(
                server,
                client.post(&["experiments", &id, "extend"], &ExtendRequest { steps, epochs }).await?,
                wait,
            )
            .await;
        }
        Command::Upload { run, options } => {
            server.print(&runs::upload(client, &run, options.into()).await?, describe)?
        }
        Command::Download { id, output, no_checkpoints } => {
            runs::download(client, &id, &output, !no_checkpoints).await?;
            server.print(&serde_json::json!({"output": output}), |_| format!("Wrote {}", output.display()))?;
        }
        Command::Script { id, notebook, output } => {
            runs::download_script(client, &id, notebook, &output).await?;
            server.print(&serde_json::json!({"output": output}), |_| format!("Wrote {}", output.display()))?;
        }
        Command::Pause(ids) => return act(server, Action::Pause, ids).await,
        Command::Resume(ids) => return act(server, Action::Resume, ids).await,
        Command::Cancel(ids) => return act(server, Action::Cancel, ids).await,
        Command::Retry(ids) => return act(server, Action::Retry, ids).await,
        Command::Delete(ids) => return act(server, Action::Delete, ids).await,
    }
    Ok(ExitCode::SUCCESS)
}

async fn act(server: &Server, action: Action, Ids { ids }: Ids) -> Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    let done = match action {
        Action::Pause => "Pausing",
        Action::Cancel => "Cancelling",
        Action::Resume | Action::Retry => "Queued",
        Action::Delete => "Deleted",
    };
    for ids in ids.chunks(100) {
        let outcomes: Page<BatchOutcome> =
            server.client.post(&["experiments", "batch"], &BatchRequest { action, ids: ids.into() }).await?;
        for outcome in outcomes.items {
            if let Some(error) = &outcome.error {
                log(&format!("error: {error}"));
                status = BAD_INPUT.into();
            }
            if server.json || outcome.error.is_none() {
                server.print(&outcome, |outcome| format!("{done} {}", outcome.id))?;
            }
        }
    }
    Ok(status)
}

fn steps(experiment: &Experiment) -> String {
    or_blank(&experiment.steps.map(|steps| format!("{}/{steps}", experiment.step)))
}

fn time_left(experiment: &Experiment) -> String {
    or_blank(&experiment.seconds_left.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).map(HumanDuration))
}

pub fn print_list(server: &Server, experiments: &[Experiment]) -> Result<()> {
    server.print_all(
        experiments,
        ["id", "name", "status", "step", "left", "loss", "validation", "tags", "created"],
        |experiment| {
            let Experiment { id, name, status, loss, validation_loss, tags, created_at, .. } = experiment;
            let (loss, validation) = (decimal(*loss), decimal(*validation_loss));
            [
                id.clone(),
                name.clone(),
                status.to_string(),
                steps(experiment),
                time_left(experiment),
                loss,
                validation,
                tags.join(", "),
                local_time(*created_at),
            ]
        },
    )
}

fn describe(experiment: &Experiment) -> String {
    let place = experiment
        .device
        .as_ref()
        .zip(experiment.worker.as_ref())
        .map(|(device, worker)| format!("{device} of {worker}"));
    let success = experiment.summary.as_ref().filter(|_| experiment.status == Status::Succeeded);
    details([
        ("id", experiment.id.clone()),
        ("name", experiment.name.clone()),
        ("tags", experiment.tags.join(", ")),
        ("model", experiment.model.clone()),
        ("parent", or_blank(&experiment.parent)),
        ("status", experiment.status.to_string()),
        ("reason", or_blank(&experiment.reason)),
        ("error", or_blank(&experiment.error)),
        ("published", or_blank(&experiment.published.as_ref().map(|published| &published.url))),
        ("priority", experiment.priority.to_string()),
        ("step", steps(experiment)),
        ("time left", time_left(experiment)),
        ("loss", decimal(experiment.loss)),
        ("validation loss", decimal(experiment.validation_loss)),
        ("device", or_blank(&place)),
        ("attempts", experiment.attempts.to_string()),
        ("created", local_time(experiment.created_at)),
        ("finished", or_blank(&experiment.finished_at.map(local_time))),
    ]) + &or_blank(&success.map(|summary| format!("\n\n{}", describe_success(summary))))
}
