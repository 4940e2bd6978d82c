//! A trained model as a folder that PEFT or Transformers loads.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use luthier_protocol::{BadInput, Meter, ModelFolders, RunFolder, model_files};
use rayon::prelude::*;

use crate::{AdapterConfig, BaseModel, FloatType, writer};

/// A base model that exists only within the run is named by its path, or, with `takes_base`, comes along.
pub fn export_adapter(adapter: &Path, run: &RunFolder, takes_base: bool, folder: &Path, meter: &Meter) -> Result<()> {
    copy_files(adapter, folder, meter)?;
    let config = AdapterConfig::read(adapter)?.context("it is no adapter")?;
    if config.base_model_name_or_path != RunFolder::BASE_FROM_MODEL {
        return Ok(());
    }
    let base = run.path().join(RunFolder::BASE).canonicalize().context("its base model belongs in the run's base/")?;
    if takes_base {
        copy_files(&base, &folder.join(RunFolder::BASE), meter)?;
    }
    AdapterConfig::rename_base(folder, &if takes_base { RunFolder::BASE_WITHIN.into() } else { base.to_string_lossy() })
}

fn copy_files(source: &Path, folder: &Path, meter: &Meter) -> Result<()> {
    let files = fs::read_dir(source)?.collect::<Result<Vec<_>, _>>()?;
    meter.begin("copying", files.iter().flat_map(|file| file.path().metadata()).map(|file| file.len()).sum());
    fs::create_dir_all(folder)?;
    files.iter().try_for_each(|file| meter.advance(fs::copy(file.path(), folder.join(file.file_name()))?).map(drop))
}

/// The files that say how a model's text is read and written.
pub(crate) fn copy_format(source: &Path, folder: &Path) -> Result<()> {
    for path in model_files::of_format().map(|file| source.join(file)).filter(|path| path.exists()) {
        fs::copy(&path, folder.join(path.file_name().unwrap_or_default()))
            .with_context(|| format!("cannot copy {}", path.display()))?;
    }
    Ok(())
}

/// The base model with any adapter added in.
pub fn export_merged(model: &ModelFolders, float: FloatType, folder: &Path, meter: &Meter) -> Result<()> {
    let base = BaseModel::open_merged(model).bad_input()?;
    let bytes = base.layout.tensors().iter().map(|tensor| (tensor.elements() * float.bytes()) as u64).sum();
    luthier_protocol::atomic::ensure_room(folder, bytes)?;
    meter.begin("merging", bytes);
    copy_format(model.format(), folder)?;
    base.save_shards(folder, float, |path, shard, tensors| {
        writer::write_in_parallel(path, shard, &writer::usual_metadata(), meter, |index, slot| {
            let values = base.values(tensors[index])?;
            let row_bytes = values.stored.columns() * float.bytes();
            values
                .runs()
                .into_par_iter()
                .try_for_each(|rows| slot.put(rows.start * row_bytes, &values.encoded(rows, float).bad_input()?))
        })
    })
}
