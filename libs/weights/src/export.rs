//! A trained model as a folder that PEFT or Transformers loads.

use std::{fs, path::Path};

use anyhow::{Context, Result, anyhow};
use luthier_arch::{LinearLayout, TensorLayout};
use luthier_protocol::{BadInput, ModelFolders, atomic};
use ndarray::{Array2, ArrayViewMut2, linalg::general_mat_mul, s};

use crate::{Adapter, BaseModel, FloatType};

const FORMAT_FILES: [&str; 4] =
    ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"];

pub fn export_adapter(adapter: &Path, output: &Path) -> Result<()> {
    let files = fs::read_dir(adapter)?.collect::<Result<Vec<_>, _>>()?;
    let bytes = files.iter().map(|file| Ok(file.metadata()?.len())).sum::<Result<u64>>()?;
    publish(output, bytes, |folder| {
        files.iter().try_for_each(|file| Ok(fs::copy(file.path(), folder.join(file.file_name())).map(drop)?))
    })
}

/// The base model with any adapter added in. The sum is taken in fp32 and rounded once.
pub fn export_merged(model: &ModelFolders, float: FloatType, output: &Path) -> Result<()> {
    let base = BaseModel::open(&model.base).bad_input()?;
    let adapter = model.adapter.as_ref().map(|folder| Adapter::open(folder, &base)).transpose().bad_input()?;
    let adapted = adapter.as_ref().map_or(Ok(Vec::new()), |adapter| adapter.config.layers(&base.layout))?;
    let bytes: usize = base.layout.tensors().iter().map(|tensor| tensor.elements() * float.bytes()).sum();
    publish(output, bytes as u64, |folder| {
        for file in FORMAT_FILES {
            let source = model.adapter.as_ref().unwrap_or(&model.base).join(file);
            fs::copy(&source, folder.join(file)).with_context(|| format!("cannot copy {}", source.display()))?;
        }
        base.save_as(folder, float, |tensor, out| {
            let layer = adapter.as_ref().zip(adapted.iter().find(|(linear, _)| linear.weight == *tensor));
            let update =
                layer.map(|(adapter, (linear, matrices))| Update::read(adapter, linear, matrices)).transpose()?;
            for block in base.tensors.get(tensor)?.blocks() {
                let (start, mut values) = block?;
                if let Some(update) = &update {
                    update.add_to(start, &mut values)?;
                }
                let bytes = float
                    .encode(&values)
                    .with_context(|| format!("`{}` has values that {} cannot hold", tensor.name, float.torch_name()))?;
                out.write_all(&bytes)?;
            }
            Ok(())
        })
    })
}

/// `scale * left * right`, in the stored weight's orientation.
struct Update {
    left: Array2<f32>,
    right: Array2<f32>,
    scale: f32,
}

impl Update {
    fn read(adapter: &Adapter, linear: &LinearLayout, [a, b]: &[TensorLayout; 2]) -> Result<Self> {
        let read = |matrix: &TensorLayout| {
            let values = adapter.tensors.get(matrix)?.read_f32(0, matrix.elements())?;
            anyhow::Ok(Array2::from_shape_vec((matrix.shape[0], matrix.shape[1]), values)?)
        };
        let (a, b) = (read(a)?, read(b)?);
        let (left, right) = if linear.transposed { (a.reversed_axes(), b.reversed_axes()) } else { (b, a) };
        Ok(Self { left, right, scale: adapter.config.scale() as f32 })
    }

    /// `values` are whole rows of the weight, from element `start` on.
    fn add_to(&self, start: usize, values: &mut [f32]) -> Result<()> {
        let columns = self.right.ncols();
        let (first, rows) = (start / columns, values.len() / columns);
        let mut weight = ArrayViewMut2::from_shape((rows, columns), values)?;
        general_mat_mul(self.scale, &self.left.slice(s![first..first + rows, ..]), &self.right, 1.0, &mut weight);
        Ok(())
    }
}

fn publish(output: &Path, bytes: u64, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let is_free = !output.exists() || fs::read_dir(output).is_ok_and(|mut entries| entries.next().is_none());
    if !is_free {
        return Err(anyhow!("{} already exists; remove it or choose another --output", output.display())).bad_input();
    }
    atomic::ensure_room(output, bytes)?;
    atomic::write_folder(output, fill)
}
