//! Attention within packed sequences, one sequence and head to a task. Scores exist for a few queries at a time and
//! are computed again in the backward pass, so memory is linear in length.

use std::{cmp::Reverse, ops::Range};

use tch::{Kind, Tensor};

use super::{
    math::{Element, dot, exp, exponentiate, sigmoid, store_scaled},
    matrix::Matrix,
    workers::{Output, Scratch, share, values},
};
use crate::ops::Mask;

/// A tile of scores. Both sides are padded to it, so that oneDNN compiles few kernels.
const QUERIES: usize = 32;
const KEYS: usize = 64;

#[derive(Clone)]
pub struct Plan {
    /// Each sequence's rows among the queries and among the keys.
    pub sequences: Vec<[Range<usize>; 2]>,
    pub causal: bool,
    pub window: Option<usize>,
    pub scale: f32,
    pub cap: Option<f32>,
    pub dropout: Option<Mask>,
}

/// For each head, a value for each distance from a query to a key.
#[derive(Clone, Copy)]
pub struct Bias<'a> {
    values: &'a [f32],
    span: usize,
}

impl<'a> Bias<'a> {
    pub fn of(tensor: &'a Tensor) -> Self {
        Self { values: values(tensor), span: tensor.size()[1] as usize }
    }

    /// From the first key on, for the query that lines up with key `place`.
    #[inline(always)]
    pub fn row(self, head: usize, place: usize) -> &'a [f32] {
        &self.values[head * self.span..][self.span / 2 - place..self.span]
    }
}

/// From `[tokens, heads, width]` queries, keys and values: the output, and each softmax's log-sum as `[heads, tokens]`.
pub fn forward(plan: &Plan, inputs: [&Tensor; 3], bias: Option<&Tensor>) -> [Tensor; 2] {
    with_element!(inputs[0].kind(), T => {
        let problem = Problem::<T>::new(plan, inputs, bias);
        let output = Output::<T>::new(problem.query_rows, problem.heads * problem.width);
        let log_sums = Output::<f32>::new(problem.heads, problem.query_rows);
        share(&problem.tasks(), |task| forward_task(task, &output, &log_sums));
        [output.finish().view_as(inputs[0]), log_sums.finish()]
    })
}

/// The gradients of the queries, keys, values and any bias.
pub fn backward(
    plan: &Plan,
    inputs: [&Tensor; 3],
    bias: Option<&Tensor>,
    [output, log_sums]: &[Tensor; 2],
    gradient: &Tensor,
) -> [Option<Tensor>; 4] {
    with_element!(inputs[0].kind(), T => {
        let problem = Problem::<T>::new(plan, inputs, bias);
        let Problem { heads, key_heads, width, query_rows, key_rows, .. } = problem;
        let d_query = Output::<T>::new(query_rows, heads * width);
        let d_shared = [(); 2].map(|()| Output::<f32>::new(key_rows, heads * width));
        let saved = Saved { output: values(output), gradient: values(gradient), log_sums: values(log_sums) };
        let d_bias = problem.bias.map(|bias| Output::<f32>::new(plan.sequences.len() * heads, bias.span));
        share(&problem.tasks(), |task| backward_task(task, &saved, &d_query, &d_shared, d_bias.as_ref()));
        // Query heads that share a key head each have their own part of its gradient.
        let [d_key, d_value] = d_shared.map(|parts| {
            let grouped = parts.finish().view([-1, key_heads as i64, (heads / key_heads) as i64, width as i64]);
            if heads == key_heads { grouped.squeeze_dim(2) } else { grouped.sum_dim_intlist(2, false, Kind::Float) }.to_kind(T::KIND)
        });
        let d_bias = d_bias.map(|parts| parts.finish().unflatten(0, [-1, heads as i64]).sum_dim_intlist(0, false, Kind::Float));
        [Some(d_query.finish().view_as(inputs[0])), Some(d_key), Some(d_value), d_bias]
    })
}

struct Problem<'a, T> {
    plan: &'a Plan,
    inputs: [&'a [T]; 3],
    bias: Option<Bias<'a>>,
    heads: usize,
    key_heads: usize,
    width: usize,
    query_rows: usize,
    key_rows: usize,
}

struct Saved<'a, T> {
    output: &'a [T],
    gradient: &'a [T],
    log_sums: &'a [f32],
}

struct Task<'a, T> {
    problem: &'a Problem<'a, T>,
    sequence: usize,
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
}

impl<'a, T: Element> Problem<'a, T> {
    fn new(plan: &'a Plan, inputs: [&'a Tensor; 3], bias: Option<&'a Tensor>) -> Self {
        let size = |input: usize, dimension: usize| inputs[input].size()[dimension] as usize;
        let (query_rows, key_rows) = (size(0, 0), size(1, 0));
        Self {
            plan,
            inputs: inputs.map(values),
            bias: bias.map(Bias::of),
            heads: size(0, 1),
            key_heads: size(1, 1),
            width: size(0, 2),
            query_rows,
            key_rows,
        }
    }

    /// Largest first, so that threads finish together.
    fn tasks(&self) -> Vec<Task<'_, T>> {
        let of_sequence = |(sequence, [queries, keys]): (usize, &'a [Range<usize>; 2])| {
            (0..self.heads).map(move |head| Task {
                problem: self,
                sequence,
                head,
                queries: queries.clone(),
                keys: keys.clone(),
            })
        };
        let mut tasks: Vec<_> = self.plan.sequences.iter().enumerate().flat_map(of_sequence).collect();
        tasks.sort_by_key(|task| Reverse(task.queries.len() * task.keys.len()));
        tasks
    }
}

impl<'a, T: Element> Task<'a, T> {
    /// This task's part of a tensor that is shaped like the queries.
    fn query_like(&self, values: &'a [T]) -> Matrix<'a, T> {
        let Problem { heads, width, .. } = *self.problem;
        Matrix::new(
            &values[(self.queries.start * heads + self.head) * width..],
            self.queries.len(),
            width,
            heads * width,
        )
    }

    fn inputs(&self) -> [Matrix<'a, T>; 3] {
        let Problem { heads, key_heads, width, inputs: [query, key, value], .. } = *self.problem;
        let start = (self.keys.start * key_heads + self.head / (heads / key_heads)) * width;
        let key_like = |values: &'a [T]| Matrix::new(&values[start..], self.keys.len(), width, key_heads * width);
        [self.query_like(query), key_like(key), key_like(value)]
    }

    /// The head's width, that width as the micro-kernel takes it, the keys in whole tiles, and the scores' row stride.
    fn sizes(&self) -> [usize; 4] {
        let keys = self.keys.len().next_multiple_of(KEYS);
        // Few distinct strides, and none a power of two, whose rows would compete for the same cache sets.
        [self.problem.width, self.problem.width.next_multiple_of(16), keys, keys.next_power_of_two() + 32]
    }

    /// The key that a query lines up with. The last query has the last key.
    #[inline(always)]
    fn place(&self, query: usize) -> usize {
        query + self.keys.len() - self.queries.len()
    }

    #[inline(always)]
    fn add_bias(&self, query: usize, scores: &mut [f32]) {
        let Some(bias) = self.problem.bias else { return };
        let (visible, factor) = (self.visible(query), 1.0 / self.problem.plan.scale);
        for (score, bias) in scores[visible.clone()].iter_mut().zip(&bias.row(self.head, self.place(query))[visible]) {
            *score = bias.mul_add(factor, *score);
        }
    }

    /// Dropout's factor on the weight that a query gives each key.
    #[inline(always)]
    fn factors(&self, query: usize) -> Option<impl Fn(usize) -> f32 + use<T>> {
        let (mask, head, heads) = (self.problem.plan.dropout.as_ref()?, self.head as u32, self.problem.heads as u32);
        let (keep, key, scale) = (mask.rule(), mask.keys[self.queries.start + query], mask.scale);
        Some(move |column: usize| if keep(key, column as u32 * heads + head) { scale } else { 0.0 })
    }

    /// The keys that a query sees.
    #[inline(always)]
    fn visible(&self, query: usize) -> Range<usize> {
        let Plan { causal, window, .. } = *self.problem.plan;
        let end = if causal { self.place(query) + 1 } else { self.keys.len() };
        window.map_or(0, |window| end.saturating_sub(window))..end
    }

    /// Each tile of queries, with the keys that any of them sees, in whole tiles.
    fn strips(&self) -> impl Iterator<Item = [Range<usize>; 2]> {
        (0..self.queries.len()).step_by(QUERIES).map(|top| {
            let bottom = self.queries.len().min(top + QUERIES);
            [top..bottom, self.visible(top).start / KEYS * KEYS..self.visible(bottom - 1).end.next_multiple_of(KEYS)]
        })
    }
}

/// Packs `[keys, width]` as the right operand of `x * keysᵀ`, a tile of keys at a time.
fn pack_transposed<T: Element>(keys: Matrix<T>, out: &mut [T]) {
    for (tile, out) in out.chunks_exact_mut(keys.columns * KEYS).enumerate() {
        keys.block(tile * KEYS..(tile + 1) * KEYS, 0..keys.columns).t().pack(out, KEYS);
    }
}

/// `out[.., span] = rows * keysᵀ`, from keys that [`pack_transposed`] packed.
fn against_keys<T: Element>(rows: Matrix<T>, packed: &[T], span: &Range<usize>, out: &mut [f32], stride: usize) {
    span.clone()
        .step_by(KEYS)
        .for_each(|key| rows.multiply(&packed[key * rows.columns..], KEYS, &mut out[key..], stride, false));
}

/// `out = weights[.., span] * keys[span]`, from keys packed `width` wide.
fn over_keys<T: Element>(weights: Matrix<T>, packed: &[T], span: &Range<usize>, out: &mut [f32], width: usize) {
    for key in span.clone().step_by(KEYS) {
        weights.block(0..weights.rows, key..key + KEYS).multiply(
            &packed[key * width..],
            width,
            out,
            width,
            key > span.start,
        );
    }
}

/// `tanh(scale * score / cap)`, and the factor that turns it into a score that is still to be scaled.
#[inline(always)]
pub fn capped(score: f32, scale: f32, cap: f32) -> (f32, f32) {
    (2.0 * sigmoid(score * (2.0 * scale / cap)) - 1.0, cap / scale)
}

#[inline(always)]
fn fill_outside<T: Copy>(row: &mut [T], span: &Range<usize>, kept: &Range<usize>, value: T) {
    row[span.start..kept.start].fill(value);
    row[kept.end..span.end].fill(value);
}

vectorised! {
    fn forward_task<T: Element>(task: &Task<'_, T>, output: &Output<T>, log_sums: &Output<f32>) {
        let ([query, key, value], [width, padded, keys, stride]) = (task.inputs(), task.sizes());
        let mut scratch = Scratch::new();
        let ([packed_keys, packed_values, weights], [scores, mixed]) =
            scratch.buffers::<T, 3, 2>([keys * width, keys * padded, QUERIES * stride], [QUERIES * stride, QUERIES * padded]);
        pack_transposed(key, packed_keys);
        value.pack(packed_values, padded);

        for [rows, span] in task.strips() {
            against_keys(query.block(rows.clone(), 0..width), packed_keys, &span, scores, stride);
            let mut sums = [0.0; QUERIES];
            for (row, query) in rows.clone().enumerate() {
                let scores = &mut scores[row * stride..];
                if let Some(cap) = task.problem.plan.cap {
                    for score in &mut scores[task.visible(query)] {
                        let (tanh, factor) = capped(*score, task.problem.plan.scale, cap);
                        *score = tanh * factor;
                    }
                }
                task.add_bias(query, scores);
                fill_outside(scores, &span, &task.visible(query), f32::NEG_INFINITY);
                let (shift, sum) = exponentiate(&mut scores[span.clone()], task.problem.plan.scale);
                if let Some(factor) = task.factors(query) {
                    for (score, key) in scores[span.clone()].iter_mut().zip(span.clone()) {
                        *score *= factor(key);
                    }
                }
                store_scaled(&mut weights[row * stride..][span.clone()], &scores[span.clone()], 1.0);
                sums[row] = sum;
                // SAFETY: only this task has this head of this sequence.
                unsafe { log_sums.part(task.head, task.queries.start + query, 1)[0] = shift + sum.ln() };
            }
            over_keys(Matrix::new(weights, rows.len(), keys, stride), packed_values, &span, mixed, padded);
            for (row, query) in rows.enumerate() {
                // SAFETY: as above.
                let out = unsafe { output.part(task.queries.start + query, task.head * width, width) };
                store_scaled(out, &mixed[row * padded..], 1.0 / sums[row]);
            }
        }
    }

    fn backward_task<T: Element>(task: &Task<'_, T>, saved: &Saved<'_, T>, d_query: &Output<T>, d_shared: &[Output<f32>; 2], d_bias: Option<&Output<f32>>) {
        let ([query, key, value], [width, padded, keys, stride]) = (task.inputs(), task.sizes());
        let (output, gradient) = (task.query_like(saved.output), task.query_like(saved.gradient));
        let log_sums = &saved.log_sums[task.head * task.problem.query_rows + task.queries.start..];
        let (scale, strip, transposed) = (task.problem.plan.scale, QUERIES * stride, keys * width);
        let mut scratch = Scratch::new();
        let ([keys_t, values_t, packed_keys, weights, d_scores, factor_t, tile], [scores, d_weights, d_rows, d_keys_t, d_values_t]) = scratch.buffers::<T, 7, 5>(
            [transposed, transposed, keys * padded, strip, strip, width * QUERIES, QUERIES * KEYS],
            [strip, strip, KEYS * padded, transposed, transposed],
        );
        pack_transposed(key, keys_t);
        pack_transposed(value, values_t);
        key.pack(packed_keys, padded);
        d_keys_t.fill(0.0);
        d_values_t.fill(0.0);
        // SAFETY: only this task has this head of this sequence.
        let mut d_bias = d_bias.zip(task.problem.bias).map(|(out, bias)| unsafe { out.part(task.sequence * task.problem.heads + task.head, 0, bias.span) });
        d_bias.iter_mut().for_each(|sums| sums.fill(0.0));

        for [rows, span] in task.strips() {
            let (queries, gradients) = (query.block(rows.clone(), 0..width), gradient.block(rows.clone(), 0..width));
            against_keys(queries, keys_t, &span, scores, stride);
            against_keys(gradients, values_t, &span, d_weights, stride);
            for (row, query) in rows.clone().enumerate() {
                let (mean, log_sum) = (dot(gradient.row(query), output.row(query)), log_sums[query]);
                let at = row * stride + span.start..row * stride + span.end;
                let factors = task.factors(query);
                if let Some(factor) = &factors {
                    for (d_weight, key) in d_weights[at.clone()].iter_mut().zip(span.clone()) {
                        *d_weight *= factor(key);
                    }
                }
                task.add_bias(query, &mut scores[row * stride..]);
                if let Some(cap) = task.problem.plan.cap {
                    for (score, d_weight) in scores[at.clone()].iter_mut().zip(&mut d_weights[at.clone()]) {
                        let (tanh, factor) = capped(*score, scale, cap);
                        (*score, *d_weight) = (tanh * factor, mean + (*d_weight - mean) * (1.0 - tanh * tanh));
                    }
                }
                fill_outside(&mut scores[row * stride..], &span, &task.visible(query), f32::NEG_INFINITY);
                let outputs = weights[at.clone()].iter_mut().zip(&mut d_scores[at.clone()]);
                for ((weight, d_score), (score, d_weight)) in outputs.zip(scores[at.clone()].iter().zip(&d_weights[at.clone()])) {
                    let probability = exp(score.mul_add(scale, -log_sum));
                    (*weight, *d_score) = (T::narrow(probability), T::narrow(probability * (d_weight - mean) * scale));
                }
                if let Some(factor) = &factors {
                    for (weight, key) in weights[at].iter_mut().zip(span.clone()) {
                        *weight = T::narrow(weight.widen() * factor(key));
                    }
                }
                if let Some(sums) = &mut d_bias {
                    let (first, visible) = (sums.len() / 2 - task.place(query), task.visible(query));
                    for (sum, d_score) in sums[first..][visible.clone()].iter_mut().zip(&d_scores[row * stride..][visible]) {
                        *sum += d_score.widen() / scale;
                    }
                }
            }
            let [weights, d_scores] = [&*weights, &*d_scores].map(|strip| Matrix::new(strip, rows.len(), keys, stride));
            over_keys(d_scores, packed_keys, &span, d_rows, padded);
            for (row, query) in rows.enumerate() {
                // SAFETY: only this task has this head of this sequence.
                store_scaled(unsafe { d_query.part(task.queries.start + query, task.head * width, width) }, &d_rows[row * padded..], 1.0);
            }
            // Gathered transposed, as tiles of `[width, KEYS]`, so that the narrow factor is the one to transpose.
            for (factor, strip, sums) in [(queries, d_scores, &mut *d_keys_t), (gradients, weights, &mut *d_values_t)] {
                factor.t().copy_to(factor_t, QUERIES);
                for key in span.clone().step_by(KEYS) {
                    strip.block(0..QUERIES, key..key + KEYS).pack(tile, KEYS);
                    Matrix::new(factor_t, width, QUERIES, QUERIES).multiply(tile, KEYS, &mut sums[key * width..], KEYS, true);
                }
            }
        }

        for (sums, out) in [d_keys_t, d_values_t].into_iter().zip(d_shared) {
            for first in (0..task.keys.len()).step_by(KEYS) {
                Matrix::new(&sums[first * width..], width, KEYS, KEYS).t().copy_to(&mut d_rows[..KEYS * width], width);
                for (key, row) in (task.keys.start + first..task.keys.end).zip(d_rows.chunks_exact(width).take(KEYS)) {
                    // SAFETY: as above.
                    unsafe { out.part(key, task.head * width, width) }.copy_from_slice(row);
                }
            }
        }
    }
}
