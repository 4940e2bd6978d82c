//! The next-token loss on the learned tokens of one pass.

use luthier_models::{Input, Training};
use luthier_tensors::ops::{Losses, cross_entropy};

use super::sequences::RowSequence;
use crate::model::Model;

/// `Losses::each` follows the order of the sequences and of their learned tokens.
pub fn next_token_losses(model: &Model, pass: &[RowSequence], training: Option<Training>) -> Losses {
    let (mut inputs, mut outputs, mut targets, mut start) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for sequence in pass {
        // The last token is only ever a target.
        let length = sequence.ids().len() - 1;
        inputs.push(&sequence.ids()[..length]);
        for (place, id) in sequence.learned() {
            outputs.push((start + place - 1) as i64);
            targets.push(i64::from(id));
        }
        start += length;
    }
    let input = Input { sequences: &inputs, outputs: &outputs, adapter: model.adapter.as_ref(), training };
    cross_entropy(&model.decoder.forward(&input, &mut []), model.decoder.head(), &targets)
}
