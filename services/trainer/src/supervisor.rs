//! Runs the engine, and watches it.

use std::{
    os::unix::process::CommandExt,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use luthier_api::worker::Ending;
use luthier_integrations::Integrations;
use luthier_protocol::{Event, Request, Status, TrainRequest, launch};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, Command},
};

use crate::{attempt::Attempt, snapshot::Snapshot};

/// How many lines of the engine's standard error reach the run's log.
const MOST_COMPLAINTS: usize = 100;

/// It exits when this process does, since that closes its input.
pub struct Engine {
    child: Child,
    input: ChildStdin,
}

impl Engine {
    pub fn start(attempt: &Attempt) -> Result<Self> {
        let mut command = launch::engine_command()?;
        // In a group of its own, so that a terminal's Ctrl-C reaches the worker alone.
        command.current_dir(&attempt.folder).process_group(0).stderr(Stdio::piped());
        command.env("CUDA_VISIBLE_DEVICES", attempt.slot.gpu_uuid.as_deref().unwrap_or_default());
        let mut child = Command::from(command).kill_on_drop(true).spawn().context("cannot start luthier-engine")?;
        Ok(Self { input: child.stdin.take().context("the engine has no input")?, child })
    }

    pub async fn supervise(
        &mut self,
        attempt: &Attempt<'_>,
        request: TrainRequest,
        integrations: &Integrations,
        has_started: &mut bool,
    ) -> Result<Ending> {
        let (output, errors) =
            self.child.stdout.take().zip(self.child.stderr.take()).context("the engine has no pipes")?;
        let (mut events, mut complaints) = (BufReader::new(output).lines(), BufReader::new(errors).split(b'\n'));
        self.send(&Request::Train(request.into())).await;
        let (mut is_stopping, mut complained, mut ticks) = (false, 0, tokio::time::interval(Duration::from_secs(1)));
        let (stall, mut alive, mut traffic) = (attempt.worker.settings.stall_seconds, Instant::now(), None);
        loop {
            let line = tokio::select! {
                biased;
                () = attempt.stop.cancelled(), if !is_stopping => {
                    is_stopping = true;
                    self.send(&Request::Stop).await;
                    continue;
                }
                Ok(Some(line)) = complaints.next_segment() => {
                    complained += 1;
                    if complained <= MOST_COMPLAINTS {
                        attempt.spool.warn(&String::from_utf8_lossy(&line))?;
                    }
                    continue;
                }
                line = events.next_line() => line?,
                _ = ticks.tick() => {
                    // Loading and saving send no events, but they read and write.
                    let now = self.child.id().and_then(|id| std::fs::read(format!("/proc/{id}/io")).ok());
                    if now != traffic {
                        (alive, traffic) = (Instant::now(), now);
                    } else if alive.elapsed().as_secs() >= stall {
                        bail!("the engine hung, showing no sign of life for {stall} seconds");
                    }
                    continue;
                }
            };
            alive = Instant::now();
            let Some(line) = line else { bail!(launch::cause_of_death(self.child.wait().await?)) };
            let event = Event::parse(&line)?;
            integrations.observe(&event).iter().try_for_each(|warning| attempt.spool.warn(warning))?;
            match event {
                Event::Ready { .. } | Event::Working => {}
                Event::Judge { model, prompts } => {
                    let replies = attempt.stop.run_until_cancelled(integrations.judge(&model, &prompts)).await;
                    if replies.is_none() {
                        self.send(&Request::Stop).await;
                    }
                    self.send(&Request::Judged { replies: replies.unwrap_or_default() }).await;
                    alive = Instant::now();
                }
                Event::Checkpoint { .. } => {
                    attempt.uploader.offer(Snapshot::take(attempt)?);
                    self.send(&Request::Proceed).await;
                }
                Event::Finished(summary) if summary.status == Status::Succeeded => return Ok(Ending::Succeeded),
                Event::Finished(_) => return Ok(Ending::Stopped),
                Event::Failed(_) if is_stopping && !*has_started => return Ok(Ending::Stopped),
                Event::Failed(failure) => return Ok(Ending::Failed(failure)),
                event => {
                    *has_started |= matches!(event, Event::Started { .. });
                    attempt.spool.push(event)?;
                }
            }
        }
    }

    /// Afterwards the run folder is still, and the device is free.
    pub async fn end(mut self) {
        let _ = tokio::time::timeout(Duration::from_secs(30), self.child.kill()).await;
    }

    async fn send(&mut self, request: &Request) {
        // If the engine has died, its output says how.
        let _ = self.input.write_all(format!("{}\n", serde_json::json!(request)).as_bytes()).await;
    }
}
