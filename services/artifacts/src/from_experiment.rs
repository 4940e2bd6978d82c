//! Exports: the experiment's files are fetched as a run folder, and exported as `luthier export` would.

use std::collections::BTreeMap;

use luthier_api::{ArtifactKind, ArtifactRequest, Experiment, ExperimentContext, LogLine, Need, Page, RunFile};
use luthier_exports::{LOG, RunExport, Wanted, needed_files};
use luthier_platform::{ApiError, ApiResult, Caller, ensure_word};
use luthier_protocol::{BadInput, RunFolder};
use luthier_recipe::Recipe;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{State, catalogue::Outcome, job::Work};

pub struct Source {
    pub experiment: Experiment,
    recipe: Recipe,
    /// Those that the export reads.
    pub files: Vec<RunFile>,
}

impl Source {
    pub async fn find(state: &State, caller: &Caller, id: &str, request: &ArtifactRequest) -> ApiResult<Self> {
        ensure_word("experiment", id)?;
        let experiment =
            state.experiments.json::<Experiment>(Method::GET, &format!("/api/v1/experiments/{id}"), caller).await;
        let mut experiment = experiment.map_err(|error| error.blaming("experiment"))?;
        let recipe = luthier_recipe::from_value(experiment.recipe.take().map(|recipe| recipe.0).unwrap_or_default())?;
        let Page { items: mut files, .. }: Page<RunFile> =
            state.experiments.json(Method::GET, &format!("/api/v1/experiments/{id}/files"), caller).await?;
        let paths: Vec<_> = files.iter().map(|file| file.path.clone()).collect();
        let needed = needed_files(request, &recipe, &paths).map_err(|error| ApiError::invalid("experiment", error))?;
        // A checkpoint's card has a line from the events, which go on growing while it stays the same.
        let is_changing =
            |file: &RunFile| file.path == RunFolder::EVENTS && request.step.is_some() && experiment.status.is_active();
        files.retain(|file| needed.contains(&&file.path) && !is_changing(file));
        Ok(Self { experiment, recipe, files })
    }

    pub fn circumstances(&self, kind: ArtifactKind) -> Value {
        let Experiment { status, attempts, step, published, .. } = &self.experiment;
        match kind {
            ArtifactKind::Logs => json!([status, attempts, step]),
            ArtifactKind::Card => json!(published),
            _ => Value::Null,
        }
    }
}

pub async fn make(work: &Work<'_>, id: &str) -> ApiResult<Outcome> {
    let (Work { state, job, request, .. }, run) = (work, RunFolder::new(work.input()));
    let Source { experiment, recipe, files } = Source::find(state, &job.owner, id, request).await?;
    job.set(&state.client().await?, "inputs = $3", &[&json!(files)]).await?;
    job.meter.begin("fetching the experiment", files.iter().map(|file| file.bytes as u64).sum());
    let client = state.experiments.client(&job.owner)?;
    for file in &files {
        let fetched = client.download_into(&["experiments", id, "file"], file, run.path(), &job.meter).await;
        fetched.map_err(|error| {
            ApiError::of_call("", error.context("the experiment may have saved again meanwhile; ask again"))
        })?;
    }
    if request.kind == ArtifactKind::Logs {
        let lines: Vec<LogLine> = client
            .list(&["experiments", id, "logs"], &(), usize::MAX)
            .await
            .map_err(|error| ApiError::of_call("", error))?;
        let text: String =
            lines.iter().map(|line| format!("{}  {:7}  {}\n", line.time, line.level.as_str(), line.message)).collect();
        tokio::fs::write(work.output().join(LOG), text).await.map_err(anyhow::Error::from)?;
    }

    let ExperimentContext { secret, datasets } =
        state.experiments.json(Method::GET, &format!("/internal/experiments/{id}"), &job.owner).await?;
    let mut models = work.models(secret.as_deref())?;
    let found = match Wanted::of(request) {
        Wanted::Nothing => Ok(None),
        Wanted::Trained(need) => models.find_whole(&run.model().to_string_lossy(), &run, need).await.map(Some),
        Wanted::Start => models.of_recipe(&recipe, &run, Need::Weights).await,
    };
    let found = match found {
        Err(error) if luthier_api::Client::is_outage(&error) => return Err(ApiError::of_call("", error)),
        found => found.bad_input(),
    };
    let base_model = found
        .iter()
        .flatten()
        .map(|found| found.base_name.clone())
        .find(|name| !name.starts_with(&*run.path().to_string_lossy()));
    let (request, name, output, datasets): (_, _, _, BTreeMap<_, _>) =
        (request.clone(), work.name.clone(), work.output(), datasets);
    let notes = work.compute(move |meter| {
        let published = experiment.published.as_ref();
        RunExport {
            run: &run,
            recipe: &recipe,
            name: &name,
            request: &request,
            is_portable: true,
            published,
            datasets: &datasets,
        }
        .write(found, &output, meter)
    });
    Ok(Outcome { notes: notes.await?, base_model, ..Outcome::default() })
}
