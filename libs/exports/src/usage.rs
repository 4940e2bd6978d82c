//! The code that a card gives for using its model.

use luthier_api::ArtifactKind;
use luthier_recipe::Task;
use serde_json::json;

use crate::card::Card;

pub const IN_FOLDER: &str = "MODEL = \".\"  # the folder that holds this file";
pub const HERE: &str = "# In the folder that holds this file:";
const FROM_PACKAGE: &str = r#"from pathlib import Path
from tempfile import TemporaryDirectory

from torch.package import PackageImporter
from transformers import AutoTokenizer

package = PackageImporter("model.pt")  # the file that holds this card
model = package.load_pickle("model", "model.pkl")
with TemporaryDirectory() as folder:
    for name in package.file_structure().children["transformers_files"].children:
        Path(folder, name).write_bytes(package.load_binary("transformers_files", name))
    tokenizer = AutoTokenizer.from_pretrained(folder)"#;

impl Card<'_> {
    /// Its language, and its lines.
    pub(crate) fn usage(&self) -> (&'static str, String) {
        let (recipe, name) = (self.export.recipe, luthier_fetch::publish::safe_name(self.export.name).to_lowercase());
        if let Some(file) = &self.gguf {
            return (
                "sh",
                format!("{HERE}\nllama-cli --model {file}\nollama create {name} --file Modelfile && ollama run {name}"),
            );
        }
        let (class, options) = match (recipe.task, &recipe.data.labels) {
            (Task::Seq2seq, _) => ("Seq2SeqLM", String::new()),
            (task, Some(labels)) if task.has_head() && self.adapter.is_some() => (
                "SequenceClassification",
                format!(", id2label=dict(enumerate({})), pad_token_id=tokenizer.pad_token_id", json!(labels)),
            ),
            (task, _) if task.has_head() => ("SequenceClassification", String::new()),
            _ => ("CausalLM", String::new()),
        };
        let (peft, loading) = match &self.adapter {
            None => ("", format!("model = AutoModelFor{class}.from_pretrained(MODEL)")),
            Some(adapter) => {
                let base = match &adapter.revision {
                    _ if self.takes_base => "MODEL, subfolder=\"base\"".into(),
                    Some(revision) => {
                        format!("{}, revision={}", json!(adapter.base_model_name_or_path), json!(revision))
                    }
                    None => json!(adapter.base_model_name_or_path).to_string(),
                };
                let grown = if self.has_added_rows {
                    format!("base.resize_token_embeddings({})\n", adapter.extras.vocabulary.unwrap_or_default())
                } else {
                    String::new()
                };
                let settings = if recipe.task.has_head() {
                    ""
                } else {
                    "base.generation_config = base.generation_config.from_pretrained(MODEL)\n"
                };
                let base = format!("base = AutoModelFor{class}.from_pretrained({base}, dtype=\"float32\"{options})");
                (
                    "from peft import PeftModel\n",
                    format!("{base}\n{grown}{settings}model = PeftModel.from_pretrained(base, MODEL)"),
                )
            }
        };
        let templated = "messages = [{\"role\": \"user\", \"content\": text}]\n\
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors=\"pt\")";
        let inputs = match (recipe.task, self.format) {
            (Task::Chat | Task::Preference, _) => templated.into(),
            (_, Some(format)) if format.markers().is_some() && recipe.task.has_head() => templated.into(),
            _ => {
                let start =
                    self.prefix().filter(|_| !recipe.task.has_head()).map(|prefix| format!("{} + ", json!(prefix)));
                format!("inputs = tokenizer({}text, return_tensors=\"pt\")", start.unwrap_or_default())
            }
        };
        let room = self.export.recipe.data.max_length.map_or(64, |length| (length / 2).clamp(1, 64));
        let answer = |skipped: &str| {
            format!(
                "output = model.generate(**inputs, max_new_tokens={room}, do_sample=False)\nprint(tokenizer.decode(output[0{skipped}], skip_special_tokens=True))"
            )
        };
        let scores = |activation: &str| {
            format!(
                "scores = model(**inputs).logits[0]{activation}.tolist()\nprint({{model.config.id2label[index]: score for index, score in enumerate(scores)}})"
            )
        };
        let result = match recipe.task {
            Task::Seq2seq => answer(""),
            Task::Regression => scores(""),
            Task::Classification if self.is_multi_label => scores(".sigmoid()"),
            Task::Classification => scores(".softmax(-1)"),
            _ => answer(", inputs[\"input_ids\"].shape[1] :"),
        };
        // A vocabulary of characters may lack some.
        let known = |text: &&str| self.format.is_none_or(|format| format.encode(text).is_ok());
        let text = ["Hello there", "the", "e", "1"]
            .into_iter()
            .find(known)
            .map(String::from)
            .or(self.format.and_then(|format| format.decode(&[0]).ok()));
        let opening = match self.export.request.kind {
            ArtifactKind::Package => FROM_PACKAGE.into(),
            _ => format!(
                "{peft}from transformers import AutoModelFor{class}, AutoTokenizer\n\n{IN_FOLDER}\n\
                 tokenizer = AutoTokenizer.from_pretrained(MODEL)\n{loading}"
            ),
        };
        ("python", format!("{opening}\n\ntext = {}\n{inputs}\n{result}", json!(text.unwrap_or_default())))
    }

    /// What goes before a plain text: a translator's prefix, or the token that opens a document.
    pub(crate) fn prefix(&self) -> Option<String> {
        let format = self.format?;
        let prefix = format.translator.as_ref().map(|translator| translator.prefix.clone());
        prefix
            .or_else(|| format.decode(&format.document_piece("", false).ok()?).ok())
            .filter(|prefix| !prefix.is_empty())
    }
}
