//! Attention over packed sequences, none of which sees another.

use std::{cell::OnceCell, ops::Range};

use tch::{Device, Kind, Tensor};

use super::{Dropout, is_fused};
use crate::{
    autograd::differentiable,
    cpu::{attention as kernel, decoding},
    device, shim,
};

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
    /// fp32 `[heads, 2 * n - 1]` for sequences of up to `n` keys: what is added to a score, by how far its key lies after
    /// its query. The middle is for no distance.
    pub bias: Option<&'a Tensor>,
    /// On the weights, with a key for each query.
    pub dropout: Option<Dropout<'a>>,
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
                && self.bias.is_none()
                && self.dropout.is_none()
                && width % 8 == 0
                && width <= 128
                && device::has_bf16(device)
        };
        let inputs = [query, key, value].map(Tensor::contiguous);
        if is_fused(query) && width % 2 == 0 {
            self.fused(inputs)
        } else if has_flash() {
            self.flash(&inputs)
        } else {
            self.plain(&inputs)
        }
    }

    /// Without gradients, and with each sequence's own `[keys, 2, heads, width]` of keys and values in place of `self.keys`.
    pub fn apply_to_caches(self, query: &Tensor, caches: &[Tensor]) -> Tensor {
        if is_fused(query) && self.queries.longest() == 1 {
            let scoring =
                decoding::Scoring { scale: self.scale as f32, cap: self.cap.map(|cap| cap as f32), bias: self.bias };
            return decoding::attend(&query.contiguous(), caches, scoring);
        }
        let keys = &Segments::new(caches.iter().map(|cache| cache.size()[0] as usize));
        let packed = if let [only] = caches { only.shallow_clone() } else { Tensor::cat(caches, 0) };
        Attention { keys, ..self }.apply(query, &packed.select(1, 0), &packed.select(1, 1))
    }

    /// Each one's rows among the queries and among the keys.
    pub(super) fn sequences(self) -> Vec<[Range<usize>; 2]> {
        self.queries.ranges().zip(self.keys.ranges()).map(Into::into).collect()
    }

    /// The kernels trust these.
    fn assert_fits(self, query: &Tensor, key: &Tensor, value: &Tensor) {
        let (queries, keys) = (query.size(), key.size());
        assert!(keys == value.size() && queries[1] % keys[1] == 0 && queries[2] == keys[2]);
        assert_eq!([self.queries.tokens(), self.keys.tokens()], [queries[0], keys[0]]);
        assert!(self.queries.offsets.len() == self.keys.offsets.len() && (self.causal || self.window.is_none()));
        assert!(self.cap.is_none() || self.bias.is_none());
        assert!(self.bias.is_none_or(|bias| bias.size()[1] >= 2 * self.keys.longest() - 1));
        let least_keys = |queries: Range<usize>| if self.causal || self.bias.is_some() { queries.len() } else { 1 };
        assert!(self.queries.ranges().zip(self.keys.ranges()).all(|(queries, keys)| keys.len() >= least_keys(queries)));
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
        let plan = kernel::Plan {
            sequences: self.sequences(),
            causal: self.causal,
            window: self.window,
            scale: self.scale as f32,
            cap: self.cap.map(|cap| cap as f32),
            dropout: self.dropout.map(Dropout::mask),
        };
        let [output, log_sums] = kernel::forward(&plan, inputs.each_ref(), self.bias);
        let (results, saved) = ([output.detach(), log_sums], inputs.each_ref().map(Tensor::shallow_clone));
        let ([query, key, value], bias) = (inputs.each_ref().map(Some), self.bias.map(Tensor::shallow_clone));
        differentiable(output, &[query, key, value, self.bias], move |gradient| {
            kernel::backward(&plan, saved.each_ref(), bias.as_ref(), &results, gradient).into()
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ops::{
        DropoutKeys,
        reference::{cases, check, noise},
    };

    proptest! {
        #![proptest_config(cases(60))]

        #[test]
        fn fused_matches_plain(
            lengths in prop::collection::vec((prop_oneof![1..3usize, 1..200usize], prop_oneof![Just(0), 0..150usize]), 1..4),
            (key_heads, group, width) in (1..3i64, 1..4i64, prop::sample::select(&[2, 12, 64, 128i64][..])),
            (causal, window) in prop_oneof![Just((false, None)), (Just(true), prop::option::of(1..100usize))],
            (cap, has_bias, has_dropout) in (prop::option::of(0.5..4.0), any::<bool>(), any::<bool>()),
        ) {
            let queries = Segments::new(lengths.iter().map(|(new, _)| *new));
            let keys = Segments::new(lengths.iter().map(|(new, cached)| new + cached));
            let dropout_keys = DropoutKeys::new((0..queries.tokens() as u32).map(|token| token.wrapping_mul(0x9e37_79b9)).collect(), Device::Cpu);
            let dropout = has_dropout.then_some(Dropout { rate: 0.3, keys: &dropout_keys, site: 5 });
            let attention = Attention { queries: &queries, keys: &keys, causal, window, scale: 0.4, cap, bias: None, dropout };
            for segments in [&queries, &keys] {
                let offsets = Vec::<i32>::try_from(segments.offsets_on(Device::Cpu)).unwrap();
                assert_eq!(offsets.iter().map(|&end| end as usize).collect::<Vec<_>>(), segments.offsets);
            }
            let shared = [keys.tokens(), key_heads, width];
            let bias = [key_heads * group, 2 * keys.longest() + 1];
            check([&[queries.tokens(), key_heads * group, width], &shared, &shared, &bias], |[query, key, value, bias], kind, fused| {
                let attention = Attention { bias: (has_bias && cap.is_none()).then_some(bias), ..attention };
                let inputs = [query, key, value].map(|input| input.to_kind(kind));
                if fused { attention.fused(inputs) } else { attention.plain(&inputs) }
            });

            let (one_each, bias) = (Segments::new(lengths.iter().map(|_| 1)), noise(&bias, 1));
            let attention = Attention { queries: &one_each, window: None, dropout: None, bias: cap.is_none().then_some(&bias), ..attention };
            let (query, caches) = (noise(&[lengths.len() as i64, key_heads * group, width], 2), noise(&[keys.tokens(), 2, key_heads, width], 3));
            let expected = attention.plain(&[query.shallow_clone(), caches.select(1, 0), caches.select(1, 1)]);
            assert!(attention.apply_to_caches(&query, &keys.split(&caches)).allclose(&expected, 1e-4, 1e-5, false));
        }
    }

    #[test]
    fn many_sequences_decode_as_each_does_alone() {
        let count = 4 * tch::get_num_threads() as i64;
        let (query, bias) = (noise(&[count, 4, 12], 1), noise(&[4, 19], 2));
        let caches: Vec<_> = (0..count).map(|own| noise(&[1 + own % 9, 2, 2, 12], 3)).collect();
        let decode = |query: &Tensor, caches: &[Tensor]| {
            let queries = &Segments::new(caches.iter().map(|_| 1));
            Attention {
                queries,
                keys: queries,
                causal: true,
                window: None,
                scale: 0.4,
                cap: None,
                bias: Some(&bias),
                dropout: None,
            }
            .apply_to_caches(query, caches)
        };
        let alone: Vec<_> =
            query.split(1, 0).iter().zip(caches.chunks(1)).map(|(query, own)| decode(query, own)).collect();
        assert!(decode(&query, &caches).allclose(&Tensor::cat(&alone, 0), 1e-5, 1e-6, false));
    }

    #[test]
    fn a_bias_is_added_to_the_scores() {
        let (segments, x, bias) = (Segments::new([5]), noise(&[5, 2, 4], 1), noise(&[2, 9], 2));
        let attention = Attention {
            queries: &segments,
            keys: &segments,
            causal: false,
            window: None,
            scale: 1.0,
            cap: None,
            bias: Some(&bias),
            dropout: None,
        };
        let heads = x.transpose(0, 1);
        let expected = (heads.matmul(&heads.transpose(1, 2)) + bias.unfold(1, 5, 1).flip(1))
            .softmax(-1, Kind::Float)
            .matmul(&heads);
        assert!(attention.apply(&x, &x, &x).allclose(&expected.transpose(0, 1), 1e-5, 1e-6, false));
    }
}
