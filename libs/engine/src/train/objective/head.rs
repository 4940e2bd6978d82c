//! Classification and regression. A row's outputs are the head's at its last token, and it is given their targets.

use anyhow::Result;
use luthier_arch::{Problem, TaskHead};
use luthier_models::Training;
use luthier_prompts::{Example, target_of};
use luthier_recipe::{Loss, Metric};
use luthier_scores::{labels, mean, numbers};
use serde_json::to_string;
use tch::{Kind, Reduction, Tensor};

use super::{Measured, Objective, Part, packing::hidden_states, table};
use crate::model::Model;

pub struct Head {
    pub head: TaskHead,
    pub loss: Loss,
}

impl Objective for Head {
    fn given(&self, example: &Example) -> Result<Vec<f64>> {
        target_of(&self.head, &example.answer)
    }

    fn measure(&self, model: &Model, pass: &[Part], training: Option<Training>) -> Tensor {
        model
            .task_outputs(&hidden_states(model, pass, training, |sequence| vec![sequence.ids.len() - 1]))
            .to_kind(Kind::Double)
    }

    fn loss(&self, outputs: &Tensor, given: &Tensor) -> Tensor {
        match self.loss {
            Loss::Mse => outputs.mse_loss(given, Reduction::Mean),
            Loss::Mae => outputs.l1_loss(given, Reduction::Mean),
            Loss::BinaryCrossEntropy => {
                outputs.binary_cross_entropy_with_logits::<Tensor>(given, None, None, Reduction::Mean)
            }
            _ => outputs.cross_entropy_loss::<Tensor>(given, None, Reduction::Mean, -100, 0.0),
        }
    }

    fn score(&self, metric: Metric, rows: &[Measured]) -> Option<f64> {
        let head = &self.head;
        let decided = || rows.iter().map(|row| head.decide(&row.outputs)).collect::<Vec<_>>();
        // The mean over labels, of those for which it is defined.
        let by_label = |values: Vec<Vec<f64>>, score: fn(&[(f64, f64)]) -> Option<f64>| {
            let pairs = |label: usize| {
                values.iter().zip(rows).map(|(values, row)| (values[label], row.given[label])).collect::<Vec<_>>()
            };
            mean((0..head.labels.len()).filter_map(|label| score(&pairs(label))))
        };
        match metric {
            Metric::Accuracy if head.problem == Problem::SingleLabel => {
                mean(decided().iter().zip(rows).map(|(decision, row)| (*decision == row.given).into()))
            }
            Metric::Accuracy => {
                by_label(decided(), |pairs| mean(pairs.iter().map(|(given, due)| (given == due).into())))
            }
            Metric::Mse => by_label(decided(), |pairs| mean(pairs.iter().map(|(given, due)| (given - due).powi(2)))),
            Metric::Mae => by_label(decided(), |pairs| mean(pairs.iter().map(|(given, due)| (given - due).abs()))),
            Metric::Pearson => by_label(decided(), numbers::pearson),
            Metric::Spearman => by_label(decided(), numbers::spearman),
            Metric::F1 if rows.len() > 1 => by_label(decided(), labels::f1),
            Metric::Auc => by_label(rows.iter().map(|row| head.activate(&row.outputs)).collect(), labels::auc),
            Metric::LogLoss => Some(
                self.loss(&table(rows.iter().map(|row| &row.outputs)), &table(rows.iter().map(|row| &row.given)))
                    .double_value(&[]),
            ),
            _ => None,
        }
    }
}

/// JSON, as scikit-learn lays it out: a row for each true label, or with several labels a row a 2 by 2 matrix for each.
pub fn confusion(head: &TaskHead, rows: &[Measured]) -> Option<String> {
    let (count, pairs) = (head.labels.len(), rows.iter().map(|row| (&row.given, head.decide(&row.outputs))));
    let counts = match head.problem {
        Problem::Regression => return None,
        Problem::SingleLabel => {
            let (mut counts, index) =
                (vec![vec![0u32; count]; count], |values: &[f64]| values.iter().position(|value| *value > 0.0));
            pairs
                .filter_map(|(due, given)| index(due).zip(index(&given)))
                .for_each(|(due, given)| counts[due][given] += 1);
            to_string(&counts)
        }
        Problem::MultiLabel => {
            let mut counts = vec![[[0; 2]; 2]; count];
            pairs.for_each(|(due, given)| {
                (0..count).for_each(|label| counts[label][due[label] as usize][given[label] as usize] += 1)
            });
            to_string(&counts)
        }
    };
    Some(format!(r#"{{"labels":{},"counts":{}}}"#, to_string(&head.labels).ok()?, counts.ok()?))
}
