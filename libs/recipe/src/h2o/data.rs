//! H2O's `dataset`, `tokenizer` and `augmentation` sections.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Importer, Problem};
use crate::Markers;

impl Importer<'_> {
    pub(super) fn data(&mut self) -> Result<()> {
        self.rows()?;
        self.columns()?;
        self.tokens()?;
        let is_conversation = self.recipe["task"] == "chat" || self.problem == Problem::Preference;
        for (key, own, applies) in [
            ("neftune_noise_alpha", "neftune", true),
            ("token_mask_probability", "token_mask", self.problem == Problem::Causal),
            ("skip_parent_probability", "skip_parent", is_conversation),
            ("random_parent_probability", "random_parent", is_conversation),
        ] {
            let strength =
                Some(self.source.number(&format!("augmentation.{key}"), 0.0)?).filter(|strength| *strength > 0.0);
            self.put(&format!("augmentation.{own}"), strength.filter(|_| applies));
            self.note(
                strength.is_some() && !applies,
                &format!("augmentation.{key} does not apply to this task, and is left out"),
            );
        }
        Ok(())
    }

    fn rows(&mut self) -> Result<()> {
        self.put("data.train", self.source.text("dataset.train_dataframe", "train.csv")?);
        let (file, share) = (
            self.source.name("dataset.validation_dataframe", "")?,
            self.source.number("dataset.validation_size", 0.01)?,
        );
        if self.source.choice("dataset.validation_strategy", &[("automatic", "share"), ("custom", "file")])? == "file" {
            self.put(
                "data.validation",
                file.context("dataset.validation_dataframe: `custom` validation needs a file")?,
            );
        } else {
            self.put("data.validation", share);
            self.note(true, "the validation split has H2O's size, but other rows; for the same ones, name a file in data.validation");
        }
        let (sample, sides) = (
            self.source.number("dataset.data_sample", 1.0)?,
            self.source.names("dataset.data_sample_choice", &["Train", "Validation"])?,
        );
        for (side, key) in [("Train", "data.sample"), ("Validation", "data.validation_sample")] {
            self.put(key, (sample < 1.0 && sides.iter().any(|chosen| chosen == side)).then_some(sample));
        }
        self.note(sample < 1.0, "dataset.data_sample: the sample has H2O's size, but other rows");
        self.put(
            "data.train_on_validation",
            self.source.flag("training.train_validation_data", false)?.then_some(true),
        );
        let rename = json!({
            "assistant": self.source.text("dataset.chatbot_name", "h2oGPT")?,
            "maker": self.source.text("dataset.chatbot_author", "H2O.ai")?,
        });
        self.put("data.rename", self.source.flag("dataset.personalize", false)?.then_some(rename));
        self.put("data.bad_rows", "skip");
        self.note(
            true,
            "rows with an empty prompt or answer, or an unknown parent, are reported and skipped; cells such as NA stay \
             text, and an empty system cell is no system prompt",
        );
        Ok(())
    }

    fn columns(&mut self) -> Result<()> {
        let one_or_more = |names: &[String]| if let [only] = names { json!(only) } else { json!(names) };
        let prompts = self.source.names("dataset.prompt_column", &["instruction", "input"])?;
        let usual_answer = match self.problem {
            Problem::Preference => "chosen_response",
            Problem::Classification | Problem::Regression => "label",
            _ => "output",
        };
        let answers = self.source.names("dataset.answer_column", &[usual_answer])?;
        let roles = match self.problem {
            Problem::Causal if prompts.is_empty() => [None, Some("text")],
            Problem::Causal => ["prompt", "answer"].map(Some),
            Problem::Sequence => ["source", "target"].map(Some),
            Problem::Preference => ["prompt", "chosen"].map(Some),
            Problem::Classification => ["text", "label"].map(Some),
            Problem::Regression => ["text", "score"].map(Some),
        };
        for (role, names) in roles.into_iter().zip([&prompts, &answers]) {
            role.into_iter().for_each(|role| self.put(&format!("data.columns.{role}"), one_or_more(names)));
        }
        let separator = self.source.escaped("dataset.prompt_column_separator", r"\n\n")?;
        self.put("data.column_separator", (prompts.len() > 1).then_some(separator));
        self.note(
            prompts.len() > 1 && !self.source.has("dataset.prompt_column_separator"),
            "releases up to 1.8 joined prompt columns with the end token between spaces; for that, set data.column_separator",
        );
        let classes = self.source.count("dataset.num_classes", 1)?;
        if roles[0].is_none() {
            self.put("task", "text");
        } else if self.problem == Problem::Classification {
            let numbers = (0..classes.clamp(2, 100_000)).map(|label| label.to_string());
            self.put("data.labels", if answers.len() > 1 { answers } else { numbers.collect() });
        } else if self.problem == Problem::Preference {
            self.put("data.columns.rejected", self.source.text("dataset.rejected_answer_column", "rejected_response")?);
            self.put("data.columns.rejected_prompt", self.source.name("dataset.rejected_prompt_column", "")?);
        }
        self.conversations(roles[0] == Some("prompt"))
    }

    fn conversations(&mut self, applies: bool) -> Result<()> {
        let source = &self.source;
        let (system, parent) =
            (source.name("dataset.system_column", "")?, source.name("dataset.parent_id_column", "")?);
        let (id, only_leaves) =
            (source.name("dataset.id_column", "id")?, source.flag("dataset.limit_chained_samples", false)?);
        let (masks_prompts, only_last) =
            (source.flag("dataset.mask_prompt_labels", true)?, source.flag("dataset.only_last_answer", false)?);
        // Where a column's key is absent, H2O's default is also the usual name that Luthier looks for.
        let unused = ["system", "parent_id"].map(|role| (role, source.has(&format!("dataset.{role}_column"))));
        if !applies {
            let is_lost = self.problem == Problem::Sequence && (system.is_some() || parent.is_some());
            self.note(is_lost, "dataset.system_column and parent_id_column are left out: `task: seq2seq` learns each row's source and target alone");
            return Ok(());
        }
        self.put("data.columns.id", id.filter(|_| parent.is_some()));
        for ((role, is_stated), column) in unused.into_iter().zip([system, parent]) {
            self.put(&format!("data.columns.{role}"), column.map(Value::from).or(is_stated.then_some(false.into())));
        }
        self.put("data.trees", if only_leaves || self.problem == Problem::Preference { "leaves" } else { "each_row" });
        if self.problem == Problem::Causal {
            self.put(
                "data.learn",
                [(!masks_prompts, "all"), (only_last, "last_answer")]
                    .iter()
                    .find(|(holds, _)| *holds)
                    .map(|(_, word)| word),
            );
        }
        Ok(())
    }

    fn tokens(&mut self) -> Result<()> {
        let (source, has_head) = (&self.source, self.problem.has_head());
        let options = source.text("tokenizer.tokenizer_kwargs", "{}")?;
        let options: Value = serde_json::from_str(&options).context("tokenizer.tokenizer_kwargs is not JSON")?;
        let marker = |key: &str, usual| {
            source.escaped(key, if has_head || self.problem == Problem::Sequence { "" } else { usual })
        };
        let ends = |part: &str| source.flag(&format!("dataset.add_eos_token_to_{part}"), !has_head);
        let markers = Markers {
            system: marker("dataset.text_system_start", "<|system|>")?,
            prompt: marker("dataset.text_prompt_start", "<|prompt|>")?,
            answer: marker("dataset.text_answer_separator", "<|answer|>")?,
            end_system: ends("system")?,
            end_prompt: ends("prompt")?,
            end_answer: ends("answer")?,
            prefix_space: source.flag("tokenizer.add_prefix_space", options["add_prefix_space"] == true)?,
        };
        let adds_tokens = source.flag("tokenizer.add_prompt_answer_tokens", false)? && !has_head;
        let others =
            options.as_object().into_iter().flatten().any(|(key, _)| key != "use_fast" && key != "add_prefix_space");
        let has_caps = source.has("tokenizer.max_length_prompt") | source.has("tokenizer.max_length_answer");
        let has_quantile = ![0.0, 1.0].contains(&source.number("tokenizer.padding_quantile", 1.0)?);
        self.put("data.max_length", self.source.count("tokenizer.max_length", 512)?);
        if self.problem == Problem::Sequence {
            let is_lost = adds_tokens || !markers.answer.is_empty() || !markers.end_prompt || !markers.end_answer;
            self.put("data.prefix", Some(markers.prompt).filter(|prefix| !prefix.is_empty()));
            self.note(is_lost, "of the markers, only dataset.text_prompt_start is applied; each source and target has the model's own end token");
            self.note(true, "a source or target past max_length loses its tail, where H2O cuts its start");
        } else {
            self.put("data.added_tokens", adds_tokens.then(|| markers.words()));
            self.put("data.markers", markers);
            self.note(
                true,
                "a row past max_length loses its oldest turns and then its answer's tail, where H2O cuts its start",
            );
        }
        self.note(
            has_caps,
            "tokenizer.max_length_prompt and max_length_answer are not applied; max_length bounds the whole row",
        );
        self.note(
            has_quantile,
            "tokenizer.padding_quantile is not applied: nothing is padded, so no row is cut to fit its batch",
        );
        self.note(others, "tokenizer.tokenizer_kwargs: only add_prefix_space is applied");
        Ok(())
    }
}
