//! A decoder with its adapter and its chat format.

use std::rc::Rc;

use luthier_models::{Cache, Decoder, Input, Lora};
use luthier_prompts::ChatFormat;
use luthier_tensors::ops;
use tch::Tensor;

pub struct Model {
    pub decoder: Decoder,
    pub adapter: Option<Rc<Lora>>,
    pub format: ChatFormat,
}

impl Model {
    /// fp32 `[outputs, vocabulary]`, outside training.
    pub fn logits(&self, sequences: &[&[u32]], outputs: &[i64], caches: &mut [&mut Cache]) -> Tensor {
        let input = Input { sequences, outputs, adapter: self.adapter.as_ref(), training: None };
        ops::logits(&tch::no_grad(|| self.decoder.forward(&input, caches)), self.decoder.head())
    }
}
