//! Where rows come from, and how they are read. The doc comments are the user's reference.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::OrNone;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Data {
    /// A file, folder, URL or dataset id; a mapping with the keys below; or a list of these, to mix.
    pub train: Sources,
    /// A share of the training rows to hold out, anything that `train` takes, or `none`.
    #[serde(default = "default_validation")]
    pub validation: OrNone<Validation>,
    #[serde(flatten)]
    pub reading: Reading,
    /// Use only the first N rows of each training source.
    #[serde(default)]
    #[schemars(range(min = 1))]
    pub limit: Option<usize>,
    /// Use only the first N validation rows.
    #[serde(default)]
    #[schemars(range(min = 1))]
    pub validation_limit: Option<usize>,
    /// Use a seeded share of the training rows, in whole conversation trees, and at least 10 rows.
    #[serde(default)]
    #[schemars(range(max = 1), extend("exclusiveMinimum" = 0))]
    pub sample: Option<f64>,
    /// The same for the validation rows.
    #[serde(default)]
    #[schemars(range(max = 1), extend("exclusiveMinimum" = 0))]
    pub validation_sample: Option<f64>,
    /// Train on the validation rows as well, so that their scores no longer show overfitting.
    #[serde(default)]
    pub train_on_validation: bool,
    /// The most tokens in a row, or on each side of `task: seq2seq`. When absent, 2048 or the model's context, whichever is less.
    #[serde(default)]
    #[schemars(range(min = 4))]
    pub max_length: Option<usize>,
    /// The system prompt of conversations that have none: in training, in chat and in exports.
    #[serde(default)]
    pub system_prompt: Option<String>,
    /// For `task: seq2seq`, text before each source, such as `summarize: `. When absent, T5 gets its words for translating.
    #[serde(default)]
    pub prefix: Option<String>,
    /// Which tokens of a conversation are learned.
    #[serde(default)]
    pub learn: Learn,
    /// Write turns with these markers, in place of the model's chat template.
    #[serde(default)]
    pub markers: Option<Markers>,
    /// Texts that each become one token. The embedding grows to hold them.
    #[serde(default)]
    #[schemars(length(max = 100_000), inner(length(min = 1)))]
    pub added_tokens: Vec<String>,
    /// Replace the names that public data gives its assistant.
    #[serde(default)]
    pub rename: Option<Rename>,
    /// A classifier's labels, or the names of a regression's outputs, in order. When absent, from the model or the data.
    #[serde(default)]
    #[schemars(length(min = 1))]
    pub labels: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Learn {
    #[default]
    Answers,
    LastAnswer,
    All,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Markers {
    /// Before a system prompt.
    pub system: String,
    /// Before each prompt.
    pub prompt: String,
    /// Before each answer.
    pub answer: String,
    /// Whether the end token follows a system prompt.
    pub end_system: bool,
    /// Whether it follows each prompt.
    pub end_prompt: bool,
    /// Whether it follows each answer.
    pub end_answer: bool,
    /// Whether the tokenizer starts each turn as it would a word after a space.
    pub prefix_space: bool,
}

impl Default for Markers {
    fn default() -> Self {
        let [system, prompt, answer] = ["<|system|>", "<|prompt|>", "<|answer|>"].map(Into::into);
        Self { system, prompt, answer, end_system: true, end_prompt: true, end_answer: true, prefix_space: false }
    }
}

impl Markers {
    /// Those that are more than spaces, trimmed.
    pub fn words(&self) -> Vec<String> {
        let trimmed = [&self.system, &self.prompt, &self.answer].map(|marker| marker.trim().to_owned());
        trimmed.into_iter().filter(|marker| !marker.is_empty()).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rename {
    /// In place of Open Assistant, Assistant and ChatGPT.
    pub assistant: String,
    /// In place of LAION and OpenAI.
    pub maker: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Validation {
    Share(#[schemars(extend("exclusiveMinimum" = 0, "exclusiveMaximum" = 1))] f64),
    Sources(Sources),
}

fn default_validation() -> OrNone<Validation> {
    OrNone::Some(Validation::Share(0.05))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Sources {
    Several(#[schemars(length(min = 1, max = 100))] Vec<Source>),
    One(Source),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Source {
    Name(#[schemars(length(min = 1))] String),
    Place(Box<Place>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Place {
    /// A file, a folder, a dataset's id, or a URL: `https://`, `s3://`, `az://` or `kaggle://`.
    pub from: Option<String>,
    /// A Hub dataset's id, with `@REVISION` if you wish.
    pub hub: Option<String>,
    /// The Hub dataset's subset. When absent, its default.
    pub subset: Option<String>,
    /// Which of its named splits. When absent, `train`; under `data.validation`, `validation` or else `test`.
    pub split: Option<String>,
    /// Parallel text: the file of sentences to translate, one a line.
    pub source: Option<String>,
    /// Parallel text: the file of their translations.
    pub target: Option<String>,
    /// In a mix, this source's share of each epoch. Without weights, each row comes once.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub weight: Option<f64>,
    /// In place of `data.columns`, for this source.
    pub columns: Option<Columns>,
}

/// Each of these is found from the file when absent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Reading {
    pub columns: Columns,
    /// What joins the texts of a role that has several columns. When absent, a blank line.
    pub column_separator: Option<String>,
    /// In conversation trees: learn `each_answer` once, or all answers on the path to `each_row`, or to the `leaves`.
    pub trees: Option<Trees>,
    /// How to read a text file: `text` is one document, and `lines` a row for each line. When absent, by its name and content.
    pub format: Option<Format>,
    /// The files' text encoding, such as `windows-1252`. Detected when absent.
    pub encoding: Option<String>,
    /// The character between a CSV's cells, or `tab`. Detected when absent.
    pub delimiter: Option<String>,
    /// The character that quotes a CSV's cells, or `none`. Detected when absent.
    pub quote: Option<String>,
    /// Whether a CSV or a sheet has a row of column names. Detected when absent.
    pub header: Option<bool>,
    /// The name of the workbook's sheet to read.
    pub sheet: Option<String>,
    /// The language to translate from, such as `en`, and its key or column: see [Translation](translation.md#languages).
    pub source_language: Option<String>,
    /// The language to translate into.
    pub target_language: Option<String>,
    /// What a row that cannot be used does. When absent, `fail`, unless its dataset was made with `skip`.
    pub bad_rows: Option<BadRows>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Csv,
    Json,
    Text,
    Lines,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Trees {
    EachAnswer,
    EachRow,
    Leaves,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum BadRows {
    Fail,
    Skip,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Columns {
    /// The user's message: a column's name or 1-based position, or several to join. Every column is guessed when absent.
    pub prompt: Option<OneOrMore>,
    /// Text added to the prompt on a new line, such as Alpaca's `input`. Not guessed if `prompt` is given.
    pub input: Option<Column>,
    /// The answer to learn.
    pub answer: Option<Column>,
    /// The row's system prompt, or `false` to use none.
    pub system: Option<Optional>,
    /// A whole conversation, in place of a prompt and an answer.
    pub messages: Option<Column>,
    /// The definitions of the tools that a conversation may call.
    pub tools: Option<Column>,
    /// What another row's `parent_id` calls this one.
    pub id: Option<Column>,
    /// The row whose conversation this one continues, or `false` to take each row alone.
    pub parent_id: Option<Optional>,
    /// The better answer of a preference pair.
    pub chosen: Option<Column>,
    /// The worse one.
    pub rejected: Option<Column>,
    /// The worse answer's own prompt, where it differs.
    pub rejected_prompt: Option<Column>,
    /// The text to translate or rewrite, or several columns to join.
    pub source: Option<OneOrMore>,
    /// Its translation.
    pub target: Option<Column>,
    /// Text on its own, or with a label or a score; or several columns to join.
    pub text: Option<OneOrMore>,
    /// A second text that the label or score is about.
    pub text_pair: Option<Column>,
    /// A label, or a list of them; or several columns of 0 and 1, each named for a label.
    pub label: Option<OneOrMore>,
    /// A number, or a list of them; or several columns of numbers.
    pub score: Option<OneOrMore>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Column {
    Position(#[schemars(range(min = 1))] usize),
    Name(String),
}

/// A role that is guessed unless it is `false`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Optional {
    Guessed(bool),
    Column(Column),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum OneOrMore {
    More(#[schemars(length(min = 1))] Vec<Column>),
    One(Column),
}

impl OneOrMore {
    pub fn all(&self) -> &[Column] {
        match self {
            Self::More(columns) => columns,
            Self::One(column) => std::slice::from_ref(column),
        }
    }
}

/// What a model with an encoder is to do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Direction {
    pub source_language: Option<String>,
    pub target_language: Option<String>,
    pub prefix: Option<String>,
}

impl Direction {
    /// Each with its key.
    pub fn languages(&self) -> [(&'static str, Option<&str>); 2] {
        [("source_language", self.source_language.as_deref()), ("target_language", self.target_language.as_deref())]
    }

    /// With what it leaves open taken from `trained`, whose prefix holds only for its own languages.
    pub fn or(self, trained: Self) -> Self {
        let (source_language, target_language) = (
            self.source_language.or(trained.source_language.clone()),
            self.target_language.or(trained.target_language.clone()),
        );
        let is_same = source_language == trained.source_language && target_language == trained.target_language;
        Self { prefix: self.prefix.or(trained.prefix.filter(|_| is_same)), source_language, target_language }
    }
}

impl Data {
    pub fn direction(&self) -> Direction {
        let Reading { source_language, target_language, .. } = self.reading.clone();
        Direction { source_language, target_language, prefix: self.prefix.clone() }
    }

    /// Every source with its key, those for training first.
    pub fn places(&self) -> Vec<(&'static str, Place)> {
        let validation = self.validation_sources().map(Sources::places).unwrap_or_default();
        let train = self.train.places().into_iter().map(|place| ("data.train", place));
        train.chain(validation.into_iter().map(|place| ("data.validation", place))).collect()
    }

    pub fn validation_sources(&self) -> Option<&Sources> {
        match self.validation.get()? {
            Validation::Sources(sources) => Some(sources),
            Validation::Share(_) => None,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (key, place) in self.places() {
            place.check().map_err(|error| error.context(key))?;
            ensure!(key == "data.train" || place.weight.is_none(), "{key}: only training sources take a `weight`");
        }
        let places = self.train.places();
        let weighted = places.iter().filter(|place| place.weight.is_some()).count();
        ensure!(weighted == 0 || weighted == places.len(), "data.train: give every source a `weight`, or none");
        ensure!(weighted != 1, "data.train: a `weight` needs another source to be mixed with");
        self.reading.columns.check()
    }
}

pub fn resolve_max_length(max_length: &mut Option<usize>, context: usize) -> Result<usize> {
    let max_length = *max_length.get_or_insert(context.min(2048));
    ensure!(max_length <= context, "data.max_length: {max_length} is past the model's context of {context}");
    Ok(max_length)
}

impl Sources {
    pub fn places(&self) -> Vec<Place> {
        let place = |source: &Source| match source {
            Source::Name(name) => Place { from: Some(name.clone()), ..Place::default() },
            Source::Place(place) => (**place).clone(),
        };
        match self {
            Self::Several(sources) => sources.iter().map(place).collect(),
            Self::One(source) => vec![place(source)],
        }
    }
}

impl Place {
    pub fn check(&self) -> Result<()> {
        let given = [&self.from, &self.hub, &self.source].into_iter().flatten().count();
        let is_paired = self.source.is_some() == self.target.is_some();
        ensure!(given == 1 && is_paired, "give one of `from`, `hub`, and `source` with `target`");
        ensure!(self.subset.is_none() || self.hub.is_some(), "only a Hub dataset has a `subset`");
        self.columns.iter().try_for_each(Columns::check)
    }

    /// The recipe's way of reading, with this source's own columns.
    pub fn reading(&self, shared: &Reading) -> Reading {
        Reading { columns: self.columns.clone().unwrap_or_default(), ..Reading::default() }.or(shared)
    }

    pub fn dataset_id(&self) -> Option<&str> {
        self.from.as_deref().filter(|name| is_dataset_id(name))
    }

    /// Whether it names files of the machine that reads it.
    pub fn is_path(&self) -> bool {
        self.from.as_ref().or(self.source.as_ref()).is_some_and(|name| is_path(name))
    }
}

impl Reading {
    /// With what it leaves open taken from `defaults`. Columns are taken as a whole.
    pub fn or(&self, defaults: &Self) -> Self {
        let (own, defaults) = (self.clone(), defaults.clone());
        Self {
            columns: if own.columns == Columns::default() { defaults.columns } else { own.columns },
            column_separator: own.column_separator.or(defaults.column_separator),
            trees: own.trees.or(defaults.trees),
            format: own.format.or(defaults.format),
            encoding: own.encoding.or(defaults.encoding),
            delimiter: own.delimiter.or(defaults.delimiter),
            quote: own.quote.or(defaults.quote),
            header: own.header.or(defaults.header),
            sheet: own.sheet.or(defaults.sheet),
            source_language: own.source_language.or(defaults.source_language),
            target_language: own.target_language.or(defaults.target_language),
            bad_rows: own.bad_rows.or(defaults.bad_rows),
        }
    }
}

impl Columns {
    /// Each column that has a role.
    pub fn given(&self) -> Vec<(String, Column)> {
        let mut given = Vec::new();
        for (role, value) in serde_json::json!(self).as_object().into_iter().flatten() {
            let columns = OneOrMore::deserialize(value).into_iter().flat_map(|columns| columns.all().to_vec());
            given.extend(columns.map(|column| (role.clone(), column)));
        }
        given.sort_by(|a, b| a.0.cmp(&b.0));
        given
    }

    /// The roles that must not be guessed.
    pub fn declined(&self) -> Vec<&'static str> {
        let roles = [("system", &self.system), ("parent_id", &self.parent_id)];
        roles
            .into_iter()
            .filter(|(_, choice)| **choice == Some(Optional::Guessed(false)))
            .map(|(role, _)| role)
            .collect()
    }

    pub(crate) fn check(&self) -> Result<()> {
        let has_pair = self.prompt.is_some() || self.input.is_some() || self.answer.is_some();
        ensure!(
            self.messages.is_none() || !has_pair,
            "data.columns: give `messages`, or `prompt` and `answer`, not both"
        );
        Ok(())
    }
}

pub fn is_dataset_id(name: &str) -> bool {
    is_id("ds_", name)
}

pub(crate) fn is_id(prefix: &str, name: &str) -> bool {
    name.strip_prefix(prefix).is_some_and(|rest| !rest.is_empty() && rest.chars().all(|c| c.is_ascii_hexdigit()))
}

pub(crate) fn is_path(name: &str) -> bool {
    !name.contains("://") && !is_dataset_id(name)
}
