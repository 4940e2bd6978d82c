//! A Transformers folder whose tensors have been checked against its config.

use std::{
    collections::HashSet,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use luthier_arch::{DecoderConfig, Layout, TensorLayout, read_json};
use serde_json::{Map, Value};

use crate::{FloatType, TensorFiles, writer};

/// Constants that older checkpoints store beside the weights.
const BUFFERS: [&str; 3] = [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"];

pub struct BaseModel {
    pub folder: PathBuf,
    pub config: DecoderConfig,
    pub layout: Layout,
    /// Under the layout's names, whichever the files use.
    pub tensors: TensorFiles,
}

impl BaseModel {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut config = DecoderConfig::read(folder)?;
        let mut tensors = TensorFiles::open_model(folder)?;
        let layout =
            reconcile(&mut config, &mut tensors).with_context(|| format!("the model in {}", folder.display()))?;
        Ok(Self { folder: folder.into(), config, layout, tensors })
    }

    /// BLAKE3 of the config and the weight files.
    pub fn hash(&self) -> Result<String> {
        let mut hasher = blake3::Hasher::new();
        for path in [&self.folder.join("config.json")].into_iter().chain(&self.tensors.paths) {
            hasher.update_mmap_rayon(path).with_context(|| format!("cannot read {}", path.display()))?;
        }
        Ok(hasher.finalize().to_string())
    }

    /// Writes this model's config, and weights that `write` supplies, beside the `generation_config.json` in `folder`.
    pub fn save_as(
        &self,
        folder: &Path,
        float: FloatType,
        write: impl FnMut(&TensorLayout, &mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        let mut config: Map<String, Value> = read_json(&self.folder.join("config.json"))?;
        let generation: Value = read_json(&folder.join("generation_config.json"))?;
        config.remove("_name_or_path");
        // Transformers 4 reads `torch_dtype`, and 5 reads `dtype`.
        config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), float.torch_name().into())));
        config.insert("tie_word_embeddings".into(), self.config.tied_head.into());
        config.insert("eos_token_id".into(), generation["eos_token_id"].clone());
        fs::write(folder.join("config.json"), serde_json::to_string_pretty(&config)?)?;
        writer::write_shards(folder, &self.layout.tensors(), float, writer::SHARD_BYTES, write)
    }
}

fn reconcile(config: &mut DecoderConfig, files: &mut TensorFiles) -> Result<Layout> {
    let embedding = Layout::of(config).embedding;
    // A model saved without its head, such as the original GPT-2, lacks the first part of each name.
    let root = embedding.name.split_inclusive('.').next().unwrap_or_default();
    let full_name =
        |name: String| if name.starts_with(root) || name == Layout::HEAD { name } else { format!("{root}{name}") };
    files.tensors =
        std::mem::take(&mut files.tensors).into_iter().map(|(name, entry)| (full_name(name), entry)).collect();

    if config.tied_head
        && let Some(head) = files.tensors.get(Layout::HEAD).cloned()
    {
        files.tensors.entry(embedding.name.clone()).or_insert(head);
        // Where the two differ, the config's claim is stale, and tying them would discard one.
        config.tied_head =
            same_values(files, &embedding, &TensorLayout { name: Layout::HEAD.into(), ..embedding.clone() })?;
    }
    let layout = Layout::of(config);
    let mut known = HashSet::from([Layout::HEAD]);
    for tensor in layout.tensors() {
        files.get(tensor)?;
        known.insert(&tensor.name);
    }
    let is_known =
        |name: &&String| known.contains(name.as_str()) || BUFFERS.iter().any(|buffer| name.ends_with(buffer));
    if let Some(extra) = files.tensors.keys().find(|name| !is_known(name)) {
        bail!("the tensor `{extra}` has no place in the architecture that config.json describes");
    }
    Ok(layout)
}

fn same_values(files: &TensorFiles, first: &TensorLayout, second: &TensorLayout) -> Result<bool> {
    for (left, right) in files.get(first)?.blocks().zip(files.get(second)?.blocks()) {
        if left? != right? {
            return Ok(false);
        }
    }
    Ok(true)
}
