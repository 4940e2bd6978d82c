//! Labelled tokens in a memory-mapped file. It has no name, and is made again from the data at each start.

use std::{
    fs::File,
    io::{BufWriter, Write},
    ops::Range,
    path::Path,
};

use anyhow::{Context, Result};
use luthier_prompts::Sequence;
use luthier_tensors::{Mmap, map_file};

/// Set in the word of a token that the model learns to write.
const LEARNED: u32 = 1 << 31;

pub struct TokenFile {
    words: Mmap,
    index: Index,
}

/// Each list starts with 0.
struct Index {
    /// In words.
    sequence_ends: Vec<usize>,
    /// In sequences.
    row_ends: Vec<usize>,
}

#[derive(Clone, Copy)]
pub struct StoredSequence<'a> {
    /// Its place in the file.
    pub number: usize,
    pub row: usize,
    words: &'a [u32],
}

impl StoredSequence<'_> {
    pub fn tokens(self) -> usize {
        self.words.len()
    }

    pub fn ids(self, places: Range<usize>) -> Vec<u32> {
        self.words[places].iter().map(|word| word & !LEARNED).collect()
    }

    /// The place and id of each token to learn. The first token never is one.
    pub fn learned(self) -> impl Iterator<Item = (usize, u32)> {
        self.words
            .iter()
            .enumerate()
            .filter(|(_, word)| *word & LEARNED != 0)
            .map(|(place, word)| (place, word & !LEARNED))
    }

    /// The tokens before the last answer.
    pub fn last_prompt(self) -> Vec<u32> {
        self.ids(0..self.words.iter().rposition(|word| word & LEARNED == 0).map_or(0, |place| place + 1))
    }
}

impl TokenFile {
    pub fn rows(&self) -> usize {
        self.index.row_ends.len() - 1
    }

    pub fn longest_sequence(&self) -> usize {
        self.index.sequence_ends.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0)
    }

    pub fn row(&self, row: usize) -> impl Iterator<Item = StoredSequence<'_>> {
        let Index { sequence_ends, row_ends } = &self.index;
        let words: &[u32] = bytemuck::cast_slice(&self.words);
        (row_ends[row]..row_ends[row + 1]).map(move |number| StoredSequence {
            number,
            row,
            words: &words[sequence_ends[number]..sequence_ends[number + 1]],
        })
    }

    pub fn hash_into(&self, hasher: &mut blake3::Hasher) {
        let Index { sequence_ends, row_ends } = &self.index;
        for part in [&self.words[..], bytemuck::cast_slice(sequence_ends), bytemuck::cast_slice(row_ends)] {
            hasher.update(blake3::hash(part).as_bytes());
        }
    }
}

pub struct TokenWriter {
    file: BufWriter<File>,
    index: Index,
    failure: String,
}

impl TokenWriter {
    pub fn new(folder: &Path) -> Result<Self> {
        let failure = format!("cannot write the tokens in {}", folder.display());
        let file = BufWriter::new(tempfile::tempfile_in(folder).context(failure.clone())?);
        Ok(Self { file, index: Index { sequence_ends: vec![0], row_ends: vec![0] }, failure })
    }

    pub fn push(&mut self, row: &[Sequence]) -> Result<()> {
        let Index { sequence_ends, row_ends } = &mut self.index;
        for Sequence { ids, learned } in row {
            let words: Vec<_> =
                ids.iter().zip(learned).map(|(&id, &learned)| if learned { id | LEARNED } else { id }).collect();
            self.file.write_all(bytemuck::cast_slice(&words)).with_context(|| self.failure.clone())?;
            sequence_ends.push(sequence_ends[sequence_ends.len() - 1] + ids.len());
        }
        row_ends.push(sequence_ends.len() - 1);
        Ok(())
    }

    pub fn finish(self) -> Result<TokenFile> {
        let words =
            self.file.into_inner().map_err(|error| error.into_error()).and_then(map_file).context(self.failure)?;
        Ok(TokenFile { words, index: self.index })
    }
}
