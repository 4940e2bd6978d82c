//! A GGUF file's header, version 3: typed keys, and then each tensor's name, shape, type and place.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufReader, Read, Seek},
};

use anyhow::{Context, Result, bail, ensure};

use super::GgufType;
use crate::{TensorReport, weight_file::MAX_HEADER_BYTES};

const ALIGNMENT: usize = 32;
const TEXT: u32 = 8;
const LIST: u32 = 9;
/// By their numbers. Dashes stand for those that were withdrawn.
const TENSOR_TYPES: &str = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS \
    IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0 - - - MXFP4";

/// Its type's number, and its bytes.
#[derive(Clone)]
pub struct Value(u32, Vec<u8>);

impl From<usize> for Value {
    fn from(number: usize) -> Self {
        Self(4, (number as u32).to_le_bytes().into())
    }
}

impl From<i32> for Value {
    fn from(number: i32) -> Self {
        Self(5, number.to_le_bytes().into())
    }
}

impl From<f64> for Value {
    fn from(number: f64) -> Self {
        Self(6, (number as f32).to_le_bytes().into())
    }
}

impl From<bool> for Value {
    fn from(truth: bool) -> Self {
        Self(7, vec![truth.into()])
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self(TEXT, [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat())
    }
}

impl<T: Into<Value>> FromIterator<T> for Value {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let (mut kind, mut count, mut bytes) = (TEXT, 0u64, Vec::new());
        for Self(own, item) in items.into_iter().map(Into::into) {
            (kind, count) = (own, count + 1);
            bytes.extend(item);
        }
        Self(LIST, [&kind.to_le_bytes()[..], &count.to_le_bytes(), &bytes].concat())
    }
}

/// The header, and the room that each tensor takes after it.
pub fn header<'a>(
    entries: &[(String, Value)],
    tensors: impl ExactSizeIterator<Item = (&'a str, &'a [usize], GgufType)>,
) -> (Vec<u8>, Vec<u64>) {
    let counts = [tensors.len() as u64, entries.len() as u64].map(u64::to_le_bytes).concat();
    let (mut bytes, mut sizes) = ([&b"GGUF"[..], &3u32.to_le_bytes(), &counts].concat(), Vec::new());
    for (key, Value(kind, value)) in entries {
        bytes.extend([&Value::from(key.as_str()).1[..], &kind.to_le_bytes(), value].concat());
    }
    for (name, shape, kind) in tensors {
        bytes.extend([Value::from(name).1, Value::from(shape.len()).1].concat());
        bytes.extend(shape.iter().rev().flat_map(|&length| (length as u64).to_le_bytes()));
        bytes.extend([&(kind as u32).to_le_bytes()[..], &sizes.iter().sum::<u64>().to_le_bytes()].concat());
        sizes.push(kind.bytes(shape.iter().product()).next_multiple_of(ALIGNMENT) as u64);
    }
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
    (bytes, sizes)
}

/// The tensors and keys of any GGUF file. A tensor's size includes its padding, and a list is given by its length.
pub fn describe(mut file: &File) -> Result<(Vec<TensorReport>, BTreeMap<String, String>)> {
    file.rewind()?;
    let mut source = Source(BufReader::new(file).take(MAX_HEADER_BYTES));
    let [_magic, version, tensor_count, key_count] =
        [source.number(4)?, source.number(4)?, source.number(8)?, source.number(8)?];
    ensure!((2..=3).contains(&version), "GGUF version {version} is not supported");
    ensure!(tensor_count.max(key_count) <= 1 << 20, "its header is damaged");
    let mut metadata = BTreeMap::new();
    for _ in 0..key_count {
        let (key, kind) = (source.value(TEXT)?, source.number(4)?);
        metadata.insert(key, source.value(kind as u32)?);
    }
    let mut tensors = Vec::new();
    for _ in 0..tensor_count {
        let (name, rank) = (source.value(TEXT)?, source.number(4)?);
        ensure!(rank <= 8, "its header is damaged");
        let mut shape = (0..rank).map(|_| Ok(source.number(8)? as usize)).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let kind = source.number(4)?;
        let dtype = TENSOR_TYPES.split_whitespace().nth(kind as usize).map_or(format!("type {kind}"), Into::into);
        tensors.push((source.number(8)?, TensorReport { name, dtype, shape, bytes: 0 }));
    }
    let alignment = metadata.get("general.alignment").and_then(|text| text.parse().ok()).unwrap_or(ALIGNMENT as u64);
    let start = (MAX_HEADER_BYTES - source.0.limit()).next_multiple_of(alignment.clamp(1, 1 << 20));
    let mut end = file.metadata()?.len().saturating_sub(start);
    tensors.sort_by_key(|(offset, _)| *offset);
    for (offset, tensor) in tensors.iter_mut().rev() {
        tensor.bytes = end.checked_sub(*offset).with_context(|| format!("it is cut short before `{}`", tensor.name))?;
        end = *offset;
    }
    Ok((tensors.into_iter().map(|(_, tensor)| tensor).collect(), metadata))
}

struct Source<R>(std::io::Take<R>);

impl<R: Read> Source<R> {
    fn number(&mut self, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes[..width]).ok().context("its header is cut short, or too large")?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn value(&mut self, kind: u32) -> Result<String> {
        Ok(match kind {
            0 | 2 | 4 => self.number(1 << (kind / 2))?.to_string(),
            1 => (self.number(1)? as i8).to_string(),
            3 => (self.number(2)? as i16).to_string(),
            5 => (self.number(4)? as i32).to_string(),
            6 => f32::from_bits(self.number(4)? as u32).to_string(),
            7 => (self.number(1)? != 0).to_string(),
            10 => self.number(8)?.to_string(),
            11 => (self.number(8)? as i64).to_string(),
            12 => f64::from_bits(self.number(8)?).to_string(),
            TEXT => {
                let (length, mut bytes) = (self.number(8)?, Vec::new());
                (&mut self.0).take(length).read_to_end(&mut bytes)?;
                String::from_utf8_lossy(&bytes).into()
            }
            LIST => {
                let (kind, count) = (self.number(4)? as u32, self.number(8)?);
                ensure!(kind != LIST, "lists of lists are not supported");
                (0..count).try_for_each(|_| self.value(kind).map(drop))?;
                format!("[{count} values]")
            }
            _ => bail!("its header is damaged"),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, ..crate::seeded() })]

        #[test]
        fn a_header_reads_back_and_damage_gives_no_more_than_the_file_holds(change in any::<Option<(prop::sample::Index, u8)>>()) {
            let entries = [("a".into(), ["x", "y"].into_iter().collect()), ("b".into(), 0.5.into()), ("c".into(), (-3).into())];
            let (mut bytes, sizes) = header(&entries, [("t", &[2, 64][..], GgufType::Q8_0)].into_iter());
            change.into_iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = byte);
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&[bytes, vec![0; sizes[0] as usize]].concat()).unwrap();
            let described = describe(&file);
            prop_assert!(described.iter().flat_map(|(tensors, _)| tensors).all(|tensor| tensor.bytes < 300));
            if change.is_none() {
                let (tensors, metadata) = described.unwrap();
                prop_assert_eq!(metadata.into_values().collect::<Vec<_>>(), ["[2 values]", "0.5", "-3"]);
                prop_assert_eq!((&tensors[0].shape[..], &tensors[0].dtype[..], tensors[0].bytes), (&[2, 64][..], "Q8_0", 160));
            }
        }
    }
}
