//! How one model writes a conversation: its tokenizer, its template, and the token that ends an answer.

use std::{fs, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use luthier_arch::{ModelConfig, read_optional_json};
use luthier_protocol::ModelFolders;
use luthier_recipe::{Direction, Markers, Recipe, Task};
use luthier_tables::{Message, Record, Role, Sample};
use serde_json::{Map, Value, json};
use tokenizers::{Tokenizer, processors::template::TemplateProcessing};

use crate::{
    Translator,
    encoder::Encoder,
    template::{self, BREAK, Template},
    tokenizer::{OWN_KEY, Own, TokenizerFiles},
};

const PROBE_PROMPT: &str = "Lorem ipsum";
const PROBE_ANSWER: &str = "Dolor sit amet";
const THINK: &str = "<think>";

#[derive(Default)]
pub struct FormatOptions<'a> {
    pub system_prompt: Option<&'a str>,
    /// For templates with a thinking switch: whether answers bring their own reasoning. Absent leaves it alone.
    pub thinking: Option<&'a dyn Fn() -> Result<bool>>,
    /// Seconds since 1970, for templates that print the date. Absent means now.
    pub now: Option<i64>,
    pub markers: Option<&'a Markers>,
    pub added_tokens: &'a [String],
    /// For a model with an encoder. Absent where tokens are only counted.
    pub direction: Option<Direction>,
    /// A model that continues text is given a template with turns.
    pub needs_turns: bool,
}

impl<'a> FormatOptions<'a> {
    pub fn of(Recipe { task, data, .. }: &'a Recipe, thinking: &'a dyn Fn() -> Result<bool>, now: Option<i64>) -> Self {
        Self {
            system_prompt: data.system_prompt.as_deref(),
            thinking: Some(thinking),
            now,
            markers: data.markers.as_ref(),
            added_tokens: &data.added_tokens,
            direction: Some(data.direction()),
            needs_turns: *task != Task::Text,
        }
    }
}

pub struct ChatFormat {
    pub(crate) encoder: Encoder,
    /// Equal only for formats that give the same tokens.
    pub(crate) identity: String,
    /// The tokens that open and close a document of plain text.
    pub(crate) document_start: Vec<u32>,
    pub(crate) document_end: Option<u32>,
    pub(crate) own: Own,
    /// For a model with an encoder, which has no use for a template.
    pub translator: Option<Translator>,
    /// Stands alone: every option is written into it, so an export needs no other setting.
    source: String,
    template: Template,
    special_tokens: Map<String, Value>,
    pub(crate) generation_config: Map<String, Value>,
    frame: AnswerFrame,
    /// The token that ends answers, then any others on which the base model stops.
    pub stop_ids: Vec<u32>,
    /// False where the base model's settings do not list the end of an answer as an end token.
    pub base_knows_end: bool,
}

/// What the template puts round an answer's text.
struct AnswerFrame {
    lead: String,
    /// Up to and including `end_token`.
    closing: String,
    end_token: String,
}

impl ChatFormat {
    pub fn read(model: &ModelFolders, options: &FormatOptions) -> Result<Self> {
        let (folder, model_config): (_, Value) =
            (model.format(), read_optional_json(&model.base.join("config.json"))?.unwrap_or_default());
        let generation_config: Map<_, _> =
            read_optional_json(&folder.join("generation_config.json"))?.unwrap_or_default();
        let family = ModelConfig::parse(&model_config)
            .ok()
            .filter(|config| config.encoder.is_some())
            .map(|config| config.family);
        let files = TokenizerFiles::read(folder, &model_config, family, options)?;
        let translator = family
            .map(|family| {
                Translator::new(
                    &files,
                    (folder, family),
                    files.own.direction.as_ref(),
                    [&json!(generation_config), &model_config],
                )
            })
            .transpose()?;
        let TokenizerFiles { tokenizer, cutters, mut own, mut special_tokens, mut template, identity, .. } = files;
        if translator.is_some() || (options.needs_turns && std::mem::take(&mut own.continues_text)) {
            template = None;
        }
        if options.markers.is_some() {
            special_tokens.extend(own.document_end.clone().map(|eos| ("eos_token".into(), eos.into())));
        }
        let eos = special_tokens.get("eos_token").and_then(Value::as_str);

        let mut source = options
            .markers
            .map(template::of_markers)
            .or(template)
            .unwrap_or_else(|| template::plain(own.starts_with_bos));
        if let Some(thinking) = options.thinking.filter(|_| source.contains("enable_thinking")) {
            source = template::with_default(&source, "enable_thinking", thinking()?);
        }
        if let Some(prompt) = options.system_prompt {
            source = template::with_system_prompt(&source, prompt);
        }
        let now = options.now.map_or(Ok(Timestamp::now()), Timestamp::from_second)?;
        let unusable = || format!("cannot use the chat template of {}", folder.display());
        let template = Template::new(&source, &special_tokens, now).with_context(unusable)?;
        let frame = match &own.markers {
            Some(markers) => AnswerFrame::of_markers(markers, eos)?,
            None => AnswerFrame::probe(&template, &tokenizer, eos).with_context(unusable)?,
        };
        if let Some(prompt) = options.system_prompt {
            let rendered = template.render(&[Message::new(Role::User, PROBE_PROMPT)], &[], true)?;
            ensure!(rendered.contains(prompt.trim()), "this model's chat template leaves out system prompts");
        }
        if let Some(eos) = eos.filter(|&eos| eos != frame.end_token && source.contains("eos_token")) {
            // An export calls the answer's end token its EOS, which must not change what the template prints.
            source = template::with_text(&source, "eos_token", eos);
        }

        let mut base_stops: Vec<u32> = eos.and_then(|eos| tokenizer.token_to_id(eos)).into_iter().collect();
        let listed = generation_config.get("eos_token_id").unwrap_or(&model_config["eos_token_id"]);
        let listed = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
        base_stops.extend(listed.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        let end_id = tokenizer.token_to_id(&frame.end_token).context("the end token is not in the vocabulary")?;
        let mut stop_ids = vec![end_id];
        for id in &base_stops {
            if !stop_ids.contains(id) {
                stop_ids.push(*id);
            }
        }
        let base_knows_end = base_stops.contains(&end_id);
        let special_id = |name: &str| tokenizer.token_to_id(special_tokens.get(name)?.as_str()?);
        let document_start = special_id("bos_token").filter(|_| own.starts_with_bos).into_iter().collect();
        let document_end = own
            .document_end
            .as_ref()
            .and_then(|token| tokenizer.token_to_id(token))
            .filter(|_| !frame.closing.is_empty());
        let date = source
            .contains("strftime_now")
            .then(|| template.render(&[Message::new(Role::User, PROBE_PROMPT)], &[], true));
        let identity = format!("{identity} {source} {:?} {translator:?}", date.transpose()?);
        let mut encoder = Encoder::new(tokenizer, &frame.end_token, own.by_character)?;
        encoder.cutters = cutters;
        let mut format = Self {
            encoder,
            identity,
            document_start,
            document_end,
            own,
            translator,
            source,
            template,
            special_tokens,
            generation_config,
            frame,
            stop_ids,
            base_knows_end,
        };
        if format.markers().is_some() {
            format.document_start = format.encode(&format.prompt(&[Message::new(Role::User, "")], &[])?)?;
        }
        Ok(format)
    }

    pub fn markers(&self) -> Option<&Markers> {
        self.own.markers.as_ref()
    }

    /// Whether it was trained from scratch on plain text. Its rows then fill its context, and it writes on past that.
    pub fn continues_text(&self) -> bool {
        self.own.continues_text
    }

    /// The id that a translator gives to text that it has no token for.
    pub(crate) fn unknown(&self) -> Option<u32> {
        self.encoder
            .tokenizer
            .token_to_id(self.translator.as_ref().and(self.special_tokens.get("unk_token"))?.as_str()?)
    }

    /// One more than the highest id.
    pub fn vocabulary(&self) -> usize {
        let tokenizer = &self.encoder.tokenizer;
        tokenizer
            .get_added_tokens_decoder()
            .keys()
            .map(|&id| id as usize + 1)
            .fold(tokenizer.get_vocab_size(false), usize::max)
    }

    pub(crate) fn ends_answers(&self) -> bool {
        !self.frame.closing.is_empty()
    }

    /// As a classifier's export has it: it gives a text or a pair the training ids, and pads with a token that ends none.
    fn classifier_tokenizer(&self, settings: &mut Map<String, Value>) -> Result<Tokenizer> {
        let mut tokenizer = self.encoder.tokenizer.clone();
        let may_end_text =
            |token: &Value| ["eos_token", "unk_token"].iter().any(|name| settings.get(*name) == Some(token));
        let specials = tokenizer.get_added_tokens_decoder().into_iter().filter(|(_, token)| token.special);
        let spare = specials.filter(|(_, token)| !may_end_text(&json!(token.content))).max_by_key(|(id, _)| *id);
        if let Some((_, token)) = spare.filter(|_| settings.get("pad_token").is_none_or(may_end_text)) {
            settings.insert("pad_token".into(), token.content.into());
        }
        if self.markers().is_none() {
            let special = |name: &str, ids: &[u32]| {
                let tokens: Vec<_> = ids.iter().map(|&id| tokenizer.id_to_token(id)).collect();
                json!({"id": name, "ids": ids, "tokens": tokens})
            };
            let [start, end] = ["start", "end"].map(|id| json!({"SpecialToken": {"id": id, "type_id": 0}}));
            let [first, second] = ["A", "B"].map(|id| json!({"Sequence": {"id": id, "type_id": 0}}));
            let tokens = json!({"start": special("start", &self.document_start), "end": special("end", self.document_end.as_slice())});
            let processor = json!({"type": "TemplateProcessing", "single": [start, first], "pair": [start, first, end, second], "special_tokens": tokens});
            tokenizer.with_post_processor(Some(serde_json::from_value::<TemplateProcessing>(processor)?));
        }
        Ok(tokenizer)
    }

    /// Writes the tokenizer, template and generation settings, such that Transformers gives the training ids.
    pub fn save(&self, folder: &Path, config: &ModelConfig) -> Result<()> {
        if let Some(translator) = &self.translator {
            return self.save_translator(translator, folder, config.context);
        }
        let (mut settings, context) = (self.special_tokens.clone(), config.context);
        let classifier = config.task_head.is_some().then(|| self.classifier_tokenizer(&mut settings)).transpose()?;
        let end_token = Value::from(self.frame.end_token.as_str());
        settings.insert("eos_token".into(), end_token.clone());
        let pad_id = settings
            .entry("pad_token")
            .or_insert(end_token)
            .as_str()
            .and_then(|pad| self.encoder.tokenizer.token_to_id(pad));
        // This class uses tokenizer.json as it is; those of the model families rebuild parts of it.
        settings.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
        if classifier.is_none() {
            settings.extend(["add_bos_token", "add_eos_token"].map(|key| (key.into(), false.into())));
        }
        settings.insert(OWN_KEY.into(), json!(self.own));
        settings.insert("clean_up_tokenization_spaces".into(), false.into());
        settings.insert("model_input_names".into(), json!(["input_ids", "attention_mask"]));
        settings.insert("model_max_length".into(), context.into());
        let mut generation = self.generation_config.clone();
        generation.remove("_from_model_config");
        generation.insert("pad_token_id".into(), json!(pad_id));
        if self.continues_text() {
            // Transformers' default length may pass a small context.
            generation.insert("max_length".into(), context.into());
        }
        generation.insert(
            "eos_token_id".into(),
            if let [only] = self.stop_ids[..] { json!(only) } else { json!(self.stop_ids) },
        );

        fs::write(
            folder.join("tokenizer.json"),
            classifier.as_ref().unwrap_or(&self.encoder.tokenizer).to_string(false).map_err(|error| anyhow!(error))?,
        )?;
        fs::write(folder.join("tokenizer_config.json"), serde_json::to_string_pretty(&settings)?)?;
        fs::write(folder.join("generation_config.json"), serde_json::to_string_pretty(&generation)?)?;
        Ok(fs::write(folder.join("chat_template.jinja"), &self.source)?)
    }

    /// The text from which the model answers `messages`.
    pub fn prompt(&self, messages: &[Message], tools: &[Value]) -> Result<String> {
        self.template.render(messages, tools, true)
    }

    /// As other programs render it.
    pub fn readable_prompt(&self, messages: &[Message]) -> Result<String> {
        Ok(self.prompt(messages, &[])?.replace(BREAK, ""))
    }

    /// The BOS, if every prompt opens with it.
    pub fn opening_token(&self) -> Option<&str> {
        let (bos, prompt) = (
            self.special_tokens.get("bos_token")?.as_str()?,
            self.prompt(&[Message::new(Role::User, PROBE_PROMPT)], &[]),
        );
        (self.own.starts_with_bos && prompt.ok()?.starts_with(bos)).then_some(bos)
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        if self.markers().is_none() {
            return self.encoder.encode(text);
        }
        Ok(text.split(BREAK).map(|segment| self.encoder.encode(segment)).collect::<Result<Vec<_>>>()?.concat())
    }

    /// The ids of a text that does not stand alone, to which some tokenizers would add a space.
    pub(crate) fn encode_within(&self, text: &str) -> Result<Vec<u32>> {
        if self.own.by_character {
            return self.encode(text);
        }
        let led = self.encode(&format!("\n{text}"))?;
        led.strip_prefix(&self.encode("\n")?[..]).map_or_else(|| self.encode(text), |own| Ok(own.into()))
    }

    pub fn document_piece(&self, text: &str, continues: bool) -> Result<Vec<u32>> {
        if continues {
            self.encode_within(text)
        } else {
            Ok(self.document_start.iter().copied().chain(self.encode(text)?).collect())
        }
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.encoder.tokenizer.decode(ids, false).map_err(|error| anyhow!(error))
    }

    /// A sequence's text in runs, each with whether it is learned.
    pub fn spans(&self, sequence: &crate::Sequence) -> Result<Vec<(String, bool)>> {
        let mut ids = &sequence.ids[..];
        let span = |run: &[bool]| Ok((self.decode(ids.split_off(..run.len()).unwrap_or_default())?, run[0]));
        sequence.learned.chunk_by(|a, b| a == b).map(span).collect()
    }

    pub fn end_token(&self) -> &str {
        &self.frame.end_token
    }

    /// What the model must write after `prompt` to give the last of `messages`, through its end token.
    pub(crate) fn completion(&self, prompt: &str, messages: &[Message], tools: &[Value]) -> Result<String> {
        let AnswerFrame { lead, closing, end_token } = &self.frame;
        let last = messages.last().context("it has no messages")?;
        let (mut answer, rendered) = (last.content.as_str(), self.template.render(messages, tools, false)?);
        let own = rendered
            .strip_prefix(prompt)
            .and_then(|rest| Some(&rest[..rest.rfind(end_token.as_str())? + end_token.len()]));
        ensure_tools_are_shown(messages, tools, prompt, own.unwrap_or_default())?;
        // The template's own rendering has its trimming and spacing, but some drop the reasoning or add to it.
        let is_faithful = |own: &&str| {
            own.strip_suffix(closing.as_str()) == Some(answer)
                || without_spaces(own).eq(without_spaces(answer).chain(without_spaces(closing)))
        };
        if let Some(own) = own.filter(|own| !last.tool_calls.is_empty() || is_faithful(own)) {
            return Ok(own.into());
        }
        if prompt.trim_end().ends_with(THINK) {
            answer = answer.trim_start().strip_prefix(THINK).map_or(answer, str::trim_start);
        }
        Ok(format!("{lead}{answer}{closing}"))
    }
}

impl AnswerFrame {
    fn of_markers(markers: &Markers, eos: Option<&str>) -> Result<Self> {
        let end_token = eos.context("data.markers: the tokenizer has no end token")?.to_owned();
        Ok(Self {
            lead: BREAK.into(),
            closing: if markers.end_answer { end_token.clone() } else { String::new() },
            end_token,
        })
    }

    fn probe(template: &Template, tokenizer: &Tokenizer, eos: Option<&str>) -> Result<Self> {
        let exchange = [Message::new(Role::User, PROBE_PROMPT), Message::new(Role::Assistant, PROBE_ANSWER)];
        let (prompt, whole) = (template.render(&exchange[..1], &[], true)?, template.render(&exchange, &[], false)?);
        ensure!(prompt.contains(PROBE_PROMPT), "it does not print the user's message");
        let (before, after) = whole.rsplit_once(PROBE_ANSWER).context("it does not print the assistant's message")?;
        let lead = before.strip_prefix(&prompt).unwrap_or_default().to_owned();
        let added = tokenizer.get_added_vocabulary().get_vocab().keys().filter(|token| !token.trim().is_empty());
        let first_token =
            added.filter_map(|token| Some((after.find(token.as_str())?, std::cmp::Reverse(token.len()), token))).min();
        let (gap, end_token) = match first_token {
            Some((start, _, token)) => (&after[..start], token.as_str()),
            None => ("", eos.context("it ends answers with no special token, and the tokenizer has no EOS")?),
        };
        Ok(Self { lead, closing: format!("{gap}{end_token}"), end_token: end_token.into() })
    }
}

/// A template that knows nothing of tools leaves them out without a word.
fn ensure_tools_are_shown(messages: &[Message], tools: &[Value], prompt: &str, answer: &str) -> Result<()> {
    let is_in = |text: &str, item: &Value| text.contains(item["function"]["name"].as_str().unwrap_or_default());
    let Some((last, earlier)) = messages.split_last() else { return Ok(()) };
    let are_shown =
        tools.iter().chain(earlier.iter().flat_map(|message| &message.tool_calls)).all(|item| is_in(prompt, item))
            && last.tool_calls.iter().all(|call| is_in(answer, call));
    ensure!(
        are_shown,
        "this model's chat template leaves out tools or their calls; choose a model that was made for them"
    );
    Ok(())
}

/// Whether one of a row's answers opens with its reasoning.
pub fn is_reasoned(record: &Record) -> bool {
    record
        .sample
        .iter()
        .flat_map(Sample::texts)
        .any(|(text, is_learned)| is_learned && text.trim_start().starts_with(THINK))
}

fn without_spaces(text: &str) -> impl Iterator<Item = char> {
    text.chars().filter(|character| !character.is_whitespace())
}
