//! The decoder of every family.

use std::rc::Rc;

use anyhow::Result;
use luthier_arch::{DecoderConfig, Rope, TensorLayout};
use luthier_tensors::{
    ops::{self, DropoutKeys, Head, Rotation, Segments, Weight},
    random::{hash, hash_name},
    recompute,
};
use luthier_weights::BaseModel;
use tch::{Kind, Tensor};

use crate::{
    Cache, Lora, Parameter, Placement,
    block::Block,
    layers::{Norm, Pass},
    parameters::Loader,
};

pub struct Decoder {
    pub config: Rc<DecoderConfig>,
    pub placement: Placement,
    /// It gives tokens, or a task's outputs.
    pub head: Head,
    embedding: Tensor,
    positions: Option<Tensor>,
    /// Of `config.rope` and `config.window_rope`, with their amplitudes.
    frequencies: [Option<(Tensor, f64)>; 2],
    blocks: Vec<Rc<Block>>,
    final_norm: Norm,
}

/// Sequences to run side by side, with no padding.
pub struct Input<'a> {
    pub sequences: &'a [Span<'a>],
    /// Which of the packed tokens need an output.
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
}

impl Decoder {
    /// The model, and its `trained` tensors as parameters.
    pub fn load(base: &BaseModel, placement: Placement, trained: &[TensorLayout]) -> Result<(Self, Vec<Parameter>)> {
        let (config, layout) = (Rc::new(base.config.clone()), &base.layout);
        let mut loader = Loader { base, placement, trained, parameters: Vec::new() };
        let embedding = loader.load(&layout.embedding)?;
        let on_device =
            |rope: &Rope| (Tensor::from_slice(&rope.frequencies).to_device(placement.device), rope.amplitude);
        let blocks = layout.blocks.iter().zip(&config.windows);
        let decoder = Self {
            placement,
            positions: loader.load_optional(&layout.positions)?,
            frequencies: [&config.rope, &config.window_rope].map(|rope| rope.as_ref().map(on_device)),
            blocks: blocks
                .map(|(block, &window)| Block::load(block, &config, window, &mut loader).map(Rc::new))
                .collect::<Result<_>>()?,
            final_norm: Norm::load(&layout.final_norm, &mut loader)?,
            head: Head {
                weight: loader.load_optional(&layout.head)?.unwrap_or_else(|| embedding.shallow_clone()),
                cap: config.logit_cap,
            },
            embedding,
            config,
        };
        Ok((decoder, loader.parameters))
    }

    pub(crate) fn weight_of(&self, module: &str) -> &Weight {
        let mut linears = self.blocks.iter().flat_map(|block| block.linears());
        &linears.find(|linear| linear.module == module).expect("a layer of this model").weight
    }

    /// What the head reads, as `[outputs, width]`. `caches` is empty, or has one for each sequence to continue.
    pub fn forward(&self, input: &Input, caches: &mut [&mut Cache]) -> Tensor {
        let positions = self.on_device(input.sequences.iter().enumerate().flat_map(|(index, span)| {
            let start = caches.get(index).map_or(span.borrowed, |cache| cache.tokens());
            start as i64..(start + span.ids.len()) as i64
        }));
        let pass = Rc::new(self.pass(input, &positions));
        caches.iter_mut().for_each(|cache| cache.layers.resize_with(self.blocks.len(), Default::default));

        let mut hidden = self.embed(input, &positions, &pass);
        for (layer, block) in self.blocks.iter().enumerate() {
            hidden = if input.training.is_some_and(|training| training.recompute) {
                let (block, pass) = (block.clone(), pass.clone());
                recompute(&hidden, move |hidden| block.forward(hidden, &pass, Vec::new()))
            } else {
                block.forward(&hidden, &pass, caches.iter_mut().map(|cache| &mut cache.layers[layer]).collect())
            };
        }
        self.final_norm.forward(&hidden.index_select(0, &self.on_device(input.outputs.iter().copied())))
    }

    fn on_device<T: tch::kind::Element>(&self, values: impl Iterator<Item = T>) -> Tensor {
        Tensor::from_slice(&values.collect::<Vec<_>>()).to_device(self.placement.device)
    }

    fn embed(&self, input: &Input, positions: &Tensor, pass: &Pass) -> Tensor {
        let look_up =
            |table: &Tensor, rows: &Tensor| Tensor::embedding(table, rows, -1, false, false).to_kind(Kind::Float);
        let (tokens, width) =
            (input.sequences.iter().flat_map(|span| span.ids).map(|&id| i64::from(id)), self.config.width);
        let mut hidden = look_up(&self.embedding, &self.on_device(tokens));
        if self.config.family.is_gemma() {
            hidden *= (width as f64).sqrt();
        }
        if let Some((training, keys)) =
            input.training.filter(|training| training.noise > 0.0).zip(pass.dropout_keys.as_ref())
        {
            let bound =
                |span: &Span| (training.noise / (((span.borrowed + span.ids.len()) * width) as f64).sqrt()) as f32;
            let bounds = self
                .on_device(input.sequences.iter().flat_map(|span| std::iter::repeat_n(bound(span), span.ids.len())));
            hidden += ops::noise(width as i64, keys, hash_name("noise") as u32) * bounds.unsqueeze(1);
        }
        self.positions.iter().fold(hidden, |hidden, table| hidden + look_up(table, positions))
    }

    fn pass(&self, input: &Input, positions: &Tensor) -> Pass {
        let (spans, segments) = (input.sequences, Segments::new(input.sequences.iter().map(|span| span.ids.len())));
        let dropout_keys = input.training.map(|_| {
            let keys =
                spans.iter().flat_map(|span| (0..span.ids.len() as u64).map(|place| hash(&[span.seed, place]) as u32));
            DropoutKeys::new(keys.collect(), self.placement.device)
        });
        let borrowed = spans.iter().any(|span| span.borrowed > 0).then(|| {
            let (mut keys, mut before) = (Vec::new(), 0);
            for (span, own) in spans.iter().zip(segments.ranges()) {
                let start = std::mem::replace(&mut before, keys.len());
                keys.extend_from_within(start..start + span.borrowed);
                keys.extend(own.map(|token| token as i64));
            }
            (Segments::new(spans.iter().map(|span| span.borrowed + span.ids.len())), self.on_device(keys.into_iter()))
        });
        let [rotation, window_rotation] = self.frequencies.each_ref().map(|rope| {
            rope.as_ref().map(|(frequencies, amplitude)| Rotation::new(positions, frequencies, *amplitude))
        });
        Pass { segments, borrowed, rotation, window_rotation, adapter: input.adapter.cloned(), dropout_keys }
    }
}
