//! H2O's `architecture`, `training`, `environment` and `prediction` sections.

use anyhow::Result;
use serde_json::json;

use super::{Importer, Problem};

const OPTIMIZERS: [(&str, &str); 6] = [
    ("AdamW", "adamw"),
    ("Adam", "adam"),
    ("AdamW8bit", "adamw_8bit"),
    ("SGD", "sgd"),
    ("RMSprop", "rmsprop"),
    ("Adadelta", "adadelta"),
];
const TOKEN_LOSSES: [(&str, &str); 3] = [
    ("TokenAveragedCrossEntropy", "token_mean"),
    ("SampleAveragedCrossEntropy", "row_mean"),
    ("CrossEntropy", "token_mean"),
];
const PREFERENCE_LOSSES: [(&str, &str); 8] = [
    ("DPOLoss", "dpo"),
    ("DPOHingeLoss", "hinge"),
    ("HingeLoss", "hinge"),
    ("DPOIPOLoss", "ipo"),
    ("IPOLoss", "ipo"),
    ("KTOPairLoss", "kto_pair"),
    ("CPOLoss", "cpo"),
    ("SimPOLoss", "simpo"),
];
const TEXT_METRICS: [(&str, &str); 5] =
    [("GPT", "judge"), ("GPT3.5", "judge"), ("GPT4", "judge"), ("BLEU", "bleu"), ("Perplexity", "perplexity")];

impl Importer<'_> {
    pub(super) fn training(&mut self) -> Result<()> {
        self.weights()?;
        let gpus = self.source.names("environment.gpus", &[])?.len().max(1);
        let rows = self
            .source
            .count("training.batch_size", 2)?
            .saturating_mul(self.source.count("training.grad_accumulation", 1)?);
        self.put("training.epochs", self.source.count("training.epochs", 1)?);
        self.put("training.batch_size", rows.saturating_mul(gpus));
        self.put("training.drop_last", self.source.flag("training.drop_last_batch", true)?);
        let is_sharded =
            self.source.flag("environment.use_deepspeed", false)? | self.source.flag("environment.use_fsdp", false)?;
        self.note(gpus > 1 || is_sharded, "the run takes one device, with the rows of all GPUs in each step");
        self.note(
            rows * gpus > self.source.count("training.batch_size", 2)?,
            "each step takes a whole batch, averaged together, and moves the schedule once; H2O averages each micro-batch alone",
        );
        self.loss()?;
        self.rates()?;
        self.put("training.weight_decay", self.source.number("training.weight_decay", 0.0)?);
        self.note(
            self.recipe["training"]["weight_decay"] != 0.0,
            "training.weight_decay spares all norms; H2O decays Llama's",
        );
        let usual_clip = if self.problem == Problem::Preference { 10.0 } else { 0.0 };
        self.put("training.gradient_clip", self.source.number("training.gradient_clip", usual_clip)?);
        self.put("training.recompute", self.source.flag("architecture.gradient_checkpointing", true)?);
        let seed = self.source.number("environment.seed", -1.0)?;
        self.put("training.seed", seed as u64);
        self.note(
            seed < 0.0,
            "environment.seed asks for a random seed; the recipe has 0, so that the run can be repeated",
        );
        self.note(
            self.source.number("architecture.intermediate_dropout", 0.0)? > 0.0,
            "architecture.intermediate_dropout sets config keys that none of Luthier's architectures has, so it has no effect in either",
        );

        let usual = if self.source.flag("training.save_best_checkpoint", false)? { "best" } else { "last" };
        let saving = self.source.text("training.save_checkpoint", usual)?;
        self.put("training.keep", if saving == "best" { "best" } else { "last" });
        if saving == "each_evaluation_epoch" {
            self.put("training.keep_checkpoints", 1000);
            self.put("evaluation.checkpoint", true);
        }
        self.note(
            true,
            "the last step is always evaluated and saved, and the reported scores are those of the kept weights",
        );
        Ok(())
    }

    fn weights(&mut self) -> Result<()> {
        let mut types =
            [("int4", "nf4"), ("int8", "int8"), ("bfloat16", "bf16"), ("float16", "fp16"), ("float32", "fp32")];
        types.rotate_left(if self.problem == Problem::Sequence { 2 } else { 0 });
        let source = &self.source;
        let (stored, is_pretrained) =
            (source.choice("architecture.backbone_dtype", &types)?, source.flag("architecture.pretrained", true)?);
        let (asks_lora, is_quantised) = (source.flag("training.lora", true)?, ["nf4", "int8"].contains(&stored));
        let is_mixed = source.flag("environment.mixed_precision", self.problem != Problem::Sequence)?;
        source.choice("environment.mixed_precision_dtype", &[("bfloat16", ""), ("float16", "")])?;
        let targets = source.text("training.lora_target_modules", "")?;
        let targets: Vec<_> = targets.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
        let mut unfrozen = source.names("training.lora_unfreeze_layers", &[])?;
        unfrozen.extend(source.flag("architecture.force_embedding_gradients", false)?.then(|| "embed".into()));
        let mut frozen = source.names("training.freeze_layers", &[])?;
        let freezes_task_head =
            self.problem.has_head() && frozen.extract_if(.., |layer| layer.contains("head")).count() > 0;
        let lora = [
            ("rank", json!(source.count("training.lora_r", 4)?)),
            ("alpha", json!(source.number("training.lora_alpha", 16.0)?)),
            ("dropout", json!(source.number("training.lora_dropout", 0.05)?)),
            ("targets", json!((!targets.is_empty()).then_some(targets))),
            ("rslora", json!(source.flag("training.use_rslora", false)?.then_some(true))),
            ("dora", json!(source.flag("training.use_dora", false)?.then_some(true))),
            ("unfreeze", json!(unfrozen)),
        ];

        self.put("pretrained", (!is_pretrained).then_some(false));
        if asks_lora && is_pretrained {
            lora.into_iter().for_each(|(key, value)| self.put(&format!("lora.{key}"), value));
            self.put("quantization", is_quantised.then_some(stored));
            self.note(is_quantised, "a merged export adds the adapter to the quantised weights that it was trained on");
        } else {
            self.put("lora", "none");
            self.put("training.freeze", (!frozen.is_empty()).then_some(&frozen));
            self.note(
                asks_lora || is_quantised,
                "every weight is trained, unquantised, since LoRA is off or the weights are random",
            );
        }
        self.note(
            unfrozen.iter().chain(&frozen).any(|layer| layer == "head"),
            "where a model's head is its embedding, `head` names that one tensor; in H2O it names nothing",
        );
        self.note(freezes_task_head, "training.freeze_layers: the task's head is always trained");
        let is_fp32 = stored == "fp32" && !is_mixed;
        self.put("training.precision", if is_fp32 { "fp32" } else { "auto" });
        self.note(
            !is_fp32,
            "the arithmetic is the device's fastest type, with fp32 trained weights; training.precision fixes another",
        );
        Ok(())
    }

    fn loss(&mut self) -> Result<()> {
        let losses: &[_] = match self.problem {
            Problem::Causal | Problem::Sequence => &TOKEN_LOSSES,
            Problem::Preference => &PREFERENCE_LOSSES,
            Problem::Classification => {
                &[("BinaryCrossEntropyLoss", "binary_cross_entropy"), ("CrossEntropyLoss", "cross_entropy")]
            }
            Problem::Regression => &[("MSELoss", "mse"), ("MAELoss", "mae")],
        };
        let loss = match self.source.choice("training.loss_function", losses)? {
            // One logit's sigmoid is the softmax of two.
            "binary_cross_entropy" if !self.recipe["data"]["columns"]["label"].is_array() => "cross_entropy",
            _ if self.problem == Problem::Sequence => "token_mean",
            loss => loss,
        };
        self.put("training.loss", loss);
        self.note(
            self.problem.has_head(),
            "the head reads the last token's hidden state and starts at zero; H2O's reads its logits",
        );
        if self.problem == Problem::Preference {
            self.put("preference.beta", self.source.number("training.beta", 0.2)?);
            self.put(
                "preference.margin",
                Some(self.source.number("training.simpo_gamma", 1.0)?).filter(|_| loss == "simpo"),
            );
            self.put("preference.log_probability", (loss == "hinge").then_some("mean"));
            self.put("preference.likelihood_weight", (loss == "cpo").then_some(0));
        }
        Ok(())
    }

    fn rates(&mut self) -> Result<()> {
        self.put("training.optimizer", self.source.choice("training.optimizer", &OPTIMIZERS)?);
        let (main, other) = (
            self.source.number("training.learning_rate", 1e-4)?,
            self.source.number("training.differential_learning_rate", 1e-5)?,
        );
        let head = match self.problem {
            Problem::Classification => Some("classification_head"),
            Problem::Regression => Some("regression_head"),
            _ => None,
        };
        let layers = self.source.names("training.differential_learning_rate_layers", head.as_slice())?;
        let has_backbone = layers.iter().any(|layer| layer == "backbone");
        let mut rates = serde_json::Map::new();
        if let Some(head) = head {
            let rate = if layers.iter().any(|layer| head.contains(layer.as_str())) { other } else { main };
            rates.insert("head".into(), rate.into());
            self.note(
                rate < main,
                "the head keeps H2O's lower rate; on hidden states it learns better without training.learning_rates",
            );
        }
        // In H2O, a name that matches no trained weight does nothing.
        let is_trained = |layer: &str| {
            let is_listed = |list: &serde_json::Value| list.as_array().is_some_and(|list| list.contains(&layer.into()));
            match self.recipe["lora"].is_object() {
                true => !["embed", "head"].contains(&layer) || is_listed(&self.recipe["lora"]["unfreeze"]),
                false => !is_listed(&self.recipe["training"]["freeze"]),
            }
        };
        let names_task_head = |layer: &str| layer.ends_with("ion_head") || (head.is_some() && layer == "head");
        let others = layers.iter().filter(|layer| !has_backbone && !names_task_head(layer) && is_trained(layer));
        rates.extend(others.map(|layer| (layer.trim_start_matches("backbone.").into(), other.into())));
        self.put("training.learning_rate", if has_backbone { other } else { main });
        self.put("training.learning_rates", (!rates.is_empty()).then_some(rates));

        let schedule = self
            .source
            .choice("training.schedule", &[("Cosine", "cosine"), ("Linear", "linear"), ("Constant", "constant")])?;
        let floor = self.source.number("training.min_learning_rate_ratio", 0.0)?;
        self.put("training.schedule", schedule);
        self.put("training.learning_rate_floor", (floor > 0.0 && schedule != "constant").then_some(floor));
        self.put("training.warmup_epochs", self.source.number("training.warmup_epochs", 0.0)?);
        Ok(())
    }

    pub(super) fn evaluation(&mut self) -> Result<()> {
        let metrics: &[_] = match self.problem {
            Problem::Classification => &[("AUC", "auc"), ("Accuracy", "accuracy"), ("LogLoss", "log_loss")],
            Problem::Regression => &[("MSE", "mse"), ("MAE", "mae")],
            _ => &TEXT_METRICS,
        };
        let metric = self.source.choice("prediction.metric", metrics)?;
        self.put("evaluation.best_by", metric);
        self.put("evaluation.every_epochs", self.source.number("training.evaluation_epochs", 1.0)?);
        self.put("evaluation.before_training", self.source.flag("training.evaluate_before_training", false)?);
        self.note(
            ["bleu", "perplexity"].contains(&metric),
            &format!("{metric} is taken over all rows together, not as a mean of each row's"),
        );
        if self.problem.has_head() {
            return Ok(());
        }
        self.judge(metric == "judge")?;
        let source = &self.source;
        let (temperature, top_k, top_p) = (
            source.number("prediction.temperature", 0.0)?,
            source.count("prediction.top_k", 0)?,
            source.number("prediction.top_p", 1.0)?,
        );
        let samples = source.flag("prediction.do_sample", false)? && temperature > 0.0;
        let (most, stops) =
            (source.count("prediction.max_length_inference", 256)?, source.text("prediction.stop_tokens", "")?);
        let stops: Vec<_> = stops.split(',').filter(|stop| !stop.is_empty()).collect();
        let generation = [
            ("min_new_tokens", json!(source.count("prediction.min_length_inference", 2)?.min(most))),
            ("max_new_tokens", json!(most)),
            ("max_seconds", json!(Some(source.number("prediction.max_time", 0.0)?).filter(|seconds| *seconds > 0.0))),
            ("beams", json!(source.count("prediction.num_beams", 1)?)),
            ("repetition_penalty", json!(source.number("prediction.repetition_penalty", 1.0)?)),
            ("temperature", json!(samples.then_some(temperature))),
            ("top_k", json!((samples && top_k > 0).then_some(top_k))),
            ("top_p", json!((samples && top_p < 1.0).then_some(top_p))),
            ("stop", json!((!stops.is_empty()).then_some(stops))),
        ];
        generation.into_iter().for_each(|(key, value)| self.put(&format!("evaluation.{key}"), value));
        self.note(
            self.source.has("prediction.num_history"),
            "prediction.num_history is not applied: chat keeps every turn that fits",
        );
        Ok(())
    }

    fn judge(&mut self, is_used: bool) -> Result<()> {
        let usual = match self.source.text("prediction.metric", "")?.as_str() {
            "GPT3.5" => "gpt-3.5-turbo",
            "GPT4" => "gpt-4",
            _ => "gpt-3.5-turbo-0301",
        };
        let model = self.source.text("prediction.metric_gpt_model", usual)?;
        let template = self.source.text("prediction.metric_gpt_template", "general")?.replace('-', "_");
        let is_known = crate::Judge::TEMPLATES.contains(&template.as_str());
        self.put(
            "evaluation.judge",
            is_used.then(|| json!({"model": model, "template": if is_known { &template } else { "general" }})),
        );
        self.note(
            is_used,
            "the judge needs OPENAI_API_KEY or OPENAI_BASE_URL, and scores every validation row, in Luthier's wording of the \
             template; it never falls back on BLEU, and a failed judgement is left out, not scored 0",
        );
        self.note(
            is_used && !is_known,
            &format!("put the text of the template `{template}` in evaluation.judge.template"),
        );
        self.note(template == "mt_bench", "the MT-Bench questions are not included; name them in data.validation");
        Ok(())
    }
}
