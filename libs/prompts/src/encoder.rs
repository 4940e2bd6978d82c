//! Text to ids, a word at a time, remembering each word's ids. The tokenizer itself encodes every new word, and words
//! are cut only where its settings prove that no token reaches across, so the ids are exactly its own.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
};

use anyhow::{Result, anyhow};
use compact_str::CompactString;
use serde_json::{Value, json};
use smallvec::SmallVec;
use tokenizers::{Model, ModelWrapper, Tokenizer};

/// For all threads together.
const MEMORY_BYTES: usize = 160 << 20;
const WORD_BYTES: usize = 100;
/// Stands for the text before a word, since some tokenizers treat the start of a text differently.
const LEAD: &str = "a";
/// The patterns of Llama 3, Qwen2 and Mistral NeMo. No match of theirs has a space after a visible character.
const WORD_PATTERNS: [&str; 3] = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
];

type Ids = SmallVec<[u32; 4]>;

pub struct Encoder {
    pub tokenizer: Tokenizer,
    /// Absent where text must be encoded whole.
    words: Option<Words>,
    /// For a source and a target, where `tokenizer` only looks pieces up.
    pub cutters: Option<[Tokenizer; 2]>,
    /// Each one's id by its code point, where they are the tokens.
    characters: Option<Vec<Option<u32>>>,
}

struct Words {
    lead: Vec<u32>,
    /// An added token before which text is cut too, so that the turns of text without spaces are remembered.
    marker: Option<String>,
    /// The bytes with which added tokens end. A space after such a token may count as the start of a text.
    ends_token: [bool; 256],
    /// One for each thread.
    memories: Vec<Mutex<Memory>>,
}

/// When the recent words fill their room they become the older ones, so words in use are never forgotten.
#[derive(Default)]
struct Memory {
    /// Within a text, and at its start.
    recent: [HashMap<CompactString, Ids, foldhash::fast::RandomState>; 2],
    older: [HashMap<CompactString, Ids, foldhash::fast::RandomState>; 2],
    bytes: usize,
}

impl Encoder {
    pub fn new(tokenizer: Tokenizer, end_token: &str, by_character: bool) -> Result<Self> {
        let characters = by_character.then(|| {
            let highest = tokenizer.get_vocab(false).keys().flat_map(|token| token.chars()).max().unwrap_or_default();
            (0..=highest.into())
                .map(|code| tokenizer.token_to_id(char::from_u32(code)?.encode_utf8(&mut [0; 4])))
                .collect()
        });
        let mut encoder = Self { tokenizer, words: None, cutters: None, characters };
        if splits_at_spaces(&encoder.tokenizer) {
            let marker = is_always_whole(&encoder.tokenizer, end_token).then(|| end_token.into());
            let memories = (0..=rayon::current_num_threads()).map(|_| Mutex::default()).collect();
            let (mut ends_token, added) = ([false; 256], encoder.tokenizer.get_added_tokens_decoder());
            added
                .values()
                .filter_map(|token| token.content.bytes().last())
                .for_each(|byte| ends_token[usize::from(byte)] = true);
            encoder.words = Some(Words { lead: encoder.whole(LEAD)?, marker, ends_token, memories });
        }
        Ok(encoder)
    }

    fn whole(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_fast(text, false).map_err(|error| anyhow!(error))?.get_ids().to_vec())
    }

    fn by_character(&self, ids: &[Option<u32>], text: &str) -> Result<Vec<u32>> {
        let (added, mut encoded) = (self.tokenizer.get_added_vocabulary(), Vec::with_capacity(text.len()));
        let mut starts: Vec<_> = added.get_vocab().iter().collect();
        starts.sort_by_key(|(token, _)| std::cmp::Reverse(token.len()));
        let mut rest = text;
        while let Some(character) = rest.chars().next() {
            let (id, length) =
                match starts.iter().find(|(token, _)| token.starts_with(character) && rest.starts_with(token.as_str()))
                {
                    Some((token, id)) => (Some(**id), token.len()),
                    None => (ids.get(character as usize).copied().flatten(), character.len_utf8()),
                };
            let unknown = || {
                anyhow!(
                    "{character:?} (U+{:04X}) is not among the characters that the model was trained on; in a recipe, data.added_tokens adds others",
                    u32::from(character)
                )
            };
            encoded.push(id.ok_or_else(unknown)?);
            rest = &rest[length..];
        }
        Ok(encoded)
    }

    pub fn encode_side(&self, text: &str, is_target: bool) -> Result<Vec<u32>> {
        let Some(cutters) = &self.cutters else { return self.encode(text) };
        let pieces = cutters[usize::from(is_target)].encode(text, false).map_err(|error| anyhow!(error))?;
        let id = |piece: &String| self.tokenizer.token_to_id(piece).or_else(|| self.tokenizer.token_to_id("<unk>"));
        pieces.get_tokens().iter().map(|piece| id(piece).ok_or_else(|| anyhow!("vocab.json has no <unk>"))).collect()
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        if let Some(ids) = &self.characters {
            return self.by_character(ids, text);
        } else if self.cutters.is_some() {
            return self.encode_side(text, false);
        }
        let Some(words) = &self.words else { return self.whole(text) };
        let thread = rayon::current_thread_index().map_or(0, |index| (index + 1) % words.memories.len());
        let mut memory = words.memories[thread].lock().unwrap_or_else(PoisonError::into_inner);
        let room = MEMORY_BYTES / 2 / (words.memories.len() - 1).min(8);
        let (mut ids, mut start) = (Vec::with_capacity(text.len() / 3), 0);
        for end in words.cuts(text).chain([text.len()]) {
            let (word, is_first) = (&text[start..end], usize::from(start == 0));
            start = end;
            if let Some(known) = memory.recent[is_first].get(word) {
                ids.extend(known.iter().copied());
                continue;
            }
            let found = match memory.older[is_first].get(word) {
                Some(known) => known.clone(),
                None if is_first == 1 => self.whole(word)?.as_slice().into(),
                None => match self.whole(&[LEAD, word].concat())?.strip_prefix(&words.lead[..]) {
                    Some(own) => own.into(),
                    None => return self.whole(text),
                },
            };
            ids.extend_from_slice(&found);
            memory.bytes += WORD_BYTES + if word.len() > 24 { word.len() + 4 * found.len() } else { 0 };
            memory.recent[is_first].insert(word.into(), found);
            if memory.bytes > room {
                *memory = Memory { older: std::mem::take(&mut memory.recent), ..Memory::default() };
            }
        }
        Ok(ids)
    }
}

impl Words {
    fn cuts<'a>(&'a self, text: &'a str) -> impl Iterator<Item = usize> + 'a {
        let (bytes, marker) = (text.as_bytes(), self.marker.as_deref());
        let opening = marker.map_or(b' ', |marker| marker.as_bytes()[0]);
        memchr::memchr2_iter(b' ', opening, bytes).filter(move |&at| match bytes[at] {
            _ if at == 0 => false,
            b' ' if self.ends_token[usize::from(bytes[at - 1])] => false,
            b' ' => bytes[at - 1].is_ascii_graphic() || text[..at].ends_with(char::is_alphanumeric),
            _ => marker.is_some_and(|marker| text[at..].starts_with(marker)),
        })
    }
}

/// The steps of a normaliser or a pre-tokeniser.
fn steps(part: Value) -> Vec<Value> {
    match part.get("normalizers").or(part.get("pretokenizers")) {
        Some(Value::Array(parts)) => parts.iter().cloned().flat_map(steps).collect(),
        _ => [part].into_iter().filter(|part| !part.is_null()).collect(),
    }
}

/// Whether a space after a visible character always starts a token, whatever lies on either side.
fn splits_at_spaces(tokenizer: &Tokenizer) -> bool {
    let ModelWrapper::BPE(model) = tokenizer.get_model() else { return false };
    let (mut is_split, mut is_marked) = (false, false);
    for step in [json!(tokenizer.get_normalizer()), json!(tokenizer.get_pre_tokenizer())].into_iter().flat_map(steps) {
        let is_isolating = step["behavior"] == "Isolated" && step["invert"] == false;
        match step["type"].as_str().unwrap_or_default() {
            "NFC" | "Digits" | "Prepend" => {}
            "Replace" if step["pattern"]["String"] == " " && step["content"] == "▁" => is_marked = true,
            "Metaspace" if step["replacement"] == "▁" => is_marked = true,
            "ByteLevel" if !is_marked => is_split |= step["use_regex"] == true,
            "Split"
                if !is_marked
                    && is_isolating
                    && WORD_PATTERNS.iter().any(|known| step["pattern"]["Regex"] == *known) =>
            {
                is_split = true
            }
            _ => return false,
        }
    }
    let reaches_across = |token: &str| token.trim_start_matches([' ', '▁']).contains([' ', '▁']);
    let added = tokenizer.get_added_tokens_decoder();
    let is_plain = model.dropout.is_none()
        && [&model.continuing_subword_prefix, &model.end_of_word_suffix]
            .iter()
            .all(|affix| affix.as_deref().unwrap_or_default().is_empty());
    // SentencePiece's kind merges across a whole text, but only into tokens of its vocabulary.
    let is_split_by_vocabulary = || {
        is_marked
            && !model.ignore_merges
            && model.token_to_id("▁").is_some()
            && !model.get_vocab().keys().any(|token| reaches_across(token))
    };
    is_plain
        && added.values().all(|token| !token.rstrip && !token.single_word && !reaches_across(&token.content))
        && (is_split || is_split_by_vocabulary())
}

/// Whether `marker` is an added token that is found wherever its text stands, and takes nothing from before it.
fn is_always_whole(tokenizer: &Tokenizer, marker: &str) -> bool {
    let added = tokenizer.get_added_tokens_decoder();
    let overlaps = |token: &str| {
        token.char_indices().skip(1).any(|(at, _)| marker.starts_with(&token[at..]) || token[at..].starts_with(marker))
    };
    let is_exact = |token: &tokenizers::AddedToken| !token.normalized || tokenizer.get_normalizer().is_none();
    added.values().any(|token| token.content == marker)
        && added.values().all(|token| {
            !overlaps(&token.content) && (!token.content.starts_with(marker) || (is_exact(token) && !token.lstrip))
        })
}
