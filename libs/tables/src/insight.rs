//! What a dataset is like. Doc comments here are part of the OpenAPI document.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    BadRow, DataFile, Input, Record, Report, Sample, Shape, as_text, files::OTHER, is_blank, listed, read_records,
    shapes::number,
};

/// Rows past this many distinct ones are compared with those before them, but not with each other.
const MOST_COMPARED: usize = 3_500_000;
const MOST_VALUES: usize = 1000;
const MOST_LABELS: usize = 100_000;
const MOST_COLUMNS: usize = 200;
const VALUE_BYTES: usize = 100;
const EXAMPLES: usize = 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Insight {
    /// Null where it cannot be told; `notes` then say how to settle it.
    pub shape: Option<Shape>,
    /// The column of each role: the default mapping.
    pub roles: BTreeMap<String, String>,
    /// What was guessed or passed over.
    pub notes: Vec<String>,
    pub splits: Vec<SplitInsight>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct SplitInsight {
    pub name: String,
    /// Those that are kept.
    pub rows: usize,
    pub bad_rows: usize,
    /// Those of the bad rows whose prompt, answer, text or label is empty.
    pub empty_rows: usize,
    /// The first 200.
    pub columns: Vec<ColumnInsight>,
    pub words: Lengths,
    /// The commonest first, up to 1,000.
    pub labels: Vec<Count>,
    /// Rows that equal an earlier one of this split.
    pub duplicates: Repeats,
    /// Rows whose first prompt, or text, is also in the first split.
    pub overlap: Repeats,
    /// Preference pairs whose two answers are the same.
    pub ties: Repeats,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct ColumnInsight {
    pub name: String,
    /// Rows in which it is blank or absent.
    pub empty: usize,
    /// Null past 1,000, or for long texts.
    pub distinct: Option<usize>,
    /// Up to five values that occur more than once.
    pub commonest: Vec<Count>,
    pub mean_characters: f64,
    pub most_characters: usize,
    /// The least, the mean and the greatest, where every value is a number.
    pub numbers: Option<Vec<f64>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Count {
    pub value: String,
    pub rows: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Repeats {
    pub rows: usize,
    /// The first few, as `FILE:LINE`.
    pub examples: Vec<String>,
}

/// A split in a model's tokens. Conversations are measured in its chat template.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct TokenInsight {
    /// How many were measured.
    pub rows: usize,
    pub tokens: Lengths,
    pub max_length: usize,
    /// Those that are longer, and would be shortened.
    pub cut_rows: usize,
    pub cut_share: f64,
    /// Those that the template cannot write, and why the first of them.
    pub refused_rows: usize,
    pub refusal: Option<String>,
}

/// For each row.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Lengths {
    pub whole: Histogram,
    /// What the model is given.
    pub prompt: Histogram,
    /// What it learns to write.
    pub answer: Histogram,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Histogram {
    pub total: usize,
    pub least: usize,
    pub median: usize,
    pub p95: usize,
    pub most: usize,
    /// Each twice as wide as the one before.
    pub buckets: Vec<Bucket>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Bucket {
    pub least: usize,
    pub most: usize,
    pub rows: usize,
}

/// How many rows have each length: whole, of the prompt, and of the answer.
#[derive(Default)]
pub struct LengthCounts([BTreeMap<usize, usize>; 3]);

impl LengthCounts {
    pub fn add(&mut self, prompt: usize, answer: usize) {
        self.0
            .iter_mut()
            .zip([prompt + answer, prompt, answer])
            .for_each(|(counts, length)| *counts.entry(length).or_default() += 1);
    }

    pub fn finish(&self) -> Lengths {
        let [whole, prompt, answer] = self.0.each_ref().map(histogram);
        Lengths { whole, prompt, answer }
    }
}

fn histogram(counts: &BTreeMap<usize, usize>) -> Histogram {
    let rows: usize = counts.values().sum();
    let percentile = |percent: usize| {
        let mut passed = 0;
        counts
            .iter()
            .find(|(_, count)| {
                passed += **count;
                100 * passed >= percent * rows
            })
            .map_or(0, |(length, _)| *length)
    };
    let (least, most, power) = (percentile(0), percentile(100), |length: usize| length.next_power_of_two().ilog2());
    let bucket = |power: u32| {
        let (least, most) = (if power == 0 { 0 } else { (1 << (power - 1)) + 1 }, 1 << power);
        Bucket { least, most, rows: counts.range(least..=most).map(|(_, count)| count).sum() }
    };
    let (total, buckets) =
        (counts.iter().map(|(length, count)| length * count).sum(), (power(least)..=power(most)).map(bucket));
    Histogram {
        total,
        least,
        median: percentile(50),
        p95: percentile(95),
        most,
        buckets: buckets.filter(|_| most > 0).collect(),
    }
}

#[derive(Default)]
struct ColumnCounts {
    filled: usize,
    characters: usize,
    most_characters: usize,
    values: HashMap<String, usize>,
    has_untracked: bool,
    /// How many, the least, their sum and the greatest.
    numbers: (usize, f64, f64, f64),
}

impl ColumnCounts {
    fn add(&mut self, text: &str) {
        let characters = text.chars().count();
        let (count, least, sum, most) = self.numbers;
        if let Some(value) = (count == self.filled).then(|| number(text).ok()).flatten() {
            self.numbers = if count == 0 {
                (1, value, value, value)
            } else {
                (count + 1, least.min(value), sum + value, most.max(value))
            };
        }
        self.filled += 1;
        self.characters += characters;
        self.most_characters = self.most_characters.max(characters);
        self.has_untracked |= text.len() > VALUE_BYTES || !count_value(&mut self.values, text, MOST_VALUES);
    }
}

/// False if there is no room for it.
fn count_value(counts: &mut HashMap<String, usize>, value: &str, most: usize) -> bool {
    let has_room = counts.len() < most;
    counts
        .get_mut(value)
        .map(|count| *count += 1)
        .or_else(|| has_room.then(|| _ = counts.insert(value.into(), 1)))
        .is_some()
}

fn commonest(counts: HashMap<String, usize>) -> impl Iterator<Item = Count> {
    let mut counts: Vec<_> = counts.into_iter().map(|(value, rows)| Count { value, rows }).collect();
    counts.sort_by(|a, b| b.rows.cmp(&a.rows).then_with(|| a.value.cmp(&b.value)));
    counts.into_iter()
}

fn words(text: &str) -> usize {
    let bytes = text.as_bytes();
    let starts = bytes
        .iter()
        .zip(&bytes[bytes.len().min(1)..])
        .filter(|&(&before, &byte)| (before <= b' ') & (byte > b' '))
        .count();
    starts + usize::from(bytes.first().is_some_and(|&byte| byte > b' '))
}

pub struct Inspection {
    pub insight: Insight,
    pub bad_rows: Vec<BadRow>,
    /// Why the data cannot be used as it is.
    pub refusal: Option<String>,
}

/// Reads every split of arranged files, `train` first, and gives `each` the rows with their split's name.
pub fn inspect(files: &[DataFile], mut each: impl FnMut(&str, Record) -> Result<()>) -> Result<Inspection> {
    let mut splits: Vec<_> = files.iter().map(|file| file.split.as_str()).collect();
    splits.sort_by_key(|&split| {
        (["train", "validation", "test"].iter().position(|usual| *usual == split).unwrap_or(3), split)
    });
    splits.dedup();
    let (mut inspector, mut bad_rows, mut refusals) = (Inspector::default(), Vec::new(), Vec::new());
    for split in splits {
        let (input, mut report) = (
            Input { files: files.iter().filter(|file| file.split == split).cloned().collect(), weight: None },
            Report::default(),
        );
        if split == OTHER && !inspector.insight.splits.is_empty() {
            let names = listed(input.files.iter().map(|file| &file.content.name));
            inspector.insight.notes.push(format!(
                "some files are in no split, and were not read; they are the split `{OTHER}` of {names}"
            ));
            continue;
        }
        read_records(&input, None, None, &mut report, |record| {
            inspector.add(&record);
            each(split, record)
        })?;
        refusals.extend(report.ensure_usable(&input.name()).err().map(|error| error.to_string()));
        inspector.end_split(split, &report);
        bad_rows.extend(report.bad_rows);
    }
    Ok(Inspection {
        insight: inspector.insight,
        bad_rows,
        refusal: (!refusals.is_empty()).then(|| refusals.join("\n")),
    })
}

#[derive(Default)]
struct Inspector {
    insight: Insight,
    first_openings: HashSet<u64>,
    current: SplitCounts,
}

#[derive(Default)]
struct SplitCounts {
    insight: SplitInsight,
    columns: Vec<(String, ColumnCounts)>,
    words: LengthCounts,
    labels: HashMap<String, usize>,
    seen: HashSet<u64>,
}

impl Inspector {
    fn add(&mut self, Record { row, sample, keys }: &Record) {
        let SplitCounts { insight, columns, words: lengths, labels, seen } = &mut self.current;
        for (place, (name, cell)) in row.cells.iter().enumerate().take(MOST_COLUMNS) {
            let known =
                (place..columns.len()).chain(0..place.min(columns.len())).find(|&place| columns[place].0 == *name);
            let place = known.unwrap_or(columns.len());
            columns.extend(
                (place == columns.len() && place < MOST_COLUMNS).then(|| (name.clone(), ColumnCounts::default())),
            );
            if let (Some((_, counts)), text) = (columns.get_mut(place), as_text(cell))
                && !is_blank(&text)
            {
                counts.add(&text);
            }
        }
        let note = |repeats: &mut Repeats, holds: bool| {
            repeats.rows += usize::from(holds);
            repeats.examples.extend((holds && repeats.rows <= EXAMPLES).then(|| format!("{}:{}", row.file, row.line)));
        };
        let is_known =
            |set: &mut HashSet<u64>, key| if set.len() < MOST_COMPARED { !set.insert(key) } else { set.contains(&key) };
        note(&mut insight.duplicates, is_known(seen, sample.as_ref().map_or(keys.unit, Sample::hash)));
        if self.insight.splits.is_empty() {
            is_known(&mut self.first_openings, keys.opening);
        } else {
            note(&mut insight.overlap, self.first_openings.contains(&keys.opening));
        }
        let Some(sample) = sample else { return };
        let mut sides = [0, 0];
        sample.texts().iter().for_each(|(text, is_learned)| sides[usize::from(*is_learned)] += words(text));
        lengths.add(sides[0], sides[1]);
        match sample {
            Sample::Labels { labels: own, .. } => {
                own.iter().for_each(|label| _ = count_value(labels, &format!("{label:.200}"), MOST_LABELS))
            }
            Sample::Preference { chosen, rejected, .. } => note(&mut insight.ties, chosen == rejected),
            _ => {}
        }
    }

    fn end_split(&mut self, name: &str, report: &Report) {
        let SplitCounts { insight, columns, words, labels, .. } = std::mem::take(&mut self.current);
        let column = |(name, counts): (String, ColumnCounts)| {
            let (count, least, sum, most) = counts.numbers;
            ColumnInsight {
                name,
                empty: report.kept - counts.filled,
                distinct: (!counts.has_untracked).then_some(counts.values.len()),
                commonest: commonest(counts.values).take(5).filter(|count| count.rows > 1).collect(),
                mean_characters: counts.characters as f64 / counts.filled.max(1) as f64,
                most_characters: counts.most_characters,
                numbers: (count > 0 && count == counts.filled && sum.is_finite())
                    .then(|| vec![least, sum / count as f64, most]),
            }
        };
        if self.insight.splits.is_empty() {
            (self.insight.shape, self.insight.roles) = (report.shape, report.columns.clone());
        }
        self.insight.notes.extend(report.notes.iter().cloned());
        if let Some(own) = report.shape.filter(|_| report.shape != self.insight.shape) {
            self.insight.notes.push(format!("the split `{name}` holds {}, unlike the first", own.noun()));
        }
        self.insight.splits.push(SplitInsight {
            name: name.into(),
            rows: report.kept,
            bad_rows: report.bad,
            empty_rows: report.empty,
            columns: columns.into_iter().map(column).collect(),
            words: words.finish(),
            labels: commonest(labels).take(MOST_VALUES).collect(),
            ..insight
        });
    }
}
