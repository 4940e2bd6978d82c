//! A dataset's rows as they were read, in one blob of compressed pages of JSON lines, so that any can be shown at once.

use std::{fs::File, io::Write, ops::Range, path::Path};

use anyhow::Result;
use luthier_tables::Record;
use serde::{Deserialize, Serialize};

const PAGE_BYTES: usize = 1 << 20;

#[derive(Default, Serialize, Deserialize)]
pub struct Pages {
    /// The blob's.
    pub hash: String,
    /// Each split's name, and the offsets at which its pages start, followed by their end.
    splits: Vec<(String, Vec<u64>)>,
}

impl Pages {
    /// A split's pages, or the first split's.
    pub fn of(&self, split: Option<&str>) -> Option<Vec<Range<u64>>> {
        let (_, offsets) = self.splits.iter().find(|(name, _)| split.is_none_or(|split| split == name))?;
        Some(offsets.windows(2).map(|pair| pair[0]..pair[1]).collect())
    }
}

pub fn records(page: &[u8]) -> Result<Vec<Record>> {
    Ok(serde_json::Deserializer::from_slice(&zstd::decode_all(page)?).into_iter().collect::<Result<_, _>>()?)
}

pub struct PageWriter {
    file: File,
    compressor: zstd::bulk::Compressor<'static>,
    page: Vec<u8>,
    bytes: u64,
    pages: Pages,
}

impl PageWriter {
    pub fn new(path: &Path) -> Result<Self> {
        Ok(Self {
            file: File::create(path)?,
            compressor: zstd::bulk::Compressor::new(1)?,
            page: Vec::new(),
            bytes: 0,
            pages: Pages::default(),
        })
    }

    pub fn push(&mut self, split: &str, record: &Record) -> Result<()> {
        if self.pages.splits.last().is_none_or(|(current, _)| current != split) {
            self.end_page()?;
            self.pages.splits.push((split.into(), vec![self.bytes]));
        }
        serde_json::to_writer(&mut self.page, record)?;
        self.page.push(b'\n');
        if self.page.len() >= PAGE_BYTES { self.end_page() } else { Ok(()) }
    }

    fn end_page(&mut self) -> Result<()> {
        if let Some((_, offsets)) = self.pages.splits.last_mut().filter(|_| !self.page.is_empty()) {
            let packed = self.compressor.compress(&self.page)?;
            self.file.write_all(&packed)?;
            self.bytes += packed.len() as u64;
            offsets.push(self.bytes);
            self.page.clear();
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Pages> {
        self.end_page().map(|()| self.pages)
    }
}
