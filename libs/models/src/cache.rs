//! The keys and values of one sequence that is being generated.

use tch::Tensor;

#[derive(Clone, Default)]
pub struct Cache {
    pub(crate) layers: Vec<LayerCache>,
}

impl Cache {
    /// The tokens that it holds, apart from any source.
    pub fn tokens(&self) -> usize {
        self.layers.first().map_or(0, |layer| layer.tokens as usize)
    }
}

/// Each tensor is `[tokens, 2, heads, width]`: keys, then values.
#[derive(Default)]
pub(crate) struct LayerCache {
    /// With room to grow.
    buffer: Option<Tensor>,
    tokens: i64,
    /// Of the encoder's result. It never changes, so copies share it.
    pub source: Option<Tensor>,
}

impl Clone for LayerCache {
    fn clone(&self) -> Self {
        Self {
            buffer: self.grown(self.tokens + 1),
            tokens: self.tokens,
            source: self.source.as_ref().map(Tensor::shallow_clone),
        }
    }
}

impl LayerCache {
    pub fn of_source(source: Tensor) -> Self {
        Self { source: Some(source), ..Self::default() }
    }

    /// Appends keys and values, and gives all that the new tokens can see.
    pub fn extend(&mut self, new: &Tensor, window: Option<usize>) -> Tensor {
        let (start, end) = (self.tokens, self.tokens + new.size()[0]);
        if self.buffer.get_or_insert_with(|| new.shallow_clone().narrow(0, 0, 0)).size()[0] < end {
            self.buffer = self.grown(end * 3 / 2 + 16);
        }
        self.tokens = end;
        let (buffer, first) =
            (self.buffer.as_ref().expect("just made"), window.map_or(0, |window| (start + 1 - window as i64).max(0)));
        buffer.narrow(0, start, end - start).copy_(new);
        buffer.narrow(0, first, end - first)
    }

    fn grown(&self, capacity: i64) -> Option<Tensor> {
        let old = self.buffer.as_ref()?;
        let grown = old.new_empty([&[capacity], &old.size()[1..]].concat(), (old.kind(), old.device()));
        grown.narrow(0, 0, self.tokens).copy_(&old.narrow(0, 0, self.tokens));
        Some(grown)
    }
}
