//! A file's shape, and the roles of its columns, from their names and the first rows.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use luthier_recipe::{Column, Reading, Task, Trees, is_same_language};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{messages::is_absent, names::*, number};
use crate::{GPT2_IDS, Row, as_text, listed};

/// Sparse rows may bring new keys without end; past this many, those of no usual name are not tracked.
const MOST_NAMES: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    Preference,
    Chat,
    Translation,
    Labels,
    Scores,
    Text,
}

impl From<Task> for Shape {
    fn from(task: Task) -> Self {
        match task {
            Task::Chat => Self::Chat,
            Task::Text => Self::Text,
            Task::Seq2seq => Self::Translation,
            Task::Preference => Self::Preference,
            Task::Classification => Self::Labels,
            Task::Regression => Self::Scores,
        }
    }
}

impl Shape {
    const ALL: [Self; 6] = [Self::Preference, Self::Chat, Self::Translation, Self::Labels, Self::Scores, Self::Text];

    pub fn noun(self) -> &'static str {
        match self {
            Self::Preference => "preference pairs",
            Self::Chat => "conversations",
            Self::Translation => "translations",
            Self::Labels => "text with labels",
            Self::Scores => "text with scores",
            Self::Text => "plain text",
        }
    }

    /// The two that it needs most come first.
    fn roles(self) -> &'static [&'static str] {
        match self {
            Self::Preference => &[
                "chosen",
                "rejected",
                "rejected_prompt",
                "prompt",
                "input",
                "system",
                "messages",
                "tools",
                "id",
                "parent_id",
            ],
            Self::Chat => &["prompt", "answer", "input", "system", "messages", "tools", "id", "parent_id"],
            Self::Translation => &["source", "target"],
            Self::Labels => &["text", "label", "text_pair"],
            Self::Scores => &["text", "score", "text_pair"],
            Self::Text => &["text"],
        }
    }
}

pub struct Layout {
    pub shape: Shape,
    pub names: Names,
    /// Where a translation is by language: the two columns, or the two keys within a `translation` column.
    pub direction: Option<(String, String)>,
    /// Whether some score shows that a comma marks decimals, as 4,75 does and 4,750 does not.
    pub has_decimal_comma: bool,
    /// Between the texts of a role with several columns.
    pub separator: String,
    pub trees: Trees,
    known: HashSet<String>,
    /// Whether the roles may surprise even if every column is used.
    is_by_position: bool,
}

impl Layout {
    pub fn find(head: &[Row], reading: &Reading, wanted: Option<Shape>) -> Result<Self> {
        let mut seen = HashSet::new();
        let all: Vec<_> =
            head.iter().flat_map(|row| row.cells.keys()).filter(|name| seen.insert(*name)).cloned().collect();
        let given = Names::new(all, &reading.columns)?;
        let stray_role = |shape: Shape| {
            given.taken.iter().map(|(role, _)| role).find(|role| !shape.roles().contains(&role.as_str()))
        };
        let attempt = |shape| Self::attempt(shape, given.clone(), head, reading, wanted.is_some());
        let columns = listed(&given.all);
        if let Some(shape) = wanted {
            if let Some(role) = stray_role(shape) {
                bail!("data.columns.{role} has no place in {}", shape.noun());
            }
            return attempt(shape)?.with_context(|| {
                let example: Vec<_> = shape.roles().iter().take(2).map(|role| format!("{role}: NAME")).collect();
                let other = Self::find(head, &Reading::default(), None).map(|other| match other.shape {
                    Shape::Text => ". It can be learned as plain text, with `task: text`",
                    Shape::Chat => ". It holds conversations, for `task: chat`",
                    Shape::Preference => ". It holds preference pairs, for `task: preference`",
                    Shape::Labels => ". It holds text with labels, for `task: classification`",
                    Shape::Scores => ". It holds text with scores, for `task: regression`",
                    Shape::Translation => ". It holds translations, for `task: seq2seq`",
                });
                let (noun, example, other) = (shape.noun(), example.join(", "), other.unwrap_or_default());
                format!("found no {noun} among the columns {columns}; name them in the recipe, as in `data.columns: {{{example}}}`{other}")
            });
        }
        let mut found: Vec<Self> = Vec::new();
        for shape in Shape::ALL.into_iter().filter(|&shape| stray_role(shape).is_none()) {
            // Preference pairs hold a conversation, and every shape holds text.
            let is_implied =
                found.first().is_some_and(|first| first.shape == Shape::Preference || shape == Shape::Text);
            found.extend(if is_implied { None } else { attempt(shape)? });
        }
        // A translation can be learned as a conversation, where that is asked for.
        if let [chat, translation] = &found[..]
            && translation.shape == Shape::Translation
            && !chat.is_by_position
            && chat.names.taken.iter().all(|(_, name)| translation.names.taken.iter().any(|(_, same)| same == name))
        {
            found.remove(0);
        }
        if found.len() > 1 {
            let choices: Vec<_> = found
                .iter()
                .map(|layout| format!("{} ({})", layout.shape.noun(), layout.names.recipe_line()))
                .collect();
            bail!("it could hold {}; settle it with one of those lines", choices.join(", or "));
        }
        found.pop().with_context(|| {
            format!("the columns {columns} have no usual names; give their roles, as in `data.columns: {{prompt: NAME, answer: NAME}}`")
        })
    }

    fn attempt(
        shape: Shape,
        mut names: Names,
        head: &[Row],
        reading: &Reading,
        is_wanted: bool,
    ) -> Result<Option<Self>> {
        let is_bare = names.taken.is_empty() && names.all.iter().all(|name| name.starts_with("column "));
        let is_by_position =
            is_bare || reading.columns.given().iter().any(|(_, column)| matches!(column, Column::Position(_)));
        let (values, mut direction) = (Values(head), None);
        let is_found = match shape {
            _ if is_bare => by_content(shape, &mut names, values, is_wanted),
            Shape::Chat => conversation(&mut names, values, reading, &mut direction)?,
            Shape::Preference => {
                names.guess("chosen", CHOSEN)?
                    && names.guess("rejected", REJECTED)?
                    && context(&mut names, values).map(|_| true)?
            }
            Shape::Translation => {
                translation(&mut names, values, reading, &mut direction)?
                    || (is_wanted
                        && names.guess("source", &[PROMPT, LONG_TEXT].concat())?
                        && names.guess("target", &[ANSWER, SUMMARY].concat())?)
            }
            Shape::Labels | Shape::Scores => judged_text(shape, &mut names, values, is_wanted)?,
            Shape::Text => {
                names.guess("text", &["text"])?
                    || names.guess(GPT2_IDS, &[GPT2_IDS])?
                    || names.guess("text", TEXT)?
                    || only_column(&mut names, values)
            }
        };
        let known = names.all.iter().cloned().collect();
        let is_decimal = |text: &str| text.contains(',') && number(text).is_ok();
        let has_decimal_comma = names
            .taken
            .iter()
            .any(|(role, column)| role == "score" && values.of(column).filter_map(Value::as_str).any(is_decimal));
        let (separator, trees) =
            (reading.column_separator.clone().unwrap_or("\n\n".into()), reading.trees.unwrap_or(Trees::EachAnswer));
        Ok(is_found.then_some(Self {
            shape,
            names,
            direction,
            has_decimal_comma,
            separator,
            trees,
            known,
            is_by_position,
        }))
    }

    /// A later row may bring a column that the first ones lack. Gives a note on any that goes unused.
    pub fn admit(&mut self, row: &Row, reading: &Reading) -> Result<Option<String>> {
        let is_new = |name: &&String| !self.known.contains(*name) && (self.known.len() < MOST_NAMES || is_known(name));
        let new: Vec<_> = row.cells.keys().filter(is_new).cloned().collect();
        if new.is_empty() {
            return Ok(None);
        }
        self.known.extend(new.iter().cloned());
        self.names.all.extend(new.iter().cloned());
        if matches!(self.shape, Shape::Chat | Shape::Preference) {
            let was_tree = self.is_tree();
            optional_roles(&mut self.names, reading.columns.prompt.is_some())?;
            ensure!(self.is_tree() == was_tree, "give the first row a `parent_id` too, which may be null");
        }
        let unused: Vec<_> = self.names.free().filter(|name| new.contains(name)).collect();
        Ok((!unused.is_empty()).then(|| format!("not using {}, first seen at line {}", listed(unused), row.line)))
    }

    pub fn is_tree(&self) -> bool {
        self.names.has("parent_id")
    }

    pub fn columns(&self) -> BTreeMap<String, String> {
        let all =
            |(role, name): &(String, String)| self.names.several(role).map_or(name.clone(), |names| names.join(", "));
        self.names.taken.iter().map(|taken| (taken.0.clone(), all(taken))).collect()
    }

    /// Which columns are used, where that may surprise.
    pub fn note(&self) -> Option<String> {
        let used: Vec<_> =
            self.names.taken.iter().map(|(role, name)| format!("{} as the {role}", listed([name]))).collect();
        let unused: Vec<_> = self.names.free().filter(|name| normalised(name) != "id").collect();
        match (&unused[..], self.is_by_position) {
            ([], false) => None,
            ([], true) => Some(format!("using {}", used.join(", "))),
            _ => Some(format!("using {}; not using {}", used.join(", "), listed(&unused))),
        }
    }

    /// What to try if the rows turn out to be of no use.
    pub fn advice(&self, head: &[Row]) -> Option<String> {
        let (prompt, answer) = (self.names.get("prompt")?, self.names.get("answer")?);
        let advice = || format!("To learn the text alone, set `task: text` and `data.columns: {{text: {prompt}}}`.");
        Values(head).of(answer).next().is_none().then(advice)
    }
}

#[derive(Clone, Copy)]
struct Values<'a>(&'a [Row]);

impl<'a> Values<'a> {
    /// Those that are not empty.
    fn of(self, column: &'a str) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter_map(move |row| row.cells.get(column)).filter(|value| !is_absent(value))
    }

    /// Whether the column is mostly numbers, not all of them whole.
    fn are_fractions(self, column: &str) -> bool {
        let numbers: Vec<_> = self.of(column).filter_map(|value| number(&as_text(value)).ok()).collect();
        2 * numbers.len() > self.of(column).count() && numbers.iter().any(|number| number.fract() != 0.0)
    }
}

fn only_column(names: &mut Names, values: Values) -> bool {
    let [only] = &names.all.clone()[..] else { return false };
    names.take("text", only);
    values.of(only).all(Value::is_string)
}

/// A table without a header: one or two texts, and perhaps a last column of labels or scores.
fn by_content(shape: Shape, names: &mut Names, values: Values, is_wanted: bool) -> bool {
    let all = names.all.clone();
    let Some(last) = all.last() else { return false };
    let cells: Vec<_> = values.of(last).map(as_text).collect();
    let is_scored = values.are_fractions(last) || (is_wanted && shape == Shape::Scores);
    let is_labelled = !is_scored
        && (2 * cells.iter().collect::<HashSet<_>>().len() <= cells.len() || (is_wanted && shape == Shape::Labels))
        && cells.iter().all(|cell| cell.len() <= 60);
    let judged = if is_scored { "score" } else { "label" };
    let roles: &[&str] = match (shape, all.len()) {
        (Shape::Text, 1) => &["text"],
        (Shape::Chat | Shape::Translation, 2) if !is_scored && !is_labelled => &shape.roles()[..2],
        (Shape::Scores, _) if !is_scored => &[],
        (Shape::Labels, _) if !is_labelled => &[],
        (Shape::Scores | Shape::Labels, 2) => &["text", judged],
        (Shape::Scores | Shape::Labels, 3) => &["text", "text_pair", judged],
        _ => &[],
    };
    roles.iter().zip(&all).for_each(|(role, name)| names.take(role, name));
    !roles.is_empty()
}

/// The prompt, or the messages, and all that goes with them.
fn context(names: &mut Names, values: Values) -> Result<bool> {
    let is_prompt_given = names.has("prompt");
    let holds_lists =
        |name: &String| values.of(name).next().is_none_or(|value| as_text(value).trim_start().starts_with('['));
    let may_be_messages = !["prompt", "answer", "input"].iter().any(|role| names.has(role))
        && names.usual(MESSAGES).iter().any(holds_lists);
    // Beside whole conversations as the two answers, `messages` only repeats the better one.
    let is_repeat = names.get("chosen").is_some_and(|chosen| values.of(chosen).any(|value| value.get(1).is_some()));
    let has_messages = names.has("messages") || (may_be_messages && !is_repeat && names.guess("messages", MESSAGES)?);
    let is_found = has_messages || {
        let has_answer = names.has("chosen") || names.guess("answer", ANSWER)?;
        let answer = names.get("answer").map(normalised).unwrap_or_default();
        let is_answered = names.get("answer").is_some_and(|answer| values.of(answer).next().is_some());
        let fallback: &[&str] = match answer.as_str() {
            // Beside anything else, `user` is more often a name, and `source` a provenance.
            "assistant" => &["user"],
            "target" => &["source"],
            _ if is_answered => &["text", "context"],
            _ => &[],
        };
        has_answer
            && (names.guess("prompt", PROMPT)?
                || names.guess("prompt", &["input", "inputs"])?
                || names.guess("prompt", fallback)?)
    };
    optional_roles(names, is_prompt_given)?;
    Ok(is_found)
}

fn optional_roles(names: &mut Names, is_prompt_given: bool) -> Result<()> {
    names.guess("system", SYSTEM)?;
    names.guess("tools", &["tools", "functions"])?;
    if names.has("prompt") {
        // A prompt that the recipe names is the whole prompt.
        names.guess("input", if is_prompt_given { &[] } else { INPUT })?;
        names.guess("history", &["history"])?;
    }
    if names.guess("parent_id", &["parent_id", "parentid"])? && !names.has("id") {
        let has_id = names.guess("id", &["id"])? || names.guess("id", &["message_id"])?;
        ensure!(has_id, "it has parents, but no `id`; name that column with `data.columns: {{id: NAME}}`");
    }
    Ok(())
}

/// From a prompt and an answer, a list of messages, a tree with a message in each row, or a translation.
fn conversation(
    names: &mut Names,
    values: Values,
    reading: &Reading,
    direction: &mut Option<(String, String)>,
) -> Result<bool> {
    let untouched = names.clone();
    if context(names, values)? {
        let is_judged = names
            .usual(&["label"])
            .iter()
            .any(|label| values.of(label).any(|value| as_text(value).eq_ignore_ascii_case("false")));
        let line = names.recipe_line();
        ensure!(
            !is_judged || !untouched.taken.is_empty(),
            "its `label` marks some answers as bad; remove those rows, or learn them all with {line}"
        );
        return Ok(true);
    }
    if names.has("parent_id") && !names.has("answer") && names.guess("speaker", &["role"])? {
        return names.guess("turn", &["text", "content"]);
    }
    *names = untouched;
    let is_translation = names.taken.is_empty() && translation(names, values, reading, direction)?;
    for (role, _) in &mut names.taken {
        *role = role.replace("source", "prompt").replace("target", "answer");
    }
    Ok(is_translation)
}

fn translation(
    names: &mut Names,
    values: Values,
    reading: &Reading,
    direction: &mut Option<(String, String)>,
) -> Result<bool> {
    let nested = names.usual(&["translation"]).pop().filter(|_| names.taken.is_empty());
    let keys = nested.as_ref().and_then(|column| super::messages::structured(values.of(column).next()?).ok());
    let keys: Option<Vec<String>> = keys.and_then(|value| Some(value.as_object()?.keys().cloned().collect()));
    let is_code = |name: &&String| {
        name.len() == 2
            && (name.chars().all(|c| c.is_ascii_lowercase()) || name.chars().all(|c| c.is_ascii_uppercase()))
            && normalised(name) != "id"
    };
    let codes: Vec<_> = names.free().filter(is_code).cloned().collect();
    let asked = [&reading.source_language, &reading.target_language];
    let is_column = |language: &String| {
        names.named(language).is_some()
            || (names.usual(SOURCE).is_empty() && names.all.iter().any(|name| is_same_language(name, language)))
    };
    let are_columns = asked.iter().all(|language| language.as_ref().is_some_and(is_column));
    let choices = match keys {
        Some(ref keys) => keys.clone(),
        None if are_columns && names.taken.is_empty() => names.all.clone(),
        None if names.usual(SOURCE).is_empty() && names.taken.is_empty() && codes.len() > 1 => codes,
        None => return Ok(names.guess("source", SOURCE)? && names.guess("target", TARGET)?),
    };
    let find = |language: &String| {
        let found = choices.iter().find(|choice| normalised(choice) == normalised(language));
        let mut alike = choices.iter().filter(|choice| is_same_language(choice, language));
        let found = found.or(alike.next().filter(|_| alike.next().is_none()));
        found.with_context(|| format!("there is no language `{language}`; the file has {}", listed(&choices)))
    };
    let other = |one: &String| choices.iter().find(|other| *other != one).filter(|_| choices.len() == 2);
    let (source, target) = (asked[0].as_ref().map(find).transpose()?, asked[1].as_ref().map(find).transpose()?);
    let source = source.or_else(|| target.map_or(choices.first(), other));
    let Some((source, target)) = source.and_then(|source| Some((source, target.or_else(|| other(source))?))) else {
        bail!(
            "it has the languages {}; choose two with `data.source_language` and `data.target_language`",
            listed(&choices)
        );
    };
    ensure!(source != target, "data.source_language and data.target_language are the same");
    *direction = Some((source.clone(), target.clone()));
    match nested.filter(|_| keys.is_some()) {
        Some(column) => names.take("translation", &column),
        None => [("source", source), ("target", target)].into_iter().for_each(|(role, name)| names.take(role, name)),
    }
    Ok(true)
}

fn judged_text(shape: Shape, names: &mut Names, values: Values, is_wanted: bool) -> Result<bool> {
    let (role, usual) = if shape == Shape::Scores { ("score", SCORE) } else { ("label", LABEL) };
    // Beside an answer, a category or a score is about the conversation.
    let is_chat = !names.usual(ANSWER).iter().all(|name| normalised(name) == "target")
        || !names.usual(&[MESSAGES, &["parent_id"]].concat()).is_empty();
    let is_pair = !names.usual(&["target"]).is_empty();
    let fallback = if is_pair { Vec::new() } else { [PROMPT, &["input"]].concat() };
    if (is_chat && names.taken.is_empty())
        || !(names.guess("text", &["text"])? || names.guess("text", TEXT)? || names.guess("text", &fallback)?)
    {
        return Ok(false);
    }
    names.guess("text_pair", TEXT_PAIR)?;
    // A `label` of fractions is a score.
    let fractions = names.usual(LABEL).into_iter().find(|name| values.are_fractions(name));
    match fractions.filter(|_| !names.has(role)) {
        Some(_) if shape == Shape::Labels => Ok(false),
        Some(name) if names.usual(SCORE).is_empty() => names.guess(role, &[&normalised(&name)]),
        _ if shape == Shape::Labels || !is_wanted => Ok(names.guess(role, &usual[..1])? || names.guess(role, usual)?),
        // Where scores are asked for, a `label` of whole numbers is one too.
        _ => Ok(names.guess(role, &usual[..1])?
            || names.guess(role, usual)?
            || names.guess(role, &["label", "labels", "target"])?),
    }
}
