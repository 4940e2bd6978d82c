//! An H2O LLM Studio experiment's folder as a finished run.

use std::{
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use luthier_arch::{Problem, TaskHead};
use luthier_fetch::Model;
use luthier_prompts::{ChatFormat, FormatOptions};
use luthier_protocol::{Manifest, Meter, ModelFolders, RunFolder, Summary};
use luthier_recipe::{Loss, Recipe, Task, h2o, read_yaml};
use luthier_weights::{H2oCheckpoint, Origin};
use serde_json::Value;

pub struct H2oRun {
    pub recipe: Recipe,
    checkpoint: PathBuf,
}

impl H2oRun {
    pub const CONFIG: &str = "cfg.yaml";
    const CHECKPOINT: &str = "checkpoint.pth";

    pub fn is_at(folder: &Path) -> bool {
        [Self::CONFIG, Self::CHECKPOINT].iter().all(|name| folder.join(name).exists())
    }

    /// `backbone` takes the place of the model that its `cfg.yaml` names.
    pub fn open(folder: &Path, backbone: Option<&str>) -> Result<Self> {
        ensure!(
            Self::is_at(folder),
            "{} is not an H2O LLM Studio experiment, which has {} and {}",
            folder.display(),
            Self::CONFIG,
            Self::CHECKPOINT
        );
        let read = || {
            let mut config = read_yaml(&folder.join(Self::CONFIG))?;
            // The checkpoint has every weight, whatever it began from.
            config.pointer_mut("/architecture/pretrained_weights").map(Value::take);
            let mut recipe = h2o::import(&config)?.recipe;
            if recipe.pointer("/evaluation/judge").is_some() {
                // H2O's usual metric. Nothing that is done with the run should need a judge's key unasked.
                recipe["evaluation"]
                    .as_object_mut()
                    .into_iter()
                    .for_each(|keys| keys.retain(|key, _| key != "judge" && key != "best_by"));
            }
            backbone.into_iter().for_each(|backbone| recipe["model"] = backbone.into());
            luthier_recipe::from_value(recipe)
        };
        Ok(Self {
            recipe: read().with_context(|| format!("cannot import its {}", Self::CONFIG))?,
            checkpoint: folder.join(Self::CHECKPOINT),
        })
    }

    /// Fills the empty folder `run`. Of the published `backbone`, only the config and the tokenizer are read.
    pub fn import(mut self, backbone: &Model, run: &RunFolder, meter: &Meter) -> Result<Recipe> {
        let (checkpoint, folder) = (H2oCheckpoint::open(&self.checkpoint)?, run.path().join(RunFolder::BASE));
        [&folder, &run.model()].into_iter().try_for_each(fs::create_dir)?;
        let mut base = checkpoint.save_backbone(&backbone.folder, &self.recipe, &folder, meter)?;
        let head = self.head(checkpoint.outputs()).map(|head| checkpoint.fold_head(&mut base, head)).transpose()?;
        let format = ChatFormat::read(
            &ModelFolders::from(backbone.folder.clone()),
            &FormatOptions::of(&self.recipe, &|| Ok(false), None),
        )?;
        ensure!(
            format.vocabulary() <= base.config.vocabulary,
            "its backbone's tokenizer has more tokens than its checkpoint has rows for"
        );
        [&folder, &run.model()].into_iter().try_for_each(|folder| format.save(folder, &base.config))?;
        checkpoint.save_model(
            &base,
            head.as_deref(),
            (&self.recipe, Origin::of(&backbone.folder, &backbone.pinned)),
            run,
        )?;
        self.recipe.model.pin(&backbone.pinned);
        run.begin(
            &Manifest::new(SystemTime::UNIX_EPOCH.elapsed()?.as_secs() as i64, String::new(), None, None),
            &self.recipe,
        )?;
        run.write_summary(&Summary::default()).map(|()| self.recipe)
    }

    fn head(&mut self, outputs: Option<usize>) -> Option<TaskHead> {
        let Recipe { task, data, training, .. } = &mut self.recipe;
        let (outputs, columns) = (outputs.unwrap_or_default(), serde_json::json!(data.reading.columns.score));
        let named = serde_json::from_value(columns.clone()).ok().or(columns.as_str().map(|name| vec![name.into()]));
        let labels = data.labels.clone().or(named).filter(|_| task.has_head())?;
        let problem = match task {
            Task::Regression => Problem::Regression,
            _ if outputs > 1 && training.loss == Some(Loss::BinaryCrossEntropy) => Problem::MultiLabel,
            _ => Problem::SingleLabel,
        };
        Some(TaskHead { problem, labels: data.labels.insert(labels).clone() })
    }
}
