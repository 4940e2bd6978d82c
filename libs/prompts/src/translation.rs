//! How a model with an encoder is given a source and writes a target: the prefix, and the tokens round each side.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use luthier_arch::Family;
use luthier_protocol::model_files;
use luthier_recipe::{Direction, is_same_language, language};
use luthier_tables::Input;
use serde_json::{Map, Value, json};
use tokenizers::Tokenizer;

use crate::{
    ChatFormat, Labelled, Sequence,
    languages::choose,
    tokenizer::{OWN_KEY, TokenizerFiles},
};

/// How a tokenizer marks languages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scheme {
    /// By no token: T5 and BART.
    Plain,
    /// After each side, and the target's starts the decoder.
    MBart,
    /// These three, before each side.
    MBart50,
    M2m100,
    Nllb,
    /// The target's before the source, where it has several.
    Marian,
}

impl Scheme {
    const CLASSES: [(Self, &str); 5] = [
        (Self::MBart50, "MBart50Tokenizer"),
        (Self::MBart, "MBartTokenizer"),
        (Self::M2m100, "M2M100Tokenizer"),
        (Self::Nllb, "NllbTokenizer"),
        (Self::Marian, "MarianTokenizer"),
    ];

    /// With the tokenizer's class in Transformers.
    pub fn of(family: Family, settings: &Value, model_config: &Value) -> (Self, String) {
        let usual = match family {
            Family::MBart => "MBartTokenizer",
            Family::M2m100 => "M2M100Tokenizer",
            Family::Marian => "MarianTokenizer",
            Family::Bart => "BartTokenizer",
            _ => "T5Tokenizer",
        };
        let class = [settings, model_config].iter().find_map(|file| file["tokenizer_class"].as_str()).unwrap_or(usual);
        (
            Self::CLASSES.iter().find(|(_, known)| class.starts_with(known)).map_or(Self::Plain, |(scheme, _)| *scheme),
            class.into(),
        )
    }

    /// The language that a token stands for.
    fn code_in(self, token: &str) -> Option<&str> {
        let has_parts = |lengths| {
            token.split_once('_').is_some_and(|(first, second)| {
                [first.len(), second.len()] == lengths && second.starts_with(|c: char| c.is_ascii_uppercase())
            })
        };
        match self {
            Self::Plain => None,
            Self::MBart | Self::MBart50 => has_parts([2, 2]).then_some(token),
            Self::Nllb => has_parts([3, 4]).then_some(token),
            Self::M2m100 => token
                .strip_prefix("__")?
                .strip_suffix("__")
                .filter(|code| (2..=3).contains(&code.len()) && code.bytes().all(|byte| byte.is_ascii_lowercase())),
            Self::Marian => token.strip_prefix(">>")?.strip_suffix("<<"),
        }
    }
}

/// The tokens before and after a text.
type Frame = [Vec<u32>; 2];

#[derive(Debug)]
pub struct Translator {
    pub prefix: String,
    /// Of the source and of the target.
    frames: [Frame; 2],
    /// The decoder's first input.
    pub start: u32,
    /// The token that must open each answer.
    pub forced: Option<u32>,
    /// Those that the model's settings never let it write.
    pub banned: Vec<u32>,
    /// Under Transformers' names, for an export.
    settings: Map<String, Value>,
    /// Where the tokenizer's files lie.
    folder: PathBuf,
}

impl Translator {
    /// `direction` is absent where tokens are only counted. `configs` are the generation settings and the model's.
    pub(crate) fn new(
        files: &TokenizerFiles,
        (folder, family): (&Path, Family),
        direction: Option<&Direction>,
        configs: [&Value; 2],
    ) -> Result<Self> {
        let (TokenizerFiles { tokenizer, settings, .. }, (scheme, class)) =
            (files, Scheme::of(family, &files.settings, configs[1]));
        let end = files
            .special_tokens
            .get("eos_token")
            .and_then(|token| tokenizer.token_to_id(token.as_str()?))
            .context("the tokenizer has no end token")?;
        let configured = |key: &str| {
            configs.iter().map(|config| &config[key]).find(|value| !value.is_null()).unwrap_or(&Value::Null)
        };
        let id = |value: &Value| u32::try_from(value.as_u64()?).ok();
        let words = configured("bad_words_ids").as_array().into_iter().flatten().filter(|word| word.get(1).is_none());
        let mut translator = Self {
            prefix: direction.and_then(|direction| direction.prefix.clone()).unwrap_or_default(),
            frames: [(); 2]
                .map(|()| [if scheme == Scheme::Plain { files.lead.clone() } else { Vec::new() }, vec![end]]),
            start: id(configured("decoder_start_token_id"))
                .or(id(configured("pad_token_id"))
                    .filter(|_| !matches!(family, Family::Bart | Family::MBart | Family::M2m100)))
                .unwrap_or(end),
            forced: id(configured("forced_bos_token_id")),
            banned: words.filter_map(|word| id(&word[0])).collect(),
            settings: settings.as_object().cloned().unwrap_or_default(),
            folder: folder.into(),
        };
        translator.settings.insert("tokenizer_class".into(), class.into());
        match direction {
            Some(direction) if scheme != Scheme::Plain => translator.mark_languages(tokenizer, scheme, direction)?,
            Some(direction) if family.is_t5() && direction.prefix.is_none() => {
                translator.prefix = t5_prefix(direction, configs[1])?
            }
            _ => {}
        }
        if scheme != Scheme::Plain {
            translator.forced = translator.frames[1][0].first().copied();
        }
        if family == Family::MBart {
            // Its targets are turned round by one token, in place of being shifted.
            translator.start = translator.frames[1][1].last().copied().unwrap_or(end);
        }
        Ok(translator)
    }

    fn mark_languages(&mut self, tokenizer: &Tokenizer, scheme: Scheme, direction: &Direction) -> Result<()> {
        let vocabulary = if scheme == Scheme::Marian {
            tokenizer.get_vocab(false)
        } else {
            tokenizer.get_added_vocabulary().get_vocab().clone().into_iter().collect()
        };
        let ids: std::collections::BTreeMap<_, _> =
            vocabulary.iter().filter_map(|(token, id)| Some((scheme.code_in(token)?, *id))).collect();
        let codes: Vec<_> = ids.keys().copied().collect();
        let is_after = scheme == Scheme::MBart
            || (scheme == Scheme::Nllb && self.settings.get("legacy_behaviour") == Some(&json!(true)));
        for (side, (key, asked)) in direction.languages().into_iter().enumerate() {
            if scheme != Scheme::Marian {
                let code = choose(key, asked, &codes)?;
                self.frames[side][usize::from(is_after)].push(ids[code]);
                self.settings.insert(["src_lang", "tgt_lang"][side].into(), code.into());
            } else if side == 1 && !codes.is_empty() {
                self.frames[0][0].push(ids[choose(key, asked, &codes)?]);
            } else if let (Some(own), Some(_)) =
                (self.settings.get(["source_lang", "target_lang"][side]).and_then(Value::as_str), asked)
            {
                // Other names stand for a family of languages, or for many.
                let own: Vec<_> = own.split('+').collect();
                if own.iter().all(|code| code.len() <= 3 && *code != "mul" && language(code).is_some()) {
                    choose(key, asked, &own)?;
                }
            }
        }
        Ok(())
    }
}

/// A model whose config lists its translation tasks has the letters of only those languages.
fn t5_prefix(direction: &Direction, model_config: &Value) -> Result<String> {
    if direction.languages().iter().all(|(_, asked)| asked.is_none()) {
        return Ok(String::new());
    }
    let tasks = model_config["task_specific_params"]
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(|(task, _)| task.strip_prefix("translation_"));
    let known: Vec<_> =
        tasks.flat_map(|pair| pair.split("_to_")).collect::<std::collections::BTreeSet<_>>().into_iter().collect();
    let [source, target] = direction.languages().map(|(key, asked)| {
        let asked = asked.with_context(|| format!("data.{key}: missing; give both languages, or a data.prefix"))?;
        let code = if known.is_empty() {
            asked
        } else {
            choose(key, Some(asked), &known)
                .map_err(|error| anyhow!("{error}. To teach it another, give a data.prefix"))?
        };
        let name = language(code)
            .with_context(|| format!("data.{key}: `{asked}` is no ISO 639 code, such as `en`, `de` or `zh`"))?
            .to_name();
        anyhow::Ok(name.split(" (").next().unwrap_or(name))
    });
    Ok(format!("translate {} to {}: ", source?, target?))
}

impl ChatFormat {
    /// `input`, to be read in the direction that the model is to translate, which may be the one that it remembers.
    pub fn oriented(&self, input: &Input) -> Result<Input> {
        let (mut input, direction) = (input.clone(), self.own.direction.clone().unwrap_or_default());
        let Direction { source_language: Some(source), target_language: Some(target), .. } = direction else {
            return Ok(input);
        };
        for file in &mut input.files {
            file.reading.source_language.get_or_insert(source.clone());
            file.reading.target_language.get_or_insert(target.clone());
            let is_in =
                |name: &str, language: &str| name.rsplit('.').take(2).any(|part| is_same_language(part, language));
            if let Some(other) = file.target.as_ref().filter(|_| !is_same_language(&source, &target)) {
                let (name, other) = (&file.content.name, &other.name);
                ensure!(
                    !(is_in(name, &target) && is_in(other, &source)),
                    "the model is to translate `{source}` into `{target}`, but the source is {name} and the target {other}; \
                     swap the files, or set data.source_language and data.target_language"
                );
            }
        }
        Ok(input)
    }

    /// A source, or with `is_target` a target, within its frame; and whether its tail was cut to fit.
    fn side(&self, text: &str, is_target: bool, max_length: usize) -> Result<(Vec<u32>, bool)> {
        let translator = self.translator.as_ref().context("the model has no encoder")?;
        let [before, after] = &translator.frames[usize::from(is_target)];
        let text = if is_target { text.trim().into() } else { format!("{}{}", translator.prefix, text.trim()) };
        let (ids, room) = (self.encoder.encode_side(&text, is_target)?, max_length - before.len() - after.len());
        Ok(([before, &ids[..room.min(ids.len())], after].concat(), ids.len() > room))
    }

    pub fn source(&self, text: &str) -> Result<Vec<u32>> {
        ensure!(!text.trim().is_empty(), "there is no text to translate");
        Ok(self.side(text, false, usize::MAX)?.0)
    }

    /// The source, and then the decoder's start with the target.
    pub(crate) fn label_translation(&self, source: &str, target: &str, max_length: usize) -> Result<Labelled> {
        let ((source, is_cut), (mut target, is_also_cut)) =
            (self.side(source, false, max_length)?, self.side(target, true, max_length)?);
        target.splice(..0, self.translator.iter().map(|translator| translator.start));
        let prompt_tokens = source.len();
        let sequences =
            vec![Sequence { learned: vec![false; source.len()], ids: source }, Sequence::learned_after_first(target)];
        Ok(Labelled { sequences, prompt_tokens, shortened: is_cut || is_also_cut })
    }

    /// The tokenizer's files as they were published, with settings that choose the languages.
    pub(crate) fn save_translator(&self, translator: &Translator, folder: &Path, context: usize) -> Result<()> {
        for file in model_files::of_format().filter(|file| translator.folder.join(file).exists()) {
            // A copy would keep a cache's read-only mode.
            fs::write(folder.join(file), fs::read(translator.folder.join(file))?)?;
        }
        let (mut settings, mut generation) = (translator.settings.clone(), self.generation_config.clone());
        settings.insert(OWN_KEY.into(), json!(self.own));
        settings[OWN_KEY]["prefix"] = json!(translator.prefix);
        generation.remove("_from_model_config");
        generation.insert("decoder_start_token_id".into(), translator.start.into());
        generation.insert("forced_bos_token_id".into(), json!(translator.forced));
        generation.entry("eos_token_id").or_insert(json!(self.stop_ids[0]));
        generation.entry("max_length").or_insert(context.min(512).into());
        fs::write(folder.join("tokenizer_config.json"), serde_json::to_string_pretty(&settings)?)?;
        Ok(fs::write(folder.join("generation_config.json"), serde_json::to_string_pretty(&generation)?)?)
    }
}
