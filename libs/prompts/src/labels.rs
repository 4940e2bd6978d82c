//! A conversation as tokens, with its answers labelled.
//!
//! Each answer follows exactly the tokens that chat would give the model at that point. Usually each prompt extends
//! the last, and the conversation is one sequence. Where a template writes earlier turns differently from the last,
//! it becomes several.

use anyhow::{Result, ensure};
use luthier_tables::{Conversation, Message, Role};
use serde_json::Value;

use crate::ChatFormat;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sequence {
    pub ids: Vec<u32>,
    /// Whether the model learns to write each token.
    pub learned: Vec<bool>,
}

impl Sequence {
    pub fn learned_after_first(ids: Vec<u32>) -> Self {
        Self { learned: (0..ids.len()).map(|place| place > 0).collect(), ids }
    }

    /// As Transformers takes them, with -100 for a token that is not learned.
    pub fn labels(&self) -> Vec<i64> {
        self.ids.iter().zip(&self.learned).map(|(&id, &learned)| if learned { id.into() } else { -100 }).collect()
    }

    pub fn learned_count(&self) -> usize {
        self.learned.iter().filter(|is_learned| **is_learned).count()
    }
}

pub struct Labelled {
    /// The last one ends with the conversation's last answer.
    pub sequences: Vec<Sequence>,
    /// The tokens before that answer.
    pub prompt_tokens: usize,
    pub shortened: bool,
}

struct Exchange {
    prompt: Vec<u32>,
    answer: Vec<u32>,
}

impl ChatFormat {
    /// `messages` end with an answer. Past `max_length` they lose their oldest turns, then the answer's tail.
    pub fn label(&self, Conversation { messages, tools }: &Conversation, max_length: usize) -> Result<Labelled> {
        let (last, recent) = self.fitted(messages, tools, max_length)?;
        let (mut shortened, prompt_tokens) = (recent.is_some(), last.prompt.len());
        let messages = recent.as_deref().unwrap_or(messages);
        let earlier = (0..messages.len() - 1).filter(|&index| messages[index].is_learned());
        let mut sequences: Vec<Sequence> = Vec::new();
        for fitted in earlier.map(|index| self.fitted(&messages[..=index], tools, max_length)).chain([Ok((last, None))])
        {
            let (Exchange { prompt, answer }, recent) = fitted?;
            shortened |= recent.is_some();
            let continued = sequences.pop_if(|sequence| prompt.starts_with(&sequence.ids));
            let mut learned = continued.unwrap_or_default().learned;
            learned.resize(prompt.len(), false);
            learned.resize(prompt.len() + answer.len(), true);
            sequences.push(Sequence { ids: [prompt, answer].concat(), learned });
        }
        Ok(Labelled { sequences, prompt_tokens, shortened })
    }

    /// The rejected side and then the chosen, each with only its last answer learned. Past `max_length` both lose the
    /// same turns and the same part of their prompt, and the answers have at least half of the room.
    pub fn label_pair(
        &self,
        prompt: &Conversation,
        answers: [&[Message]; 2],
        rejected_prompt: Option<&str>,
        max_length: usize,
    ) -> Result<Labelled> {
        let both = |turns: &[Message]| {
            let [chosen, mut rejected] = answers.map(|answer| [turns, answer].concat());
            let last_prompt = rejected[..turns.len()].iter_mut().rfind(|message| message.role == Role::User);
            last_prompt.zip(rejected_prompt).into_iter().for_each(|(message, text)| message.content = text.into());
            anyhow::Ok([self.exchange(&rejected, &prompt.tools)?, self.exchange(&chosen, &prompt.tools)?])
        };
        let fit = |sides: &[Exchange; 2]| sides.iter().all(|side| side.len() <= max_length);
        let mut sides = both(&prompt.messages)?;
        let shortened = !fit(&sides);
        if shortened {
            sides = both(&recent_turns(&prompt.messages, |turns| Ok(fit(&both(turns)?)))?)?;
            let room = sides[0].answer.len().max(sides[1].answer.len()).min(max_length / 2);
            sides = sides.map(|side| side.cut_to(max_length - room, max_length));
        }
        let sequence = |Exchange { prompt, answer }: Exchange| Sequence {
            learned: (0..prompt.len() + answer.len()).map(|place| place >= prompt.len()).collect(),
            ids: [prompt, answer].concat(),
        };
        Ok(Labelled { prompt_tokens: sides[1].prompt.len(), sequences: sides.map(sequence).into(), shortened })
    }

    /// A classifier's input. Past `max_length` the longer text loses its tail; between markers, the whole its middle.
    pub fn label_texts(&self, text: &str, pair: Option<&str>, max_length: usize) -> Result<Labelled> {
        let (ids, whole) = if self.markers().is_some() {
            let text = pair.map_or(text.into(), |pair| format!("{text}\n\n{pair}"));
            let prompt = self.encode(&self.prompt(&[Message::new(Role::User, text)], &[])?)?;
            let whole = prompt.len();
            (Exchange { prompt, answer: Vec::new() }.cut_to(max_length, max_length).prompt, whole)
        } else {
            let (first, second) = (self.encode(text)?, pair.map_or(Ok(Vec::new()), |pair| self.encode(pair))?);
            let divider = self.document_end.filter(|_| pair.is_some());
            let frame = self.document_start.len() + divider.iter().len();
            let room = max_length - frame;
            let kept = first.len().min((room / 2).max(room.saturating_sub(second.len())));
            let parts =
                [&self.document_start, &first[..kept], divider.as_slice(), &second[..second.len().min(room - kept)]];
            (parts.concat(), frame + first.len() + second.len())
        };
        ensure!(!ids.is_empty(), "its text has no tokens");
        Ok(Labelled {
            prompt_tokens: ids.len(),
            shortened: ids.len() < whole,
            sequences: vec![Sequence { learned: vec![false; ids.len()], ids }],
        })
    }

    /// The prompt for `messages`, less its oldest turns if it has more than `max_length` tokens.
    pub fn recent_prompt(&self, messages: &[Message], max_length: usize) -> Result<Vec<u32>> {
        let encode = |turns: &[Message]| self.encode(&self.prompt(turns, &[])?);
        match encode(messages)? {
            whole if whole.len() <= max_length => Ok(whole),
            _ => encode(&recent_turns(messages, |turns| Ok(encode(turns)?.len() <= max_length))?),
        }
    }

    /// The last answer and its prompt, within `max_length`; and, if that took shortening, the messages that stayed.
    fn fitted(
        &self,
        messages: &[Message],
        tools: &[Value],
        max_length: usize,
    ) -> Result<(Exchange, Option<Vec<Message>>)> {
        let whole = self.exchange(messages, tools)?;
        if whole.len() <= max_length {
            return Ok((whole, None));
        }
        let recent = recent_turns(messages, |turns| Ok(self.exchange(turns, tools)?.len() <= max_length))?;
        let exchange = if recent.len() < messages.len() { self.exchange(&recent, tools)? } else { whole };
        Ok((exchange.cut(max_length), Some(recent)))
    }

    fn exchange(&self, messages: &[Message], tools: &[Value]) -> Result<Exchange> {
        let prompt_text = self.prompt(&messages[..messages.len() - 1], tools)?;
        let completion = self.completion(&prompt_text, messages, tools)?;
        let prompt = self.encode(&prompt_text)?;
        ensure!(!prompt.is_empty(), "its prompt has no tokens");
        // Some tokenizers add a space to a text that stands alone, so the answer is tokenised after its prompt. If
        // the two merge into one token, which generation could never reproduce, a line break stands in for the prompt.
        let joined = self.encode(&(prompt_text + &completion))?;
        let answer =
            joined.strip_prefix(&prompt[..]).map_or_else(|| self.encode_within(&completion), |own| Ok(own.into()))?;
        ensure!(!answer.is_empty(), "its answer has no tokens");
        ensure!(
            !self.ends_answers() || answer.last() == self.stop_ids.first(),
            "the tokenizer does not keep {} whole",
            self.end_token()
        );
        Ok(Exchange { prompt, answer })
    }
}

impl Exchange {
    fn len(&self) -> usize {
        self.prompt.len() + self.answer.len()
    }

    /// The prompt stays whole unless it leaves no room for the answer.
    fn cut(self, max_length: usize) -> Self {
        let room = if self.prompt.len() >= max_length { self.answer.len().min(max_length / 2) } else { 0 };
        self.cut_to(max_length - room, max_length)
    }

    /// A prompt loses its middle, so that the template's markers stay.
    fn cut_to(mut self, most_prompt: usize, max_length: usize) -> Self {
        if self.prompt.len() > most_prompt {
            self.prompt.drain(most_prompt / 2..self.prompt.len() - most_prompt.div_ceil(2));
        }
        self.answer.truncate(max_length - self.prompt.len());
        self
    }
}

pub fn ensure_in_vocabulary(ids: &[u32], vocabulary: usize) -> Result<()> {
    let largest = ids.iter().max().map_or(0, |&id| id as usize);
    ensure!(
        largest < vocabulary,
        "the tokenizer gives id {largest}, but the model has only {vocabulary} tokens; they do not belong together"
    );
    Ok(())
}

/// The system prompt and the most recent turns that fit, or the last turn if none do. `messages` do not fit.
fn recent_turns(messages: &[Message], fits: impl Fn(&[Message]) -> Result<bool>) -> Result<Vec<Message>> {
    let system = messages.iter().take_while(|message| message.role == Role::System).count();
    let opens_turn = |&index: &usize| {
        index == system || (messages[index].role == Role::User && messages[index - 1].role != Role::User)
    };
    let starts: Vec<_> = (system..messages.len()).filter(opens_turn).collect();
    let from = |start: usize| [&messages[..system], &messages[start..]].concat();
    let Some((&last, earlier)) = starts.split_last() else { return Ok(messages.to_vec()) };
    let earlier = earlier.get(1..).unwrap_or_default();
    // A template's error shows again when the chosen turns are rendered.
    let too_long = earlier.partition_point(|&start| !fits(&from(start)).unwrap_or(true));
    Ok(from(*earlier.get(too_long).unwrap_or(&last)))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;
    use crate::FormatOptions;

    /// One token a character, so that lengths are easy to see.
    fn character_format() -> ChatFormat {
        let folder = tempfile::tempdir().unwrap();
        let vocabulary: serde_json::Map<_, _> =
            (' '..='~').enumerate().map(|(id, c)| (c.to_string(), json!(id))).collect();
        let tokenizer =
            json!({"model": {"type": "BPE", "vocab": vocabulary, "merges": []}, "decoder": {"type": "Fuse"}});
        let template = "{% for m in messages %}{{ m.role[0] | upper }}{{ m.content }}${% endfor %}{{ 'A' if add_generation_prompt }}";
        let settings = json!({"eos_token": "$", "chat_template": template});
        std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
        std::fs::write(folder.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
        ChatFormat::read(&folder.path().to_owned().into(), &FormatOptions::default()).unwrap()
    }

    fn conversation(turns: &[impl AsRef<str>]) -> Conversation {
        let roles = [Role::User, Role::Assistant].into_iter().cycle();
        let turns = roles.zip(turns).map(|(role, text)| Message::new(role, text.as_ref()));
        Conversation {
            messages: [Message::new(Role::System, "s")].into_iter().chain(turns).collect(),
            tools: Vec::new(),
        }
    }

    fn learned_text(format: &ChatFormat, sequence: &Sequence) -> String {
        let ids: Vec<_> =
            sequence.ids.iter().zip(&sequence.learned).filter(|(_, learned)| **learned).map(|(id, _)| *id).collect();
        format.decode(&ids).unwrap()
    }

    #[test]
    fn a_long_row_loses_old_turns_then_the_tail_then_the_prompts_middle() {
        let format = character_format();
        let messages = conversation(&["a", "b", "c", "d", "efghijkl", "mnop"]);
        for (max_length, text, learned) in [
            (31, "Ss$Ua$Ab$Uc$Ad$Uefghijkl$Amnop$", "b$d$mnop$"),
            (30, "Ss$Uc$Ad$Uefghijkl$Amnop$", "d$mnop$"),
            (24, "Ss$Uefghijkl$Amnop$", "mnop$"),
            (16, "Ss$Uefghijkl$Amn", "mn"),
            (14, "Ss$Ujkl$Amnop$", "mnop$"),
        ] {
            let labelled = format.label(&messages, max_length).unwrap();
            let [sequence] = &labelled.sequences[..] else { panic!("one sequence") };
            assert_eq!((format.decode(&sequence.ids).unwrap().as_str(), labelled.shortened), (text, max_length < 31));
            assert_eq!(learned_text(&format, sequence), learned);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), cases: 100, ..ProptestConfig::default() })]

        /// Known fault 5.
        #[test]
        fn both_sides_of_a_pair_keep_the_same_prompt_and_some_answer(prompt in "[a-m]{1,60}", answers in ["[n-z]{1,3}", "[n-z]{1,100}"], max_length in 4..120usize) {
            let (format, [chosen, rejected]) = (character_format(), answers.map(|text| [Message::new(Role::Assistant, text)]));
            let Labelled { sequences, prompt_tokens, .. } = format.label_pair(&conversation(&["a", "b", &prompt]), [&chosen, &rejected], None, max_length).unwrap();
            prop_assert_eq!(&sequences[0].ids[..prompt_tokens], &sequences[1].ids[..prompt_tokens]);
            for Sequence { ids, learned } in sequences {
                prop_assert!(ids.len() <= max_length && learned.iter().position(|is_learned| *is_learned) == Some(prompt_tokens));
            }
        }

        #[test]
        fn every_row_fits_and_learns_answers_only(turns in prop::collection::vec(["[a-m]{1,30}", "[n-z]{1,30}"], 1..6), max_length in 4..120usize) {
            let format = character_format();
            for sequence in format.label(&conversation(&turns.concat()), max_length).unwrap().sequences {
                let learned = learned_text(&format, &sequence);
                prop_assert!(sequence.ids.len() <= max_length && !sequence.learned[0] && !learned.is_empty());
                prop_assert!(learned.chars().all(|c| c >= 'n' || c == '$'), "{}", learned);
            }
        }
    }
}
