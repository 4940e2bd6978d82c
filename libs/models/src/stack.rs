//! A stack of blocks over packed tokens: a decoder, or an encoder.

use std::rc::Rc;

use anyhow::Result;
use luthier_arch::{
    ModelConfig, Rope, StackLayout,
    random::{hash, hash_name},
};
use luthier_tensors::{
    ops::{self, DropoutKeys, Rotation, Segments},
    recompute,
};
use tch::{Device, Kind, Tensor};

use crate::{
    Cache, Input, Span,
    block::{Block, Surroundings},
    layers::{Norm, Pass},
    parameters::Loader,
    positions::Positions,
};

pub(crate) struct Stack {
    config: Rc<ModelConfig>,
    device: Device,
    embedding: Tensor,
    positions: Positions,
    /// Of `config.rope` and `config.window_rope`, with their amplitudes.
    frequencies: [Option<(Tensor, f64)>; 2],
    embedding_norm: Option<Norm>,
    pub blocks: Vec<Rc<Block>>,
    final_norm: Option<Norm>,
    kind: Kind,
}

/// `[tokens, width]`, and the pass that made it.
pub(crate) type Output = (Tensor, Rc<Pass>);

impl Stack {
    pub fn load(layout: &StackLayout, config: &ModelConfig, embedding: &Tensor, loader: &mut Loader) -> Result<Self> {
        let (config, device) = (Rc::new(config.clone()), loader.placement.device);
        let on_device = |rope: &Rope| (Tensor::from_slice(&rope.frequencies).to_device(device), rope.amplitude);
        let blocks = layout.blocks.iter().zip(&config.windows);
        Ok(Self {
            device,
            embedding: embedding.shallow_clone(),
            positions: Positions::new(&config, loader.load_optional(&layout.positions)?, device),
            frequencies: [&config.rope, &config.window_rope].map(|rope| rope.as_ref().map(on_device)),
            embedding_norm: layout.embedding_norm.as_ref().map(|norm| Norm::load(norm, loader)).transpose()?,
            blocks: blocks
                .map(|(block, &window)| Block::load(block, &config, window, loader).map(Rc::new))
                .collect::<Result<_>>()?,
            final_norm: layout.final_norm.as_ref().map(|norm| Norm::load(norm, loader)).transpose()?,
            kind: loader.placement.kind,
            config,
        })
    }

    /// An encoder reads the input's sources and gives every token. A decoder gives the input's outputs.
    pub fn forward(&self, input: &Input, source: Option<Output>, caches: &mut [&mut Cache]) -> Output {
        let spans = if self.config.causal { input.sequences } else { input.sources };
        let places = spans.iter().enumerate().flat_map(|(index, span)| {
            let start = caches.get(index).map_or(span.borrowed, |cache| cache.tokens());
            start as i64..(start + span.ids.len()) as i64
        });
        let (bias, positions) = (self.positions.bias(places.clone().max().unwrap_or(0) + 1), self.on_device(places));
        let (source, source_pass) = source.unzip();
        let pass = Rc::new(Pass { source: source_pass, ..self.pass(input, spans, &positions) });
        caches.iter_mut().for_each(|cache| cache.layers.resize_with(self.blocks.len(), Default::default));

        let mut hidden = self.embed(input, spans, &positions, &pass);
        for (layer, block) in self.blocks.iter().enumerate() {
            let (bias, source) = (bias.as_ref(), source.as_ref());
            hidden = if input.training.is_some_and(|training| training.recompute) {
                let (block, pass) = (block.clone(), pass.clone());
                recompute([Some(&hidden), bias, source], move |[hidden, bias, source]| {
                    block.forward(hidden.expect("given"), Surroundings { pass: &pass, bias, source }, &mut [])
                })
            } else {
                let mut caches: Vec<_> = caches.iter_mut().map(|cache| &mut cache.layers[layer]).collect();
                block.forward(&hidden, Surroundings { pass: &pass, bias, source }, &mut caches)
            };
        }
        if self.config.causal && !input.outputs.iter().copied().eq(0..hidden.size()[0]) {
            hidden = hidden.index_select(0, &self.on_device(input.outputs.iter().copied()));
        }
        let normed = self.final_norm.as_ref().map_or_else(|| hidden.to_kind(self.kind), |norm| norm.forward(&hidden));
        (normed, pass)
    }

    fn on_device<T: tch::kind::Element>(&self, values: impl Iterator<Item = T>) -> Tensor {
        Tensor::from_slice(&values.collect::<Vec<_>>()).to_device(self.device)
    }

    fn embed(&self, input: &Input, spans: &[Span], positions: &Tensor, pass: &Pass) -> Tensor {
        let ModelConfig { width, embedding_scale, padding, .. } = *self.config;
        let tokens = self.on_device(spans.iter().flat_map(|span| span.ids).map(|&id| i64::from(id)));
        let mut hidden = Tensor::embedding(&self.embedding, &tokens, padding.map_or(-1, |id| id as i64), false, false)
            .to_kind(Kind::Float);
        if embedding_scale != 1.0 {
            hidden *= embedding_scale;
        }
        if let Some((training, keys)) =
            input.training.filter(|training| training.noise > 0.0).zip(pass.dropout_keys.as_ref())
        {
            let bound =
                |span: &Span| (training.noise / (((span.borrowed + span.ids.len()) * width) as f64).sqrt()) as f32;
            let bounds = self.on_device(spans.iter().flat_map(|span| std::iter::repeat_n(bound(span), span.ids.len())));
            hidden += ops::noise(width as i64, keys, hash_name("noise") as u32) * bounds.unsqueeze(1);
        }
        let placed = self.positions.add_to(hidden, positions);
        let normed = self.embedding_norm.iter().fold(placed, |placed, norm| norm.forward_as(&placed, Kind::Float));
        pass.dropped(normed, pass.rates.embedding, hash_name("embedding") as u32)
    }

    fn pass(&self, input: &Input, spans: &[Span], positions: &Tensor) -> Pass {
        let segments = Segments::new(spans.iter().map(|span| span.ids.len()));
        let dropout_keys = input.training.map(|_| {
            let keys =
                spans.iter().flat_map(|span| (0..span.ids.len() as u64).map(|place| hash(&[span.seed, place]) as u32));
            DropoutKeys::new(keys.collect(), self.device)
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
        let rates = input.training.map(|training| training.dropout).unwrap_or_default();
        Pass {
            segments,
            borrowed,
            rotation,
            window_rotation,
            adapter: input.adapter.cloned(),
            dropout_keys,
            rates,
            source: None,
        }
    }
}
