//! A source's rows as examples, labelled a block at a time on every core.

use anyhow::{Result, ensure};
use luthier_tables::{BadRow, Record, Sample};
use rayon::prelude::*;

use crate::{ChatFormat, Details, Example, Labelling, Sequence, Targets, ensure_in_vocabulary};

const BLOCK_BYTES: usize = 2 << 20;
const LINES_SHOWN: usize = 8;
/// Tokens that tell GPT-2's vocabulary from others.
const GPT2_MARKS: [(&str, u32); 3] = [("!", 0), ("Ġthe", 262), ("<|endoftext|>", 50256)];

/// Holds records until there are enough to share among the cores.
#[derive(Default)]
pub(crate) struct Block {
    records: Vec<Record>,
    bytes: usize,
}

impl Block {
    /// Whether it is full now.
    pub fn push(&mut self, record: Record) -> bool {
        self.bytes += record.bytes();
        self.records.push(record);
        self.bytes >= BLOCK_BYTES
    }

    pub fn drain<T: Send>(&mut self, work: impl Fn(Record) -> T + Send + Sync) -> Vec<T> {
        std::mem::take(self).records.into_par_iter().map(work).collect()
    }
}

pub struct Labeller<'a> {
    format: &'a ChatFormat,
    labelling: &'a Labelling,
    targets: Targets,
    keep: &'a mut dyn FnMut(Example) -> Result<()>,
    block: Block,
    /// The tokens of a document that do not yet fill a window.
    document: Option<Example>,
    /// Rows that the model's template refuses.
    refused: luthier_tables::Report,
    shortened: (usize, Vec<String>),
    /// How many rows have text that the tokenizer lacks, and the first.
    unknown: (usize, String),
}

enum Outcome {
    /// And whether it was shortened.
    Whole(Example, bool),
    /// A piece of a document, and whether it continues the one before.
    Text(Example, bool),
}

impl<'a> Labeller<'a> {
    pub fn new(
        format: &'a ChatFormat,
        labelling: &'a Labelling,
        keep: &'a mut dyn FnMut(Example) -> Result<()>,
    ) -> Self {
        Self {
            format,
            labelling,
            targets: Targets::default(),
            keep,
            block: Block::default(),
            document: None,
            refused: Default::default(),
            shortened: Default::default(),
            unknown: Default::default(),
        }
    }

    pub fn push(&mut self, record: Record) -> Result<()> {
        let is_gpt2 =
            || GPT2_MARKS.iter().all(|(token, id)| self.format.encoder.tokenizer.token_to_id(token) == Some(*id));
        ensure!(
            !matches!(record.sample, Some(Sample::Ids { .. })) || is_gpt2(),
            "{} holds GPT-2's ids, as it has no meta.pkl, but the model has another vocabulary; a new model takes them with `model.tokenizer: gpt2`",
            record.row.file
        );
        if record.sample.is_some() && self.block.push(record) { self.label_block() } else { Ok(()) }
    }

    /// Adds what it has found to the report on the rows.
    pub fn finish(mut self, report: &mut luthier_tables::Report) -> Result<Targets> {
        self.label_block()?;
        self.end_document()?;
        report.withdraw(std::mem::take(&mut self.refused));
        if let (count @ 1.., places) = &self.shortened {
            let (rows, most, more) =
                (report.kept, self.labelling.max_length, if *count > LINES_SHOWN { ", ..." } else { "" });
            report.notes.push(format!(
                "shortened {count} of {rows} rows to data.max_length, {most} tokens ({}{more})",
                places.join(", ")
            ));
        }
        if let (count @ 1.., first) = &self.unknown {
            report.notes.push(format!("{count} of {} rows have characters that this model can neither read nor write, which become <unk> (first at {first})", report.kept));
        }
        Ok(self.targets)
    }

    fn label_block(&mut self) -> Result<()> {
        let (format, labelling, unknown) = (self.format, self.labelling, self.format.unknown());
        let label = |Record { mut row, sample, keys }: Record| {
            let cells = std::mem::take(&mut row.cells);
            let label = |mut sample| {
                labelling.rename(&mut sample);
                let piece = |ids| {
                    let sequences = vec![Sequence { ids, learned: Vec::new() }];
                    Outcome::Text(Example { line: row.line, keys, sequences, ..Example::default() }, row.continues)
                };
                let (example, flag) = match sample {
                    Sample::Text { text } => return format.document_piece(&text, row.continues).map(piece),
                    Sample::Ids { gpt2_ids } => return Ok(piece(gpt2_ids)),
                    ref sample => format.example(sample, labelling)?,
                };
                let details = if labelling.keeps_details {
                    serde_json::to_string(&Details { sample, cells })?
                } else {
                    String::new()
                };
                Ok(Outcome::Whole(Example { line: row.line, keys, details, ..example }, flag))
            };
            (label(sample.unwrap_or(Sample::Text { text: String::new() })), row)
        };
        for (outcome, row) in self.block.drain(label) {
            let outcome = outcome.and_then(|outcome| match &outcome {
                Outcome::Whole(example, _) => {
                    self.targets.observe(labelling.task, &example.answer, &row).map(|()| outcome)
                }
                Outcome::Text(..) => Ok(outcome),
            });
            match outcome {
                Err(error) => self.refused.add_bad(BadRow::new(&row, None, error)),
                Ok(Outcome::Whole(example, is_shortened)) => {
                    self.shortened.0 += usize::from(is_shortened);
                    self.shortened.1.extend(
                        (is_shortened && self.shortened.0 <= LINES_SHOWN).then(|| format!("{}:{}", row.file, row.line)),
                    );
                    if unknown.is_some_and(|id| example.sequences.iter().any(|sequence| sequence.ids.contains(&id))) {
                        self.unknown.0 += 1;
                        if self.unknown.1.is_empty() {
                            self.unknown.1 = format!("{}:{}", row.file, row.line);
                        }
                    }
                    self.give(example)?;
                }
                Ok(Outcome::Text(mut piece, continues)) => {
                    match self.document.take_if(|_| continues) {
                        Some(mut rest) => _ = piece.sequences[0].ids.splice(..0, rest.sequences[0].ids.drain(..)),
                        None => self.end_document()?,
                    }
                    self.document = Some(piece);
                    self.cut_windows(self.labelling.window)?;
                }
            }
        }
        Ok(())
    }

    fn end_document(&mut self) -> Result<()> {
        self.document.iter_mut().for_each(|document| document.sequences[0].ids.extend(self.format.document_end));
        self.cut_windows(2).map(|()| self.document = None)
    }

    /// Gives windows of at least `least` tokens. Each starts with the last token of the one before, so that every
    /// token is learned once.
    fn cut_windows(&mut self, least: usize) -> Result<()> {
        let Some(mut document) = self.document.take() else { return Ok(()) };
        let (ids, mut start) = (&mut document.sequences[0].ids, 0);
        while ids.len() - start >= least {
            let window = &ids[start..ids.len().min(start + self.labelling.window)];
            let sequence = Sequence::learned_after_first(window.into());
            self.give(Example {
                line: document.line,
                keys: document.keys,
                prompt_tokens: window.len() / 2,
                sequences: vec![sequence],
                ..Example::default()
            })?;
            start += window.len() - 1;
        }
        ids.drain(..start);
        self.document = Some(document);
        Ok(())
    }

    fn give(&mut self, example: Example) -> Result<()> {
        example
            .sequences
            .iter()
            .try_for_each(|sequence| ensure_in_vocabulary(&sequence.ids, self.labelling.vocabulary))?;
        (self.keep)(example)
    }
}
