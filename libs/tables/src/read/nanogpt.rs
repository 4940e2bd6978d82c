//! nanoGPT's `train.bin` and `val.bin`: 16-bit ids, of the characters in a `meta.pkl` or else of GPT-2's tokens.

use std::{collections::HashMap, fs::File, io::Read, path::Path};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::Sink;
use crate::GPT2_IDS;

pub const META: &str = "meta.pkl";
const MOST_META_BYTES: u64 = 16 << 20;
const MOST_SYMBOL_BYTES: usize = 256;
const PIECE_IDS: u64 = 1 << 16;
const GPT2_TOKENS: u16 = 50257;
/// So many tokens of any text include a rare one, whose id is above this many times ten.
const TELLING_IDS: usize = 1000;

pub fn read(mut file: File, meta: Option<&Path>, sink: &mut Sink) -> Result<()> {
    let symbols = meta.map(|path| symbols(path).context(META)).transpose()?;
    ensure!(file.metadata()?.len() % 2 == 0, "it has an odd number of bytes, so it is not nanoGPT's 16-bit ids");
    let mut bytes = Vec::new();
    for piece in 0.. {
        bytes.clear();
        if (&mut file).take(2 * PIECE_IDS).read_to_end(&mut bytes)? == 0 {
            break;
        }
        let ids = bytes.as_chunks().0.iter().map(|pair| u16::from_le_bytes(*pair));
        let highest = ids.clone().max().unwrap_or(0);
        let cell = if let Some(symbols) = &symbols {
            let symbol = |id: u16| {
                symbols
                    .get(&id.into())
                    .map(String::as_str)
                    .with_context(|| format!("it has the id {id}, which its {META} lacks; they do not belong together"))
            };
            ("text".into(), ids.map(symbol).collect::<Result<String>>()?.into())
        } else {
            ensure!(
                highest < GPT2_TOKENS,
                "it has the id {highest}, which GPT-2 lacks, and there is no {META} beside it"
            );
            ensure!(
                piece > 0 || ids.len() < TELLING_IDS || usize::from(highest) > 10 * TELLING_IDS,
                "its ids reach only {highest}, so they are not GPT-2's; put the {META} that names its characters beside it"
            );
            (GPT2_IDS.into(), ids.collect::<Value>())
        };
        sink.piece(piece + 1, [cell].into_iter().collect(), piece > 0)?;
    }
    Ok(())
}

#[derive(Clone, PartialEq)]
enum Atom {
    Number(u32),
    Text(String),
    Mapping,
}

/// The `itos` mapping.
fn symbols(path: &Path) -> Result<HashMap<u32, String>> {
    ensure!(path.metadata()?.len() <= MOST_META_BYTES, "it is larger than 16 MiB");
    let atoms = atoms(&std::fs::read(path)?)
        .context("it is not a pickle of plain numbers, texts and mappings, as nanoGPT writes")?;
    let Some(start) = atoms.windows(2).position(|pair| pair == [Atom::Text("itos".into()), Atom::Mapping]) else {
        bail!("it has no `itos` mapping")
    };
    let entry =
        |pair: &[Atom]| if let [Atom::Number(id), Atom::Text(text)] = pair { Some((*id, text.clone())) } else { None };
    Ok(atoms[start + 2..].chunks(2).map_while(entry).collect())
}

/// A pickle's values in the order in which they are written. Nothing is built or run, so nesting costs nothing.
fn atoms(mut bytes: &[u8]) -> Option<Vec<Atom>> {
    let number = |bytes: &mut &[u8], length: usize| {
        Some(bytes.split_off(..length)?.iter().rfold(0, |high: u32, &byte| high << 8 | u32::from(byte)))
    };
    let (mut atoms, mut memo): (Vec<Atom>, HashMap<u32, usize>) = Default::default();
    loop {
        let code = *bytes.split_off_first()?;
        let width = match code {
            b'K' | b'h' | b'q' | 0x80 | 0x8c => 1,
            b'M' => 2,
            b'J' | b'X' | b'j' | b'r' => 4,
            0x95 => 8,
            _ => 0,
        };
        let argument = number(&mut bytes, width)?;
        match code {
            b'.' => return Some(atoms),
            b'K' | b'M' | b'J' => atoms.push(Atom::Number(argument)),
            b'X' | 0x8c if argument as usize <= MOST_SYMBOL_BYTES => {
                atoms.push(Atom::Text(str::from_utf8(bytes.split_off(..argument as usize)?).ok()?.into()))
            }
            b'}' => atoms.push(Atom::Mapping),
            // A value is remembered, and recalled.
            b'q' | b'r' | 0x94 => {
                _ = memo.insert(if code == 0x94 { memo.len() as u32 } else { argument }, atoms.len().checked_sub(1)?)
            }
            b'h' | b'j' => atoms.push(atoms[*memo.get(&argument)?].clone()),
            // The protocol, frames, and where a mapping's entries begin and end.
            0x80 | 0x95 | b'(' | b's' | b'u' => {}
            _ => return None,
        }
        (atoms.len() < 1 << 19).then_some(())?;
    }
}
