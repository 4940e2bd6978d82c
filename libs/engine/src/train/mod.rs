//! A training run, from the request to the summary.

mod augment;
mod batches;
mod budget;
mod energy;
mod evaluation;
mod glimpses;
mod job;
mod journal;
mod judging;
mod objective;
mod optimizer;
mod passes;
mod reference;
mod results;
mod rules;
mod schedule;
mod start;
mod tensorboard;
mod trainer;

use std::{fs, time::Instant};

use anyhow::Result;
use luthier_protocol::{BadInput, Event, RunFolder, Status, Summary, TrainRequest};
use luthier_recipe::{Recipe, Task};

use self::{energy::Meter, job::Job, trainer::Trainer};
use crate::{
    caller::{Caller, emit},
    hardware::Hardware,
};

/// The error by which a request to stop leaves whatever work is under way.
#[derive(Debug)]
struct Interrupted;

impl std::fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("interrupted")
    }
}

pub fn train(request: TrainRequest, caller: &Caller) -> Result<Summary> {
    let _device = request.supervision.as_ref().map(|supervision| caller.submit_to(supervision)).transpose()?;
    let run = RunFolder::new(&request.output);
    let is_new = !run.path().exists();
    let _lock = run.lock().bad_input()?;
    // A run that is refused leaves no folder behind. One that has begun is not empty, and stays.
    train_in(&run, request, caller).inspect_err(|_| drop(is_new.then(|| fs::remove_dir(run.path()))))
}

fn train_in(run: &RunFolder, request: TrainRequest, caller: &Caller) -> Result<Summary> {
    let start = Instant::now();
    let Recipe { task, resources, training, .. } = &request.recipe;
    let hardware = Hardware::choose(resources, training.precision, *task == Task::Seq2seq).bad_input()?;
    let meter = Meter::start(hardware.placement.device, request.grid_intensity);
    if let Some(gib) = request.recipe.resources.memory_gib {
        hardware.ensure_memory((gib * f64::from(1 << 30)) as u64, "that is what resources.memory_gib asks for")?;
    }
    let (job, format) = Job::prepare(request, &hardware, run, caller)?;
    if let Some(summary) = run
        .summary()?
        .filter(|summary| summary.status == Status::Succeeded && (run.model().exists() || summary.steps == 0))
    {
        if run.recipe()?.is_some_and(|saved| saved.model != job.recipe.model) {
            // The base model's folder has moved.
            job.trainee
                .plan
                .adapter
                .iter()
                .filter(|_| summary.steps > 0)
                .try_for_each(|adapter| adapter.save_config(&run.model(), &job.trainee.base))?;
            run.write_recipe(&job.recipe)?;
        }
        emit(&Event::Note { message: "this run has already finished".into() });
        return Ok(summary);
    }

    let (mut trainer, checkpoint) = Trainer::start(&job, format, &hardware, run, caller, (start, meter))?;
    let outcome = luthier_tensors::catch(|| match trainer.catch_up(checkpoint).and_then(|()| trainer.train()) {
        Err(error) if error.is::<Interrupted>() => trainer.pause(),
        // By then the last checkpoint and the kept model are both saved.
        trained => trained
            .and_then(|()| trainer.write_results())
            .or_else(|error| error.downcast().map(|Interrupted| trainer.summary(Status::Paused))),
    });
    match outcome {
        Ok(summary) => trainer.close(&summary).map(|()| summary),
        Err(error) => {
            // The disk may be what failed, and the first error is the one to report.
            let _ = trainer.close(&Summary { error: Some(format!("{error:#}")), ..trainer.summary(Status::Failed) });
            Err(error)
        }
    }
}
