//! Attention for one new token of each sequence, which reads each cache where it lies.

use std::ops::Range;

use tch::Tensor;

use super::{
    attention::{Bias, capped},
    math::{Element, dot, exponentiate, store_scaled},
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
        let (queries, output) = (values::<T>(query), Output::<T>::new(caches.len() * heads, width));
        // With sequences enough for every thread, a task takes all of one's heads, and so reads its cache in order.
        let together = if caches.len() >= 4 * tch::get_num_threads() as usize { heads } else { 1 };
        let tasks: Vec<_> = caches.iter().map(values::<T>).enumerate().flat_map(|task| (0..heads).step_by(together).map(move |head| (task, head))).collect();
        share(&tasks, |&((sequence, cache), head)| {
            let (row, stride) = (sequence * heads + head, 2 * key_heads * width);
            let task = Task { cache, stride, width, heads: head..head + together, group: heads / key_heads };
            // SAFETY: each head of each sequence is in one task.
            let out = unsafe { output.part(row, 0, together * width) };
            some_heads(&task, &queries[row * width..][..out.len()], (scale, cap, bias), out);
        });
        output.finish().view_as(query)
    })
}

struct Task<'a, T> {
    cache: &'a [T],
    /// From one token of the cache to the next.
    stride: usize,
    width: usize,
    heads: Range<usize>,
    /// The heads that share a key head.
    group: usize,
}

vectorised! {
    fn some_heads<T: Element>(task: &Task<'_, T>, queries: &[T], scoring: (f32, Option<f32>, Option<Bias<'_>>), out: &mut [T]) {
        let (&Task { cache, stride, width, group, .. }, (scale, cap, bias)) = (task, scoring);
        let (keys, mut scratch) = (cache.len() / stride, Scratch::new());
        let starts: Vec<_> = task.heads.clone().map(|head| head / group * width).collect();
        let ([], [scores, mixed, sums]) = scratch.buffers::<f32, 0, 3>([], [starts.len() * keys, out.len(), starts.len()]);
        for (key, token) in cache.chunks_exact(stride).enumerate() {
            for (own, start) in starts.iter().enumerate() {
                scores[own * keys + key] = dot(&queries[own * width..][..width], &token[*start..][..width]);
            }
        }
        for ((scores, sum), head) in scores.chunks_exact_mut(keys).zip(&mut *sums).zip(task.heads.clone()) {
            if let Some(bias) = bias {
                scores.iter_mut().zip(bias.row(head, keys - 1)).for_each(|(score, bias)| *score += bias / scale);
            }
            if let Some(cap) = cap {
                for score in scores.iter_mut() {
                    let (tanh, factor) = capped(*score, scale, cap);
                    *score = tanh * factor;
                }
            }
            *sum = exponentiate(scores, scale).1;
        }
        mixed.fill(0.0);
        for (key, token) in cache.chunks_exact(stride).enumerate() {
            for (own, start) in starts.iter().enumerate() {
                let weight = scores[own * keys + key];
                for (mixed, value) in mixed[own * width..][..width].iter_mut().zip(&token[stride / 2 + start..]) {
                    *mixed = value.widen().mul_add(weight, *mixed);
                }
            }
        }
        for ((out, mixed), sum) in out.chunks_exact_mut(width).zip(mixed.chunks_exact(width)).zip(sums) {
            store_scaled(out, mixed, 1.0 / *sum);
        }
    }
}
