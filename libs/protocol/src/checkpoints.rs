//! The `checkpoints/` folder: `step-N/`, each with tensor files and a `state.json` that holds their checksums.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use luthier_arch::read_json;
use luthier_recipe::Precision;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::atomic;

const STATE_FILE: &str = "state.json";

/// All that a run has counted so far. Data order and dropout follow from `step`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub step: usize,
    pub tokens: u64,
    pub first_loss: Option<f64>,
    pub loss_sum: f64,
    /// Tokens and seconds of the steps that count towards the speed.
    pub timed_tokens: u64,
    pub timed_seconds: f64,
    pub seconds: f64,
    pub latest: Option<Evaluated>,
    pub best: Option<Evaluated>,
    /// Evaluations since the best one.
    pub disappointments: usize,
    /// In fp16: the factor on the loss, as a power of two, and the step at which that last changed.
    pub loss_scale: Option<(i32, usize)>,
    /// The length of `events.jsonl` at this step.
    pub events_bytes: u64,
    #[serde(default)]
    pub emissions: crate::Emissions,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Evaluated {
    pub step: usize,
    /// By `evaluation.best_by`, where that could be had.
    pub score: Option<f64>,
}

/// What must stay the same for a resumed run to be byte-identical.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Environment {
    pub build: String,
    pub device: String,
    pub cpu: String,
    pub threads: usize,
    pub precision: Precision,
    pub fused_kernels: bool,
    pub recompute: bool,
    pub pass_tokens: usize,
    pub pass_rows: Option<usize>,
}

impl Environment {
    /// How closely a run that resumes here follows one that went on in `earlier`.
    pub fn likeness_to(&self, earlier: &Self) -> String {
        let (now, earlier) = (json!(self), json!(earlier));
        let changed = now.as_object().into_iter().flatten().filter(|(key, value)| earlier[key] != **value);
        let changes: Vec<_> = changed.map(|(key, value)| format!("{key} was {}, now {value}", earlier[key])).collect();
        match (changes.is_empty(), self.device == "cpu") {
            (true, true) => "exactly".into(),
            (true, false) => "within rounding, as always on a GPU".into(),
            (false, _) => format!("within rounding: {}", changes.join("; ")),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    #[serde(skip)]
    pub folder: PathBuf,
    pub progress: Progress,
    pub environment: Environment,
    /// BLAKE3, by file name.
    checksums: BTreeMap<String, String>,
}

impl Checkpoint {
    pub const WEIGHTS: &str = "weights.safetensors";
    pub const OPTIMIZER: &str = "optimizer.safetensors";
    const FILES: [&str; 2] = [Self::WEIGHTS, Self::OPTIMIZER];
}

pub struct Checkpoints(pub(crate) PathBuf);

impl Checkpoints {
    fn name(step: usize) -> String {
        format!("step-{step:06}")
    }

    /// A checkpoint's file, as a path within the run folder.
    pub fn path_of(step: usize, file: &str) -> String {
        format!("checkpoints/{}/{file}", Self::name(step))
    }

    /// The step of the checkpoint that a path within the run folder belongs to.
    pub fn step_of(path: &str) -> Option<usize> {
        path.strip_prefix("checkpoints/step-")?.split_once('/')?.0.parse().ok()
    }

    /// The saved steps, oldest first.
    pub fn steps(&self) -> Vec<usize> {
        let names = fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let numbered = names.filter_map(|name| name.to_str()?.strip_prefix("step-")?.parse().ok());
        let mut steps: Vec<_> = numbered.filter(|&step| self.folder(step).is_dir()).collect();
        steps.sort_unstable();
        steps.dedup();
        steps
    }

    pub fn folder(&self, step: usize) -> PathBuf {
        self.0.join(Self::name(step))
    }

    /// `write_tensors` puts [`Checkpoint::WEIGHTS`] and [`Checkpoint::OPTIMIZER`] in the folder that it is given.
    pub fn save(
        &self,
        progress: &Progress,
        environment: &Environment,
        write_tensors: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let folder = self.folder(progress.step);
        let write_state = |folder: &Path, checksums| {
            let state = Checkpoint {
                folder: folder.into(),
                progress: progress.clone(),
                environment: environment.clone(),
                checksums,
            };
            atomic::write_json(&folder.join(STATE_FILE), &state)
        };
        if folder.exists() {
            // The same weights, evaluated since they were saved.
            return write_state(&folder, read_json::<Checkpoint>(&folder.join(STATE_FILE))?.checksums);
        }
        atomic::write_folder(&folder, |aside| {
            write_tensors(aside)?;
            let sums = Checkpoint::FILES.map(|file| Ok((file.into(), checksum(&aside.join(file))?)));
            write_state(aside, sums.into_iter().collect::<Result<_>>()?)
        })
    }

    /// Checks these of its files against their checksums.
    pub fn open(&self, step: usize, files: &[&str]) -> Result<Checkpoint> {
        let folder = self.folder(step);
        let checkpoint: Checkpoint = read_json(&folder.join(STATE_FILE))?;
        for &file in files {
            let path = folder.join(file);
            ensure!(
                checkpoint.checksums.get(file) == Some(&checksum(&path)?),
                "{} does not match its checksum",
                path.display()
            );
        }
        Ok(Checkpoint { folder, ..checkpoint })
    }

    /// The newest whole checkpoint. Damaged newer ones are renamed, never deleted, and reported to `on_damage`.
    pub fn newest(&self, mut on_damage: impl FnMut(String)) -> Result<Option<Checkpoint>> {
        atomic::discard_partials(&self.0);
        for step in self.steps().into_iter().rev() {
            let error = match self.open(step, &Checkpoint::FILES) {
                Ok(checkpoint) => return Ok(Some(checkpoint)),
                Err(error) if is_damage(&error) => error,
                Err(error) => return Err(error),
            };
            let mut names = (1..).map(|count| self.0.join(format!("damaged-{count}-step-{step:06}")));
            let aside = names.find(|name| !name.exists()).unwrap_or_default();
            fs::rename(self.folder(step), &aside)
                .with_context(|| format!("cannot set {} aside", self.folder(step).display()))?;
            on_damage(format!(
                "the checkpoint of step {step} is damaged, and was moved to {}: {error:#}",
                aside.display()
            ));
        }
        Ok(None)
    }

    /// Keeps the `count` highest steps, and `best`.
    pub fn prune(&self, count: usize, best: Option<usize>) -> Result<()> {
        let older = self.steps().into_iter().rev().skip(count.max(1));
        older.filter(|&step| Some(step) != best).try_for_each(|step| atomic::remove_folder(&self.folder(step)))
    }
}

/// A passing read error, or a state that this build cannot follow, is no reason to give up a checkpoint.
fn is_damage(error: &anyhow::Error) -> bool {
    let is_missing = error.downcast_ref::<io::Error>().map(|error| error.kind() == io::ErrorKind::NotFound);
    is_missing.unwrap_or_else(|| error.downcast_ref::<serde_json::Error>().is_none_or(|error| !error.is_data()))
}

fn checksum(path: &Path) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    fs::File::open(path)
        .and_then(|file| hasher.update_reader(file).map(drop))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(hasher.finalize().to_string())
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    fn save(checkpoints: &Checkpoints, step: usize, finish: bool) -> Result<()> {
        let environment = Environment {
            build: String::new(),
            device: "cpu".into(),
            cpu: String::new(),
            threads: 1,
            precision: Precision::Fp32,
            fused_kernels: true,
            recompute: false,
            pass_tokens: 1,
            pass_rows: None,
        };
        checkpoints.save(&Progress { step, ..Progress::default() }, &environment, |folder| {
            fs::write(folder.join(Checkpoint::WEIGHTS), "weights")?;
            if !finish {
                bail!("no space left");
            }
            Ok(fs::write(folder.join(Checkpoint::OPTIMIZER), "moments")?)
        })
    }

    #[test]
    fn pruning_orders_by_step_and_keeps_the_best_and_the_newest() {
        let root = tempfile::tempdir().unwrap();
        let checkpoints = Checkpoints(root.path().join("./out/"));
        for step in [1_000_000, 10000, 9900, 999_999, 5] {
            save(&checkpoints, step, true).unwrap();
        }
        checkpoints.prune(1, Some(9900)).unwrap();
        assert_eq!(checkpoints.steps(), [9900, 1_000_000]);
    }

    #[test]
    fn a_failed_or_damaged_save_falls_back_to_the_last_whole_one() {
        let root = tempfile::tempdir().unwrap();
        let checkpoints = Checkpoints(root.path().into());
        (1..=3).for_each(|step| save(&checkpoints, step, true).unwrap());
        assert!(save(&checkpoints, 4, false).is_err());
        fs::remove_file(checkpoints.folder(3).join(STATE_FILE)).unwrap();
        fs::write(checkpoints.folder(2).join(Checkpoint::WEIGHTS), "weighty").unwrap();
        let mut reports = Vec::new();
        assert_eq!(checkpoints.newest(|report| reports.push(report)).unwrap().unwrap().progress.step, 1);
        assert_eq!((reports.len(), checkpoints.steps()), (2, vec![1]));

        fs::write(checkpoints.folder(1).join(STATE_FILE), "{}").unwrap();
        assert!(checkpoints.newest(drop).is_err() && checkpoints.steps() == [1]);
    }
}
