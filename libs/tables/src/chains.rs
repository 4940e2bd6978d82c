//! Rows that continue one another by `id` and `parent_id`.

use std::collections::HashMap;

use anyhow::{Result, bail};
use serde_json::Value;

use crate::Row;

const MAX_DEPTH: usize = 1000;

pub struct Chains<'a> {
    rows: &'a [Row],
    parent_column: &'a str,
    by_id: HashMap<String, usize>,
}

impl<'a> Chains<'a> {
    pub fn new(rows: &'a [Row], [id_column, parent_column]: &'a [String; 2]) -> Result<Self> {
        let mut by_id = HashMap::new();
        for (index, row) in rows.iter().enumerate() {
            if let Some(id) = id(row, id_column)
                && let Some(earlier) = by_id.insert(id, index)
            {
                bail!("lines {} and {} have the same `{id_column}`", rows[earlier].line, row.line);
            }
        }
        Ok(Self { rows, parent_column, by_id })
    }

    /// The rows that come before `row`, oldest first; `None` if one of them is absent.
    pub fn ancestors(&self, row: &'a Row) -> Result<Option<Vec<&'a Row>>> {
        let mut ancestors: Vec<&Row> = Vec::new();
        while let Some(parent) = id(ancestors.last().unwrap_or(&row), self.parent_column) {
            let Some(&index) = self.by_id.get(&parent) else { return Ok(None) };
            if ancestors.len() == MAX_DEPTH {
                bail!(
                    "line {}: its `{}` leads round in a circle, or through more than {MAX_DEPTH} rows",
                    row.line,
                    self.parent_column
                );
            }
            ancestors.push(&self.rows[index]);
        }
        ancestors.reverse();
        Ok(Some(ancestors))
    }
}

fn id(row: &Row, column: &str) -> Option<String> {
    let text = match row.cells.get(column)? {
        Value::Null => return None,
        Value::String(text) => text.trim().to_owned(),
        other => other.to_string(),
    };
    // pandas writes a column of whole numbers that has gaps as 1.0, 2.0.
    Some(text.strip_suffix(".0").unwrap_or(&text).to_owned()).filter(|id| !id.is_empty())
}
