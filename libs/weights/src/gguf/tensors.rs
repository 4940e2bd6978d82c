//! A model's tensors under GGUF's names, and in the order of rows that llama.cpp expects.

use anyhow::{Context, Result};
use luthier_arch::{Expansion, Family, LinearLayout, NormLayout, Projections, TensorLayout};
use ndarray::ArrayView2;
use rayon::prelude::*;

use super::{GgufType, settings::Settings};
use crate::{BaseModel, writer::Slot};

pub struct Tensor<'a> {
    pub name: String,
    pub shape: Vec<usize>,
    pub kind: GgufType,
    source: Source<'a>,
    change: Change,
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Model(&'a TensorLayout),
    Table(&'a [f32]),
}

#[derive(Clone, Copy)]
struct Change {
    order: Order,
    /// Each value becomes `(value + shift) * gain`.
    shift: f32,
    gain: f32,
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Same,
    Transposed,
    /// Within each head, the two halves take turns: llama.cpp's Llama turns neighbouring channels together.
    Interleaved,
    /// From each head's query, key and value to all queries, all keys and all values.
    Regrouped,
}

const SAME: Change = Change { order: Order::Same, shift: 0.0, gain: 1.0 };

pub fn of<'a>(
    BaseModel { config, layout, .. }: &'a BaseModel,
    settings: &'a Settings,
    kind: GgufType,
) -> Vec<Tensor<'a>> {
    let mut tensors = Vec::new();
    let mut add = |name: &str,
                   weight: &'a TensorLayout,
                   bias: &'a Option<TensorLayout>,
                   change: Change,
                   kind: GgufType| {
        for (part, source) in [("weight", weight)].into_iter().chain(bias.iter().map(|bias| ("bias", bias))) {
            let mut shape = source.shape.clone();
            if change.order == Order::Transposed {
                shape.reverse();
            }
            let kind = if let [_, columns] = shape[..] { kind.for_rows_of(columns) } else { GgufType::F32 };
            tensors.push(Tensor { name: format!("{name}.{part}"), shape, kind, source: Source::Model(source), change });
        }
    };
    let shift = config.family.is_gemma().into();
    let norm = |name: &'static str, norm: &'a NormLayout, gain| {
        (name, &norm.weight, &norm.bias, Change { shift, gain, ..SAME })
    };
    let linear = |name: &'static str, linear: &'a LinearLayout, change| {
        (
            name,
            &linear.weight,
            &linear.bias,
            if linear.transposed { Change { order: Order::Transposed, ..change } } else { change },
        )
    };

    // Four bits cost the most accuracy in the head.
    let finer = if kind == GgufType::Q4_0 { GgufType::Q8_0 } else { kind };
    add("token_embd", &layout.embedding, &None, SAME, finer);
    let head = layout.head.as_ref().or((config.family == Family::GptNeoX).then_some(&layout.embedding));
    head.into_iter().for_each(|head| add("output", head, &None, SAME, finer));
    layout.decoder.positions.iter().for_each(|table| add("position_embd", table, &None, SAME, GgufType::F32));
    for (name, weight, bias, change) in layout.decoder.final_norm.iter().map(|last| norm("output_norm", last, 1.0)) {
        add(name, weight, bias, change, kind);
    }
    for (layer, block) in layout.decoder.blocks.iter().enumerate() {
        let turned = if settings.architecture == "llama" { Change { order: Order::Interleaved, ..SAME } } else { SAME };
        let gain = if block.query_key_norms.is_some() { 1.0 } else { settings.query_gain };
        let mut parts = match &block.projections {
            Projections::Joint(joint) => vec![linear("attn_qkv", joint, SAME)],
            Projections::JointByHead(joint) => {
                vec![linear("attn_qkv", joint, Change { order: Order::Regrouped, ..SAME })]
            }
            Projections::Separate([query, key, value]) => {
                vec![
                    linear("attn_q", query, Change { gain, ..turned }),
                    linear("attn_k", key, turned),
                    linear("attn_v", value, SAME),
                ]
            }
        };
        parts.extend(match &block.expansion {
            Expansion::Plain(up) | Expansion::JointGated(up) => vec![linear("ffn_up", up, SAME)],
            Expansion::Gated([gate, up]) => vec![linear("ffn_gate", gate, SAME), linear("ffn_up", up, SAME)],
        });
        parts.extend([linear("attn_output", &block.attention_output, SAME), linear("ffn_down", &block.down, SAME)]);
        parts.extend([norm("attn_norm", &block.attention_norm, 1.0), norm("ffn_norm", &block.mlp_norm, 1.0)]);
        if let Some([query, key]) = &block.query_key_norms {
            parts.extend([norm("attn_q_norm", query, settings.query_gain), norm("attn_k_norm", key, 1.0)]);
        }
        if let Some([attention, mlp]) = &block.output_norms {
            parts.extend([norm("post_attention_norm", attention, 1.0), norm("post_ffw_norm", mlp, 1.0)]);
        }
        parts
            .into_iter()
            .for_each(|(name, weight, bias, change)| add(&format!("blk.{layer}.{name}"), weight, bias, change, kind));
    }
    let table = |(name, values): &'a (&str, Vec<f32>)| Tensor {
        name: (*name).into(),
        shape: vec![values.len()],
        kind: GgufType::F32,
        source: Source::Table(values),
        change: SAME,
    };
    tensors.into_iter().chain(settings.tables.iter().map(table)).collect()
}

impl Tensor<'_> {
    pub fn write(&self, base: &BaseModel, slot: Slot) -> Result<()> {
        let source = match self.source {
            Source::Table(values) => return self.put(base, 0, values.into(), slot),
            Source::Model(source) => source,
        };
        let values = base.values(source)?;
        if let (Order::Transposed, &[rows, columns]) = (self.change.order, &source.shape[..]) {
            let whole = values.rows(0..rows)?;
            return self.put(
                base,
                0,
                ArrayView2::from_shape((rows, columns), &whole)?.t().iter().copied().collect(),
                slot,
            );
        }
        values.runs().into_par_iter().try_for_each(|rows| self.put(base, rows.start, values.rows(rows)?, slot))
    }

    /// Writes rows from `first` on. A vector's values each count as one.
    fn put(&self, base: &BaseModel, first: usize, mut values: Vec<f32>, slot: Slot) -> Result<()> {
        let (Change { order, shift, gain }, head) = (self.change, base.config.head_width);
        if (shift, gain) != (0.0, 1.0) {
            values.iter_mut().for_each(|value| *value = (*value + shift) * gain);
        }
        let bytes = self
            .kind
            .encode(&values)
            .with_context(|| format!("`{}` has values that {:?} cannot hold", self.name, self.kind))?;
        let row_bytes = self.kind.bytes(*self.shape.get(1).unwrap_or(&1));
        let place = |row: usize| match order {
            Order::Interleaved => row / head * head + row % (head / 2) * 2 + row % head / (head / 2),
            _ => row / head % 3 * (self.shape[0] / 3) + row / (3 * head) * head + row % head,
        };
        match order {
            Order::Same | Order::Transposed => slot.put(first * row_bytes, &bytes),
            _ => (first..)
                .zip(bytes.chunks(row_bytes))
                .try_for_each(|(row, bytes)| slot.put(place(row) * row_bytes, bytes)),
        }
    }
}
