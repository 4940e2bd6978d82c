//! A pass through the model, in which a start that sequences have in common is computed once.

use luthier_arch::random::hash;
use luthier_models::{Input, Span, Training};
use luthier_prompts::Sequence;
use tch::Tensor;

use super::Part;
use crate::model::Model;

/// `[places, width]`: the hidden state at the `places` of each sequence of each part, in that order. The places rise.
pub fn hidden_states(
    model: &Model,
    pass: &[Part],
    training: Option<Training>,
    places: impl Fn(&Sequence) -> Vec<usize>,
) -> Tensor {
    let sequences = pass
        .iter()
        .flat_map(|part| part.sequences.iter().zip(0..).map(move |(sequence, index)| (part, sequence, index)));
    let mut sequences: Vec<_> = sequences.enumerate().collect();
    if model.rows_share_starts {
        sequences.sort_by_key(|(_, (_, sequence, _))| &sequence.ids);
    }
    let (mut spans, mut outputs, mut before, mut start) = (Vec::new(), vec![Vec::new(); sequences.len()], &[][..], 0);
    for (number, (part, sequence, index)) in sequences {
        let places = places(sequence);
        let ids = &sequence.ids[..=places[places.len() - 1]];
        let may_borrow = if model.rows_share_starts || index > 0 { places[0] } else { 0 };
        let borrowed = before.iter().zip(ids).take(may_borrow).take_while(|(a, b)| a == b).count();
        outputs[number] = places.iter().map(|place| (start + place - borrowed) as i64).collect();
        spans.push(Span { ids: &ids[borrowed..], borrowed, seed: hash(&[part.seed, index]) });
        (before, start) = (ids, start + ids.len() - borrowed);
    }
    let sources: Vec<_> = pass
        .iter()
        .filter_map(|part| Some(Span { ids: part.source.as_ref()?, borrowed: 0, seed: hash(&[part.seed, u64::MAX]) }))
        .collect();
    model.network.forward(
        &Input {
            sequences: &spans,
            sources: &sources,
            outputs: &outputs.concat(),
            adapter: model.adapter.as_ref(),
            training,
        },
        &mut [],
    )
}
