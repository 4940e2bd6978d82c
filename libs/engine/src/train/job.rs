//! All that is settled before the weights load: the recipe's last defaults, the tokens, and whether the folder's
//! run, if it has one, is this run.

use std::{path::Path, time::SystemTime};

use anyhow::{Context, Result, ensure};
use luthier_prompts::{ChatFormat, Dataset};
use luthier_protocol::{BadInput, Manifest, RunFolder, Status, TrainRequest};
use luthier_recipe::{OrNone, Recipe, forbidden_changes, split_revision};
use luthier_weights::{AdapterConfig, BaseModel};

use super::{
    budget::Budget,
    optimizer::Schedule,
    token_file::{TokenFile, TokenWriter},
};
use crate::{hardware::Hardware, model::ensure_in_vocabulary};

pub struct Job {
    /// With every default filled in.
    pub recipe: Recipe,
    pub manifest: Manifest,
    pub base: BaseModel,
    pub adapter: Option<AdapterConfig>,
    pub budget: Budget,
    pub train: TokenFile,
    pub validation: Option<Validation>,
    pub schedule: Schedule,
    pub warnings: Vec<String>,
}

pub struct Validation {
    pub tokens: TokenFile,
    /// Each row's last answer.
    pub targets: Vec<String>,
    pub every: usize,
}

impl Job {
    pub fn prepare(request: TrainRequest, hardware: &Hardware, run: &RunFolder) -> Result<(Self, ChatFormat)> {
        let mut recipe = request.recipe;
        let base = BaseModel::open(&request.base).bad_input()?;
        let adapter = adapter_config(&mut recipe, &base).bad_input()?;
        let budget = Budget::new(&base, adapter.as_ref(), &recipe.training, hardware)?;
        Self::with_data(recipe, base, adapter, budget, run).bad_input()
    }

    fn with_data(
        mut recipe: Recipe,
        base: BaseModel,
        mut adapter: Option<AdapterConfig>,
        budget: Budget,
        run: &RunFolder,
    ) -> Result<(Self, ChatFormat)> {
        // A run that failed before saving anything has nothing to mix with, and its recipe is often what must change.
        let is_void = run.summary()?.is_some_and(|summary| summary.status == Status::Failed)
            && run.checkpoints().steps().is_empty();
        let saved = run.manifest()?.filter(|_| !is_void);
        let created =
            saved.as_ref().map_or(SystemTime::UNIX_EPOCH.elapsed()?.as_secs() as i64, |manifest| manifest.created);
        let max_length = recipe.data.resolve_max_length(base.config.context)?;

        let Dataset { format, train, validation } = Dataset::read(&recipe, &base.folder, Some(created))?;
        let (mut warnings, mut hasher, mut targets) = (Vec::new(), blake3::Hasher::new(), Vec::new());
        let mut tokenise = |part: luthier_prompts::Part, mut targets: Option<&mut Vec<String>>| {
            let mut writer = TokenWriter::new(run.path())?;
            let report = part.label(&format, max_length, |mut example| {
                example
                    .labelled
                    .sequences
                    .iter()
                    .try_for_each(|sequence| ensure_in_vocabulary(&sequence.ids, base.config.vocabulary))?;
                targets.iter_mut().for_each(|targets| {
                    targets.extend(example.conversation.messages.pop().map(|answer| answer.content))
                });
                writer.push(&example.labelled.sequences)
            })?;
            warnings.extend(report.0);
            writer.finish().inspect(|file| file.hash_into(&mut hasher))
        };
        let train = tokenise(train, None)?;
        let validation = validation.map(|part| tokenise(part, Some(&mut targets))).transpose()?;
        if !format.base_knows_end && adapter.is_some() {
            warnings.push(format!(
                "answers end with {}, which the base model may never have been trained to write, and LoRA cannot change its \
                 embedding; if answers run on, train the model's instruct version, or set `lora: none`",
                format.end_token()
            ));
        }

        let steps_per_epoch = train.rows().div_ceil(recipe.training.batch_size);
        let schedule = Schedule::resolve(&mut recipe, steps_per_epoch);
        if recipe.training.warmup_steps >= Some(schedule.steps) {
            warnings.push(format!(
                "the warm-up lasts for all {} steps, so the learning rate never reaches its peak",
                schedule.steps
            ));
        }
        if recipe.data.validation.get() == Some(&luthier_recipe::Validation::File(recipe.data.train.clone())) {
            warnings.push("data.validation is the training file, so its scores cannot show overfitting".into());
        }
        let validation = validation.map(|tokens| Validation {
            tokens,
            targets,
            every: *recipe.evaluation.every.get_or_insert(steps_per_epoch),
        });
        let base_hash = Path::new(&recipe.model).is_absolute().then(|| base.hash()).transpose()?;
        adapter.iter_mut().for_each(|adapter| adapter.base_hash.clone_from(&base_hash));
        let manifest = Manifest::new(created, hasher.finalize().to_string(), base_hash);
        let job = Self { recipe, manifest, base, adapter, budget, train, validation, schedule, warnings };
        job.ensure_same_run(run, saved).map(|()| (job, format))
    }

    fn ensure_same_run(&self, run: &RunFolder, saved: Option<Manifest>) -> Result<()> {
        let (Some(manifest), Some(mut recipe)) = (saved, run.recipe()?) else { return Ok(()) };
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
        ensure!(
            changes.is_empty(),
            "{folder} holds a different run; choose another --output, or resume it with {folder}/recipe.yaml as the recipe\n  {}",
            changes.join("\n  ")
        );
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
