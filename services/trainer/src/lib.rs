//! The trainer worker: it claims a run for each of its devices, stages the inputs, supervises the engine, and sends
//! back events and checkpoints. It knows the gateway and its own token, and no database, NATS or blob store.

mod attempt;
mod hardware;
mod snapshot;
mod spool;
mod staging;
mod supervisor;
mod uploader;

use std::{
    fs,
    net::SocketAddr,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use actix_web::{HttpRequest, web};
use anyhow::{Context, Result};
use clap::Args;
use futures_util::future::join_all;
use luthier_api::{
    Client, Problem, new_token,
    worker::{self, Assignment, Claim},
};
use luthier_platform::{
    ApiResult, Caller,
    server::{self, Check, STOPPING, Service},
};
use luthier_protocol::{Cache, USUAL_GRID_INTENSITY, launch, parse_grid_intensity};
use reqwest::Method;
use tokio::time::{sleep, timeout};

use crate::hardware::Slot;

/// Longer than the service holds a claim open.
const CLAIM_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Args)]
pub struct Settings {
    /// For health checks and metrics only
    #[arg(long, env = "LUTHIER_LISTEN", default_value = "127.0.0.1:7473", value_name = "ADDRESS")]
    listen: SocketAddr,
    /// The gateway
    #[arg(long, env = "LUTHIER_URL", default_value = "http://127.0.0.1:7470")]
    url: String,
    /// As the gateway has it
    #[arg(long, env = "LUTHIER_WORKER_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    worker_token: String,
    /// This worker's own folder, for its runs and its cache
    #[arg(long, env = "LUTHIER_WORKER_DIR", value_name = "DIR")]
    worker_dir: PathBuf,
    /// [default: the host's name]
    #[arg(long, env = "LUTHIER_WORKER_NAME")]
    name: Option<String>,
    /// Words that a recipe's resources.worker can ask for, separated by commas
    #[arg(long, env = "LUTHIER_WORKER_LABELS", value_delimiter = ',')]
    labels: Vec<String>,
    /// The devices to offer, as in cuda:0,cuda:1 [default: the CPU and every GPU]
    #[arg(long, env = "LUTHIER_DEVICES", value_delimiter = ',')]
    devices: Vec<String>,
    /// The disk space for cached models, datasets and tokens; those in use stay whatever their size
    #[arg(long, env = "LUTHIER_CACHE_GIB", default_value_t = 50.0, value_name = "N")]
    cache_gib: f64,
    /// The grams of carbon dioxide in a kilowatt-hour of this worker's electricity
    #[arg(long, env = "LUTHIER_GRID_INTENSITY", default_value_t = USUAL_GRID_INTENSITY, value_parser = parse_grid_intensity, value_name = "N")]
    grid_intensity: f64,
    /// Folders in which a recipe may name a model, separated by commas
    #[arg(long, env = "LUTHIER_ALLOW_FOLDER", value_delimiter = ',', value_name = "DIR")]
    allow_folder: Vec<PathBuf>,
    /// Private addresses that a judge or an MLflow server may have, such as 10.0.0.0/8, separated by commas
    #[arg(long, env = "LUTHIER_ALLOW_NETWORK", value_delimiter = ',', value_parser = luthier_fetch::network::parse, value_name = "CIDR")]
    allow_network: Vec<ipnet::IpNet>,
    /// Where every worker on this host keeps its devices' locks
    #[arg(long, env = "LUTHIER_LOCK_DIR", default_value = "/tmp", value_name = "DIR")]
    lock_dir: PathBuf,
    /// An engine that shows no sign of life for this long is restarted
    #[arg(long, env = "LUTHIER_STALL_SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u64).range(3..), value_name = "N")]
    stall_seconds: u64,
    /// After SIGTERM, the longest wait for runs to be saved and handed back
    #[arg(long, env = "LUTHIER_GRACE_SECONDS", default_value_t = 600, value_name = "N")]
    grace_seconds: u64,
}

struct Worker {
    settings: Settings,
    client: Client,
    cache: Cache,
    is_connected: AtomicBool,
}

pub async fn run(mut settings: Settings) -> Result<()> {
    launch::engine_command()?;
    let folder = &settings.worker_dir;
    let lock = fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).and_then(|()| fs::File::open(folder));
    let lock = lock.with_context(|| format!("cannot use {}", folder.display()))?;
    lock.try_lock().with_context(|| format!("another worker is using {}", folder.display()))?;
    settings.worker_dir = folder.canonicalize()?;
    // The same after a restart, but not for a copy of the folder or of the machine.
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| new_token());
    let place = lock.metadata().map(|folder| (folder.dev(), folder.ino(), folder.created().ok()))?;
    let identity = format!("{:.32}", blake3::hash(format!("{boot}{place:?}").as_bytes()).to_hex());
    let slots = hardware::discover(&settings, &identity)?;
    let worker = web::Data::new(Worker {
        client: Client::new(
            &format!("{}{}", settings.url.trim_end_matches('/'), worker::PREFIX),
            &settings.worker_token,
            Duration::MAX,
        )?,
        cache: Cache::open(&settings.worker_dir.join("cache"), settings.cache_gib)?,
        is_connected: false.into(),
        settings,
    });

    let work = async {
        // All are announced before any claims, so that the CPU takes no run that a GPU should have.
        for slot in &slots {
            STOPPING.run_until_cancelled(worker.claim(&slot.claim(true))).await.transpose()?;
        }
        let grace = async {
            STOPPING.cancelled().await;
            sleep(Duration::from_secs(worker.settings.grace_seconds)).await;
            tracing::warn!("leaving without having handed back every run");
        };
        tokio::select! { _ = join_all(slots.iter().map(|slot| worker.serve(slot))) => {}, () = grace => {} }
        let _ = timeout(Duration::from_secs(2), worker.client.delete(&["workers", &identity])).await;
        Ok(())
    };
    tokio::try_join!(server::serve(worker.clone(), worker.settings.listen), work).map(drop)
}

impl Worker {
    async fn serve(&self, slot: &Slot) {
        while !STOPPING.is_cancelled() {
            let claim = slot.claim(slot.is_locked());
            match STOPPING.run_until_cancelled(self.claim(&claim)).await {
                Some(Ok(Some(assignment))) => attempt::run(self, slot, claim, assignment).await,
                Some(Ok(None)) if !claim.device.busy => {}
                None => {}
                Some(unusable) => {
                    unusable.err().inspect(|error| tracing::error!(cause = format!("{error:#}"), "cannot claim a run"));
                    sleep(Duration::from_millis(500)).await;
                }
            }
        }
    }

    async fn claim(&self, claim: &Claim) -> Result<Option<Assignment>> {
        let request = || self.client.request(Method::POST, &["claim"]).json(claim).timeout(CLAIM_PATIENCE);
        let answer = self.client.persist(async || self.note_contact(self.client.exchange(request()).await)).await;
        answer.map_err(|error| match error.downcast_ref::<Problem>() {
            Some(problem) if problem.status == 401 => error.context("the gateway refuses LUTHIER_WORKER_TOKEN"),
            _ => error,
        })
    }

    /// Logs when an outage begins and ends.
    fn note_contact<T>(&self, answer: Result<T>) -> Result<T> {
        let outage = answer.as_ref().err().filter(|error| Client::is_outage(error));
        match (self.is_connected.swap(outage.is_none(), Relaxed), outage) {
            (true, Some(error)) => {
                tracing::warn!(cause = format!("{error:#}"), "the platform is unavailable; any training goes on")
            }
            (false, None) => tracing::info!("connected"),
            (false, Some(error)) => tracing::debug!(cause = format!("{error:#}"), "the platform is unavailable"),
            _ => {}
        }
        answer
    }
}

impl Service for Worker {
    fn routes(&self, _: &mut web::ServiceConfig) {}

    async fn admit(&self, _: &HttpRequest) -> ApiResult<Option<Caller>> {
        Ok(None)
    }

    async fn checks(&self) -> Vec<Check> {
        vec![Check::required("gateway", self.is_connected.load(Relaxed))]
    }
}
