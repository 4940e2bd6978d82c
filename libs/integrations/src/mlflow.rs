//! Sends a run's settings and metrics to an MLflow tracking server, from a thread of its own.

use std::{sync::mpsc as plain, thread, time::Duration};

use anyhow::{Context, Result};
use luthier_fetch::{Network, data::Credentials};
use luthier_protocol::{Event, Status};
use luthier_recipe::Recipe;
use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use crate::http::Endpoint;

pub const ADDRESS: &str = "MLFLOW_TRACKING_URI";
/// Events that wait out an outage. Later ones are dropped.
const MOST_WAITING: usize = 100_000;
/// MLflow's limits for one request.
const MOST_METRICS: usize = 1000;
const MOST_PARAMETERS: usize = 100;
const GATHERING: Duration = Duration::from_millis(500);
const LAST_WAIT: Duration = Duration::from_secs(10);
const RUN_TAG: &str = "luthier.run";

pub struct Tracker {
    /// Each with its time, in milliseconds since 1970.
    events: mpsc::Sender<(i64, Event)>,
    warnings: plain::Receiver<String>,
    done: oneshot::Receiver<()>,
}

struct Sender {
    endpoint: Endpoint,
    recipe: Recipe,
    name: String,
    run_id: Option<String>,
    /// Whether the first event seen goes on from a checkpoint.
    resumes: Option<bool>,
}

impl Tracker {
    pub fn start(recipe: &Recipe, name: &str, credentials: &Credentials, network: &Network) -> Result<Self> {
        let address = format!("{}/api/2.0/mlflow", credentials.get(ADDRESS).unwrap_or_default().trim_end_matches('/'));
        let endpoint = Endpoint::new(&address, credentials, network, sign).context(ADDRESS)?;
        let mut sender = Sender { endpoint, recipe: recipe.clone(), name: name.into(), run_id: None, resumes: None };
        let ((events, mut waiting), (warn, warnings), (finished, done)) =
            (mpsc::channel(MOST_WAITING), plain::channel(), oneshot::channel());
        let work = async move {
            let (mut batch, mut warn) = (Vec::new(), Some(warn));
            while waiting.recv_many(&mut batch, MOST_METRICS / 10).await > 0 {
                while let Err(error) = sender.send(&batch).await {
                    warn.take()
                        .map(|warn| warn.send(format!("MLflow cannot be reached, and the run goes on: {error:#}")));
                    if finished.is_closed() {
                        return;
                    }
                    tokio::time::sleep(4 * GATHERING).await;
                }
                batch.clear();
                if waiting.is_empty() && !waiting.is_closed() {
                    tokio::time::sleep(GATHERING).await;
                }
            }
            sender.set_status("FAILED").await.ok();
            let _ = finished.send(());
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        thread::spawn(move || runtime.block_on(work));
        Ok(Self { events, warnings, done })
    }

    pub fn observe(&self, event: &Event) -> Option<String> {
        if matches!(event, Event::Started { .. } | Event::Step { .. } | Event::Evaluated { .. } | Event::Finished(_)) {
            let _ = self.events.try_send((jiff::Timestamp::now().as_millisecond(), event.clone()));
        }
        self.warnings.try_recv().ok()
    }

    pub async fn finish(self) -> Option<String> {
        drop(self.events);
        let is_late = tokio::time::timeout(LAST_WAIT, self.done).await.is_err();
        is_late.then(|| {
            self.warnings
                .try_recv()
                .unwrap_or("MLflow lacks some of this run's metrics; events.jsonl has them all".into())
        })
    }
}

fn sign(request: RequestBuilder, credentials: &Credentials) -> RequestBuilder {
    match ["USERNAME", "PASSWORD", "TOKEN"].map(|part| credentials.get(&format!("MLFLOW_TRACKING_{part}"))) {
        [Some(user), password, _] => request.basic_auth(user, password),
        [_, _, Some(token)] => request.bearer_auth(token),
        _ => request,
    }
}

impl Sender {
    async fn send(&mut self, events: &[(i64, Event)]) -> Result<()> {
        if self.resumes.is_none() && matches!(events[0].1, Event::Finished(_)) {
            // The run had finished before.
            return Ok(());
        }
        let resumes = *self.resumes.get_or_insert(matches!(events[0].1, Event::Started { step: 1.., .. }));
        if self.run_id.is_none() {
            self.run_id = Some(self.open_run(resumes, events[0].0).await?);
        }
        let (mut metrics, mut ending) = (Vec::new(), None);
        for (time, event) in events {
            let (mut step, mut points) = event.points();
            if let Event::Finished(summary) = event {
                ending = Some(if summary.status == Status::Succeeded { "FINISHED" } else { "KILLED" });
                (step, points) = (
                    summary.steps,
                    summary
                        .validation
                        .iter()
                        .flatten()
                        .map(|(name, score)| (format!("final_{name}"), *score))
                        .collect(),
                );
            }
            metrics.extend(
                points
                    .into_iter()
                    .map(|(key, value)| json!({"key": key, "value": value, "timestamp": time, "step": step})),
            );
        }
        for metrics in metrics.chunks(MOST_METRICS) {
            self.endpoint.post("runs/log-batch", &json!({"run_id": self.run_id, "metrics": metrics})).await?;
        }
        if let Some(status) = ending {
            self.set_status(status).await?;
        }
        Ok(())
    }

    /// Ends the run, if it is open.
    async fn set_status(&mut self, status: &str) -> Result<()> {
        if let Some(id) = &self.run_id {
            self.endpoint
                .post(
                    "runs/update",
                    &json!({"run_id": id, "status": status, "end_time": jiff::Timestamp::now().as_millisecond()}),
                )
                .await?;
        }
        self.run_id = None;
        Ok(())
    }

    async fn open_run(&self, resumes: bool, time: i64) -> Result<String> {
        let (endpoint, experiment) = (&self.endpoint, self.experiment().await?);
        let tag = luthier_recipe::fingerprint(&self.name);
        let search =
            json!({"experiment_ids": [experiment], "filter": format!("tags.`{RUN_TAG}` = '{tag}'"), "max_results": 1});
        if resumes && let Some(id) = endpoint.post("runs/search", &search).await?["runs"][0]["info"]["run_id"].as_str()
        {
            return endpoint.post("runs/update", &json!({"run_id": id, "status": "RUNNING"})).await.map(|_| id.into());
        }
        let name = self.recipe.name.as_deref().or(self.name.rsplit('/').next());
        let run = json!({"experiment_id": experiment, "run_name": name, "start_time": time, "tags": [{"key": RUN_TAG, "value": tag}]});
        let id = endpoint.post("runs/create", &run).await?["run"]["info"]["run_id"]
            .as_str()
            .context("MLflow gave no run id")?
            .to_owned();
        let mut parameters = Vec::new();
        flatten("", &json!(self.recipe), &mut parameters);
        for parameters in parameters.chunks(MOST_PARAMETERS) {
            endpoint.post("runs/log-batch", &json!({"run_id": id, "params": parameters})).await?;
        }
        Ok(id)
    }

    async fn experiment(&self) -> Result<Value> {
        let name = self.recipe.tracking.mlflow.as_deref().unwrap_or_default();
        let quote = if name.contains('\'') { '"' } else { '\'' };
        let search = json!({"filter": format!("name = {quote}{name}{quote}"), "max_results": 1});
        match self.endpoint.post("experiments/search", &search).await?["experiments"][0]["experiment_id"].clone() {
            Value::Null => {
                Ok(self.endpoint.post("experiments/create", &json!({"name": name})).await?["experiment_id"].clone())
            }
            id => Ok(id),
        }
    }
}

/// A URL's query may be a signature, so none is sent.
fn flatten(key: &str, value: &Value, parameters: &mut Vec<Value>) {
    match value {
        Value::Null => {}
        Value::Object(section) if !key.ends_with("learning_rates") => section
            .iter()
            .for_each(|(name, value)| flatten(format!("{key}.{name}").trim_start_matches('.'), value, parameters)),
        other => {
            let text = other.as_str().map_or(other.to_string(), Into::into);
            parameters.push(json!({"key": key, "value": if text.contains("://") { "a URL".into() } else { format!("{text:.250}") }}));
        }
    }
}
