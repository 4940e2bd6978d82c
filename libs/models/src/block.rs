//! One decoder block: attention, then an MLP, each added to the fp32 residual stream.

use std::rc::Rc;

use anyhow::Result;
use luthier_arch::{Activation, BlockLayout, DecoderConfig, Expansion, NormLayout, Projections};
use luthier_tensors::ops::{self, Attention, Segments};
use tch::Tensor;

use crate::{
    cache::LayerCache,
    layers::{Linear, Norm, Pass},
    parameters::Loader,
};

pub(crate) struct Block {
    config: Rc<DecoderConfig>,
    window: Option<usize>,
    attention_norm: Norm,
    projections: Projections<Linear>,
    query_key_norms: Option<[Norm; 2]>,
    attention_output: Linear,
    mlp_norm: Norm,
    expansion: Expansion<Linear>,
    down: Linear,
    output_norms: Option<[Norm; 2]>,
}

impl Block {
    pub fn load(
        layout: &BlockLayout,
        config: &Rc<DecoderConfig>,
        window: Option<usize>,
        loader: &mut Loader,
    ) -> Result<Self> {
        let norms = |pair: &Option<[NormLayout; 2]>, loader: &mut Loader| {
            pair.as_ref()
                .map(|[first, second]| anyhow::Ok([Norm::load(first, loader)?, Norm::load(second, loader)?]))
                .transpose()
        };
        Ok(Self {
            config: config.clone(),
            window,
            attention_norm: Norm::load(&layout.attention_norm, loader)?,
            projections: layout.projections.try_map(|linear| Linear::load(linear, loader))?,
            query_key_norms: norms(&layout.query_key_norms, loader)?,
            attention_output: Linear::load(&layout.attention_output, loader)?,
            mlp_norm: Norm::load(&layout.mlp_norm, loader)?,
            expansion: layout.expansion.try_map(|linear| Linear::load(linear, loader))?,
            down: Linear::load(&layout.down, loader)?,
            output_norms: norms(&layout.output_norms, loader)?,
        })
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.projections.all().iter().chain(self.expansion.all()).chain([&self.attention_output, &self.down])
    }

    /// `input` is `[tokens, width]`. `caches` is empty, or has one for each sequence.
    pub fn forward(&self, input: &Tensor, pass: &Pass, caches: Vec<&mut LayerCache>) -> Tensor {
        let add = |half: usize, residual: &Tensor, layer: &Linear, inner: &Tensor| match &self.output_norms {
            Some(norms) => residual + norms[half].forward(&layer.forward(inner, pass)),
            None => layer.add_to(Some(residual), inner, pass),
        };
        let attended = self.attend(&self.attention_norm.forward(input), pass, caches);
        let hidden = add(0, input, &self.attention_output, &attended);
        let mlp_input = self.mlp_norm.forward(if self.config.parallel_residual { input } else { &hidden });
        add(1, &hidden, &self.down, &self.expand(&mlp_input, pass))
    }

    fn expand(&self, input: &Tensor, pass: &Pass) -> Tensor {
        let activate = |input: &Tensor| match self.config.activation {
            Activation::Silu => input.silu(),
            Activation::Gelu => input.gelu("none"),
            Activation::GeluTanh => input.gelu("tanh"),
            Activation::Relu => input.relu(),
        };
        let [gate, up] = match &self.expansion {
            Expansion::Plain(up) => return activate(&up.forward(input, pass)),
            Expansion::JointGated(joint) => joint.forward(input, pass).chunk(2, -1).try_into().expect("two halves"),
            Expansion::Gated(both) => both.each_ref().map(|linear| linear.forward(input, pass)),
        };
        if self.config.activation == Activation::Silu { ops::swiglu(&gate, &up) } else { activate(&gate) * up }
    }

    /// Queries, keys and values, each `[tokens, heads, head width]`.
    fn project(&self, input: &Tensor, pass: &Pass) -> [Tensor; 3] {
        let [heads, key_heads, width] =
            [self.config.heads, self.config.key_heads, self.config.head_width].map(|size| size as i64);
        let by_head = |linear: &Linear| linear.forward(input, pass).unflatten(-1, [-1, width]);
        let parts = match &self.projections {
            Projections::Joint(joint) => by_head(joint).split_with_sizes([heads, key_heads, key_heads], 1),
            Projections::JointByHead(joint) => by_head(joint).unflatten(1, [heads, 3]).unbind(2),
            Projections::Separate(separate) => separate.iter().map(by_head).collect(),
        };
        let [mut query, mut key, value] = parts.try_into().expect("three parts");
        if let Some([query_norm, key_norm]) = &self.query_key_norms {
            (query, key) = (query_norm.forward(&query), key_norm.forward(&key));
        }
        match self.window.and(pass.window_rotation.as_ref()).or(pass.rotation.as_ref()) {
            Some(rotation) => [rotation.apply(&query), rotation.apply(&key), value],
            None => [query, key, value],
        }
    }

    fn attend(&self, input: &Tensor, pass: &Pass, caches: Vec<&mut LayerCache>) -> Tensor {
        let ([query, key, value], segments) = (self.project(input, pass), &pass.segments);
        let (scale, cap) = (self.config.attention_scale, self.config.attention_cap);
        let attention =
            Attention { queries: segments, keys: segments, causal: true, window: self.window, scale, cap, bias: None };
        if let Some((keys, tokens)) = &pass.borrowed {
            return Attention { keys, ..attention }
                .apply(&query, &key.index_select(0, tokens), &value.index_select(0, tokens))
                .flatten(1, -1);
        } else if caches.is_empty() {
            return attention.apply(&query, &key, &value).flatten(1, -1);
        }
        let [queries, keys, values] = [query, key, value].map(|packed| segments.split(&packed));
        let one_sequence = |(index, cache): (usize, &mut LayerCache)| {
            let [key, value] = cache.extend([&keys[index], &values[index]], self.window);
            let [new, seen] = [&queries[index], &key].map(|rows| Segments::new([rows.size()[0] as usize]));
            Attention { queries: &new, keys: &seen, ..attention }.apply(&queries[index], &key, &value)
        };
        Tensor::cat(&caches.into_iter().enumerate().map(one_sequence).collect::<Vec<_>>(), 0).flatten(1, -1)
    }
}
