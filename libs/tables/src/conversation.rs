//! Rows as conversations: Alpaca rows, prompt and answer columns, or lists of messages.

use anyhow::{Context, Result, bail, ensure};
use luthier_recipe::Columns;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    Row,
    chains::Chains,
    columns::{Roles, Shape},
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    System,
    User,
    Assistant,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    pub content: String,
    /// An answer that is context only, and is not learned.
    #[serde(skip)]
    pub masked: bool,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), masked: false }
    }

    pub fn is_learned(&self) -> bool {
        self.role == Role::Assistant && !self.masked
    }
}

/// Ends with an answer to learn.
#[derive(Clone, Debug)]
pub struct Conversation {
    pub line: usize,
    pub messages: Vec<Message>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Skipped {
    pub line: usize,
    pub reason: String,
}

pub struct Conversations {
    pub kept: Vec<Conversation>,
    pub skipped: Vec<Skipped>,
    /// Which columns are used, where that may surprise.
    pub note: Option<String>,
}

pub fn conversations(rows: &[Row], columns: &Columns) -> Result<Conversations> {
    ensure!(!rows.is_empty(), "it has no rows");
    let roles = Roles::find(rows, columns)?;
    let chains = match &roles.shape {
        Shape::Pair { chain: Some(columns), .. } => Some(Chains::new(rows, columns)?),
        _ => None,
    };
    let (mut kept, mut skipped) = (Vec::new(), Vec::new());
    for row in rows {
        let ancestors = chains.as_ref().map_or(Ok(Some(Vec::new())), |chains| chains.ancestors(row))?;
        match ancestors.context("its parent row is absent").and_then(|ancestors| messages(&ancestors, row, &roles)) {
            Ok(messages) => kept.push(Conversation { line: row.line, messages }),
            Err(error) => skipped.push(Skipped { line: row.line, reason: format!("{error:#}") }),
        }
    }
    Ok(Conversations { kept, skipped, note: roles.note })
}

fn messages(ancestors: &[&Row], row: &Row, roles: &Roles) -> Result<Vec<Message>> {
    let mut messages = Vec::new();
    for earlier in ancestors {
        // Each answer is learned once, in its own row.
        messages.extend(turns(earlier, &roles.shape)?.into_iter().map(|message| Message { masked: true, ..message }));
    }
    messages.extend(turns(row, &roles.shape)?);
    let system = optional_text(ancestors.first().unwrap_or(&row), &roles.system)?;
    if !is_blank(&system) && messages.first().is_none_or(|first| first.role != Role::System) {
        messages.insert(0, Message::new(Role::System, system));
    }
    let last_answer = messages.iter().rposition(Message::is_learned).context("it has no answer to learn")?;
    messages.truncate(last_answer + 1);
    ensure!(!messages.iter().any(|message| message.is_learned() && is_blank(&message.content)), "an answer is empty");
    let first_prompt = messages.iter().position(|message| message.role == Role::User && !is_blank(&message.content));
    let first_prompt = first_prompt.filter(|&index| index < last_answer).context("its prompt is empty")?;
    // A greeting answers nothing, so there is no prompt to learn it from.
    messages[..first_prompt].iter_mut().for_each(|message| message.masked = true);
    Ok(messages)
}

fn turns(row: &Row, shape: &Shape) -> Result<Vec<Message>> {
    let cell = |column: &str| row.cells.get(column).unwrap_or(&Value::Null);
    ensure!(is_absent(cell("tools")), "tools are not supported");
    match shape {
        Shape::Messages(column) => match cell(column) {
            // A CSV cell holds the list as JSON text.
            Value::String(json) => {
                listed(&serde_json::from_str(json).with_context(|| format!("`{column}` is not JSON"))?)
            }
            other => listed(other),
        },
        Shape::Pair { prompt, answer, .. } if is_message_list(cell(prompt)) && is_message_list(cell(answer)) => {
            let context = listed(cell(prompt))?.into_iter().map(|message| Message { masked: true, ..message });
            Ok(context.chain(listed(cell(answer))?).collect())
        }
        Shape::Pair { prompt, input, answer, history, .. } => {
            let earlier: Vec<[String; 2]> = match history.as_deref().map(cell).filter(|history| !is_absent(history)) {
                Some(history) => serde_json::from_str(&text(history)?)
                    .ok()
                    .context("`history` is not a list of [prompt, answer] pairs")?,
                None => Vec::new(),
            };
            let parts = [text(cell(prompt))?, optional_text(row, input)?];
            let prompt = parts.into_iter().filter(|part| !is_blank(part)).collect::<Vec<_>>().join("\n");
            let pairs = earlier.into_iter().chain([[prompt, text(cell(answer))?]]);
            Ok(pairs
                .flat_map(|[prompt, answer]| [Message::new(Role::User, prompt), Message::new(Role::Assistant, answer)])
                .collect())
        }
    }
}

fn listed(list: &Value) -> Result<Vec<Message>> {
    let message = |item: &Value| {
        let either = |openai: &str, sharegpt: &str| item.get(openai).or(item.get(sharegpt)).unwrap_or(&Value::Null);
        let role =
            match either("role", "from").as_str().context("a message has no `role`")?.trim().to_lowercase().as_str() {
                "system" | "developer" => Role::System,
                "user" | "human" => Role::User,
                "assistant" | "gpt" | "model" | "bot" => Role::Assistant,
                other => bail!("the role `{other:.40}` is not supported"),
            };
        ensure!(is_absent(&item["tool_calls"]) && is_absent(&item["function_call"]), "tool calls are not supported");
        let has_reasoning = ["reasoning_content", "reasoning", "thinking"].iter().any(|key| !is_absent(&item[key]));
        ensure!(
            !has_reasoning,
            "separate reasoning is not supported; put it at the start of `content`, in <think> tags"
        );
        let weight = item["weight"].as_f64().unwrap_or(1.0);
        ensure!(weight == 0.0 || weight == 1.0, "a message's `weight` must be 0 or 1");
        Ok(Message { role, content: text(either("content", "value"))?, masked: weight == 0.0 })
    };
    list.as_array().context("it has no list of messages")?.iter().map(message).collect()
}

/// A cell or a message's content as text. Structured answers become JSON.
fn text(value: &Value) -> Result<String> {
    let part_text = |part: &Value| {
        part["text"]
            .as_str()
            .map(str::to_owned)
            .with_context(|| format!("content of type {} is not supported", part["type"]))
    };
    let is_part = |part: &Value| {
        part["type"]
            .as_str()
            .is_some_and(|kind| part.get(kind).is_some() || part.get("text").is_some() || kind == "image")
    };
    match value {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) if !parts.is_empty() && parts.iter().all(is_part) => parts.iter().map(part_text).collect(),
        _ if is_message_list(value) => {
            bail!("the prompt and the answer must both be text, or both be lists of messages")
        }
        other => Ok(other.to_string()),
    }
}

fn optional_text(row: &Row, column: &Option<String>) -> Result<String> {
    text(column.as_ref().and_then(|column| row.cells.get(column)).unwrap_or(&Value::Null))
}

fn is_message_list(value: &Value) -> bool {
    value[0]["role"].is_string() && value[0].get("content").is_some()
}

fn is_absent(value: &Value) -> bool {
    value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty)
}

fn is_blank(text: &str) -> bool {
    text.trim().is_empty()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(rows: Value) -> Result<Conversations> {
        conversations(&crate::json::rows(&rows.to_string(), usize::MAX)?, &Columns::default())
    }

    #[test]
    fn every_shape_gives_the_same_conversation() {
        let (user, assistant) =
            (json!({"role": "user", "content": "a\nb"}), json!({"role": "assistant", "content": " c"}));
        let parts = json!([{"type": "text", "text": "a\n"}, {"type": "text", "text": "b"}]);
        for row in [
            json!({"instruction": "a", "input": "b", "output": " c"}),
            json!({"Question": "a\nb", "ANSWER": " c", "system": ""}),
            json!({"input": "a\nb", "output": " c"}),
            json!({"messages": [{"role": "user", "content": parts}, assistant, user]}),
            json!({"messages": json!([user, assistant]).to_string()}),
            json!({"prompt": [user], "completion": [assistant]}),
            json!({"conversations": [{"from": "human", "value": "a\nb"}, {"from": "gpt", "value": " c"}]}),
        ] {
            let expected = [Message::new(Role::User, "a\nb"), Message::new(Role::Assistant, " c")];
            let found = &read(row.clone()).unwrap().kept[0].messages;
            assert!(json!(found) == json!(expected) && found[1].is_learned(), "{row}");
        }
    }

    #[test]
    fn unusable_rows_are_reported_with_a_reason() {
        let user = json!({"role": "user", "content": "a"});
        for (messages, reason) in [
            (json!([user]), "no answer"),
            (json!([user, {"role": "assistant", "content": " "}]), "empty"),
            (json!([user, {"role": "assistant", "content": "b", "weight": 0}]), "no answer"),
            (json!([user, {"role": "assistant", "tool_calls": [{}]}]), "tool calls"),
            (json!([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]), "image_url"),
            (json!([{"role": "narrator", "content": "a"}]), "narrator"),
            (json!([user, {"role": "assistant", "content": "b", "reasoning_content": "c"}]), "<think>"),
            (json!(null), "no list"),
        ] {
            let Conversations { kept, skipped, .. } = read(json!({"messages": messages})).unwrap();
            assert!(kept.is_empty() && skipped[0].reason.contains(reason), "{messages}: {skipped:?}");
        }
    }

    #[test]
    fn ambiguous_columns_are_refused_with_the_fix() {
        let message = read(json!({"prompt": "a", "output": "b", "response": "c"})).err().unwrap().to_string();
        assert!(message.contains("`output`, `response`") && message.contains("data.columns"), "{message}");
    }

    #[test]
    fn history_is_kept_and_unused_columns_are_named() {
        let found = read(json!({"user": "u42", "instruction": "c", "output": "d", "history": [["a", "b"]]})).unwrap();
        assert_eq!(found.kept[0].messages.iter().map(|message| message.content.as_str()).collect::<String>(), "abcd");
        assert!(found.note.unwrap().ends_with("not using `user`"));
    }

    #[test]
    fn a_child_row_has_its_parents_as_context() {
        let row = |id: u8, parent: Value| json!({"id": id, "parent_id": parent, "prompt": "q", "answer": id});
        let Conversations { kept, skipped, .. } =
            read(json!([row(2, json!(1.0)), row(1, json!(null)), row(3, json!(9))])).unwrap();
        let answers: Vec<_> =
            kept[0].messages.iter().skip(1).step_by(2).map(|m| (m.content.as_str(), m.is_learned())).collect();
        assert_eq!((answers, skipped.len()), (vec![("1", false), ("2", true)], 1));
        assert!(read(json!([row(1, json!(1))])).err().unwrap().to_string().contains("circle"));
    }
}
