//! JSON and JSON Lines: a series of objects, or of lists of objects.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Deserializer, Map, Value, value::RawValue};

use crate::{Row, text::Lines};

/// Keys under which a file that is one object keeps its rows.
const WRAPPERS: [&str; 5] = ["data", "rows", "train", "examples", "records"];

pub fn rows(text: &str, limit: usize) -> Result<Vec<Row>> {
    let (mut rows, mut lines) = (Vec::new(), Lines::new(text));
    for value in Deserializer::from_str(text).into_iter::<&RawValue>() {
        let mut value = value.map_err(|error| anyhow!("not valid JSON: {error}, near {:?}", excerpt(text, &error)))?;
        if value.get().len() == text.trim().len() {
            if let Some(rows) = by_columns(value) {
                return Ok(rows.into_iter().take(limit).map(|cells| Row { line: 1, cells }).collect());
            }
            value = wrapped_list(value).unwrap_or(value);
        }
        let items = if value.get().starts_with('[') { serde_json::from_str(value.get())? } else { vec![value] };
        for item in items {
            let line = lines.at(item.get().as_ptr().addr() - text.as_ptr().addr());
            ensure!(item.get().starts_with('{'), "line {line}: a row must be a JSON object");
            let cells =
                serde_json::from_str(item.get()).with_context(|| format!("in the row that starts at line {line}"))?;
            rows.push(Row { line, cells });
            if rows.len() == limit {
                return Ok(rows);
            }
        }
    }
    Ok(rows)
}

/// The start of a file, without the row that its end cuts. Any other error stays, for [`rows`] to report.
pub fn whole_rows(text: &str) -> String {
    let is_list = text.trim_start().starts_with('[');
    let mut end = if is_list { text.len() - text.trim_start().len() + 1 } else { 0 };
    loop {
        let rest = text[end..].trim_start_matches(|c: char| c.is_whitespace() || (is_list && c == ','));
        let mut values = Deserializer::from_str(rest).into_iter::<&RawValue>();
        match values.next() {
            Some(Ok(_)) => end = text.len() - rest.len() + values.byte_offset(),
            Some(Err(error)) if !error.is_eof() && !rest.starts_with(']') => return text.into(),
            _ => return format!("{}{}", &text[..end], if is_list { "]" } else { "" }),
        }
    }
}

/// The text round the place of an error.
fn excerpt<'a>(text: &'a str, error: &serde_json::Error) -> &'a str {
    let line_start: usize = text.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
    let place = line_start + error.column();
    &text[text.floor_char_boundary(place.saturating_sub(20))..text.floor_char_boundary(place + 20)]
}

/// A file that is one object of columns, each a list or, as pandas writes it, an object keyed by row number.
fn by_columns(file: &RawValue) -> Option<Vec<Map<String, Value>>> {
    let cells = |column: Value| match column {
        Value::Array(list) if !list.first()?.is_object() => Some(list),
        Value::Object(numbered) if numbered.keys().all(|key| key.parse::<u64>().is_ok()) => {
            Some(numbered.into_values().collect())
        }
        _ => None,
    };
    let mut rows: Vec<Map<String, Value>> = Vec::new();
    for (name, column) in serde_json::from_str::<Map<String, Value>>(file.get()).ok()? {
        let cells =
            cells(column).filter(|cells| !cells.is_empty() && (rows.is_empty() || cells.len() == rows.len()))?;
        rows.resize_with(cells.len(), Map::new);
        rows.iter_mut().zip(cells).for_each(|(row, cell)| drop(row.insert(name.clone(), cell)));
    }
    Some(rows)
}

fn wrapped_list(file: &RawValue) -> Option<&RawValue> {
    let object: BTreeMap<String, &RawValue> = serde_json::from_str(file.get()).ok()?;
    let mut lists = object.iter().filter(|(_, value)| value.get().starts_with('['));
    let (key, list) = lists.next()?;
    (lists.next().is_none() && WRAPPERS.contains(&key.to_lowercase().as_str())).then_some(list)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_layout_gives_the_rows_with_their_lines() {
        let lines = |text| rows(text, usize::MAX).unwrap().iter().map(|row| row.line).collect::<Vec<_>>();
        assert_eq!(lines("{\"a\": \"\u{2029}\"}\r\n\r\n{\"a\": 2}\r\n"), [1, 3]);
        assert_eq!(lines("[\n {\"a\":\n 1},\n {\"a\": 2}]"), [2, 4]);
        assert_eq!(lines("{\"version\": 1, \"data\": [\n{\"a\": 1},\n{\"a\": 2}]}"), [2, 3]);
        assert_eq!(lines("{\"messages\": [{\"role\": \"user\"}, {\"role\": \"assistant\"}]}"), [1]);
    }

    #[test]
    fn columns_become_rows() {
        let cells = |text| rows(text, usize::MAX).unwrap().into_iter().map(|row| row.cells).collect::<Vec<_>>();
        let expected = cells(r#"[{"a": "w", "b": "y"}, {"a": "x", "b": "z"}]"#);
        assert_eq!(cells(r#"{"a": ["w", "x"], "b": ["y", "z"]}"#), expected);
        assert_eq!(cells(r#"{"a": {"0": "w", "1": "x"}, "b": {"0": "y", "1": "z"}}"#), expected);
    }

    #[test]
    fn errors_name_the_line() {
        let deep = format!("{{}}\n{{\"a\": {}{}}}", "[".repeat(100_000), "]".repeat(100_000));
        for text in ["{}\n{\"a\": }", "{}\n3", "[{},\n\"a\"]", &deep] {
            let message = format!("{:#}", rows(text, usize::MAX).unwrap_err());
            assert!(message.contains("line 2"), "{message}");
        }
    }
}
