//! Attention over packed sequences, none of which sees another.

use std::{cell::OnceCell, ops::Range};

use tch::{Device, Kind, Tensor};

use super::is_fused;
use crate::{autograd::differentiable, cpu::attention as kernel, device, shim};

/// Where the sequences lie among a pass's tokens.
pub struct Segments {
    offsets: Vec<usize>,
    on_device: OnceCell<Tensor>,
}

impl Segments {
    pub fn new(lengths: impl IntoIterator<Item = usize>) -> Self {
        let ends = lengths.into_iter().scan(0, |end, length| {
            *end += length;
            Some(*end)
        });
        Self { offsets: [0].into_iter().chain(ends).collect(), on_device: OnceCell::new() }
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.offsets.windows(2).map(|pair| pair[0]..pair[1])
    }

    /// Each sequence's rows of `packed`.
    pub fn split(&self, packed: &Tensor) -> Vec<Tensor> {
        packed.split_with_sizes(self.ranges().map(|range| range.len() as i64).collect::<Vec<_>>(), 0)
    }

    fn longest(&self) -> i64 {
        self.ranges().map(|range| range.len() as i64).max().unwrap_or(0)
    }

    fn tokens(&self) -> i64 {
        self.offsets[self.offsets.len() - 1] as i64
    }

    fn offsets_on(&self, device: Device) -> &Tensor {
        self.on_device.get_or_init(|| match self.offsets.len() {
            // Generation has new offsets at every layer, and a copy to the device would wait for it each time.
            2 => Tensor::arange_start_step(0, self.tokens() + 1, self.tokens(), (Kind::Int, device)),
            _ => Tensor::from_slice(&self.offsets.iter().map(|&offset| offset as i32).collect::<Vec<_>>())
                .to_device(device),
        })
    }
}

#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub queries: &'a Segments,
    pub keys: &'a Segments,
    /// A sequence's last query sees all of its keys, and each earlier one sees one fewer.
    pub causal: bool,
    /// With `causal`, the most keys that a query sees.
    pub window: Option<usize>,
    pub scale: f64,
    /// Scaled scores pass through `cap * tanh(score / cap)`.
    pub cap: Option<f64>,
    /// `[heads, longest query, longest key]`, added to each sequence's scores.
    pub bias: Option<&'a Tensor>,
}

impl Attention<'_> {
    /// Each is `[tokens, heads, width]`. Groups of query heads may share a key and value head.
    pub fn apply(self, query: &Tensor, key: &Tensor, value: &Tensor) -> Tensor {
        self.assert_fits(query, key, value);
        let (width, device) = (query.size()[2], query.device());
        let has_flash = || {
            device.is_cuda()
                && query.kind() != Kind::Float
                && self.cap.is_none()
                && width % 8 == 0
                && width <= 128
                && device::has_bf16(device)
        };
        let inputs = [query, key, value].map(Tensor::contiguous);
        match self.bias {
            None if is_fused(query) && width % 2 == 0 => self.fused(inputs),
            None if has_flash() => self.flash(&inputs),
            _ => self.plain(&inputs),
        }
    }

    /// The kernels trust these.
    fn assert_fits(self, query: &Tensor, key: &Tensor, value: &Tensor) {
        let (queries, keys) = (query.size(), key.size());
        assert!(keys == value.size() && queries[1] % keys[1] == 0 && queries[2] == keys[2]);
        assert_eq!([self.queries.tokens(), self.keys.tokens()], [queries[0], keys[0]]);
        assert!(self.queries.offsets.len() == self.keys.offsets.len() && (self.causal || self.window.is_none()));
        assert!(self.cap.is_none() || self.bias.is_none());
        let least_keys = |queries: Range<usize>| if self.causal { queries.len() } else { 1 };
        assert!(self.queries.ranges().zip(self.keys.ranges()).all(|(queries, keys)| keys.len() >= least_keys(queries)));
    }

    fn plain(self, [query, key, value]: &[Tensor; 3]) -> Tensor {
        let group = query.size()[1] / key.size()[1];
        let [keys, values] =
            [key, value].map(|shared| self.keys.split(&shared.repeat_interleave_self_int(group, 1, None)));
        let one_sequence = |((query, key), value): ((&Tensor, &Tensor), &Tensor)| {
            let (queries, keys) = (query.size()[0], key.size()[0]);
            let is_triangle =
                self.causal && queries == keys && self.window.is_none() && self.bias.is_none() && self.cap.is_none();
            let mask = (!is_triangle).then(|| {
                let mut visible = Tensor::ones([queries, keys], (Kind::Bool, query.device()));
                if self.causal {
                    visible = visible
                        .tril(keys - queries)
                        .triu(keys - queries + 1 - self.window.map_or(keys, |window| window as i64));
                }
                let biased = |bias: &Tensor| {
                    bias.narrow(1, 0, queries)
                        .narrow(2, 0, keys)
                        .to_kind(query.kind())
                        .masked_fill(&visible.logical_not(), f64::NEG_INFINITY)
                };
                self.bias.map_or_else(|| visible.shallow_clone(), biased)
            });
            let [query, key, value] = [query, key, value].map(|tensor| tensor.transpose(0, 1).unsqueeze(0));
            let mixed = match (self.cap, mask) {
                (Some(cap), Some(visible)) => {
                    let scores =
                        (query.matmul(&key.transpose(-1, -2)).to_kind(Kind::Float) * (self.scale / cap)).tanh() * cap;
                    scores
                        .masked_fill(&visible.logical_not(), f64::NEG_INFINITY)
                        .softmax(-1, None)
                        .to_kind(value.kind())
                        .matmul(&value)
                }
                (_, mask) => Tensor::scaled_dot_product_attention(
                    &query,
                    &key,
                    &value,
                    mask,
                    0.0,
                    is_triangle,
                    self.scale,
                    false,
                ),
            };
            mixed.squeeze_dim(0).transpose(0, 1)
        };
        Tensor::cat(&self.queries.split(query).iter().zip(&keys).zip(&values).map(one_sequence).collect::<Vec<_>>(), 0)
    }

    fn flash(self, inputs: &[Tensor; 3]) -> Tensor {
        let [query, key, value] = inputs.each_ref().map(Tensor::as_ptr);
        let [query_offsets, key_offsets] =
            [self.queries, self.keys].map(|segments| segments.offsets_on(inputs[0].device()).as_ptr());
        let (queries, keys, window) =
            (self.queries.longest(), self.keys.longest(), self.window.map_or(0, |window| window as i64));
        // SAFETY: the handles are live, and the shim stores a new tensor.
        unsafe {
            shim::tensor_from(|out| {
                shim::luthier_flash_attention(
                    query,
                    key,
                    value,
                    query_offsets,
                    key_offsets,
                    queries,
                    keys,
                    self.causal,
                    self.scale,
                    window,
                    out,
                )
            })
        }
    }

    fn fused(self, inputs: [Tensor; 3]) -> Tensor {
        let sequences = self.queries.ranges().zip(self.keys.ranges()).map(Into::into).collect();
        let plan = kernel::Plan {
            sequences,
            causal: self.causal,
            window: self.window,
            scale: self.scale as f32,
            cap: self.cap.map(|cap| cap as f32),
        };
        let [output, log_sums] = kernel::forward(&plan, inputs.each_ref());
        let (results, saved) = ([output.detach(), log_sums], inputs.each_ref().map(Tensor::shallow_clone));
        differentiable(output, &inputs.each_ref().map(Some), move |gradient| {
            kernel::backward(&plan, saved.each_ref(), &results, gradient).map(Some).into()
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ops::reference::{cases, check, noise};

    proptest! {
        #![proptest_config(cases(60))]

        #[test]
        fn fused_matches_plain(
            lengths in prop::collection::vec((prop_oneof![1..3usize, 1..200usize], prop_oneof![Just(0), 0..150usize]), 1..4),
            (key_heads, group, width) in (1..3i64, 1..4i64, prop::sample::select(&[2, 12, 64, 128i64][..])),
            (causal, window) in prop_oneof![Just((false, None)), (Just(true), prop::option::of(1..100usize))],
            cap in prop::option::of(0.5..4.0),
        ) {
            let queries = Segments::new(lengths.iter().map(|(new, _)| *new));
            let keys = Segments::new(lengths.iter().map(|(new, cached)| new + cached));
            let attention = Attention { queries: &queries, keys: &keys, causal, window, scale: 0.4, cap, bias: None };
            for segments in [&queries, &keys] {
                let offsets = Vec::<i32>::try_from(segments.offsets_on(Device::Cpu)).unwrap();
                assert_eq!(offsets.iter().map(|&end| end as usize).collect::<Vec<_>>(), segments.offsets);
            }
            let shared = [keys.tokens(), key_heads, width];
            check([&[queries.tokens(), key_heads * group, width], &shared, &shared], |inputs, kind, fused| {
                if fused { attention.fused(inputs.each_ref().map(|input| input.to_kind(kind))) } else { attention.plain(inputs) }
            });
        }
    }

    #[test]
    fn a_bias_is_added_to_the_scores() {
        let (segments, x, bias) = (Segments::new([5]), noise(&[5, 2, 4], 1), noise(&[2, 5, 5], 2));
        let attention = Attention {
            queries: &segments,
            keys: &segments,
            causal: false,
            window: None,
            scale: 1.0,
            cap: None,
            bias: Some(&bias),
        };
        let heads = x.transpose(0, 1);
        let expected = (heads.matmul(&heads.transpose(1, 2)) + &bias).softmax(-1, Kind::Float).matmul(&heads);
        assert!(attention.apply(&x, &x, &x).allclose(&expected.transpose(0, 1), 1e-5, 1e-6, false));
    }
}
