//! The files of a model folder: its weights, and those that say how its text is read and written.

use std::path::Path;

/// The first that a folder has serves, whole or as shards.
pub const WEIGHTS: [&str; 2] = ["model.safetensors", "pytorch_model.bin"];
pub const CARD: &str = "README.md";
pub const TOKENIZER: &str = "tokenizer.json";
pub const SETTINGS: [&str; 4] =
    ["tokenizer_config.json", "chat_template.jinja", "special_tokens_map.json", "generation_config.json"];
/// A translator may have one of these in place of [`TOKENIZER`].
pub const SENTENCEPIECE: [&str; 3] = ["spiece.model", "sentencepiece.bpe.model", "source.spm"];
/// What goes with those.
pub const SENTENCEPIECE_PARTS: [&str; 2] = ["target.spm", "vocab.json"];

/// The file that lists the shards which stand for `weights`.
pub fn index_of(weights: &str) -> String {
    format!("{weights}.index.json")
}

/// Whether a file has a model's or an adapter's weights, or lists their shards.
pub fn is_weights(name: &str) -> bool {
    let name = name.strip_suffix(".index.json").unwrap_or(name);
    [("model", ".safetensors"), ("adapter_model", ".safetensors"), ("pytorch_model", ".bin")]
        .iter()
        .any(|(start, end)| name.starts_with(start) && name.ends_with(end))
}

pub fn has_vocabulary(folder: &Path) -> bool {
    SENTENCEPIECE.iter().chain([&TOKENIZER]).any(|file| folder.join(file).exists())
}

/// Those that mark a vocabulary as present come last.
pub fn of_format() -> impl Iterator<Item = &'static str> {
    SETTINGS.into_iter().chain(SENTENCEPIECE_PARTS).chain([TOKENIZER]).chain(SENTENCEPIECE)
}
