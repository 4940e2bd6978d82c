//! gzip, zstd and zip, within a limit on how far they expand. Nothing is ever unpacked under its own name.

use std::{
    cell::Cell,
    collections::BTreeSet,
    fs::File,
    io::{self, BufReader, Cursor, Read},
    rc::Rc,
};

use anyhow::{Context, Result, ensure};
use zip::ZipArchive;

use crate::{MAX_FILES, Stored, files::splits_by_name, is_data, listed};

pub const TOO_LARGE: &str =
    "it expands past the limit of 256 MiB plus 300 times its size; unpack it first if it is real data";

pub fn most_expanded(bytes: u64) -> u64 {
    (256 << 20) + bytes.saturating_mul(300)
}

/// A stream's first bytes, and the whole stream again.
pub fn peek<R: Read>(mut stream: R, bytes: u64) -> io::Result<(Vec<u8>, impl Read + use<R>)> {
    let mut start = Vec::new();
    (&mut stream).take(bytes).read_to_end(&mut start)?;
    Ok((start.clone(), Cursor::new(start).chain(stream)))
}

/// Tells of each read's size, and fails where the listener does.
struct Metered<R, F>(R, F);

impl<R: Read, F: FnMut(u64) -> bool> Read for Metered<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.0.read(buffer)?;
        if self.1(bytes as u64) { Ok(bytes) } else { Err(io::Error::other(TOO_LARGE)) }
    }
}

/// Decompresses a stream that starts as gzip or zstd do, whatever its name.
pub fn expand<'a>(stored: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let ((start, stored), packed) = (peek(stored, 4)?, Rc::new(Cell::new(0)));
    let counter = packed.clone();
    let stored = Metered(stored, move |bytes| {
        counter.set(counter.get() + bytes);
        true
    });
    let expanded: Box<dyn Read> = match start[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::read::MultiGzDecoder::new(stored)),
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Box::new(zstd::Decoder::new(stored)?),
        _ => return Ok(Box::new(stored)),
    };
    let mut total = 0;
    Ok(Box::new(Metered(expanded, move |bytes| {
        total += bytes;
        total <= most_expanded(packed.get())
    })))
}

pub struct Zip(ZipArchive<BufReader<File>>);

impl Zip {
    pub fn open(file: File) -> Result<Self> {
        let (most, mut total) = (most_expanded(file.metadata()?.len()), 0u64);
        let mut zip = ZipArchive::new(BufReader::new(file)).context("it is not a whole zip archive")?;
        ensure!(zip.len() <= MAX_FILES, "it holds more than {MAX_FILES} files");
        for index in 0..zip.len() {
            let member = zip.by_index_raw(index)?;
            let name = String::from_utf8_lossy(member.name_raw());
            let escapes = name.starts_with(['/', '\\']) || name.split(['/', '\\']).any(|part| part == "..");
            ensure!(!escapes && !member.is_symlink(), "`{name:.200}` leads outside the archive");
            total = total.saturating_add(member.size());
            ensure!(total <= most, TOO_LARGE);
        }
        Ok(Self(zip))
    }

    pub fn names(&mut self) -> Result<Vec<String>> {
        let count = self.0.len();
        let name = |index| Ok(String::from_utf8_lossy(self.0.by_index_raw(index)?.name_raw()).replace('\\', "/"));
        (0..count).map(name).collect()
    }

    /// No longer than the archive says that it is.
    pub fn member(&mut self, index: usize) -> Result<impl Read + '_> {
        let member = self.0.by_index(index)?;
        let mut room = Some(member.size());
        Ok(Metered(member, move |bytes| {
            room = room.and_then(|room| room.checked_sub(bytes));
            room.is_some()
        }))
    }

    /// The name, place and split of each data file, by name.
    fn data(&mut self) -> Result<Vec<((String, usize), String)>> {
        let all = self.names()?;
        let mut members: Vec<_> = all.iter().cloned().zip(0..).filter(|(name, _)| is_data(name)).collect();
        ensure!(!members.is_empty(), "it holds no data files, only {}", listed(&all));
        members.sort();
        let splits = splits_by_name(&members.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>())?;
        Ok(members.into_iter().zip(splits).collect())
    }
}

pub fn splits(archive: &Stored) -> Result<BTreeSet<String>> {
    Ok(Zip::open(File::open(&archive.path)?)?.data()?.into_iter().map(|(_, split)| split).collect())
}

/// Without `wanted`, the archive must not hold several splits.
pub fn each_member(
    file: File,
    wanted: Option<&str>,
    mut read: impl FnMut(&str, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    let mut zip = Zip::open(file)?;
    let members = zip.data()?;
    let is_one = members.iter().all(|(_, split)| ["train", "other"].contains(&split.as_str()));
    ensure!(wanted.is_some() || is_one, "it holds several splits, so it must be a source on its own");
    for ((name, index), _) in members.iter().filter(|(_, split)| split == wanted.unwrap_or("train")) {
        read(name, &mut zip.member(*index).with_context(|| name.clone())?)?;
    }
    Ok(())
}
