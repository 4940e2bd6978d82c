//! A translator's SentencePiece files as tokenizers, with the ids that Transformers gives their pieces.

use std::{collections::HashMap, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use luthier_protocol::model_files::SENTENCEPIECE;
use prost::Message;
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::{languages, translation::Scheme};

const UNKNOWN: &str = "<unk>";
/// fairseq puts these in place of SentencePiece's own first three.
const FAIRSEQ_START: [&str; 4] = ["<s>", "<pad>", "</s>", UNKNOWN];
const NORMAL: i32 = 1;
const UNIGRAM: i32 = 1;
const BPE: i32 = 2;

/// The parts of `sentencepiece_model.proto` that decide the pieces.
#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    normalizer: Normalizer,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, optional, tag = "3", default = "1")]
    kind: Option<i32>,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, optional, tag = "3", default = "1")]
    algorithm: Option<i32>,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    character_map: Vec<u8>,
}

impl Model {
    fn read(path: &Path) -> Result<Self> {
        let read = || {
            let model = Self::decode(&std::fs::read(path)?[..])
                .context("it is not a SentencePiece model; is it a Git LFS pointer?")?;
            ensure!(
                [UNIGRAM, BPE].contains(&model.trainer.algorithm()),
                "only SentencePiece's unigram and BPE models are supported"
            );
            ensure!(
                model.pieces.len() > 3 && model.pieces.iter().any(|piece| piece.text == UNKNOWN),
                "it has no {UNKNOWN}"
            );
            Ok(model)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// `before` and `after` are special tokens round its pieces.
    fn tokenizer(&self, before: &[&str], after: &[String]) -> Value {
        let own = self.pieces[before.len().min(3)..].iter().map(|piece| (piece.text.as_str(), piece.score));
        let pieces: Vec<_> = before
            .iter()
            .map(|text| (*text, 0.0))
            .chain(own)
            .chain(after.iter().map(|text| (text.as_str(), 0.0)))
            .collect();
        let ids: HashMap<_, _> = pieces.iter().map(|(text, _)| *text).zip(0..).collect();
        let model = if self.trainer.algorithm() == UNIGRAM {
            json!({"type": "Unigram", "unk_id": ids.get(UNKNOWN), "vocab": pieces})
        } else {
            // Pieces stand in the order in which they were merged.
            let ways = self
                .pieces
                .iter()
                .filter(|piece| piece.kind() == NORMAL)
                .flat_map(|piece| piece.text.char_indices().skip(1).map(|(at, _)| piece.text.split_at(at)));
            let merges: Vec<_> =
                ways.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)).collect();
            json!({"type": "BPE", "vocab": ids, "merges": merges, "unk_token": UNKNOWN, "fuse_unk": true})
        };
        let map = Some(&self.normalizer.character_map).filter(|map| !map.is_empty());
        let mut tokenizer = marking_spaces(model, &ids, after);
        tokenizer["normalizer"] =
            json!(map.map(|map| json!({"type": "Precompiled", "precompiled_charsmap": BASE64_STANDARD.encode(map)})));
        tokenizer
    }
}

fn marking_spaces(model: Value, ids: &HashMap<&str, u32>, specials: &[String]) -> Value {
    let marks = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true});
    let special = |text: &str| {
        Some(
            json!({"id": ids.get(text)?, "content": text, "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false}),
        )
    };
    let added: Vec<_> =
        FAIRSEQ_START.into_iter().chain(specials.iter().map(String::as_str)).filter_map(special).collect();
    json!({
        "model": model,
        "added_tokens": added,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, marks]},
        "decoder": marks,
    })
}

/// The tokenizer as JSON. Where the ids come from a `vocab.json`, it only decodes and looks pieces up, and the two
/// others cut a source and a target into pieces.
pub fn read(folder: &Path, scheme: Scheme, settings: &Value) -> Result<(Value, Option<[Tokenizer; 2]>)> {
    let file = SENTENCEPIECE.iter().map(|file| folder.join(file)).find(|path| path.exists());
    let model = Model::read(&file.with_context(|| format!("{} has no SentencePiece model", folder.display()))?)?;
    let listed = ["extra_special_tokens", "additional_special_tokens"].iter().find_map(|key| settings[key].as_array());
    let listed = listed.into_iter().flatten().filter_map(Value::as_str).map(str::to_owned);
    let mbart =
        |count: usize| languages::MBART.split(' ').take(count).chain(["<mask>"]).map(str::to_owned).collect::<Vec<_>>();
    let tokenizer = match scheme {
        Scheme::Plain => {
            let sentinels = (0..settings["extra_ids"].as_u64().unwrap_or(100).min(10_000)).rev();
            model.tokenizer(&[], &sentinels.map(|number| format!("<extra_id_{number}>")).collect::<Vec<_>>())
        }
        Scheme::MBart => model.tokenizer(&FAIRSEQ_START, &mbart(25)),
        Scheme::MBart50 => model.tokenizer(&FAIRSEQ_START, &mbart(52)),
        Scheme::Nllb => {
            // The published weights have the mask last; some releases of Transformers saved it first, and said so.
            let stated = settings["added_tokens_decoder"].as_object().into_iter().flatten();
            let ids: HashMap<_, _> =
                stated.map(|(id, token)| (token["content"].as_str(), id.parse::<u32>().ok())).collect();
            let mut specials: Vec<_> = listed.chain(["<mask>".into()]).collect();
            specials.sort_by_key(|text| ids.get(&Some(text.as_str())).copied().flatten().unwrap_or(u32::MAX));
            model.tokenizer(&FAIRSEQ_START, &specials)
        }
        Scheme::Marian | Scheme::M2m100 => {
            ensure!(settings["separate_vocabs"] != true, "`separate_vocabs` is not supported");
            let codes = if settings["language_codes"] == "wmt21" { languages::WMT21 } else { languages::M2M100 };
            let codes: Vec<_> =
                codes.split(' ').filter(|_| scheme == Scheme::M2m100).map(|code| format!("__{code}__")).collect();
            let own: HashMap<String, u32> = luthier_arch::read_json(&folder.join("vocab.json"))?;
            let ids: HashMap<_, _> = own
                .iter()
                .map(|(text, id)| (text.as_str(), *id))
                .chain(codes.iter().map(String::as_str).zip(own.len() as u32..))
                .collect();
            let target = (scheme == Scheme::Marian).then(|| Model::read(&folder.join("target.spm"))).transpose()?;
            let [source, target] = [&model, target.as_ref().unwrap_or(&model)].map(|model| {
                Tokenizer::from_bytes(model.tokenizer(&[], &[]).to_string()).map_err(|error| anyhow!(error))
            });
            return Ok((
                marking_spaces(json!({"type": "WordLevel", "vocab": ids, "unk_token": UNKNOWN}), &ids, &codes),
                Some([source?, target?]),
            ));
        }
    };
    Ok((tokenizer, None))
}
