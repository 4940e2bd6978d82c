//! How a model is scored. The doc comments are the user's reference.

use std::cmp::Ordering;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Task;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Evaluation {
    /// Steps between evaluations. When absent, one epoch. The last step is always evaluated.
    #[schemars(range(min = 1))]
    pub every: Option<usize>,
    /// The same in epochs, in place of `every`.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub every_epochs: Option<f64>,
    /// What is reported beside the loss. When absent, [the task's usual ones](evaluation.md#metrics).
    pub metrics: Option<Vec<Metric>>,
    /// The metric by which `training.keep: best` and `training.patience` judge.
    pub best_by: Metric,
    /// Also evaluate the untrained model.
    pub before_training: bool,
    /// Save a checkpoint at each evaluation.
    pub checkpoint: bool,
    /// The most batches in an evaluation on the way. The final one is always complete.
    #[schemars(range(min = 1))]
    pub batches: Option<usize>,
    /// How many validation rows get a generated answer in `predictions.jsonl`, unless a metric needs them all.
    pub predictions: usize,
    /// Also estimate the training loss, without dropout, on as many rows. When absent, a new model does.
    pub train_loss: Option<bool>,
    /// For `task: text`, how many texts are sampled and logged at each evaluation. When absent, one from a new model.
    #[schemars(range(max = 100))]
    pub samples: Option<usize>,
    /// The text that samples continue. When absent, the opening of a validation row.
    #[schemars(length(min = 1))]
    pub sample_prompt: Option<String>,
    /// How BLEU cuts words. When absent, `zh` for a Chinese target, and otherwise `13a`.
    pub bleu_tokenizer: Option<BleuTokenizer>,
    /// The most tokens in an answer. When absent, 128; for `task: seq2seq`, more if the targets are long.
    #[schemars(range(min = 1))]
    pub max_new_tokens: Option<usize>,
    /// The fewest.
    pub min_new_tokens: usize,
    /// The most seconds for one batch of answers. Those that it cuts short vary from run to run.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub max_seconds: Option<f64>,
    /// The width of the beam search.
    #[schemars(range(min = 1, max = 64))]
    pub beams: usize,
    /// Above 1, tokens of the prompt and of the answer so far become less likely.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub repetition_penalty: f64,
    /// 0 takes the likeliest token.
    #[schemars(range(min = 0))]
    pub temperature: f64,
    /// Sample among this many of the likeliest tokens.
    #[schemars(range(min = 1))]
    pub top_k: Option<usize>,
    /// Sample among the likeliest tokens that together reach this probability.
    #[schemars(range(max = 1), extend("exclusiveMinimum" = 0))]
    pub top_p: Option<f64>,
    /// Texts before which an answer ends.
    #[schemars(length(max = 64), inner(length(min = 1)))]
    pub stop: Vec<String>,
    /// Have another model score each answer: see [The judge](evaluation.md#the-judge).
    pub judge: Option<Judge>,
}

impl Default for Evaluation {
    fn default() -> Self {
        Self {
            every: None,
            every_epochs: None,
            metrics: None,
            best_by: Metric::Loss,
            before_training: false,
            checkpoint: false,
            batches: None,
            predictions: 32,
            train_loss: None,
            samples: None,
            sample_prompt: None,
            bleu_tokenizer: None,
            max_new_tokens: None,
            min_new_tokens: 0,
            max_seconds: None,
            beams: 1,
            repetition_penalty: 1.0,
            temperature: 0.0,
            top_k: None,
            top_p: None,
            stop: Vec::new(),
            judge: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum BleuTokenizer {
    #[serde(rename = "13a")]
    Mteval13a,
    Intl,
    Zh,
}

impl Evaluation {
    pub const USUAL_NEW_TOKENS: usize = 128;

    pub fn metrics(&self) -> &[Metric] {
        self.metrics.as_deref().unwrap_or_default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Judge {
    /// Its name at the endpoint.
    #[schemars(length(min = 1))]
    pub model: String,
    /// `general`, `rag`, `mt_bench`, or your own text with `{prompt}`, `{target}`, `{prediction}` and any `{COLUMN}`.
    #[serde(default = "general")]
    pub template: String,
}

impl Judge {
    pub const TEMPLATES: [&str; 3] = ["general", "rag", "mt_bench"];
}

fn general() -> String {
    Judge::TEMPLATES[0].into()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    #[default]
    Loss,
    Perplexity,
    Bleu,
    Chrf,
    Rouge1,
    Rouge2,
    RougeL,
    ExactMatch,
    Judge,
    ChosenReward,
    RejectedReward,
    Margin,
    Accuracy,
    F1,
    Auc,
    LogLoss,
    Mse,
    Mae,
    Pearson,
    Spearman,
}

impl Metric {
    const OF_TEXT: [Self; 7] =
        [Self::Bleu, Self::Chrf, Self::Rouge1, Self::Rouge2, Self::RougeL, Self::ExactMatch, Self::Judge];

    /// Only a translator's need generated text.
    pub fn usual(task: Task) -> &'static [Self] {
        match task {
            Task::Chat | Task::Text => &[Self::Loss, Self::Perplexity],
            Task::Seq2seq => &[Self::Loss, Self::Perplexity, Self::Bleu, Self::Chrf],
            Task::Preference => {
                &[Self::Loss, Self::Accuracy, Self::Margin, Self::ChosenReward, Self::RejectedReward, Self::Perplexity]
            }
            Task::Classification => &[Self::Loss, Self::Accuracy, Self::F1, Self::Auc, Self::LogLoss],
            Task::Regression => &[Self::Loss, Self::Mse, Self::Mae, Self::Pearson, Self::Spearman],
        }
    }

    pub fn all(task: Task) -> Vec<Self> {
        let usual = Self::usual(task);
        usual
            .iter()
            .chain(Self::OF_TEXT.iter().filter(|metric| !task.has_head() && !usual.contains(metric)))
            .copied()
            .collect()
    }

    pub fn needs_text(self) -> bool {
        Self::OF_TEXT.contains(&self)
    }

    /// The better score comes first, and a missing one last.
    pub fn compare(self, left: Option<f64>, right: Option<f64>) -> Ordering {
        let falling = [Self::Loss, Self::Perplexity, Self::LogLoss, Self::Mse, Self::Mae, Self::RejectedReward];
        let cost = |score: Option<f64>| {
            score.map_or(f64::INFINITY, |score| if falling.contains(&self) { score } else { -score })
        };
        cost(left).total_cmp(&cost(right))
    }
}

/// A recipe that scores `model` as `trained` scored it, on all of `data` or else on the same validation rows.
/// `changes` are for the caller to apply; here they only drop the settings of a task or a loss that they replace.
pub fn evaluation_recipe(trained: &Value, model: &str, data: Option<Value>, changes: &[String]) -> Value {
    let only = |section: &Value, is_kept: &dyn Fn(&str) -> bool| -> Value {
        let entries = section.as_object().into_iter().flatten().filter(|(key, _)| is_kept(key));
        entries.map(|(key, value)| (key.clone(), value.clone())).collect()
    };
    let mut recipe = only(trained, &|key| ["task", "data", "preference", "resources"].contains(&key));
    recipe["model"] = model.into();
    recipe["training"] = only(&trained["training"], &|key| ["seed", "loss", "precision"].contains(&key));
    recipe["training"]["epochs"] = json!(0);
    let during_training = [
        "every",
        "every_epochs",
        "best_by",
        "before_training",
        "checkpoint",
        "batches",
        "train_loss",
        "samples",
        "sample_prompt",
    ];
    recipe["evaluation"] = only(&trained["evaluation"], &|key| !during_training.contains(&key));
    let mut changed = recipe.clone();
    changes.iter().for_each(|assignment| drop(crate::set(&mut changed, assignment)));
    let is_other_task = changed["task"] != recipe["task"];
    if is_other_task || changed["training"]["loss"] != recipe["training"]["loss"] {
        (recipe["preference"], recipe["training"]["loss"]) = (json!({}), Value::Null);
    }
    if is_other_task {
        let of_task = ["columns", "labels", "learn", "trees", "prefix"];
        (recipe["evaluation"], recipe["data"]) = (json!({}), only(&recipe["data"], &|key| !of_task.contains(&key)));
    }
    // What followed from the languages or the metrics goes with them.
    let [is_other_source, is_other_target] =
        ["source_language", "target_language"].map(|key| changed["data"][key] != trained["data"][key]);
    if is_other_source || is_other_target {
        recipe["data"] = only(&recipe["data"], &|key| key != "prefix");
    }
    if is_other_target
        || changed["evaluation"]["metrics"].as_array().is_some_and(|metrics| !metrics.contains(&json!("bleu")))
    {
        recipe["evaluation"] = only(&recipe["evaluation"], &|key| key != "bleu_tokenizer");
    }
    if let Some(data) = data {
        let choices_of_rows = ["limit", "validation_limit", "sample", "validation_sample", "train_on_validation"];
        recipe["data"] = only(&recipe["data"], &|key| !choices_of_rows.contains(&key));
        (recipe["data"]["train"], recipe["data"]["validation"]) = (data.clone(), data);
    }
    recipe
}
