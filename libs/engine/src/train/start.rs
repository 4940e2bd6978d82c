//! Brings a run to its next step: the model loaded, the newest checkpoint restored, the folder claimed.

use std::{rc::Rc, time::Instant};

use anyhow::Result;
use luthier_models::{Lora, Network, Parameter, Placement};
use luthier_prompts::ChatFormat;
use luthier_protocol::{Checkpoint, Environment, Event, RunFolder};
use luthier_tensors::device::is_fused;

use super::{
    batches::{Order, PassLimits},
    energy::Meter,
    job::Job,
    journal::Journal,
    objective,
    optimizer::Optimizer,
    reference::Reference,
    trainer::Trainer,
};
use crate::{caller::Caller, hardware::Hardware, model::Model};

impl<'a> Trainer<'a> {
    /// The model has its starting weights until [`Self::catch_up`] is given the checkpoint.
    pub fn start(
        job: &'a Job,
        format: ChatFormat,
        hardware: &'a Hardware,
        run: &'a RunFolder,
        caller: &'a Caller,
        (start, meter): (Instant, Meter),
    ) -> Result<(Self, Option<Checkpoint>)> {
        let (footprint, limits, settings) =
            (&job.budget.footprint, job.budget.plan(job, hardware, run)?, &job.recipe.training);
        let (environment, (model, parameters)) =
            (environment(job, hardware, limits)?, load(job, format, hardware.placement)?);

        let mut events = job.remarks.clone();
        let checkpoint = run.checkpoints().newest(|message| events.push(Event::Warning { message }))?;
        if let Some(Checkpoint { progress, environment: earlier, .. }) = &checkpoint {
            events.push(Event::Note {
                message: format!("resuming after step {}, {}", progress.step, environment.likeness_to(earlier)),
            });
            // A kill may have come between the save and its pruning.
            run.checkpoints().prune(settings.keep_checkpoints, progress.best.map(|best| best.step))?;
        }
        let progress = checkpoint.as_ref().map(|checkpoint| checkpoint.progress.clone()).unwrap_or_default();
        meter.go_on_from(&progress.emissions);
        events.push(Event::Started {
            step: progress.step,
            steps: job.schedule.steps,
            train_rows: job.train.count(),
            validation_rows: job.validation.as_ref().map_or(0, |validation| validation.rows.count()),
            parameters: footprint.parameters,
            trained_parameters: footprint.trained_parameters,
            environment: environment.clone(),
        });
        run.begin(&job.manifest, &job.recipe)?;
        let journal = Journal::open(run.events(), progress.events_bytes)?;
        if job.recipe.tracking.tensorboard {
            journal.mirror_to(&run.path().join(RunFolder::TENSORBOARD), job.manifest.created)?;
        }
        events.iter().try_for_each(|event| journal.record(event))?;

        let trainer = Self {
            job,
            run,
            caller,
            hardware,
            meter,
            model,
            objective: objective::of(&job.recipe, job.trainee.base.config.task_head.as_ref()),
            optimizer: Optimizer::new(parameters, &job.recipe, &job.trainee.base.layout),
            reference: Reference::new(job),
            journal,
            limits,
            clock: (start, progress.seconds),
            progress,
            latest: None,
            best: None,
            order: Order::new(job.train.count(), settings),
            environment,
            last_save: Instant::now(),
        };
        if !job.recipe.only_evaluates() {
            trainer.write_format()?;
        }
        Ok((trainer, checkpoint))
    }

    pub fn catch_up(&mut self, checkpoint: Option<Checkpoint>) -> Result<()> {
        let outcome = self.complete_reference();
        // Even after a request to stop, since pausing writes the model.
        checkpoint.iter().try_for_each(|checkpoint| self.optimizer.restore(checkpoint))?;
        self.model.note_change();
        outcome
    }
}

fn load(job: &Job, format: ChatFormat, placement: Placement) -> Result<(Model, Vec<Parameter>)> {
    let (network, mut parameters) = Network::load(&job.trainee.base, placement, &job.trainee.plan.trained)?;
    let adapter = job.trainee.plan.adapter.as_ref().map(|config| match &job.trainee.start {
        Some(start) if job.recipe.only_evaluates() => Lora::load(start, &network),
        start => Lora::trained(
            (config, &job.trainee.plan.layers),
            start.as_ref(),
            &network,
            job.recipe.training.seed,
            &mut parameters,
        ),
    });
    let rows_share_starts = job.recipe.augmentation.neftune == 0.0
        && job.trainee.plan.dropout == Default::default()
        && job.trainee.base.config.encoder.is_none()
        && job.recipe.lora.get().is_none_or(|lora| lora.dropout == 0.0);
    Ok((Model { adapter: adapter.transpose()?.map(Rc::new), network, format, rows_share_starts }, parameters))
}

fn environment(job: &Job, hardware: &Hardware, limits: PassLimits) -> Result<Environment> {
    Ok(Environment {
        build: format!(
            "{}+{:.16}",
            env!("CARGO_PKG_VERSION"),
            blake3::hash(&std::fs::read("/proc/self/exe")?).to_string()
        ),
        device: hardware.device_name(),
        cpu: Hardware::cpu_name()?,
        threads: hardware.threads,
        precision: hardware.precision,
        fused_kernels: is_fused(hardware.placement.device, hardware.placement.kind),
        recompute: job.recipe.training.recompute,
        pass_tokens: limits.tokens,
        pass_rows: limits.sequences,
    })
}
