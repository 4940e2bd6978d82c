//! The process that started the engine: its requests on standard input, and events to it on standard output.

use std::{
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Receiver},
    },
    thread,
};

use anyhow::{Context, Result};
use luthier_protocol::{Event, Request};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

pub struct Caller {
    requests: Receiver<serde_json::Result<Request>>,
    stop: Arc<AtomicBool>,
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
        Ok(Self { requests, stop })
    }

    pub fn next_request(&self) -> Result<Request> {
        self.requests.recv()?.context("cannot read the request")
    }

    pub fn wants_stop(&self) -> bool {
        self.stop.load(Relaxed)
    }
}

pub fn emit(event: &Event) {
    // With nobody reading, standard input closes too, which ends the engine.
    let _ = writeln!(io::stdout(), "{}", serde_json::json!(event));
}
