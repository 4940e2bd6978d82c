//! The model that a run trains: how it comes from the base model, and how it is saved with trained values in it.

use std::{io::Write, path::Path};

use anyhow::{Context, Result, ensure};
use luthier_arch::{TaskHead, TensorLayout};
use luthier_protocol::{Checkpoint, Meter, ModelFolders, RunFolder};
use luthier_recipe::{Recipe, split_revision};

use crate::{Adapter, AdapterConfig, BaseModel, FloatType, Origin, Plan, TensorFiles, export::copy_format};

pub struct Trainee {
    pub base: BaseModel,
    /// The adapter that training goes on from.
    pub start: Option<Adapter>,
    pub plan: Plan,
    /// Of a base model in a folder, and of the starting adapter.
    pub hashes: [Option<String>; 2],
    pub origin: Origin,
}

impl Trainee {
    /// `base_name` is the base model's lasting name. Fills in the recipe as [`Plan::new`] does.
    pub fn new(
        (mut base, mut start): (BaseModel, Option<Adapter>),
        base_name: &str,
        (vocabulary, head): (usize, Option<TaskHead>),
        recipe: &mut Recipe,
        run: &RunFolder,
    ) -> Result<Self> {
        base.reshape(vocabulary, head)?;
        if recipe.is_fresh() {
            base.randomise(recipe);
        }
        let mut plan = Plan::new(recipe, &base.config, start.as_ref().map(|start| &start.config), &base.replaced)?;
        base.quantization = plan.quantization;
        if start.as_ref().is_none_or(|start| start.config.extras.quantization.is_none()) {
            // What is trained is never quantised, unless the starting model had it so.
            base.replaced.extend(plan.trained.iter().map(|tensor| tensor.name.clone()));
        }
        let base_hash = Path::new(base_name).is_absolute().then(|| base.hash()).transpose()?;
        let hashes = [base_hash.clone(), start.as_ref().map(Adapter::hash).transpose()?];
        if let Some(adapter) = &mut plan.adapter {
            let (name, revision) =
                split_revision(if run.has_as_base(&base.folder) { RunFolder::BASE_FROM_MODEL } else { base_name });
            (adapter.base_model_name_or_path, adapter.revision, adapter.extras.base_hash) =
                (name.into(), revision.map(Into::into), base_hash);
        } else if let Some(start) = start.take() {
            base.merge(start);
        }
        let origin = if recipe.is_fresh() { Origin::default() } else { Origin::of(&base.folder, base_name) };
        Ok(Self { base, start, plan, hashes, origin })
    }

    /// Beside the tokenizer's files in `folder`. `trained` writes a tensor in fp32, if it is one that training changes.
    pub fn save(
        &self,
        folder: &Path,
        trained: impl Fn(&TensorLayout, &mut dyn Write) -> Option<Result<()>>,
    ) -> Result<()> {
        let write = |tensor: &TensorLayout, out: &mut dyn Write| {
            trained(tensor, out).unwrap_or_else(|| self.base.write_values(tensor, FloatType::Fp32, out))
        };
        match &self.plan.adapter {
            Some(adapter) => adapter.save(folder, &self.base, write),
            None => self.origin.save(folder).and_then(|()| self.base.save_with(folder, FloatType::Fp32, write)),
        }
    }
}

/// Writes into `folder` the `model/` that the run would have had at `step`. `began` is the model that its recipe names.
pub fn save_checkpoint_as_model(
    run: &RunFolder,
    step: usize,
    (began, base_name): (Option<ModelFolders>, &str),
    folder: &Path,
    meter: &Meter,
) -> Result<()> {
    let (mut recipe, manifest) = run.recipe()?.zip(run.manifest()?).context("the run has not begun")?;
    // An adapter or a whole model says all that `format/` does.
    let format = [run.format(), run.model()].into_iter().find(|folder| folder.exists());
    let format = format.context("the run's tokenizer is not stored with it; resume it, which stores one")?;
    let began = began.filter(|_| recipe.model.described().is_none()).unwrap_or(format.clone().into());
    let shaped = match AdapterConfig::read(&format)? {
        Some(_) => ModelFolders { base: began.base.clone(), adapter: Some(format.clone()) },
        None => format.clone().into(),
    };
    let (config, _) = AdapterConfig::model_config(&shaped)?;
    let trainee = Trainee::new(
        BaseModel::for_recipe(&began, &recipe)?,
        base_name,
        (config.vocabulary, config.task_head),
        &mut recipe,
        run,
    )?;
    ensure!(
        trainee.hashes == [manifest.base_hash, manifest.start_hash],
        "the model that it began from, {base_name}, has changed since training"
    );

    let weights = run.checkpoints().open(step, &[Checkpoint::WEIGHTS])?.folder.join(Checkpoint::WEIGHTS);
    meter.begin("reading the checkpoint", weights.metadata()?.len());
    let (weights, Plan { trained, layers, .. }) = (TensorFiles::open(&weights)?, &trainee.plan);
    copy_format(&format, folder)?;
    trainee.save(folder, |tensor, out| {
        let is_trained =
            trained.contains(tensor) || layers.iter().any(|layer| layer.tensors().any(|own| own == tensor));
        is_trained.then(|| {
            weights.get(tensor)?.blocks().try_for_each(|run| {
                let values = run?.1;
                meter.advance(4 * values.len() as u64)?;
                Ok(out.write_all(bytemuck::cast_slice(&values))?)
            })
        })
    })
}
