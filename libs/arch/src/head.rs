//! The head of a classifier or a regression: one output for each label, from the last token.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::Keys;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskHead {
    pub problem: Problem,
    pub labels: Vec<String>,
}

/// Under Transformers' names.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Problem {
    #[serde(rename = "single_label_classification")]
    SingleLabel,
    #[serde(rename = "multi_label_classification")]
    MultiLabel,
    #[serde(rename = "regression")]
    Regression,
}

impl TaskHead {
    /// A head with nothing but a size. Its labels are their numbers.
    pub fn unnamed(outputs: usize) -> Self {
        Self {
            problem: if outputs == 1 { Problem::Regression } else { Problem::SingleLabel },
            labels: (0..outputs).map(|index| index.to_string()).collect(),
        }
    }

    pub(crate) fn parse(config: Keys) -> Result<Option<Self>> {
        if !config.0["architectures"][0].as_str().is_some_and(|class| class.ends_with("ForSequenceClassification")) {
            return Ok(None);
        }
        let names: BTreeMap<usize, String> = config.or("id2label", BTreeMap::new())?;
        ensure!(names.keys().copied().eq(0..names.len()), "`id2label` must number its labels from 0");
        let usual = Self::unnamed(if names.is_empty() { config.size("num_labels", 2)? } else { names.len() });
        let is_unnamed = names.iter().all(|(index, name)| *name == format!("LABEL_{index}"));
        let labels = if is_unnamed { usual.labels } else { names.into_values().collect() };
        Ok(Some(Self { problem: config.or("problem_type", usual.problem)?, labels }))
    }

    /// Logits as probabilities. A regression's outputs stay as they are.
    pub fn activate(&self, outputs: &[f64]) -> Vec<f64> {
        let highest = outputs.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let total: f64 = outputs.iter().map(|logit| (logit - highest).exp()).sum();
        let one = |output: &f64| match self.problem {
            Problem::SingleLabel => (output - highest).exp() / total,
            Problem::MultiLabel => 1.0 / (1.0 + (-output).exp()),
            Problem::Regression => *output,
        };
        outputs.iter().map(one).collect()
    }

    /// For each label, 1 if the outputs choose it and otherwise 0. A regression's stay as they are.
    pub fn decide(&self, outputs: &[f64]) -> Vec<f64> {
        let highest = (0..outputs.len()).rev().max_by(|&a, &b| outputs[a].total_cmp(&outputs[b]));
        let one = |(index, output): (usize, &f64)| match self.problem {
            Problem::SingleLabel => (Some(index) == highest).into(),
            Problem::MultiLabel => (*output > 0.0).into(),
            Problem::Regression => *output,
        };
        outputs.iter().enumerate().map(one).collect()
    }

    /// A decision or a target, as its labels or its numbers.
    pub fn describe(&self, values: &[f64]) -> String {
        let one = |(label, value): (&String, &f64)| match self.problem {
            Problem::Regression => Some((*value as f32).to_string()),
            _ => (*value > 0.0).then(|| label.clone()),
        };
        self.labels.iter().zip(values).filter_map(one).collect::<Vec<_>>().join(", ")
    }
}
