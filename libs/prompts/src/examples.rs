//! One sample as the tokens of its task.

use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use luthier_arch::ModelConfig;
use luthier_recipe::{Learn, Recipe, Rename, Task};
use luthier_tables::{Cells, Keys, Message, Sample};
use regex::{Captures, Regex};
use serde::{Deserialize, Serialize};

use crate::{ChatFormat, Labelled, Sequence};

/// What public chat data calls its assistant and that assistant's maker: the spellings that H2O LLM Studio replaces.
const ASSISTANTS: &str = "Open Assistant|Open-Assistant|open-assistant|OpenAssistant|open assistant|Open Assistand|\
    Open Assitant|Open Assistent|Open Assisstant|Open Assitent|Open Assitiant|Open Assistiant|Open Assitan |Open Assistan |\
    Open Asistant|Open Assiant|Assistant|ChatGPT";
const MAKERS: &str = r"LAION AI|LAION-AI|LAION\.ai|LAION|Laion AI|OpenAI|Open AI|openai|open ai";

/// One row of a batch.
#[derive(Default)]
pub struct Example {
    pub line: usize,
    pub keys: Keys,
    /// Of a preference pair: the rejected side, then the chosen. Of a translation: the source, then the target.
    pub sequences: Vec<Sequence>,
    /// The tokens of the last sequence, or of the source, from which its answer is predicted.
    pub prompt_tokens: usize,
    /// The last answer as the data has it, or the labels or scores as JSON.
    pub answer: String,
    /// [`Details`] as JSON, if they were asked for.
    pub details: String,
}

#[derive(Serialize, Deserialize)]
pub struct Details {
    pub sample: Sample,
    pub cells: Cells,
}

/// All but the format that decides a sample's example.
#[derive(Debug)]
pub struct Labelling {
    pub task: Task,
    pub max_length: usize,
    /// The tokens in a row of plain text. Its last is only learned, so a new model has one more than it reads.
    pub window: usize,
    /// The model's, with any added tokens.
    pub vocabulary: usize,
    learn: Learn,
    rename: Option<Rename>,
    pub(crate) keeps_details: bool,
}

impl Labelling {
    pub fn of(recipe: &Recipe, config: &ModelConfig, format: &ChatFormat) -> Result<Self> {
        let (Recipe { task, data, .. }, has_encoder) = (recipe, config.encoder.is_some());
        ensure!(
            has_encoder || *task != Task::Seq2seq,
            "task: `seq2seq` needs a model with an encoder, such as T5, BART, Marian or NLLB; this one can learn the same rows with `task: chat`"
        );
        ensure!(!has_encoder || *task == Task::Seq2seq, "task: this model has an encoder, so it takes `task: seq2seq`");
        let mut asked = data.max_length.or(format.continues_text().then_some(config.context));
        let max_length = luthier_recipe::resolve_max_length(&mut asked, config.context)?;
        Ok(Self {
            task: *task,
            max_length,
            window: max_length + usize::from(format.continues_text()),
            vocabulary: config.vocabulary.max(if data.added_tokens.is_empty() { 0 } else { format.vocabulary() }),
            learn: data.learn,
            rename: data.rename.clone(),
            keeps_details: recipe.evaluation.judge.is_some() || recipe.augmentation.changes_turns(),
        })
    }

    pub(crate) fn rename(&self, sample: &mut Sample) {
        let Some(Rename { assistant, maker }) = &self.rename else { return };
        static NAMES: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(&format!("({ASSISTANTS})|{MAKERS}")).expect("a valid pattern"));
        let new = |old: &Captures| {
            format!("{}{}", if old.get(1).is_some() { assistant } else { maker }, &old[0][old[0].trim_end().len()..])
        };
        sample.rewrite(|text| *text = NAMES.replace_all(text, new).into());
    }
}

impl ChatFormat {
    /// The example, and whether it was shortened.
    pub fn example(
        &self,
        sample: &Sample,
        &Labelling { max_length, learn, .. }: &Labelling,
    ) -> Result<(Example, bool)> {
        let last_text =
            |messages: &[Message]| messages.last().map(|answer| answer.text().into_owned()).unwrap_or_default();
        let (Labelled { mut sequences, prompt_tokens, shortened }, answer) = match sample {
            Sample::Chat(conversation) if learn == Learn::Answers => {
                (self.label(conversation, max_length)?, last_text(&conversation.messages))
            }
            Sample::Chat(conversation) => {
                let mut conversation = conversation.clone();
                conversation.messages.iter_mut().rev().skip(1).for_each(Message::mask);
                (self.label(&conversation, max_length)?, last_text(&conversation.messages))
            }
            Sample::Preference { prompt, chosen, rejected, rejected_prompt } => (
                self.label_pair(prompt, [chosen, rejected], rejected_prompt.as_deref(), max_length)?,
                last_text(chosen),
            ),
            Sample::Labels { text, text_pair, labels } => {
                (self.label_texts(text, text_pair.as_deref(), max_length)?, serde_json::to_string(labels)?)
            }
            Sample::Scores { text, text_pair, scores } => {
                (self.label_texts(text, text_pair.as_deref(), max_length)?, serde_json::to_string(scores)?)
            }
            Sample::Translation { source, target } => {
                (self.label_translation(source, target, max_length)?, target.clone())
            }
            Sample::Text { .. } | Sample::Ids { .. } => bail!("it is not a row of this task"),
        };
        if learn == Learn::All {
            sequences.iter_mut().for_each(|sequence| sequence.learned[1..].fill(true));
        }
        Ok((Example { sequences, prompt_tokens, answer, ..Example::default() }, shortened))
    }
}
