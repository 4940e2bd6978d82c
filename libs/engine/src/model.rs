//! A decoder with its adapter and its chat format.

use std::rc::Rc;

use anyhow::{Result, ensure};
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

pub fn ensure_in_vocabulary(ids: &[u32], vocabulary: usize) -> Result<()> {
    let largest = ids.iter().max().map_or(0, |&id| id as usize);
    ensure!(
        largest < vocabulary,
        "the tokenizer gives id {largest}, but the model has only {vocabulary} tokens; they do not belong together"
    );
    Ok(())
}
