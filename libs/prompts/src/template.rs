//! A Jinja chat template, rendered as Transformers renders it, in a sandbox with a fuel limit.

use std::sync::LazyLock;

use anyhow::{Result, anyhow};
use jiff::{Timestamp, fmt::strtime, tz::TimeZone};
use luthier_recipe::Markers;
use luthier_tables::Message;
use minijinja::{
    Environment, Error, ErrorKind, Value,
    syntax::SyntaxConfig,
    value::{Kwargs, Serde},
};
use regex::Regex;
use serde_json::{Map, json};

const FUEL: u64 = 20_000_000;
const NAME: &str = "chat template";

/// For models that have no template. `{bos}` is filled in where the tokenizer starts a text with a token.
const PLAIN: &str = "{bos}{% for message in messages %}\
{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}\
{{ eos_token if message['role'] == 'assistant' else '\\n\\n' }}\
{% endfor %}\
{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}";

pub fn plain(with_bos: bool) -> String {
    PLAIN.replace("{bos}", if with_bos { "{{ bos_token }}" } else { "" })
}

/// A template prints this variable between texts that are tokenised apart. Elsewhere it is undefined, and prints nothing.
pub const BREAK_NAME: &str = "segment_break";
/// Its value here, which is no text.
pub const BREAK: &str = "\u{fdd0}\u{fdef}\u{fdd1}";

pub fn of_markers(markers: &Markers) -> String {
    let turn = |before: &str, ends: bool, after: &str| {
        let end = if ends { " + eos_token" } else { "" };
        format!("{{{{ {} + message['content']{end} + {} }}}}", literal(before), literal(after))
    };
    format!(
        "{{% for message in messages %}}{{% if not loop.first %}}{{{{ {BREAK_NAME} }}}}{{% endif %}}\
         {{% if message['role'] == 'system' %}}{}{{% elif message['role'] == 'assistant' %}}{}{{% else %}}{}{{% endif %}}{{% endfor %}}",
        turn(&markers.system, markers.end_system, ""),
        turn("", markers.end_answer, ""),
        turn(&markers.prompt, markers.end_prompt, &markers.answer),
    )
}

/// `source`, with `name` set to `value` unless the caller gives it.
pub fn with_default(source: &str, name: &str, value: bool) -> String {
    format!("{{%- if {name} is not defined %}}{{%- set {name} = {value} %}}{{%- endif %}}\n{source}")
}

/// `source`, with `name` set to `text` whatever the caller gives.
pub fn with_text(source: &str, name: &str, text: &str) -> String {
    format!("{{%- set {name} = {} %}}\n{source}", literal(text))
}

/// `source`, with a system message for conversations that have none.
pub fn with_system_prompt(source: &str, prompt: &str) -> String {
    format!(
        "{{%- if messages[0]['role'] != 'system' %}}\
         {{%- set messages = [{{'role': 'system', 'content': {}}}] + messages %}}{{%- endif %}}\n{source}",
        literal(prompt)
    )
}

/// A Jinja string. Braces are escaped too, for tools that search a template for its tags.
fn literal(text: &str) -> String {
    json!(text).to_string().replace('{', "\\u007b").replace('}', "\\u007d")
}

pub struct Template(Environment<'static>);

impl Template {
    /// `special_tokens` maps names such as `bos_token` to their text.
    pub fn new(source: &str, special_tokens: &Map<String, serde_json::Value>, now: Timestamp) -> Result<Self> {
        // Transformers' own tag marks answers and prints nothing.
        static GENERATION_TAG: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("a valid pattern"));
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        let today = now.to_zoned(TimeZone::UTC);
        environment.add_function("strftime_now", move |format: &str| strtime::format(format, &today).map_err(invalid));
        environment.add_global(BREAK_NAME, BREAK);
        for (name, token) in special_tokens {
            environment.add_global(name.clone(), Value::from(Serde(token)));
        }
        let source = GENERATION_TAG.replace_all(source, "${1}with${2}").replace("\r\n", "\n");
        environment.add_template_owned(NAME, source).map_err(|error| anyhow!("{error}"))?;
        Ok(Self(environment))
    }

    pub fn render(
        &self,
        messages: &[Message],
        tools: &[serde_json::Value],
        add_generation_prompt: bool,
    ) -> Result<String> {
        let tools = Serde(Some(tools).filter(|tools| !tools.is_empty()));
        let context =
            minijinja::context! { messages => Serde(messages), add_generation_prompt, tools, documents => () };
        self.0.get_template(NAME).and_then(|template| template.render(context)).map_err(|error| anyhow!("{error}"))
    }
}

/// Python's `json.dumps`.
fn to_json(value: Value, options: Kwargs) -> Result<Value, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| width.min(64));
    let usual = || vec![if indent.is_some() { "," } else { ", " }.to_owned(), ": ".into()];
    let separators = options.get::<Option<Vec<String>>>("separators")?.unwrap_or_else(usual);
    let separators = separators.try_into().map_err(|_| invalid("`separators` are two texts"))?;
    let (mut value, mut text) = (serde_json::to_value(&value).map_err(invalid)?, String::new());
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    dump(&value, &separators, indent.map(|width| (width, 0)), &mut text);
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        let escaped = |unit: u16| if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        text = text.encode_utf16().map(escaped).collect();
    }
    options.assert_all_used().map(|()| text.into())
}

/// `indent` is a level's width, and the level.
fn dump(value: &serde_json::Value, separators: &[String; 2], indent: Option<(usize, usize)>, text: &mut String) {
    let (brackets, items): (_, Vec<_>) = match value {
        serde_json::Value::Array(items) if !items.is_empty() => {
            (['[', ']'], items.iter().map(|item| (None, item)).collect())
        }
        serde_json::Value::Object(fields) if !fields.is_empty() => {
            (['{', '}'], fields.iter().map(|(key, item)| (Some(key), item)).collect())
        }
        other => return text.push_str(&other.to_string()),
    };
    let inner = indent.map(|(width, level)| (width, level + 1));
    let new_line = |indent: Option<(usize, usize)>| {
        indent.map(|(width, level)| format!("\n{}", " ".repeat(width * level))).unwrap_or_default()
    };
    text.push(brackets[0]);
    for (place, (key, item)) in items.into_iter().enumerate() {
        text.extend([if place > 0 { &separators[0] } else { "" }, &new_line(inner)]);
        text.extend(key.map(|key| format!("{}{}", json!(key), separators[1])));
        dump(item, separators, inner, text);
    }
    text.extend([new_line(indent), brackets[1].into()]);
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

#[cfg(test)]
mod tests {
    use luthier_tables::Role;

    use super::*;

    fn render(source: &str) -> Result<String> {
        Template::new(source, &Map::new(), Timestamp::UNIX_EPOCH)?.render(&[Message::new(Role::User, "hi")], &[], false)
    }

    #[test]
    fn a_system_prompt_stays_text() {
        let prompt = "\"}] %}{{ 1 + 1 }} {% generation %} \\n \\ '\r\n\té😀";
        assert_eq!(render(&with_system_prompt("\n{{ messages[0].content }}", prompt)).unwrap(), format!("\n{prompt}"));
    }

    #[test]
    fn an_endless_template_runs_out_of_fuel() {
        let source = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
        assert!(render(source).unwrap_err().to_string().contains("fuel"));
    }
}
