//! Child processes that are restarted when they end, and that end when this process does.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};

use super::Home;
use crate::progress::log;

const RESTART_PAUSE: Duration = Duration::from_millis(500);
/// Before the platform is ready, a process that ends this often will not start.
const MOST_FALSE_STARTS: u32 = 5;
const LOG_BYTES: u64 = 64 << 20;

/// The kernel sends `last_signal` to the program when this thread ends, even by SIGKILL. With `account`, the program
/// runs under that user and group id, and keeps root's way into a folder that is closed to everyone else.
pub fn tied_command(program: &Path, last_signal: &str, account: Option<[u32; 2]>) -> Command {
    let mut command = Command::new("setpriv");
    if let Some([user, group]) = account {
        command.args([format!("--reuid={user}"), format!("--regid={group}")]).current_dir("/");
        command.args([
            "--clear-groups",
            "--securebits=+no_setuid_fixup",
            "--inh-caps=+dac_override",
            "--ambient-caps=+dac_override",
        ]);
    }
    // In a group of its own, so that Ctrl-C stops them in order.
    command.args(["--pdeathsig", last_signal, "--"]).arg(program).process_group(0).stdin(Stdio::null());
    command
}

pub struct Process {
    pub name: &'static str,
    command: Command,
    stop_signal: Signal,
    log: PathBuf,
    child: Option<Child>,
    started: Option<Instant>,
    endings: u32,
}

impl Process {
    pub fn new(name: &'static str, mut command: Command, stop_signal: Signal, home: &Home) -> Result<Self> {
        let log = home.path(&format!("logs/{name}.log"));
        let file = File::options()
            .create(true)
            .append(true)
            .open(&log)
            .with_context(|| format!("cannot write {}", log.display()))?;
        command.stdout(file.try_clone()?).stderr(file);
        Ok(Self { name, command, stop_signal, log, child: None, started: None, endings: 0 })
    }

    pub fn id(&self) -> Option<u32> {
        self.child.as_ref().map(Child::id)
    }

    /// Whether it has started or ended since the last call.
    pub fn keep_running(&mut self, is_ready: bool) -> Result<bool> {
        if fs::metadata(&self.log).is_ok_and(|log| log.len() > LOG_BYTES) {
            let _ = fs::copy(&self.log, self.log.with_extension("old.log")).and_then(|_| File::create(&self.log));
        }
        let Some(child) = &mut self.child else {
            let is_due = self.started.is_none_or(|started| started.elapsed() >= RESTART_PAUSE);
            if is_due {
                self.child = Some(self.command.spawn().context("cannot run `setpriv`, which is part of util-linux")?);
                self.started = Some(Instant::now());
            }
            return Ok(is_due);
        };
        let Some(status) = child.try_wait()? else { return Ok(false) };
        (self.child, self.endings) = (None, self.endings + 1);
        if is_ready {
            log(&format!("warning: {} ended ({status}), and is starting again; see {}", self.name, self.log.display()));
        } else if self.endings >= MOST_FALSE_STARTS
            || self.started.is_some_and(|started| started.elapsed().as_secs() > 10)
        {
            let text = String::from_utf8_lossy(&fs::read(&self.log)?).into_owned();
            let last: Vec<_> = text.lines().rev().filter(|line| !line.trim().is_empty()).take(3).collect();
            bail!(
                "{} cannot start; {} ends:\n{}",
                self.name,
                self.log.display(),
                Vec::from_iter(last.into_iter().rev()).join("\n")
            );
        }
        Ok(true)
    }

    /// Waits for it to stop by itself, unless `hurry` is set meanwhile.
    pub fn stop(&mut self, hurry: &AtomicBool) {
        let Some(mut child) = self.child.take() else { return };
        let _ = kill_process(Pid::from_child(&child), self.stop_signal);
        while child.try_wait().is_ok_and(|status| status.is_none()) {
            if hurry.swap(false, Relaxed) {
                let _ = child.kill();
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
