//! What is made of a run for use elsewhere, the same on the command line and in the artifacts service.

mod card;
mod h2o;
mod ollama;
mod publishing;
mod records;
mod tools;
mod usage;

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result, bail, ensure};
use luthier_api::{ArtifactKind, ArtifactRequest, Dtype, Need, Published};
use luthier_fetch::Whole;
use luthier_prompts::{ChatFormat, FormatOptions};
use luthier_protocol::{BadInput, Meter, ModelFolders, RunFolder, model_files::CARD};
use luthier_recipe::Recipe;
use luthier_weights::{
    AdapterConfig, FloatType, GgufType, Origin, export_adapter, export_merged, package, save_checkpoint_as_model,
};

use crate::card::Card;
pub use crate::{h2o::H2oRun, publishing::publish, records::LOG, tools::apply_tool};

/// The one file that a `package` export writes.
pub const PACKAGE: &str = "model.pt";

pub struct RunExport<'a> {
    pub run: &'a RunFolder,
    pub recipe: &'a Recipe,
    pub name: &'a str,
    pub request: &'a ArtifactRequest,
    /// Whether it leaves this machine, so that it cannot lean on the run's folder.
    pub is_portable: bool,
    pub published: Option<&'a Published>,
    /// The names of any that the recipe gives by id.
    pub datasets: &'a BTreeMap<String, String>,
}

/// The model that must be found for an export.
pub enum Wanted {
    Nothing,
    /// The run's `model/`, with any base model.
    Trained(Need),
    /// The recipe's.
    Start,
}

fn float_of(dtype: Option<Dtype>) -> Option<FloatType> {
    match dtype? {
        Dtype::Fp32 => Some(FloatType::Fp32),
        Dtype::Bf16 => Some(FloatType::Bf16),
        Dtype::Fp16 => Some(FloatType::Fp16),
        Dtype::Q8_0 | Dtype::Q4_0 => None,
    }
}

/// Refuses what can be known to fail from the recipe and the paths of the run's files, and gives those that are needed.
pub fn needed_files<'a>(request: &ArtifactRequest, recipe: &Recipe, paths: &'a [String]) -> Result<Vec<&'a String>> {
    let has = |start: &str| paths.iter().any(|path| path.starts_with(start));
    let checkpoint = request.step.map(|step| luthier_protocol::Checkpoints::path_of(step as usize, ""));
    let mut steps: Vec<_> = paths
        .iter()
        .filter_map(|path| luthier_protocol::Checkpoints::step_of(path))
        .map(|step| step.to_string())
        .collect();
    steps.dedup();
    let steps = if steps.is_empty() {
        "it has no checkpoint".into()
    } else {
        format!("it has checkpoints of step {}", steps.join(", "))
    };
    let starts = match (request.kind, &checkpoint) {
        (ArtifactKind::Logs, _) => vec![RunFolder::EVENTS, RunFolder::SUMMARY],
        (ArtifactKind::Predictions, _) => {
            ensure!(
                has(RunFolder::PREDICTIONS),
                "it has no predictions; a run with validation rows writes them when it succeeds"
            );
            vec![RunFolder::PREDICTIONS]
        }
        (_, Some(checkpoint)) => {
            ensure!(has(checkpoint), "there is no such step: {steps}");
            vec![
                RunFolder::MANIFEST,
                RunFolder::RECIPE,
                RunFolder::EVENTS,
                checkpoint,
                if has("format/") { "format/" } else { "model/" },
                "base/",
                "start/",
            ]
        }
        (_, None) => {
            ensure!(has("model/"), "it has no model; a run writes one when it succeeds or is paused, and {steps}");
            vec![RunFolder::MANIFEST, RunFolder::SUMMARY, "model/", "base/"]
        }
    };
    ensure!(
        request.kind != ArtifactKind::Adapter || recipe.lora.get().is_some(),
        "it trained every weight, and has no adapter; use the format `merged`"
    );
    let is_unused = |path: &str| {
        path.ends_with(luthier_protocol::Checkpoint::OPTIMIZER)
            || (request.kind == ArtifactKind::Card && path.ends_with(".safetensors"))
    };
    Ok(paths.iter().filter(|path| starts.iter().any(|start| path.starts_with(start)) && !is_unused(path)).collect())
}

impl Wanted {
    pub fn of(request: &ArtifactRequest) -> Self {
        match request.kind {
            ArtifactKind::Logs | ArtifactKind::Predictions => Self::Nothing,
            _ if request.step.is_some() => Self::Start,
            ArtifactKind::Adapter | ArtifactKind::Card => Self::Trained(Need::Config),
            _ => Self::Trained(Need::Weights),
        }
    }
}

impl RunExport<'_> {
    /// Fills the empty `folder`, and gives notes. `found` is the outcome of looking for what is [`Wanted`].
    pub fn write(&self, found: Result<Option<Whole>>, folder: &Path, meter: &Meter) -> Result<Vec<String>> {
        let (kind, scratch) = (self.request.kind, tempfile::tempdir_in(folder)?);
        let (model, base_name) = match (Wanted::of(self.request), found) {
            (Wanted::Nothing, _) if kind == ArtifactKind::Logs => {
                return records::write_logs(self.run, self.recipe, folder).map(|()| Vec::new());
            }
            (Wanted::Nothing, _) => return records::write_predictions(self.run, folder, meter).map(|()| Vec::new()),
            // An adapter is whole without its base model, which only adds to its card.
            (Wanted::Trained(Need::Config), Err(_)) => (
                ModelFolders { base: self.run.model(), adapter: Some(self.run.model()) },
                self.recipe.model.to_string(),
            ),
            (Wanted::Trained(_), found) => {
                found?.map(|found| (found.folders, found.base_name)).context("it has no model")?
            }
            (Wanted::Start, found) => self.at_checkpoint(found?, scratch.path(), meter)?,
        };
        let format =
            ChatFormat::read(&model, &FormatOptions { direction: Some(Default::default()), ..Default::default() })
                .bad_input();
        let mut card = Card::new(self, &model, Origin::of(&model.base, &base_name), format.as_ref().ok())?;
        let (float, mut notes) = (float_of(self.request.dtype).unwrap_or(FloatType::Fp32), Vec::new());
        match kind {
            ArtifactKind::Card => return Ok(fs::write(folder.join(CARD), card.text()?).map(|()| notes)?),
            ArtifactKind::Merged => export_merged(&model, float, folder, meter)?,
            ArtifactKind::Adapter => {
                let adapter = model.adapter.as_ref().context("it has no adapter").bad_input()?;
                export_adapter(adapter, self.run, self.is_portable, folder, meter)?;
                let quantization = AdapterConfig::read(adapter)?.and_then(|adapter| adapter.extras.quantization);
                notes.extend(quantization.map(|kind| format!("the adapter was trained on {kind} weights, and is exact only on those; the merged model includes them")));
            }
            ArtifactKind::Gguf => {
                let (kind, label) = match self.request.dtype.unwrap_or(Dtype::Fp16) {
                    Dtype::Fp32 => (GgufType::F32, "F32"),
                    Dtype::Bf16 => (GgufType::Bf16, "BF16"),
                    Dtype::Fp16 => (GgufType::F16, "F16"),
                    Dtype::Q8_0 => (GgufType::Q8_0, "Q8_0"),
                    Dtype::Q4_0 => (GgufType::Q4_0, "Q4_0"),
                };
                let format = format.as_ref().map_err(|error| anyhow::anyhow!("{error:#}")).bad_input()?;
                notes = ollama::write(
                    self,
                    (&model, format),
                    kind,
                    &folder.join(card.gguf.insert(format!("model-{label}.gguf"))),
                    meter,
                )?;
            }
            ArtifactKind::Package => {
                let merged = tempfile::tempdir_in(folder)?;
                export_merged(&model, float, merged.path(), meter)?;
                fs::write(merged.path().join(CARD), card.text()?)?;
                fs::write(merged.path().join(RunFolder::RECIPE), records::shareable(self.recipe)?)?;
                return package::package_model(merged.path(), self.name, &folder.join(PACKAGE), meter).map(|()| notes);
            }
            _ => bail!("`{kind}` is not made from a run"),
        }
        card.notes = &notes;
        fs::write(folder.join(CARD), card.text()?)?;
        fs::write(folder.join(RunFolder::RECIPE), records::shareable(self.recipe)?)?;
        Ok(notes)
    }

    fn at_checkpoint(&self, found: Option<Whole>, folder: &Path, meter: &Meter) -> Result<(ModelFolders, String)> {
        let (began, base_name) = Whole::settle(found, &mut self.recipe.clone());
        let (step, base) =
            (self.request.step.unwrap_or_default() as usize, began.as_ref().map(|began| began.base.clone()));
        save_checkpoint_as_model(self.run, step, (began, &base_name), folder, meter).bad_input()?;
        Ok(match base.filter(|_| self.recipe.lora.get().is_some()) {
            Some(base) => (ModelFolders { base, adapter: Some(folder.into()) }, base_name),
            None => (folder.to_owned().into(), base_name),
        })
    }
}
