//! The folder of a model that a recipe describes: its config, and a vocabulary that may be made from the data.

use std::{collections::BTreeSet, fs, path::Path};

use anyhow::{Result, anyhow};
use luthier_protocol::{ModelFolders, model_files::TOKENIZER};
use luthier_recipe::NewModel;
use serde_json::{Map, json};
use tokenizers::{
    AddedToken, Tokenizer,
    models::bpe::{BPE, BpeTrainerBuilder},
    pre_tokenizers::byte_level::ByteLevel,
};

use crate::tokenizer::{OWN_KEY, Own, TokenizerFiles};

const END: &str = "<|endoftext|>";
/// A BPE is trained on the data's start.
const MOST_BPE_BYTES: usize = 64 << 20;
/// It prints the messages as they are, so that the model continues them.
const TEMPLATE: &str = "{% for message in messages %}{{ message.content }}{% endfor %}";

/// What a vocabulary needs of the data.
pub struct Corpus {
    is_by_character: bool,
    /// By code point.
    seen: Vec<bool>,
    texts: Vec<String>,
    bytes: usize,
}

impl Corpus {
    pub fn new(model: &NewModel) -> Self {
        let is_by_character = model.tokenizer == NewModel::CHARACTERS;
        let bytes = if is_by_character || model.tokenizer == NewModel::BPE { 0 } else { MOST_BPE_BYTES };
        Self { is_by_character, seen: vec![false; char::MAX as usize + 1], texts: Vec::new(), bytes }
    }

    pub fn wants(&self, is_validation: bool) -> bool {
        self.is_by_character || (!is_validation && self.bytes < MOST_BPE_BYTES)
    }

    pub fn push(&mut self, text: &str) {
        for text in text.split(END) {
            if self.is_by_character {
                text.chars().for_each(|character| self.seen[character as usize] = true);
            } else {
                self.bytes += text.len();
                self.texts.push(text.into());
            }
        }
    }

    /// In nanoGPT's order. Its unknown token does not exist, so that Transformers too refuses other characters.
    fn characters(&self) -> Result<Tokenizer> {
        let seen: BTreeSet<_> = ('\0'..=char::MAX).filter(|&character| self.seen[character as usize]).collect();
        let vocabulary: Map<_, _> =
            seen.iter().zip(0..).map(|(character, id)| (character.to_string(), json!(id))).collect();
        let tokenizer = json!({"model": {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": "<unk>"}, "decoder": {"type": "Fuse"}});
        Tokenizer::from_bytes(tokenizer.to_string()).map_err(|error| anyhow!(error))
    }

    /// On bytes, as GPT-2's is, so that it can write any text.
    fn bpe(&self, size: usize) -> Result<Tokenizer> {
        let (bytes, mut tokenizer) = (ByteLevel::default().add_prefix_space(false), Tokenizer::new(BPE::default()));
        tokenizer.with_pre_tokenizer(Some(bytes)).with_decoder(Some(bytes));
        let trainer = BpeTrainerBuilder::new().vocab_size(size - 1).min_frequency(2).show_progress(false);
        let mut trainer = trainer.initial_alphabet(ByteLevel::alphabet().into_iter().collect()).build().into();
        tokenizer
            .train::<tokenizers::models::TrainerWrapper, _, _>(
                &mut trainer,
                self.texts.iter().flat_map(|text| text.split_inclusive("\n\n")),
            )
            .map_err(|error| anyhow!(error))?;
        Ok(tokenizer)
    }

    /// `named` holds the tokenizer that the model names, if it names one.
    pub fn write_model(&self, model: &NewModel, named: Option<&ModelFolders>, folder: &Path) -> Result<()> {
        let (mut tokenizer, mut settings, own) = match (named, model.vocabulary) {
            (Some(named), _) => {
                let files = TokenizerFiles::named(named)?;
                (files.tokenizer, files.special_tokens, files.own)
            }
            (None, Some(size)) => (self.bpe(size)?, Map::new(), Own::default()),
            (None, None) => (self.characters()?, Map::new(), Own { by_character: true, ..Own::default() }),
        };
        let end = settings.entry("eos_token").or_insert(END.into()).as_str().unwrap_or(END).to_owned();
        tokenizer.add_special_tokens([AddedToken::from(&end, true)]).map_err(|error| anyhow!(error))?;
        let own = Own { continues_text: true, markers: None, direction: None, document_end: Some(end.clone()), ..own };
        let start = if own.starts_with_bos { "{{ bos_token }}" } else { "" };
        settings.extend([(OWN_KEY.into(), json!(own)), ("chat_template".into(), format!("{start}{TEMPLATE}").into())]);

        let (mut config, id) = (model.config(), |name: &str| tokenizer.token_to_id(settings.get(name)?.as_str()?));
        config["vocab_size"] = tokenizer.get_vocab(true).into_values().max().map_or(0, |id| id + 1).into();
        (config["bos_token_id"], config["eos_token_id"]) = (json!(id("bos_token")), json!(id("eos_token")));
        fs::write(folder.join(TOKENIZER), tokenizer.to_string(false).map_err(|error| anyhow!(error))?)?;
        fs::write(folder.join("tokenizer_config.json"), json!(settings).to_string())?;
        Ok(fs::write(folder.join("config.json"), config.to_string())?)
    }
}
