//! The learning rate of each step.

use std::f64::consts::PI;

use luthier_recipe::{Recipe, Schedule as Shape, Training};

pub struct Schedule {
    pub steps: usize,
    pub peak: f64,
    settings: Training,
}

impl Schedule {
    pub fn resolve(recipe: &mut Recipe, rows: usize) -> Self {
        Self { steps: recipe.resolve_steps(rows), peak: recipe.learning_rate(), settings: recipe.training.clone() }
    }

    /// The rate after `done` steps, as Transformers' schedules give it.
    pub fn rate(&self, done: usize) -> f64 {
        let Training { warmup_steps, schedule, power, cycles, min_learning_rate: end, learning_rate_floor, .. } =
            self.settings;
        let warmup = warmup_steps.unwrap_or_default();
        if done < warmup {
            return self.peak * done as f64 / warmup as f64;
        }
        let (passed, length) =
            ((done - warmup) as f64, self.settings.decay_steps.unwrap_or(self.steps).saturating_sub(warmup) as f64);
        let share = match schedule {
            Shape::Constant => 1.0,
            _ if passed >= length => 0.0,
            Shape::Linear | Shape::Polynomial => (1.0 - passed / length).powf(power.unwrap_or(1.0)),
            Shape::Cosine | Shape::CosineWithRestarts => {
                (1.0 + (PI * (passed * cycles.unwrap_or(1) as f64 / length).fract()).cos()) / 2.0
            }
        };
        (end + (self.peak - end) * share).max(self.peak * learning_rate_floor)
    }
}
