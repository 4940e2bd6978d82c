//! Compares a fused op with its plain form in fp32: the result and every gradient.

use luthier_arch::random::uniform;
use proptest::{prelude::*, test_runner::RngSeed};
use tch::{Kind, Tensor};

use crate::cpu::has_kernels;

pub fn cases(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() }
}

/// Tiny sizes, those round a tile's edge, and those past a kernel's largest block.
pub fn size() -> impl Strategy<Value = i64> {
    prop_oneof![3 => 1..5i64, 4 => 5..140i64, 1 => 1020..1100i64]
}

/// `op` takes fp32 tensors of these shapes, the kind to compute in, and whether to take the fused form.
pub fn check<const N: usize>(shapes: [&[i64]; N], op: impl Fn(&[Tensor; N], Kind, bool) -> Tensor) {
    let run = |kind, fused| {
        let inputs = std::array::from_fn(|index| noise(shapes[index], index as u64).set_requires_grad(true));
        let output = op(&inputs, kind, fused).to_kind(Kind::Float);
        (&output * noise(&output.size(), 99)).sum(Kind::Float).backward();
        [output.detach()].into_iter().chain(inputs.iter().map(Tensor::grad)).collect::<Vec<_>>()
    };
    let expected = run(Kind::Float, false);
    for (kind, tolerance) in
        [(Kind::Float, 2e-5), (Kind::BFloat16, 3e-2)].into_iter().filter(|(kind, _)| has_kernels(*kind))
    {
        for (index, (found, expected)) in run(kind, true).iter().zip(&expected).enumerate() {
            assert_eq!(found.defined(), expected.defined(), "result {index}");
            if expected.defined() {
                let largest = |tensor: &Tensor| tensor.abs().max().double_value(&[]);
                let error = largest(&(found - expected)) / largest(expected).max(1.0);
                assert!(error < tolerance, "result {index} in {kind:?} is off by {error}");
            }
        }
    }
}

/// Values that bf16 holds exactly.
pub fn noise(shape: &[i64], seed: u64) -> Tensor {
    let values: Vec<_> =
        (0..shape.iter().product::<i64>()).map(|index| 2.0 * uniform(&[seed, index as u64]) - 1.0).collect();
    Tensor::from_slice(&values).reshape(shape).to_kind(Kind::BFloat16).to_kind(Kind::Float)
}
