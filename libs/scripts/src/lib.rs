//! An experiment as a Python script or a notebook, which does the same training with Transformers and Accelerate.
//! Its rows, tokenizer and any new model go in a folder beside it.

mod program;
mod rows;
mod settings;

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use luthier_prompts::Preparation;
use luthier_protocol::{ModelFolders, atomic};
use luthier_weights::{AdapterConfig, BaseModel, FloatType, Plan};

use crate::settings::Experiment;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Script,
    Notebook,
}

pub struct Export<'a> {
    pub preparation: Preparation<'a>,
    /// The recipe's model, or the tokenizer that a new one names.
    pub found: Option<&'a ModelFolders>,
    /// What the script calls the base model, and any adapter that it starts from.
    pub names: (&'a str, Option<&'a str>),
    pub form: Form,
    /// The most parameters of a model with random weights, which are written out.
    pub most_parameters: usize,
    pub most_tokens: u64,
}

pub struct Written {
    /// Where the script departs from the experiment.
    pub differences: Vec<String>,
    /// About its data.
    pub warnings: Vec<String>,
    /// As a run's manifest has it.
    pub data_hash: String,
}

impl Export<'_> {
    /// Writes `path`, and beside it the folder that is named after it.
    pub fn write(&self, path: &Path) -> Result<Written> {
        let stem = path.file_stem().context("the output needs a file's name")?.to_string_lossy();
        let files = path.with_file_name(format!("{stem}_files"));
        for taken in [path, &files] {
            ensure!(!taken.exists(), "{} already exists; remove it or choose another --output", taken.display());
        }
        let (folders, _held) = self.preparation.model(self.found)?;
        let mut recipe = self.preparation.recipe.clone();
        let mut fresh =
            recipe.is_fresh().then(|| BaseModel::for_recipe(&folders, &recipe)).transpose()?.map(|(base, _)| base);
        let (stored, start) = AdapterConfig::model_config(&folders)?;
        let mut config = fresh.as_ref().map_or(&stored, |base| &base.config).clone();
        let mut dataset = self.preparation.run(&folders, &config)?;
        ensure!(
            dataset.tokens <= self.most_tokens,
            "data of more than {} tokens is too large to send; use `luthier export`",
            self.most_tokens
        );
        (config.task_head, config.vocabulary) = (dataset.settle(&mut recipe, &config)?, dataset.labelling.vocabulary);
        if let Some(base) = &mut fresh {
            base.reshape(config.vocabulary, config.task_head.clone())?;
            base.randomise(&recipe);
            let (parameters, most) =
                (base.layout.tensors().iter().map(|tensor| tensor.elements()).sum::<usize>(), self.most_parameters);
            ensure!(
                parameters <= most,
                "a new model of more than {most} parameters is too large to send; use `luthier export`"
            );
        }
        let plan = Plan::new(&mut recipe, &config, start.as_ref(), &Default::default())?;
        let steps = recipe.resolve_steps(dataset.train.count());
        let experiment =
            Experiment { recipe: &recipe, stored: &stored, config: &config, plan: &plan, dataset: &dataset, steps };

        atomic::write_folder(&files, |folder| {
            rows::write(&folder.join("train.jsonl"), Some(&dataset.train), &experiment)?;
            rows::write(&folder.join("validation.jsonl"), dataset.validation.as_ref(), &experiment)?;
            let model = folder.join("model");
            fs::create_dir(&model)?;
            dataset.format.save(&model, &config)?;
            fresh.iter().try_for_each(|base| {
                base.save_with(&model, FloatType::Fp32, |tensor, out| base.write_values(tensor, FloatType::Fp32, out))
            })
        })?;
        let (settings, differences) = (experiment.settings(&stem, self.names), experiment.differences());
        atomic::write_file(path, program::assemble(&recipe, &settings, &differences, self.form).as_bytes())?;
        Ok(Written { differences, warnings: dataset.warnings, data_hash: dataset.hash })
    }
}
