//! The run that a checkpoint belongs to, as Lightning lays it out: RUN/checkpoints/x.ckpt, with its configs in RUN.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};
use serde_saphyr::options::NonFiniteFloatPolicy;

use super::is_package;

const CONFIGS: [&str; 3] = ["fit_config.yaml", "hparams.yaml", "config.yaml"];

pub struct RunContext {
    pub checkpoint: PathBuf,
    folder: PathBuf,
}

/// What a pattern such as `runs/**/*.ckpt` names, other than packages; a path that exists is itself.
pub fn expand(pattern: &Path) -> Result<Vec<PathBuf>> {
    if pattern.exists() {
        return Ok(vec![pattern.into()]);
    }
    let found =
        glob::glob(&pattern.to_string_lossy()).with_context(|| format!("{} is no pattern", pattern.display()))?;
    let found: Vec<_> = found.flatten().filter(|path| !is_package(path)).collect();
    ensure!(!found.is_empty(), "there is no checkpoint at {}", pattern.display());
    Ok(found)
}

impl RunContext {
    /// A checkpoint that is in no `checkpoints` folder has its configs beside it. None are sought above `root`.
    pub fn of(checkpoint: &Path, root: &Path) -> Result<Self> {
        let whole = std::path::absolute(checkpoint)?;
        // A metric's name with a slash puts a checkpoint one folder deeper.
        let run =
            whole.ancestors().skip(1).take(2).find(|folder| folder.ends_with("checkpoints")).and_then(Path::parent);
        let folder = run.filter(|run| run.starts_with(root)).or(whole.parent()).unwrap_or(root);
        Ok(Self { checkpoint: checkpoint.into(), folder: folder.into() })
    }

    pub(super) fn file_name(&self) -> String {
        self.checkpoint.file_name().unwrap_or_default().to_string_lossy().into()
    }

    pub(super) fn configs(&self) -> impl Iterator<Item = PathBuf> {
        CONFIGS.iter().map(|name| self.folder.join(name)).filter(|path| path.is_file())
    }

    fn config(&self, name: &str) -> Result<Value> {
        // JSON has no infinity, so the package's loader turns these texts back into numbers.
        let options = serde_saphyr::options! { with_snippet: false, non_finite_float_policy: NonFiniteFloatPolicy::AsString, strict_booleans: true };
        let read = |file: File| serde_saphyr::from_reader_with_options(file, options);
        File::open(self.folder.join(name))
            .map_or(Ok(Value::Null), read)
            .with_context(|| format!("cannot read its {name}"))
    }

    pub(super) fn experiment(&self) -> Result<Option<String>> {
        let config = self.config(CONFIGS[0])?;
        let name = config["name"].as_str().map(Into::into).or(config["name"].as_number().map(ToString::to_string));
        let root = config["default_root_dir"].as_str().or(config["trainer"]["default_root_dir"].as_str());
        let last = root.and_then(|root| root.split(['/', '\\']).rfind(|part| !part.trim_matches('.').is_empty()));
        Ok(name.filter(|name: &String| !name.trim().is_empty()).or(last.map(Into::into)))
    }

    /// Where its package goes: beside it, as EXPERIMENT_x.pt.
    pub fn package_path(&self) -> Result<PathBuf> {
        let stem = self.checkpoint.file_stem().unwrap_or_default().to_string_lossy();
        let experiment =
            self.experiment()?.map(|name| name.replace(|c: char| c.is_control() || "/\\".contains(c), "_"));
        let prefix = experiment.filter(|name| !stem.contains(name)).map(|name| name + "_").unwrap_or_default();
        Ok(self.checkpoint.with_file_name(format!("{prefix}{stem}.pt")))
    }

    /// The class and the arguments under `config.yaml`'s `model`.
    pub(super) fn model(&self) -> Result<(Option<String>, Value)> {
        let model = self.config(CONFIGS[2])?["model"].clone();
        let class = model["class_path"].as_str().map(Into::into);
        let groups = if class.is_some() { vec![&model["init_args"], &model["dict_kwargs"]] } else { vec![&model] };
        let arguments: Map<_, _> = groups.into_iter().filter_map(Value::as_object).flat_map(Map::clone).collect();
        Ok((class, arguments.into()))
    }
}
