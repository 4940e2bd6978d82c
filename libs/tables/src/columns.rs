//! Which column plays which role: as the recipe says, or else by its usual name.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use luthier_recipe::{Column, Columns};

use crate::Row;

const MESSAGES: &[&str] = &["messages", "conversations", "conversation"];
const PROMPT: &[&str] = &["prompt", "instruction", "question", "query", "human"];
const INPUT: &[&str] = &["input", "context"];
const ANSWER: &[&str] = &["answer", "output", "response", "completion", "assistant", "target"];
const HISTORY: &[&str] = &["history"];
const SYSTEM: &[&str] = &["system", "system_prompt", "system_message"];

pub struct Roles {
    pub shape: Shape,
    pub system: Option<String>,
    /// Which columns are used, where some are not or were chosen by position.
    pub note: Option<String>,
}

pub enum Shape {
    Messages(String),
    Pair { prompt: String, input: Option<String>, answer: String, history: Option<String>, chain: Option<[String; 2]> },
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
            return Ok(Self { shape: Shape::Messages(messages), system, note: names.note(given) });
        }
        let answer = names.or_guess(answer, "answer", ANSWER)?;
        let prompt = names.or_guess(prompt, "prompt", PROMPT)?;
        // Beside no other prompt, `input` is the prompt itself.
        let prompt = names.or_guess(prompt, "prompt", &["input"])?;
        // Beside anything but `assistant`, `user` is more often a name than a message.
        let is_dialogue = answer.as_ref().is_some_and(|answer| normalised(answer) == "assistant");
        let prompt = names.or_guess(prompt, "prompt", if is_dialogue { &["user"] } else { &[] })?;
        // A prompt that the recipe names is the whole prompt.
        let input = names.or_guess(input, "input", if given.prompt.is_some() { &[] } else { INPUT })?;
        let history = names.or_guess(None, "history", HISTORY)?;
        let (Some(prompt), Some(answer)) = (prompt, answer) else {
            bail!(
                "found no prompt and answer, and no messages, among the columns {}; name them in the recipe, as in \
                 `data.columns: {{prompt: NAME, answer: NAME}}`",
                listed(&names.all)
            );
        };
        let chain = match (&names.usual(&["id"])[..], &names.usual(&["parent_id"])[..]) {
            (&[id], &[parent]) => {
                names.taken.extend([("id", id), ("parent", parent)]);
                Some([id.into(), parent.into()])
            }
            _ => None,
        };
        Ok(Self { shape: Shape::Pair { prompt, input, answer, history, chain }, system, note: names.note(given) })
    }
}

/// Whether `name` is a usual name of some role.
pub fn is_known(name: &str) -> bool {
    [MESSAGES, PROMPT, INPUT, ANSWER, SYSTEM].iter().any(|names| names.contains(&normalised(name).as_str()))
}

struct Names<'a> {
    all: Vec<&'a str>,
    /// Each role that has a column, and the column.
    taken: Vec<(&'static str, &'a str)>,
}

impl<'a> Names<'a> {
    fn given(&mut self, role: &'static str, column: &Option<Column>) -> Result<Option<String>> {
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
        ensure!(self.free().any(|free| free == name), "data.columns: `{name}` cannot have two roles");
        self.taken.push((role, name));
        Ok(Some(name.into()))
    }

    fn or_guess(&mut self, given: Option<String>, role: &'static str, usual: &[&str]) -> Result<Option<String>> {
        match self.usual(usual)[..] {
            _ if given.is_some() => Ok(given),
            [] => Ok(None),
            [name] => {
                self.taken.push((role, name));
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
        self.free().filter(|name| usual.contains(&normalised(name).as_str())).collect()
    }

    fn free(&self) -> impl Iterator<Item = &'a str> {
        self.all.iter().copied().filter(|name| self.taken.iter().all(|(_, taken)| taken != name))
    }

    fn note(&self, given: &Columns) -> Option<String> {
        let used: Vec<_> = self.taken.iter().map(|(role, name)| format!("{} as the {role}", listed(&[name]))).collect();
        let unused: Vec<_> = self.free().filter(|name| normalised(name) != "id").collect();
        let by_position = [&given.prompt, &given.answer, &given.messages]
            .iter()
            .any(|column| matches!(column, Some(Column::Position(_))));
        match (&unused[..], by_position) {
            ([], false) => None,
            ([], true) => Some(format!("by its header, using {}", used.join(", "))),
            _ => Some(format!("using {}; not using {}", used.join(", "), listed(&unused))),
        }
    }
}

fn normalised(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-'], "_")
}

fn listed(names: &[&str]) -> String {
    names.iter().take(20).map(|name| format!("`{name:.60}`")).collect::<Vec<_>>().join(", ")
}
