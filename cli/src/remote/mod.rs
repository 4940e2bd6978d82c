//! The commands that talk with a server.

mod access;
mod artifacts;
mod datasets;
mod experiments;
mod hub;
mod importing;
mod jobs;
mod results;
mod runs;
mod submit;
mod sweeps;

use std::{
    env,
    io::{self, Write},
    path::Path,
    process::ExitCode,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use indicatif::ProgressBar;
use jiff::{Timestamp, tz::TimeZone};
use luthier_api::{
    ArtifactRequest, Client, HUB_UNAVAILABLE, Problem, Publication, PublicationRequest, Published, Transfer,
};
use luthier_protocol::BadInput;
use serde::Serialize;

use crate::{
    progress::{bar, printable, table},
    up::Home,
};

/// How long a server that has answered before may be away.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Subcommand)]
pub enum Command {
    /// Upload a recipe's files, and start an experiment
    Submit(submit::Arguments),
    /// List, follow, compare and control experiments
    #[command(subcommand)]
    Experiments(experiments::Command),
    /// Run a recipe with many settings, and rank the experiments
    #[command(subcommand)]
    Sweeps(sweeps::Command),
    /// Upload, import, inspect and manage datasets
    #[command(subcommand)]
    Datasets(Box<datasets::Command>),
    /// Export, convert and package on the server, and download the results
    #[command(subcommand)]
    Artifacts(artifacts::Command),
    /// Manage the base models that the server holds
    #[command(subcommand)]
    Models(hub::Models),
    /// Follow what the server publishes to the Hub
    #[command(subcommand)]
    Publications(hub::Publications),
    /// List the workers' devices
    Workers,
    /// Manage API keys
    #[command(subcommand)]
    Keys(access::Keys),
    /// Create projects
    #[command(subcommand)]
    Projects(access::Projects),
    /// Store secrets, such as a Hub token
    #[command(subcommand)]
    Secrets(access::Secrets),
    /// Have events posted to your own server
    #[command(subcommand)]
    Webhooks(access::Webhooks),
}

#[derive(Args)]
pub struct Limit {
    /// The most to list
    #[arg(long, default_value_t = 50, value_name = "N")]
    limit: usize,
    /// List them all
    #[arg(long, conflicts_with = "limit")]
    all: bool,
}

impl Limit {
    fn most(&self) -> usize {
        if self.all { usize::MAX } else { self.limit }
    }
}

pub async fn run(command: Command, json: bool) -> Result<ExitCode> {
    let server = Server { client: connect().bad_input()?, json };
    let outcome = match command {
        Command::Submit(arguments) => submit::run(&server, arguments).await,
        Command::Experiments(command) => experiments::run(&server, command).await,
        Command::Sweeps(command) => sweeps::run(&server, command).await.map(|()| ExitCode::SUCCESS),
        Command::Datasets(command) => datasets::run(&server, *command).await.map(|()| ExitCode::SUCCESS),
        Command::Artifacts(command) => artifacts::run(&server, command).await.map(|()| ExitCode::SUCCESS),
        Command::Models(command) => hub::models(&server, command).await.map(|()| ExitCode::SUCCESS),
        Command::Publications(command) => hub::publications(&server, command).await.map(|()| ExitCode::SUCCESS),
        Command::Workers => access::workers(&server).await.map(|()| ExitCode::SUCCESS),
        Command::Keys(command) => access::keys(&server, command).await.map(|()| ExitCode::SUCCESS),
        Command::Projects(command) => access::projects(&server, command).await.map(|()| ExitCode::SUCCESS),
        Command::Secrets(command) => access::secrets(&server, command).await.map(|()| ExitCode::SUCCESS),
        Command::Webhooks(command) => access::webhooks(&server, command).await.map(|()| ExitCode::SUCCESS),
    };
    blamed(outcome)
}

pub async fn export(request: &ArtifactRequest, output: &Path, json: bool) -> Result<()> {
    blamed(artifacts::make(&Server { client: connect().bad_input()?, json }, request, Some(output)).await)
}

pub async fn publish(request: PublicationRequest) -> Result<Published> {
    let client = connect().bad_input()?;
    let publication: Publication =
        jobs::wait(&client, "publications", blamed(client.post(&["publications"], &request).await)?).await?;
    publication.published.context("the server names no repository")
}

/// What the server refuses is bad input.
fn blamed<T>(outcome: Result<T>) -> Result<T> {
    let is_refusal = |error: &anyhow::Error| {
        error.downcast_ref::<Problem>().is_some_and(|problem| problem.status < 500 && problem.status != HUB_UNAVAILABLE)
            && !Client::is_outage(error)
    };
    if outcome.as_ref().is_err_and(is_refusal) { outcome.bad_input() } else { outcome }
}

/// As the environment says, or else to this user's own `luthier up`.
fn connect() -> Result<Client> {
    let given = |name| env::var(name).ok().filter(|value| !value.trim().is_empty());
    let local = Home::new(None).ok().and_then(|home| home.running());
    let url = given("LUTHIER_URL").or(local.as_ref().map(|(url, _)| url.clone()));
    let url = url.context("no server is known: start one with `luthier up`, or set LUTHIER_URL and LUTHIER_API_KEY")?;
    let url = url.trim().trim_end_matches('/');
    let key = given("LUTHIER_API_KEY").or(local.filter(|(local, _)| local == url).and_then(|(_, key)| key));
    let key = key.with_context(|| format!("set LUTHIER_API_KEY to a key for {url}"))?;
    Client::new(&format!("{url}/api/v1"), &key, PATIENCE).context("LUTHIER_URL or LUTHIER_API_KEY")
}

struct Server {
    client: Client,
    json: bool,
}

impl Server {
    fn print<T: Serialize>(&self, item: &T, describe: impl FnOnce(&T) -> String) -> Result<()> {
        crate::progress::clear();
        Ok(writeln!(
            io::stdout(),
            "{}",
            if self.json { serde_json::to_string(item)? } else { printable(&describe(item)) }
        )?)
    }

    /// A table, or one JSON object a line.
    fn print_all<T: Serialize, const N: usize>(
        &self,
        items: &[T],
        header: [&str; N],
        row: impl Fn(&T) -> [String; N],
    ) -> Result<()> {
        if self.json {
            return items.iter().try_for_each(|item| self.print(item, |_| String::new()));
        }
        Ok(writeln!(
            io::stdout(),
            "{}",
            table([header.map(str::to_uppercase)].into_iter().chain(items.iter().map(row)).map(Vec::from))
        )?)
    }

    async fn delete(&self, resource: &str, ids: &[String]) -> Result<()> {
        for id in ids {
            self.client.delete(&[resource, id]).await?;
            self.print(&serde_json::json!({"id": id}), |_| {
                format!("{} {id}", if resource == "keys" { "Revoked" } else { "Deleted" })
            })?;
        }
        Ok(())
    }
}

/// Labels and values, without those that are empty.
fn details<const N: usize>(rows: [(&str, String); N]) -> String {
    table(rows.into_iter().filter(|(_, value)| !value.is_empty()).map(|(label, value)| vec![label.into(), value]))
}

fn or_blank(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

fn decimal(value: Option<f64>) -> String {
    or_blank(
        &value.map(
            |value| if value != 0.0 && value.abs() < 0.001 { format!("{value:.2e}") } else { format!("{value:.4}") },
        ),
    )
}

fn local_time(time: Timestamp) -> String {
    time.to_zoned(TimeZone::system()).strftime("%F %T").to_string()
}

fn size(bytes: i64) -> String {
    indicatif::HumanBytes(bytes as u64).to_string()
}

fn transfer_bar(bytes: u64, name: &str) -> (ProgressBar, Transfer) {
    let progress = bar(bytes, "[{bar:30}] {bytes}/{total_bytes}, {eta} left  {wide_msg}").with_message(printable(name));
    (progress.clone(), Arc::new(move |bytes| progress.inc(bytes)))
}
