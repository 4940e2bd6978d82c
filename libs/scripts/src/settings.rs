//! What the generated code is told of an experiment, in the terms of Transformers and PEFT.

use luthier_arch::{DropoutRates, Family, Layout, ModelConfig};
use luthier_prompts::Dataset;
use luthier_recipe::{Evaluation, Optimizer, Recipe, Task, split_revision};
use luthier_weights::Plan;
use serde_json::{Value, json};

pub struct Experiment<'a> {
    /// With every default filled in.
    pub recipe: &'a Recipe,
    /// The model as it was found, and as the run shapes it.
    pub stored: &'a ModelConfig,
    pub config: &'a ModelConfig,
    pub plan: &'a Plan,
    pub dataset: &'a Dataset,
    pub steps: usize,
}

/// These keys of a section, in this order.
fn only(section: &Value, keys: &str) -> Value {
    keys.split(' ').map(|key| (key, section[key].clone())).collect()
}

impl Experiment<'_> {
    pub fn settings(&self, stem: &str, (base, adapter): (&str, Option<&str>)) -> Value {
        let (Self { recipe, config, plan, dataset, .. }, layout, all) =
            (self, Layout::of(self.config), json!(self.recipe));
        let ((name, revision), adapter) =
            (split_revision(base), adapter.filter(|_| !recipe.is_fresh()).map(split_revision));
        let mut training = only(
            &all["training"],
            "seed steps batch_size micro_batch_size drop_last shuffle loss optimizer learning_rate betas momentum epsilon weight_decay gradient_clip schedule warmup_steps decay_steps min_learning_rate learning_rate_floor power cycles precision recompute keep patience log_every",
        );
        (training["steps"], training["micro_batch_size"], training["loss"]) =
            (self.steps.into(), recipe.training.pass_rows().into(), json!(recipe.loss()));
        let mut rates: Vec<_> = recipe.training.learning_rates.iter().collect();
        rates.sort_by_key(|(part, _)| part.len());
        training["learning_rates"] = rates
            .iter()
            .flat_map(|&(part, rate)| layout.name_parts(part).into_iter().map(|part| (part, *rate)))
            .collect();
        let mut evaluation = only(
            &all["evaluation"],
            "every batches before_training metrics best_by bleu_tokenizer max_new_tokens min_new_tokens max_seconds beams repetition_penalty temperature top_k top_p stop",
        );
        evaluation["max_new_tokens"] = recipe.evaluation.max_new_tokens.unwrap_or(Evaluation::USUAL_NEW_TOKENS).into();
        evaluation["stop"] = json!(
            [
                recipe.evaluation.stop.clone(),
                dataset.format.markers().map(|markers| markers.words()).unwrap_or_default()
            ]
            .concat()
        );
        evaluation["lower_is_better"] = recipe.evaluation.best_by.compare(Some(0.0), Some(1.0)).is_lt().into();

        let frozen = recipe.training.freeze.iter().flat_map(|part| layout.name_parts(part));
        let lora = plan.adapter.as_ref().map(|adapter| {
            let mut lora = only(&json!(adapter), "r lora_alpha lora_dropout use_rslora use_dora target_modules");
            (lora["exclude_modules"], lora["fan_in_fan_out"]) =
                (json!(adapter.modules_to_save), (config.family == Family::Gpt2).into());
            lora
        });
        json!({
            "task": recipe.task,
            "files": format!("{stem}_files"),
            "output": format!("{stem}_output"),
            "model": (!recipe.is_fresh()).then_some(name),
            "revision": revision.filter(|_| !recipe.is_fresh()),
            "adapter": adapter.map(|(name, revision)| json!({"name": name, "revision": revision})),
            "config": self.config_changes(),
            "vocabulary": config.vocabulary,
            "new_head": !recipe.is_fresh() && config.task_head.as_ref().is_some_and(|head| self.stored.task_head.as_ref().is_none_or(|old| old.labels != head.labels)),
            "quantization": plan.quantization,
            "lora": lora,
            "frozen": frozen.chain((!config.learns_biases).then_some(".bias")).collect::<Vec<_>>(),
            "residual_dropout": if config.rope.is_some() { plan.dropout.residual } else { 0.0 },
            "neftune": recipe.augmentation.neftune,
            "token_mask": recipe.augmentation.token_mask,
            "window_shift": dataset.format.continues_text().then_some(dataset.labelling.max_length),
            "device": recipe.resources.device,
            "training": training,
            "preference": (recipe.task == Task::Preference).then_some(&recipe.preference),
            "evaluation": evaluation,
        })
    }

    fn config_changes(&self) -> Value {
        let DropoutRates { embedding, residual, attention, activation, .. } = self.plan.dropout;
        let mut changes = match self.config.family {
            Family::Gpt2 => json!({"embd_pdrop": embedding, "resid_pdrop": residual, "attn_pdrop": attention}),
            Family::GptNeoX => json!({"attention_dropout": attention, "hidden_dropout": 0.0}),
            Family::Phi3 => json!({"attention_dropout": attention, "resid_pdrop": 0.0}),
            family if family.is_t5() => json!({"dropout_rate": residual}),
            family if family.is_like_bart() => json!({
                "dropout": residual, "attention_dropout": attention, "activation_dropout": activation,
                "encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0,
            }),
            _ => json!({"attention_dropout": attention}),
        };
        if let Some(head) = &self.config.task_head {
            (changes["problem_type"], changes["labels"]) = (json!(head.problem), json!(head.labels));
        }
        changes
    }

    pub fn differences(&self) -> Vec<String> {
        let (Self { recipe, plan, .. }, evaluation) = (self, &self.recipe.evaluation);
        let is_random = plan.dropout != DropoutRates::default()
            || recipe.lora.get().is_some_and(|lora| lora.dropout > 0.0)
            || [recipe.augmentation.neftune, recipe.augmentation.token_mask, evaluation.temperature]
                .iter()
                .any(|rate| *rate > 0.0);
        let all = [
            (is_random, "dropout, noise and sampling draw other random numbers"),
            (
                self.config.vocabulary > self.stored.vocabulary && !recipe.is_fresh(),
                "the added tokens start from other random values",
            ),
            (
                plan.quantization.is_some() || recipe.training.optimizer == Optimizer::Adamw8bit,
                "quantised values are those of bitsandbytes, which must be installed",
            ),
            (recipe.augmentation.changes_turns(), "augmentation.skip_parent and random_parent are left out"),
            (evaluation.judge.is_some(), "the judge is left out"),
            (
                evaluation.samples > Some(0) || evaluation.train_loss == Some(true),
                "samples and the estimate of the training loss are left out",
            ),
            (recipe.tracking != Default::default(), "nothing is sent to a tracker"),
        ];
        all.into_iter().filter(|(applies, _)| *applies).map(|(_, difference)| difference.into()).collect()
    }
}
