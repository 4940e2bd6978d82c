//! Attention for one new token of each sequence, which reads each cache where it lies.

use tch::Tensor;

use super::{
    attention::{Bias, capped},
    math::{Element, dot, exponentiate, store_scaled},
    rows::rows_of,
    workers::{Output, Scratch, share, values},
};

pub struct Scoring<'a> {
    pub scale: f32,
    pub cap: Option<f32>,
    pub bias: Option<&'a Tensor>,
}

/// `query` is `[sequences, heads, width]`, and each cache is `[keys, 2, key heads, width]`.
pub fn attend(query: &Tensor, caches: &[Tensor], Scoring { scale, cap, bias }: Scoring) -> Tensor {
    let (heads, width, key_heads) = (query.size()[1] as usize, query.size()[2] as usize, caches[0].size()[2] as usize);
    let bias = bias.map(Bias::of);
    with_element!(query.kind(), T => {
        let (queries, output) = (rows_of::<T>(query), Output::<T>::new(caches.len() * heads, width));
        let tasks: Vec<_> = caches.iter().map(values::<T>).enumerate().flat_map(|task| (0..heads).map(move |head| (task, head))).collect();
        share(&tasks, |&((sequence, cache), head)| {
            let (row, stride) = (sequence * heads + head, 2 * key_heads * width);
            let (keys, own) = (cache.len() / stride, &cache[head / (heads / key_heads) * width..]);
            let bias = bias.map(|bias| bias.row(head, keys - 1));
            // SAFETY: each head of each sequence is one task.
            one_head(queries(row), (own, keys, stride), (scale, cap, bias), unsafe { output.part(row, 0, width) });
        });
        output.finish().view_as(query)
    })
}

vectorised! {
    fn one_head<T: Element>(query: &[T], cache: (&[T], usize, usize), scoring: (f32, Option<f32>, Option<&[f32]>), out: &mut [T]) {
        let ((cache, keys, stride), (scale, cap, bias), width) = (cache, scoring, query.len());
        let mut scratch = Scratch::new();
        let ([], [scores, mixed]) = scratch.buffers::<f32, 0, 2>([], [keys, width]);
        for (key, score) in scores.iter_mut().enumerate() {
            *score = dot(query, &cache[key * stride..][..width]) + bias.map_or(0.0, |bias| bias[key] / scale);
            if let Some(cap) = cap {
                let (tanh, factor) = capped(*score, scale, cap);
                *score = tanh * factor;
            }
        }
        let (_, sum) = exponentiate(scores, scale);
        mixed.fill(0.0);
        for (key, weight) in scores.iter().enumerate() {
            for (mixed, value) in mixed.iter_mut().zip(&cache[key * stride + stride / 2..]) {
                *mixed = value.widen().mul_add(*weight, *mixed);
            }
        }
        store_scaled(out, mixed, 1.0 / sum);
    }
}
