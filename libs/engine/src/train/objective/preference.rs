//! Preference losses. A row's outputs are the log-probabilities of its rejected and its chosen answer. It is given
//! their lengths, and then the starting model's outputs.

use anyhow::Result;
use luthier_models::Training;
use luthier_prompts::Example;
use luthier_recipe::{Loss, Metric, Recipe, Reduction};
use luthier_scores::mean;
use tch::Tensor;

use super::{Measured, Objective, Part, next_token::sequence_losses, perplexity};
use crate::model::Model;

const REJECTED: usize = 0;
const CHOSEN: usize = 1;

pub struct Preference {
    loss: Loss,
    beta: f64,
    margin: f64,
    likelihood_weight: f64,
    is_mean: bool,
}

impl Preference {
    pub fn of(recipe: &Recipe) -> Self {
        let settings = &recipe.preference;
        let [beta, margin, likelihood_weight] =
            [settings.beta, settings.margin, settings.likelihood_weight].map(Option::unwrap_or_default);
        Self {
            loss: recipe.loss(),
            beta,
            margin,
            likelihood_weight,
            is_mean: settings.log_probability == Some(Reduction::Mean),
        }
    }
}

impl Objective for Preference {
    fn given(&self, example: &Example) -> Result<Vec<f64>> {
        Ok(example.sequences.iter().map(|side| side.learned_count() as f64).chain([0.0; 2]).collect())
    }

    fn keeps_rows_whole(&self) -> bool {
        true
    }

    fn couples_rows(&self) -> bool {
        self.loss == Loss::KtoPair
    }

    fn measure(&self, model: &Model, pass: &[Part], training: Option<Training>) -> Tensor {
        sequence_losses(model, pass, training, None).neg()
    }

    fn loss(&self, outputs: &Tensor, given: &Tensor) -> Tensor {
        let (lengths, beta) = (given.narrow(1, 0, 2), self.beta);
        let side = |both: &Tensor, side: usize| both.select(1, side as i64);
        let gains = outputs - given.narrow(1, 2, 2);
        let gains = if self.is_mean { gains / &lengths } else { gains };
        let (rejected, chosen) = (side(&gains, REJECTED), side(&gains, CHOSEN));
        let lead = &chosen - &rejected;
        let losses = match self.loss {
            Loss::Hinge => (1.0f64 - lead * beta).relu(),
            Loss::Ipo => (lead - 0.5 / beta).square(),
            Loss::KtoPair => {
                let [rejected_drift, chosen_drift] = [&rejected, &chosen].map(|gains| gains.mean(None).clamp_min(0.0));
                (Tensor::cat(&[rejected_drift - chosen, rejected - chosen_drift], 0) * beta).sigmoid()
            }
            Loss::Orpo => {
                let against = |log_probability: Tensor| log_probability.clamp_max(-1e-12).expm1().neg().log();
                (lead - against(chosen) + against(rejected)).log_sigmoid() * -beta
            }
            _ => (lead * beta - self.margin).log_sigmoid().neg(),
        };
        losses.mean(None) - side(outputs, CHOSEN).sum(None) / side(&lengths, CHOSEN).sum(None) * self.likelihood_weight
    }

    fn score(&self, metric: Metric, rows: &[Measured]) -> Option<f64> {
        let reward = |Measured { outputs, given }: &Measured, side: usize| {
            self.beta * (outputs[side] - given[2 + side]) / if self.is_mean { given[side] } else { 1.0 }
        };
        let margins = rows.iter().map(|row| reward(row, CHOSEN) - reward(row, REJECTED));
        match metric {
            Metric::ChosenReward => mean(rows.iter().map(|row| reward(row, CHOSEN))),
            Metric::RejectedReward => mean(rows.iter().map(|row| reward(row, REJECTED))),
            Metric::Margin => mean(margins),
            Metric::Accuracy => mean(margins.map(|margin| (margin > 0.0).into())),
            Metric::Perplexity => Some(perplexity(
                rows.iter().map(|row| -row.outputs[CHOSEN]).sum(),
                rows.iter().map(|row| row.given[CHOSEN]).sum(),
            )),
            _ => None,
        }
    }

    fn step_metrics(&self) -> &'static [Metric] {
        &[Metric::ChosenReward, Metric::RejectedReward, Metric::Margin, Metric::Accuracy]
    }
}
