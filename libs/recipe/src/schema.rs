//! The recipe's JSON Schema, and what derives from it: checks with plain messages, and the reference table.

use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::{Map, Value};

use crate::Recipe;

pub fn schema<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    settings.into_generator().into_root_schema_for::<T>().to_value()
}

/// Every way in which `value`, which stands at `path`, departs from its schema.
pub fn problems<T: JsonSchema>(value: &Value, path: &str) -> Vec<String> {
    let (schema, mut problems) = (schema::<T>(), Vec::new());
    check(value, &schema, path, &|| settings(&schema, path), &mut problems);
    problems
}

/// A Markdown table of every setting.
pub fn reference_table() -> String {
    let mut table = String::from("| Key | Takes | Default | Meaning |\n|---|---|---|---|\n");
    for (key, setting) in settings(&schema::<Recipe>(), "") {
        // These repeat the keys of `data.train` and `data.columns`.
        if key.starts_with("data.validation.") || key.starts_with("data.train.columns.") {
            continue;
        }
        let Some(meaning) = setting["description"].as_str() else { continue };
        let default = match setting.get("default") {
            None => "required".into(),
            Some(Value::Null | Value::Object(_)) => String::new(),
            Some(value) => format!("`{}`", value.to_string().replace('"', "").replace(',', ", ")),
        };
        table += &format!("| `{key}` | {} | {default} | {} |\n", describe(&setting), meaning.replace('\n', " "));
    }
    table
}

type KnownKeys<'a> = dyn Fn() -> Vec<(String, Value)> + 'a;

fn check(value: &Value, schema: &Value, path: &str, known_keys: &KnownKeys, problems: &mut Vec<String>) {
    let Some(form) = forms(schema).into_iter().find(|form| accepts(form, value)) else {
        let place = if path.is_empty() { "the recipe" } else { path };
        return problems.push(format!("{place}: expected {}, found {value}", describe(schema)));
    };
    value.as_array().into_iter().flatten().for_each(|item| check(item, &form["items"], path, known_keys, problems));
    let (Some(mapping), Some(known)) = (value.as_object(), form["properties"].as_object()) else { return };
    for (key, value) in mapping {
        match known.get(key) {
            Some(setting) => check(value, setting, &join(path, key), known_keys, problems),
            None => problems.push(format!(
                "{}: unknown key; did you mean `{}`?",
                join(path, key),
                nearest(path, key, known_keys)
            )),
        }
    }
    let required = form["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    problems
        .extend(required.filter(|key| !mapping.contains_key(*key)).map(|key| format!("{}: missing", join(path, key))));
}

/// The known key that is spelt most like `key`; one in the same section wins a close call.
fn nearest(section: &str, key: &str, known_keys: &KnownKeys) -> String {
    let likeness = |candidate: &String| {
        let (parent, name) = candidate.rsplit_once('.').unwrap_or(("", candidate));
        let key = key.to_lowercase();
        let spelling = strsim::jaro_winkler(&key, name).max(strsim::sorensen_dice(&key, name));
        let initials: String = name.split('_').filter_map(|word| word.chars().next()).collect();
        let is_form_of_name = (key.ends_with(name) && name.len() > 3) || key == initials;
        spelling.max(if is_form_of_name { 0.9 } else { 0.0 }) + if parent == section { 0.1 } else { 0.0 }
    };
    let keys = known_keys().into_iter().map(|(key, _)| key);
    keys.rev().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}

/// Every key below `schema`, sections included, by its dotted path.
fn settings(schema: &Value, path: &str) -> Vec<(String, Value)> {
    let own = forms(schema).into_iter().filter_map(|form| form["properties"].as_object()).flat_map(Map::iter);
    own.flat_map(|(key, setting)| {
        let path = join(path, key);
        let below = settings(setting, &path);
        [(path, setting.clone())].into_iter().chain(below)
    })
    .collect()
}

/// The alternatives that a setting allows.
fn forms(schema: &Value) -> Vec<&Value> {
    match schema["anyOf"].as_array() {
        Some(alternatives) => alternatives.iter().flat_map(forms).collect(),
        None => vec![schema],
    }
}

/// A form's type, and whether it may also be null.
fn type_of(form: &Value) -> (&str, bool) {
    match &form["type"] {
        Value::Array(types) => (types[0].as_str().unwrap_or_default(), true),
        single => (single.as_str().unwrap_or_default(), single == "null"),
    }
}

type Comparison = fn(&f64, &f64) -> bool;
const BOUNDS: [(&str, &str, Comparison); 4] = [
    ("minimum", "at least", f64::ge),
    ("exclusiveMinimum", "above", f64::gt),
    ("maximum", "at most", f64::le),
    ("exclusiveMaximum", "below", f64::lt),
];

fn accepts(form: &Value, value: &Value) -> bool {
    let within =
        |keyword: &str, holds: Comparison, size: f64| form[keyword].as_f64().is_none_or(|bound| holds(&size, &bound));
    match (type_of(form), value) {
        ((_, nullable), Value::Null) => nullable,
        (("object", _), Value::Object(_)) | (("boolean", _), Value::Bool(_)) => true,
        (("string", _), Value::String(text)) => {
            form["enum"].as_array().is_none_or(|words| words.contains(value))
                && within("minLength", f64::ge, text.len() as f64)
        }
        ((kind @ ("integer" | "number"), _), Value::Number(number)) => {
            let size = number.as_f64().unwrap_or(f64::NAN);
            (kind == "number" || !number.is_f64())
                && BOUNDS.iter().all(|(keyword, _, holds)| within(keyword, *holds, size))
        }
        (("array", _), Value::Array(items)) => {
            let count = items.len() as f64;
            within("minItems", f64::ge, count)
                && within("maxItems", f64::le, count)
                && items.iter().all(|item| forms(&form["items"]).iter().any(|form| accepts(form, item)))
        }
        _ => false,
    }
}

fn describe(schema: &Value) -> String {
    let phrases = forms(schema).into_iter().flat_map(|form| match (type_of(form).0, form["enum"].as_array()) {
        (_, Some(words)) => words.iter().filter_map(Value::as_str).map(|word| format!("`{word}`")).collect(),
        ("null", _) => vec![],
        ("object", _) => vec!["a mapping".into()],
        ("boolean", _) => vec!["`true`".into(), "`false`".into()],
        ("string", _) => vec!["text".into()],
        ("array", _) => {
            let count = form["maxItems"]
                .as_u64()
                .filter(|most| form["minItems"] == *most)
                .map(|count| format!(" of {count}"))
                .unwrap_or_default();
            vec![format!("a list{count}, each {}", describe(&form["items"]))]
        }
        _ if form.get("maximum").is_some_and(|most| *most == form["minimum"]) => vec![format!("`{}`", form["maximum"])],
        (kind, _) => {
            let bounds =
                BOUNDS.iter().filter_map(|(keyword, words, _)| Some(format!("{words} {}", form.get(keyword)?)));
            let noun = if kind == "integer" { "a whole number" } else { "a number" };
            vec![format!("{noun} ({})", bounds.collect::<Vec<_>>().join(", ")).replace(" ()", "")]
        }
    });
    let mut phrases: Vec<String> = phrases.collect();
    // So that "each" covers nothing but the list's items.
    phrases.sort_by_key(|phrase| phrase.starts_with("a list"));
    phrases.join(" or ")
}

pub fn join(path: &str, key: &str) -> String {
    if path.is_empty() { key.into() } else { format!("{path}.{key}") }
}

#[cfg(test)]
mod tests {
    use std::{env, fs};

    #[test]
    fn the_reference_page_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/recipe.md");
        let page = fs::read_to_string(path).unwrap();
        let fresh = format!("{}{}", &page[..page.find("| Key |").unwrap()], super::reference_table());
        if env::var_os("UPDATE_DOCS").is_some() {
            return fs::write(path, fresh).unwrap();
        }
        assert!(page == fresh, "docs/recipe.md is stale: run this test with UPDATE_DOCS=1");
    }
}
