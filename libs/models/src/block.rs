//! One decoder block: attention, then an MLP, each added to the fp32 residual stream.

use anyhow::Result;
use luthier_arch::{Activation, BlockLayout, DecoderConfig, Projections};
use luthier_tensors::ops::{self, Attention, Segments};
use tch::Tensor;

use crate::{
    cache::LayerCache,
    layers::{Linear, Norm, Pass},
    parameters::Loader,
};

pub(crate) struct Block {
    attention_norm: Norm,
    projections: Projections<Linear>,
    query_key_norms: Option<[Norm; 2]>,
    attention_output: Linear,
    head_width: i64,
    window: Option<usize>,
    mlp_norm: Norm,
    gate: Option<Linear>,
    up: Linear,
    down: Linear,
    activation: Activation,
}

impl Block {
    pub fn load(
        layout: &BlockLayout,
        config: &DecoderConfig,
        window: Option<usize>,
        loader: &mut Loader,
    ) -> Result<Self> {
        let norm = |layout, loader: &mut Loader| Norm::load(layout, config.norm_epsilon, loader);
        Ok(Self {
            attention_norm: norm(&layout.attention_norm, loader)?,
            projections: match &layout.projections {
                Projections::Joint(joint) => Projections::Joint(Linear::load(joint, loader)?),
                Projections::Separate([query, key, value]) => Projections::Separate([
                    Linear::load(query, loader)?,
                    Linear::load(key, loader)?,
                    Linear::load(value, loader)?,
                ]),
            },
            query_key_norms: match &layout.query_key_norms {
                Some([query, key]) => Some([norm(query, loader)?, norm(key, loader)?]),
                None => None,
            },
            attention_output: Linear::load(&layout.attention_output, loader)?,
            head_width: config.head_width as i64,
            window,
            mlp_norm: norm(&layout.mlp_norm, loader)?,
            gate: layout.gate.as_ref().map(|gate| Linear::load(gate, loader)).transpose()?,
            up: Linear::load(&layout.up, loader)?,
            down: Linear::load(&layout.down, loader)?,
            activation: config.activation,
        })
    }

    /// `hidden` is `[tokens, width]`. `caches` is empty, or has one for each sequence.
    pub fn forward(&self, hidden: &Tensor, pass: &Pass, caches: Vec<&mut LayerCache>) -> Tensor {
        let attended = self.attend(&self.attention_norm.forward(hidden), pass, caches);
        let hidden = self.attention_output.add_to(Some(hidden), &attended, pass);

        let input = self.mlp_norm.forward(&hidden);
        let up = self.up.forward(&input, pass);
        let inner = match (&self.gate, self.activation) {
            (Some(gate), Activation::Silu) => ops::swiglu(&gate.forward(&input, pass), &up),
            (Some(gate), _) => self.activate(&gate.forward(&input, pass)) * up,
            (None, _) => self.activate(&up),
        };
        self.down.add_to(Some(&hidden), &inner, pass)
    }

    fn attend(&self, input: &Tensor, pass: &Pass, caches: Vec<&mut LayerCache>) -> Tensor {
        let projected = match &self.projections {
            Projections::Joint(joint) => joint.forward(input, pass).chunk(3, -1).try_into().expect("three equal parts"),
            Projections::Separate(separate) => separate.each_ref().map(|linear| linear.forward(input, pass)),
        };
        // [tokens, heads, head width]
        let [mut query, mut key, value] = projected.map(|flat| flat.unflatten(-1, [-1, self.head_width]));
        if let Some([query_norm, key_norm]) = &self.query_key_norms {
            (query, key) = (query_norm.forward(&query), key_norm.forward(&key));
        }
        if let Some(rotation) = &pass.rotation {
            (query, key) = (rotation.apply(&query), rotation.apply(&key));
        }

        let (segments, scale) = (&pass.segments, (self.head_width as f64).sqrt().recip());
        let attention =
            Attention { queries: segments, keys: segments, causal: true, window: self.window, scale, bias: None };
        if caches.is_empty() {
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

    fn activate(&self, input: &Tensor) -> Tensor {
        match self.activation {
            Activation::Silu => input.silu(),
            Activation::Gelu => input.gelu("none"),
            Activation::GeluTanh => input.gelu("tanh"),
            Activation::Relu => input.relu(),
        }
    }
}
