//! Settings that cannot go together, or that would have no effect.

use std::{collections::HashSet, fmt::Display};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{
    Architecture, Evaluation, Judge, Keep, Loss, Metric, NewModel, Optimizer, Recipe, Reduction, Schedule, Task,
};

/// Two ways to say one thing.
pub const RIVALS: [[&str; 2]; 3] = [
    ["training.epochs", "training.steps"],
    ["training.warmup_steps", "training.warmup_epochs"],
    ["evaluation.every", "evaluation.every_epochs"],
];

pub fn check(recipe: &Recipe) -> Result<()> {
    let plain: Recipe = serde_json::from_value(json!({"task": "chat", "model": "", "data": {"train": ""}}))?;
    let (given, plain) = (json!(recipe), json!(plain));
    let at = |document: &Value, key: &str| key.split('.').fold(document, |section, name| &section[name]).clone();
    let is_set = |key: &str| at(&given, key) != at(&plain, key);

    let mut problems = Vec::new();
    for [one, other] in RIVALS.into_iter().filter(|pair| pair.iter().all(|key| is_set(key))) {
        problems.push(format!("{one}: give it or {other}, not both"));
    }
    for (keys, is_met, need) in needs(recipe) {
        problems.extend(keys.split(' ').filter(|key| !is_met && is_set(key)).map(|key| format!("{key} needs {need}")));
    }
    let new_model = recipe.model.described().into_iter().flat_map(|model| new_model_rules(recipe, model));
    problems.extend(rules(recipe).into_iter().chain(new_model).filter(|(holds, _)| !holds).map(|(_, problem)| problem));
    ensure!(problems.is_empty(), "{}", problems.join("\n  "));
    Ok(())
}

/// Keys, whether they can take effect, and what that takes.
fn needs(
    Recipe { task, model, data, lora, training, evaluation, .. }: &Recipe,
) -> Vec<(&'static str, bool, &'static str)> {
    let (is_conversation, optimizer) = ([Task::Chat, Task::Preference].contains(task), training.optimizer);
    vec![
        (
            "training.patience data.validation_limit data.validation_sample data.train_on_validation evaluation.every \
             evaluation.every_epochs evaluation.batches evaluation.before_training evaluation.checkpoint evaluation.best_by \
             evaluation.judge evaluation.train_loss evaluation.samples evaluation.sample_prompt",
            data.validation.get().is_some(),
            "rows, but data.validation is `none`",
        ),
        ("training.freeze", lora.get().is_none(), "`lora: none`; LoRA freezes all that lora.unfreeze does not name"),
        (
            "pretrained",
            lora.get().is_none(),
            "`lora: none` to be false, since LoRA would leave the random weights frozen",
        ),
        (
            "training.min_learning_rate training.learning_rate_floor training.decay_steps",
            training.schedule != Schedule::Constant,
            "a schedule that falls",
        ),
        ("training.power", training.schedule == Schedule::Polynomial, "`schedule: polynomial`"),
        ("training.cycles", training.schedule == Schedule::CosineWithRestarts, "`schedule: cosine_with_restarts`"),
        ("training.betas", optimizer.is_adam(), "the optimizer `adamw`, `adam` or `adamw_8bit`"),
        ("training.momentum", optimizer.has_momentum(), "the optimizer `sgd` or `rmsprop`"),
        ("training.epsilon", optimizer != Optimizer::Sgd, "another optimizer than `sgd`"),
        (
            "preference.beta preference.likelihood_weight preference.log_probability",
            *task == Task::Preference,
            "`task: preference`",
        ),
        ("preference.margin", training.loss == Some(Loss::Simpo), "`training.loss: simpo`"),
        ("data.prefix", *task == Task::Seq2seq, "`task: seq2seq`"),
        (
            "data.markers data.added_tokens data.system_prompt",
            *task != Task::Seq2seq,
            "another task than `seq2seq`; data.prefix puts text before each source",
        ),
        ("data.markers data.system_prompt", model.name().is_some(), "a model that exists"),
        ("training.dropout", model.name().is_some(), "a model that exists; a new one has model.dropout"),
        ("evaluation.train_loss", *task != Task::Preference, "another task than `preference`"),
        ("evaluation.samples", *task == Task::Text, "`task: text`"),
        (
            "evaluation.sample_prompt",
            evaluation.samples.unwrap_or(model.described().is_some().into()) > 0,
            "evaluation.samples above 0",
        ),
        (
            "evaluation.bleu_tokenizer",
            evaluation.best_by == Metric::Bleu
                || evaluation.metrics.as_deref().unwrap_or(Metric::usual(*task)).contains(&Metric::Bleu),
            "`bleu` among evaluation.metrics",
        ),
        ("data.learn", *task == Task::Chat, "`task: chat`"),
        ("data.labels", task.has_head(), "`task: classification` or `task: regression`"),
        (
            "data.trees augmentation.skip_parent augmentation.random_parent",
            is_conversation,
            "`task: chat` or `task: preference`",
        ),
        (
            "data.system_prompt",
            !task.has_head() || data.markers.is_some(),
            "data.markers, in a task without conversations",
        ),
        ("evaluation.top_k evaluation.top_p", evaluation.temperature > 0.0, "evaluation.temperature above 0"),
        (
            "evaluation.min_new_tokens evaluation.max_seconds evaluation.beams evaluation.repetition_penalty \
             evaluation.temperature evaluation.stop evaluation.judge",
            !task.has_head(),
            "a task that generates text",
        ),
    ]
}

/// What must hold, and what to say if it does not.
fn rules(recipe: &Recipe) -> Vec<(bool, String)> {
    let Recipe { task, data, training, evaluation, .. } = recipe;
    let has_rows = data.validation.get().is_some();
    let asked = || evaluation.metrics().iter().chain([&evaluation.best_by]);
    let is_template =
        |judge: &Judge| Judge::TEMPLATES.contains(&judge.template.as_str()) || judge.template.contains("{prediction}");
    let is_known = |metric: &Metric| Metric::all(*task).contains(metric);
    let labels = data.labels.as_deref().unwrap_or_default();
    vec![
        (
            task.losses().contains(&recipe.loss()),
            format!("training.loss: `task: {task}` takes {}", listed(task.losses())),
        ),
        (
            asked().all(is_known),
            format!(
                "evaluation.{}: `task: {task}` has {}",
                if is_known(&evaluation.best_by) { "metrics" } else { "best_by" },
                listed(&Metric::all(*task))
            ),
        ),
        (
            evaluation.judge.is_some() || asked().all(|metric| *metric != Metric::Judge),
            "evaluation.judge.model: missing, and the metric `judge` needs it".into(),
        ),
        (
            evaluation.judge.as_ref().is_none_or(is_template),
            format!(
                "evaluation.judge.template: expected {}, or a text with `{{prediction}}` in it",
                listed(&Judge::TEMPLATES)
            ),
        ),
        (
            has_rows || training.keep != Some(Keep::Best),
            "`training.keep: best` needs rows, but data.validation is `none`".into(),
        ),
        (
            has_rows || !recipe.only_evaluates(),
            "training.epochs: 0 only evaluates, but data.validation is `none`".into(),
        ),
        (
            training.min_learning_rate <= recipe.learning_rate(),
            "training.min_learning_rate is above the learning rate".into(),
        ),
        (
            training.learning_rates.values().all(|rate| *rate > 0.0),
            "training.learning_rates: expected rates above 0; to freeze weights, use training.freeze".into(),
        ),
        (
            recipe.lora.get().is_some() || recipe.quantization.as_ref().and_then(|held| held.get()).is_none(),
            "quantization: quantised weights cannot be trained; use LoRA, or set `quantization: none`".into(),
        ),
        (
            recipe.loss() != Loss::Orpo || recipe.preference.log_probability != Some(Reduction::Sum),
            "preference.log_probability: `orpo` takes `mean`, since the odds of a sum vanish".into(),
        ),
        (
            evaluation.min_new_tokens <= evaluation.max_new_tokens.unwrap_or(Evaluation::USUAL_NEW_TOKENS),
            "evaluation.min_new_tokens is above max_new_tokens".into(),
        ),
        (
            training.decay_steps.is_none() || training.warmup_epochs.is_none(),
            "training.decay_steps goes with training.warmup_steps, and not warmup_epochs".into(),
        ),
        (
            training.decay_steps.is_none_or(|steps| steps > training.warmup_steps.unwrap_or(0)),
            "training.decay_steps counts from the first step, so it must be above training.warmup_steps".into(),
        ),
        (labels.iter().collect::<HashSet<_>>().len() == labels.len(), "data.labels: a name comes twice".into()),
    ]
}

fn new_model_rules(recipe: &Recipe, model: &NewModel) -> [(bool, String); 6] {
    let NewModel { width, heads, .. } = model;
    [
        (
            recipe.task == Task::Text,
            "model: a new model learns `task: text`; train that first, then name its run here".into(),
        ),
        (
            !["char", "chars", "character"].contains(&model.tokenizer.as_str()),
            "model.tokenizer: did you mean `characters`?".into(),
        ),
        (recipe.lora.get().is_none(), "lora: a new model trains every weight; leave it out".into()),
        (width % heads == 0, format!("model.heads: {heads} does not divide the width, {width}")),
        (
            model.architecture != Architecture::Llama || width / heads % 2 == 0,
            "model.heads: `llama` needs an even width for each head".into(),
        ),
        (
            model.vocabulary.is_none() || model.tokenizer == NewModel::BPE,
            "model.vocabulary needs `tokenizer: bpe`".into(),
        ),
    ]
}

fn listed(words: &[impl Display]) -> String {
    words.iter().map(|word| format!("`{word}`")).collect::<Vec<_>>().join(", ")
}
