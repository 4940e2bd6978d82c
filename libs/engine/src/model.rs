//! A network with its adapter and its chat format.

use std::rc::Rc;

use luthier_models::{Cache, Input, Lora, Network, Span};
use luthier_prompts::ChatFormat;
use tch::{Kind, Tensor};

pub struct Model {
    pub network: Network,
    pub adapter: Option<Rc<Lora>>,
    pub format: ChatFormat,
    /// False where dropout or noise makes the same tokens give each row other values.
    pub rows_share_starts: bool,
}

impl Model {
    /// fp32 `[outputs, vocabulary]`, or a task's outputs; outside training. `sources` are for a model with an encoder.
    pub fn logits(
        &self,
        sequences: &[&[u32]],
        sources: &[&[u32]],
        outputs: &[i64],
        caches: &mut [&mut Cache],
    ) -> Tensor {
        let (_guard, adapter) = (tch::no_grad_guard(), self.adapter.as_ref());
        let input = Input { sequences: &spans(sequences), sources: &spans(sources), outputs, adapter, training: None };
        let hidden = self.network.forward(&input, caches);
        if self.network.config.task_head.is_some() {
            self.task_outputs(&hidden)
        } else {
            self.network.head.logits(&hidden)
        }
    }

    /// A cache for each source, which is empty unless the model has an encoder.
    pub fn read_sources(&self, sources: &[&[u32]]) -> Vec<Cache> {
        tch::no_grad(|| {
            self.network.read_sources(&Input {
                sources: &spans(sources),
                adapter: self.adapter.as_ref(),
                ..Input::default()
            })
        })
    }

    /// fp32 `[rows, labels]`
    pub fn task_outputs(&self, hidden: &Tensor) -> Tensor {
        hidden.to_kind(Kind::Float).matmul(&self.network.head.weight.tr())
    }

    /// Must follow any change to the weights.
    pub fn note_change(&self) {
        self.adapter.iter().for_each(|adapter| adapter.forget_norms());
    }
}

fn spans<'a>(sequences: &[&'a [u32]]) -> Vec<Span<'a>> {
    sequences.iter().map(|ids| Span { ids, ..Span::default() }).collect()
}
