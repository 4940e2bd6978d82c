//! Grid and random search over any of a recipe's keys.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{Metric, from_value, set};

const MOST_RUNS: usize = 200;
const MOST_KEYS: usize = 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sweep {
    /// For each key, a list of values or a range.
    pub vary: BTreeMap<String, Value>,
    /// How many combinations to draw at random. When absent, the whole grid is run.
    pub runs: Option<usize>,
    pub metric: Metric,
    pub seed: u64,
}

pub struct Variant {
    pub values: BTreeMap<String, Value>,
    pub recipe: Value,
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
enum Choices {
    List(Vec<Value>),
    Range {
        min: serde_json::Number,
        max: serde_json::Number,
        #[serde(default)]
        log: bool,
    },
}

impl Sweep {
    /// One checked recipe for each run. `finish` may adjust each before it is checked.
    pub fn variants(&self, recipe: &Value, finish: impl Fn(Value) -> Result<Value>) -> Result<Vec<Variant>> {
        if let Some(key) = self.vary.keys().find(|key| redefines(key, self.metric, &recipe["task"])) {
            bail!(
                "{key} changes what `{}` means, so that cannot rank the runs; choose a metric of the predictions, such as chrf or mae",
                self.metric
            );
        }
        let variant = |combination: Vec<Value>| {
            let values: BTreeMap<_, _> = self.vary.keys().cloned().zip(combination).collect();
            let assignments: Vec<_> = values.iter().map(|(key, value)| format!("{key}={value}")).collect();
            let make = || {
                let mut recipe = recipe.clone();
                assignments.iter().try_for_each(|assignment| set(&mut recipe, assignment))?;
                let checked = from_value(recipe.clone())?;
                ensure!(
                    checked.data.validation.get().is_some(),
                    "data.validation: a sweep needs rows to rank its runs by"
                );
                if !checked.evaluation.metrics().contains(&self.metric) {
                    recipe["evaluation"]["metrics"] = json!([checked.evaluation.metrics(), &[self.metric]].concat());
                }
                let name = checked.name.map(|name| format!("{name:.80} ")).unwrap_or_default() + &assignments.join(" ");
                recipe["name"] = format!("{name:.200}").into();
                finish(recipe).and_then(|recipe| from_value(recipe.clone()).map(|_| recipe))
            };
            Ok(Variant { recipe: make().with_context(|| format!("with {}", assignments.join(" ")))?, values })
        };
        self.combinations()?.into_iter().map(variant).collect()
    }

    fn combinations(&self) -> Result<Vec<Vec<Value>>> {
        ensure!((1..=MOST_KEYS).contains(&self.vary.len()), "expected 1 to {MOST_KEYS} keys to vary");
        let parse = |(key, choices): (&String, &Value)| Choices::parse(choices).context(key.clone());
        let choices = self.vary.iter().map(parse).collect::<Result<Vec<_>>>()?;
        let Some(runs) = self.runs else { return grid(&choices) };
        ensure!((1..=MOST_RUNS).contains(&runs), "expected 1 to {MOST_RUNS} runs");
        let draw = |attempt: usize| -> Vec<Value> {
            let uniform = |key: &String| {
                xxh3_64_with_seed(format!("{attempt} {key}").as_bytes(), self.seed) as f64 / 2f64.powi(64)
            };
            self.vary.keys().zip(&choices).map(|(key, choices)| choices.at(uniform(key))).collect()
        };
        // There may be fewer combinations than runs.
        let mut seen = HashSet::new();
        Ok((0..50 * runs).map(draw).filter(|values| seen.insert(json!(values).to_string())).take(runs).collect())
    }
}

/// Whether the same model would get another score when `key` changes.
fn redefines(key: &str, metric: Metric, task: &Value) -> bool {
    let is_reward = task == "preference" && metric != Metric::Perplexity && !metric.needs_text();
    let counts_tokens = task != "classification" && task != "regression" && !metric.needs_text();
    match key {
        "task" | "training.loss" => metric == Metric::Loss || is_reward,
        "data.learn" | "data.max_length" => counts_tokens,
        _ => key.starts_with("preference") && is_reward && metric != Metric::Accuracy,
    }
}

/// A short name for a text, the same in every release.
pub fn fingerprint(text: &str) -> String {
    format!("{:016x}", xxh3_64_with_seed(text.as_bytes(), 0))
}

fn grid(choices: &[Choices]) -> Result<Vec<Vec<Value>>> {
    choices.iter().try_fold(vec![Vec::new()], |partial: Vec<Vec<Value>>, choices| {
        let Choices::List(values) = choices else { bail!("a range needs a number of runs to draw") };
        ensure!(
            partial.len() * values.len() <= MOST_RUNS,
            "the grid has more than {MOST_RUNS} runs; give a number of runs to draw"
        );
        let extended = |start: &Vec<Value>| {
            values.iter().map(|value| [&start[..], std::slice::from_ref(value)].concat()).collect::<Vec<_>>()
        };
        Ok(partial.iter().flat_map(extended).collect())
    })
}

impl Choices {
    fn parse(value: &Value) -> Result<Self> {
        let is_fit = |choices: &Self| match choices {
            Self::List(values) => !values.is_empty(),
            Self::Range { min, max, log } => min.as_f64() < max.as_f64() && (!log || min.as_f64() > Some(0.0)),
        };
        let choices = Self::deserialize(value).ok().filter(is_fit);
        choices.context("expected a list of values, or a range such as {min: 1e-5, max: 1e-3, log: true}")
    }

    /// `share` is from 0 to 1. A range between whole numbers gives whole numbers, and any other three digits.
    fn at(&self, share: f64) -> Value {
        match self {
            Self::List(values) => values[((share * values.len() as f64) as usize).min(values.len() - 1)].clone(),
            Self::Range { min, max, log } => {
                let is_whole = !min.is_f64() && !max.is_f64();
                let [low, high] = [min, max].map(|end| end.as_f64().unwrap_or_default());
                let end = high + f64::from(is_whole);
                let value = if *log { low * (end / low).powf(share) } else { low + (end - low) * share };
                let rounded = || format!("{value:.2e}").parse().unwrap_or(value).clamp(low, high);
                if is_whole { json!(value.floor().min(high) as i64) } else { json!(rounded()) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(vary: Value, runs: Option<usize>) -> Result<Vec<Value>> {
        let sweep = Sweep { vary: serde_json::from_value(vary)?, runs, metric: Metric::Bleu, seed: 1 };
        let variants = sweep.variants(&json!({"task": "chat", "model": "a/b", "data": {"train": "c"}}), Ok)?;
        assert!(variants.iter().all(|variant| variant.recipe["evaluation"]["metrics"][2] == "bleu"));
        Ok(variants.into_iter().map(|variant| variant.values.into_values().collect()).collect())
    }

    #[test]
    fn a_grid_has_every_combination_and_a_random_search_no_repeats() {
        let vary = json!({"lora.rank": [2, 4], "training.schedule": ["linear", "cosine"]});
        assert_eq!(
            json!(values(vary.clone(), None).unwrap()),
            json!([[2, "linear"], [2, "cosine"], [4, "linear"], [4, "cosine"]])
        );
        assert_eq!([3, 9].map(|runs| values(vary.clone(), Some(runs)).unwrap().len()), [3, 4]);
    }

    #[test]
    fn ranges_are_spread_evenly_or_by_their_logarithm() {
        let vary = json!({"lora.rank": {"min": 1, "max": 2}, "training.learning_rate": {"min": 1e-6, "max": 1e-2, "log": true}});
        let drawn = values(vary.clone(), Some(200)).unwrap();
        let low_ranks = drawn.iter().filter(|values| values[0] == 1).count();
        let low_rates = drawn.iter().filter(|values| values[1].as_f64() < Some(1e-4)).count();
        assert!((80..120).contains(&low_ranks) && (80..120).contains(&low_rates), "{low_ranks} {low_rates}");
        assert!(values(vary, None).is_err());
    }

    #[test]
    fn losses_of_different_scales_are_not_ranked() {
        let sweep = Sweep {
            vary: [("preference.beta".into(), json!([0.1, 1]))].into(),
            runs: None,
            metric: Metric::Loss,
            seed: 0,
        };
        assert!(
            sweep
                .variants(&json!({"task": "preference"}), Ok)
                .is_err_and(|error| error.to_string().contains("changes what `loss` means"))
        );
    }

    #[test]
    fn one_bad_value_refuses_the_sweep() {
        let message = format!("{:#}", values(json!({"lora.rank": [4, 0]}), None).unwrap_err());
        assert!(message.starts_with("with lora.rank=0: lora.rank: expected"), "{message}");
    }
}
