//! One block: attention, in an encoder's decoder attention to the source too, then an MLP; each is added to the fp32
//! residual stream.

use std::rc::Rc;

use anyhow::Result;
use luthier_arch::{BlockLayout, CrossLayout, Expansion, ModelConfig, NormLayout, Projections};
use luthier_tensors::ops::{self, Attention};
use tch::{Kind, Tensor};

use crate::{
    cache::LayerCache,
    layers::{Linear, Norm, Pass, Site},
    parameters::Loader,
};

pub(crate) struct Block {
    config: Rc<ModelConfig>,
    window: Option<usize>,
    attention_norm: Norm,
    projections: Projections<Linear>,
    query_key_norms: Option<[Norm; 2]>,
    attention_output: Linear,
    cross: Option<Cross>,
    mlp_norm: Norm,
    expansion: Expansion<Linear>,
    down: Linear,
    output_norms: Option<[Norm; 2]>,
}

struct Cross {
    norm: Norm,
    /// For queries, keys, values and the output.
    linears: [Linear; 4],
}

/// What a block reads beside its input.
#[derive(Clone, Copy)]
pub(crate) struct Surroundings<'a> {
    pub pass: &'a Pass,
    /// T5's, by distance.
    pub bias: Option<&'a Tensor>,
    /// The encoder's result, unless the caches have it.
    pub source: Option<&'a Tensor>,
}

impl Block {
    pub fn load(
        layout: &BlockLayout,
        config: &Rc<ModelConfig>,
        window: Option<usize>,
        loader: &mut Loader,
    ) -> Result<Self> {
        let norms = |pair: &Option<[NormLayout; 2]>, loader: &mut Loader| {
            pair.as_ref()
                .map(|[first, second]| anyhow::Ok([Norm::load(first, loader)?, Norm::load(second, loader)?]))
                .transpose()
        };
        let cross = |CrossLayout { norm, projections: [query, key, value], output }: &CrossLayout,
                     loader: &mut Loader| {
            let [query, key, value, output] = [query, key, value, output].map(|linear| Linear::load(linear, loader));
            anyhow::Ok(Cross { norm: Norm::load(norm, loader)?, linears: [query?, key?, value?, output?] })
        };
        Ok(Self {
            config: config.clone(),
            window,
            attention_norm: Norm::load(&layout.attention_norm, loader)?,
            projections: layout.projections.try_map(|linear| Linear::load(linear, loader))?,
            query_key_norms: norms(&layout.query_key_norms, loader)?,
            attention_output: Linear::load(&layout.attention_output, loader)?,
            cross: layout.cross.as_ref().map(|layout| cross(layout, loader)).transpose()?,
            mlp_norm: Norm::load(&layout.mlp_norm, loader)?,
            expansion: layout.expansion.try_map(|linear| Linear::load(linear, loader))?,
            down: Linear::load(&layout.down, loader)?,
            output_norms: norms(&layout.output_norms, loader)?,
        })
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let cross = self.cross.iter().flat_map(|cross| &cross.linears);
        self.projections
            .all()
            .iter()
            .chain(self.expansion.all())
            .chain([&self.attention_output, &self.down])
            .chain(cross)
    }

    /// `input` is `[tokens, width]`. `caches` is empty, or has one for each sequence.
    pub fn forward(&self, input: &Tensor, around: Surroundings, caches: &mut [&mut LayerCache]) -> Tensor {
        let (pass, is_post_norm) = (around.pass, self.config.post_norm);
        let open =
            |norm: &Norm, hidden: &Tensor| if is_post_norm { hidden.to_kind(norm.kind) } else { norm.forward(hidden) };
        let close = |norm: &Norm, residual: &Tensor, layer: &Linear, inner: &Tensor, half: usize| {
            let output_norm = self.output_norms.as_ref().map(|norms| &norms[half]);
            let result =
                || output_norm.into_iter().fold(layer.forward(inner, pass), |result, norm| norm.forward(&result));
            let sum = match pass.dropout(pass.rates.residual, layer.site(Site::Output)) {
                Some(dropout) => dropout.apply(&result(), Some(residual)),
                None if output_norm.is_some() => residual + result(),
                None => layer.add_to(Some(residual), inner, pass),
            };
            if is_post_norm { norm.forward_as(&sum, Kind::Float) } else { sum }
        };

        let attended = self.attend(&open(&self.attention_norm, input), around, caches);
        let mut hidden = close(&self.attention_norm, input, &self.attention_output, &attended, 0);
        if let Some(Cross { norm, linears: [query, .., output] }) = &self.cross {
            let attended =
                self.attend_to_source(&self.by_head(query, &open(norm, &hidden), pass), output, around, caches);
            hidden = close(norm, &hidden, output, &attended, 0);
        }
        let mlp_input = open(&self.mlp_norm, if self.config.parallel_residual { input } else { &hidden });
        close(&self.mlp_norm, &hidden, &self.down, &self.expand(&mlp_input, pass), 1)
    }

    /// The keys and values of the encoder's result, where `pass` is the encoder's.
    pub fn read_source(&self, source: &Tensor, pass: &Pass) -> [Tensor; 2] {
        let [_, key, value, _] = &self.cross.as_ref().expect("a decoder of a source").linears;
        [key, value].map(|linear| self.by_head(linear, source, pass))
    }

    fn expand(&self, input: &Tensor, pass: &Pass) -> Tensor {
        let parts = match &self.expansion {
            Expansion::JointGated(joint) => joint.forward(input, pass).chunk(2, -1),
            layers => layers.all().iter().map(|linear| linear.forward(input, pass)).collect(),
        };
        pass.dropped(
            ops::activate(self.config.activation, &parts[0], parts.get(1)),
            pass.rates.activation,
            self.down.site(Site::Input),
        )
    }

    /// `[tokens, heads, head width]`
    fn by_head(&self, linear: &Linear, input: &Tensor, pass: &Pass) -> Tensor {
        linear.forward(input, pass).unflatten(-1, [-1, self.config.head_width as i64])
    }

    /// Queries, keys and values.
    fn project(&self, input: &Tensor, pass: &Pass) -> [Tensor; 3] {
        let (heads, key_heads) = (self.config.heads as i64, self.config.key_heads as i64);
        let by_head = |linear: &Linear| self.by_head(linear, input, pass);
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

    /// Over all of each sequence. `output` is the layer that follows it.
    fn attention<'a>(&self, output: &Linear, pass: &'a Pass) -> Attention<'a> {
        Attention {
            queries: &pass.segments,
            keys: &pass.segments,
            causal: false,
            window: None,
            scale: self.config.attention_scale,
            cap: self.config.attention_cap,
            bias: None,
            dropout: pass.dropout(pass.rates.attention, output.site(Site::Input)),
        }
    }

    fn attend(
        &self,
        input: &Tensor,
        Surroundings { pass, bias, .. }: Surroundings,
        caches: &mut [&mut LayerCache],
    ) -> Tensor {
        let [query, key, value] = self.project(input, pass);
        let attention = Attention {
            causal: self.config.causal,
            window: self.window,
            bias,
            ..self.attention(&self.attention_output, pass)
        };
        let attended = if let Some((keys, tokens)) = &pass.borrowed {
            Attention { keys, ..attention }.apply(&query, &key.index_select(0, tokens), &value.index_select(0, tokens))
        } else if caches.is_empty() {
            attention.apply(&query, &key, &value)
        } else {
            let new = pass.segments.split(&Tensor::stack(&[key, value], 1));
            let seen: Vec<_> = caches.iter_mut().zip(&new).map(|(cache, new)| cache.extend(new, self.window)).collect();
            attention.apply_to_caches(&query, &seen)
        };
        attended.flatten(1, -1)
    }

    fn attend_to_source(
        &self,
        query: &Tensor,
        output: &Linear,
        Surroundings { pass, source, .. }: Surroundings,
        caches: &[&mut LayerCache],
    ) -> Tensor {
        let attention = self.attention(output, pass);
        let attended = match source.zip(pass.source.as_deref()) {
            Some((source, its_pass)) => {
                let [key, value] = self.read_source(source, its_pass);
                Attention { keys: &its_pass.segments, ..attention }.apply(query, &key, &value)
            }
            None => attention.apply_to_caches(
                query,
                &caches.iter().flat_map(|cache| &cache.source).map(Tensor::shallow_clone).collect::<Vec<_>>(),
            ),
        };
        attended.flatten(1, -1)
    }
}
