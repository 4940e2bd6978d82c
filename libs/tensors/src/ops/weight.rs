//! A linear layer's weight, dense or quantised.

use std::rc::Rc;

use tch::{Kind, Tensor};

use crate::{cpu::rows, device::is_fused};

#[derive(Clone)]
pub struct Weight {
    held: Rc<Held>,
    /// It is stored as `[inputs, outputs]`.
    transposed: bool,
}

enum Held {
    Dense(Tensor),
    Quantised(Quantised),
}

pub struct Quantised {
    /// Bytes, a block to a row.
    pub codes: Tensor,
    /// fp32 `[256, values in a byte]`
    pub table: Tensor,
    /// `[blocks, 1]`
    pub scales: Tensor,
    pub shape: [i64; 2],
}

impl Weight {
    pub fn new(values: Tensor, transposed: bool) -> Self {
        Self { held: Rc::new(Held::Dense(values)), transposed }
    }

    pub fn quantised(blocks: Quantised, transposed: bool) -> Self {
        Self { held: Rc::new(Held::Quantised(blocks)), transposed }
    }

    /// `[outputs, inputs]`. A quantised weight exists in this form only while it is used.
    pub fn values(&self, kind: Kind) -> Tensor {
        let stored = match &*self.held {
            Held::Dense(values) => values.to_kind(kind),
            Held::Quantised(blocks) => blocks.values(kind, is_fused(blocks.codes.device(), kind)),
        };
        if self.transposed { stored.tr() } else { stored }
    }

    /// As it is stored.
    pub(super) fn dense(&self) -> Option<&Tensor> {
        if let Held::Dense(values) = &*self.held { Some(values) } else { None }
    }

    pub(super) fn is_transposed(&self) -> bool {
        self.transposed
    }
}

impl Quantised {
    fn values(&self, kind: Kind, fused: bool) -> Tensor {
        let Self { codes, table, scales, shape } = self;
        let blocks = match fused {
            true => rows::dequantise(codes, table, scales, kind),
            false => (Tensor::embedding(table, &codes.to_kind(Kind::Int), -1, false, false).flatten(1, -1) * scales)
                .to_kind(kind),
        };
        // The last block may be padded.
        blocks.view(-1).narrow(0, 0, shape[0] * shape[1]).view(*shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cpu::has_kernels, ops::reference::noise};

    #[test]
    fn fused_matches_plain() {
        for (per_byte, kind) in
            [(1, Kind::Float), (2, Kind::Float), (2, Kind::BFloat16)].into_iter().filter(|(_, kind)| has_kernels(*kind))
        {
            let codes = (noise(&[700, 64 / per_byte], 1).abs() * 255).to_kind(Kind::Uint8);
            let blocks =
                Quantised { codes, table: noise(&[256, per_byte], 2), scales: noise(&[700, 1], 3), shape: [447, 100] };
            assert!(blocks.values(kind, true).equal(&blocks.values(kind, false)));
        }
    }
}
