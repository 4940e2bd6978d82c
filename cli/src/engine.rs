//! Starts `luthier-engine`, and talks with it.

use std::{
    env, fs,
    io::{BufRead, BufReader, Lines, Write},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Child, ChildStdin, ChildStdout, Command, Stdio},
    sync::{Arc, Mutex, PoisonError},
    thread,
};

use anyhow::{Context, Result, anyhow, bail};
use luthier_protocol::{Event, PROTOCOL_VERSION, Request};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGKILL, SIGTERM},
    iterator::Signals,
};

use crate::{INTERRUPTED, progress::log};

const LIBTORCH_VERSION: &str = "2.11.";
/// How the dynamic loader exits when a library is missing.
const LOADER_FAILED: i32 = 127;

/// The engine exits when this process does, since that closes its input.
pub struct Engine {
    child: Child,
    input: Arc<Mutex<Input>>,
    events: Lines<BufReader<ChildStdout>>,
}

struct Input {
    pipe: ChildStdin,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    Idle,
    Working,
    Stopping,
}

impl Input {
    fn send(&mut self, request: &Request) {
        self.state = match request {
            Request::Train(_) | Request::Generate { .. } => State::Working,
            Request::Stop => State::Stopping,
            _ => State::Idle,
        };
        // If the engine has died, reading its next event says how.
        let _ = self.pipe.write_all(format!("{}\n", serde_json::json!(request)).as_bytes());
    }
}

impl Engine {
    /// Returns at once, so that the engine loads libtorch while the caller does other work.
    pub fn start() -> Result<Self> {
        let program = env::current_exe()?.with_file_name("luthier-engine");
        let mut command = Command::new(&program);
        if let Some(libtorch) = find_libtorch()? {
            let inherited = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
            let folders = [libtorch.join("lib")].into_iter().chain(inherited.iter().flat_map(env::split_paths));
            command.env("LD_LIBRARY_PATH", env::join_paths(folders)?);
        }
        let child = command.env_remove("HF_TOKEN").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child =
            child.with_context(|| format!("cannot start {}, which belongs beside `luthier`", program.display()))?;
        let (pipe, output) = child.stdin.take().zip(child.stdout.take()).context("the engine has no pipes")?;
        let input = Arc::new(Mutex::new(Input { pipe, state: State::Idle }));

        stop_on_signals(input.clone())?;
        Ok(Self { child, input, events: BufReader::new(output).lines() })
    }

    pub fn send(&self, request: &Request) {
        self.input.lock().unwrap_or_else(PoisonError::into_inner).send(request);
    }

    /// The next event that the caller must act on. Notes and warnings are logged, and a failure is an error.
    pub fn next_event(&mut self) -> Result<Event> {
        loop {
            let Some(line) = self.events.next() else { return Err(self.cause_of_death()) };
            let event = serde_json::from_str(&line?)
                .context("cannot read the engine's reply; are `luthier` and `luthier-engine` from one build?")?;
            if matches!(event, Event::Answered(_) | Event::Failed(_)) {
                self.input.lock().unwrap_or_else(PoisonError::into_inner).state = State::Idle;
            }
            match event {
                Event::Ready { protocol: PROTOCOL_VERSION } => {}
                Event::Ready { protocol } => {
                    bail!("luthier-engine speaks protocol {protocol}, but `luthier` speaks {PROTOCOL_VERSION}")
                }
                Event::Note { message } => log(&message),
                Event::Warning { message } => log(&format!("warning: {message}")),
                Event::Failed(failure) => return Err(failure.into()),
                event => return Ok(event),
            }
        }
    }

    /// Waits for an engine that has finished training to let go of the run folder.
    pub fn wait(mut self) -> Result<()> {
        Ok(self.child.wait().map(drop)?)
    }

    fn cause_of_death(&mut self) -> anyhow::Error {
        match self.child.wait() {
            Ok(status) if status.signal() == Some(SIGKILL) => {
                anyhow!(
                    "the engine was killed, which most often means that memory ran out; a run resumes from its last checkpoint"
                )
            }
            Ok(status) if status.code() == Some(LOADER_FAILED) => {
                anyhow!(
                    "the engine cannot load libtorch {LIBTORCH_VERSION}x; run scripts/build, or set LUTHIER_LIBTORCH to that wheel's `torch` folder"
                )
            }
            Ok(status) => anyhow!("the engine ended early ({status}); a run resumes from its last checkpoint"),
            Err(error) => error.into(),
        }
    }
}

/// A signal asks work to stop and save. With no work under way, or on a second Ctrl-C, it ends the process.
fn stop_on_signals(input: Arc<Mutex<Input>>) -> Result<()> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    let under_nohup = ignored.is_some_and(|mask| mask & (1 << (SIGHUP - 1)) != 0);
    let mut signals = Signals::new([SIGINT, SIGTERM].into_iter().chain((!under_nohup).then_some(SIGHUP)))?;
    thread::spawn(move || {
        for signal in signals.forever() {
            let mut input = input.lock().unwrap_or_else(PoisonError::into_inner);
            match (input.state, signal) {
                (State::Working, _) => input.send(&Request::Stop),
                (State::Idle, _) | (State::Stopping, SIGINT) => std::process::exit(INTERRUPTED.into()),
                (State::Stopping, _) => {}
            }
        }
    });
    Ok(())
}

/// The `torch` folder of the right wheel: as the user says, as set-up installed it, or as Python has it.
fn find_libtorch() -> Result<Option<PathBuf>> {
    let is_right = |folder: &PathBuf| {
        fs::read_to_string(folder.join("version.py"))
            .is_ok_and(|text| text.contains(&format!("__version__ = '{LIBTORCH_VERSION}")))
    };
    if let Some(folder) = env::var_os("LUTHIER_LIBTORCH").map(PathBuf::from) {
        anyhow::ensure!(
            is_right(&folder),
            "LUTHIER_LIBTORCH: {} is not the `torch` folder of torch {LIBTORCH_VERSION}x",
            folder.display()
        );
        return Ok(Some(folder));
    }
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = env::var_os("LUTHIER_HOME").map(PathBuf::from).or_else(|| Some(cache?.join("luthier")));
    let from_python = || {
        // Run from the root, so that no module in the current folder is imported.
        let script = "import importlib.util; print(importlib.util.find_spec('torch').origin, end='')";
        let output = Command::new("python3").args(["-c", script]).current_dir("/").output().ok()?;
        Some(Path::new(str::from_utf8(&output.stdout).ok()?).parent()?.to_owned())
    };
    Ok(home.map(|home| home.join("libtorch")).filter(is_right).or_else(|| from_python().filter(is_right)))
}
