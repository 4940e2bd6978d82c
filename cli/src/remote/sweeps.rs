//! `luthier sweeps`

use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use luthier_api::{Action, BatchOutcome, BatchRequest, Page, RecipeDocument, SubmitOptions, Sweep, SweepRequest};
use reqwest::Method;

use super::{Limit, Server, local_time, submit};
use crate::{
    progress::log,
    sweep::{Search, ranking},
};

#[derive(Subcommand)]
pub enum Command {
    /// Upload a recipe's files, and queue an experiment for each combination
    Create {
        #[command(flatten)]
        search: Search,
        #[command(flatten)]
        options: submit::Options,
        /// Wait until all have ended; Ctrl-C leaves them running
        #[arg(long)]
        wait: bool,
    },
    /// List sweeps
    List(Limit),
    /// Show a sweep's experiments, the best first
    Show { id: String },
    /// Save and stop those of a sweep's experiments that have not ended
    Cancel { id: String },
    /// Delete sweeps; their experiments stay
    Delete {
        #[arg(required = true)]
        ids: Vec<String>,
    },
}

pub async fn run(server: &Server, command: Command) -> Result<()> {
    let (client, get) = (&server.client, async |id: &str| server.client.get::<Sweep>(&["sweeps", id], &()).await);
    let active = |sweep: &Sweep| {
        sweep.runs.iter().flatten().filter(|run| run.status.is_active()).map(|run| run.run.clone()).collect::<Vec<_>>()
    };
    let sweep = match command {
        Command::Create { search, options, wait } => {
            let (luthier_recipe::Sweep { vary, runs, metric, seed }, mut recipe) =
                (search.sweep()?, search.recipe.load_document()?);
            submit::make_datasets(client, &mut recipe, options.secret.as_deref()).await?;
            let body = SweepRequest {
                recipe: RecipeDocument(recipe),
                vary,
                runs,
                metric: Some(metric.to_string()),
                seed: Some(seed),
            };
            let mut sweep: Sweep = client
                .call(client.request(Method::POST, &["sweeps"]).query(&SubmitOptions::from(options)).json(&body))
                .await?;
            log(&format!("{} has queued {} experiments", sweep.id, active(&sweep).len()));
            if !wait {
                return server.print(&sweep, |sweep| sweep.id.clone());
            }
            while !active(&sweep).is_empty() {
                tokio::time::sleep(Duration::from_secs(1)).await;
                sweep = get(&sweep.id).await?;
            }
            sweep
        }
        Command::Show { id } => get(&id).await?,
        Command::Cancel { id } => {
            let request = BatchRequest { action: Action::Cancel, ids: active(&get(&id).await?) };
            client.post::<Page<BatchOutcome>>(&["experiments", "batch"], &request).await?;
            get(&id).await?
        }
        Command::List(limit) => {
            let sweeps: Vec<Sweep> = client.list(&["sweeps"], &(), limit.most()).await?;
            return server.print_all(&sweeps, ["id", "name", "metric", "created"], |sweep| {
                [sweep.id.clone(), sweep.name.clone(), sweep.metric.clone(), local_time(sweep.created_at)]
            });
        }
        Command::Delete { ids } => return server.delete("sweeps", &ids).await,
    };
    server.print(&sweep, |sweep| ranking(&sweep.metric, sweep.runs.as_deref().unwrap_or_default()))
}
