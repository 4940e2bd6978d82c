//! Brings a run to its next step: the model loaded, the newest checkpoint restored, the folder claimed.

use std::{rc::Rc, time::Instant};

use anyhow::Result;
use luthier_models::{Decoder, Lora};
use luthier_prompts::ChatFormat;
use luthier_protocol::{BadInput, Environment, Event, Progress, RunFolder};
use luthier_tensors::device::is_fused;

use super::{batches::Order, job::Job, journal::Journal, optimizer::Optimizer, trainer::Trainer};
use crate::{caller::Caller, hardware::Hardware, model::Model};

impl<'a> Trainer<'a> {
    pub fn start(
        job: &'a Job,
        format: ChatFormat,
        hardware: &Hardware,
        run: &'a RunFolder,
        caller: &'a Caller,
        start: Instant,
    ) -> Result<Self> {
        let (footprint, limits) = (&job.budget.footprint, job.budget.plan(job, hardware, run)?);
        let (placement, settings) = (hardware.placement, &job.recipe.training);
        let environment = Environment {
            build: format!(
                "{}+{:.16}",
                env!("CARGO_PKG_VERSION"),
                blake3::hash(&std::fs::read("/proc/self/exe")?).to_string()
            ),
            device: hardware.device_name(),
            cpu: Hardware::cpu_name()?,
            threads: hardware.threads,
            precision: hardware.precision,
            fused_kernels: is_fused(placement.device, placement.kind),
            recompute: settings.recompute,
            pass_tokens: limits.tokens,
            pass_rows: limits.sequences,
        };
        let (decoder, mut parameters) = Decoder::load(&job.base, placement, job.adapter.is_none())?;
        let mut adapter = None;
        if let Some(config) = &job.adapter {
            let (lora, lora_parameters) = Lora::new(config, &job.base.layout, placement, settings.seed)?;
            (adapter, parameters) = (Some(Rc::new(lora)), lora_parameters);
        }
        let optimizer = Optimizer::new(parameters, settings);

        let mut events: Vec<_> =
            job.warnings.iter().map(|message| Event::Warning { message: message.clone() }).collect();
        let mut progress = Progress::default();
        if let Some(checkpoint) = run.checkpoints().newest(|message| events.push(Event::Warning { message }))? {
            optimizer.restore(&checkpoint)?;
            let message = format!(
                "resuming after step {}, {}",
                checkpoint.progress.step,
                environment.likeness_to(&checkpoint.environment)
            );
            events.push(Event::Note { message });
            progress = checkpoint.progress;
            // A kill may have come between the save and its pruning.
            run.checkpoints().prune(settings.keep_checkpoints, progress.best.map(|best| best.step))?;
        } else if let Some(file) = Some(run.path().join(RunFolder::INITIAL_WEIGHTS)).filter(|file| file.exists()) {
            optimizer.restore_weights(&file).bad_input()?;
            events.push(Event::Note { message: "starting from an earlier run's weights".into() });
        }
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
        events.iter().try_for_each(|event| journal.record(event))?;

        let (model, order, clock) =
            (Model { decoder, adapter, format }, Order::new(job.train.count(), settings), (start, progress.seconds));
        Ok(Self {
            job,
            run,
            caller,
            model,
            optimizer,
            journal,
            limits,
            progress,
            evaluated: None,
            order,
            environment,
            clock,
            last_save: Instant::now(),
        })
    }
}
