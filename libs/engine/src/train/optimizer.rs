//! The trained tensors with their optimiser's state: clipping, a step, and their part of a checkpoint.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Result, ensure};
use luthier_arch::{Layout, TensorLayout};
use luthier_models::{Parameter, read_tensor};
use luthier_protocol::{Checkpoint, Failure};
use luthier_recipe::{Recipe, Training};
use luthier_tensors::{
    optimizer::{forget_gradient, total_norm},
    with_bytes,
};
use luthier_weights::{FloatType, TensorFiles, write_tensors};
use tch::Tensor;

use super::rules::{Slot, Update, first_state};

/// A tensor under the name and shape that it is stored with.
type Named<'a> = (&'a TensorLayout, &'a Tensor);

pub struct Optimizer {
    groups: Vec<Group>,
    settings: Training,
}

/// Parameters that share their settings.
struct Group {
    /// Of the scheduled rate.
    share: f64,
    decay: f64,
    slots: Vec<Slot>,
}

impl Optimizer {
    pub fn new(parameters: Vec<Parameter>, recipe: &Recipe, layout: &Layout) -> Self {
        let (settings, mut groups) = (recipe.training.clone(), BTreeMap::new());
        for parameter in parameters {
            let rates =
                settings.learning_rates.iter().filter(|(part, _)| layout.is_named(&parameter.layout.name, part));
            let (rate, is_matrix) = (rates.max_by_key(|(part, _)| part.len()), parameter.layout.shape.len() > 1);
            let group = groups.entry((rate.map(|(part, _)| part), is_matrix)).or_insert_with(|| Group {
                share: rate.map_or(1.0, |(_, rate)| rate / recipe.learning_rate()),
                decay: if is_matrix { settings.weight_decay } else { 0.0 },
                slots: Vec::new(),
            });
            group.slots.push(Slot { state: first_state(settings.optimizer, &parameter), parameter });
        }
        Self { groups: groups.into_values().collect(), settings }
    }

    pub fn gradient_norm(&self) -> f64 {
        total_norm(&self.weights().iter().map(|(_, tensor)| tensor.grad()).collect::<Vec<_>>())
    }

    /// Takes step `step`, from 1. The gradients are `scale` times too large, and `gradient_norm` is not.
    pub fn step(&self, step: usize, rate: f64, gradient_norm: f64, scale: f64) {
        let (settings, clip) = (&self.settings, self.settings.gradient_clip);
        let divisor = scale * if clip > 0.0 { ((gradient_norm + 1e-6) / clip).max(1.0) } else { 1.0 };
        for Group { share, decay, slots } in &self.groups {
            Update { settings, step, rate: rate * share, decay: *decay, divisor }.apply(slots);
        }
        self.forget_gradients();
    }

    pub fn forget_gradients(&self) {
        self.slots().for_each(|slot| forget_gradient(&slot.parameter.tensor));
    }

    pub fn weight(&self, layout: &TensorLayout) -> Option<&Tensor> {
        self.slots()
            .map(|slot| &slot.parameter)
            .find(|parameter| parameter.layout == *layout)
            .map(|parameter| &parameter.tensor)
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        let weights: Vec<_> = self.weights().iter().map(|(_, tensor)| tensor.shallow_clone()).collect();
        ensure!(total_norm(&weights).is_finite(), Failure::diverged("the weights are no longer finite"));
        for (file, tensors) in [(Checkpoint::WEIGHTS, self.weights()), (Checkpoint::OPTIMIZER, self.state())] {
            let (layouts, values): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
            let mut values = values.into_iter();
            write_tensors(&folder.join(file), &layouts, FloatType::Fp32, |_, out| {
                Ok(values.next().map_or(Ok(()), |tensor| with_bytes(tensor, |bytes| out.write_all(bytes)))?)
            })?;
        }
        Ok(())
    }

    pub fn restore(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.restore_weights(checkpoint)?;
        read_all(&checkpoint.folder.join(Checkpoint::OPTIMIZER), &self.state())
    }

    pub fn restore_weights(&self, checkpoint: &Checkpoint) -> Result<()> {
        read_all(&checkpoint.folder.join(Checkpoint::WEIGHTS), &self.weights())
    }

    fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.groups.iter().flat_map(|group| &group.slots)
    }

    fn weights(&self) -> Vec<Named<'_>> {
        self.slots().map(|slot| (&slot.parameter.layout, &slot.parameter.tensor)).collect()
    }

    fn state(&self) -> Vec<Named<'_>> {
        self.slots().flat_map(|slot| &slot.state).map(|(layout, tensor)| (layout, tensor)).collect()
    }
}

fn read_all(path: &Path, tensors: &[Named]) -> Result<()> {
    let files = TensorFiles::open(path)?;
    tensors
        .iter()
        .try_for_each(|(layout, tensor)| read_tensor(&files, layout).map(|values| tensor.detach().copy_(&values)))
}
