//! Rows and statistics, for people and for scripts.

use std::{
    fmt,
    io::{self, BufWriter, StdoutLock, Write},
};

use anyhow::{Result, bail, ensure};
use indicatif::HumanCount;
use luthier_tables::{
    BadRow, Cells, ColumnInsight, CsvWriter, Histogram, Insight, Lengths, Record, Repeats, Sample, SplitInsight,
    TokenInsight,
};
use serde_json::{Value, json};

use super::RowOptions;
use crate::progress::{printable, table};

const BAR_WIDTH: usize = 30;
const LABELS_SHOWN: usize = 12;

/// The error by which reading ends when all the rows that were asked for are printed.
#[derive(Debug)]
pub struct Enough;

impl fmt::Display for Enough {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("no more rows are wanted")
    }
}

pub struct RowPrinter<'a> {
    options: &'a RowOptions,
    json: bool,
    out: BufWriter<StdoutLock<'static>>,
    csv: Option<CsvWriter>,
    seen: usize,
    has_shapeless: bool,
}

impl<'a> RowPrinter<'a> {
    pub fn new(options: &'a RowOptions, json: bool) -> Result<Self> {
        ensure!(!(json && options.csv), "give --json or --csv, not both");
        Ok(Self {
            options,
            json,
            out: BufWriter::new(io::stdout().lock()),
            csv: options.csv.then(CsvWriter::new).transpose()?,
            seen: 0,
            has_shapeless: false,
        })
    }

    pub fn print(&mut self, Record { row, sample, .. }: Record) -> Result<()> {
        if self.options.assembled && sample.is_none() {
            self.has_shapeless = true;
            return Ok(());
        }
        self.seen += 1;
        let Some(number @ 1..) = self.seen.checked_sub(self.options.offset) else { return Ok(()) };
        if self.options.limit.is_some_and(|limit| number > limit) {
            bail!(Enough);
        }
        let sample = sample.filter(|_| self.options.assembled);
        let cells = sample.as_ref().map_or(Ok(row.cells), |sample| serde_json::from_value(json!(sample)))?;
        if let Some(csv) = &mut self.csv {
            return csv.push(&cells);
        } else if self.json {
            return Ok(writeln!(self.out, "{}", Value::from(cells))?);
        }
        writeln!(self.out, "{}, line {}", printable(&row.file), row.line)?;
        let lines = match &sample {
            Some(Sample::Chat(conversation)) => {
                let tools = conversation.tools.iter().map(|tool| format!("tool: {}", tool["function"]));
                let turn = |message: &luthier_tables::Message| {
                    let role = json!(message.role).as_str().unwrap_or_default().to_owned();
                    format!(
                        "{role}: {}",
                        super::bracketed([(message.text().replace('\n', "\n    "), message.is_learned())])
                    )
                };
                tools.chain(conversation.messages.iter().map(turn)).collect::<Vec<_>>()
            }
            _ => cells.iter().map(|(name, value)| format!("{}: {value}", name.escape_debug())).collect(),
        };
        Ok(lines.iter().try_for_each(|line| writeln!(self.out, "  {}", printable(line)))?)
    }

    pub fn finish(mut self) -> Result<()> {
        ensure!(
            self.seen > 0 || !self.has_shapeless,
            "the rows' shape cannot be told; give their roles with --columns"
        );
        self.csv.map_or(Ok(()), |csv| csv.finish(&mut self.out))?;
        Ok(self.out.flush()?)
    }
}

pub fn print_bad_rows(rows: &[BadRow], json: bool, csv: bool) -> Result<()> {
    let options = RowOptions { assembled: false, search: None, offset: 0, limit: None, csv };
    let mut printer = RowPrinter::new(&options, json)?;
    for row in rows {
        match &mut printer.csv {
            Some(csv) => csv.push(&serde_json::from_value::<Cells>(json!(row))?)?,
            None => {
                writeln!(printer.out, "{}", if json { json!(row).to_string() } else { printable(&row.to_string()) })?
            }
        }
    }
    printer.finish()
}

pub fn insight(insight: &Insight, tokens: Option<&TokenInsight>, json: bool) -> String {
    if json {
        let mut all = json!(insight);
        all["tokens"] = json!(tokens);
        return all.to_string();
    }
    let roles: Vec<_> = insight.roles.iter().map(|(role, column)| format!("{role}: {column}")).collect();
    let shape = insight
        .shape
        .map_or("Rows of no known shape".into(), |shape| format!("Read as {} ({})", shape.noun(), roles.join(", ")));
    let opening =
        [shape].into_iter().chain(insight.notes.iter().map(|note| format!("  {note}"))).collect::<Vec<_>>().join("\n");
    let first = insight.splits.first().map_or("", |split| &split.name);
    [opening]
        .into_iter()
        .chain(insight.splits.iter().map(|own| split(own, first)))
        .chain(tokens.map(|tokens| in_tokens(tokens, first)))
        .collect::<Vec<_>>()
        .join("\n\n")
}

fn count(number: usize) -> HumanCount {
    HumanCount(number as u64)
}

fn share(part: usize, whole: usize) -> String {
    format!("{} ({:.1}%)", count(part), 100.0 * part as f64 / whole.max(1) as f64)
}

fn bar(part: usize, most: usize) -> String {
    "█".repeat((part * BAR_WIDTH).div_ceil(most.max(1)))
}

fn indented(blocks: impl IntoIterator<Item = String>) -> String {
    let blocks: Vec<_> = blocks
        .into_iter()
        .filter(|block| !block.is_empty())
        .map(|block| format!("  {}", block.replace('\n', "\n  ")))
        .collect();
    blocks.join("\n\n")
}

fn split(split: &SplitInsight, first: &str) -> String {
    let repeats = |what: &str, repeats: &Repeats| {
        (repeats.rows > 0).then(|| {
            vec![
                what.into(),
                share(repeats.rows, split.rows),
                format!("such as {}", repeats.examples[..repeats.examples.len().min(3)].join(", ")),
            ]
        })
    };
    let bad = (split.bad_rows > 0).then(|| {
        vec![
            "bad rows".into(),
            share(split.bad_rows, split.rows + split.bad_rows),
            format!("{} of them empty", count(split.empty_rows)),
        ]
    });
    let findings = [
        bad,
        repeats("duplicates", &split.duplicates),
        repeats(&format!("also in {first}"), &split.overlap),
        repeats("equal answers", &split.ties),
    ];
    let columns = [["COLUMN", "EMPTY", "DISTINCT", "CHARACTERS", "VALUES"].map(String::from).into()]
        .into_iter()
        .chain(split.columns.iter().map(column));
    let labels = split
        .labels
        .iter()
        .enumerate()
        .filter(|(place, _)| *place < LABELS_SHOWN - 3 || place + 3 >= split.labels.len());
    let labels = labels.map(|(_, label)| {
        vec![format!("{:.40}", label.value), share(label.rows, split.rows), bar(label.rows, split.labels[0].rows)]
    });
    let ends = if split.labels.len() > LABELS_SHOWN { ", the commonest and the rarest" } else { "" };
    let labels = (!split.labels.is_empty()).then(|| format!("{} labels{ends}\n{}", split.labels.len(), table(labels)));
    let blocks = [
        table(findings.into_iter().flatten()),
        table(columns),
        lengths(&split.words, "WORDS"),
        labels.unwrap_or_default(),
    ];
    format!("{}: {} rows\n{}", split.name, count(split.rows), indented(blocks))
}

fn column(column: &ColumnInsight) -> Vec<String> {
    let values = match column.numbers.as_deref() {
        Some([least, mean, most]) => format!("{least} to {most}, mean {mean:.3}"),
        _ => column
            .commonest
            .iter()
            .take(3)
            .map(|value| format!("{:.30} ×{}", value.value.escape_debug().to_string(), value.rows))
            .collect::<Vec<_>>()
            .join(", "),
    };
    let distinct = column.distinct.map_or("many".into(), |distinct| distinct.to_string());
    let characters = format!("mean {:.0}, most {}", column.mean_characters, count(column.most_characters));
    vec![format!("{:.40}", column.name), count(column.empty).to_string(), distinct, characters, values]
}

fn lengths(Lengths { whole, prompt, answer }: &Lengths, unit: &str) -> String {
    if whole.total == 0 {
        return String::new();
    }
    let figures = |(name, own): (&str, &Histogram)| {
        [name.into()]
            .into_iter()
            .chain([own.least, own.median, own.p95, own.most, own.total].map(|figure| count(figure).to_string()))
            .collect()
    };
    let sides = [("prompt", prompt), ("answer", answer)].into_iter().filter(|_| prompt.total > 0 && answer.total > 0);
    let header = [unit, "LEAST", "MEDIAN", "95%", "MOST", "TOTAL"].map(String::from).into();
    let tallest = whole.buckets.iter().map(|bucket| bucket.rows).max().unwrap_or(0);
    let buckets = whole.buckets.iter().map(|bucket| {
        vec![format!("{}-{}", bucket.least, bucket.most), count(bucket.rows).to_string(), bar(bucket.rows, tallest)]
    });
    format!("{}\n{}", table([header].into_iter().chain(sides.chain([("row", whole)]).map(figures))), table(buckets))
}

fn in_tokens(tokens: &TokenInsight, split: &str) -> String {
    let cut = format!("{} would be cut at a max_length of {}", share(tokens.cut_rows, tokens.rows), tokens.max_length);
    let refused = tokens
        .refusal
        .as_ref()
        .map(|reason| format!("{} cannot be used with this model: {reason}", count(tokens.refused_rows)));
    format!(
        "{} rows of {split}, in tokens\n{}",
        count(tokens.rows),
        indented([lengths(&tokens.tokens, "TOKENS"), cut, refused.unwrap_or_default()])
    )
}
