//! The labelled tokens of some rows, as a pass takes them.

use anyhow::Result;
use luthier_prompts::{Rows, Sequence};

pub struct RowSequence {
    pub row: usize,
    /// Its place among the row's sequences.
    pub part: usize,
    pub tokens: Sequence,
}

pub fn read(from: &Rows, rows: impl IntoIterator<Item = usize>) -> Result<Vec<RowSequence>> {
    let mut sequences = Vec::new();
    for row in rows {
        sequences.extend(from.get(row)?.sequences.into_iter().enumerate().map(|(part, tokens)| RowSequence {
            row,
            part,
            tokens,
        }));
    }
    Ok(sequences)
}

impl RowSequence {
    pub fn ids(&self) -> &[u32] {
        &self.tokens.ids
    }

    /// The place and id of each token to learn. The first token never is one.
    pub fn learned(&self) -> impl Iterator<Item = (usize, u32)> {
        self.ids().iter().copied().enumerate().filter(|(place, _)| self.tokens.learned[*place])
    }
}
