//! All that is settled before the weights load: the recipe's last defaults, the tokens, and whether the folder's
//! run, if it has one, is this run.

use std::{
    cell::Cell,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use luthier_arch::TaskHead;
use luthier_prompts::{ChatFormat, Dataset, Labelling, Preparation, Rows};
use luthier_protocol::{BadInput, Event, Held, Manifest, RunFolder, Status, TrainRequest};
use luthier_recipe::{Recipe, Task, forbidden_changes};
use luthier_weights::{Adapter, BaseModel, Plan, Trainee};

use super::{Interrupted, budget::Budget, judging, schedule::Schedule};
use crate::{
    caller::{Caller, emit},
    hardware::Hardware,
};

/// How often a long tokenising says how far it is.
const NOTE_INTERVAL: Duration = Duration::from_secs(10);

pub struct Job {
    /// With every default filled in.
    pub recipe: Recipe,
    pub manifest: Manifest,
    pub trainee: Trainee,
    pub labelling: Labelling,
    pub budget: Budget,
    pub train: Rows,
    pub validation: Option<Validation>,
    pub schedule: Schedule,
    /// For the log, at each start.
    pub remarks: Vec<Event>,
    pub sample_prompt: Option<Vec<u32>>,
    /// A new model's folder in the cache.
    _held: Option<Held>,
}

pub struct Validation {
    pub rows: Rows,
    pub every: usize,
}

impl Job {
    pub fn prepare(
        request: TrainRequest,
        hardware: &Hardware,
        run: &RunFolder,
        caller: &Caller,
    ) -> Result<(Self, ChatFormat)> {
        // A run that failed before saving anything has nothing to mix with, and its recipe is often what must change.
        let is_void = run.summary().bad_input()?.is_some_and(|summary| summary.status == Status::Failed)
            && run.checkpoints().steps().is_empty();
        let saved = run.manifest().bad_input()?.filter(|_| !is_void);
        let created =
            saved.as_ref().map_or(SystemTime::UNIX_EPOCH.elapsed()?.as_secs() as i64, |manifest| manifest.created);
        let TrainRequest { recipe, inputs, cache, .. } = &request;
        let preparation =
            Preparation { recipe, inputs, now: Some(created), cache, on_progress: &reading_progress(caller) };
        let (folders, held) = unless_stopped(preparation.model(request.model.as_ref()))?;
        let (base, start) = BaseModel::for_recipe(&folders, recipe).bad_input()?;

        // Tried before the data is read, so that what can never work is refused at once.
        let (mut trial, mut config) = (recipe.clone(), base.config.clone());
        config.task_head = recipe.task.has_head().then(|| TaskHead::unnamed(1));
        let plan =
            Plan::new(&mut trial, &config, start.as_ref().map(|start| &start.config), &base.replaced).bad_input()?;
        Budget::new(&trial, &config, &plan, hardware)?;

        let dataset = unless_stopped(preparation.run(&folders, &base.config))?;
        let is_supervised = request.supervision.is_some();
        let (job, format) = Self::settle(&request, (base, start, held), dataset, created, hardware, run).bad_input()?;
        job.ensure_same_run(run, saved, is_supervised).bad_input().map(|()| (job, format))
    }

    fn settle(
        TrainRequest { recipe, base_name, .. }: &TrainRequest,
        (base, start, _held): (BaseModel, Option<Adapter>, Option<Held>),
        mut dataset: Dataset,
        created: i64,
        hardware: &Hardware,
        run: &RunFolder,
    ) -> Result<(Self, ChatFormat)> {
        let mut recipe = recipe.clone();
        let head = dataset.settle(&mut recipe, &base.config)?;
        let Dataset { format, labelling, targets, train, validation, mut warnings, hash, .. } = dataset;
        let trainee = Trainee::new((base, start), base_name, (labelling.vocabulary, head), &mut recipe, run)?;
        let Trainee { base, plan, hashes: [base_hash, start_hash], .. } = &trainee;
        let budget = Budget::new(&recipe, &base.config, plan, hardware)?;
        let manifest = Manifest::new(created, hash, base_hash.clone(), start_hash.clone());

        let trains_head = plan.trained.iter().any(|tensor| base.layout.is_named(&tensor.name, "head"));
        if !format.base_knows_end && !trains_head && recipe.task == Task::Chat && !recipe.only_evaluates() {
            warnings.push(format!(
                "answers end with {}, which the base model may never have been trained to write, and its embedding is frozen; \
                 if answers run on, train the model's instruct version, or set `lora.unfreeze: [embed, head]`",
                format.end_token()
            ));
        }
        let schedule = Schedule::resolve(&mut recipe, train.count());
        if recipe.training.warmup_steps >= Some(schedule.steps.max(1)) && !recipe.only_evaluates() {
            warnings.push(format!(
                "the warm-up lasts for all {} steps, so the learning rate never reaches its peak",
                schedule.steps
            ));
        }
        let validation = validation.zip(recipe.evaluation.every).map(|(rows, every)| Validation { rows, every });
        if let Some((judge, validation)) = recipe.evaluation.judge.as_ref().zip(validation.as_ref()) {
            judging::check(judge, &validation.rows)?;
        }
        let prefix =
            format.translator.as_ref().map(|translator| &translator.prefix).filter(|prefix| !prefix.is_empty());
        let notes = targets
            .describe()
            .into_iter()
            .chain(prefix.map(|prefix| format!("each source follows the prefix {prefix:?}")));
        let sample_prompt = recipe
            .evaluation
            .sample_prompt
            .as_ref()
            .map(|text| format.document_piece(text, false))
            .transpose()
            .context("evaluation.sample_prompt")?;
        let notes = notes.map(|message| Event::Note { message });
        let remarks = warnings.into_iter().map(|message| Event::Warning { message }).chain(notes).collect();
        Ok((
            Self {
                recipe,
                manifest,
                trainee,
                labelling,
                budget,
                train,
                validation,
                schedule,
                remarks,
                sample_prompt,
                _held,
            },
            format,
        ))
    }

    fn ensure_same_run(&self, run: &RunFolder, saved: Option<Manifest>, is_supervised: bool) -> Result<()> {
        let Some(manifest) = saved else { return Ok(()) };
        // A run that is being extended has no recipe yet.
        let mut recipe = run.recipe()?.unwrap_or_else(|| self.recipe.clone());
        let [old, new] = [&manifest, &self.manifest].map(|manifest| [&manifest.base_hash, &manifest.start_hash]);
        if old == new && new.iter().any(|hash| hash.is_some()) {
            // The same model, wherever its folder is now.
            recipe.model.clone_from(&self.recipe.model);
        }
        let (mut changes, folder) = (forbidden_changes(&recipe, &self.recipe), run.path().display());
        if manifest.data_hash != self.manifest.data_hash {
            changes.push("the training or validation tokens differ".into());
        }
        if old != new {
            changes.push("the base model's files differ".into());
        }
        let advice = match is_supervised {
            true => "it cannot go on from its checkpoint, which is of a different run".into(),
            false => format!(
                "{folder} holds a different run; choose another --output, or resume it with {folder}/recipe.yaml as the recipe"
            ),
        };
        ensure!(changes.is_empty(), "{advice}\n  {}", changes.join("\n  "));
        Ok(())
    }
}

fn reading_progress(caller: &Caller) -> impl Fn(&str, usize) -> Result<()> {
    let noted = Cell::new(Instant::now());
    move |name: &str, rows: usize| {
        if rows > 0 && noted.get().elapsed() >= NOTE_INTERVAL {
            noted.set(Instant::now());
            emit(&Event::Note { message: format!("tokenising {name}: {rows} rows so far") });
        }
        if caller.wants_stop() { bail!(Interrupted) } else { Ok(()) }
    }
}

fn unless_stopped<T>(read: Result<T>) -> Result<T> {
    match read {
        Err(error) if error.is::<Interrupted>() => bail!("stopped before the first step, while reading the data"),
        read => read.bad_input(),
    }
}
