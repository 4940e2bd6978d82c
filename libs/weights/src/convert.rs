//! A weights file written anew as safetensors, with any change of precision or scale.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::Path,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use anyhow::{Context, Result};
use luthier_protocol::{BadInput, Meter};
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::{
    FloatType,
    view::View,
    weight_file::{WeightFile, some_of},
    writer::{self, Described, Slot},
};

/// kohya's hash of all that follows the header, which some programs trust.
const DATA_HASH: &str = "sshs_model_hash";
/// Hashes that no longer hold once a value changes.
const STALE_HASHES: [&str; 2] = ["sshs_legacy_hash", "modelspec.hash_sha256"];

pub(crate) struct Rewritten {
    pub name: String,
    pub view: View,
    /// Absent where its bytes stay as they are.
    pub float: Option<FloatType>,
    pub factor: f64,
}

impl Rewritten {
    pub fn new((name, view): (String, View), float: Option<FloatType>) -> Self {
        let float = float.filter(|float| view.is_float() && float.dtype() != view.dtype);
        Self { name, view, float, factor: 1.0 }
    }

    pub fn values(&self, (start, count): (usize, usize)) -> Result<Vec<f32>> {
        let mut values = self.view.read_f32(start, count)?;
        if self.factor != 1.0 {
            values.iter_mut().for_each(|value| *value = (f64::from(*value) * self.factor) as f32);
        }
        Ok(values)
    }

    fn write(&self, piece @ (start, _): (usize, usize), slot: Slot, vanished: &AtomicUsize) -> Result<()> {
        let Some(float) = self.float else { return slot.copy(&self.view, piece) };
        let values = self.values(piece)?;
        let advice = if float == FloatType::Fp16 { "; bf16 and fp32 reach further" } else { "" };
        let unfit = || format!("it has values that {} cannot hold{advice}", float.torch_name());
        slot.put(start * float.bytes(), &float.narrow(&values).with_context(unfit)?)?;
        vanished.fetch_add(float.vanishing(&values), Relaxed);
        Ok(())
    }
}

/// Gives notes on what was left behind.
pub fn convert(
    input: &Path,
    key: Option<&str>,
    float: Option<FloatType>,
    output: &Path,
    meter: &Meter,
) -> Result<Vec<String>> {
    let WeightFile { tensors, metadata, left_out } = WeightFile::open(input, key).bad_input()?;
    let tensors: Vec<_> = tensors.into_iter().map(|tensor| Rewritten::new(tensor, float)).collect();
    let mut notes = rewrite(&tensors, metadata, output, meter)?;
    notes
        .extend((!left_out.is_empty()).then(|| format!("left out, as not the model's weights: {}", some_of(left_out))));
    Ok(notes)
}

pub(crate) fn rewrite(
    tensors: &[Rewritten],
    mut metadata: BTreeMap<String, String>,
    output: &Path,
    meter: &Meter,
) -> Result<Vec<String>> {
    let described = |tensor @ Rewritten { name, view, .. }: &Rewritten| Described {
        name: name.clone(),
        dtype: tensor.float.map_or(view.dtype, FloatType::dtype),
        shape: view.shape.clone(),
    };
    let (described, vanished): (Vec<_>, _) = (tensors.iter().map(described).collect(), AtomicUsize::new(0));
    metadata.retain(|key, _| !STALE_HASHES.contains(&key.as_str()));
    metadata.entry(DATA_HASH.into()).and_modify(|hash| *hash = "0".repeat(64));
    meter.begin("converting", described.iter().map(Described::bytes).sum());
    writer::write_in_parallel(output, &described, &metadata, meter, |index, slot| {
        let tensor = &tensors[index];
        let written = tensor.view.pieces().into_par_iter().try_for_each(|piece| tensor.write(piece, slot, &vanished));
        written.with_context(|| format!("the tensor `{}`", tensor.name)).bad_input()
    })?;
    if metadata.contains_key(DATA_HASH) {
        let (mut file, mut hasher) = (File::options().read(true).write(true).open(output)?, Sha256::new());
        file.seek(SeekFrom::Start(writer::header(&described, &metadata)?.0.len() as u64))?;
        meter.pass(&file, |bytes| {
            hasher.update(bytes);
            Ok(())
        })?;
        metadata.insert(DATA_HASH.into(), hex::encode(hasher.finalize()));
        file.write_all_at(&writer::header(&described, &metadata)?.0, 0)?;
    }
    let vanished = Some(vanished.into_inner()).filter(|count| *count > 0);
    Ok(vanished
        .map(|count| format!("{count} values were too small for the new type, and became zero"))
        .into_iter()
        .collect())
}
