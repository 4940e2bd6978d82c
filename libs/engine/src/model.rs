//! A decoder with its adapter and its chat format.

use std::rc::Rc;

use luthier_models::{Cache, Decoder, Input, Lora, Span};
use luthier_prompts::ChatFormat;
use tch::{Kind, Tensor};

pub struct Model {
    pub decoder: Decoder,
    pub adapter: Option<Rc<Lora>>,
    pub format: ChatFormat,
    /// False where dropout or noise makes the same tokens give each row other values.
    pub rows_share_starts: bool,
}

impl Model {
    /// fp32 `[outputs, vocabulary]`, or a task's outputs; outside training.
    pub fn logits(&self, sequences: &[&[u32]], outputs: &[i64], caches: &mut [&mut Cache]) -> Tensor {
        let (_guard, sequences) = (tch::no_grad_guard(), sequences.iter().map(|ids| Span { ids, ..Span::default() }));
        let input = Input {
            sequences: &sequences.collect::<Vec<_>>(),
            outputs,
            adapter: self.adapter.as_ref(),
            training: None,
        };
        let hidden = self.decoder.forward(&input, caches);
        if self.decoder.config.task_head.is_some() {
            self.task_outputs(&hidden)
        } else {
            self.decoder.head.logits(&hidden)
        }
    }

    /// fp32 `[rows, labels]`
    pub fn task_outputs(&self, hidden: &Tensor) -> Tensor {
        hidden.to_kind(Kind::Float).matmul(&self.decoder.head.weight.tr())
    }

    /// Must follow any change to the weights.
    pub fn note_change(&self) {
        self.adapter.iter().for_each(|adapter| adapter.forget_norms());
    }
}
