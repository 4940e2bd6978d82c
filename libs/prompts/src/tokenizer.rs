//! A model folder's tokenizer and its settings.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use luthier_arch::{Family, read_optional_json};
use luthier_protocol::{
    ModelFolders,
    model_files::{self, TOKENIZER},
};
use luthier_recipe::{Direction, Markers};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokenizers::{AddedToken, PostProcessorWrapper, Tokenizer};

use crate::{FormatOptions, sentencepiece, translation::Scheme};

const SPECIAL_TOKENS: [&str; 4] = ["bos_token", "eos_token", "unk_token", "pad_token"];

/// What a saved tokenizer cannot say for itself. It lies under this key of its settings.
pub const OWN_KEY: &str = "luthier";

#[derive(Default, Serialize, Deserialize)]
pub struct Own {
    /// Whether the tokenizer as published starts each text with its BOS.
    pub starts_with_bos: bool,
    pub markers: Option<Markers>,
    /// The EOS as published, which a saved tokenizer replaces with the token that ends answers.
    pub document_end: Option<String>,
    /// The model was trained from scratch on plain text, and goes on from a prompt without answering it.
    #[serde(default)]
    pub continues_text: bool,
    /// Each character is a token, and others are refused.
    #[serde(default)]
    pub by_character: bool,
    /// What a model with an encoder was trained for.
    pub direction: Option<Direction>,
}

pub struct TokenizerFiles {
    /// Adds no tokens of its own: the template writes them all, so that there is never a second BOS.
    pub tokenizer: Tokenizer,
    /// For a source and a target, where `tokenizer` only looks pieces up.
    pub cutters: Option<[Tokenizer; 2]>,
    /// The tokens that it put before each text as published.
    pub lead: Vec<u32>,
    pub settings: Value,
    pub own: Own,
    /// `bos_token` and the like, to their text.
    pub special_tokens: Map<String, Value>,
    pub template: Option<String>,
    /// Changes with anything that could change a token.
    pub identity: String,
}

impl TokenizerFiles {
    /// A tokenizer on its own, whatever model it was published with.
    pub fn named(folders: &ModelFolders) -> Result<Self> {
        let config = read_optional_json(&folders.base.join("config.json"))?.unwrap_or_default();
        Self::read(folders.format(), &config, None, &FormatOptions::default())
    }

    /// `translator` is the model's family, if it has an encoder.
    pub fn read(
        folder: &Path,
        model_config: &Value,
        translator: Option<Family>,
        options: &FormatOptions,
    ) -> Result<Self> {
        let optional = |file: &str| read_optional_json::<Value>(&folder.join(file)).map(Option::unwrap_or_default);
        let (path, settings, token_map) =
            (folder.join(TOKENIZER), optional("tokenizer_config.json")?, optional("special_tokens_map.json")?);
        ensure!(
            path.exists() || (translator.is_some() && model_files::has_vocabulary(folder)),
            "{} has no {TOKENIZER}; Transformers writes one with `tokenizer.save_pretrained`",
            folder.display()
        );
        let (mut bytes, cutters) = match translator.map(|family| Scheme::of(family, &settings, model_config).0) {
            Some(scheme) if !path.exists() || matches!(scheme, Scheme::Marian | Scheme::M2m100) => {
                sentencepiece::read(folder, scheme, &settings)
                    .map(|(json, cutters)| (json.to_string().into_bytes(), cutters))?
            }
            _ => (std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?, None),
        };
        if let Some(markers) = options.markers {
            let mut json: Value = luthier_arch::read_json(&path)?;
            ["normalizer", "pre_tokenizer", "decoder"]
                .into_iter()
                .for_each(|part| set_prefix_space(&mut json[part], markers.prefix_space));
            bytes = serde_json::to_vec(&json)?;
        }
        let mut tokenizer =
            Tokenizer::from_bytes(&bytes).map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;

        let mut special_tokens = Map::new();
        for name in SPECIAL_TOKENS {
            let stated = [&settings[name], &token_map[name]]
                .into_iter()
                .find_map(|token| token.as_str().or(token["content"].as_str()));
            // GPT-2 names its tokens only by id, in the model's config.
            let by_id = || tokenizer.id_to_token(model_config[format!("{name}_id")].as_u64()?.try_into().ok()?);
            let token = stated.map(str::to_owned).or_else(|| settings.get(name).is_none().then(by_id)?);
            let token = token.or(translator.and((name == "unk_token").then(|| "<unk>".into())));
            if let Some(token) = token.filter(|token| tokenizer.token_to_id(token).is_some()) {
                if !tokenizer.get_added_vocabulary().get_vocab().contains_key(&token) {
                    tokenizer.add_special_tokens([AddedToken::from(&token, true)]).map_err(|error| anyhow!(error))?;
                }
                special_tokens.insert(name.into(), token.into());
            }
        }
        for (id, token) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
            if token["content"].as_str().is_some_and(|content| tokenizer.token_to_id(content).is_none()) {
                let token: AddedToken =
                    serde_json::from_value(token.clone()).with_context(|| format!("added token {id}"))?;
                tokenizer.add_tokens([token.clone()]).map_err(|error| anyhow!(error))?;
                ensure!(
                    tokenizer.token_to_id(&token.content) == id.parse().ok(),
                    "tokenizer.json and tokenizer_config.json disagree on token {id}"
                );
            }
        }

        // A vocabulary of characters may lack this one, and adds nothing.
        let probe = tokenizer.encode("a", true).unwrap_or_default();
        let (start, is_added) = (probe.get_tokens().first().cloned(), |mark: &&u32| **mark == 1);
        let lead = probe.get_ids()[..probe.get_special_tokens_mask().iter().take_while(is_added).count()].to_vec();
        let mut own: Own = serde_json::from_value(settings[OWN_KEY].clone()).unwrap_or_default();
        own.starts_with_bos |= special_tokens.get("bos_token").is_some_and(|bos| bos.as_str() == start.as_deref());
        own.document_end = own.document_end.or(special_tokens.get("eos_token").and_then(Value::as_str).map(Into::into));
        own.markers = options.markers.cloned().or(own.markers);
        own.direction = options
            .direction
            .clone()
            .filter(|_| translator.is_some())
            .map(|asked| asked.or(own.direction.unwrap_or_default()));
        tokenizer.with_post_processor(None::<PostProcessorWrapper>);
        let added = options
            .added_tokens
            .iter()
            .filter(|text| !tokenizer.get_added_vocabulary().get_vocab().contains_key(*text));
        let added: Vec<_> = added.map(|text| AddedToken::from(text, false).normalized(false)).collect();
        tokenizer.add_tokens(added).map_err(|error| anyhow!(error))?;
        let identity = format!(
            "{} {} {special_tokens:?} {} {:?}",
            cutters
                .iter()
                .flatten()
                .fold(blake3::Hasher::new().update(&bytes), |hasher, cutter| hasher
                    .update(cutter.to_string(false).unwrap_or_default().as_bytes()))
                .finalize(),
            settings["added_tokens_decoder"],
            serde_json::json!(own),
            options.added_tokens
        );
        Ok(Self {
            tokenizer,
            cutters,
            lead,
            identity,
            own,
            special_tokens,
            template: template(folder, &settings)?,
            settings,
        })
    }
}

/// Changes whether a normaliser or pre-tokeniser puts a space before a text, and whether a decoder takes it off.
fn set_prefix_space(step: &mut Value, is_wanted: bool) {
    match step["type"].as_str().unwrap_or_default() {
        "ByteLevel" => step["add_prefix_space"] = is_wanted.into(),
        "Metaspace" if !is_wanted => {
            step.as_object_mut().map(|keys| keys.remove("add_prefix_space"));
            step["prepend_scheme"] = "never".into();
        }
        "Prepend" if !is_wanted => *step = serde_json::json!({"type": "Sequence", "normalizers": []}),
        "Strip" if !is_wanted && step["content"] == " " => step["start"] = 0.into(),
        "Sequence" => {
            let steps =
                step.as_object_mut().into_iter().flat_map(|keys| keys.values_mut()).filter_map(Value::as_array_mut);
            steps.flatten().for_each(|step| set_prefix_space(step, is_wanted));
        }
        _ => {}
    }
}

fn template(folder: &Path, settings: &Value) -> Result<Option<String>> {
    let path = folder.join("chat_template.jinja");
    if path.exists() {
        return std::fs::read_to_string(&path).map(Some).with_context(|| format!("cannot read {}", path.display()));
    }
    let template = match &settings["chat_template"] {
        Value::Array(named) => {
            &named.iter().find(|entry| entry["name"] == "default").context("no chat template is named `default`")?["template"]
        }
        single => single,
    };
    Ok(template.as_str().filter(|source| !source.is_empty()).map(str::to_owned))
}
