//! Kernels that treat each row on its own, in one pass over memory. Inputs are contiguous.

use tch::{Kind, Tensor};

use super::{
    math::{Element, dot, exponentiate, sigmoid, store_scaled},
    workers::{Output, Scratch, split, values},
};

/// Values below which a second thread costs more than it saves.
const THREAD_VALUES: usize = 16384;
/// Rows whose weight gradients are summed together. Fixed, so that the total does not depend on the threads.
const BAND: usize = 32;

/// `N` tensors shaped like `like`, filled by `fill(row, outputs)`. A row is the last dimension.
fn by_row<Out: Element, const N: usize>(like: &Tensor, fill: impl Fn(usize, [&mut [Out]; N]) + Sync) -> [Tensor; N] {
    let width = last_size(like);
    let rows = like.numel() / width;
    let outputs = [(); N].map(|()| Output::<Out>::new(rows, width));
    // SAFETY: each row goes to one thread.
    split(rows, THREAD_VALUES / width, |run| {
        run.for_each(|row| fill(row, outputs.each_ref().map(|output| unsafe { output.part(row, 0, width) })))
    });
    outputs.map(|output| output.finish().view_as(like))
}

fn rows_of<'a, T: Element>(tensor: &'a Tensor) -> impl Fn(usize) -> &'a [T] + Sync {
    let (values, width) = (values::<T>(tensor), last_size(tensor));
    move |row| &values[row * width..][..width]
}

fn last_size(tensor: &Tensor) -> usize {
    tensor.size().last().map_or(1, |&size| size as usize)
}

/// `codes` are bytes, a block to a row, and `table` gives each byte's one or two values. `scales` has one for each block.
pub fn dequantise(codes: &Tensor, table: &Tensor, scales: &Tensor, kind: Kind) -> Tensor {
    const BAND: usize = 64;
    let (blocks, bytes, scales) = (codes.size()[0] as usize, last_size(codes), scales.to_kind(Kind::Float));
    let (width, table, scales) = (bytes * last_size(table), values::<f32>(table), values::<f32>(&scales));
    assert!(codes.kind() == Kind::Uint8 && codes.is_contiguous() && codes.device() == tch::Device::Cpu);
    // SAFETY: as just checked.
    let codes = unsafe { std::slice::from_raw_parts(codes.data_ptr().cast::<u8>(), blocks * bytes) };
    with_element!(kind, T => {
        let output = Output::<T>::new(blocks, width);
        split(blocks, THREAD_VALUES / width, |run| {
            for first in run.clone().step_by(BAND) {
                let span = first..run.end.min(first + BAND);
                // SAFETY: each block goes to one thread.
                let out = unsafe { output.part(first, 0, span.len() * width) };
                let (codes, scales) = (&codes[span.start * bytes..span.end * bytes], &scales[span]);
                if width == bytes { look_up::<T, 1>(codes, table, scales, out) } else { look_up::<T, 2>(codes, table, scales, out) }
            }
        });
        output.finish()
    })
}

/// `weight` is fp32.
pub fn rms_norm(input: &Tensor, weight: &Tensor, epsilon: f32, kind: Kind) -> Tensor {
    let weight = values::<f32>(weight);
    let [output] = with_element!(input.kind(), In => with_element!(kind, Out => {
        let x = rows_of::<In>(input);
        by_row::<Out, 1>(input, |row, [out]| rms_norm_row(x(row), weight, epsilon, out))
    }));
    output
}

pub fn rms_norm_backward(input: &Tensor, weight: &Tensor, epsilon: f32, gradient: &Tensor) -> Tensor {
    let weight = values::<f32>(weight);
    let [d_input] = with_element!(input.kind(), In => with_element!(gradient.kind(), Out => {
        let (x, dy) = (rows_of::<In>(input), rows_of::<Out>(gradient));
        by_row::<In, 1>(input, |row, [dx]| rms_norm_backward_row(x(row), weight, epsilon, dy(row), dx))
    }));
    d_input
}

pub fn rms_norm_weight_gradient(input: &Tensor, epsilon: f32, gradient: &Tensor) -> Tensor {
    let width = last_size(input);
    let rows = input.numel() / width;
    let shape = Tensor::empty([rows.div_ceil(BAND) as i64, width as i64], tch::kind::FLOAT_CPU);
    let [parts] = with_element!(input.kind(), In => with_element!(gradient.kind(), Out => {
        let (x, dy) = (rows_of::<In>(input), rows_of::<Out>(gradient));
        by_row::<f32, 1>(&shape, |band, [sums]| {
            sums.fill(0.0);
            (band * BAND..rows.min((band + 1) * BAND)).for_each(|row| add_weight_gradient(x(row), epsilon, dy(row), sums));
        })
    }));
    parts.sum_dim_intlist(0, false, Kind::Float)
}

/// `input` is `[tokens, heads, width]`, and `cos` and `sin` are `[tokens, width / 2]`. A `direction` of -1 turns back.
pub fn rotate(input: &Tensor, cos: &Tensor, sin: &Tensor, direction: f32) -> Tensor {
    let (tokens, cos, sin) = (input.flatten(1, -1), rows_of::<f32>(cos), rows_of::<f32>(sin));
    let [output] = with_element!(input.kind(), T => {
        let x = rows_of::<T>(&tokens);
        by_row::<T, 1>(&tokens, |token, [out]| rotate_heads(x(token), cos(token), sin(token), direction, out))
    });
    output.view_as(input)
}

pub fn swiglu(gate: &Tensor, up: &Tensor) -> Tensor {
    let [output] = with_element!(gate.kind(), T => {
        let (gates, ups) = (rows_of::<T>(gate), rows_of::<T>(up));
        by_row::<T, 1>(gate, |row, [out]| swiglu_row(gates(row), ups(row), out))
    });
    output
}

pub fn swiglu_backward(gate: &Tensor, up: &Tensor, gradient: &Tensor) -> [Tensor; 2] {
    with_element!(gate.kind(), T => {
        let (gates, ups, dy) = (rows_of::<T>(gate), rows_of::<T>(up), rows_of::<T>(gradient));
        by_row::<T, 2>(gate, |row, [d_gate, d_up]| swiglu_backward_row(gates(row), ups(row), dy(row), d_gate, d_up))
    })
}

/// Scales the values for which `keep(row's key, column)` holds, and zeroes the others.
pub fn mask(input: &Tensor, keys: &[u32], scale: f32, keep: impl Fn(u32, u32) -> bool + Sync + Copy) -> Tensor {
    let [output] = with_element!(input.kind(), T => {
        let x = rows_of::<T>(input);
        by_row::<T, 1>(input, |row, [out]| mask_row(x(row), keys[row], scale, keep, out))
    });
    output
}

/// From fp32 logits: each row's loss, and its gradient in `kind`.
pub fn cross_entropy(logits: &Tensor, targets: &[i64], kind: Kind) -> [Tensor; 2] {
    let (losses, scores) = (Output::<f32>::new(targets.len(), 1), rows_of::<f32>(logits));
    let [gradient] = with_element!(kind, T => by_row::<T, 1>(logits, |row, [gradient]| {
        let loss = cross_entropy_row(scores(row), targets[row] as usize, gradient);
        // SAFETY: each row goes to one thread.
        unsafe { losses.part(row, 0, 1)[0] = loss };
    }));
    [losses.finish().view([-1]), gradient]
}

#[inline(always)]
fn inverse_rms<T: Element>(x: &[T], epsilon: f32) -> f32 {
    1.0 / (dot(x, x) / x.len() as f32 + epsilon).sqrt()
}

vectorised! {
    fn look_up<T: Element, const N: usize>(codes: &[u8], table: &[f32], scales: &[f32], out: &mut [T]) {
        let table: &[[f32; N]; 256] = table.as_chunks().0.try_into().expect("an entry for each byte");
        let mut block = [0.0; luthier_arch::BLOCK];
        for ((out, codes), scale) in out.chunks_exact_mut(block.len()).zip(codes.chunks_exact(block.len() / N)).zip(scales) {
            block.as_chunks_mut().0.iter_mut().zip(codes).for_each(|(values, &code)| *values = table[usize::from(code)]);
            store_scaled(out, &block, *scale);
        }
    }

    fn rms_norm_row<In: Element, Out: Element>(x: &[In], weight: &[f32], epsilon: f32, out: &mut [Out]) {
        let scale = inverse_rms(x, epsilon);
        for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
            *out = Out::narrow(x.widen() * scale * weight);
        }
    }

    fn rms_norm_backward_row<In: Element, Out: Element>(x: &[In], weight: &[f32], epsilon: f32, dy: &[Out], dx: &mut [In]) {
        let mut scratch = Scratch::new();
        let ([], [weighted]) = scratch.buffers::<f32, 0, 1>([], [x.len()]);
        for ((weighted, dy), weight) in weighted.iter_mut().zip(dy).zip(weight) {
            *weighted = dy.widen() * weight;
        }
        let scale = inverse_rms(x, epsilon);
        let along_x = dot(weighted, x) * scale * scale / x.len() as f32;
        for ((dx, weighted), x) in dx.iter_mut().zip(weighted).zip(x) {
            *dx = In::narrow(x.widen().mul_add(-along_x, *weighted) * scale);
        }
    }

    fn add_weight_gradient<In: Element, Out: Element>(x: &[In], epsilon: f32, dy: &[Out], sums: &mut [f32]) {
        let scale = inverse_rms(x, epsilon);
        for ((sum, x), dy) in sums.iter_mut().zip(x).zip(dy) {
            *sum = (x.widen() * scale).mul_add(dy.widen(), *sum);
        }
    }

    fn rotate_heads<T: Element>(x: &[T], cos: &[f32], sin: &[f32], direction: f32, out: &mut [T]) {
        let half = cos.len();
        for (x, out) in x.chunks_exact(2 * half).zip(out.chunks_exact_mut(2 * half)) {
            let (first, second) = out.split_at_mut(half);
            let pairs = x.iter().zip(&x[half..]).zip(cos.iter().zip(sin));
            for ((first, second), ((a, b), (cos, sin))) in first.iter_mut().zip(second).zip(pairs) {
                let (a, b, sin) = (a.widen(), b.widen(), sin * direction);
                (*first, *second) = (T::narrow(a * cos - b * sin), T::narrow(b * cos + a * sin));
            }
        }
    }

    fn swiglu_row<T: Element>(gate: &[T], up: &[T], out: &mut [T]) {
        for ((out, gate), up) in out.iter_mut().zip(gate).zip(up) {
            *out = T::narrow(gate.widen() * sigmoid(gate.widen()) * up.widen());
        }
    }

    fn swiglu_backward_row<T: Element>(gate: &[T], up: &[T], dy: &[T], d_gate: &mut [T], d_up: &mut [T]) {
        for ((d_gate, d_up), ((gate, up), dy)) in d_gate.iter_mut().zip(d_up).zip(gate.iter().zip(up).zip(dy)) {
            let (gate, open) = (gate.widen(), sigmoid(gate.widen()));
            *d_gate = T::narrow(dy.widen() * up.widen() * open * gate.mul_add(1.0 - open, 1.0));
            *d_up = T::narrow(dy.widen() * gate * open);
        }
    }

    fn mask_row<T: Element>(x: &[T], key: u32, scale: f32, keep: impl Fn(u32, u32) -> bool, out: &mut [T]) {
        for (column, (out, x)) in out.iter_mut().zip(x).enumerate() {
            *out = T::narrow(x.widen() * if keep(key, column as u32) { scale } else { 0.0 });
        }
    }

    fn cross_entropy_row<T: Element>(logits: &[f32], target: usize, gradient: &mut [T]) -> f32 {
        let mut scratch = Scratch::new();
        let ([], [odds]) = scratch.buffers::<f32, 0, 1>([], [logits.len()]);
        odds.copy_from_slice(logits);
        let (shift, sum) = exponentiate(odds, 1.0);
        odds[target] -= sum;
        store_scaled(gradient, odds, 1.0 / sum);
        shift - logits[target] + sum.ln()
    }
}
