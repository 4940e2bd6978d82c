//! A tensor's values as the model computes with them: quantised where it is, and with any adapter added in.

use std::{io::Write, ops::Range};

use anyhow::{Context, Result};
use luthier_arch::TensorLayout;
use luthier_recipe::Quantization;
use ndarray::{Array1, Array2, ArrayViewMut2, Axis, linalg::general_mat_mul, s};

use crate::{Adapter, BaseModel, Blocks, FloatType, LoraLayer, StoredTensor};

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

    pub fn write_values(&self, tensor: &TensorLayout, float: FloatType, out: &mut dyn Write) -> Result<()> {
        let values = self.values(tensor)?;
        values.runs().into_iter().try_for_each(|rows| Ok(out.write_all(&values.encoded(rows, float)?)?))
    }

    pub(crate) fn values<'a>(&'a self, tensor: &'a TensorLayout) -> Result<Values<'a>> {
        let update = self.merged_layer(tensor).map(|(adapter, layer)| Update::read(adapter, layer)).transpose()?;
        let (stored, quantization) = (self.tensors.get(tensor)?, self.quantization_of(tensor));
        let values = Values { name: &tensor.name, stored, quantization, update, gains: None };
        Ok(Values { gains: values.dora_gains()?, ..values })
    }

    fn merged_layer(&self, tensor: &TensorLayout) -> Option<(&Adapter, &LoraLayer)> {
        let adapter = self.merged.as_ref()?;
        Some((adapter, adapter.layers.iter().find(|layer| layer.linear.weight.name == tensor.name)?))
    }
}

pub(crate) struct Values<'a> {
    name: &'a str,
    pub stored: StoredTensor<'a>,
    quantization: Option<Quantization>,
    update: Option<Update>,
    /// DoRA's: for each output, its learned length over the length that it has.
    gains: Option<Array1<f32>>,
}

impl Values<'_> {
    pub fn runs(&self) -> Vec<Range<usize>> {
        self.stored.runs()
    }

    /// One or more of [`Self::runs`].
    pub fn rows(&self, run: Range<usize>) -> Result<Vec<f32>> {
        let columns = self.stored.columns();
        let mut values = self.stored.read_f32(run.start * columns, run.len() * columns)?;
        if let Some(kind) = self.quantization {
            let mut blocks = Blocks::default();
            blocks.push(&values, kind);
            blocks.restore(&mut values, kind);
        }
        let mut rows = ArrayViewMut2::from_shape((run.len(), columns), &mut values)?;
        if let Some(Update { left, right, scale, transposed, .. }) = &self.update {
            general_mat_mul(*scale, &left.slice(s![run.clone(), ..]), right, 1.0, &mut rows);
            match &self.gains {
                Some(gains) if *transposed => rows *= gains,
                Some(gains) => rows *= &gains.slice(s![run]).insert_axis(Axis(1)),
                None => {}
            }
        }
        Ok(values)
    }

    /// Sums are taken in fp32, and rounded once.
    pub fn encoded(&self, run: Range<usize>, float: FloatType) -> Result<Vec<u8>> {
        float
            .encode(&self.rows(run)?)
            .with_context(|| format!("`{}` has values that {} cannot hold", self.name, float.torch_name()))
    }

    fn dora_gains(&self) -> Result<Option<Array1<f32>>> {
        let Some(Update { lengths: Some(lengths), transposed, .. }) = &self.update else { return Ok(None) };
        let mut squares = Array1::<f32>::zeros(lengths.len());
        for run in self.runs() {
            let (first, shape) = (if *transposed { 0 } else { run.start }, (run.len(), self.stored.columns()));
            let sums = Array2::from_shape_vec(shape, self.rows(run)?)?.pow2().sum_axis(Axis(usize::from(!transposed)));
            squares.slice_mut(s![first..first + sums.len()]).scaled_add(1.0, &sums);
        }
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
