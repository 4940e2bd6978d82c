//! The `luthier experiments` commands that read what a run produced.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Subcommand;
use luthier_api::{Checkpoint, CompareQuery, Comparison, LogLine, MetricsQuery, Page, Series};
use luthier_protocol::{Prediction, describe_scores};
use serde_json::Value;

use super::{Limit, Server, decimal, details, local_time, or_blank, size, table};

#[derive(Subcommand)]
pub enum Command {
    /// Print an experiment's log
    Logs { id: String },
    /// Print an experiment's metrics, thinned so that spikes stay
    Metrics {
        id: String,
        /// Such as loss,validation_loss [default: all]
        #[arg(long)]
        names: Option<String>,
        /// The most points of each metric [default: 30, or 1000 with --json]
        #[arg(long, value_name = "N")]
        points: Option<u32>,
        /// The first step
        #[arg(long, value_name = "STEP")]
        from: Option<i64>,
        /// The last step
        #[arg(long, value_name = "STEP")]
        to: Option<i64>,
    },
    /// List an experiment's checkpoints
    Checkpoints { id: String },
    /// Print an experiment's answers to its validation rows
    Predictions {
        id: String,
        #[command(flatten)]
        limit: Limit,
    },
    /// Show experiments' results and settings side by side
    Compare {
        #[arg(required = true, num_args = 2..)]
        ids: Vec<String>,
        /// Show every setting, not only those that differ
        #[arg(long)]
        all: bool,
    },
}

pub async fn run(server: &Server, command: Command) -> Result<()> {
    let client = &server.client;
    match command {
        Command::Logs { id } => {
            let lines: Vec<LogLine> = client.list(&["experiments", &id, "logs"], &(), usize::MAX).await?;
            lines.iter().try_for_each(|line| {
                server.print(line, |line| {
                    format!("{}  {:7}  {}", local_time(line.time), line.level.as_str(), line.message)
                })
            })
        }
        Command::Metrics { id, names, points, from, to } => {
            let query = MetricsQuery { names, points: points.or((!server.json).then_some(30)), from, to };
            let Page { items, .. }: Page<Series> = client.get(&["experiments", &id, "metrics"], &query).await?;
            if server.json {
                return server.print_all(&items, [], |_| []);
            }
            server.print(&items, |items| by_step(items))
        }
        Command::Checkpoints { id } => {
            let checkpoints: Page<Checkpoint> = client.get(&["experiments", &id, "checkpoints"], &()).await?;
            server.print_all(&checkpoints.items, ["step", "size"], |checkpoint| {
                [checkpoint.step.to_string(), size(checkpoint.bytes)]
            })
        }
        Command::Predictions { id, limit } => {
            let predictions: Vec<Prediction> =
                client.list(&["experiments", &id, "predictions"], &(), limit.most()).await?;
            let describe =
                |Prediction { input, target, prediction, scores, explanation, judge_error, .. }: &Prediction| {
                    let rows = [
                        ("input", input.trim().into()),
                        ("target", target.clone()),
                        ("prediction", or_blank(prediction)),
                        ("scores", describe_scores(scores)),
                        ("judge", or_blank(&explanation.as_ref().or(judge_error.as_ref()))),
                    ];
                    details(rows) + "\n"
                };
            predictions.iter().try_for_each(|prediction| server.print(prediction, describe))
        }
        Command::Compare { ids, all } => {
            let query = CompareQuery { ids: ids.join(","), differences: Some(!all), names: None, points: None };
            server.print(&client.get(&["experiments", "compare"], &query).await?, side_by_side)
        }
    }
}

fn by_step(series: &[Series]) -> String {
    let mut rows: BTreeMap<i64, Vec<String>> = BTreeMap::new();
    for (column, Series { steps, values, .. }) in series.iter().enumerate() {
        for (&step, &value) in steps.iter().zip(values) {
            rows.entry(step).or_insert_with(|| vec![String::new(); series.len()])[column] = decimal(Some(value));
        }
    }
    let header =
        ["step"].into_iter().chain(series.iter().map(|series| series.name.as_str())).map(str::to_uppercase).collect();
    table([header].into_iter().chain(rows.into_iter().map(|(step, cells)| [vec![step.to_string()], cells].concat())))
}

fn side_by_side(Comparison { experiments, settings, .. }: &Comparison) -> String {
    let row = |label: &str, cell: fn(&luthier_api::Experiment) -> String| {
        [label.into()].into_iter().chain(experiments.iter().map(cell)).collect()
    };
    let results = [
        row("id", |experiment| experiment.id.clone()),
        row("name", |experiment| experiment.name.clone()),
        row("status", |experiment| experiment.status.to_string()),
        row("step", |experiment| experiment.step.to_string()),
        row("loss", |experiment| decimal(experiment.loss)),
        row("validation loss", |experiment| decimal(experiment.validation_loss)),
        vec![String::new()],
    ];
    let plain = |value: &Value| {
        value.as_str().map_or_else(|| if value.is_null() { String::new() } else { value.to_string() }, str::to_owned)
    };
    let settings = settings.iter().filter(|setting| setting.key != "name");
    table(results.into_iter().chain(
        settings.map(|setting| [setting.key.clone()].into_iter().chain(setting.values.iter().map(plain)).collect()),
    ))
}
