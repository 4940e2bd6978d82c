//! A LoRA adapter. It stands apart from the model, so that many can share one.

use std::{cell::RefCell, collections::HashMap};

use anyhow::Result;
use luthier_arch::{
    TensorLayout,
    random::{hash, hash_name, uniform},
};
use luthier_tensors::ops::Weight;
use luthier_weights::{Adapter, AdapterConfig, LoraLayer};
use tch::{Kind, Tensor};

use crate::{Network, Parameter, read_tensor};

pub struct Lora {
    /// By the module that each adapts.
    pub(crate) layers: HashMap<String, Adapted>,
    pub(crate) scale: f64,
    pub(crate) dropout: f64,
}

pub(crate) struct Adapted {
    pub a: Tensor,
    pub b: Tensor,
    /// DoRA's: the length that each output's weights are to have.
    lengths: Option<Tensor>,
    /// The lengths that they have, until A or B changes.
    norms: RefCell<Option<Tensor>>,
}

impl Lora {
    /// A stored adapter, frozen.
    pub fn load(adapter: &Adapter, network: &Network) -> Result<Self> {
        Self::build(&adapter.config, &adapter.layers, |tensor, _| {
            Ok(network.placement.hold(tensor, &read_tensor(&adapter.tensors, tensor)?, None))
        })
    }

    /// An adapter to train, whose tensors join `parameters`. Without `start` it changes nothing yet, as in PEFT.
    pub fn trained(
        (config, layers): (&AdapterConfig, &[LoraLayer]),
        start: Option<&Adapter>,
        network: &Network,
        seed: u64,
        parameters: &mut Vec<Parameter>,
    ) -> Result<Self> {
        Self::build(config, layers, |tensor, LoraLayer { linear, a, b, .. }| {
            let values = match start {
                Some(start) => read_tensor(&start.tensors, tensor)?,
                None if tensor == a => {
                    let (key, bound) = (hash(&[seed, hash_name(&a.name)]), (linear.inputs as f64).sqrt().recip());
                    let values =
                        (0..a.elements() as u64).map(|index| ((2.0 * uniform(&[key, index]) - 1.0) * bound) as f32);
                    Tensor::from_slice(&values.collect::<Vec<_>>()).view([config.rank as i64, -1]).detach_copy()
                }
                None if tensor == b => Tensor::zeros([linear.outputs as i64, config.rank as i64], tch::kind::FLOAT_CPU),
                None => squares(&network.weight_of(&linear.module).values(Kind::Float)).sqrt(),
            };
            Ok(network.placement.hold(tensor, &values, Some(parameters)))
        })
    }

    fn build(
        config: &AdapterConfig,
        layers: &[LoraLayer],
        mut tensor: impl FnMut(&TensorLayout, &LoraLayer) -> Result<Tensor>,
    ) -> Result<Self> {
        let adapted = |layer: &LoraLayer| {
            let (a, b) = (tensor(&layer.a, layer)?, tensor(&layer.b, layer)?);
            let lengths = layer.lengths.as_ref().map(|lengths| tensor(lengths, layer)).transpose()?;
            Ok((layer.linear.module.clone(), Adapted { a, b, lengths, norms: RefCell::default() }))
        };
        Ok(Self {
            layers: layers.iter().map(adapted).collect::<Result<_>>()?,
            scale: config.scale(),
            dropout: config.dropout,
        })
    }

    /// Must follow any change to its tensors.
    pub fn forget_norms(&self) {
        self.layers.values().for_each(|layer| drop(layer.norms.take()));
    }
}

impl Adapted {
    /// With DoRA, the factor on each output. The norm carries no gradient.
    pub fn gains(&self, weight: &Weight, scale: f64) -> Option<Tensor> {
        // |W + sBA|² a row at a time, without forming that matrix.
        let norms = || {
            let (weight, a, b) =
                (weight.values(Kind::Float), self.a.to_kind(Kind::Float), self.b.to_kind(Kind::Float) * scale);
            let rest = (weight.matmul(&a.tr()) * 2.0 + b.matmul(&a.matmul(&a.tr()))) * b;
            (squares(&weight) + rest.sum_dim_intlist(1, false, None)).clamp_min(f64::from(f32::MIN_POSITIVE)).sqrt()
        };
        Some(self.lengths.as_ref()? / &*self.norms.borrow_mut().get_or_insert_with(|| tch::no_grad(norms)))
    }
}

fn squares(rows: &Tensor) -> Tensor {
    rows.norm_scalaropt_dim(2, [1], false).square()
}
