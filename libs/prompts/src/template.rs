//! A Jinja chat template, rendered as Transformers renders it, in a sandbox with a fuel limit.

use std::sync::LazyLock;

use anyhow::{Result, anyhow};
use jiff::{Timestamp, fmt::strtime, tz::TimeZone};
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
        for (name, token) in special_tokens {
            environment.add_global(name.clone(), Value::from(Serde(token)));
        }
        let source = GENERATION_TAG.replace_all(source, "${1}with${2}").replace("\r\n", "\n");
        environment.add_template_owned(NAME, source).map_err(|error| anyhow!("{error}"))?;
        Ok(Self(environment))
    }

    pub fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let context = minijinja::context! {
            messages => Serde(messages), add_generation_prompt, tools => (), documents => (),
        };
        self.0.get_template(NAME).and_then(|template| template.render(context)).map_err(|error| anyhow!("{error}"))
    }
}

/// Python's `json.dumps`, which templates apply to text and to tool definitions; only text reaches it here.
fn to_json(value: Value, options: Kwargs) -> Result<Value, Error> {
    let only_text =
        value.as_str().filter(|_| !options.peek::<Option<bool>>("ensure_ascii").is_ok_and(|ascii| ascii == Some(true)));
    only_text
        .map(|text| Value::from(json!(text).to_string()))
        .ok_or_else(|| invalid("`tojson` is supported on text only"))
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

#[cfg(test)]
mod tests {
    use luthier_tables::Role;

    use super::*;

    fn render(source: &str) -> Result<String> {
        Template::new(source, &Map::new(), Timestamp::UNIX_EPOCH)?.render(&[Message::new(Role::User, "hi")], false)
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
