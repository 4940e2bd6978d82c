//! A trained model as a folder that PEFT or Transformers loads.

use std::{fs, path::Path};

use anyhow::{Context, Result, anyhow};
use luthier_protocol::{BadInput, ModelFolders, atomic, model_files};

use crate::{AdapterConfig, BaseModel, FloatType};

pub fn export_adapter(adapter: &Path, output: &Path) -> Result<()> {
    let files = fs::read_dir(adapter)?.collect::<Result<Vec<_>, _>>()?;
    let bytes = files.iter().map(|file| Ok(file.metadata()?.len())).sum::<Result<u64>>()?;
    publish(output, bytes, |folder| {
        files.iter().try_for_each(|file| fs::copy(file.path(), folder.join(file.file_name())).map(drop))?;
        AdapterConfig::anchor_base(adapter, folder)
    })
}

/// The base model with any adapter added in. The sum is taken in fp32 and rounded once.
pub fn export_merged(model: &ModelFolders, float: FloatType, output: &Path) -> Result<()> {
    let (mut base, adapter) = BaseModel::open_with_adapter(model).bad_input()?;
    adapter.into_iter().for_each(|adapter| base.merge(adapter));
    let bytes: usize = base.layout.tensors().iter().map(|tensor| tensor.elements() * float.bytes()).sum();
    publish(output, bytes as u64, |folder| {
        let own = model.adapter.as_ref().unwrap_or(&model.base);
        for file in model_files::of_format().filter(|file| own.join(file).exists()) {
            let source = own.join(file);
            fs::copy(&source, folder.join(file)).with_context(|| format!("cannot copy {}", source.display()))?;
        }
        base.save_as(folder, float, |tensor, out| base.write_values(tensor, float, out))
    })
}

fn publish(output: &Path, bytes: u64, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let is_free = !output.exists() || fs::read_dir(output).is_ok_and(|mut entries| entries.next().is_none());
    if !is_free {
        return Err(anyhow!("{} already exists; remove it or choose another --output", output.display())).bad_input();
    }
    atomic::ensure_room(output, bytes)?;
    atomic::write_folder(output, fill)
}
