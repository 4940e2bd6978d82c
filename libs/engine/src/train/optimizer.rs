//! AdamW with clipping, its learning rate, and its part of a checkpoint.

use std::{f64::consts::PI, io::Write, path::Path};

use anyhow::{Context, Result, ensure};
use luthier_arch::TensorLayout;
use luthier_models::{Parameter, read_tensor};
use luthier_protocol::{Checkpoint, Failure};
use luthier_recipe::{Recipe, Training};
use luthier_tensors::{
    optimizer::{AdamW, total_norm},
    with_bytes,
};
use luthier_weights::{FloatType, TensorFiles, write_tensors};
use tch::Tensor;

pub struct Schedule {
    pub steps: usize,
    warmup_steps: usize,
    peak: f64,
    floor: f64,
    shape: luthier_recipe::Schedule,
}

impl Schedule {
    pub fn resolve(recipe: &mut Recipe, steps_per_epoch: usize) -> Self {
        let (peak, training) = (recipe.resolve_learning_rate(), &mut recipe.training);
        let steps = training.resolve_steps(steps_per_epoch);
        Self {
            steps,
            warmup_steps: training.resolve_warmup_steps(steps),
            peak,
            floor: training.min_learning_rate,
            shape: training.schedule,
        }
    }

    /// The rate after `done` steps, as Transformers' schedules give it.
    pub fn rate(&self, done: usize) -> f64 {
        if done < self.warmup_steps {
            return self.peak * done as f64 / self.warmup_steps as f64;
        }
        let progress = (done - self.warmup_steps) as f64 / (self.steps - self.warmup_steps) as f64;
        let share = match self.shape {
            luthier_recipe::Schedule::Constant => 1.0,
            luthier_recipe::Schedule::Linear => 1.0 - progress,
            luthier_recipe::Schedule::Cosine => (1.0 + (PI * progress).cos()) / 2.0,
        };
        self.floor + (self.peak - self.floor) * share
    }
}

/// A tensor under the name and shape that it is stored with.
type Named<'a> = (&'a TensorLayout, &'a Tensor);

pub struct Optimizer {
    parameters: Vec<Parameter>,
    /// For each parameter, its first and second moment.
    moments: Vec<[(TensorLayout, Tensor); 2]>,
    settings: Training,
}

impl Optimizer {
    pub fn new(parameters: Vec<Parameter>, settings: &Training) -> Self {
        let moments = |Parameter { layout, tensor }: &Parameter| {
            ["exp_avg", "exp_avg_sq"].map(|moment| {
                (TensorLayout { name: format!("{}.{moment}", layout.name), ..layout.clone() }, tensor.zeros_like())
            })
        };
        Self { moments: parameters.iter().map(moments).collect(), parameters, settings: settings.clone() }
    }

    pub fn gradient_norm(&self) -> f64 {
        total_norm(&self.parameters.iter().map(|parameter| parameter.tensor.grad()).collect::<Vec<_>>())
    }

    /// Takes step `step`, from 1, and clears the gradients.
    pub fn step(&self, step: usize, rate: f64, gradient_norm: f64) {
        let Training { betas, epsilon, weight_decay, gradient_clip, .. } = self.settings;
        let gradient_divisor =
            if gradient_clip > 0.0 { ((gradient_norm + 1e-6) / gradient_clip).max(1.0) } else { 1.0 };
        for (is_matrix, decay) in [(true, weight_decay), (false, 0.0)] {
            let group = self
                .parameters
                .iter()
                .zip(&self.moments)
                .filter(|(parameter, _)| (parameter.layout.shape.len() > 1) == is_matrix);
            let states: Vec<_> =
                group.map(|(parameter, [(_, first), (_, second)])| [&parameter.tensor, first, second]).collect();
            AdamW { rate, betas, epsilon, decay, step, gradient_divisor }.apply(&states);
        }
    }

    pub fn write_weight(&self, layout: &TensorLayout, out: &mut dyn Write) -> Result<()> {
        write_one(&self.weights(), layout, out)
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        let weights: Vec<_> = self.parameters.iter().map(|parameter| parameter.tensor.shallow_clone()).collect();
        ensure!(total_norm(&weights).is_finite(), Failure::diverged("the weights are no longer finite"));
        for (file, tensors) in [(Checkpoint::WEIGHTS, self.weights()), (Checkpoint::OPTIMIZER, self.state())] {
            let layouts: Vec<_> = tensors.iter().map(|(layout, _)| *layout).collect();
            write_tensors(&folder.join(file), &layouts, FloatType::Fp32, |layout, out| {
                write_one(&tensors, layout, out)
            })?;
        }
        Ok(())
    }

    pub fn restore(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.restore_weights(&checkpoint.folder.join(Checkpoint::WEIGHTS))?;
        read_all(&checkpoint.folder.join(Checkpoint::OPTIMIZER), &self.state())
    }

    pub fn restore_weights(&self, file: &Path) -> Result<()> {
        read_all(file, &self.weights())
    }

    fn weights(&self) -> Vec<Named<'_>> {
        self.parameters.iter().map(|Parameter { layout, tensor }| (layout, tensor)).collect()
    }

    fn state(&self) -> Vec<Named<'_>> {
        self.moments.iter().flatten().map(|(layout, tensor)| (layout, tensor)).collect()
    }
}

fn read_all(path: &Path, tensors: &[Named]) -> Result<()> {
    let files = TensorFiles::open(path)?;
    tensors
        .iter()
        .try_for_each(|(layout, tensor)| read_tensor(&files, layout).map(|values| tensor.detach().copy_(&values)))
}

fn write_one(tensors: &[Named], layout: &TensorLayout, out: &mut dyn Write) -> Result<()> {
    let (_, tensor) = tensors
        .iter()
        .find(|(known, _)| *known == layout)
        .with_context(|| format!("`{}` was not trained", layout.name))?;
    Ok(with_bytes(tensor, |bytes| out.write_all(bytes))?)
}
