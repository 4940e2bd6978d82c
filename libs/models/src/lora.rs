//! A LoRA adapter. It stands apart from the model, so that many can share one.

use std::collections::HashMap;

use anyhow::Result;
use luthier_arch::Layout;
use luthier_tensors::random::{hash, hash_name, uniform};
use luthier_weights::{Adapter, AdapterConfig};
use tch::Tensor;

use crate::{Parameter, Placement, parameters::Loader};

pub struct Lora {
    /// A and B, by the module that they adapt.
    pub(crate) matrices: HashMap<String, [Tensor; 2]>,
    pub(crate) scale: f64,
    pub(crate) dropout: f64,
}

impl Lora {
    /// A new adapter that changes nothing yet, started as PEFT starts one, and its parameters.
    pub fn new(
        config: &AdapterConfig,
        layout: &Layout,
        placement: Placement,
        seed: u64,
    ) -> Result<(Self, Vec<Parameter>)> {
        let (mut matrices, mut parameters) = (HashMap::new(), Vec::new());
        for (linear, [a, b]) in config.layers(layout)? {
            let (key, bound) = (hash(&[seed, hash_name(&a.name)]), (linear.inputs as f64).sqrt().recip());
            let values: Vec<_> =
                (0..a.elements() as u64).map(|index| ((2.0 * uniform(&[key, index]) - 1.0) * bound) as f32).collect();
            let start_a = Tensor::from_slice(&values).view([config.rank as i64, -1]).detach_copy();
            let start_b = Tensor::zeros([linear.outputs as i64, config.rank as i64], tch::kind::FLOAT_CPU);
            let pair = [Parameter::new(&a, &start_a, placement.device), Parameter::new(&b, &start_b, placement.device)];
            matrices.insert(linear.module.clone(), pair.each_ref().map(|parameter| parameter.tensor.shallow_clone()));
            parameters.extend(pair);
        }
        Ok((Self { matrices, scale: config.scale(), dropout: config.dropout }, parameters))
    }

    /// A stored adapter, frozen.
    pub fn load(adapter: &Adapter, layout: &Layout, placement: Placement) -> Result<Self> {
        let mut loader = Loader { files: &adapter.tensors, placement, trained: None };
        let layers = adapter.config.layers(layout)?.into_iter();
        let matrices = layers.map(|(linear, [a, b])| Ok((linear.module.clone(), [loader.load(&a)?, loader.load(&b)?])));
        Ok(Self { matrices: matrices.collect::<Result<_>>()?, scale: adapter.config.scale(), dropout: 0.0 })
    }
}
