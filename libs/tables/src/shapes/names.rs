//! Which column plays which role: as the recipe says, or else by its usual name.

use anyhow::{Context, Result, bail, ensure};
use luthier_recipe::{Column, Columns};

use crate::listed;

pub const MESSAGES: &[&str] = &["messages", "conversations", "conversation", "chat", "dialog", "dialogue"];
pub const PROMPT: &[&str] = &["prompt", "instruction", "question", "query", "human", "problem", "prompts", "questions"];
pub const INPUT: &[&str] = &["input", "context"];
pub const ANSWER: &[&str] = &[
    "answer",
    "output",
    "response",
    "completion",
    "assistant",
    "target",
    "reply",
    "solution",
    "answers",
    "responses",
    "targets",
];
pub const SYSTEM: &[&str] = &["system", "system_prompt", "system_message"];
pub const CHOSEN: &[&str] = &["chosen", "chosen_response", "preferred_output", "preferred", "accepted"];
pub const REJECTED: &[&str] = &["rejected", "rejected_response", "non_preferred_output", "non_preferred"];
pub const SOURCE: &[&str] = &["source", "src", "source_text"];
pub const TARGET: &[&str] = &["target", "tgt", "target_text", "translation"];
/// A summary is learned as a translation is, where that is asked for.
pub const LONG_TEXT: &[&str] = &["article", "document", "text", "dialogue", "input"];
pub const SUMMARY: &[&str] = &["summary", "highlights", "abstract"];
pub const TEXT: &[&str] = &[
    "text",
    "sentence",
    "sentence1",
    "sentence_1",
    "text1",
    "text_a",
    "premise",
    "review",
    "content",
    "document",
    "body",
    "tweet",
    "comment",
    "message",
    "utterance",
];
pub const TEXT_PAIR: &[&str] = &["text_pair", "sentence2", "sentence_2", "text2", "text_b", "hypothesis"];
pub const LABEL: &[&str] = &["label", "labels", "category", "class", "intent", "sentiment", "target"];
pub const SCORE: &[&str] = &["score", "scores", "rating", "similarity", "similarity_score"];

/// Whether a row is of no use without the column of this name.
pub fn is_required(name: &str) -> bool {
    let name = normalised(name);
    [MESSAGES, PROMPT, ANSWER, CHOSEN, REJECTED, TARGET, TEXT, TEXT_PAIR, LABEL, SCORE]
        .iter()
        .any(|names| names.contains(&name.as_str()))
}

/// Whether `name` is a usual name of some role.
pub fn is_known(name: &str) -> bool {
    name.len() < 40
        && (is_required(name)
            || [INPUT, SYSTEM, SOURCE, &["id", "parent_id"]].concat().contains(&normalised(name).as_str()))
}

pub fn normalised(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-'], "_")
}

#[derive(Clone)]
pub struct Names {
    pub all: Vec<String>,
    /// Each role that has a column, and the column.
    pub taken: Vec<(String, String)>,
    declined: Vec<&'static str>,
}

impl Names {
    /// Gives the columns that the recipe names their roles.
    pub fn new(all: Vec<String>, given: &Columns) -> Result<Self> {
        let mut names = Self { all, taken: Vec::new(), declined: given.declined() };
        for (role, column) in given.given() {
            let found = match &column {
                Column::Position(position) => names.all.get(position.wrapping_sub(1)),
                Column::Name(name) => names.named(name),
            };
            let name = found
                .with_context(|| format!("data.columns.{role}: no such column; the file has {}", listed(&names.all)))?;
            ensure!(names.free().any(|free| free == name), "data.columns: `{name}` cannot have two roles");
            names.taken.push((role, name.clone()));
        }
        Ok(names)
    }

    pub fn named(&self, name: &str) -> Option<&String> {
        self.all
            .iter()
            .find(|known| *known == name)
            .or_else(|| self.all.iter().find(|known| normalised(known) == normalised(name)))
    }

    pub fn get(&self, role: &str) -> Option<&str> {
        self.taken.iter().find(|(taken, _)| taken == role).map(|(_, name)| name.as_str())
    }

    /// The role's columns, where it has more than one.
    pub fn several(&self, role: &str) -> Option<Vec<&str>> {
        let columns = self.taken.iter().filter(|(taken, _)| taken == role).map(|(_, name)| name.as_str());
        columns.clone().nth(1).map(|_| columns.collect())
    }

    pub fn has(&self, role: &str) -> bool {
        self.get(role).is_some()
    }

    /// Whether the role has a column, already or now by one of its `usual` names.
    pub fn guess(&mut self, role: &str, usual: &[&str]) -> Result<bool> {
        if self.has(role) || self.declined.contains(&role) {
            return Ok(self.has(role));
        }
        match &self.usual(usual)[..] {
            [] => return Ok(false),
            [name] => self.take(role, name),
            several => bail!(
                "{} could each be the {role}; choose with `data.columns: {{{role}: {}}}`",
                listed(several),
                several[0]
            ),
        }
        Ok(true)
    }

    pub fn take(&mut self, role: &str, name: &str) {
        self.taken.push((role.into(), name.into()));
    }

    pub fn usual(&self, usual: &[&str]) -> Vec<String> {
        self.free().filter(|name| usual.contains(&normalised(name).as_str())).cloned().collect()
    }

    pub fn free(&self) -> impl Iterator<Item = &String> {
        self.all.iter().filter(|name| self.taken.iter().all(|(_, taken)| taken != *name))
    }

    /// The recipe's line that gives these roles.
    pub fn recipe_line(&self) -> String {
        let is_plain =
            |name: &str| name.chars().all(|c| c.is_alphanumeric() || c == '_') && !name.starts_with(char::is_numeric);
        let column = |name: &String| match name.strip_prefix("column ") {
            Some(position) => position.into(),
            None if is_plain(name) => name.clone(),
            None => format!("{name:?}"),
        };
        let roles = self
            .taken
            .iter()
            .filter(|(role, _)| !["history", "translation", "speaker", "turn"].contains(&role.as_str()));
        format!(
            "`data.columns: {{{}}}`",
            roles.map(|(role, name)| format!("{role}: {}", column(name))).collect::<Vec<_>>().join(", ")
        )
    }
}
