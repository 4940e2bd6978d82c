//! The files of a run.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{BufWriter, Write},
    path::{Path, PathBuf},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use luthier_arch::read_optional_json;
use luthier_recipe::{Recipe, split_revision};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Checkpoints, atomic};

/// The version of the run folder's layout and files.
const FORMAT: u32 = 1;

/// `loss`, and one key a metric.
pub type Scores = BTreeMap<String, f64>;

/// What a run was made from, beyond its recipe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    /// Seconds since 1970. Templates that print the date print this one throughout the run.
    pub created: i64,
    /// BLAKE3 of the tokens and labels of the training and validation rows.
    pub data_hash: String,
    /// BLAKE3 of a base model in a folder. One from the Hub is pinned by its commit.
    pub base_hash: Option<String>,
    /// Of the adapter that the run began from.
    pub start_hash: Option<String>,
}

impl Manifest {
    pub fn new(created: i64, data_hash: String, base_hash: Option<String>, start_hash: Option<String>) -> Self {
        Self { format: FORMAT, created, data_hash, base_hash, start_hash }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = RunStatus)]
pub enum Status {
    #[default]
    Succeeded,
    /// Stopped on request, after saving.
    Paused,
    Failed,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Summary {
    pub status: Status,
    pub steps: usize,
    pub tokens: u64,
    pub tokens_per_second: Option<f64>,
    pub seconds: f64,
    pub peak_rss_mib: u64,
    pub first_loss: Option<f64>,
    pub train_loss: Option<f64>,
    #[schema(value_type = Option<BTreeMap<String, f64>>)]
    pub validation: Option<Scores>,
    /// The step whose weights are in `model/`.
    pub kept_step: Option<usize>,
    pub error: Option<String>,
    /// The most that was taken of a GPU's memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak_gpu_mib: Option<u64>,
    /// Of the last evaluation's generated answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answers_per_second: Option<f64>,
    /// For `bleu` and `chrf`, the settings as sacreBLEU writes them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub signatures: BTreeMap<String, String>,
    pub emissions: Option<crate::Emissions>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Prediction {
    /// The text, or the conversation before its last answer, as the model sees it.
    pub input: String,
    pub target: String,
    pub prediction: Option<String>,
    /// A classifier's probability for each label, or a regression's numbers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outputs: Option<Vec<f64>>,
    /// The judge's reasons for its score.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub explanation: Option<String>,
    /// Why the judge gave no score.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub judge_error: Option<String>,
    #[serde(flatten)]
    #[schema(value_type = BTreeMap<String, f64>)]
    pub scores: Scores,
}

#[derive(Clone)]
pub struct RunFolder(PathBuf);

impl RunFolder {
    pub const MANIFEST: &str = "run.json";
    pub const RECIPE: &str = "recipe.yaml";
    pub const EVENTS: &str = "events.jsonl";
    pub const PREDICTIONS: &str = "predictions.jsonl";
    pub const SUMMARY: &str = "summary.json";
    pub const CONFUSION: &str = "confusion.json";
    /// The starting model's log-probabilities, for a preference loss.
    pub const REFERENCE: &str = "reference.bin";
    pub const TENSORBOARD: &str = "tensorboard";
    /// The tokenizer and the config, with which any checkpoint is a model.
    pub const FORMAT: &str = "format";
    pub const PUBLICATION: &str = "publication.json";
    /// Where the model is an earlier experiment: its whole model, and its adapter.
    pub const BASE: &str = "base";
    pub const START: &str = "start";
    /// What an adapter in the run calls [`Self::BASE`].
    pub const BASE_FROM_MODEL: &str = "../base";
    /// And what an exported one calls the copy that comes with it.
    pub const BASE_WITHIN: &str = "./base";

    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn is_run(&self) -> bool {
        self.0.join(Self::MANIFEST).exists()
    }

    pub fn model(&self) -> PathBuf {
        self.0.join("model")
    }

    pub fn format(&self) -> PathBuf {
        self.0.join(Self::FORMAT)
    }

    pub fn has_as_base(&self, folder: &Path) -> bool {
        self.0.join(Self::BASE).canonicalize().is_ok_and(|own| own == folder)
    }

    /// The model of the earlier experiment that the run begins from.
    pub fn inherited_model(&self) -> Result<PathBuf> {
        let found = [Self::START, Self::BASE].map(|name| self.0.join(name)).into_iter().find(|folder| folder.is_dir());
        Ok(found
            .context(
                "the model is an experiment on a server; use `luthier submit`, or download it and name its folder",
            )?
            .canonicalize()?)
    }

    pub fn events(&self) -> PathBuf {
        self.0.join(Self::EVENTS)
    }

    pub fn checkpoints(&self) -> Checkpoints {
        Checkpoints(self.0.join("checkpoints"))
    }

    pub fn manifest(&self) -> Result<Option<Manifest>> {
        let Some(json) = read_optional_json::<serde_json::Value>(&self.0.join(Self::MANIFEST))? else {
            return Ok(None);
        };
        ensure!(
            json["format"] == FORMAT,
            "{} has run format {}; this Luthier reads {FORMAT}",
            self.0.display(),
            json["format"]
        );
        Ok(Some(
            serde_json::from_value(json)
                .with_context(|| format!("cannot read {}/{}", self.0.display(), Self::MANIFEST))?,
        ))
    }

    /// Absent until the run has begun.
    pub fn recipe(&self) -> Result<Option<Recipe>> {
        let path = self.0.join(Self::RECIPE);
        (self.manifest()?.is_some() && path.exists()).then(|| luthier_recipe::load(&path, &[])).transpose()
    }

    /// A run stays on the commit that it began with, wherever the Hub's main branch has gone since.
    pub fn keep_revision(&self, recipe: &mut Recipe) -> Result<()> {
        let saved = self.recipe()?;
        if let Some(pinned) = saved.as_ref().and_then(|saved| saved.model.reference())
            && Some(split_revision(pinned).0) == recipe.model.reference()
        {
            recipe.model.pin(pinned);
        }
        Ok(())
    }

    pub fn summary(&self) -> Result<Option<Summary>> {
        read_optional_json(&self.summary_path())
    }

    /// Creates the folder if need be, and keeps other engines out of it until the returned file is dropped.
    pub fn lock(&self) -> Result<File> {
        let path = self.0.display();
        let folder = fs::create_dir_all(&self.0).and_then(|()| File::open(&self.0));
        let folder = folder.with_context(|| format!("cannot use {path} as a run folder"))?;
        // An engine whose caller was just killed takes a moment to go.
        for _ in 0..100 {
            match folder.try_lock() {
                Err(fs::TryLockError::WouldBlock) => sleep(Duration::from_millis(30)),
                // Some network file systems cannot lock a folder, and must still be usable.
                Ok(()) | Err(fs::TryLockError::Error(_)) => {
                    let mut paths = fs::read_dir(&self.0)?.flatten().map(|entry| entry.path());
                    let is_expected =
                        |path: &Path| ["lost+found", Self::BASE, Self::START].iter().any(|name| path.ends_with(name));
                    let is_empty = paths.all(|path| atomic::is_partial(&path) || is_expected(&path));
                    ensure!(
                        is_empty || self.is_run(),
                        "{path} holds other files and is not a run; choose another --output"
                    );
                    atomic::discard_partials(&self.0);
                    return Ok(folder);
                }
            }
        }
        bail!("another process is training in {path}")
    }

    /// Marks the run as under way: it has its manifest and recipe, and no summary.
    pub fn begin(&self, manifest: &Manifest, recipe: &Recipe) -> Result<()> {
        atomic::write_json(&self.0.join(Self::MANIFEST), manifest)?;
        self.write_recipe(recipe)?;
        if self.summary_path().exists() {
            fs::remove_file(self.summary_path())?;
        }
        Ok(())
    }

    pub fn write_recipe(&self, recipe: &Recipe) -> Result<()> {
        atomic::write_file(&self.0.join(Self::RECIPE), luthier_recipe::to_yaml(recipe)?.as_bytes())
    }

    pub fn write_predictions(&self, mut predictions: impl Iterator<Item = Result<Prediction>>) -> Result<()> {
        atomic::publish(&self.0.join(Self::PREDICTIONS), |aside| {
            let mut file = BufWriter::new(File::create(aside)?);
            predictions
                .try_for_each(|prediction| anyhow::Ok(writeln!(file, "{}", serde_json::to_string(&prediction?)?)?))?;
            Ok(file.flush()?)
        })
    }

    pub fn write_summary(&self, summary: &Summary) -> Result<()> {
        atomic::write_json(&self.summary_path(), summary)
    }

    fn summary_path(&self) -> PathBuf {
        self.0.join(Self::SUMMARY)
    }
}
