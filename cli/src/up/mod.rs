//! `luthier up`: every service as a process of its own, with a private Postgres and NATS, kept running.

mod home;
mod processes;
mod servers;

use std::{
    env,
    io::{self, Write},
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use luthier_api::Client;
use luthier_protocol::BadInput;
use reqwest::Method;
use rustix::process::Signal;
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

pub use self::home::Home;
use self::processes::{Process, tied_command};
use crate::{engine::is_under_nohup, progress::log};

const START_PATIENCE: Duration = Duration::from_secs(300);
/// What a worker has no need to know.
const CREDENTIALS: [&str; 6] =
    ["LUTHIER_DATABASE_URL", "LUTHIER_NATS_URL", "LUTHIER_SECRET", "LUTHIER_API_KEY", "LUTHIER_BLOBS", "AWS_"];

/// Each service's other settings come from the environment; `luthier serve NAME --help` lists them.
#[derive(Args)]
pub struct Arguments {
    /// Holds everything [default: ~/.local/share/luthier]
    #[arg(long, env = "LUTHIER_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// 0 takes a free one
    #[arg(long, env = "LUTHIER_PORT", default_value_t = 7470, value_name = "N")]
    port: u16,
    /// The address to listen on; 0.0.0.0 opens the gateway to other machines
    #[arg(long, default_value = "127.0.0.1")]
    host: IpAddr,
    /// Use this Postgres, and start none
    #[arg(long, env = "LUTHIER_DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: Option<String>,
    /// Use this NATS, and start none
    #[arg(long, env = "LUTHIER_NATS_URL", hide_env_values = true, value_name = "URL")]
    nats_url: Option<String>,
    /// A folder, or s3://BUCKET/PREFIX [default: DIR/blobs]
    #[arg(long, env = "LUTHIER_BLOBS", value_name = "PLACE")]
    blobs: Option<String>,
    /// Folders in which callers may name a model or data, separated by commas
    #[arg(long, env = "LUTHIER_ALLOW_FOLDER", value_delimiter = ',', value_name = "DIR")]
    allow_folder: Vec<String>,
    /// Private addresses that webhooks and imports may call, as in 10.0.0.0/8
    #[arg(long, env = "LUTHIER_ALLOW_NETWORK", value_delimiter = ',', value_name = "CIDR")]
    allow_network: Vec<String>,
    /// Start no worker on this machine
    #[arg(long)]
    no_worker: bool,
    /// Print where this server program is found, and start nothing
    #[arg(long, value_parser = ["postgres", "nats-server"], value_name = "PROGRAM")]
    locate: Option<String>,
}

pub async fn run(arguments: Arguments, json: bool) -> Result<()> {
    if let Some(program) = &arguments.locate {
        return Ok(writeln!(io::stdout(), "{}", servers::locate(program, None)?.display())?);
    }
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM].into_iter().chain((!is_under_nohup()).then_some(SIGHUP)) {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    let home = Home::new(arguments.data_dir.clone())?;
    let _lock = home.claim().bad_input()?;
    let mut platform = Platform::plan(&arguments, &home)?;
    let outcome = platform.keep_running(&home, &stop, json).await;
    log("stopping; a run that is under way is saved first, unless you press Ctrl-C again");
    stop.store(false, Relaxed);
    for process in platform.processes.iter_mut().rev() {
        process.stop(&stop);
    }
    outcome
}

struct Platform {
    /// Each needs only those before it.
    processes: Vec<Process>,
    url: String,
    /// Where the services say whether they are ready.
    probes: Vec<Client>,
    connections: serde_json::Value,
    _sockets: Option<tempfile::TempDir>,
}

/// Each is held while the others are chosen, or the system could give one twice.
#[derive(Default)]
struct Ports(std::cell::RefCell<Vec<TcpListener>>);

impl Ports {
    fn take(&self, host: IpAddr, port: u16) -> Result<SocketAddr> {
        let listener = TcpListener::bind((host, port))
            .with_context(|| format!("cannot listen on port {port} of {host}; choose another --port"))
            .bad_input()?;
        let address = listener.local_addr()?;
        self.0.borrow_mut().push(listener);
        Ok(address)
    }
}

impl Platform {
    fn plan(arguments: &Arguments, home: &Home) -> Result<Self> {
        let ports = Ports::default();
        let (mut processes, mut sockets, private) = (Vec::new(), None, || ports.take(Ipv4Addr::LOCALHOST.into(), 0));
        for folder in &arguments.allow_folder {
            std::fs::read_dir(folder).with_context(|| format!("--allow-folder {folder}")).bad_input()?;
        }
        let (gateway, trainer) = (ports.take(arguments.host, arguments.port)?, private()?);
        let inner =
            [("datasets", private()?), ("experiments", private()?), ("artifacts", private()?), ("hub", private()?)];
        let reachable =
            if gateway.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, gateway.port()).into() } else { gateway };
        let url = format!("http://{reachable}");
        let is_secret_lost = home.path("postgres/data").exists()
            && !home.path("secret").exists()
            && env::var_os("LUTHIER_SECRET").is_none();
        if is_secret_lost {
            let advice = "without it stored secrets are lost, and webhooks' signatures change; restore it, or set a new LUTHIER_SECRET";
            return Err(anyhow::anyhow!("{} is missing: {advice}", home.path("secret").display())).bad_input();
        }
        let secret = home.secret("LUTHIER_SECRET", "secret")?;
        let database_url =
            arguments.database_url.clone().map_or_else(|| servers::postgres(home, &mut processes, &mut sockets), Ok)?;
        let nats_url =
            arguments.nats_url.clone().map_or_else(|| servers::nats(home, private()?, &mut processes), Ok)?;
        let place = |name: &str| home.path(name).to_string_lossy().into_owned();
        let settings = [
            ("LUTHIER_DATABASE_URL", database_url.clone()),
            ("LUTHIER_NATS_URL", nats_url.clone()),
            ("LUTHIER_BLOBS", arguments.blobs.clone().unwrap_or(place("blobs"))),
            ("LUTHIER_SECRET", secret),
            ("LUTHIER_API_KEY", home.secret("LUTHIER_API_KEY", Home::ADMIN_KEY)?),
            ("LUTHIER_WORKER_TOKEN", home.secret("LUTHIER_WORKER_TOKEN", "worker.token")?),
            ("LUTHIER_URL", url.clone()),
            ("LUTHIER_CACHE_DIR", place("cache")),
            ("LUTHIER_WORKER_DIR", place("worker")),
            ("LUTHIER_ALLOW_FOLDER", arguments.allow_folder.join(",")),
            ("LUTHIER_ALLOW_NETWORK", arguments.allow_network.join(",")),
        ];
        let mut probes = Vec::new();
        let worker = (!arguments.no_worker).then_some(("trainer", trainer));
        for (name, address) in inner.into_iter().chain([("gateway", gateway)]).chain(worker) {
            let mut command = tied_command(&env::current_exe()?, "KILL", None);
            command.args(["serve", name]).env("LUTHIER_LISTEN", address.to_string());
            command.envs(settings.iter().filter(|(_, value)| !value.is_empty()).cloned());
            command.envs(
                inner.map(|(name, address)| {
                    (format!("LUTHIER_{}_URL", name.to_uppercase()), format!("http://{address}"))
                }),
            );
            if name == "artifacts" {
                // The others keep theirs small, and would evict its base models.
                command.env("LUTHIER_CACHE_DIR", place("artifacts"));
            }
            probes.push(Client::new(
                &format!("http://{}", if name == "gateway" { reachable } else { address }),
                "",
                Duration::ZERO,
            )?);
            if name == "trainer" {
                let names = env::vars_os().map(|(name, _)| name).chain(CREDENTIALS.map(Into::into));
                let secret_names =
                    names.filter(|name| CREDENTIALS.iter().any(|start| name.to_string_lossy().starts_with(start)));
                secret_names.for_each(|name| _ = command.env_remove(name));
            }
            processes.push(Process::new(name, command, Signal::TERM, home)?);
        }
        let services = json!(std::collections::BTreeMap::from_iter(inner.into_iter().chain(worker)));
        let connections = json!({"url": url, "database_url": database_url, "nats_url": nats_url, "services": services});
        Ok(Self { processes, url, probes, connections, _sockets: sockets })
    }

    async fn keep_running(&mut self, home: &Home, stop: &AtomicBool, json: bool) -> Result<()> {
        let (start, mut is_ready) = (Instant::now(), false);
        while !stop.load(Relaxed) {
            let mut has_changed = false;
            for process in &mut self.processes {
                has_changed |= process.keep_running(is_ready)?;
            }
            if has_changed {
                self.connections["processes"] =
                    self.processes.iter().map(|process| (process.name, process.id())).collect();
                luthier_protocol::atomic::write_json(&home.path(Home::RUNNING), &self.connections)?;
            }
            if !is_ready {
                is_ready = self.is_ready().await;
                ensure!(
                    is_ready || start.elapsed() < START_PATIENCE,
                    "the services did not become ready; see {}",
                    home.path("logs").display()
                );
                if is_ready {
                    self.greet(home, json)?;
                }
            }
            tokio::time::sleep(Duration::from_millis(if is_ready { 200 } else { 50 })).await;
        }
        Ok(())
    }

    async fn is_ready(&self) -> bool {
        let ask = |probe: &Client| probe.request(Method::GET, &["readyz"]).timeout(Duration::from_secs(2));
        futures_util::future::try_join_all(self.probes.iter().map(|probe| probe.send(ask(probe)))).await.is_ok()
    }

    fn greet(&self, home: &Home, json: bool) -> Result<()> {
        let (url, key_file) = (&self.url, env::var_os("LUTHIER_API_KEY").is_none().then(|| home.path(Home::ADMIN_KEY)));
        if json {
            return Ok(writeln!(io::stdout(), "{}", json!({"url": url, "key_file": key_file}))?);
        }
        let quoted =
            |file: PathBuf| format!(" LUTHIER_API_KEY=\"$(cat '{}')\"", file.to_string_lossy().replace('\'', r"'\''"));
        let key = key_file.map(quoted).unwrap_or_default();
        let logs = home.path("logs");
        Ok(writeln!(
            io::stdout(),
            "Luthier is at {url}, with its API described at {url}/docs\n  export LUTHIER_URL={url}{key}\nLogs are in {}. Ctrl-C stops it.",
            logs.display()
        )?)
    }
}
