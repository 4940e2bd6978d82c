//! The keys and values of one sequence that is being generated.

use tch::Tensor;

#[derive(Clone, Default)]
pub struct Cache {
    pub(crate) layers: Vec<LayerCache>,
}

impl Cache {
    /// The tokens that it holds.
    pub fn tokens(&self) -> usize {
        self.layers.first().map_or(0, |layer| layer.tokens as usize)
    }
}

#[derive(Default)]
pub(crate) struct LayerCache {
    /// Keys and values, each `[capacity, heads, width]`.
    buffers: Option<[Tensor; 2]>,
    tokens: i64,
}

impl Clone for LayerCache {
    fn clone(&self) -> Self {
        Self { buffers: self.buffers.as_ref().map(|buffers| buffers.each_ref().map(Tensor::copy)), tokens: self.tokens }
    }
}

impl LayerCache {
    /// Appends keys and values, and gives all that the new tokens can see.
    pub fn extend(&mut self, new: [&Tensor; 2], window: Option<usize>) -> [Tensor; 2] {
        let (start, size) = (self.tokens, new[0].size());
        self.tokens += size[0];
        let buffers = match self.buffers.take() {
            Some(buffers) if buffers[0].size()[0] >= self.tokens => buffers,
            old => [0, 1].map(|index| {
                let grown = new[index]
                    .new_empty([self.tokens * 3 / 2 + 64, size[1], size[2]], (new[index].kind(), new[index].device()));
                old.iter().for_each(|old| grown.narrow(0, 0, start).copy_(&old[index].narrow(0, 0, start)));
                grown
            }),
        };
        let first = window.map_or(0, |window| (start + 1 - window as i64).max(0));
        let seen = [0, 1].map(|index| {
            buffers[index].narrow(0, start, size[0]).copy_(new[index]);
            buffers[index].narrow(0, first, self.tokens - first)
        });
        self.buffers = Some(buffers);
        seen
    }
}
