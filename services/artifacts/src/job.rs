//! Making one artifact: its inputs come to a scratch folder, its files are written beside them, and go to the blob store.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use anyhow::Result;
use luthier_api::{ArtifactRequest, RunFile};
use luthier_fetch::{ServerModels, publish::safe_name};
use luthier_platform::{ApiError, ApiResult, Sql, blobs, jobs::Job};
use luthier_protocol::{Failure, Fault, Meter, Scratch};
use serde_json::json;

use crate::{
    State, archive,
    catalogue::{Outcome, describe},
    from_experiment, from_file,
};

/// These threads give way to any others, so that an export takes no time from training.
static THREADS: LazyLock<rayon::ThreadPool> = LazyLock::new(|| {
    let count = std::thread::available_parallelism().map_or(1, usize::from).clamp(crate::QUEUE.at_a_time, 8);
    let give_way = |_| _ = rustix::process::setpriority_process(None, 15);
    rayon::ThreadPoolBuilder::new().num_threads(count).start_handler(give_way).build().expect("threads start")
});

pub struct Work<'a> {
    pub state: &'a State,
    pub job: &'a Job,
    pub name: String,
    pub request: ArtifactRequest,
    scratch: Arc<Scratch>,
}

impl Work<'_> {
    pub fn input(&self) -> PathBuf {
        self.scratch.folder().join("in")
    }

    pub fn output(&self) -> PathBuf {
        self.scratch.folder().join("out")
    }

    pub fn models(&self, secret: Option<&str>) -> ApiResult<ServerModels> {
        let (state, store) = (self.state, self.state.hub.client(&self.job.owner)?);
        let mut models = ServerModels::new(&state.cache, &state.settings.allow_folder, store, secret);
        models.meter = self.job.meter.clone();
        Ok(models)
    }

    /// Whatever `work` calls bad input fails the artifact. Anything else is the machine's fault.
    pub async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Meter) -> Result<T> + Send + 'static,
    ) -> ApiResult<T> {
        let (scratch, meter) = (self.scratch.clone(), self.job.meter.clone());
        let done = tokio::task::spawn_blocking(move || (THREADS.install(|| work(&meter)), scratch).0).await;
        done.map_err(anyhow::Error::from)?.map_err(|error| match Failure::from(&error) {
            Failure { fault: Fault::Machine, message } if !message.contains("disk space") => error.into(),
            Failure { message, .. } => ApiError::invalid("", self.without_places(&message)),
        })
    }

    /// The service's own folders mean nothing to a caller.
    pub fn without_places(&self, text: &str) -> String {
        let (input, output) = (self.input().display().to_string(), self.output().display().to_string());
        [input, output].iter().fold(text.into(), |text: String, folder| {
            text.replace(&format!("{folder}/"), "").replace(folder, &self.name)
        })
    }
}

/// Removes what an attempt that died had begun to store.
pub async fn discard_attempts(sql: &impl Sql, id: &str) -> ApiResult<()> {
    blobs::hasten(sql, &format!("artifacts/{id}-")).await
}

pub async fn build(state: &State, job: &Job) -> ApiResult<()> {
    discard_attempts(&state.client().await?, &job.id).await?;
    let (artifact, scratch) = (describe(&job.row)?, Arc::new(state.cache.scratch(&job.token)?));
    let work = Work { state, job, name: artifact.name, request: artifact.request, scratch };
    [work.input(), work.output()].iter().try_for_each(std::fs::create_dir).map_err(anyhow::Error::from)?;
    let mut outcome = match &work.request.experiment {
        Some(id) => from_experiment::make(&work, id).await?,
        None => from_file::make(&work).await?,
    };
    outcome.notes.iter_mut().for_each(|note| *note = work.without_places(note));

    let (input, output, zip) = (work.input(), work.output(), work.scratch.folder().join("content.zip"));
    let (path, files) = work
        .compute(move |meter| {
            std::fs::remove_dir_all(input).map_err(Into::into).and_then(|()| archive::pack(&output, zip, meter))
        })
        .await?;
    let name = match &files[..] {
        [(only, _)] => only.path.clone(),
        _ => format!("{}-{}.zip", safe_name(&work.name), work.request.kind),
    };
    store(&work, &path, name, Outcome { files, ..outcome }).await
}

async fn store(Work { state, job, .. }: &Work<'_>, path: &Path, name: String, mut outcome: Outcome) -> ApiResult<()> {
    let blob = state.blobs.receive_file(format!("artifacts/{}-{}", job.id, job.token), path, &job.meter).await?;
    outcome.content = Some(RunFile { path: name, bytes: blob.bytes, hash: blob.hash.clone() });
    let mut client = state.client().await?;
    let transaction = client.transaction().await?;
    job.set(&transaction, "blob = $3, hash = $4, outcome = $5", &[&blob.key, &blob.hash, &json!(outcome)]).await?;
    blobs::claim(&transaction, &blob.key).await?;
    job.end(transaction, None).await
}
