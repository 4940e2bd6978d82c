//! Writes safetensors files a tensor at a time.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{BufWriter, Write},
    path::Path,
};

use anyhow::{Result, ensure};
use luthier_arch::TensorLayout;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;

use crate::FloatType;

pub(crate) const SHARD_BYTES: usize = 5_000_000_000;

/// `write` is called for each tensor in turn, and writes its values.
pub fn write_tensors(
    path: &Path,
    tensors: &[&TensorLayout],
    float: FloatType,
    mut write: impl FnMut(&TensorLayout, &mut dyn Write) -> Result<()>,
) -> Result<()> {
    let mut end = 0;
    let infos = tensors.iter().map(|tensor| {
        let start = end;
        end += tensor.elements() * float.bytes();
        (
            tensor.name.clone(),
            TensorInfo { dtype: float.dtype(), shape: tensor.shape.clone(), data_offsets: (start, end) },
        )
    });
    let mut header =
        serde_json::to_vec(&Metadata::new(Some([("format".into(), "pt".into())].into()), infos.collect())?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    let mut file = BufWriter::new(File::create(path)?);
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    tensors.iter().try_for_each(|tensor| write(tensor, &mut file))?;
    let written = file.into_inner().map_err(|error| error.into_error())?.metadata()?.len();
    ensure!(written == (8 + header.len() + end) as u64, "the values do not match the shapes in {}", path.display());
    Ok(())
}

/// `model.safetensors`, or shards of at most `shard_bytes` with their index.
pub(crate) fn write_shards(
    folder: &Path,
    tensors: &[&TensorLayout],
    float: FloatType,
    shard_bytes: usize,
    mut write: impl FnMut(&TensorLayout, &mut dyn Write) -> Result<()>,
) -> Result<()> {
    let size = |tensor: &TensorLayout| tensor.elements() * float.bytes();
    let mut filled = tensors.first().map_or(0, |first| size(first));
    let fits = |_: &&TensorLayout, next: &&TensorLayout| {
        let fits = filled + size(next) <= shard_bytes;
        filled = size(next) + if fits { filled } else { 0 };
        fits
    };
    let shards: Vec<_> = tensors.chunk_by(fits).collect();
    if let [only] = shards[..] {
        return write_tensors(&folder.join("model.safetensors"), only, float, write);
    }
    let mut weight_map = BTreeMap::new();
    for (index, shard) in shards.iter().enumerate() {
        let file = format!("model-{:05}-of-{:05}.safetensors", index + 1, shards.len());
        write_tensors(&folder.join(&file), shard, float, &mut write)?;
        weight_map.extend(shard.iter().map(|tensor| (&tensor.name, file.clone())));
    }
    let total: usize = tensors.iter().map(|tensor| size(tensor)).sum();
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
            let write = |tensor: &TensorLayout, out: &mut dyn Write| {
                Ok(out.write_all(&float.encode(&values(tensor)).unwrap())?)
            };
            write_shards(folder.path(), &layouts.iter().collect::<Vec<_>>(), float, 4 * float.bytes(), write).unwrap();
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
