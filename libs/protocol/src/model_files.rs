//! The files of a model folder that say how its text is read and written.

use std::path::Path;

pub const TOKENIZER: &str = "tokenizer.json";
pub const SETTINGS: [&str; 4] =
    ["tokenizer_config.json", "chat_template.jinja", "special_tokens_map.json", "generation_config.json"];
/// A translator may have one of these in place of [`TOKENIZER`].
pub const SENTENCEPIECE: [&str; 3] = ["spiece.model", "sentencepiece.bpe.model", "source.spm"];
/// What goes with those.
pub const SENTENCEPIECE_PARTS: [&str; 2] = ["target.spm", "vocab.json"];

pub fn has_vocabulary(folder: &Path) -> bool {
    SENTENCEPIECE.iter().chain([&TOKENIZER]).any(|file| folder.join(file).exists())
}

/// Those that mark a vocabulary as present come last.
pub fn of_format() -> impl Iterator<Item = &'static str> {
    SETTINGS.into_iter().chain(SENTENCEPIECE_PARTS).chain([TOKENIZER]).chain(SENTENCEPIECE)
}
