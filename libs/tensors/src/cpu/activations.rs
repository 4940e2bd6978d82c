//! An MLP's activation, alone or as a gate on other values.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use luthier_arch::Activation;
use tch::Tensor;

use super::{
    math::{Element, exp, sigmoid},
    rows::{by_row, rows_of},
};

/// The square root of 2 / pi.
const SLOPE: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

/// Runs `$body` with `$curve` as a function that gives the activation and its derivative.
macro_rules! with_curve {
    ($activation:expr, $curve:ident => $body:expr) => {
        with_curve!($activation, $curve, $body, Silu silu, Gelu gelu, GeluTanh gelu_tanh, Relu relu)
    };
    ($activation:expr, $curve:ident, $body:expr, $($name:ident $function:ident),*) => {
        match $activation {$(
            Activation::$name => {
                use $function as $curve;
                $body
            }
        )*}
    };
}

pub fn forward(activation: Activation, input: &Tensor, up: Option<&Tensor>) -> Tensor {
    let [output] = with_element!(input.kind(), T => {
        let (x, up) = (rows_of::<T>(input), up.map(rows_of::<T>));
        by_row::<T, 1>(input, |row, [out]| forward_row(activation, x(row), up.as_ref().map(|up| up(row)), out))
    });
    output
}

/// The gradient of `input`, and of any `up`.
pub fn backward(activation: Activation, input: &Tensor, up: Option<&Tensor>, gradient: &Tensor) -> Vec<Tensor> {
    with_element!(input.kind(), T => {
        let (x, dy) = (rows_of::<T>(input), rows_of::<T>(gradient));
        match up.map(rows_of::<T>) {
            Some(up) => by_row::<T, 2>(input, |row, out| gated_backward_row(activation, [x(row), up(row), dy(row)], out)).into(),
            None => by_row::<T, 1>(input, |row, [dx]| backward_row(activation, x(row), dy(row), dx)).into(),
        }
    })
}

#[inline(always)]
fn silu(x: f32) -> (f32, f32) {
    let open = sigmoid(x);
    (x * open, open * x.mul_add(1.0 - open, 1.0))
}

/// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, which is within 1e-7.
#[inline(always)]
fn gelu(x: f32) -> (f32, f32) {
    let (density, t) = (0.5 * SLOPE * exp(-0.5 * x * x), 1.0 / x.abs().mul_add(0.231_641_9, 1.0));
    let series = [-1.821_256, 1.781_477_9, -0.356_563_78, 0.319_381_53];
    let tail = density * t * series.iter().fold(1.330_274_4, |sum: f32, &term| sum.mul_add(t, term));
    let open = if x > 0.0 { 1.0 - tail } else { tail };
    (x * open, x.mul_add(density, open))
}

#[inline(always)]
fn gelu_tanh(x: f32) -> (f32, f32) {
    let cubic = 0.044_715 * x * x;
    let open = sigmoid(2.0 * SLOPE * x.mul_add(cubic, x));
    (x * open, (x * open * (1.0 - open)).mul_add(2.0 * SLOPE * cubic.mul_add(3.0, 1.0), open))
}

#[inline(always)]
fn relu(x: f32) -> (f32, f32) {
    if x <= 0.0 { (0.0, 0.0) } else { (x, 1.0) }
}

vectorised! {
    fn forward_row<T: Element>(activation: Activation, x: &[T], up: Option<&[T]>, out: &mut [T]) {
        with_curve!(activation, curve => match up {
            Some(up) => for ((out, x), up) in out.iter_mut().zip(x).zip(up) {
                *out = T::narrow(curve(x.widen()).0 * up.widen());
            },
            None => for (out, x) in out.iter_mut().zip(x) {
                *out = T::narrow(curve(x.widen()).0);
            },
        })
    }

    fn backward_row<T: Element>(activation: Activation, x: &[T], dy: &[T], dx: &mut [T]) {
        with_curve!(activation, curve => for (dx, (x, dy)) in dx.iter_mut().zip(x.iter().zip(dy)) {
            *dx = T::narrow(curve(x.widen()).1 * dy.widen());
        })
    }

    fn gated_backward_row<T: Element>(activation: Activation, inputs: [&[T]; 3], outputs: [&mut [T]; 2]) {
        let ([x, up, dy], [dx, d_up]) = (inputs, outputs);
        with_curve!(activation, curve => for ((dx, d_up), ((x, up), dy)) in dx.iter_mut().zip(d_up).zip(x.iter().zip(up).zip(dy)) {
            let (value, slope) = curve(x.widen());
            (*dx, *d_up) = (T::narrow(dy.widen() * up.widen() * slope), T::narrow(dy.widen() * value));
        })
    }
}
