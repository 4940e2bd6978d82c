//! The model of every family: an embedding, perhaps an encoder, a decoder and a head.

use std::rc::Rc;

use anyhow::Result;
use luthier_arch::{DropoutRates, ModelConfig, TensorLayout, random::hash_name};
use luthier_tensors::ops::{Head, Weight};
use luthier_weights::BaseModel;
use tch::Tensor;

use crate::{
    Cache, Lora, Parameter, Placement,
    cache::LayerCache,
    parameters::Loader,
    stack::{Output, Stack},
};

pub struct Network {
    pub config: ModelConfig,
    pub placement: Placement,
    /// It gives tokens, or a task's outputs.
    pub head: Head,
    encoder: Option<Stack>,
    decoder: Stack,
}

/// Sequences to run side by side, with no padding.
#[derive(Clone, Copy, Default)]
pub struct Input<'a> {
    pub sequences: &'a [Span<'a>],
    /// For a model with an encoder, one for each sequence, unless their caches have them.
    pub sources: &'a [Span<'a>],
    /// Which of the packed tokens need an output. With an encoder, training needs all of them.
    pub outputs: &'a [i64],
    pub adapter: Option<&'a Rc<Lora>>,
    pub training: Option<Training>,
}

#[derive(Clone, Copy, Default)]
pub struct Span<'a> {
    pub ids: &'a [u32],
    /// They follow this many first tokens of the sequence before, which are not computed again.
    pub borrowed: usize,
    /// Its dropout masks and noise follow from this alone, however it is packed.
    pub seed: u64,
}

#[derive(Clone, Copy)]
pub struct Training {
    pub recompute: bool,
    /// NEFTune's alpha.
    pub noise: f64,
    pub dropout: DropoutRates,
}

impl Network {
    /// The model, and its `trained` tensors as parameters.
    pub fn load(base: &BaseModel, placement: Placement, trained: &[TensorLayout]) -> Result<(Self, Vec<Parameter>)> {
        let BaseModel { config, layout, .. } = base;
        let mut loader = Loader { base, placement, trained, parameters: Vec::new() };
        let embedding = loader.load(&layout.embedding)?;
        let encoder = layout.encoder.as_ref().zip(config.encoder.as_ref());
        let network = Self {
            config: config.clone(),
            placement,
            encoder: encoder
                .map(|(layout, config)| Stack::load(layout, config, &embedding, &mut loader))
                .transpose()?,
            decoder: Stack::load(&layout.decoder, config, &embedding, &mut loader)?,
            head: Head {
                weight: loader.load_optional(&layout.head)?.unwrap_or(embedding),
                bias: loader.load_optional(&layout.logit_bias)?,
                cap: config.logit_cap,
            },
        };
        Ok((network, loader.parameters))
    }

    pub(crate) fn weight_of(&self, module: &str) -> &Weight {
        let blocks = self.encoder.iter().chain([&self.decoder]).flat_map(|stack| &stack.blocks);
        &blocks
            .flat_map(|block| block.linears())
            .find(|linear| linear.module == module)
            .expect("a layer of this model")
            .weight
    }

    /// What the head reads, as `[outputs, width]`. `caches` is empty, or has one for each sequence to continue.
    pub fn forward(&self, input: &Input, caches: &mut [&mut Cache]) -> Tensor {
        let (hidden, _) = finished(self.decoder.forward(input, self.encode(input), caches));
        if self.config.output_scale == 1.0 { hidden } else { hidden * self.config.output_scale }
    }

    /// A cache for each of the input's sources, from which the decoder can begin.
    pub fn read_sources(&self, input: &Input) -> Vec<Cache> {
        let mut caches = vec![Cache::default(); input.sources.len()];
        let Some((source, pass)) = self.encode(input) else { return caches };
        for block in &self.decoder.blocks {
            let each = pass.segments.split(&Tensor::stack(&block.read_source(&source, &pass), 1));
            caches.iter_mut().zip(each).for_each(|(cache, own)| cache.layers.push(LayerCache::of_source(own)));
        }
        caches
    }

    fn encode(&self, input: &Input) -> Option<Output> {
        Some(finished(self.encoder.as_ref().filter(|_| !input.sources.is_empty())?.forward(input, None, &mut [])))
    }
}

fn finished((hidden, pass): Output) -> Output {
    (pass.dropped(hidden, pass.rates.output, hash_name("output") as u32), pass)
}
