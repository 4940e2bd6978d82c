//! A tensor's values as the model computes with them: quantised where it is, and with any adapter added in.

use std::io::Write;

use anyhow::{Context, Result};
use luthier_arch::TensorLayout;
use luthier_recipe::Quantization;
use ndarray::{Array1, Array2, ArrayViewMut2, Axis, linalg::general_mat_mul, s};

use crate::{Adapter, BaseModel, Blocks, FloatType, LoraLayer};

impl BaseModel {
    /// From now on the adapter is part of the weights.
    pub fn merge(&mut self, adapter: Adapter) {
        self.merged = Some(adapter);
    }

    pub fn is_merged(&self) -> bool {
        self.merged.is_some()
    }

    pub fn quantization_of(&self, tensor: &TensorLayout) -> Option<Quantization> {
        let is_linear = || self.layout.linears().any(|linear| linear.weight.name == tensor.name);
        self.quantization.filter(|_| !self.replaced.contains(&tensor.name) && is_linear())
    }

    /// Whether its values are the bytes in its file.
    pub fn is_as_stored(&self, tensor: &TensorLayout) -> bool {
        let is_whole = self.tensors.tensors.get(&tensor.name).is_some_and(|entry| entry.is_whole());
        is_whole && self.quantization_of(tensor).is_none() && self.merged_layer(tensor).is_none()
    }

    pub fn quantised(&self, tensor: &TensorLayout, kind: Quantization) -> Result<Blocks> {
        let mut blocks = Blocks::default();
        self.tensors.get(tensor)?.blocks().try_for_each(|run| run.map(|(_, values)| blocks.push(&values, kind)))?;
        Ok(blocks)
    }

    /// Sums are taken in fp32, and rounded once.
    pub fn write_values(&self, tensor: &TensorLayout, float: FloatType, out: &mut dyn Write) -> Result<()> {
        let update = self.merged_layer(tensor).map(|(adapter, layer)| Update::read(adapter, layer)).transpose()?;
        let gains = update.as_ref().map(|update| self.dora_gains(tensor, update)).transpose()?.flatten();
        self.each_run(tensor, update.as_ref(), |first, mut rows| {
            match (&gains, update.as_ref().is_some_and(|update| update.transposed)) {
                (Some(gains), true) => rows *= gains,
                (Some(gains), false) => rows *= &gains.slice(s![first..first + rows.nrows()]).insert_axis(Axis(1)),
                (None, _) => {}
            }
            let bytes = rows.as_slice().and_then(|values| float.encode(values));
            let unfit = || format!("`{}` has values that {} cannot hold", tensor.name, float.torch_name());
            Ok(out.write_all(&bytes.with_context(unfit)?)?)
        })
    }

    fn merged_layer(&self, tensor: &TensorLayout) -> Option<(&Adapter, &LoraLayer)> {
        let adapter = self.merged.as_ref()?;
        Some((adapter, adapter.layers.iter().find(|layer| layer.linear.weight.name == tensor.name)?))
    }

    /// Calls `each` with some rows at a time, and the first one's number.
    fn each_run(
        &self,
        tensor: &TensorLayout,
        update: Option<&Update>,
        mut each: impl FnMut(usize, ArrayViewMut2<f32>) -> Result<()>,
    ) -> Result<()> {
        let (columns, quantization) = (*tensor.shape.last().unwrap_or(&1), self.quantization_of(tensor));
        for run in self.tensors.get(tensor)?.blocks() {
            let (start, mut values) = run?;
            if let Some(kind) = quantization {
                let mut blocks = Blocks::default();
                blocks.push(&values, kind);
                blocks.restore(&mut values, kind);
            }
            let (first, count) = (start / columns, values.len() / columns);
            let mut rows = ArrayViewMut2::from_shape((count, columns), &mut values)?;
            if let Some(Update { left, right, scale, .. }) = update {
                general_mat_mul(*scale, &left.slice(s![first..first + count, ..]), right, 1.0, &mut rows);
            }
            each(first, rows)?;
        }
        Ok(())
    }

    /// For each output, its learned length over the length that it has.
    fn dora_gains(&self, tensor: &TensorLayout, update: &Update) -> Result<Option<Array1<f32>>> {
        let Some(lengths) = &update.lengths else { return Ok(None) };
        let mut squares = Array1::<f32>::zeros(lengths.len());
        self.each_run(tensor, Some(update), |first, rows| {
            let sums = rows.pow2().sum_axis(Axis(usize::from(!update.transposed)));
            let first = if update.transposed { 0 } else { first };
            squares.slice_mut(s![first..first + sums.len()]).scaled_add(1.0, &sums);
            Ok(())
        })?;
        Ok(Some(lengths / squares.mapv(|square| square.max(f32::MIN_POSITIVE).sqrt())))
    }
}

/// `scale * left * right`, in the stored weight's orientation.
struct Update {
    left: Array2<f32>,
    right: Array2<f32>,
    scale: f32,
    transposed: bool,
    /// DoRA's.
    lengths: Option<Array1<f32>>,
}

impl Update {
    fn read(adapter: &Adapter, LoraLayer { linear, a, b, lengths }: &LoraLayer) -> Result<Self> {
        let values = |tensor: &TensorLayout| adapter.tensors.get(tensor)?.read_f32(0, tensor.elements());
        let matrix = |tensor: &TensorLayout| {
            anyhow::Ok(Array2::from_shape_vec((tensor.shape[0], tensor.shape[1]), values(tensor)?)?)
        };
        let (a, b, lengths) = (matrix(a)?, matrix(b)?, lengths.as_ref().map(values).transpose()?.map(Array1::from));
        let (left, right) = if linear.transposed { (a.reversed_axes(), b.reversed_axes()) } else { (b, a) };
        Ok(Self { left, right, scale: adapter.config.scale() as f32, transposed: linear.transposed, lengths })
    }
}
