//! A Transformers folder whose tensors have been checked against its config, and the changes that a run makes to its shape.

use std::{
    collections::HashSet,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use luthier_arch::{Family, Layout, ModelConfig, TaskHead, TensorLayout, read_json};
use luthier_protocol::ModelFolders;
use luthier_recipe::{Quantization, Recipe};
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{
    Adapter, FloatType, TensorFiles,
    reader::{Entry, Filler},
    writer::{self, Described},
};

/// Constants that older checkpoints store beside the weights.
const BUFFERS: [&str; 9] = [
    ".version",
    "coder.embed_positions.weight",
    ".embed_positions.weights",
    "._float_tensor",
    "EncDecAttention.relative_attention_bias.weight",
    ".attn.bias",
    ".attention.bias",
    ".masked_bias",
    "rotary_emb.inv_freq",
];
/// What GPT-NeoX's files call the head.
pub(crate) const NEOX_HEAD: &str = "embed_out.weight";

pub struct BaseModel {
    pub folder: PathBuf,
    pub config: ModelConfig,
    pub layout: Layout,
    /// Under the layout's names, whichever the files use.
    pub tensors: TensorFiles,
    /// Of the blocks' linear layers, unless they are replaced.
    pub quantization: Option<Quantization>,
    /// Tensors that are no longer the folder's own.
    pub replaced: HashSet<String>,
    pub(crate) merged: Option<Adapter>,
}

impl BaseModel {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut model = Self::new(folder, ModelConfig::read(folder)?, TensorFiles::open_model(folder)?);
        let mut settle = || model.rename_tensors().and_then(|()| model.reconcile());
        settle().with_context(|| format!("the model in {}", folder.display())).map(|()| model)
    }

    /// As a run starts from it. A fresh model takes only the folder's shape, and any weights count only in its hash.
    pub fn for_recipe(
        folders @ ModelFolders { base: folder, adapter }: &ModelFolders,
        recipe: &Recipe,
    ) -> Result<(Self, Option<Adapter>)> {
        if !recipe.is_fresh() {
            return Self::open_with_adapter(folders);
        }
        ensure!(adapter.is_none(), "pretrained: random weights cannot start from an adapter");
        let (mut config, paths) =
            (ModelConfig::read(folder)?, TensorFiles::open_model(folder).unwrap_or_default().paths);
        // An embedding that suits T5 is too large for a head, unless the head's input is scaled down.
        config.tied_head &= !config.family.is_t5() || config.output_scale != 1.0;
        let mut model = Self::new(folder, config, TensorFiles { paths, ..TensorFiles::default() });
        model.randomise(recipe);
        Ok((model, None))
    }

    fn new(folder: &Path, config: ModelConfig, tensors: TensorFiles) -> Self {
        let (layout, replaced) = (Layout::of(&config), HashSet::new());
        Self { folder: folder.into(), config, layout, tensors, quantization: None, replaced, merged: None }
    }

    pub fn open_with_adapter(folders: &ModelFolders) -> Result<(Self, Option<Adapter>)> {
        let mut base = Self::open(&folders.base)?;
        let adapter = folders.adapter.as_ref().map(|folder| Adapter::open(folder, &mut base)).transpose()?;
        Ok((base, adapter))
    }

    /// BLAKE3 of the config and the weight files.
    pub fn hash(&self) -> Result<String> {
        self.tensors.hash(Some(self.folder.join("config.json")))
    }

    /// Grows the embedding to `vocabulary`, and gives the model this head. A new one starts at zero.
    pub fn reshape(&mut self, vocabulary: usize, task_head: Option<TaskHead>) -> Result<()> {
        let is_new =
            task_head.as_ref().map(|head| &head.labels) != self.config.task_head.as_ref().map(|head| &head.labels);
        (self.config.vocabulary, self.config.task_head) = (self.config.vocabulary.max(vocabulary), task_head);
        self.layout = Layout::of(&self.config);
        for table in [self.layout.embedding.clone()].into_iter().chain(self.layout.head.clone()) {
            if table.name != Layout::TASK_HEAD {
                self.grow(&table)?;
            } else if is_new {
                self.replace(&table.name, Entry::zeros(&table.shape));
            }
        }
        Ok(())
    }

    /// Gives every tensor the values that a new model would have.
    pub fn randomise(&mut self, recipe: &Recipe) {
        for tensor in self.layout.tensors().into_iter().cloned().collect::<Vec<_>>() {
            let (mean, deviation) = self.config.first_values(&tensor, recipe.model.described().is_some());
            let seed = xxh3_64_with_seed(tensor.name.as_bytes(), recipe.training.seed);
            self.replace(
                &tensor.name,
                Entry::new(&tensor.shape, Filler { means: [mean as f32].into(), deviation: deviation as f32, seed }),
            );
        }
    }

    /// With any adapter as part of its weights.
    pub(crate) fn open_merged(folders: &ModelFolders) -> Result<Self> {
        let (mut base, adapter) = Self::open_with_adapter(folders)?;
        base.merged = adapter;
        Ok(base)
    }

    /// Beside the `generation_config.json` in `folder`.
    pub fn save_config(&self, folder: &Path, float: FloatType) -> Result<()> {
        let mut config: Map<String, Value> = read_json(&self.folder.join("config.json"))?;
        let generation: Value = read_json(&folder.join("generation_config.json"))?;
        config.retain(|key, _| {
            !["_name_or_path", "auto_map", "id2label", "label2id", "num_labels", "problem_type"].contains(&key.as_str())
        });
        // Transformers 4 reads `torch_dtype`, and 5 reads `dtype`.
        config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), float.torch_name().into())));
        config.insert("architectures".into(), json!([self.config.class()]));
        config.insert("vocab_size".into(), self.config.vocabulary.into());
        config.insert("tie_word_embeddings".into(), self.config.tied_head.into());
        config.insert("eos_token_id".into(), generation["eos_token_id"].clone());
        if self.config.encoder.is_some() {
            config.insert("decoder_start_token_id".into(), generation["decoder_start_token_id"].clone());
            // Older configs repeat generation settings, which Transformers 5 refuses to save from here.
            config.retain(|key, _| {
                key.ends_with("_token_id") && !key.starts_with("forced_")
                    || key == "use_cache"
                    || generation.get(key).is_none()
            });
        }
        if self.config.family == Family::T5 {
            config.insert("scale_decoder_outputs".into(), (self.config.output_scale != 1.0).into());
        }
        if let Some(TaskHead { problem, labels }) = &self.config.task_head {
            config.insert(
                "id2label".into(),
                labels.iter().enumerate().map(|(id, label)| (id.to_string(), label.clone())).collect(),
            );
            config
                .insert("label2id".into(), labels.iter().enumerate().map(|(id, label)| (label.clone(), id)).collect());
            config.insert("problem_type".into(), json!(problem));
            config.insert("pad_token_id".into(), generation["pad_token_id"].clone());
        }
        Ok(fs::write(folder.join("config.json"), serde_json::to_string_pretty(&config)?)?)
    }

    /// Writes the config, and has `write` make each shard, from the tensors as they are described and as they are here.
    pub(crate) fn save_shards(
        &self,
        folder: &Path,
        float: FloatType,
        mut write: impl FnMut(&Path, &[Described], &[&TensorLayout]) -> Result<()>,
    ) -> Result<()> {
        self.save_config(folder, float)?;
        let tensors = self.layout.tensors();
        let stored = |tensor: &&TensorLayout| match Described::of(tensor, float) {
            head if head.name == Layout::HEAD && self.config.family == Family::GptNeoX => {
                Described { name: NEOX_HEAD.into(), ..head }
            }
            other => other,
        };
        let described: Vec<_> = tensors.iter().map(stored).collect();
        writer::write_shards(folder, &described, writer::SHARD_BYTES, |path, first, shard| {
            write(path, shard, &tensors[first..])
        })
    }

    /// Writes the config, and weights that `write` supplies.
    pub fn save_with(
        &self,
        folder: &Path,
        float: FloatType,
        write: impl Fn(&TensorLayout, &mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        self.save_shards(folder, float, |path, shard, tensors| {
            writer::write_in_order(path, shard, |index, out| write(tensors[index], out))
        })
    }

    pub(crate) fn replace(&mut self, name: &str, entry: Entry) {
        self.tensors.tensors.insert(name.into(), entry);
        self.replaced.insert(name.into());
    }

    /// New rows lie near the mean of the old ones, so that they change the model's output little, but can be told apart.
    fn grow(&mut self, table: &TensorLayout) -> Result<()> {
        let known = self
            .tensors
            .tensors
            .get(&table.name)
            .context("the model has no head that gives tokens; it is a classifier")?;
        let (mut entry, old) = (known.clone(), TensorLayout { shape: known.shape.clone(), ..table.clone() });
        if old == *table {
            return Ok(());
        }
        let (mut sums, mut squares) = (vec![0.0; self.config.width], 0.0);
        for run in self.tensors.get(&old)?.blocks() {
            for row in run?.1.chunks(sums.len()) {
                sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
                squares += f64::from(row.iter().map(|value| value * value).sum::<f32>());
            }
        }
        let means = sums.iter().map(|sum| (sum / old.shape[0] as f64) as f32).collect();
        entry.grow(
            &table.shape,
            Filler { means, deviation: 0.1 * (squares / old.elements() as f64).sqrt() as f32, seed: 0 },
        );
        self.replace(&table.name, entry);
        Ok(())
    }

    fn rename_tensors(&mut self) -> Result<()> {
        // A model saved without its head, such as the original GPT-2, lacks the first part of each name.
        let embedding = &self.layout.embedding;
        let root =
            embedding.name.split_inclusive('.').next().filter(|_| !self.config.family.is_t5()).unwrap_or_default();
        let full_name = |name: String| match name.as_str() {
            NEOX_HEAD => Layout::HEAD.into(),
            Layout::HEAD | Layout::TASK_HEAD | Layout::LOGIT_BIAS => name,
            _ if name.starts_with(root) => name,
            _ => format!("{root}{name}"),
        };
        let files = &mut self.tensors;
        files.tensors =
            std::mem::take(&mut files.tensors).into_iter().map(|(name, entry)| (full_name(name), entry)).collect();
        // The embedding that two stacks share may be stored under the name of either, or of all.
        for name in ["encoder", "decoder"].map(|side| format!("{root}{side}.embed_tokens.weight")) {
            let Some(entry) = files.tensors.get(&name).cloned() else { continue };
            let is_only = !files.tensors.contains_key(&embedding.name);
            files.tensors.entry(embedding.name.clone()).or_insert(entry);
            let is_same =
                is_only || same_values(files, embedding, &TensorLayout { name: name.clone(), ..embedding.clone() })?;
            ensure!(is_same, "`{name}` differs from the shared embedding, which is not supported");
            files.tensors.remove(&name);
        }
        if let Some(bias) = &self.layout.logit_bias {
            files.tensors.entry(bias.name.clone()).or_insert_with(|| Entry::zeros(&bias.shape));
        }
        Ok(())
    }

    /// Brings the config and the layout in line with the tensors, which must then be exactly the layout's.
    pub(crate) fn reconcile(&mut self) -> Result<()> {
        let (embedding, files) = (Layout::of(&self.config).embedding, &mut self.tensors);
        if self.config.tied_head
            && let Some(head) = files.tensors.get(Layout::HEAD).cloned()
        {
            files.tensors.entry(embedding.name.clone()).or_insert(head);
            // Where the two differ, the config's claim is stale, and tying them would discard one.
            self.config.tied_head =
                same_values(files, &embedding, &TensorLayout { name: Layout::HEAD.into(), ..embedding.clone() })?;
            ensure!(
                self.config.tied_head || !self.config.family.is_like_bart(),
                "its head differs from its embedding, which is not supported"
            );
            files.tensors.retain(|name, _| !self.config.tied_head || name != Layout::HEAD);
        }
        self.layout = Layout::of(&self.config);
        let mut known = HashSet::from([Layout::HEAD, Layout::TASK_HEAD]);
        for tensor in self.layout.tensors() {
            files.get(tensor)?;
            known.insert(&tensor.name);
        }
        let is_known =
            |name: &&String| known.contains(name.as_str()) || BUFFERS.iter().any(|buffer| name.ends_with(buffer));
        match files.tensors.keys().find(|name| !is_known(name)) {
            Some(extra) => bail!("the tensor `{extra}` has no place in the architecture that config.json describes"),
            None => Ok(()),
        }
    }
}

fn same_values(files: &TensorFiles, first: &TensorLayout, second: &TensorLayout) -> Result<bool> {
    for (left, right) in files.get(first)?.blocks().zip(files.get(second)?.blocks()) {
        if left? != right? {
            return Ok(false);
        }
    }
    Ok(true)
}
