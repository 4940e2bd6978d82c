//! Writes weight files: in order, a tensor at a time, or on every core, each part at its own place.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{BufWriter, Write},
    os::unix::fs::FileExt,
    path::Path,
};

use anyhow::{Result, ensure};
use luthier_arch::TensorLayout;
use luthier_protocol::{Meter, atomic};
use rayon::prelude::*;
use safetensors::Dtype;
use serde_json::{Map, json};

use crate::{FloatType, view::View, weight_file::MAX_HEADER_BYTES};

pub(crate) const SHARD_BYTES: u64 = 5_000_000_000;

pub(crate) struct Described {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Described {
    pub fn of(TensorLayout { name, shape }: &TensorLayout, float: FloatType) -> Self {
        Self { name: name.clone(), dtype: float.dtype(), shape: shape.clone() }
    }

    pub fn bytes(&self) -> u64 {
        self.shape.iter().product::<usize>() as u64 * self.dtype.bitsize() as u64 / 8
    }
}

/// Where one tensor's bytes go.
#[derive(Clone, Copy)]
pub(crate) struct Slot<'a> {
    file: &'a File,
    offset: u64,
    meter: &'a Meter,
}

impl Slot<'_> {
    pub fn put(self, at: usize, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, self.offset + at as u64)?;
        self.meter.advance(bytes.len() as u64).map(drop)
    }

    /// One of the view's pieces, unchanged.
    pub fn copy(self, view: &View, (start, count): (usize, usize)) -> Result<()> {
        let bytes = |values: usize| values * view.dtype.bitsize() / 8;
        self.put(bytes(start), &view.read_as(start, bytes(count))?)
    }
}

/// Transformers asks for it.
pub(crate) fn usual_metadata() -> BTreeMap<String, String> {
    [("format".into(), "pt".into())].into()
}

/// A safetensors header, and the order of the tensors after it: the widest types first, so that all are aligned.
pub(crate) fn header(tensors: &[Described], metadata: &BTreeMap<String, String>) -> Result<(Vec<u8>, Vec<usize>)> {
    let (mut order, mut entries, mut end): (Vec<_>, _, _) = ((0..tensors.len()).collect(), Map::new(), 0);
    order.sort_by_key(|&index| std::cmp::Reverse(tensors[index].dtype.bitsize()));
    entries.extend((!metadata.is_empty()).then(|| ("__metadata__".into(), json!(metadata))));
    for tensor @ Described { name, dtype, shape } in order.iter().map(|&index| &tensors[index]) {
        entries
            .insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": [end, end + tensor.bytes()]}));
        end += tensor.bytes();
    }
    let mut text = serde_json::to_vec(&entries)?;
    text.resize(text.len().next_multiple_of(8), b' ');
    ensure!(text.len() as u64 <= MAX_HEADER_BYTES, "it has more tensors than a safetensors file can list");
    Ok(([&(text.len() as u64).to_le_bytes()[..], &text].concat(), order))
}

/// `header`, and then a slot of each size for `fill`, which is given its number.
pub(crate) fn fill_file(
    path: &Path,
    header: &[u8],
    sizes: &[u64],
    meter: &Meter,
    fill: impl Fn(usize, Slot) -> Result<()> + Sync,
) -> Result<()> {
    let mut end = header.len() as u64;
    let offsets: Vec<_> = sizes.iter().map(|size| (end, end += size).0).collect();
    atomic::ensure_room(path, end)?;
    let file = File::create(path)?;
    file.set_len(end).and_then(|()| file.write_all_at(header, 0))?;
    offsets.par_iter().enumerate().try_for_each(|(index, &offset)| fill(index, Slot { file: &file, offset, meter }))
}

pub(crate) fn write_in_parallel(
    path: &Path,
    tensors: &[Described],
    metadata: &BTreeMap<String, String>,
    meter: &Meter,
    fill: impl Fn(usize, Slot) -> Result<()> + Sync,
) -> Result<()> {
    let (header, order) = header(tensors, metadata)?;
    let sizes: Vec<_> = order.iter().map(|&index| tensors[index].bytes()).collect();
    fill_file(path, &header, &sizes, meter, |place, slot| fill(order[place], slot))
}

pub(crate) fn write_in_order(
    path: &Path,
    tensors: &[Described],
    mut write: impl FnMut(usize, &mut dyn Write) -> Result<()>,
) -> Result<()> {
    let ((header, order), mut file) = (header(tensors, &usual_metadata())?, BufWriter::new(File::create(path)?));
    file.write_all(&header)?;
    order.into_iter().try_for_each(|index| write(index, &mut file))?;
    let written = file.into_inner().map_err(|error| error.into_error())?.metadata()?.len();
    let expected = header.len() as u64 + tensors.iter().map(Described::bytes).sum::<u64>();
    ensure!(written == expected, "the values do not match the shapes in {}", path.display());
    Ok(())
}

/// `write` is called for each tensor in turn, and writes its values.
pub fn write_tensors(
    path: &Path,
    tensors: &[&TensorLayout],
    float: FloatType,
    mut write: impl FnMut(&TensorLayout, &mut dyn Write) -> Result<()>,
) -> Result<()> {
    let described: Vec<_> = tensors.iter().map(|tensor| Described::of(tensor, float)).collect();
    write_in_order(path, &described, |index, out| write(tensors[index], out))
}

/// `model.safetensors`, or shards of at most `shard_bytes` with their index. `write` is told a shard's first tensor's number.
pub(crate) fn write_shards(
    folder: &Path,
    tensors: &[Described],
    shard_bytes: u64,
    mut write: impl FnMut(&Path, usize, &[Described]) -> Result<()>,
) -> Result<()> {
    let mut filled = tensors.first().map_or(0, Described::bytes);
    let fits = |_: &Described, next: &Described| {
        let fits = filled + next.bytes() <= shard_bytes;
        filled = next.bytes() + if fits { filled } else { 0 };
        fits
    };
    let shards: Vec<_> = tensors.chunk_by(fits).collect();
    if let [only] = shards[..] {
        return write(&folder.join("model.safetensors"), 0, only);
    }
    let mut weight_map = BTreeMap::new();
    for (index, shard) in shards.iter().enumerate() {
        let file = format!("model-{:05}-of-{:05}.safetensors", index + 1, shards.len());
        write(&folder.join(&file), weight_map.len(), shard)?;
        weight_map.extend(shard.iter().map(|tensor| (&tensor.name, file.clone())));
    }
    let total: u64 = tensors.iter().map(Described::bytes).sum();
    let index = json!({"metadata": {"total_size": total}, "weight_map": weight_map});
    Ok(fs::write(folder.join("model.safetensors.index.json"), serde_json::to_string_pretty(&index)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TensorFiles;

    #[test]
    fn shards_read_back_in_every_float_type() {
        for float in [FloatType::Fp32, FloatType::Bf16, FloatType::Fp16] {
            let folder = tempfile::tempdir().unwrap();
            let layouts = [3, 9, 2, 2, 1]
                .iter()
                .enumerate()
                .map(|(i, &n)| TensorLayout { name: format!("t{i}"), shape: vec![n] });
            let layouts: Vec<_> = layouts.collect();
            let values = |tensor: &TensorLayout| (0..tensor.elements()).map(|i| i as f32 - 0.5).collect::<Vec<_>>();
            let described: Vec<_> = layouts.iter().map(|layout| Described::of(layout, float)).collect();
            let write = |path: &Path, first: usize, shard: &[Described]| {
                let fill =
                    |index: usize, slot: Slot| slot.put(0, &float.encode(&values(&layouts[first + index])).unwrap());
                write_in_parallel(path, shard, &usual_metadata(), &Meter::default(), fill)
            };
            write_shards(folder.path(), &described, 4 * float.bytes() as u64, write).unwrap();

            let files = TensorFiles::open_model(folder.path()).unwrap();
            assert_eq!(files.paths.len(), 4);
            for layout in &layouts {
                assert_eq!(files.get(layout).unwrap().read_f32(0, layout.elements()).unwrap(), values(layout));
            }
        }
    }

    #[test]
    fn overflow_is_not_encoded() {
        assert!(FloatType::Fp16.encode(&[1.0, 70000.0]).is_none() && FloatType::Fp32.encode(&[f32::NAN]).is_none());
    }
}
