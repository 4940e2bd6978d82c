//! One row, as its shape.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use luthier_recipe::Trees;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    Conversation, Layout, Message, Role, Shape,
    messages::{self, is_absent, structured, turns},
};
use crate::{BadRow, Cells, GPT2_IDS, Keys, Row, as_text, is_blank};

/// Serialised, it is a row that reads back as the same sample.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Sample {
    Preference {
        #[serde(flatten)]
        prompt: Conversation,
        chosen: Vec<Message>,
        rejected: Vec<Message>,
        /// The worse answer's own last prompt.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        rejected_prompt: Option<String>,
    },
    /// It ends with an answer to learn.
    Chat(Conversation),
    Translation {
        source: String,
        target: String,
    },
    Labels {
        text: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        text_pair: Option<String>,
        labels: Vec<String>,
    },
    Scores {
        text: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        text_pair: Option<String>,
        scores: Vec<f64>,
    },
    Text {
        text: String,
    },
    /// Text that is tokenised already.
    Ids {
        gpt2_ids: Vec<u32>,
    },
}

impl Sample {
    /// Each of its texts, and whether the model learns to give it.
    pub fn texts(&self) -> Vec<(Cow<'_, str>, bool)> {
        fn spoken(message: &Message) -> (Cow<'_, str>, bool) {
            (message.text(), message.is_learned())
        }
        match self {
            Self::Chat(conversation) => conversation.messages.iter().map(spoken).collect(),
            Self::Preference { prompt, chosen, rejected, .. } => {
                prompt.messages.iter().chain(chosen).chain(rejected).map(spoken).collect()
            }
            Self::Translation { source, target } => vec![(source.into(), false), (target.into(), true)],
            Self::Labels { text, text_pair, .. } | Self::Scores { text, text_pair, .. } => {
                [text].into_iter().chain(text_pair).map(|text| (text.into(), false)).collect()
            }
            Self::Text { text } => vec![(text.into(), true)],
            Self::Ids { .. } => Vec::new(),
        }
    }

    /// Rewrites each text but the system prompt.
    pub fn rewrite(&mut self, change: impl Fn(&mut String)) {
        let turns = |messages: &mut Vec<Message>| {
            messages
                .iter_mut()
                .filter(|message| message.role != Role::System)
                .for_each(|message| change(&mut message.content))
        };
        match self {
            Self::Chat(conversation) => turns(&mut conversation.messages),
            Self::Preference { prompt, chosen, rejected, rejected_prompt } => {
                [&mut prompt.messages, chosen, rejected].into_iter().for_each(turns);
                rejected_prompt.iter_mut().for_each(&change);
            }
            Self::Translation { source, target } => [source, target].into_iter().for_each(&change),
            Self::Labels { text, text_pair, .. } | Self::Scores { text, text_pair, .. } => {
                [text].into_iter().chain(text_pair).for_each(&change)
            }
            Self::Text { text } => change(text),
            Self::Ids { .. } => {}
        }
    }

    /// Equal for duplicates.
    pub fn hash(&self) -> u64 {
        let texts = hash(self.texts().iter().map(|(text, _)| text));
        match self {
            Self::Labels { labels, .. } => texts ^ hash(labels).rotate_left(1),
            Self::Scores { scores, .. } => texts ^ hash(scores.iter().map(f64::to_string)).rotate_left(1),
            Self::Ids { gpt2_ids } => {
                xxh3_64_with_seed(&gpt2_ids.iter().flat_map(|id| id.to_le_bytes()).collect::<Vec<_>>(), 0)
            }
            _ => texts,
        }
    }

    pub(super) fn keys(&self) -> Keys {
        let opening = match self {
            Self::Chat(prompt) | Self::Preference { prompt, .. } => {
                hash(prompt.messages.iter().find(|message| message.role == Role::User).map(|message| &message.content))
            }
            Self::Translation { source: text, .. } | Self::Text { text } => hash([text]),
            Self::Ids { .. } => self.hash(),
            Self::Labels { text, text_pair, .. } | Self::Scores { text, text_pair, .. } => {
                hash([text].into_iter().chain(text_pair))
            }
        };
        let stratum = if let Self::Labels { labels, .. } = self { hash(labels.first()) } else { 0 };
        Keys { opening, unit: self.hash(), stratum }
    }
}

/// Stable from one release to the next, since validation splits depend on it.
fn hash<T: AsRef<str>>(texts: impl IntoIterator<Item = T>) -> u64 {
    texts.into_iter().fold(0, |seed, text| xxh3_64_with_seed(text.as_ref().trim().as_bytes(), seed))
}

pub fn keys_of_cells(cells: &Cells) -> Keys {
    let unit = hash(cells.values().map(as_text));
    Keys { opening: unit, unit, stratum: 0 }
}

/// With a decimal point or a decimal comma.
pub fn number(text: &str) -> Result<f64, &'static str> {
    let text = text.trim();
    let parsed = match text.split_once(',') {
        _ if text.len() > 40 => None,
        Some((whole, fraction)) if fraction.len() == 3 && !whole.trim_start_matches('-').starts_with('0') => {
            return Err("its comma may mark thousands or decimals; write it with a point, or with no mark");
        }
        Some((whole, fraction)) => format!("{whole}.{fraction}").parse().ok(),
        None => text.parse().ok(),
    };
    parsed.filter(|number: &f64| number.is_finite()).ok_or("it is not a number")
}

/// Reads a row's cells by role, and blames the right one.
#[derive(Clone, Copy)]
struct Reader<'a> {
    layout: &'a Layout,
    row: &'a Row,
}

impl<'a> Reader<'a> {
    fn cell(self, role: &str) -> &'a Value {
        self.layout.names.get(role).and_then(|column| self.row.cells.get(column)).unwrap_or(&Value::Null)
    }

    /// A role's several columns are joined as text.
    fn read<T>(self, role: &str, read: impl FnOnce(&Value) -> Result<T>) -> Result<T, BadRow> {
        let joined = self
            .each(role, |_, cell| messages::text(cell))?
            .map(|texts| Value::from(texts.join(&self.layout.separator)));
        read(joined.as_ref().unwrap_or(self.cell(role))).map_err(|error| self.fault(role, error))
    }

    /// Reads each of a role's columns, if it has several.
    fn each<T>(self, role: &str, read: impl Fn(&str, &Value) -> Result<T>) -> Result<Option<Vec<T>>, BadRow> {
        let one = |column: &str| {
            read(column, self.row.cells.get(column).unwrap_or(&Value::Null))
                .map_err(|error| BadRow::new(self.row, Some(column), error))
        };
        self.layout.names.several(role).map(|columns| columns.into_iter().map(one).collect()).transpose()
    }

    fn labels(self) -> Result<Vec<String>, BadRow> {
        let if_marked = |column: &str, cell: &Value| match as_text(cell).trim().to_lowercase().as_str() {
            "1" | "1.0" | "true" | "yes" => Ok(Some(column.to_owned())),
            "0" | "0.0" | "false" | "no" => Ok(None),
            _ => anyhow::bail!("it is neither 0 nor 1"),
        };
        self.each("label", if_marked)?
            .map_or_else(|| self.read("label", values), |marked| Ok(marked.into_iter().flatten().collect()))
    }

    fn scores(self) -> Result<Vec<f64>, BadRow> {
        let comma = if self.layout.has_decimal_comma { "." } else { "," };
        let score = |text: &str| number(&text.replace(',', comma)).map_err(anyhow::Error::msg);
        let listed = || self.read("score", |cell| values(cell)?.iter().map(|text| score(text)).collect());
        self.each("score", |_, cell| score(&filled(cell)?))?.map_or_else(listed, Ok)
    }

    fn fault(self, role: &str, reason: impl std::fmt::Display) -> BadRow {
        let names = &self.layout.names;
        BadRow::new(self.row, names.get(role).or(names.get("messages")), reason)
    }

    fn filled(self, role: &str) -> Result<String, BadRow> {
        self.read(role, filled)
    }

    fn pair(self) -> Result<Option<String>, BadRow> {
        self.layout.names.has("text_pair").then(|| self.filled("text_pair")).transpose()
    }

    /// The keys within the `translation` column, if there is one.
    fn languages(self) -> Option<&'a (String, String)> {
        self.layout.direction.as_ref().filter(|_| self.layout.names.has("translation"))
    }

    fn translation(self, (source, target): &(String, String)) -> Result<[String; 2], BadRow> {
        self.read("translation", |value| {
            let value = structured(value)?;
            let side = |language: &String| filled(&value[language]).with_context(|| format!("`{language}`"));
            Ok([side(source)?, side(target)?])
        })
    }

    /// All before the row's answer, or its whole list of messages.
    fn context(self) -> Result<Vec<Message>, BadRow> {
        if self.layout.names.has("messages") {
            return self.read("messages", messages::list);
        }
        let mut context = self.read("history", |history| {
            let pairs = structured(if is_absent(history) { &Value::Null } else { history })?;
            if messages::is_message_list(&pairs) {
                return messages::list(&pairs);
            }
            let pairs = Option::<Vec<[String; 2]>>::deserialize(&*pairs)
                .ok()
                .context("it is not a list of [prompt, answer] pairs")?;
            let turn = |[prompt, answer]: [String; 2]| {
                [Message::new(Role::User, prompt), Message::new(Role::Assistant, answer)]
            };
            Ok(pairs.into_iter().flatten().flat_map(turn).collect())
        })?;
        let (mut prompt, input) =
            (self.read("prompt", |value| turns(value, Role::User))?, self.read("input", messages::text)?);
        prompt.iter_mut().for_each(Message::mask);
        if let Some(last) = prompt.last_mut().filter(|_| !is_blank(&input)) {
            last.content = if is_blank(&last.content) { input } else { format!("{}\n{input}", last.content) };
        }
        context.extend(prompt);
        Ok(context)
    }

    fn answer(self, role: &str) -> Result<Vec<Message>, BadRow> {
        let transcript = self.cell(role).as_str().filter(|_| role != "answer").and_then(messages::transcript);
        transcript.map_or_else(|| self.read(role, |value| turns(value, Role::Assistant)), Ok)
    }

    /// What the row adds to its conversation.
    fn exchange(self) -> Result<Vec<Message>, BadRow> {
        if let Some(languages) = self.languages() {
            let [source, target] = self.translation(languages)?;
            return Ok(vec![Message::new(Role::User, source), Message::new(Role::Assistant, target)]);
        }
        if self.layout.names.has("speaker") {
            let turn = serde_json::json!({"role": self.cell("speaker"), "content": self.cell("turn")});
            return Ok(vec![self.read("speaker", |_| messages::message(&turn))?]);
        }
        let mut messages = self.context()?;
        for role in ["answer", "chosen"].into_iter().filter(|role| self.layout.names.has(role)) {
            messages.extend(self.answer(role)?);
        }
        Ok(messages)
    }

    /// Puts the ancestors and the system prompt before `own`.
    fn conversation(self, ancestors: &'a [Row], own: Vec<Message>) -> Result<Conversation, BadRow> {
        let mut messages = Vec::new();
        for row in ancestors {
            let blame = |_| self.fault("parent_id", format!("it continues line {}, which cannot be used", row.line));
            let earlier = Self { row, ..self }.exchange().ok().filter(|turns| !turns.iter().any(Message::is_empty));
            messages.extend(earlier.ok_or(()).map_err(blame)?);
        }
        if self.layout.trees == Trees::EachAnswer {
            messages.iter_mut().for_each(Message::mask);
        }
        messages.extend(own);
        let system = Self { row: ancestors.first().unwrap_or(self.row), ..self }.read("system", messages::text)?;
        messages.retain(|message| is_blank(&system) || message.role != Role::System || !message.is_empty());
        if !is_blank(&system) && messages.first().is_none_or(|first| first.role != Role::System) {
            messages.insert(0, Message::new(Role::System, system));
        }
        // OpenAI's preference form keeps them with the prompt.
        let tools = self.read("tools", |tools| {
            messages::tools(if tools.is_null() { &self.cell("prompt")["tools"] } else { tools })
        })?;
        Ok(Conversation { messages, tools })
    }

    fn first_prompt(self, messages: &[Message]) -> Result<usize, BadRow> {
        let is_prompt = |message: &Message| message.role == Role::User && !message.is_empty();
        let has_own = messages.iter().rfind(|message| message.role == Role::User).is_some_and(is_prompt);
        messages
            .iter()
            .position(is_prompt)
            .filter(|_| has_own)
            .ok_or_else(|| self.fault("prompt", "the prompt is empty"))
    }

    fn chat(self, ancestors: &'a [Row]) -> Result<Sample, BadRow> {
        let mut conversation = self.conversation(ancestors, self.exchange()?)?;
        let messages = &mut conversation.messages;
        let last_answer = messages
            .iter()
            .rposition(Message::is_learned)
            .ok_or_else(|| self.fault("answer", "it has no answer to learn"))?;
        messages.truncate(last_answer + 1);
        if messages.iter().any(|message| message.is_learned() && message.is_empty()) {
            return Err(self.fault("answer", "an answer is empty"));
        }
        // A greeting answers nothing, so there is no prompt to learn it from.
        let first_prompt = self.first_prompt(messages)?;
        messages[..first_prompt].iter_mut().for_each(Message::mask);
        Ok(Sample::Chat(conversation))
    }

    fn preference(self, ancestors: &'a [Row]) -> Result<Sample, BadRow> {
        let (mut chosen, mut rejected) = (self.answer("chosen")?, self.answer("rejected")?);
        // Each may be the whole conversation, whose common start is the prompt.
        let most = chosen.len().min(rejected.len()) - 1;
        let common = chosen.iter().zip(&rejected).take(most).take_while(|(a, b)| a == b).count();
        rejected.drain(..common);
        let start: Vec<_> = chosen.drain(..common).collect();
        let mut prompt = self.conversation(ancestors, if start.is_empty() { self.context()? } else { start })?;
        prompt.messages.iter_mut().for_each(Message::mask);
        self.first_prompt(&prompt.messages)?;
        for (role, answer) in [("chosen", &chosen), ("rejected", &rejected)] {
            if answer[0].role != Role::Assistant {
                return Err(self.fault(role, "the two conversations differ before their answers"));
            } else if answer.iter().any(Message::is_empty) {
                return Err(self.fault(role, "an answer is empty"));
            }
        }
        let rejected_prompt = Some(self.read("rejected_prompt", messages::text)?).filter(|text| !is_blank(text));
        Ok(Sample::Preference { prompt, chosen, rejected, rejected_prompt })
    }
}

fn filled(value: &Value) -> Result<String> {
    Some(messages::text(value)?).filter(|text| !is_blank(text)).context("it is empty")
}

/// One value, or each of a list.
fn values(value: &Value) -> Result<Vec<String>> {
    if value.as_str().is_some_and(|text| text.starts_with("['")) {
        structured(value)?;
    }
    let list = value.as_str().is_none_or(|text| text.starts_with('[')).then(|| structured(value).ok()).flatten();
    let items = list.as_deref().and_then(Value::as_array).map_or(std::slice::from_ref(value), Vec::as_slice);
    ensure!(
        !items.iter().any(|item| item.is_object() || item.is_array()),
        "it is neither a value nor a list of values"
    );
    items.iter().map(|item| Ok(filled(item)?.trim().into())).collect()
}

impl Layout {
    /// Whether the row is one message that is no answer, and so only a part of its children's conversations.
    pub fn is_context(&self, row: &Row) -> bool {
        self.names.has("speaker")
            && Reader { layout: self, row }.exchange().is_ok_and(|turn| turn[0].role != Role::Assistant)
    }

    /// Equal for the first rows of trees that are the same.
    pub fn root_key(&self, row: &Row) -> u64 {
        hash(Reader { layout: self, row }.exchange().iter().flatten().map(Message::text))
    }

    /// `ancestors` are the rows that come before it in its tree, oldest first.
    pub fn sample(&self, ancestors: &[Row], row: &Row) -> Result<Sample, BadRow> {
        let reader = Reader { layout: self, row };
        Ok(match self.shape {
            Shape::Chat => reader.chat(ancestors)?,
            Shape::Preference => reader.preference(ancestors)?,
            Shape::Translation => {
                let flat = || Ok([reader.filled("source")?, reader.filled("target")?]);
                let [source, target] =
                    reader.languages().map_or_else(flat, |languages| reader.translation(languages))?;
                Sample::Translation { source, target }
            }
            Shape::Labels => {
                Sample::Labels { text: reader.filled("text")?, text_pair: reader.pair()?, labels: reader.labels()? }
            }
            Shape::Scores => {
                Sample::Scores { text: reader.filled("text")?, text_pair: reader.pair()?, scores: reader.scores()? }
            }
            Shape::Text if self.names.has(GPT2_IDS) => Sample::Ids {
                gpt2_ids: reader.read(GPT2_IDS, |ids| Vec::deserialize(ids).ok().context("it is not a list of ids"))?,
            },
            Shape::Text if row.continues => Sample::Text { text: reader.read("text", messages::text)? },
            Shape::Text => Sample::Text { text: reader.filled("text")? },
        })
    }
}
