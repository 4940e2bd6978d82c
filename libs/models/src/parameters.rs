//! Stored tensors on a device: frozen, quantised or trained.

use anyhow::Result;
use luthier_arch::{LinearLayout, TensorLayout};
use luthier_tensors::{
    ops::{Quantised, Weight},
    tensor_filled_by,
};
use luthier_weights::{BaseModel, Blocks, FloatType, TensorFiles, byte_values};
use tch::{Device, Kind, Tensor};

/// Where a model runs, and the float type of its arithmetic.
#[derive(Clone, Copy)]
pub struct Placement {
    pub device: Device,
    pub kind: Kind,
}

/// A trained tensor: fp32, under its stored name and shape.
pub struct Parameter {
    pub layout: TensorLayout,
    pub tensor: Tensor,
}

impl Placement {
    /// A tensor that is trained joins `parameters`.
    pub(crate) fn hold(
        self,
        layout: &TensorLayout,
        values: &Tensor,
        parameters: Option<&mut Vec<Parameter>>,
    ) -> Tensor {
        let values = values.to_device(self.device);
        let Some(parameters) = parameters else {
            // Norms, biases and a task's head are applied in fp32.
            let is_exact = layout.shape.len() == 1
                || layout.name == luthier_arch::Layout::TASK_HEAD
                || layout.name.contains("_bias");
            return values.to_kind(if is_exact { Kind::Float } else { self.kind });
        };
        let tensor = values.to_kind(Kind::Float).set_requires_grad(true);
        parameters.push(Parameter { layout: layout.clone(), tensor: tensor.shallow_clone() });
        tensor
    }
}

fn kind_of(float: FloatType) -> Kind {
    match float {
        FloatType::Fp32 => Kind::Float,
        FloatType::Bf16 => Kind::BFloat16,
        FloatType::Fp16 => Kind::Half,
    }
}

/// On the CPU, in its stored type.
pub fn read_tensor(files: &TensorFiles, layout: &TensorLayout) -> Result<Tensor> {
    let stored = files.get(layout)?;
    tensor_filled_by(&layout.shape, kind_of(stored.float), |bytes| stored.read_into(0, bytes))
}

pub(crate) struct Loader<'a> {
    pub base: &'a BaseModel,
    pub placement: Placement,
    pub trained: &'a [TensorLayout],
    pub parameters: Vec<Parameter>,
}

impl Loader<'_> {
    pub fn load(&mut self, layout: &TensorLayout) -> Result<Tensor> {
        let values = match self.base.is_as_stored(layout) {
            true => read_tensor(&self.base.tensors, layout)?,
            false => tensor_filled_by(&layout.shape, Kind::Float, |mut bytes| {
                self.base.write_values(layout, FloatType::Fp32, &mut bytes)
            })?,
        };
        Ok(self.placement.hold(layout, &values, self.trained.contains(layout).then_some(&mut self.parameters)))
    }

    pub fn load_optional(&mut self, layout: &Option<TensorLayout>) -> Result<Option<Tensor>> {
        layout.as_ref().map(|layout| self.load(layout)).transpose()
    }

    pub fn load_weight(&mut self, &LinearLayout { ref weight, transposed, .. }: &LinearLayout) -> Result<Weight> {
        let is_frozen = !self.trained.contains(weight);
        let Some(kind) = self.base.quantization_of(weight).filter(|_| is_frozen && !self.base.is_merged()) else {
            let values = self.load(weight)?;
            // Generation reads a weight fastest an output at a time.
            return Ok(if transposed && is_frozen {
                Weight::new(values.tr().contiguous(), false)
            } else {
                Weight::new(values, transposed)
            });
        };
        let (Blocks { codes, scales }, device) = (self.base.quantised(weight, kind)?, self.placement.device);
        let blocks = Quantised {
            codes: Tensor::from_slice(&codes).view([scales.len() as i64, -1]).to_device(device),
            table: Tensor::from_slice(&byte_values(kind)).view([256, -1]).to_device(device),
            // A scale is one of the stored values, so their type holds it exactly.
            scales: Tensor::from_slice(&scales)
                .unsqueeze(1)
                .to_kind(kind_of(self.base.tensors.get(weight)?.float))
                .to_device(device),
            shape: [0, 1].map(|dimension| weight.shape[dimension] as i64),
        };
        Ok(Weight::quantised(blocks, transposed))
    }
}
