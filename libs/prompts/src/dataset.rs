//! A recipe's data: read, split, and labelled in the base model's format.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use luthier_recipe::{Recipe, Validation};
use luthier_tables::{Conversation, Conversations, Role, Skipped, Table};
use rayon::prelude::*;

use crate::{ChatFormat, FormatOptions, Labelled, format::is_reasoned};

/// Rows tokenised at a time, which bounds the tokens in memory.
const BLOCK_ROWS: usize = 1024;
const LINES_SHOWN: usize = 8;

pub struct Dataset {
    pub format: ChatFormat,
    pub train: Part,
    pub validation: Option<Part>,
}

/// The training or the validation rows.
pub struct Part {
    name: &'static str,
    path: PathBuf,
    conversations: Vec<Conversation>,
    skipped: Vec<Skipped>,
    notes: Vec<String>,
}

pub struct Example {
    pub conversation: Conversation,
    pub labelled: Labelled,
}

/// What the user should know about a part's rows.
pub struct Report(pub Vec<String>);

impl Dataset {
    /// `now` is the date that templates print, in seconds since 1970.
    pub fn read(recipe: &Recipe, base: &Path, now: Option<i64>) -> Result<Self> {
        Self::read_with(recipe, base, now, |path, limit| {
            luthier_tables::read(path, recipe.data.encoding.as_deref(), limit)
        })
    }

    /// `read` gives the first so many rows of a file that the recipe names: the training file, then any other.
    pub fn read_with(
        recipe: &Recipe,
        base: &Path,
        now: Option<i64>,
        mut read: impl FnMut(&Path, Option<usize>) -> Result<Table>,
    ) -> Result<Self> {
        let data = &recipe.data;
        let mut train = Part::new("training", &data.train, read(&data.train, data.limit)?, recipe)?;
        let validation = match data.validation.get() {
            None => None,
            Some(Validation::File(path)) => {
                Some(Part::new("validation", path, read(path, data.validation_limit)?, recipe)?)
            }
            Some(Validation::Share(share)) => {
                let mut held_out = train.split_off(*share, recipe.training.seed)?;
                held_out.conversations.truncate(data.validation_limit.unwrap_or(usize::MAX));
                Some(held_out)
            }
        };
        let thinking = train.conversations.iter().flat_map(|conversation| &conversation.messages).any(is_reasoned);
        let options = FormatOptions { system_prompt: data.system_prompt.as_deref(), thinking: Some(thinking), now };
        Ok(Self { format: ChatFormat::read(base, &options)?, train, validation })
    }
}

impl Part {
    fn new(name: &'static str, path: &Path, table: Table, recipe: &Recipe) -> Result<Self> {
        let Conversations { kept, skipped, note } = luthier_tables::conversations(&table.rows, &recipe.data.columns)
            .with_context(|| format!("cannot train on {}", path.display()))?;
        let guess = table.guessed_encoding.map(|name| format!("read as {name}; if that is wrong, set data.encoding"));
        let part = Self {
            name,
            path: path.into(),
            conversations: kept,
            skipped,
            notes: guess.into_iter().chain(note).collect(),
        };
        part.ensure_rows(part.conversations.len())?;
        Ok(part)
    }

    /// Rows that open with the same prompt stay together, so that none is both trained on and scored.
    fn split_off(&mut self, share: f64, seed: u64) -> Result<Self> {
        let key = |conversation: &Conversation| {
            let opening = conversation.messages.iter().find(|message| message.role == Role::User);
            let text = opening.map_or("", |message| &message.content);
            *blake3::Hasher::new().update(&seed.to_le_bytes()).update(text.as_bytes()).finalize().as_bytes()
        };
        let mut sizes: HashMap<_, usize> = HashMap::new();
        self.conversations.iter().for_each(|conversation| *sizes.entry(key(conversation)).or_default() += 1);
        let mut groups: Vec<_> = sizes.into_iter().collect();
        groups.sort_unstable();
        let rows = self.conversations.len();
        let wanted = ((rows as f64 * share).round() as usize).clamp(1, rows.max(2) - 1);
        let (mut held_keys, mut held) = (Vec::new(), 0);
        for (key, size) in groups {
            if held + size <= wanted {
                held += size;
                held_keys.push(key);
            }
        }
        let is_held: Vec<bool> = match held {
            _ if rows < 2 => {
                bail!("{} has one row, so none can be held out; set `data.validation: none`", self.path.display())
            }
            // Where few openings serve every row, they cannot be kept apart: take rows at even steps.
            _ if held * 2 < wanted => (0..rows).map(|row| (row + 1) * wanted / rows > row * wanted / rows).collect(),
            _ => self
                .conversations
                .iter()
                .map(|conversation| held_keys.binary_search(&key(conversation)).is_ok())
                .collect(),
        };
        let mut is_held = is_held.into_iter();
        let conversations = self.conversations.extract_if(.., |_| is_held.next() == Some(true)).collect();
        Ok(Self { name: "validation", path: self.path.clone(), conversations, skipped: Vec::new(), notes: Vec::new() })
    }

    /// Gives each row that can be labelled to `keep`, in the file's order.
    pub fn label(
        mut self,
        format: &ChatFormat,
        max_length: usize,
        mut keep: impl FnMut(Example) -> Result<()>,
    ) -> Result<Report> {
        let (mut kept, mut shortened) = (0, Vec::new());
        let mut rest = std::mem::take(&mut self.conversations).into_iter().peekable();
        while rest.peek().is_some() {
            let block: Vec<_> = rest.by_ref().take(BLOCK_ROWS).collect();
            let results: Vec<_> = block.par_iter().map(|row| format.label(&row.messages, max_length)).collect();
            for (conversation, result) in block.into_iter().zip(results) {
                match result {
                    Ok(labelled) => {
                        kept += 1;
                        shortened.extend(labelled.shortened.then_some(conversation.line));
                        keep(Example { conversation, labelled })?;
                    }
                    Err(error) => self.skipped.push(Skipped { line: conversation.line, reason: format!("{error:#}") }),
                }
            }
        }
        self.ensure_rows(kept)?;
        let mut notes = [self.notes.clone(), self.skip_notes()].concat();
        if !shortened.is_empty() {
            notes.push(format!(
                "shortened {} of {kept} {} rows to data.max_length, {max_length} tokens ({})",
                shortened.len(),
                self.name,
                lines(&shortened)
            ));
        }
        let file = self.path.file_name().unwrap_or_default().to_string_lossy();
        Ok(Report(notes.iter().map(|note| format!("{file}: {note}")).collect()))
    }

    fn ensure_rows(&self, usable: usize) -> Result<()> {
        anyhow::ensure!(
            usable > 0,
            "{} has no usable {} rows: {}",
            self.path.display(),
            self.name,
            self.skip_notes().join("; ")
        );
        Ok(())
    }

    fn skip_notes(&self) -> Vec<String> {
        let mut by_reason: std::collections::BTreeMap<&str, Vec<usize>> = Default::default();
        self.skipped.iter().for_each(|row| by_reason.entry(&row.reason).or_default().push(row.line));
        let note = |(reason, rows): (&str, Vec<usize>)| {
            format!(
                "skipped {} {} ({}): {reason}",
                rows.len(),
                if rows.len() == 1 { "row" } else { "rows" },
                lines(&rows)
            )
        };
        by_reason.into_iter().map(note).collect()
    }
}

fn lines(numbers: &[usize]) -> String {
    let shown: Vec<_> = numbers.iter().take(LINES_SHOWN).map(usize::to_string).collect();
    let more = if numbers.len() > LINES_SHOWN { ", ..." } else { "" };
    format!("{} {}{more}", if numbers.len() == 1 { "line" } else { "lines" }, shown.join(", "))
}
