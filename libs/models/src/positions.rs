//! How a stack of blocks learns where its tokens stand, other than by rotation.

use luthier_arch::{ModelConfig, Positions as Scheme};
use tch::{Device, Kind, Tensor};

pub(crate) enum Positions {
    None,
    /// A row for each position, from `offset` on, that is added to the embedding.
    Added {
        table: Tensor,
        offset: i64,
    },
    /// T5's `[buckets, heads]`, and the bucket of each distance from `-n` to `n`. Those beyond share the outermost.
    Relative {
        table: Tensor,
        buckets: Tensor,
    },
}

impl Positions {
    /// `stored` is the stack's own table, where it has one.
    pub fn new(config: &ModelConfig, stored: Option<Tensor>, device: Device) -> Self {
        match (config.positions, stored) {
            (Some(Scheme::Learned { offset }), Some(table)) => Self::Added { table, offset: offset as i64 },
            (Some(Scheme::Relative { buckets, distance }), Some(table)) => Self::Relative {
                table,
                buckets: relative_buckets(buckets as i64, distance as i64, config.causal).to_device(device),
            },
            (Some(Scheme::Sinusoidal { offset, steps }), _) => {
                let count = |count: usize| Tensor::arange(count as i64, tch::kind::DOUBLE_CPU);
                let angles = (count(config.context) + offset as f64)
                    .outer(&(count(config.width / 2) * (-1e4f64.ln() / steps as f64)).exp());
                Self::Added {
                    table: Tensor::cat(&[angles.sin(), angles.cos()], 1).to_kind(Kind::Float).to_device(device),
                    offset: 0,
                }
            }
            _ => Self::None,
        }
    }

    pub fn add_to(&self, embedded: Tensor, positions: &Tensor) -> Tensor {
        let Self::Added { table, offset } = self else { return embedded };
        embedded + Tensor::embedding(table, &(positions + *offset), -1, false, false)
    }

    /// As attention takes it, for sequences of up to `longest` tokens.
    pub fn bias(&self, longest: i64) -> Option<Tensor> {
        let Self::Relative { table, buckets } = self else { return None };
        let reach = buckets.size()[0] / 2;
        let places = Tensor::arange_start(reach + 1 - longest, reach + longest, (Kind::Int64, buckets.device()))
            .clamp(0, 2 * reach);
        Some(Tensor::embedding(table, &buckets.index_select(0, &places), -1, false, false).tr().contiguous())
    }
}

/// Near distances have a bucket each, and far ones share buckets that widen geometrically. A distance on an edge falls
/// as it does in Transformers only with this fp32 arithmetic.
fn relative_buckets(count: i64, reach: i64, causal: bool) -> Tensor {
    let (ahead, count) =
        (Tensor::arange_start(-reach, reach + 1, tch::kind::INT64_CPU), if causal { count } else { count / 2 });
    let (distances, exact) = (if causal { ahead.neg().clamp_min(0) } else { ahead.abs() }, count / 2);
    let share = (distances.clamp_min(1).to_kind(Kind::Float) / exact).log() / (reach as f64 / exact as f64).ln();
    let far = ((share * (count - exact)).to_kind(Kind::Int64) + exact).clamp_max(count - 1);
    distances.where_self(&distances.lt(exact), &far) + ahead.gt(0) * if causal { 0 } else { count }
}
