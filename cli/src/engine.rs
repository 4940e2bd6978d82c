//! Starts `luthier-engine`, and talks with it.

use std::{
    fs,
    io::{BufRead, BufReader, Lines, Write},
    process::{Child, ChildStdin, ChildStdout},
    sync::{Arc, Mutex, PoisonError},
    thread,
};

use anyhow::{Context, Result, bail};
use luthier_protocol::{Event, Request, launch};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM},
    iterator::{Handle, Signals},
};

use crate::{INTERRUPTED, progress::log};

/// The engine exits when this process does, since that closes its input.
pub struct Engine {
    child: Child,
    input: Arc<Mutex<Input>>,
    events: Lines<BufReader<ChildStdout>>,
    signals: Handle,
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
            Request::Judged { .. } => self.state,
            _ => State::Idle,
        };
        // If the engine has died, reading its next event says how.
        let _ = self.pipe.write_all(format!("{}\n", serde_json::json!(request)).as_bytes());
    }
}

impl Engine {
    /// Returns at once, so that the engine loads libtorch while the caller does other work.
    pub fn start() -> Result<Self> {
        let mut child = launch::engine_command()?.spawn().context("cannot start luthier-engine")?;
        let (pipe, output) = child.stdin.take().zip(child.stdout.take()).context("the engine has no pipes")?;
        let input = Arc::new(Mutex::new(Input { pipe, state: State::Idle }));

        Ok(Self { child, signals: stop_on_signals(input.clone())?, input, events: BufReader::new(output).lines() })
    }

    pub fn send(&self, request: &Request) {
        self.input.lock().unwrap_or_else(PoisonError::into_inner).send(request);
    }

    /// The next event that the caller must act on. Notes and warnings are logged, and a failure is an error.
    pub fn next_event(&mut self) -> Result<Event> {
        loop {
            let Some(line) = self.events.next() else {
                bail!("{}; a run resumes from its last checkpoint", launch::cause_of_death(self.child.wait()?))
            };
            let event = Event::parse(&line?)?;
            if matches!(event, Event::Answered(_) | Event::Failed(_)) {
                self.input.lock().unwrap_or_else(PoisonError::into_inner).state = State::Idle;
            }
            match event {
                Event::Ready { .. } => {}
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
}

/// A sweep starts one engine after another, and a signal is for the current one alone.
impl Drop for Engine {
    fn drop(&mut self) {
        self.signals.close();
    }
}

/// A signal asks work to stop and save. With no work under way, or on a second Ctrl-C, it ends the process.
fn stop_on_signals(input: Arc<Mutex<Input>>) -> Result<Handle> {
    let mut signals = Signals::new([SIGINT, SIGTERM].into_iter().chain((!is_under_nohup()).then_some(SIGHUP)))?;
    let handle = signals.handle();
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
    Ok(handle)
}

pub fn is_under_nohup() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & (1 << (SIGHUP - 1)) != 0)
}
