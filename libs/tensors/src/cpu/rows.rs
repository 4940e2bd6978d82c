//! Kernels that treat each row on its own, in one pass over memory. Inputs are contiguous.

use tch::{Kind, Tensor};

use super::{
    math::{Element, exponentiate, store_scaled},
    workers::{Output, Scratch, split, values},
};

/// Values below which a second thread costs more than it saves.
const THREAD_VALUES: usize = 16384;

/// `N` tensors shaped like `like`, filled by `fill(row, outputs)`. A row is the last dimension.
pub(super) fn by_row<Out: Element, const N: usize>(
    like: &Tensor,
    fill: impl Fn(usize, [&mut [Out]; N]) + Sync,
) -> [Tensor; N] {
    let width = last_size(like);
    let rows = like.numel() / width;
    let outputs = [(); N].map(|()| Output::<Out>::new(rows, width));
    // SAFETY: each row goes to one thread.
    split(rows, THREAD_VALUES / width, |run| {
        run.for_each(|row| fill(row, outputs.each_ref().map(|output| unsafe { output.part(row, 0, width) })))
    });
    outputs.map(|output| output.finish().view_as(like))
}

pub(super) fn rows_of<'a, T: Element>(tensor: &'a Tensor) -> impl Fn(usize) -> &'a [T] + Sync {
    let (values, width) = (values::<T>(tensor), last_size(tensor));
    move |row| &values[row * width..][..width]
}

pub(super) fn last_size(tensor: &Tensor) -> usize {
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

/// `input` is `[tokens, heads, width]`, and `cos` and `sin` are `[tokens, width / 2]`. A `direction` of -1 turns back.
pub fn rotate(input: &Tensor, cos: &Tensor, sin: &Tensor, direction: f32) -> Tensor {
    let (tokens, cos, sin) = (input.flatten(1, -1), rows_of::<f32>(cos), rows_of::<f32>(sin));
    let [output] = with_element!(input.kind(), T => {
        let x = rows_of::<T>(&tokens);
        by_row::<T, 1>(&tokens, |token, [out]| rotate_heads(x(token), cos(token), sin(token), direction, out))
    });
    output.view_as(input)
}

/// Scales the values for which `keep(row's key, column)` holds, and zeroes the others. With an fp32 `residual` to add
/// to, the result is fp32; otherwise it is of `kind`.
pub fn mask(
    input: &Tensor,
    keys: &[u32],
    (scale, keep): (f32, impl Fn(u32, u32) -> bool + Sync + Copy),
    residual: Option<&Tensor>,
    kind: Kind,
) -> Tensor {
    let residual = residual.map(rows_of::<f32>);
    let [output] = with_element!(input.kind(), In => with_element!(residual.as_ref().map_or(kind, |_| Kind::Float), Out => {
        let x = rows_of::<In>(input);
        by_row::<Out, 1>(input, |row, [out]| mask_row(x(row), keys[row], scale, keep, residual.as_ref().map(|rows| rows(row)), out))
    }));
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

vectorised! {
    fn look_up<T: Element, const N: usize>(codes: &[u8], table: &[f32], scales: &[f32], out: &mut [T]) {
        let table: &[[f32; N]; 256] = table.as_chunks().0.try_into().expect("an entry for each byte");
        let mut block = [0.0; luthier_arch::BLOCK];
        for ((out, codes), scale) in out.chunks_exact_mut(block.len()).zip(codes.chunks_exact(block.len() / N)).zip(scales) {
            block.as_chunks_mut().0.iter_mut().zip(codes).for_each(|(values, &code)| *values = table[usize::from(code)]);
            store_scaled(out, &block, *scale);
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

    fn mask_row<In: Element, Out: Element>(x: &[In], key: u32, scale: f32, keep: impl Fn(u32, u32) -> bool, residual: Option<&[f32]>, out: &mut [Out]) {
        let factor = |column: usize| if keep(key, column as u32) { scale } else { 0.0 };
        match residual {
            Some(residual) => for (column, (out, (x, residual))) in out.iter_mut().zip(x.iter().zip(residual)).enumerate() {
                *out = Out::narrow(x.widen().mul_add(factor(column), *residual));
            },
            None => for (column, (out, x)) in out.iter_mut().zip(x).enumerate() {
                *out = Out::narrow(x.widen() * factor(column));
            },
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
