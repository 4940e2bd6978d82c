//! Which column plays which role: as the recipe says, or else by its usual name.

use std::collections::HashSet;

use anyhow::{Context, Result, bail};
use luthier_recipe::{Column, Columns};

use crate::Row;

const MESSAGES: &[&str] = &["messages", "conversations", "conversation"];
const PROMPT: &[&str] = &["prompt", "instruction", "question", "query", "user", "human"];
const INPUT: &[&str] = &["input", "context"];
const ANSWER: &[&str] = &["answer", "output", "response", "completion", "assistant", "target"];
const SYSTEM: &[&str] = &["system", "system_prompt", "system_message"];

pub struct Roles {
    pub shape: Shape,
    pub system: Option<String>,
}

pub enum Shape {
    Messages(String),
    Pair { prompt: String, input: Option<String>, answer: String, chain: Option<[String; 2]> },
}

impl Roles {
    pub fn find(rows: &[Row], given: &Columns) -> Result<Self> {
        let mut seen = HashSet::new();
        let all = rows.iter().flat_map(|row| row.cells.keys()).filter(|name| seen.insert(*name)).map(String::as_str);
        let mut names = Names { all: all.collect(), taken: Vec::new() };
        let messages = names.given("messages", &given.messages)?;
        let prompt = names.given("prompt", &given.prompt)?;
        let input = names.given("input", &given.input)?;
        let answer = names.given("answer", &given.answer)?;
        let system = names.given("system", &given.system)?;

        let system = names.or_guess(system, "system", SYSTEM)?;
        let pair_is_given = prompt.is_some() || answer.is_some() || input.is_some();
        if !pair_is_given && let Some(messages) = names.or_guess(messages, "messages", MESSAGES)? {
            return Ok(Self { shape: Shape::Messages(messages), system });
        }
        let answer = names.or_guess(answer, "answer", ANSWER)?;
        let prompt = names.or_guess(prompt, "prompt", PROMPT)?;
        // Beside no other prompt, `input` is the prompt itself.
        let prompt = names.or_guess(prompt, "prompt", &["input"])?;
        let input = names.or_guess(input, "input", INPUT)?;
        let (Some(prompt), Some(answer)) = (prompt, answer) else {
            bail!(
                "found no prompt and answer, and no messages, among the columns {}; name them in the recipe, as in \
                 `data.columns: {{prompt: NAME, answer: NAME}}`",
                listed(&names.all)
            );
        };
        let chain = names
            .usual(&["id"])
            .first()
            .zip(names.usual(&["parent_id"]).first())
            .map(|(a, b)| [a, b].map(|name| name.to_string()));
        Ok(Self { shape: Shape::Pair { prompt, input, answer, chain }, system })
    }
}

/// Whether `name` is a usual name of some role.
pub fn is_known(name: &str) -> bool {
    [MESSAGES, PROMPT, INPUT, ANSWER, SYSTEM].iter().any(|names| names.contains(&normalised(name).as_str()))
}

struct Names<'a> {
    all: Vec<&'a str>,
    taken: Vec<&'a str>,
}

impl<'a> Names<'a> {
    fn given(&mut self, role: &str, column: &Option<Column>) -> Result<Option<String>> {
        let found = match column {
            None => return Ok(None),
            Some(Column::Position(position)) => self.all.get(position.wrapping_sub(1)),
            Some(Column::Name(name)) => {
                let exact = self.all.iter().find(|known| *known == name);
                exact.or_else(|| self.all.iter().find(|known| normalised(known) == normalised(name)))
            }
        };
        let name = *found
            .with_context(|| format!("data.columns.{role}: no such column; the file has {}", listed(&self.all)))?;
        self.taken.push(name);
        Ok(Some(name.into()))
    }

    fn or_guess(&mut self, given: Option<String>, role: &str, usual: &[&str]) -> Result<Option<String>> {
        match self.usual(usual)[..] {
            _ if given.is_some() => Ok(given),
            [] => Ok(None),
            [name] => {
                self.taken.push(name);
                Ok(Some(name.into()))
            }
            ref several => bail!(
                "{} could each be the {role}; choose with `data.columns: {{{role}: {}}}`",
                listed(several),
                several[0]
            ),
        }
    }

    fn usual(&self, usual: &[&str]) -> Vec<&'a str> {
        let free = self.all.iter().copied().filter(|name| !self.taken.contains(name));
        free.filter(|name| usual.contains(&normalised(name).as_str())).collect()
    }
}

fn normalised(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-'], "_")
}

fn listed(names: &[&str]) -> String {
    names.iter().take(20).map(|name| format!("`{name:.60}`")).collect::<Vec<_>>().join(", ")
}
