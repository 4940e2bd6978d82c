//! One attempt at a run. Three tasks go on side by side, so that no outage holds up training: the engine's
//! supervisor, the reporter of its events, which also keeps the lease, and the uploader of its checkpoints.

use std::{path::PathBuf, sync::LazyLock};

use anyhow::Result;
use luthier_api::{
    Client, Problem,
    worker::{ATTEMPT_HEADER, Assignment, Claim, Ending, STALE},
};
use luthier_fetch::{Network, data::Credentials};
use luthier_integrations::Integrations;
use luthier_platform::server::{STOPPING, register};
use luthier_protocol::{BadInput, Failure, RunFolder};
use prometheus_client::metrics::counter::Counter;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::{
    Worker, hardware::Slot, snapshot::Snapshot, spool::Spool, staging, supervisor::Engine, uploader::Uploader,
};

static ATTEMPTS: LazyLock<Counter> =
    LazyLock::new(|| register("attempts", "Runs that this worker has taken", Counter::default()));

pub struct Attempt<'a> {
    pub worker: &'a Worker,
    pub slot: &'a Slot,
    pub assignment: Assignment,
    /// Shows the attempt's token.
    pub client: Client,
    /// The engine's working folder: `run/`, and the checkpoints that wait to be uploaded.
    pub folder: PathBuf,
    pub spool: Spool,
    pub uploader: Uploader,
    /// Asks for the run to be saved and ended.
    pub stop: CancellationToken,
}

pub async fn run(worker: &Worker, slot: &Slot, claim: Claim, assignment: Assignment) {
    ATTEMPTS.inc();
    let span = tracing::info_span!("attempt", experiment = assignment.experiment, device = slot.name());
    let folder = worker.settings.worker_dir.join(format!("run-{}", slot.name().replace(':', "-")));
    let attempt = async {
        tracing::info!("taking a run");
        let _ = tokio::fs::remove_dir_all(&folder).await;
        let attempt = Attempt {
            worker,
            slot,
            assignment,
            client: worker.client.with_header(ATTEMPT_HEADER, &claim.token)?,
            spool: Spool::new(&worker.settings.worker_dir)?,
            folder: folder.clone(),
            uploader: Uploader::default(),
            stop: STOPPING.child_token(),
        };
        // Leaving drops the engine, which kills it.
        tokio::select! {
            refused = attempt.spool.report(&attempt, &claim) => refused,
            done = async { tokio::try_join!(attempt.train(), attempt.uploader.work(&attempt)) } => done.map(drop),
        }
    };
    let outcome = attempt.instrument(span.clone()).await;
    span.in_scope(|| match outcome {
        Ok(()) => tracing::info!("the attempt is over"),
        Err(error) if is_stale(&error) => tracing::info!("the run is no longer this worker's"),
        // The next claim hands the run back.
        Err(error) => tracing::error!(cause = format!("{error:#}"), "giving up the run"),
    });
    let _ = tokio::fs::remove_dir_all(folder).await;
}

pub fn is_stale(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Problem>().is_some_and(|problem| problem.status == STALE)
}

impl Attempt<'_> {
    pub fn run_folder(&self) -> RunFolder {
        RunFolder::new(self.folder.join("run"))
    }

    async fn train(&self) -> Result<()> {
        let mut has_started = false;
        let work = async {
            tokio::fs::create_dir_all(self.run_folder().path()).await?;
            // Started first, so that it loads libtorch while the inputs arrive.
            let mut engine = Engine::start(self)?;
            let Some(staged) = self.stop.run_until_cancelled(staging::stage(self)).await else {
                return Ok(Ending::Stopped);
            };
            let (request, _held) = staged?;
            let (credentials, network) = (
                Credentials(self.assignment.credentials.clone()),
                Network::new(self.worker.settings.allow_network.clone()),
            );
            let integrations =
                Integrations::start(&request.recipe, &self.assignment.experiment, credentials, network).bad_input()?;
            let ending = engine.supervise(self, request, &integrations, &mut has_started).await;
            engine.end().await;
            integrations.finish().await.iter().try_for_each(|warning| self.spool.warn(warning))?;
            ending
        };
        let ending = work.await.unwrap_or_else(|error| Ending::Failed(Failure::from(&error)));
        // Until the engine has started, what is stored is all there is.
        let snapshot = has_started.then(|| Snapshot::take(self)).transpose();
        match snapshot {
            Ok(snapshot) => self.uploader.finish(snapshot, ending),
            Err(error) => self.uploader.finish(None, Ending::Failed(Failure::from(&error))),
        }
        Ok(())
    }
}
