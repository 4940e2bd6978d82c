//! How long rows are in a model's tokens.

use std::path::Path;

use anyhow::Result;
use luthier_arch::ModelConfig;
use luthier_recipe::resolve_max_length;
use luthier_tables::{Conversation, LengthCounts, Record, Sample, TokenInsight};

use crate::{ChatFormat, labeller::Block};

pub struct Measurer<'a> {
    format: &'a ChatFormat,
    block: Block,
    counts: LengthCounts,
    insight: TokenInsight,
}

impl<'a> Measurer<'a> {
    /// `max_length` has a recipe's default for the model in `folder`.
    pub fn new(format: &'a ChatFormat, folder: &Path, mut max_length: Option<usize>) -> Result<Self> {
        let max_length = resolve_max_length(&mut max_length, ModelConfig::read(folder)?.context)?;
        Ok(Self {
            format,
            block: Block::default(),
            counts: LengthCounts::default(),
            insight: TokenInsight { max_length, ..TokenInsight::default() },
        })
    }

    pub fn push(&mut self, record: Record) {
        if self.block.push(record) {
            self.measure_block();
        }
    }

    pub fn finish(mut self) -> TokenInsight {
        self.measure_block();
        let cut_share = self.insight.cut_rows as f64 / self.insight.rows.max(1) as f64;
        TokenInsight { tokens: self.counts.finish(), cut_share, ..self.insight }
    }

    fn measure_block(&mut self) {
        let format = self.format;
        // Long text is divided, not cut.
        let measure = |record: Record| {
            record
                .sample
                .map(|sample| (lengths(format, &sample), !matches!(sample, Sample::Text { .. } | Sample::Ids { .. })))
        };
        for (lengths, may_be_cut) in self.block.drain(measure).into_iter().flatten() {
            match lengths {
                Ok([prompt, answer]) => {
                    self.counts.add(prompt, answer);
                    self.insight.rows += 1;
                    let longest = if format.translator.is_some() { prompt.max(answer) } else { prompt + answer };
                    self.insight.cut_rows += usize::from(may_be_cut && longest > self.insight.max_length);
                }
                Err(error) => {
                    self.insight.refused_rows += 1;
                    self.insight.refusal.get_or_insert_with(|| format!("{error:#}"));
                }
            }
        }
    }
}

/// The tokens that are given and that are learned, in the row's longest sequence.
fn lengths(format: &ChatFormat, sample: &Sample) -> Result<[usize; 2]> {
    let chat = |conversation: &Conversation| {
        let longest =
            format.label(conversation, usize::MAX)?.sequences.into_iter().max_by_key(|sequence| sequence.ids.len());
        let learned = longest.unwrap_or_default().learned;
        Ok([false, true].map(|side| learned.iter().filter(|&&is_learned| is_learned == side).count()))
    };
    match sample {
        Sample::Chat(conversation) => chat(conversation),
        Sample::Preference { prompt, chosen, rejected, .. } => {
            let whole = |answer: &[_]| {
                chat(&Conversation { messages: [&prompt.messages, answer].concat(), tools: prompt.tools.clone() })
            };
            Ok(std::cmp::max_by_key(whole(chosen)?, whole(rejected)?, |[prompt, answer]| prompt + answer))
        }
        Sample::Ids { gpt2_ids } => Ok([0, gpt2_ids.len()]),
        _ => sample.texts().iter().try_fold([0, 0], |mut sides, (text, is_learned)| {
            sides[usize::from(*is_learned)] += format.encode(text)?.len();
            Ok(sides)
        }),
    }
}
