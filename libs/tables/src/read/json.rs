//! JSON and JSON Lines. Rows are cut out by their brackets, so that one that is broken costs no other.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use regex::bytes::{Captures, Regex};
use serde_json::{Deserializer, Value};

use super::{
    Sink,
    text::{ROW_BYTES, Text, UNDECODED},
};
use crate::{
    Cells, as_text, listed,
    shapes::{is_known, is_message_list},
};

/// Keys under which a file that is one object keeps its rows, where that list does not come first.
const WRAPPERS: [&str; 7] = ["data", "rows", "train", "examples", "records", "items", "instances"];
/// An object of columns has to be read whole.
const COLUMNS_BYTES: usize = 128 << 20;
const MAX_DEPTH: usize = 127;

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a valid pattern")
}

pub fn is_json(head: &[u8]) -> bool {
    static START: LazyLock<Regex> = LazyLock::new(|| pattern(r#"^\s*(\[\s*)*\{\s*"[^"\n]*"\s*:"#));
    START.is_match(head)
}

pub fn read(text: &mut Text, is_named_lines: bool, sink: &mut Sink) -> Result<()> {
    static COLUMNS: LazyLock<Regex> = LazyLock::new(|| pattern(r#"^\s*\{\s*"[^"]*"\s*:\s*(\[\s*["\d-]|\{\s*")"#));
    if is_by_line(text.head(), is_named_lines) {
        return by_line(text, sink);
    }
    if let Some((key, length)) = wrapper(text.head()).filter(|_| !is_named_lines) {
        text.take(ROW_BYTES, |_, _| Some((length, ())))?;
        list(text, sink)?;
        return ensure_no_other_list(text, &key);
    }
    let mut may_be_columns = !is_named_lines && COLUMNS.is_match(text.head());
    while let Some(next) = skip_gap(text)? {
        if next == b'[' {
            text.take(ROW_BYTES, |_, _| Some((1, ())))?;
            list(text, sink)?;
            continue;
        }
        let (line, value) = value(text, if may_be_columns { COLUMNS_BYTES } else { ROW_BYTES })?;
        match value {
            Ok(Value::Object(table)) if std::mem::take(&mut may_be_columns) && skip_gap(text)?.is_none() => {
                from_columns(table).into_iter().try_for_each(|cells| sink.row(line, cells))?;
            }
            value => row(line, value, sink)?,
        }
    }
    Ok(())
}

/// Whether each line is a row, even if the first is broken.
fn is_by_line(head: &[u8], is_named_lines: bool) -> bool {
    let mut lines = head.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
    let (Some(first), Some(second)) = (lines.next(), lines.next()) else { return false };
    let is_whole = matches!(first[0], b'{' | b'[') && length(first, false).is_some();
    is_whole
        || (second[0] == b'{' && first[0] != b'[' && (is_named_lines || !b"[{,:".contains(&first[first.len() - 1])))
}

fn by_line(text: &mut Text, sink: &mut Sink) -> Result<()> {
    while let Some((line, bytes)) = text.take_line()? {
        // Files that were joined end to end keep their byte order marks.
        let mut rest = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii();
        while !rest.is_empty() {
            let mut values = Deserializer::from_slice(rest).into_iter();
            let (value, length) = match values.next() {
                Some(Ok(value)) => (Ok(value), values.byte_offset()),
                _ => (parse(rest.strip_suffix(b",").unwrap_or(rest), line), rest.len()),
            };
            rest = &rest[length..];
            rest = &rest[rest.iter().take_while(|byte| is_gap(byte)).count()..];
            match value {
                Ok(Value::Array(rows)) if rows.iter().all(|row| row.is_object() && row.get("role").is_none()) => {
                    rows.into_iter().try_for_each(|value| row(line, Ok(value), sink))?;
                }
                Ok(value) if !value.is_object() && !value.is_array() => {
                    row(line, Ok(value), sink).map(|()| rest = &[])?
                }
                value => row(line, value, sink)?,
            }
        }
    }
    Ok(())
}

/// The rest of a list whose `[` has been taken.
fn list(text: &mut Text, sink: &mut Sink) -> Result<()> {
    let start = text.line;
    while skip_gap(text)?.with_context(|| format!("it ends before the list that starts at line {start} does"))? != b']'
    {
        let (line, value) = value(text, ROW_BYTES)?;
        row(line, value, sink)?;
    }
    text.take(ROW_BYTES, |_, _| Some((1, ()))).map(drop)
}

fn row(line: usize, value: Result<Value, String>, sink: &mut Sink) -> Result<()> {
    match value {
        Ok(Value::Object(cells)) => sink.row(line, cells),
        Ok(messages) if is_message_list(&messages) => sink.row(line, Cells::from_iter([("messages".into(), messages)])),
        Ok(_) => sink.bad(line, None, "a row must be a JSON object".into()),
        Err(reason) => sink.bad(line, None, reason),
    }
}

fn is_gap(byte: &u8) -> bool {
    byte.is_ascii_whitespace() || *byte == b','
}

/// Gives the byte after the gap.
fn skip_gap(text: &mut Text) -> Result<Option<u8>> {
    let gap = |bytes: &[u8], _| {
        let length = bytes.iter().take_while(|byte| is_gap(byte)).count();
        Some((length, bytes.get(length).copied()))
    };
    loop {
        match text.take(usize::MAX >> 1, gap)? {
            Some((_, _, None)) => {}
            found => return Ok(found.and_then(|(_, _, next)| next)),
        }
    }
}

fn value(text: &mut Text, most: usize) -> Result<(usize, Result<Value, String>)> {
    let (line, bytes, depth) = text.take(most, length)?.context("it ends early")?;
    ensure!(depth <= MAX_DEPTH, "line {line} is nested more than {MAX_DEPTH} deep");
    Ok((line, parse(bytes, line)))
}

/// How far the value at the start of `bytes` reaches, and its depth there: zero, unless it is too deep to go on.
fn length(bytes: &[u8], is_end: bool) -> Option<(usize, usize)> {
    if !matches!(bytes.first()?, b'{' | b'[' | b'"') {
        let end = bytes.iter().skip(1).position(|byte| b",]}\n".contains(byte));
        return Some((end.map(|at| at + 1).or(is_end.then_some(bytes.len()))?, 0));
    }
    let (mut at, mut depth) = (0, 0);
    loop {
        match bytes.get(at)? {
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            b'"' => loop {
                at += 1 + memchr::memchr2(b'"', b'\\', bytes.get(at + 1..)?)?;
                if bytes[at] == b'"' {
                    break;
                }
                at += 1;
            },
            _ => {}
        }
        at += 1;
        if depth == 0 || depth > MAX_DEPTH {
            return Some((at, depth));
        }
    }
}

/// `bytes` start at `line`.
fn parse(bytes: &[u8], line: usize) -> Result<Value, String> {
    // Python writes NaN for an empty cell, and people leave a comma after the last item.
    static LENIENT: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(?s)("(?:[^"\\]|\\.)*")|(NaN)|,(\s*[}\]])"#));
    let mend = |found: &Captures| found.get(1).or(found.get(3)).map_or(&b"null"[..], |kept| kept.as_bytes()).to_vec();
    serde_json::from_slice(bytes).or_else(|error| {
        let text = str::from_utf8(bytes).map_err(|_| UNDECODED)?;
        serde_json::from_slice(&LENIENT.replace_all(bytes, mend)).map_err(|_| {
            let lines = error.line().saturating_sub(1);
            let at = text.split_inclusive('\n').take(lines).map(str::len).sum::<usize>() + error.column();
            let near = &text[text.floor_char_boundary(at.saturating_sub(20))..text.floor_char_boundary(at + 20)];
            let (cause, place) =
                (error.to_string(), if lines > 0 { format!(" on line {}", line + lines) } else { "".into() });
            format!("not valid JSON: {}{place}, near {near:?}", cause.split(" at line ").next().unwrap_or_default())
        })
    })
}

/// In a file that is one object round a list of rows: the list's key, and the bytes up to its first row.
fn wrapper(head: &[u8]) -> Option<(String, usize)> {
    static KEY: LazyLock<Regex> = LazyLock::new(|| pattern(r#"^\s*[{,]\s*"([^"]*)"\s*:\s*"#));
    let (mut at, mut is_first) = (0, true);
    loop {
        let found = KEY.captures(&head[at..]).filter(|found| is_first || found[0].trim_ascii()[0] == b',')?;
        let key = String::from_utf8_lossy(&found[1]).into_owned();
        at += found[0].len();
        if let Some(row) =
            head[at..].strip_prefix(b"[").map(<[u8]>::trim_ascii_start).filter(|row| row.starts_with(b"{"))
        {
            let first: Value = length(row, false).and_then(|(end, _)| parse(&row[..end], 0).ok()).unwrap_or_default();
            let is_rows = first.get("role").or(first.get("from")).is_none() && key != "tools";
            return (is_rows && (is_first || WRAPPERS.contains(&key.to_lowercase().as_str()))).then_some((key, at + 1));
        }
        (at, is_first) = (at + length(&head[at..], false)?.0, false);
    }
}

fn ensure_no_other_list(text: &mut Text, key: &str) -> Result<()> {
    let (line, rest) = (text.line, text.take(ROW_BYTES, |bytes, is_end| is_end.then_some((bytes.len(), ())))?);
    let rest = parse(&[&b"{\"\": 0"[..], rest.map_or(&[][..], |(_, bytes, ())| bytes)].concat(), line);
    let Ok(Value::Object(rest)) = rest else {
        anyhow::bail!("what follows the list `{key}`, from line {line}, is not valid JSON")
    };
    let others: Vec<_> = rest.iter().filter(|(_, value)| value[0].is_object()).map(|(key, _)| key).collect();
    ensure!(others.is_empty(), "it has rows under `{key}`, and under {}; save each list as a file", listed(others));
    Ok(())
}

/// The rows of a table in one of the layouts that pandas writes. Any other object is one row.
fn from_columns(table: Cells) -> Vec<Cells> {
    let is_numbered = |object: &Cells| object.keys().all(|key| key.parse::<u64>().is_ok());
    if let (Some(Value::Array(names)), Some(Value::Array(rows))) = (table.get("columns"), table.get("data")) {
        let cells =
            |row: &Value| names.iter().zip(0..).map(|(name, at)| (as_text(name).into(), row[at].clone())).collect();
        return rows.iter().map(cells).collect();
    }
    // An index may be of names too, and then the columns are the side with names that are known.
    let is_named = |object: &Cells| object.keys().any(|key| is_known(key));
    let is_index = |object: &Cells| is_numbered(object) || (table.len() > 1 && !is_named(object));
    let is_row =
        |row: &Value| row.as_object().is_some_and(|row| is_named(row) || (is_numbered(&table) && !is_numbered(row)));
    if is_index(&table) && table.values().all(is_row) {
        return table.into_values().filter_map(|row| serde_json::from_value(row).ok()).collect();
    }
    let keys = |column: &Value| match column {
        Value::Array(cells) => Some((0..cells.len()).map(|row| row.to_string()).collect::<Vec<_>>()),
        Value::Object(cells) if is_index(cells) => Some(cells.keys().cloned().collect()),
        _ => None,
    };
    let Some(first) = table.values().next().and_then(keys) else { return vec![table] };
    if table.values().any(|column| keys(column).as_ref() != Some(&first)) {
        return vec![table];
    }
    let mut rows = vec![Cells::new(); first.len()];
    for (name, column) in table {
        let cells = match column {
            Value::Object(cells) => cells.into_values().collect(),
            Value::Array(cells) => cells,
            _ => Vec::new(),
        };
        rows.iter_mut().zip(cells).for_each(|(row, cell)| _ = row.insert(name.clone(), cell));
    }
    rows
}
