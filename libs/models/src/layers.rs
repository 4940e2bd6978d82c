//! Linear layers and norms.

use std::rc::Rc;

use anyhow::Result;
use luthier_arch::{LinearLayout, NormLayout};
use luthier_tensors::{
    ops::{self, DropoutKeys, LowRank, Rotation, Segments, Weight},
    random::hash_name,
};
use tch::{Kind, Tensor};

use crate::{Lora, parameters::Loader};

/// What every layer of one forward pass shares.
pub(crate) struct Pass {
    pub segments: Segments,
    /// Where sequences borrow their start: each one's keys, and which token each key is.
    pub borrowed: Option<(Segments, Tensor)>,
    pub rotation: Option<Rotation>,
    /// For the layers with a window, where they have their own.
    pub window_rotation: Option<Rotation>,
    pub adapter: Option<Rc<Lora>>,
    /// Present in training only.
    pub dropout_keys: Option<DropoutKeys>,
}

pub(crate) struct Linear {
    pub module: String,
    pub weight: Weight,
    bias: Option<Tensor>,
}

impl Linear {
    pub fn load(layout: &LinearLayout, loader: &mut Loader) -> Result<Self> {
        Ok(Self {
            module: layout.module.clone(),
            weight: loader.load_weight(layout)?,
            bias: loader.load_optional(&layout.bias)?,
        })
    }

    pub fn forward(&self, input: &Tensor, pass: &Pass) -> Tensor {
        self.add_to(None, input, pass)
    }

    /// `residual + self(input)`
    pub fn add_to(&self, residual: Option<&Tensor>, input: &Tensor, pass: &Pass) -> Tensor {
        let bare = ops::Linear { weight: &self.weight, bias: None, adapter: None, residual: None };
        let whole = ops::Linear { bias: self.bias.as_ref(), residual, ..bare };
        let Some((lora, layer)) = pass.adapter.as_deref().and_then(|lora| Some((lora, lora.layers.get(&self.module)?)))
        else {
            return whole.apply(input);
        };
        let keys = pass.dropout_keys.as_ref().filter(|_| lora.dropout > 0.0);
        let dropped = keys.map(|keys| ops::dropout(input, lora.dropout, keys, hash_name(&self.module) as u32));
        let adapter = LowRank { a: &layer.a, b: &layer.b, scale: lora.scale, input: None };
        let Some(gains) = layer.gains(&self.weight, lora.scale) else {
            return ops::Linear { adapter: Some(LowRank { input: dropped.as_ref(), ..adapter }), ..whole }.apply(input);
        };
        // As in PEFT, what dropout takes from the adapted weight passes through the plain one.
        let scaled = ops::Linear { adapter: Some(adapter), ..bare }.apply(dropped.as_ref().unwrap_or(input)) * gains;
        let rest = dropped.map(|dropped| bare.apply(&(input - dropped)));
        let sum =
            [rest.as_ref(), self.bias.as_ref(), residual].into_iter().flatten().fold(scaled, |sum, term| sum + term);
        sum.to_kind(residual.unwrap_or(input).kind())
    }
}

/// A layer norm where it has a bias, else an RMS norm. Its result has the model's arithmetic type.
pub(crate) struct Norm {
    weight: Tensor,
    bias: Option<Tensor>,
    /// The weight is the gain less one.
    is_offset: bool,
    epsilon: f64,
    kind: Kind,
}

impl Norm {
    pub fn load(layout: &NormLayout, loader: &mut Loader) -> Result<Self> {
        Ok(Self {
            weight: loader.load(&layout.weight)?,
            bias: loader.load_optional(&layout.bias)?,
            is_offset: loader.base.config.family.is_gemma(),
            epsilon: loader.base.config.norm_epsilon,
            kind: loader.placement.kind,
        })
    }

    pub fn forward(&self, input: &Tensor) -> Tensor {
        match &self.bias {
            Some(bias) => input
                .layer_norm(self.weight.size(), Some(&self.weight), Some(bias), self.epsilon, false)
                .to_kind(self.kind),
            None if self.is_offset => ops::rms_norm(input, &(&self.weight + 1.0), self.epsilon, self.kind),
            None => ops::rms_norm(input, &self.weight, self.epsilon, self.kind),
        }
    }
}
