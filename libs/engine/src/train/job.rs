//! All that is settled before the weights load: the recipe's last defaults, the tokens, and whether the folder's
//! run, if it has one, is this run.

use std::{
    cell::Cell,
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use luthier_prompts::{ChatFormat, Dataset, Preparation, Rows};
use luthier_protocol::{BadInput, Event, Manifest, RunFolder, Status, TrainRequest};
use luthier_recipe::{OrNone, Recipe, Task, forbidden_changes, split_revision};
use luthier_weights::{AdapterConfig, BaseModel};

use super::{Interrupted, budget::Budget, optimizer::Schedule};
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
    pub base: BaseModel,
    pub adapter: Option<AdapterConfig>,
    pub budget: Budget,
    pub train: Rows,
    pub validation: Option<Validation>,
    pub schedule: Schedule,
    pub warnings: Vec<String>,
}

pub struct Validation {
    pub rows: Rows,
    pub every: usize,
}

impl Job {
    pub fn prepare(
        mut request: TrainRequest,
        hardware: &Hardware,
        run: &RunFolder,
        caller: &Caller,
    ) -> Result<(Self, ChatFormat)> {
        let base = BaseModel::open(&request.base).bad_input()?;
        let adapter = adapter_config(&mut request.recipe, &base).bad_input()?;
        let budget = Budget::new(&base, adapter.as_ref(), &request.recipe.training, hardware)?;
        match Self::with_data(request, base, adapter, budget, run, caller) {
            Err(error) if error.is::<Interrupted>() => bail!("stopped before the first step, while reading the data"),
            prepared => prepared.bad_input(),
        }
    }

    fn with_data(
        TrainRequest { mut recipe, inputs, cache, supervision, .. }: TrainRequest,
        base: BaseModel,
        mut adapter: Option<AdapterConfig>,
        budget: Budget,
        run: &RunFolder,
        caller: &Caller,
    ) -> Result<(Self, ChatFormat)> {
        // A run that failed before saving anything has nothing to mix with, and its recipe is often what must change.
        let is_void = run.summary()?.is_some_and(|summary| summary.status == Status::Failed)
            && run.checkpoints().steps().is_empty();
        let saved = run.manifest()?.filter(|_| !is_void);
        let created =
            saved.as_ref().map_or(SystemTime::UNIX_EPOCH.elapsed()?.as_secs() as i64, |manifest| manifest.created);
        recipe.data.resolve_max_length(base.config.context)?;

        let noted = Cell::new(Instant::now());
        let on_progress = &|name: &str, rows: usize| {
            if rows > 0 && noted.get().elapsed() >= NOTE_INTERVAL {
                noted.set(Instant::now());
                emit(&Event::Note { message: format!("tokenising {name}: {rows} rows so far") });
            }
            if caller.wants_stop() { bail!(Interrupted) } else { Ok(()) }
        };
        let (vocabulary, now) = (base.config.vocabulary, Some(created));
        let Dataset { format, train, validation, mut warnings, hash, .. } = Preparation {
            recipe: &recipe,
            inputs: &inputs,
            base: &base.folder,
            vocabulary,
            now,
            cache: &cache,
            on_progress,
        }
        .run()?;
        if !format.base_knows_end && adapter.is_some() && recipe.task == Task::Chat {
            warnings.push(format!(
                "answers end with {}, which the base model may never have been trained to write, and LoRA cannot change its \
                 embedding; if answers run on, train the model's instruct version, or set `lora: none`",
                format.end_token()
            ));
        }

        let steps_per_epoch = train.count().div_ceil(recipe.training.batch_size);
        let schedule = Schedule::resolve(&mut recipe, steps_per_epoch);
        if recipe.training.warmup_steps >= Some(schedule.steps) {
            warnings.push(format!(
                "the warm-up lasts for all {} steps, so the learning rate never reaches its peak",
                schedule.steps
            ));
        }
        let validation =
            validation.map(|rows| Validation { rows, every: *recipe.evaluation.every.get_or_insert(steps_per_epoch) });
        let base_hash = Path::new(&recipe.model).is_absolute().then(|| base.hash()).transpose()?;
        adapter.iter_mut().for_each(|adapter| adapter.base_hash.clone_from(&base_hash));
        let manifest = Manifest::new(created, hash, base_hash);
        let job = Self { recipe, manifest, base, adapter, budget, train, validation, schedule, warnings };
        job.ensure_same_run(run, saved, supervision.is_some()).map(|()| (job, format))
    }

    fn ensure_same_run(&self, run: &RunFolder, saved: Option<Manifest>, is_supervised: bool) -> Result<()> {
        let Some(manifest) = saved else { return Ok(()) };
        // A run that is being extended has no recipe yet.
        let mut recipe = run.recipe()?.unwrap_or_else(|| self.recipe.clone());
        if manifest.base_hash.is_some() && manifest.base_hash == self.manifest.base_hash {
            // The same model, wherever its folder is now.
            recipe.model.clone_from(&self.recipe.model);
        }
        let (mut changes, folder) = (forbidden_changes(&recipe, &self.recipe), run.path().display());
        if manifest.data_hash != self.manifest.data_hash {
            changes.push("the training or validation tokens differ".into());
        }
        if manifest.base_hash != self.manifest.base_hash {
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

fn adapter_config(recipe: &mut Recipe, base: &BaseModel) -> Result<Option<AdapterConfig>> {
    let OrNone::Some(lora) = &mut recipe.lora else { return Ok(None) };
    let target_modules = lora.targets.get_or_insert_with(|| base.layout.target_names()).clone();
    base.layout.targeted(&target_modules).context("lora.targets")?;
    let (name, revision) = split_revision(&recipe.model);
    Ok(Some(AdapterConfig {
        base_model_name_or_path: name.into(),
        revision: revision.map(Into::into),
        rank: lora.rank,
        alpha: lora.resolve_alpha(),
        dropout: lora.dropout,
        target_modules,
        base_hash: None,
    }))
}
