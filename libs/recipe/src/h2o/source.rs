//! A cfg.yaml's values by dotted key. H2O checks no types, so each is taken in any form that Python would have used.

use std::{cell::RefCell, collections::HashSet};

use anyhow::{Context, Result, bail};
use serde_json::Value;

pub struct Source<'a> {
    config: &'a Value,
    read: RefCell<HashSet<String>>,
}

impl<'a> Source<'a> {
    pub fn new(config: &'a Value) -> Self {
        Self { config, read: RefCell::default() }
    }

    fn get(&self, key: &str) -> Option<&'a Value> {
        self.read.borrow_mut().insert(key.into());
        key.split('.').try_fold(self.config, |section, name| section.get(name))
    }

    pub fn has(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    /// The keys that nothing has asked for, apart from `expected`.
    pub fn unread(&self, expected: &str) -> Vec<String> {
        let is_unread =
            |key: &String| !self.read.borrow().contains(key) && !expected.split(' ').any(|known| known == key);
        let within = |(section, value): (&String, &Value)| match value {
            Value::Object(keys) => keys.keys().map(|key| format!("{section}.{key}")).collect(),
            _ => vec![section.clone()],
        };
        let sections = self.config.as_object().into_iter().flatten().filter(|(section, _)| is_unread(section));
        sections.flat_map(within).filter(is_unread).collect()
    }

    pub fn text(&self, key: &str, default: &str) -> Result<String> {
        self.get(key).map_or(Ok(default.into()), |value| scalar(key, value))
    }

    /// Absent where it is not set.
    pub fn name(&self, key: &str, default: &str) -> Result<Option<String>> {
        Ok(Some(self.text(key, default)?).filter(|name| is_set(name)))
    }

    /// With Python's backslash escapes decoded.
    pub fn escaped(&self, key: &str, default: &str) -> Result<String> {
        self.text(key, default).map(|text| unescaped(&text))
    }

    pub fn number(&self, key: &str, default: f64) -> Result<f64> {
        let Some(text) = self.name(key, "")? else { return Ok(default) };
        let number = text.trim().parse().ok().filter(|number: &f64| number.is_finite());
        number.with_context(|| format!("{key}: expected a number, found {text:?}"))
    }

    pub fn count(&self, key: &str, default: usize) -> Result<usize> {
        match self.number(key, default as f64)? {
            number if number >= 0.0 && number.fract() == 0.0 => Ok(number as usize),
            number => bail!("{key}: expected a whole number, found {number}"),
        }
    }

    pub fn flag(&self, key: &str, default: bool) -> Result<bool> {
        match self.text(key, &default.to_string())?.to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" | "" => Ok(false),
            other => bail!("{key}: expected true or false, found {other:?}"),
        }
    }

    /// One name counts as a list of it.
    pub fn names(&self, key: &str, default: &[&str]) -> Result<Vec<String>> {
        let Some(value) = self.get(key) else { return Ok(default.iter().map(|name| (*name).into()).collect()) };
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        items
            .iter()
            .map(|item| scalar(key, item))
            .filter(|name| !name.as_ref().is_ok_and(|name| !is_set(name)))
            .collect()
    }

    /// Luthier's word for H2O's. The first pair is the default.
    pub fn choice(&self, key: &str, words: &[(&str, &'static str)]) -> Result<&'static str> {
        let given = self.text(key, words[0].0)?;
        let known = || words.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(", ");
        let found = words.iter().find(|(word, _)| word.eq_ignore_ascii_case(&given));
        Ok(found.with_context(|| format!("{key}: expected one of {}, found {given:?}", known()))?.1)
    }
}

fn is_set(name: &str) -> bool {
    !name.is_empty() && name != "None"
}

fn scalar(key: &str, value: &Value) -> Result<String> {
    match value {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(_) | Value::Object(_) => bail!("{key}: expected one value, found {value}"),
        other => Ok(other.to_string()),
    }
}

fn unescaped(text: &str) -> String {
    let (mut rest, mut plain) = (text, String::new());
    while let Some((before, after)) = rest.split_once('\\') {
        let code =
            |digits: usize| Some((char::from_u32(u32::from_str_radix(after.get(1..=digits)?, 16).ok()?)?, digits + 1));
        let escape = match after.chars().next() {
            Some('n') => Some(('\n', 1)),
            Some('t') => Some(('\t', 1)),
            Some('r') => Some(('\r', 1)),
            Some(itself @ ('\\' | '\'' | '"')) => Some((itself, 1)),
            Some('x') => code(2),
            Some('u') => code(4),
            Some('U') => code(8),
            _ => None,
        };
        let (character, length) = escape.unwrap_or(('\\', 0));
        plain.extend(before.chars().chain([character]));
        rest = &after[length..];
    }
    plain + rest
}
