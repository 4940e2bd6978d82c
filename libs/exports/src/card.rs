//! The model card: what the model is, how to use it, and how it was trained.

use anyhow::Result;
use luthier_api::ArtifactKind;
use luthier_arch::{ModelConfig, Problem};
use luthier_prompts::ChatFormat;
use luthier_protocol::{Event, ModelFolders, RunFolder, Scores, Summary};
use luthier_recipe::{Task, Validation, to_yaml};
use luthier_tables::{Message, Role};
use luthier_weights::{AdapterConfig, Origin};
use serde_json::{Value, json};

use crate::{
    RunExport, records,
    usage::{HERE, IN_FOLDER},
};

pub(crate) struct Card<'a> {
    pub export: &'a RunExport<'a>,
    pub format: Option<&'a ChatFormat>,
    /// Where that is what is exported, with its base model named as the export names it.
    pub adapter: Option<AdapterConfig>,
    pub takes_base: bool,
    pub has_added_rows: bool,
    pub is_multi_label: bool,
    pub gguf: Option<String>,
    pub notes: &'a [String],
    origin: Origin,
}

/// A card whose usage code loads from `repository`, and that code. `None` for a card that Luthier did not write.
pub fn with_repository(card: &str, repository: &str) -> Option<(String, String)> {
    let lines = [
        (IN_FOLDER, format!("MODEL = {}", json!(repository))),
        (HERE, format!("hf download {repository} --local-dir .")),
    ];
    let (old, new) = lines
        .iter()
        .map(|(old, new)| (format!("\n{old}\n"), format!("\n{new}\n")))
        .min_by_key(|(old, _)| card.find(old).unwrap_or(usize::MAX))?;
    let (before, after) = card.split_once(&old)?;
    let (start, end) =
        (before.rsplit_once("\n```")?.1.split_once('\n').unwrap_or_default().1, after.split_once("\n```")?.0);
    Some((format!("{before}{new}{after}"), format!("{start}{new}{end}").trim().into()))
}

/// As Markdown that shows just that text.
fn plain(text: &str) -> String {
    let escape = |c: char| match c {
        _ if c.is_control() => " ".into(),
        _ if r"\`*_[]<>|#&~$".contains(c) => format!("\\{c}"),
        _ => String::from(c),
    };
    text.chars().map(escape).collect()
}

fn fenced(language: &str, text: &str) -> String {
    let fence = "`".repeat(text.split(|c| c != '`').map(str::len).fold(2, usize::max) + 1);
    format!("{fence}{language}\n{text}\n{fence}")
}

fn table(header: &str, rows: impl IntoIterator<Item = (String, String)>) -> String {
    rows.into_iter().fold(format!("| {header} |\n|---|---|"), |table, (key, value)| {
        format!("{table}\n| {} | {} |", plain(&key), plain(&value))
    })
}

impl<'a> Card<'a> {
    pub fn new(
        export: &'a RunExport<'a>,
        model: &ModelFolders,
        origin: Origin,
        format: Option<&'a ChatFormat>,
    ) -> Result<Self> {
        let mut adapter = model
            .adapter
            .as_deref()
            .filter(|_| export.request.kind == ArtifactKind::Adapter)
            .map(AdapterConfig::read)
            .transpose()?
            .flatten();
        let own_base = adapter.as_mut().filter(|adapter| adapter.base_model_name_or_path == RunFolder::BASE_FROM_MODEL);
        let takes_base = own_base.is_some() && export.is_portable;
        own_base.into_iter().for_each(|adapter| adapter.base_model_name_or_path = model.base.to_string_lossy().into());
        let (base, whole) =
            (ModelConfig::read(&model.base).ok(), AdapterConfig::model_config(model).ok().map(|(config, _)| config));
        let has_added_rows = base.zip(whole.as_ref()).is_some_and(|(base, whole)| base.vocabulary != whole.vocabulary);
        let is_multi_label =
            whole.and_then(|config| config.task_head).is_some_and(|head| head.problem == Problem::MultiLabel);
        Ok(Self { export, format, adapter, takes_base, has_added_rows, is_multi_label, gguf: None, notes: &[], origin })
    }

    pub fn text(&self) -> Result<String> {
        let RunExport { run, name, request, published, .. } = self.export;
        let summary = run.summary()?.filter(|_| request.step.is_none());
        let (language, usage) = self.usage();
        let sections = [
            ("Use", Some(fenced(language, &usage))),
            ("Notes", Some(self.notes.iter().map(|note| format!("- {}", plain(note))).collect::<Vec<_>>().join("\n"))),
            ("Prompt format", self.prompt_format()),
            ("Training", Some(self.training(summary.as_ref()))),
            ("Scores", self.scores(summary.as_ref())),
            (
                "Emissions",
                summary
                    .as_ref()
                    .and_then(|summary| summary.emissions.as_ref())
                    .map(|emissions| format!("{emissions}.")),
            ),
        ];
        let mut text = format!(
            "---\n{}---\n\n# {}\n\n{}\n",
            to_yaml(&self.metadata(summary.as_ref()))?,
            plain(name),
            self.introduction()
        );
        text.extend(
            sections.into_iter().filter_map(|(title, body)| {
                Some(format!("\n## {title}\n\n{}\n", body.filter(|body| !body.is_empty())?))
            }),
        );
        let published =
            published.filter(|published| request.kind == ArtifactKind::Card && published.kind == ArtifactKind::Merged);
        Ok(published.and_then(|published| with_repository(&text, &published.repository)).map_or(text, |(card, _)| card))
    }

    fn metadata(&self, summary: Option<&Summary>) -> Value {
        let (recipe, mut keys) = (self.export.recipe, json!(self.origin));
        let library =
            [(self.gguf.is_some(), "gguf"), (self.adapter.is_some(), "peft")].into_iter().find(|(applies, _)| *applies);
        keys["library_name"] = library.map_or("transformers", |(_, name)| name).into();
        keys["pipeline_tag"] = match recipe.task {
            Task::Seq2seq => json!(recipe.data.reading.target_language.as_ref().map(|_| "translation")),
            Task::Classification | Task::Regression => "text-classification".into(),
            _ => "text-generation".into(),
        };
        let datasets = recipe
            .data
            .train
            .places()
            .into_iter()
            .filter_map(|place| Some(luthier_recipe::split_revision(&place.hub?).0.to_owned()));
        keys["datasets"] = json!(Some(datasets.collect::<Vec<_>>()).filter(|datasets| !datasets.is_empty()));
        keys["tags"] = json!(["luthier"]);
        if let Some(emissions) = summary.and_then(|summary| summary.emissions.as_ref()) {
            let training_type = if recipe.is_fresh() { "pre-training" } else { "fine-tuning" };
            keys["co2_eq_emissions"] = json!({"emissions": (emissions.co2_grams * 1e4).round() / 1e4, "source": "Luthier", "training_type": training_type});
        }
        keys.as_object_mut().into_iter().for_each(|keys| keys.retain(|_, value| !value.is_null()));
        keys
    }

    fn introduction(&self) -> String {
        let (RunExport { recipe, request, .. }, Origin { base_model, license, license_name, .. }) =
            (self.export, &self.origin);
        let what = if self.adapter.is_some() { "A LoRA adapter" } else { "A model" };
        let step = request.step.map(|step| format!(", as it was at step {step}")).unwrap_or_default();
        if recipe.is_fresh() {
            return format!(
                "{what} that was trained from random weights with Luthier, for the task `{}`{step}.",
                recipe.task
            );
        }
        let base = plain(&base_model.clone().unwrap_or_else(|| records::short_place(&recipe.model.to_string())));
        let terms = match license_name.as_ref().or(license.as_ref()) {
            Some(license) => format!("The base model's licence is {}.", plain(license)),
            None => "The base model's files name no licence; look it up before you share this one.".into(),
        };
        format!("{what} that was fine-tuned from {base} with Luthier, for the task `{}`{step}. {terms}", recipe.task)
    }

    fn prompt_format(&self) -> Option<String> {
        let (format, task) = (self.format?, self.export.recipe.task);
        if matches!(task, Task::Chat | Task::Preference) || (format.markers().is_some() && task.has_head()) {
            let prompt = fenced("text", &format.readable_prompt(&[Message::new(Role::User, "{prompt}")]).ok()?);
            let end = if task.has_head() {
                String::new()
            } else {
                format!("\n\nAn answer ends with {}.", plain(format.end_token()))
            };
            return Some(format!("The chat template writes a prompt so:\n\n{prompt}{end}"));
        }
        let labels = self
            .export
            .recipe
            .data
            .labels
            .as_ref()
            .map(|labels| format!("\n\nIts outputs are {}.", plain(&labels.join(", "))));
        Some(format!(
            "{}{}",
            fenced("text", &format!("{}{{text}}", self.prefix().unwrap_or_default())),
            labels.unwrap_or_default()
        ))
    }

    fn training(&self, summary: Option<&Summary>) -> String {
        let recipe = self.export.recipe;
        let place = |(key, place): (&str, luthier_recipe::Place)| {
            let name = place.dataset_id().and_then(|id| self.export.datasets.get(id)).cloned();
            (key.into(), name.unwrap_or_else(|| records::short_place(&luthier_fetch::data::describe(&place))))
        };
        let share = match recipe.data.validation.get() {
            Some(Validation::Share(share)) => Some(("data.validation".into(), format!("{share} of the rows"))),
            _ => None,
        };
        let keys = "quantization lora.rank lora.alpha lora.dropout lora.targets training.epochs training.steps training.batch_size \
            training.learning_rate training.schedule training.optimizer training.loss training.seed data.max_length";
        let all = json!(recipe);
        let setting = |key: &str| match all.pointer(&format!("/{}", key.replace('.', "/")))? {
            Value::Null => None,
            value => Some((key.into(), value.to_string().replace(['"', '[', ']'], "").replace(',', ", "))),
        };
        let model = ("model".into(), recipe.model.name().map_or(recipe.model.to_string(), records::short_place));
        let rows = [model].into_iter().chain(recipe.data.places().into_iter().map(place)).chain(share);
        let done = summary
            .filter(|summary| summary.steps > 0)
            .map(|summary| format!("It took {} steps, over {} tokens. ", summary.steps, summary.tokens));
        format!(
            "{}recipe.yaml has every setting.\n\n{}",
            done.unwrap_or_default(),
            table("Setting | Value", rows.chain(keys.split_whitespace().filter_map(setting)))
        )
    }

    fn scores(&self, summary: Option<&Summary>) -> Option<String> {
        let at_step = |wanted: u32| {
            records::events(self.export.run).find_map(|event| match event {
                Event::Evaluated { step, scores, .. } if step == wanted as usize => Some(scores),
                _ => None,
            })
        };
        let scores: Scores = self.export.request.step.map_or_else(|| summary?.validation.clone(), at_step)?;
        let signature = |name: &String| summary?.signatures.get(name).map(|signature| format!(" ({signature})"));
        let rows = scores
            .iter()
            .map(|(name, score)| (name.clone(), format!("{score:.4}{}", signature(name).unwrap_or_default())));
        let rounding = if self.gguf.is_some() || self.export.request.dtype.is_some() {
            ", before any rounding for this export"
        } else {
            ""
        };
        Some(format!("On the validation rows{rounding}:\n\n{}", table("Metric | Score", rows)))
    }
}
