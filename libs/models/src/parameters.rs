//! Stored tensors on a device, frozen or trained.

use anyhow::Result;
use luthier_arch::TensorLayout;
use luthier_tensors::tensor_filled_by;
use luthier_weights::{FloatType, TensorFiles};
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

impl Parameter {
    pub(crate) fn new(layout: &TensorLayout, values: &Tensor, device: Device) -> Self {
        Self { layout: layout.clone(), tensor: values.to_device(device).to_kind(Kind::Float).set_requires_grad(true) }
    }
}

/// On the CPU, in its stored type.
pub fn read_tensor(files: &TensorFiles, layout: &TensorLayout) -> Result<Tensor> {
    let stored = files.get(layout)?;
    let kind = match stored.float {
        FloatType::Fp32 => Kind::Float,
        FloatType::Bf16 => Kind::BFloat16,
        FloatType::Fp16 => Kind::Half,
    };
    tensor_filled_by(&layout.shape, kind, |bytes| stored.read_into(0, bytes))
}

pub(crate) struct Loader<'a> {
    pub files: &'a TensorFiles,
    pub placement: Placement,
    /// Collects the tensors where they are to be trained.
    pub trained: Option<Vec<Parameter>>,
}

impl Loader<'_> {
    pub fn load(&mut self, layout: &TensorLayout) -> Result<Tensor> {
        let (values, Placement { device, kind }) = (read_tensor(self.files, layout)?, self.placement);
        let Some(trained) = &mut self.trained else {
            // Norms and biases are applied in fp32.
            return Ok(values.to_device(device).to_kind(if layout.shape.len() == 1 { Kind::Float } else { kind }));
        };
        let parameter = Parameter::new(layout, &values, device);
        let tensor = parameter.tensor.shallow_clone();
        trained.push(parameter);
        Ok(tensor)
    }

    pub fn load_optional(&mut self, layout: &Option<TensorLayout>) -> Result<Option<Tensor>> {
        layout.as_ref().map(|layout| self.load(layout)).transpose()
    }
}
