//! The decoder of Llama, Mistral, Qwen2, Qwen3 and GPT-2.

use std::rc::Rc;

use anyhow::Result;
use luthier_arch::DecoderConfig;
use luthier_tensors::{
    ops::{DropoutKeys, Rotation, Segments},
    random::hash,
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
    pub config: DecoderConfig,
    placement: Placement,
    embedding: Tensor,
    positions: Option<Tensor>,
    frequencies: Option<Tensor>,
    blocks: Vec<Rc<Block>>,
    final_norm: Norm,
    head: Option<Tensor>,
}

/// Sequences to run side by side, with no padding.
pub struct Input<'a> {
    pub sequences: &'a [&'a [u32]],
    /// Which of the packed tokens need an output.
    pub outputs: &'a [i64],
    pub adapter: Option<&'a Rc<Lora>>,
    pub training: Option<Training<'a>>,
}

pub struct Training<'a> {
    /// One for each sequence. Its dropout masks follow from that alone, however it is packed.
    pub dropout_seeds: &'a [u64],
    pub recompute: bool,
}

impl Decoder {
    /// The model, and its parameters if it is `trained`.
    pub fn load(base: &BaseModel, placement: Placement, trained: bool) -> Result<(Self, Vec<Parameter>)> {
        let BaseModel { config, layout, tensors, .. } = base;
        let mut loader = Loader { files: tensors, placement, trained: trained.then(Vec::new) };
        let blocks = layout.blocks.iter().zip(&config.windows);
        let decoder = Self {
            config: config.clone(),
            placement,
            embedding: loader.load(&layout.embedding)?,
            positions: loader.load_optional(&layout.positions)?,
            frequencies: config
                .rope
                .as_ref()
                .map(|rope| Tensor::from_slice(&rope.frequencies).to_device(placement.device)),
            blocks: blocks
                .map(|(block, &window)| Block::load(block, config, window, &mut loader).map(Rc::new))
                .collect::<Result<_>>()?,
            final_norm: Norm::load(&layout.final_norm, config.norm_epsilon, &mut loader)?,
            head: loader.load_optional(&layout.head)?,
        };
        Ok((decoder, loader.trained.unwrap_or_default()))
    }

    /// `[vocabulary, width]`
    pub fn head(&self) -> &Tensor {
        self.head.as_ref().unwrap_or(&self.embedding)
    }

    /// What the head reads, as `[outputs, width]`. `caches` is empty, or has one for each sequence to continue.
    pub fn forward(&self, input: &Input, caches: &mut [&mut Cache]) -> Tensor {
        let on_device = |values: &[i64]| Tensor::from_slice(values).to_device(self.placement.device);
        let tokens: Vec<_> = input.sequences.iter().copied().flatten().map(|&id| i64::from(id)).collect();
        let positions = input.sequences.iter().enumerate().flat_map(|(index, sequence)| {
            let start = caches.get(index).map_or(0, |cache| cache.tokens());
            start as i64..(start + sequence.len()) as i64
        });
        let positions = on_device(&positions.collect::<Vec<_>>());
        let pass = Rc::new(self.pass(input, &positions));
        caches.iter_mut().for_each(|cache| cache.layers.resize_with(self.blocks.len(), Default::default));

        let look_up =
            |table: &Tensor, rows: &Tensor| Tensor::embedding(table, rows, -1, false, false).to_kind(Kind::Float);
        let mut hidden = look_up(&self.embedding, &on_device(&tokens));
        if let Some(table) = &self.positions {
            hidden += look_up(table, &positions);
        }
        for (layer, block) in self.blocks.iter().enumerate() {
            hidden = if input.training.as_ref().is_some_and(|training| training.recompute) {
                let (block, pass) = (block.clone(), pass.clone());
                recompute(&hidden, move |hidden| block.forward(hidden, &pass, Vec::new()))
            } else {
                block.forward(&hidden, &pass, caches.iter_mut().map(|cache| &mut cache.layers[layer]).collect())
            };
        }
        self.final_norm.forward(&hidden.index_select(0, &on_device(input.outputs)))
    }

    fn pass(&self, input: &Input, positions: &Tensor) -> Pass {
        let dropout_keys = input.training.as_ref().map(|training| {
            let sequences = input.sequences.iter().zip(training.dropout_seeds);
            let keys = sequences
                .flat_map(|(sequence, &seed)| (0..sequence.len() as u64).map(move |place| hash(&[seed, place]) as u32));
            DropoutKeys::new(keys.collect(), self.placement.device)
        });
        let rope = self.config.rope.as_ref().zip(self.frequencies.as_ref());
        Pass {
            segments: Segments::new(input.sequences.iter().map(|sequence| sequence.len())),
            rotation: rope.map(|(rope, frequencies)| Rotation::new(positions, frequencies, rope.amplitude)),
            adapter: input.adapter.cloned(),
            dropout_keys,
        }
    }
}
