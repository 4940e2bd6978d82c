//! Typed access to a JSON object, with errors that name the key.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

const MAX_SIZE: usize = 1 << 24;

#[derive(Clone, Copy)]
pub struct Keys<'a>(pub &'a Value);

impl Keys<'_> {
    pub fn optional<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        serde_json::from_value(self.0[key].clone()).with_context(|| format!("`{key}`"))
    }

    /// For a key whose null means none, and whose absence means `default`.
    pub fn nullable<T: DeserializeOwned>(self, key: &str, default: Option<T>) -> Result<Option<T>> {
        if self.0.get(key).is_some() { self.optional(key) } else { Ok(default) }
    }

    pub fn required<T: DeserializeOwned>(self, key: &str) -> Result<T> {
        self.optional(key)?.with_context(|| format!("`{key}` is missing"))
    }

    pub fn or<T: DeserializeOwned>(self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    pub fn rate(self, key: &str, default: f64) -> Result<f64> {
        let rate = self.or(key, default)?;
        ensure!((0.0..1.0).contains(&rate), "`{key}` must be at least 0 and below 1, not {rate}");
        Ok(rate)
    }

    pub fn size(self, key: &str, default: usize) -> Result<usize> {
        let size = self.or(key, default)?;
        ensure!((1..=MAX_SIZE).contains(&size), "`{key}` must be from 1 to {MAX_SIZE}, not {size}");
        Ok(size)
    }
}
