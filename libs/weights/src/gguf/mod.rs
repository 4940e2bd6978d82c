//! GGUF, as llama.cpp and Ollama load it.

mod blocks;
mod file;
mod settings;
mod tensors;
mod vocabulary;

use std::path::Path;

use anyhow::{Context, Result};
use luthier_protocol::{BadInput, Meter, ModelFolders};

pub use self::blocks::GgufType;
pub(crate) use self::file::describe;
use self::{file::Value, settings::Settings};
use crate::{BaseModel, writer};

/// How a model is prompted, beyond what its tokenizer's files say.
pub struct Prompting<'a> {
    pub name: &'a str,
    /// The one that ends answers comes first.
    pub stop_ids: &'a [u32],
    pub starts_with_bos: bool,
}

pub struct Gguf {
    /// The most tokens for which llama.cpp computes what the model was trained to.
    pub context: usize,
    pub notes: Vec<String>,
}

pub fn export_gguf(
    model: &ModelFolders,
    kind: GgufType,
    prompting: &Prompting,
    output: &Path,
    meter: &Meter,
) -> Result<Gguf> {
    let base = BaseModel::open_merged(model).bad_input()?;
    let refusal = "it cannot be written as GGUF";
    let settings = Settings::of(&base.config).context(refusal).bad_input()?;
    let (vocabulary, remarks) =
        vocabulary::entries(model.format(), base.config.vocabulary, prompting).context(refusal).bad_input()?;
    let general = [
        ("general.architecture", Value::from(settings.architecture)),
        ("general.file_type", kind.file_type().into()),
        ("general.quantization_version", 2usize.into()),
    ];
    let own = settings.keys.iter().map(|(key, value)| (format!("{}.{key}", settings.architecture), value.clone()));
    let entries: Vec<_> =
        general.map(|(key, value)| (key.into(), value)).into_iter().chain(own).chain(vocabulary).collect();
    let tensors = tensors::of(&base, &settings, kind);
    let (header, sizes) =
        file::header(&entries, tensors.iter().map(|tensor| (&tensor.name[..], &tensor.shape[..], tensor.kind)));
    meter.begin("merging", sizes.iter().sum());
    writer::fill_file(output, &header, &sizes, meter, |index, slot| tensors[index].write(&base, slot))?;
    let unquantised = tensors.iter().filter(|tensor| tensor.kind == GgufType::F16 && kind != GgufType::F16).count();
    let note =
        (unquantised > 0).then(|| format!("{unquantised} matrices are f16, since their rows are no multiple of 32"));
    Ok(Gguf { context: settings.context, notes: settings.notes.into_iter().chain(remarks).chain(note).collect() })
}
