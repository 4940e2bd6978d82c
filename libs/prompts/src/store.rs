//! One source's examples on disk, read a row at a time, so that training needs no memory for them.

use std::{
    fs::File,
    io::{BufReader, BufWriter, Read, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use luthier_arch::read_optional_json;
use luthier_protocol::atomic;
use luthier_tables::{Keys, Report};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::{Example, Sequence, Targets};

/// Each row is its sequences, each a count and then that many words, followed by its answer and its details.
const ROWS: &str = "rows";
const INDEX: &str = "index";
/// Written last, so that it marks the store as whole.
const SUMMARY: &str = "summary.json";
/// Set in the word of a token that the model learns to write.
const LEARNED: u32 = 1 << 31;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct IndexEntry {
    start: u64,
    token_bytes: u32,
    answer_bytes: u32,
    details_bytes: u32,
    prompt_tokens: u32,
    /// Of the tokens, their labels and the answer.
    pub hash: u64,
    line: u64,
    keys: [u64; 3],
}

impl IndexEntry {
    pub fn keys(&self) -> Keys {
        let [opening, unit, stratum] = self.keys;
        Keys { opening, unit, stratum }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Summary {
    pub rows: usize,
    pub tokens: u64,
    pub longest_sequence: usize,
    bytes: u64,
    pub report: Report,
    pub targets: Targets,
}

pub struct Store {
    folder: PathBuf,
    rows: File,
    index: File,
    pub summary: Summary,
}

impl Store {
    /// `None` unless it is there whole. Once open, it outlasts its removal from the cache.
    pub fn open(folder: &Path) -> Option<Self> {
        let summary: Summary = read_optional_json(&folder.join(SUMMARY)).ok()??;
        let open = |name, bytes| {
            File::open(folder.join(name)).ok().filter(|file| file.metadata().is_ok_and(|file| file.len() == bytes))
        };
        let (rows, index) = (open(ROWS, summary.bytes)?, open(INDEX, (summary.rows * size_of::<IndexEntry>()) as u64)?);
        Some(Self { folder: folder.into(), rows, index, summary })
    }

    pub fn each_entry(&self, mut each: impl FnMut(IndexEntry)) -> Result<()> {
        let mut index = &self.index;
        std::io::Seek::rewind(&mut index)?;
        let (mut index, mut entry) = (BufReader::new(index), IndexEntry::zeroed());
        (0..self.summary.rows)
            .try_for_each(|_| Ok(index.read_exact(bytemuck::bytes_of_mut(&mut entry)).map(|()| each(entry))?))
    }

    pub fn row(&self, row: usize) -> Result<Example> {
        let mut entry = IndexEntry::zeroed();
        self.index.read_exact_at(bytemuck::bytes_of_mut(&mut entry), (row * size_of::<IndexEntry>()) as u64)?;
        let (mut words, mut answer) =
            (vec![0u32; entry.token_bytes as usize / 4], vec![0; (entry.answer_bytes + entry.details_bytes) as usize]);
        self.rows.read_exact_at(bytemuck::cast_slice_mut(&mut words), entry.start)?;
        self.rows.read_exact_at(&mut answer, entry.start + u64::from(entry.token_bytes))?;
        let details = answer.split_off(entry.answer_bytes as usize);
        if xxh3_64(bytemuck::cast_slice(&words)) ^ xxh3_64(&answer) != entry.hash {
            let _ = std::fs::remove_file(self.folder.join(SUMMARY));
            anyhow::bail!("the tokens in {} are damaged; the next start makes them again", self.folder.display());
        }
        let (mut rest, mut sequences) = (&words[..], Vec::new());
        while let Some(words) = rest.split_off_first().and_then(|&count| rest.split_off(..count as usize)) {
            let (ids, learned) = words.iter().map(|word| (word & !LEARNED, word & LEARNED != 0)).unzip();
            sequences.push(Sequence { ids, learned });
        }
        let (answer, details) = (String::from_utf8(answer)?, String::from_utf8(details)?);
        Ok(Example {
            line: entry.line as usize,
            keys: entry.keys(),
            sequences,
            prompt_tokens: entry.prompt_tokens as usize,
            answer,
            details,
        })
    }
}

pub struct StoreWriter {
    rows: BufWriter<tempfile::NamedTempFile>,
    index: BufWriter<tempfile::NamedTempFile>,
    summary: Summary,
    words: Vec<u32>,
    folder: PathBuf,
}

impl StoreWriter {
    pub fn new(folder: &Path) -> Result<Self> {
        let create = || {
            tempfile::Builder::new()
                .prefix(".")
                .suffix(".partial")
                .tempfile_in(folder)
                .map(|file| BufWriter::with_capacity(1 << 20, file))
        };
        atomic::discard_partials(folder);
        let (rows, index) =
            (create().with_context(|| unwritable(folder))?, create().with_context(|| unwritable(folder))?);
        Ok(Self { rows, index, summary: Summary::default(), words: Vec::new(), folder: folder.into() })
    }

    pub fn push(&mut self, Example { line, keys, sequences, prompt_tokens, answer, details }: &Example) -> Result<()> {
        let summary = &mut self.summary;
        self.words.clear();
        for Sequence { ids, learned } in sequences {
            self.words.push(ids.len() as u32);
            self.words.extend(ids.iter().zip(learned).map(|(&id, &learned)| id | (u32::from(learned) * LEARNED)));
            summary.tokens += ids.len() as u64;
            summary.longest_sequence = summary.longest_sequence.max(ids.len());
        }
        let tokens: &[u8] = bytemuck::cast_slice(&self.words);
        ensure!(summary.rows < u32::MAX as usize, "a source may have at most {} rows", u32::MAX);
        let entry = IndexEntry {
            start: summary.bytes,
            token_bytes: tokens.len().try_into()?,
            answer_bytes: answer.len().try_into()?,
            details_bytes: details.len().try_into()?,
            prompt_tokens: *prompt_tokens as u32,
            hash: xxh3_64(tokens) ^ xxh3_64(answer.as_bytes()),
            line: *line as u64,
            keys: [keys.opening, keys.unit, keys.stratum],
        };
        summary.rows += 1;
        summary.bytes += (tokens.len() + answer.len() + details.len()) as u64;
        let written =
            [tokens, answer.as_bytes(), details.as_bytes()].into_iter().try_for_each(|part| self.rows.write_all(part));
        written
            .and_then(|()| self.index.write_all(bytemuck::bytes_of(&entry)))
            .with_context(|| unwritable(&self.folder))
    }

    pub fn finish(self, report: Report, targets: Targets) -> Result<Store> {
        for (name, file) in [(ROWS, self.rows), (INDEX, self.index)] {
            let publish =
                || file.into_inner().map_err(|error| error.into_error())?.persist(self.folder.join(name))?.sync_all();
            publish().with_context(|| unwritable(&self.folder))?;
        }
        atomic::write_json(&self.folder.join(SUMMARY), &Summary { report, targets, ..self.summary })?;
        Store::open(&self.folder).with_context(|| unwritable(&self.folder))
    }
}

fn unwritable(folder: &Path) -> String {
    format!("cannot write the tokens in {}", folder.display())
}
