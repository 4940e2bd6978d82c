//! An H2O LLM Studio `cfg.yaml`, of any release, as a recipe with the same objective.

mod data;
mod source;
mod training;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use self::source::Source;

pub struct Import {
    pub recipe: Value,
    /// Where the run will differ from H2O's, and what the user must still do.
    pub notes: Vec<String>,
}

/// These choose loaders, kernels, logs and folders, or belong to other settings that are read, and change no result.
const WITHOUT_EFFECT: &str = "output_directory hf reward_model dataset.add_prompt_answer_tokens tokenizer.use_fast \
    training.attention_implementation training.use_flash_attention_2 prediction.batch_size_inference \
    environment.compile_model environment.find_unused_parameters environment.trust_remote_code environment.number_of_workers \
    environment.deepspeed_method environment.deepspeed_allgather_bucket_size environment.deepspeed_reduce_bucket_size \
    environment.deepspeed_stage3_prefetch_bucket_size environment.deepspeed_stage3_param_persistence_threshold \
    logging.neptune_project logging.wandb_project logging.wandb_entity logging.log_step_size logging.log_all_ranks \
    logging.number_of_texts";

#[derive(Clone, Copy, PartialEq)]
enum Problem {
    Causal,
    Sequence,
    Classification,
    Regression,
    Preference,
}

impl Problem {
    fn has_head(self) -> bool {
        matches!(self, Self::Classification | Self::Regression)
    }
}

struct Importer<'a> {
    source: Source<'a>,
    problem: Problem,
    recipe: Value,
    notes: Vec<String>,
}

pub fn import(config: &Value) -> Result<Import> {
    ensure!(config["training"].is_object() || config["dataset"].is_object(), "it is not an H2O LLM Studio cfg.yaml");
    let source = Source::new(config);
    // The first releases had one kind of problem, and did not name it.
    let (problem, task) = match source.text("problem_type", "text_causal_language_modeling")?.as_str() {
        name if name == "text_rlhf_language_modeling" || source.flag("training.use_rlhf", false)? => {
            bail!("problem_type: RLHF with PPO is not supported; train on pairs with `task: preference`")
        }
        "text_causal_language_modeling" => (Problem::Causal, "chat"),
        "text_sequence_to_sequence_modeling" => (Problem::Sequence, "seq2seq"),
        "text_causal_classification_modeling" => (Problem::Classification, "classification"),
        "text_causal_regression_modeling" => (Problem::Regression, "regression"),
        "text_dpo_modeling" => (Problem::Preference, "preference"),
        other => bail!("problem_type: `{other}` is not known"),
    };
    let mut importer = Importer { source, problem, recipe: json!({}), notes: Vec::new() };
    importer.put("name", importer.source.name("experiment_name", "")?);
    importer.put("task", task);
    importer.model()?;
    importer.data()?;
    importer.training()?;
    importer.evaluation()?;
    importer.finish()
}

impl Importer<'_> {
    /// Sets a key of the recipe, unless the value is null.
    fn put(&mut self, key: &str, value: impl serde::Serialize) {
        if let value @ (Value::Bool(_) | Value::Number(_) | Value::String(_) | Value::Array(_) | Value::Object(_)) =
            json!(value)
        {
            *key.split('.').fold(&mut self.recipe, |section, name| &mut section[name]) = value;
        }
    }

    fn note(&mut self, applies: bool, note: &str) {
        self.notes.extend(applies.then(|| note.into()));
    }

    fn model(&mut self) -> Result<()> {
        let usual = match self.problem {
            Problem::Causal => "h2oai/h2o-danube3-500m-base",
            Problem::Sequence => "t5-small",
            _ => "h2oai/h2o-danube3-500m-chat",
        };
        let (model, branch) =
            (self.source.text("llm_backbone", usual)?, self.source.name("environment.huggingface_branch", "")?);
        let branch = branch.filter(|branch| branch != "main" && !model.starts_with(['/', '.']));
        self.put("model", branch.map_or(model.clone(), |branch| format!("{model}@{branch}")));
        if let Some(path) = self.source.name("architecture.pretrained_weights", "")? {
            let folder = path.rsplit_once('/').map_or(".", |(folder, _)| folder);
            self.put("model", folder);
            self.note(true, &format!("architecture.pretrained_weights: run `luthier import-run {folder} --output DIR`, and make DIR the model"));
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Import> {
        let logger = self.source.name("logging.logger", "")?;
        self.note(
            logger.as_deref() == Some("W&B"),
            "logging.logger: examples/wandb_follow.py sends a run to Weights & Biases",
        );
        self.note(
            logger.as_deref() == Some("Neptune"),
            "logging.logger: Neptune is dropped; see the recipe's `tracking`",
        );
        let unknown = self.source.unread(WITHOUT_EFFECT);
        self.note(
            !unknown.is_empty(),
            &format!("not used by H2O for this problem type, and left out: {}", unknown.join(", ")),
        );
        crate::from_value(self.recipe.clone())
            .map_err(|error| error.context("the recipe that it gives is not valid"))?;
        Ok(Import { recipe: self.recipe, notes: self.notes })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn imported(yaml: &str) -> Result<Import> {
        import(&crate::parse_yaml(yaml.as_bytes())?)
    }

    #[test]
    fn a_preference_run_keeps_h2os_own_reductions() {
        for (name, expected) in [
            ("HingeLoss", json!(["hinge", {"beta": 0.2, "log_probability": "mean"}])),
            ("CPOLoss", json!(["cpo", {"beta": 0.2, "likelihood_weight": 0}])),
            ("SimPOLoss", json!(["simpo", {"beta": 0.2, "margin": 1.0}])),
        ] {
            let recipe = imported(&format!("problem_type: text_dpo_modeling\ntraining: {{loss_function: {name}}}"))
                .unwrap()
                .recipe;
            assert_eq!(json!([recipe["training"]["loss"], recipe["preference"]]), expected);
            assert_eq!(json!([recipe["data"]["trees"], recipe["training"]["gradient_clip"]]), json!(["leaves", 10.0]));
        }
    }

    #[test]
    fn values_are_read_as_people_and_python_write_them() {
        let yaml = r"
            training: {batch_size: 3, grad_accumulation: 4, learning_rate: '1e-3', lora_target_modules: 'q_proj, v_proj', lora: True}
            environment: {gpus: !!python/tuple ['0', '1'], huggingface_branch: v2}
            dataset: {prompt_column: question, text_prompt_start: 'é\n\x41\u00e9\\n\q', system_column: None}";
        let recipe = imported(yaml).unwrap().recipe;
        assert_eq!(json!([recipe["training"]["batch_size"], recipe["training"]["learning_rate"]]), json!([24, 1e-3]));
        assert_eq!(recipe["lora"]["targets"], json!(["q_proj", "v_proj"]));
        assert_eq!(
            json!([recipe["data"]["columns"]["prompt"], recipe["data"]["markers"]["prompt"]]),
            json!(["question", "é\nAé\\n\\q"])
        );
        assert_eq!(recipe["model"], "h2oai/h2o-danube3-500m-base@v2");
    }

    #[test]
    fn earlier_weights_are_named_by_their_experiment() {
        let Import { recipe, notes } =
            imported("{training: {}, architecture: {pretrained_weights: /a/b/checkpoint.pth}}").unwrap();
        assert!(recipe["model"] == "/a/b" && notes[0].contains("import-run /a/b "));
    }

    #[test]
    fn what_cannot_be_carried_over_is_refused_by_key() {
        for (yaml, expected) in [
            ("training: {use_rlhf: true}", "RLHF"),
            ("training: {optimizer: Lion}", "training.optimizer: expected one of"),
            ("training: {epochs: many}", "training.epochs: expected a number"),
            ("task: chat", "not an H2O"),
        ] {
            let message = format!("{:#}", imported(yaml).err().unwrap());
            assert!(message.contains(expected), "{yaml}: {message}");
        }
    }
}
