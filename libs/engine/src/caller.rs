//! The process that started the engine: its requests on standard input, and events to it on standard output.

use std::{
    cell::Cell,
    fs::{File, TryLockError},
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Receiver},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use luthier_protocol::{Event, Request, Supervision};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

const PULSE: Duration = Duration::from_secs(1);

pub struct Caller {
    requests: Receiver<serde_json::Result<Request>>,
    stop: Arc<AtomicBool>,
    /// Under supervision, when the last sign of life was sent.
    last_pulse: Cell<Option<Instant>>,
}

impl Caller {
    pub fn listen() -> Result<Self> {
        let (stop, (sender, requests)) = (Arc::<AtomicBool>::default(), mpsc::channel());
        // Terminals and job schedulers signal the engine as well as its caller.
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, stop.clone())?;
        }
        // Neither may kill: a limit on file size is then a write error, and the caller decides what a hang-up means.
        for signal in [SIGXFSZ, SIGHUP] {
            signal_hook::flag::register(signal, Arc::default())?;
        }
        let flag = stop.clone();
        thread::spawn(move || {
            for line in io::stdin().lines().map_while(Result::ok) {
                let request = serde_json::from_str(&line);
                match request {
                    Ok(Request::Stop) => flag.store(true, Relaxed),
                    _ => {
                        if matches!(request, Ok(Request::Generate { .. })) {
                            flag.store(false, Relaxed);
                        }
                        drop(sender.send(request));
                    }
                }
            }
            // The caller is gone. Every file is written atomically, so there is nothing to finish.
            signal_hook::low_level::exit(0);
        });
        Ok(Self { requests, stop, last_pulse: Cell::default() })
    }

    pub fn next_request(&self) -> Result<Request> {
        self.requests.recv()?.context("cannot read the request")
    }

    /// Waits until the device is free, and holds it until the returned file is dropped.
    pub fn submit_to(&self, supervision: &Supervision) -> Result<File> {
        self.last_pulse.set(Some(Instant::now()));
        let path = &supervision.device_lock;
        let lock = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        loop {
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => ensure!(!self.wants_stop(), "stopped while waiting for the device"),
                locked => return locked.map(|()| lock).with_context(|| format!("cannot lock {}", path.display())),
            }
            thread::sleep(Duration::from_millis(50));
        }
    }

    /// Lets a supervisor take a consistent copy of the run folder.
    pub fn hold_still(&self) -> Result<()> {
        let is_free = self.last_pulse.get().is_none() || matches!(self.next_request()?, Request::Proceed);
        ensure!(is_free, "a checkpoint must be answered by `proceed`");
        Ok(())
    }

    /// For each prompt, the judge's reply or why there is none. Fewer come back after a request to stop.
    pub fn ask_judge(&self, model: &str, prompts: Vec<String>) -> Result<Vec<Result<String, String>>> {
        emit(&Event::Judge { model: model.into(), prompts });
        match self.next_request()? {
            Request::Judged { replies } => Ok(replies),
            _ => anyhow::bail!("a `judge` event must be answered by `judged`"),
        }
    }

    /// Asked between passes, so it also tells a supervisor that work goes on.
    pub fn wants_stop(&self) -> bool {
        if self.last_pulse.get().is_some_and(|last| last.elapsed() >= PULSE) {
            self.last_pulse.set(Some(Instant::now()));
            emit(&Event::Working);
        }
        self.stop.load(Relaxed)
    }
}

pub fn emit(event: &Event) {
    // With nobody reading, standard input closes too, which ends the engine.
    let _ = writeln!(io::stdout(), "{}", serde_json::json!(event));
}
