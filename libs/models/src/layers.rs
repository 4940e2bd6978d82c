//! Linear layers and norms.

use std::rc::Rc;

use anyhow::Result;
use luthier_arch::{LinearLayout, NormLayout};
use luthier_tensors::{
    ops::{self, DropoutKeys, LowRank, Rotation, Segments},
    random::hash_name,
};
use tch::{Kind, Tensor};

use crate::{Lora, parameters::Loader};

/// What every layer of one forward pass shares.
pub(crate) struct Pass {
    pub segments: Segments,
    pub rotation: Option<Rotation>,
    pub adapter: Option<Rc<Lora>>,
    /// Present in training only.
    pub dropout_keys: Option<DropoutKeys>,
}

pub(crate) struct Linear {
    module: String,
    weight: Tensor,
    /// `weight` is `[inputs, outputs]`.
    transposed: bool,
    bias: Option<Tensor>,
}

impl Linear {
    pub fn load(layout: &LinearLayout, loader: &mut Loader) -> Result<Self> {
        let (mut weight, mut transposed) = (loader.load(&layout.weight)?, layout.transposed);
        if transposed && !weight.requires_grad() {
            // Generation reads a weight fastest an output at a time.
            (weight, transposed) = (weight.tr().contiguous(), false);
        }
        Ok(Self { module: layout.module.clone(), weight, transposed, bias: loader.load_optional(&layout.bias)? })
    }

    pub fn forward(&self, input: &Tensor, pass: &Pass) -> Tensor {
        self.add_to(None, input, pass)
    }

    /// `residual + self(input)`
    pub fn add_to(&self, residual: Option<&Tensor>, input: &Tensor, pass: &Pass) -> Tensor {
        let lora = pass.adapter.as_deref().and_then(|lora| Some((lora, lora.matrices.get(&self.module)?)));
        let dropped = lora.zip(pass.dropout_keys.as_ref()).filter(|((lora, _), _)| lora.dropout > 0.0);
        let dropped =
            dropped.map(|((lora, _), keys)| ops::dropout(input, lora.dropout, keys, hash_name(&self.module) as u32));
        let adapter = lora.map(|(lora, [a, b])| LowRank { a, b, scale: lora.scale, input: dropped.as_ref() });
        let flipped = self.transposed.then(|| self.weight.tr());
        ops::Linear { weight: flipped.as_ref().unwrap_or(&self.weight), bias: self.bias.as_ref(), adapter, residual }
            .apply(input)
    }
}

/// A layer norm where it has a bias, else an RMS norm. Its result has the model's arithmetic type.
pub(crate) struct Norm {
    weight: Tensor,
    bias: Option<Tensor>,
    epsilon: f64,
    kind: Kind,
}

impl Norm {
    pub fn load(layout: &NormLayout, epsilon: f64, loader: &mut Loader) -> Result<Self> {
        Ok(Self {
            weight: loader.load(&layout.weight)?,
            bias: loader.load_optional(&layout.bias)?,
            epsilon,
            kind: loader.placement.kind,
        })
    }

    pub fn forward(&self, input: &Tensor) -> Tensor {
        match &self.bias {
            Some(bias) => input
                .layer_norm(self.weight.size(), Some(&self.weight), Some(bias), self.epsilon, false)
                .to_kind(self.kind),
            None => ops::rms_norm(input, &self.weight, self.epsilon, self.kind),
        }
    }
}
