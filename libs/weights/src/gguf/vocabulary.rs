//! A `tokenizer.json` as GGUF's keys. llama.cpp has a few fixed ways to split text, so any other is refused.

use std::{
    collections::{HashMap, HashSet},
    fs,
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use luthier_arch::{read_json, read_optional_json};
use luthier_protocol::model_files::TOKENIZER;
use regex::Regex;
use serde::Deserialize;
use serde_json::Value as Json;

use super::{Prompting, file::Value};

const CONTRACTIONS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const CAPITALS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";

type Entries = Vec<(String, Value)>;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Normal = 1,
    Unknown,
    Control,
    Added,
    Unused,
    Byte,
}

#[derive(Deserialize)]
struct Tokenizer {
    model: Model,
    added_tokens: Vec<AddedToken>,
    normalizer: Json,
    pre_tokenizer: Json,
}

#[derive(Deserialize)]
struct Model {
    vocab: HashMap<String, usize>,
    merges: Vec<Merge>,
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Pair([String; 2]),
    Spaced(String),
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    special: bool,
    lstrip: bool,
    rstrip: bool,
}

impl Merge {
    fn joined(&self, separator: &str) -> String {
        match self {
            Self::Pair(pair) => pair.join(separator),
            Self::Spaced(text) => text.replacen(' ', separator, 1),
        }
    }
}

/// With any note. The model's `size` may leave rows that no token has.
pub fn entries(folder: &Path, size: usize, prompting: &Prompting) -> Result<(Entries, Option<String>)> {
    let tokenizer: Tokenizer = read_json(&folder.join(TOKENIZER)).context("only BPE tokenizers are written")?;
    let settings: Json = read_optional_json(&folder.join("tokenizer_config.json"))?.unwrap_or_default();
    let is_byte_level = steps(&tokenizer.pre_tokenizer).iter().any(|step| step["type"] == "ByteLevel");

    let mut tokens: Vec<_> = (0..size).map(|id| (format!("[PAD{id}]"), Kind::Unused)).collect();
    let plain = tokenizer.model.vocab.iter().map(|(text, &id)| match text.strip_prefix("<0x") {
        _ if is_byte_level => (id, text.clone(), Kind::Normal),
        Some(rest) if rest.len() == 3 && rest.ends_with('>') => (id, text.clone(), Kind::Byte),
        // llama.cpp marks every space so, which a vocabulary of characters does not.
        _ if text == " " && !tokenizer.model.vocab.contains_key("▁") => (id, "▁".into(), Kind::Normal),
        _ => (id, text.clone(), Kind::Normal),
    });
    let added = tokenizer.added_tokens.iter().map(|AddedToken { id, content, special, .. }| match special {
        true if settings["unk_token"] == **content && !is_byte_level => (*id, content.clone(), Kind::Unknown),
        true => (*id, content.clone(), Kind::Control),
        false if is_byte_level => (*id, content.clone(), Kind::Added),
        false => (*id, content.replace('▁', " "), Kind::Added),
    });
    for (id, text, kind) in plain.chain(added) {
        *tokens.get_mut(id).with_context(|| format!("its tokenizer has token {id}, and the model only {size}"))? =
            (text, kind);
    }

    let mut texts = HashSet::new();
    let repeated = tokens.iter().find(|(text, _)| !texts.insert(text));
    ensure!(repeated.is_none(), "llama.cpp cannot tell two of its tokens apart: {:?}", repeated.map(|(text, _)| text));

    let mut entries = if is_byte_level { tokenizer.byte_level()? } else { tokenizer.like_sentencepiece(&tokens)? };
    entries.push(("tokens", tokens.iter().map(|(text, _)| text.as_str()).collect()));
    entries.push(("token_type", tokens.iter().map(|(_, kind)| *kind as i32).collect()));
    entries.extend([("add_bos_token", prompting.starts_with_bos.into()), ("add_eos_token", false.into())]);
    for (key, name) in
        [("bos_token_id", "bos_token"), ("unknown_token_id", "unk_token"), ("padding_token_id", "pad_token")]
    {
        entries.extend(tokens.iter().position(|(text, _)| settings[name] == **text).map(|id| (key, id.into())));
    }
    let ends = ["eos_token_id", "eot_token_id", "eom_token_id"].into_iter().zip(prompting.stop_ids);
    entries.extend(ends.map(|(key, &id)| (key, (id as usize).into())));
    let template = fs::read_to_string(folder.join("chat_template.jinja")).ok();
    let entries = entries.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value));
    let template = template.map(|template| ("tokenizer.chat_template".into(), template.as_str().into()));

    // Its name is all that tells llama.cpp to drop the spaces after Phi-3's special tokens.
    let added = &tokenizer.added_tokens;
    let has = |text: &str| tokens.iter().any(|(own, _)| own == text);
    let is_phi3 =
        added.iter().any(|token| token.rstrip) && ["</s>", "<unk>", "<s>", "<|endoftext|>"].into_iter().all(has);
    let name = Regex::new("(?i)(phi)-?3")?.replace_all(prompting.name, "$1 3") + if is_phi3 { " (phi3)" } else { "" };
    let stripping = added.iter().find(|token| token.lstrip || (token.rstrip && !is_phi3));
    let note = stripping
        .map(|token| format!("llama.cpp keeps the spaces beside {}, which its tokenizer drops", token.content));
    Ok((entries.chain(template).chain([("general.name".into(), Value::from(&*name))]).collect(), note))
}

fn steps(step: &Json) -> Vec<&Json> {
    match step["normalizers"].as_array().or(step["pretokenizers"].as_array()) {
        Some(inner) => inner.iter().flat_map(steps).collect(),
        None => Some(step).filter(|step| !step.is_null()).into_iter().collect(),
    }
}

impl Tokenizer {
    fn byte_level(&self) -> Result<Vec<(&'static str, Value)>> {
        let is_harmless = |step: &&Json| step["type"] == "NFC";
        ensure!(
            steps(&self.normalizer).iter().all(is_harmless),
            "llama.cpp does not normalise text as its tokenizer does"
        );
        let mut splits = Vec::new();
        for step in steps(&self.pre_tokenizer) {
            ensure!(step["add_prefix_space"] != true, "llama.cpp puts no space before a text, as its tokenizer does");
            match (step["type"].as_str().unwrap_or_default(), step["pattern"]["Regex"].as_str()) {
                ("ByteLevel", _) => splits.extend((step["use_regex"] != false).then_some("words")),
                ("Digits", _) if step["individual_digits"] == true => splits.push("digits"),
                (kind, pattern) => splits.push(pattern.unwrap_or(kind)),
            }
        }
        let pattern = |letters: &str, digits: &str, slash: &str| {
            format!(r"{letters}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{slash}]*|\s*[\r\n]+|\s+(?!\S)|\s+")
        };
        let (words, cased) = (format!(r"{CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+"), |end: &str| {
            format!("{CAPITALS}*{LOWER}+{end}|{CAPITALS}+{LOWER}*{end}")
        });
        let known = [
            ("gpt-2", "words".into(), false),
            ("smollm", "digits words".into(), false),
            ("qwen2", pattern(&words, "", ""), false),
            ("llama-bpe", pattern(&words, "{1,3}", ""), true),
            ("dbrx", pattern(&words, "{1,3}", ""), false),
            ("tekken", pattern(&cased(""), "", "/"), true),
            ("gpt-4o", pattern(&cased(&format!("{CONTRACTIONS}?")), "{1,3}", "/"), false),
        ];
        let found = known
            .iter()
            .find(|(_, own, whole_words)| *own == splits.join(" ") && *whole_words == self.model.ignore_merges);
        let (name, ..) =
            found.context("its tokenizer splits text in a way that Luthier knows no name for in llama.cpp")?;
        let merges = self.model.merges.iter().map(|merge| Value::from(merge.joined(" ").as_str()));
        Ok(vec![("model", "gpt2".into()), ("pre", (*name).into()), ("merges", merges.collect())])
    }

    /// llama.cpp joins the pair whose token scores highest, so an earlier merge gets a higher score.
    fn like_sentencepiece(&self, tokens: &[(String, Kind)]) -> Result<Vec<(&'static str, Value)>> {
        let mut adds_space = false;
        for step in [&self.normalizer, &self.pre_tokenizer].into_iter().flat_map(steps) {
            match step["type"].as_str().unwrap_or_default() {
                "Prepend" => adds_space = true,
                // With `first`, a prompt that opens with a special token gets none.
                "Metaspace" => adds_space = step["prepend_scheme"] == "always",
                "Replace" if step["content"] == "▁" => {}
                "Split" if [" ", "▁"].iter().any(|space| step["pattern"]["String"] == *space) => {}
                other => bail!("llama.cpp lacks its tokenizer's {other} step"),
            }
        }
        let ranks: HashMap<_, _> =
            self.model.merges.iter().enumerate().rev().map(|(rank, merge)| (merge.joined(""), rank)).collect();
        let scores = tokens.iter().map(|(text, _)| -(*ranks.get(text).unwrap_or(&self.model.merges.len()) as f64));
        Ok(vec![
            ("model", "llama".into()),
            ("pre", "default".into()),
            ("scores", scores.collect()),
            ("add_space_prefix", adds_space.into()),
        ])
    }
}
