//! Attention in plain tensor calls: sequences of like length are padded into batches.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::Attention;

/// In one batch, unless a sequence alone has more.
const MOST_SCORES: usize = 1 << 27;

/// A sequence's rows among the queries and among the keys.
type Rows = [Range<usize>; 2];

impl Attention<'_> {
    pub(super) fn plain(self, [query, key, value]: &[Tensor; 3]) -> Tensor {
        let (heads, sequences) = (query.size()[1], self.sequences());
        let [key, value] = [key, value].map(|shared| match heads / shared.size()[1] {
            1 => shared.shallow_clone(),
            group => shared.repeat_interleave_self_int(group, 1, None),
        });
        let (mut rest, mut outputs) = (&sequences[..], Vec::new());
        while let Some(batch) = rest.split_off(..batch_size(rest, heads as usize)).filter(|batch| !batch.is_empty()) {
            outputs.push(self.batch(batch, [query, &key, &value]));
        }
        Tensor::cat(&outputs, 0)
    }

    fn batch(self, batch: &[Rows], [query, key, value]: [&Tensor; 3]) -> Tensor {
        let (device, heads, [queries, keys]) =
            (query.device(), query.size()[1], [0, 1].map(|side| Padding::new(batch, side, query.device())));
        let [query, key, value] = [(query, &queries), (key, &keys), (value, &keys)]
            .map(|(packed, padding)| padding.pad(packed).transpose(1, 2));
        let is_explicit = self.cap.is_some() || self.dropout.is_some();
        let is_triangle = self.causal && batch.iter().all(|[queries, keys]| queries.len() == keys.len());
        let is_unmasked = !is_explicit
            && self.window.is_none()
            && self.bias.is_none()
            && (is_triangle || (!self.causal && keys.is_even));
        let attend = |mask: Option<Tensor>| {
            let is_causal = mask.is_none() && self.causal;
            Tensor::scaled_dot_product_attention(&query, &key, &value, mask, 0.0, is_causal, self.scale, false)
        };
        if is_unmasked {
            return queries.unpad(&attend(None).transpose(1, 2));
        }

        // `[sequences, 1, queries, keys]`: how far each key lies after its query. Padding repeats the last query.
        let column = |values: &Tensor| values.view([batch.len() as i64, 1, -1, 1]);
        let key_places = Tensor::arange(keys.longest, (Kind::Int64, device));
        let distances = &key_places - column(&(&queries.places + &keys.lengths - &queries.lengths));
        let mut hidden = if self.causal {
            distances.gt(0)
        } else {
            key_places.ge_tensor(&column(&keys.lengths)).expand_as(&distances)
        };
        if let Some(window) = self.window {
            hidden = hidden.logical_or(&distances.le(-(window as i64)));
        }
        let mut mask = Tensor::zeros_like(&hidden).to_kind(Kind::Float).masked_fill(&hidden, f64::NEG_INFINITY);
        if let Some(bias) = self.bias {
            // Window `n` is what the query at `middle - n` adds to the first keys.
            let (middle, places) = (bias.size()[1] / 2, distances.select(3, 0).view(-1));
            let windows = bias.unfold(1, keys.longest, 1).index_select(1, &(places + middle));
            mask = mask.g_add(&windows.view([heads, batch.len() as i64, queries.longest, -1]).transpose(0, 1));
        }
        if !is_explicit {
            return queries.unpad(&attend(Some(mask.to_kind(query.kind()).contiguous())).transpose(1, 2));
        }
        let scores = query.matmul(&key.transpose(-1, -2)).to_kind(Kind::Float) * self.scale;
        let scores = self.cap.into_iter().fold(scores, |scores, cap| (scores / cap).tanh() * cap);
        let mut weights = (scores + mask).softmax(-1, None).to_kind(value.kind());
        if let Some(dropout) = self.dropout {
            let kept = dropout.kept(&queries.pad(dropout.keys.tensor()), keys.longest * heads);
            weights = weights * kept.unflatten(-1, [keys.longest, heads]).permute([0, 3, 1, 2]) / (1.0 - dropout.rate);
        }
        queries.unpad(&weights.matmul(&value).transpose(1, 2))
    }
}

/// How many of the first sequences go together. Padding at most triples their scores.
fn batch_size(sequences: &[Rows], heads: usize) -> usize {
    let (mut longest, mut real) = ([0, 0], 0);
    let fits = |(before, rows): &(usize, &Rows)| {
        (longest, real) =
            ([0, 1].map(|side| rows[side].len().max(longest[side])), real + rows[0].len() * rows[1].len());
        *before == 0 || (before + 1) * longest[0] * longest[1] <= (3 * real).min(MOST_SCORES / heads)
    };
    sequences.iter().enumerate().take_while(fits).count()
}

/// One side of a batch.
struct Padding {
    rows: Range<i64>,
    longest: i64,
    is_even: bool,
    /// `[sequences, 1]`
    lengths: Tensor,
    /// `[sequences, longest]`, within each sequence.
    places: Tensor,
}

impl Padding {
    fn new(batch: &[Rows], side: usize, device: Device) -> Self {
        let sizes: Vec<_> = batch.iter().map(|rows| rows[side].len() as i64).collect();
        let longest = sizes.iter().copied().max().unwrap_or(0);
        let is_even = sizes.iter().all(|&size| size == longest);
        // A copy to a GPU waits for all its work so far.
        let lengths = match is_even {
            true => Tensor::full([sizes.len() as i64, 1], longest, (Kind::Int64, device)),
            false => Tensor::from_slice(&sizes).unsqueeze(1).to_device(device),
        };
        let places = Tensor::arange(longest, (Kind::Int64, device)).minimum(&(&lengths - 1));
        Self {
            rows: batch[0][side].start as i64..batch[batch.len() - 1][side].end as i64,
            longest,
            is_even,
            lengths,
            places,
        }
    }

    /// From `[tokens, ...]` to `[sequences, longest, ...]`.
    fn pad(&self, packed: &Tensor) -> Tensor {
        let mut own = packed.narrow(0, self.rows.start, self.rows.end - self.rows.start);
        if !self.is_even {
            own = own.index_select(0, &(self.lengths.cumsum(0, None) - &self.lengths + &self.places).view(-1));
        }
        own.unflatten(0, [-1, self.longest])
    }

    fn unpad(&self, padded: &Tensor) -> Tensor {
        if self.is_even {
            return padded.flatten(0, 1);
        }
        let is_real = Tensor::arange(self.longest, (Kind::Int64, padded.device())).lt_tensor(&self.lengths);
        padded
            .flatten(0, 1)
            .index_select(0, &is_real.view(-1).nonzero_static(self.rows.end - self.rows.start, 0).view(-1))
    }
}
