//! Linear layers and norms.

use std::rc::Rc;

use anyhow::Result;
use luthier_arch::{DropoutRates, LinearLayout, NormLayout, random::hash_name};
use luthier_tensors::ops::{self, Dropout, DropoutKeys, LowRank, Rotation, Segments, Weight};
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
    pub rates: DropoutRates,
    /// The encoder's pass.
    pub source: Option<Rc<Pass>>,
}

impl Pass {
    pub fn dropout(&self, rate: f64, site: u32) -> Option<Dropout<'_>> {
        self.dropout_keys.as_ref().filter(|_| rate > 0.0).map(|keys| Dropout { rate, keys, site })
    }

    pub fn dropped(&self, input: Tensor, rate: f64, site: u32) -> Tensor {
        self.dropout(rate, site).map(|dropout| dropout.apply(&input, None)).unwrap_or(input)
    }
}

/// Where, round a linear layer, dropout acts.
pub(crate) enum Site {
    Adapter,
    Input,
    Output,
}

pub(crate) struct Linear {
    pub module: String,
    name_hash: u64,
    pub weight: Weight,
    bias: Option<Tensor>,
}

impl Linear {
    pub fn site(&self, site: Site) -> u32 {
        self.name_hash.rotate_right(21 * site as u32) as u32
    }

    pub fn load(layout: &LinearLayout, loader: &mut Loader) -> Result<Self> {
        Ok(Self {
            module: layout.module.clone(),
            name_hash: hash_name(&layout.module),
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
        let dropped = pass.dropout(lora.dropout, self.site(Site::Adapter)).map(|dropout| dropout.apply(input, None));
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
    pub kind: Kind,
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
        self.forward_as(input, self.kind)
    }

    pub fn forward_as(&self, input: &Tensor, kind: Kind) -> Tensor {
        let gain = if self.is_offset { &(&self.weight + 1.0) } else { &self.weight };
        ops::Norm { gain, bias: self.bias.as_ref(), epsilon: self.epsilon, kind }.apply(input)
    }
}
