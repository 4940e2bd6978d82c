//! LoRA adapters in PEFT's format.

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use luthier_arch::{Family, Layout, LinearLayout, ModelConfig, TaskHead, TensorLayout, read_json, read_optional_json};
use luthier_protocol::{ModelFolders, RunFolder, atomic};
use luthier_recipe::Quantization;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{BaseModel, FloatType, TensorFiles, write_tensors};

const CONFIG_FILE: &str = "adapter_config.json";
const EXTRAS_FILE: &str = "luthier.json";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";
/// PEFT settings that change what an adapter computes, and that Luthier does not implement.
const UNSUPPORTED: [&str; 5] =
    ["use_qalora", "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens"];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AdapterConfig {
    pub base_model_name_or_path: String,
    pub revision: Option<String>,
    #[serde(rename = "r")]
    pub rank: usize,
    #[serde(rename = "lora_alpha")]
    pub alpha: f64,
    #[serde(rename = "lora_dropout")]
    pub dropout: f64,
    pub use_rslora: bool,
    pub use_dora: bool,
    /// Empty where only the adapter's tensors can tell.
    pub target_modules: Vec<String>,
    /// The paths of layers that it holds whole.
    pub modules_to_save: Vec<String>,
    #[serde(skip_serializing)]
    pub ensure_weight_tying: bool,
    #[serde(skip)]
    pub extras: Extras,
}

/// These have a file of their own, since PEFT warns of unknown keys.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Extras {
    /// [`BaseModel::hash`] of a base model in a folder.
    pub base_hash: Option<String>,
    /// Whether its training began from another adapter.
    pub continues: bool,
    pub quantization: Option<Quantization>,
    pub task_head: Option<TaskHead>,
    pub vocabulary: Option<usize>,
}

/// An adapted layer, and its tensors under PEFT's names.
#[derive(Clone, PartialEq)]
pub struct LoraLayer {
    pub linear: LinearLayout,
    /// `[rank, inputs]`
    pub a: TensorLayout,
    /// `[outputs, rank]`
    pub b: TensorLayout,
    /// DoRA's, one for each output.
    pub lengths: Option<TensorLayout>,
}

impl LoraLayer {
    pub fn tensors(&self) -> impl Iterator<Item = &TensorLayout> {
        [&self.a, &self.b].into_iter().chain(&self.lengths)
    }
}

impl AdapterConfig {
    /// `None` where the folder holds no adapter.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(CONFIG_FILE);
        let Some(mut json) = read_optional_json::<serde_json::Map<String, Value>>(&path)? else { return Ok(None) };
        json.retain(|key, value| {
            ![json!(null), json!(false), json!({}), json!([])].contains(value)
                && (key != "target_modules" || value.is_array())
        });
        let is_plain_start = |init: &Value| !init.is_string() || init == "gaussian" || init == "eva";
        let refused = json.iter().find(|(key, value)| match key.as_str() {
            "peft_type" => *value != "LORA",
            "bias" => *value != "none",
            "init_lora_weights" => !is_plain_start(value),
            key => UNSUPPORTED.contains(&key),
        });
        if let Some((key, value)) = refused {
            anyhow::bail!("{}: `{key}: {value}` is not supported", path.display());
        }
        let config: Self =
            serde_json::from_value(json.into()).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(config.rank > 0 && config.alpha > 0.0, "{} needs `r` and `lora_alpha` above 0", path.display());
        Ok(Some(Self { extras: read_optional_json(&folder.join(EXTRAS_FILE))?.unwrap_or_default(), ..config }))
    }

    /// For the adapter in `folder`: a path, or a Hub id with any revision.
    pub fn base_reference(&self, folder: &Path) -> Result<String> {
        let name = &self.base_model_name_or_path;
        if [RunFolder::BASE_FROM_MODEL, RunFolder::BASE_WITHIN].contains(&name.as_str()) {
            return Ok(folder
                .join(name)
                .canonicalize()
                .with_context(|| format!("it belongs in {name}"))?
                .to_string_lossy()
                .into());
        }
        Ok(self.revision.iter().fold(name.clone(), |name, revision| format!("{name}@{revision}")))
    }

    pub(crate) fn rename_base(folder: &Path, name: &str) -> Result<()> {
        let mut json: Value = read_json(&folder.join(CONFIG_FILE))?;
        json["base_model_name_or_path"] = name.into();
        atomic::write_json(&folder.join(CONFIG_FILE), &json)
    }

    /// The config of a base model with any adapter on it, without reading their weights.
    pub fn model_config(folders: &ModelFolders) -> Result<(ModelConfig, Option<Self>)> {
        let (mut config, adapter) =
            (ModelConfig::read(&folders.base)?, folders.adapter.as_deref().map(Self::read).transpose()?.flatten());
        if let Some(Self { extras, .. }) = &adapter {
            (config.vocabulary, config.task_head) =
                (extras.vocabulary.unwrap_or(config.vocabulary), extras.task_head.clone());
        }
        Ok((config, adapter))
    }

    pub fn scale(&self) -> f64 {
        self.alpha / if self.use_rslora { (self.rank as f64).sqrt() } else { self.rank as f64 }
    }

    pub fn layers(&self, layout: &Layout) -> Result<Vec<LoraLayer>> {
        let layer = |linear: &LinearLayout| {
            let tensor = |part: &str, shape: &[usize]| TensorLayout {
                name: format!("{PREFIX}{}.lora_{part}", linear.module),
                shape: shape.into(),
            };
            LoraLayer {
                a: tensor("A.weight", &[self.rank, linear.inputs]),
                b: tensor("B.weight", &[linear.outputs, self.rank]),
                lengths: self.use_dora.then(|| tensor("magnitude_vector", &[linear.outputs])),
                linear: linear.clone(),
            }
        };
        let targeted = layout.targeted(&self.target_modules)?.into_iter();
        Ok(targeted.filter(|linear| !self.modules_to_save.contains(&linear.module)).map(layer).collect())
    }

    /// What PEFT calls such a model.
    pub fn task_type(config: &ModelConfig) -> &'static str {
        match (&config.encoder, &config.task_head) {
            (Some(_), _) => "SEQ_2_SEQ_LM",
            (_, Some(_)) => "SEQ_CLS",
            _ => "CAUSAL_LM",
        }
    }

    pub fn save_config(&self, folder: &Path, base: &BaseModel) -> Result<()> {
        let mut json = json!(self);
        json["peft_type"] = "LORA".into();
        json["task_type"] = Self::task_type(&base.config).into();
        json["bias"] = "none".into();
        json["inference_mode"] = true.into();
        json["fan_in_fan_out"] = (base.config.family == Family::Gpt2).into();
        let modules: Vec<_> =
            self.modules_to_save.iter().map(String::as_str).chain(self.tied_head(base).map(|_| "lm_head")).collect();
        json["modules_to_save"] = json!((!modules.is_empty()).then_some(modules));
        if self.alpha.fract() == 0.0 {
            // Some servers parse it as an integer.
            json["lora_alpha"] = (self.alpha as u64).into();
        }
        atomic::write_json(&folder.join(CONFIG_FILE), &json)
    }

    /// PEFT unties an embedding that it replaces, so the head needs a copy of it.
    fn tied_head<'a>(&self, base: &'a BaseModel) -> Option<&'a TensorLayout> {
        let embedding = &base.layout.embedding;
        (base.layout.head.is_none() && self.modules_to_save.iter().any(|module| module == embedding.module()))
            .then_some(embedding)
    }

    /// `write` supplies each tensor in fp32: the adapter's own, and those of the base model that it holds whole.
    pub fn save(
        &self,
        folder: &Path,
        base: &BaseModel,
        mut write: impl FnMut(&TensorLayout, &mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        self.save_config(folder, base)?;
        atomic::write_json(&folder.join(EXTRAS_FILE), &self.extras)?;
        let layers = self.layers(&base.layout)?;
        let whole = base
            .layout
            .tensors()
            .into_iter()
            .filter(|tensor| self.modules_to_save.iter().any(|module| module == tensor.module()));
        let whole = whole
            .map(|tensor| (tensor.name.as_str(), tensor))
            .chain(self.tied_head(base).map(|embedding| (Layout::HEAD, embedding)));
        let whole: Vec<_> = whole
            .map(|(name, source)| (TensorLayout { name: format!("{PREFIX}{name}"), ..source.clone() }, source))
            .collect();
        let tensors: Vec<_> =
            layers.iter().flat_map(LoraLayer::tensors).chain(whole.iter().map(|(stored, _)| stored)).collect();
        write_tensors(&folder.join(WEIGHTS_FILE), &tensors, FloatType::Fp32, |tensor, out| {
            write(whole.iter().find(|(stored, _)| stored == tensor).map_or(tensor, |(_, source)| source), out)
        })
    }
}

/// A stored adapter whose tensors have been checked against a base model.
pub struct Adapter {
    pub folder: PathBuf,
    pub config: AdapterConfig,
    pub layers: Vec<LoraLayer>,
    pub tensors: TensorFiles,
}

impl Adapter {
    /// The tensors that it holds whole take the place of the base model's own.
    pub fn open(folder: &Path, base: &mut BaseModel) -> Result<Self> {
        let mut open = || {
            let mut config = AdapterConfig::read(folder)?.with_context(|| format!("it has no {CONFIG_FILE}"))?;
            if let Some(expected) = &config.extras.base_hash {
                ensure!(
                    base.hash()? == *expected,
                    "its base model, {}, has changed since training",
                    base.folder.display()
                );
            }
            let mut tensors = TensorFiles::open(&folder.join(WEIGHTS_FILE))?;
            replace_whole_tensors(&config, &mut tensors, base)?;

            // PEFT has several ways to choose layers, so the tensors say which were chosen.
            config.modules_to_save.retain(|module| base.replaced.contains(&format!("{module}.weight")));
            let is_held = |module: &&String| tensors.tensors.contains_key(&format!("{PREFIX}{module}.lora_A.weight"));
            let held: Vec<_> = base.layout.linears().map(|linear| &linear.module).filter(is_held).collect();
            if !config
                .layers(&base.layout)
                .is_ok_and(|layers| layers.iter().map(|layer| &layer.linear.module).eq(held.iter().copied()))
            {
                config.target_modules = held.into_iter().cloned().collect();
            }
            let (layers, mut strays) = (config.layers(&base.layout)?, tensors.tensors.clone());
            for tensor in layers.iter().flat_map(LoraLayer::tensors) {
                tensors.get(tensor)?;
                strays.remove(&tensor.name);
            }
            ensure!(
                strays.is_empty(),
                "`{}` is not supported: LoRA adapts the blocks' linear layers",
                strays.keys().next().unwrap_or(&String::new())
            );
            Ok(Self { folder: folder.into(), config, layers, tensors })
        };
        open().with_context(|| format!("the adapter in {}", folder.display()))
    }

    /// BLAKE3 of the weights, and of the settings that decide what they compute.
    pub fn hash(&self) -> Result<String> {
        Ok(format!("{}:{}", self.tensors.hash(None)?, self.config.scale()))
    }
}

fn replace_whole_tensors(config: &AdapterConfig, tensors: &mut TensorFiles, base: &mut BaseModel) -> Result<()> {
    let embedding = base.layout.embedding.name.clone();
    let tied =
        base.tensors.tensors.get(&embedding).filter(|_| base.config.tied_head && !config.ensure_weight_tying).cloned();
    for (name, entry) in tensors.tensors.extract_if(.., |name, _| !name.contains(".lora_")) {
        let name = name.trim_start_matches(PREFIX).replace(".base_layer", "").replace("embed_out.", "lm_head.");
        let rows = entry.shape.first().copied().unwrap_or_default();
        if name == Layout::TASK_HEAD {
            base.config.task_head = Some(config.extras.task_head.clone().unwrap_or_else(|| TaskHead::unnamed(rows)));
        } else if name == embedding {
            ensure!(
                base.config.encoder.is_none(),
                "`{name}` is not supported: PEFT gives the encoder and decoder no share in it"
            );
            base.config.vocabulary = rows;
        }
        base.replace(&name, entry);
    }
    if !base.replaced.contains(Layout::TASK_HEAD) {
        base.config.task_head = None;
        // In PEFT, a tied head keeps the old values when only the embedding is replaced.
        if let Some(old) = tied.filter(|_| base.replaced.contains(&embedding) && !base.replaced.contains(Layout::HEAD))
        {
            base.replace(Layout::HEAD, old);
        }
    }
    base.quantization = config.extras.quantization;
    base.reconcile()
}
