//! Messages, from OpenAI's and ShareGPT's forms.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{as_text, is_blank};

#[derive(Clone, Copy, Debug, PartialEq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

/// Serialised, it is what chat templates expect.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    pub content: String,
    /// Each as `{type, function: {name, arguments}}`, with an `id` if it had one. The arguments are parsed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    /// The tool that answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Zero on an answer that is context only.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight: Option<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// Each as `{type, function}`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<Value>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), tool_calls: Vec::new(), tool_call_id: None, name: None, weight: None }
    }

    pub fn is_learned(&self) -> bool {
        self.role == Role::Assistant && self.weight != Some(0)
    }

    pub fn mask(&mut self) {
        self.weight = (self.role == Role::Assistant).then_some(0);
    }

    pub(super) fn is_empty(&self) -> bool {
        is_blank(&self.content) && self.tool_calls.is_empty()
    }

    /// Its content, and any calls as JSON.
    pub fn text(&self) -> Cow<'_, str> {
        let calls = self.tool_calls.iter().map(|call| call["function"].to_string());
        match self.tool_calls.is_empty() {
            true => self.content.as_str().into(),
            false => [self.content.clone()]
                .into_iter()
                .filter(|text| !text.is_empty())
                .chain(calls)
                .collect::<Vec<_>>()
                .join("\n")
                .into(),
        }
    }
}

const PART_TYPES: [&str; 11] = [
    "text",
    "image",
    "image_url",
    "audio",
    "video",
    "file",
    "document",
    "refusal",
    "thinking",
    "tool_use",
    "tool_result",
];

/// A list or an object, which a CSV cell holds as JSON text.
pub fn structured(value: &Value) -> Result<Cow<'_, Value>> {
    let advice = "it is not JSON; from pandas, write such a column with json.dumps, or save the table as JSON Lines";
    Ok(match value {
        Value::String(json) => Cow::Owned(serde_json::from_str(json).ok().context(advice)?),
        other => Cow::Borrowed(other),
    })
}

/// In any letter case.
fn field<'a>(item: &'a Value, names: &[&str]) -> &'a Value {
    let is_named =
        |(key, value): &(&String, &Value)| !value.is_null() && names.iter().any(|name| key.eq_ignore_ascii_case(name));
    item.as_object().and_then(|fields| fields.iter().find(is_named)).map_or(&Value::Null, |(_, value)| value)
}

fn is_message(value: &Value) -> bool {
    field(value, &["role", "from"]).is_string() && !field(value, &["content", "value", "tool_calls"]).is_null()
}

pub fn is_message_list(value: &Value) -> bool {
    is_message(&value[0])
}

/// The messages in a prompt's or an answer's cell, which is most often the text of one.
pub fn turns(value: &Value, role: Role) -> Result<Vec<Message>> {
    let starts = |start: &str| value.as_str().is_some_and(|text| text.starts_with(start));
    // Python's own way to write a list must not pass for the text of a message.
    let is_printed = ["[{'role':", "[{'content':", "[{'from':"].into_iter().any(starts);
    let parsed = structured(if starts("[{\"") || is_printed { value } else { &Value::Null });
    let parsed = if is_printed { parsed? } else { parsed.unwrap_or_default() };
    if let Some(messages) = [value, &value["messages"], &parsed].into_iter().find(|value| is_message_list(value)) {
        return list(messages);
    }
    let lone =
        (is_message(value) && value.as_object().is_some_and(|fields| fields.len() == 2)).then(|| message(value).ok());
    let content = match value {
        Value::Array(items) if items.is_empty() && role == Role::Assistant => value.to_string(),
        // SQuAD's form, with every annotator's answer.
        _ if value["answer_start"].is_array() => text(&value["text"][0])?,
        _ => text(value)?,
    };
    Ok(vec![lone.flatten().filter(|lone| lone.role == role).unwrap_or_else(|| Message::new(role, content))])
}

/// The turns of a transcript in the form of Anthropic's preference data.
pub fn transcript(text: &str) -> Option<Vec<Message>> {
    let turns = text.strip_prefix("\n\nHuman: ")?.split("\n\nHuman: ").flat_map(|exchange| {
        let roles = [Role::User].into_iter().chain(std::iter::repeat(Role::Assistant));
        roles.zip(exchange.split("\n\nAssistant: ")).map(|(role, content)| Message::new(role, content))
    });
    Some(turns.collect())
}

pub fn list(value: &Value) -> Result<Vec<Message>> {
    ensure!(!is_absent(value), "it is empty");
    let numbered = |(item, number): (_, usize)| message(item).with_context(|| format!("message {number}"));
    structured(value)?.as_array().context("it is not a list of messages")?.iter().zip(1..).map(numbered).collect()
}

pub fn message(item: &Value) -> Result<Message> {
    let word = field(item, &["role", "from", "speaker"]).as_str().context("it has no `role`")?.trim().to_lowercase();
    let role = match word.as_str() {
        "system" | "developer" => Role::System,
        "user" | "human" | "prompter" => Role::User,
        "assistant" | "gpt" | "model" | "bot" | "ai" | "chatgpt" | "bing" | "bard" | "function_call" | "tool_call" => {
            Role::Assistant
        }
        "tool" | "function" | "observation" | "function_response" | "tool_response" | "ipython" => Role::Tool,
        other => bail!("the role `{other:.40}` is not known"),
    };
    let content = field(item, &["content", "value", "text"]);
    let is_call = word.ends_with("_call");
    let mut message = Message::new(role, if is_call { String::new() } else { text(content)? });
    message.tool_calls = each(if is_call { content } else { field(item, &["tool_calls", "function_call"]) }, call)?;
    ensure!(role == Role::Assistant || message.tool_calls.is_empty(), "only the assistant calls tools");
    if role == Role::Tool {
        let given = |name| item[name].as_str().filter(|text| !text.is_empty()).map(Into::into);
        (message.tool_call_id, message.name) = (given("tool_call_id"), given("name"));
    }
    let reasoning = field(item, &["reasoning_content", "reasoning", "thinking"]);
    if !is_absent(reasoning) {
        message.content = format!("<think>\n{}\n</think>\n\n{}", text(reasoning)?, message.content);
    }
    match &*as_text(field(item, &["weight", "train"])) {
        "" | "1" | "1.0" | "true" => {}
        "0" | "0.0" | "false" => message.mask(),
        _ => bail!("its `weight` must be 0 or 1"),
    }
    Ok(message)
}

/// Of a list, one object, or nothing.
fn each(value: &Value, read: fn(&Value) -> Result<Value>) -> Result<Vec<Value>> {
    match &*structured(if is_absent(value) { &Value::Null } else { value })? {
        Value::Null => Ok(Vec::new()),
        Value::Array(items) => items.iter().map(|item| read(&*structured(item)?)).collect(),
        one => Ok(vec![read(one)?]),
    }
}

fn call(item: &Value) -> Result<Value> {
    let function = item.get("function").unwrap_or(item);
    let name = function["name"].as_str().context("a tool call has no `name`")?;
    let arguments = match field(function, &["arguments", "parameters"]) {
        absent if is_absent(absent) => json!({}),
        given => structured(given).ok().context("a tool call's `arguments` are not JSON")?.into_owned(),
    };
    let mut call = json!({"type": "function", "function": {"name": name, "arguments": arguments}});
    item["id"].as_str().into_iter().for_each(|id| call["id"] = id.into());
    Ok(call)
}

pub fn tools(value: &Value) -> Result<Vec<Value>> {
    each(value, |tool| {
        ensure!(tool.get("function").unwrap_or(tool)["name"].is_string(), "a tool has no `name`");
        Ok(if tool.get("function").is_some() { tool.clone() } else { json!({"type": "function", "function": tool}) })
    })
}

/// A cell or a message's content as text. Structured answers become JSON.
pub fn text(value: &Value) -> Result<String> {
    let part_text = |part: &Value| {
        let text = part.as_str().or(part["text"].as_str());
        text.map(str::to_owned).with_context(|| format!("content of type {} is not supported", part["type"]))
    };
    let is_part = |part: &Value| {
        part["type"]
            .as_str()
            .is_some_and(|kind| PART_TYPES.contains(&kind.trim_start_matches("input_").trim_start_matches("output_")))
    };
    match value {
        Value::Array(parts)
            if parts.iter().any(is_part) && parts.iter().all(|part| is_part(part) || part.is_string()) =>
        {
            parts.iter().map(part_text).collect()
        }
        _ if is_absent(value) && !value.is_string() => Ok(String::new()),
        other => Ok(as_text(other).into()),
    }
}

pub fn is_absent(value: &Value) -> bool {
    value.is_null() || value.as_str().is_some_and(is_blank) || value.as_array().is_some_and(Vec::is_empty)
}
