//! Scalar arithmetic in forms that the compiler turns into vector code.

use bytemuck::Pod;
use half::bf16;
use tch::Kind;

const LANES: usize = 32;

pub trait Element: Pod + Send + Sync {
    const KIND: Kind;
    /// Values in 32 bits. The micro-kernel reads that many consecutive rows of its right operand together.
    const GROUP: usize = 4 / size_of::<Self>();

    fn widen(self) -> f32;
    fn narrow(value: f32) -> Self;
}

impl Element for f32 {
    const KIND: Kind = Kind::Float;

    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }
}

impl Element for bf16 {
    const KIND: Kind = Kind::BFloat16;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = value.to_bits();
        let nearest_even = bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16;
        Self::from_bits(if value.is_nan() { 0x7fc0 } else { nearest_even } as u16)
    }
}

/// Within two units in the last place. It is 0 below -60, which keeps slow subnormal numbers out of later products.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest whole number in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let x = if x > 88.0 { 88.0 } else { x };
    let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let twos = rounded - ROUNDER;
    let rest = twos.mul_add(2.121_944_4e-4, twos.mul_add(-0.693_359_4, x));
    let series = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]
        .iter()
        .fold(1.0 / 720.0, |sum: f32, &term| sum.mul_add(rest, term));
    let power = f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()));
    if x < -60.0 { 0.0 } else { series * power }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Combines `term(a[i], b[i])` over all `i`, in lanes, so that the order is fixed and vectorises.
#[inline(always)]
pub fn reduce<A: Copy, B: Copy>(
    a: &[A],
    b: &[B],
    start: f32,
    term: impl Fn(A, B) -> f32,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    let ((a_runs, a_rest), (b_runs, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [start; LANES];
    for (a, b) in a_runs.iter().zip(b_runs) {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], term(a[lane], b[lane]));
        }
    }
    for half in [16, 8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    a_rest.iter().zip(b_rest).fold(lanes[0], |total, (&a, &b)| combine(total, term(a, b)))
}

#[inline(always)]
pub fn dot<A: Element, B: Element>(a: &[A], b: &[B]) -> f32 {
    reduce(a, b, 0.0, |a, b| a.widen() * b.widen(), |x, y| x + y)
}

/// Replaces each score with `exp(scale * score - shift)`, where the shift makes the largest 1. Gives the shift and the sum.
#[inline(always)]
pub fn exponentiate(scores: &mut [f32], scale: f32) -> (f32, f32) {
    let shift = scale * reduce(scores, scores, f32::NEG_INFINITY, |score, _| score, |x, y| if y > x { y } else { x });
    for score in scores.iter_mut() {
        *score = exp(score.mul_add(scale, -shift));
    }
    (shift, reduce(scores, scores, 0.0, |score, _| score, |x, y| x + y))
}

#[inline(always)]
pub fn store_scaled<T: Element>(out: &mut [T], values: &[f32], scale: f32) {
    for (out, value) in out.iter_mut().zip(values) {
        *out = T::narrow(value * scale);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_and_rounding_match_their_references() {
        for x in (-6000..8000).map(|step| step as f32 * 0.009_99) {
            assert!((exp(x) / x.exp() - 1.0).abs() < 4e-7, "{x}");
            assert_eq!(bf16::narrow(x), bf16::from_f32(x));
        }
        assert!(
            exp(f32::NEG_INFINITY) == 0.0 && exp(f32::NAN).is_nan() && bf16::narrow(f32::from_bits(u32::MAX)).is_nan()
        );
    }
}
