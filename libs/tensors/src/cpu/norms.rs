//! Layer and RMS norms over the last dimension. Gains and biases are fp32.

use tch::{Kind, Tensor};

use super::{
    math::{Element, dot, reduce},
    rows::{by_row, last_size, rows_of},
    workers::{Output, Scratch, split, values},
};

/// Rows whose weight gradients are summed together. Fixed, so that the total does not depend on the threads.
const BAND: usize = 32;

/// With a bias it is a layer norm, which takes each row's mean away.
pub fn forward(input: &Tensor, gain: &Tensor, bias: Option<&Tensor>, epsilon: f32, kind: Kind) -> Tensor {
    let (gain, bias) = (values::<f32>(gain), bias.map(values::<f32>));
    let [output] = with_element!(input.kind(), In => with_element!(kind, Out => {
        let x = rows_of::<In>(input);
        by_row::<Out, 1>(input, |row, [out]| forward_row(x(row), gain, bias, epsilon, out))
    }));
    output
}

/// The input's gradient, and as `[bands, 2, width]` the terms of the gain's and the bias's.
pub fn backward(input: &Tensor, gain: &Tensor, is_centred: bool, epsilon: f32, gradient: &Tensor) -> [Tensor; 2] {
    let (gain, width) = (values::<f32>(gain), last_size(input));
    let rows = input.numel() / width;
    let terms = Output::<f32>::new(rows.div_ceil(BAND), 2 * width);
    let d_input = with_element!(input.kind(), In => with_element!(gradient.kind(), Out => {
        let (x, dy, d_input) = (rows_of::<In>(input), rows_of::<Out>(gradient), Output::<In>::new(rows, width));
        split(rows.div_ceil(BAND), 1, |bands| {
            let mut scratch = Scratch::new();
            let ([], [normed, weighted]) = scratch.buffers::<f32, 0, 2>([], [width; 2]);
            for band in bands {
                // SAFETY: each band, with its rows, goes to one thread.
                let sums = unsafe { terms.part(band, 0, 2 * width) };
                sums.fill(0.0);
                for row in band * BAND..rows.min((band + 1) * BAND) {
                    // SAFETY: as above.
                    let dx = unsafe { d_input.part(row, 0, width) };
                    backward_row(x(row), gain, (is_centred, epsilon), dy(row), [normed, weighted, sums], dx);
                }
            }
        });
        d_input.finish()
    }));
    [d_input.view_as(input), terms.finish().view([-1, 2, width as i64])]
}

#[inline(always)]
fn mean<T: Element>(x: &[T], term: impl Fn(f32) -> f32) -> f32 {
    reduce(x, x, 0.0, |x, _| term(x.widen()), |a, b| a + b) / x.len() as f32
}

/// What is taken from each value, and what the rest is multiplied by.
#[inline(always)]
fn moments<T: Element>(x: &[T], is_centred: bool, epsilon: f32) -> (f32, f32) {
    let centre = if is_centred { mean(x, |x| x) } else { 0.0 };
    (centre, 1.0 / (mean(x, |x| (x - centre) * (x - centre)) + epsilon).sqrt())
}

vectorised! {
    fn forward_row<In: Element, Out: Element>(x: &[In], gain: &[f32], bias: Option<&[f32]>, epsilon: f32, out: &mut [Out]) {
        let ((centre, scale), share) = (moments(x, bias.is_some(), epsilon), f32::from(bias.is_some()));
        for ((out, x), (gain, bias)) in out.iter_mut().zip(x).zip(gain.iter().zip(bias.unwrap_or(gain))) {
            *out = Out::narrow(((x.widen() - centre) * scale).mul_add(*gain, bias * share));
        }
    }

    fn backward_row<In: Element, Out: Element>(x: &[In], gain: &[f32], settings: (bool, f32), dy: &[Out], buffers: [&mut [f32]; 3], dx: &mut [In]) {
        let ((centre, scale), [normed, weighted, sums]) = (moments(x, settings.0, settings.1), buffers);
        for ((normed, weighted), ((x, dy), gain)) in normed.iter_mut().zip(&mut *weighted).zip(x.iter().zip(dy).zip(gain)) {
            (*normed, *weighted) = ((x.widen() - centre) * scale, dy.widen() * gain);
        }
        let (d_gain, d_bias) = sums.split_at_mut(x.len());
        for ((d_gain, d_bias), (normed, dy)) in d_gain.iter_mut().zip(d_bias).zip(normed.iter().zip(dy)) {
            (*d_gain, *d_bias) = (normed.mul_add(dy.widen(), *d_gain), *d_bias + dy.widen());
        }
        let (along, level) = (dot(weighted, normed) / x.len() as f32, if settings.0 { mean(weighted, |x| x) } else { 0.0 });
        for ((dx, weighted), normed) in dx.iter_mut().zip(weighted).zip(normed) {
            *dx = In::narrow(normed.mul_add(-along, *weighted - level) * scale);
        }
    }
}
