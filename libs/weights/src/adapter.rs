//! LoRA adapters in PEFT's format.

use std::{fs, io::Write, path::Path};

use anyhow::{Context, Result, ensure};
use luthier_arch::{Family, Layout, LinearLayout, TensorLayout, read_json};
use luthier_protocol::atomic;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{BaseModel, FloatType, TensorFiles, write_tensors};

const CONFIG_FILE: &str = "adapter_config.json";
const BASE_HASH_FILE: &str = "base_model.blake3";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";
/// PEFT settings that change what an adapter computes, and that Luthier does not implement.
const UNSUPPORTED: [&str; 8] = [
    "use_rslora",
    "use_dora",
    "use_qalora",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "modules_to_save",
];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AdapterConfig {
    pub base_model_name_or_path: String,
    pub revision: Option<String>,
    #[serde(rename = "r")]
    pub rank: usize,
    #[serde(rename = "lora_alpha")]
    pub alpha: f64,
    #[serde(rename = "lora_dropout")]
    pub dropout: f64,
    pub target_modules: Vec<String>,
    /// [`BaseModel::hash`] of a base model in a folder. It has a file of its own, since PEFT warns of unknown keys.
    #[serde(skip)]
    pub base_hash: Option<String>,
}

impl AdapterConfig {
    /// `None` where the folder holds no adapter.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(CONFIG_FILE);
        if !path.exists() {
            return Ok(None);
        }
        let json: Value = read_json(&path)?;
        for key in UNSUPPORTED {
            ensure!(
                [json!(null), json!(false), json!({}), json!([])].contains(&json[key]),
                "{}: `{key}` is not supported",
                path.display()
            );
        }
        let init = &json["init_lora_weights"];
        ensure!(
            !init.is_string() || init == "gaussian",
            "{}: `init_lora_weights: {init}` is not supported",
            path.display()
        );
        let config: Self = serde_json::from_value(json).with_context(|| format!("cannot read {}", path.display()))?;
        let hash_file = folder.join(BASE_HASH_FILE);
        Ok(Some(Self { base_hash: hash_file.exists().then(|| fs::read_to_string(hash_file)).transpose()?, ..config }))
    }

    pub fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }

    /// Each adapted layer, with its A and B.
    pub fn layers<'a>(&self, layout: &'a Layout) -> Result<Vec<(&'a LinearLayout, [TensorLayout; 2])>> {
        Ok(layout
            .targeted(&self.target_modules)?
            .into_iter()
            .map(|linear| (linear, linear.lora_tensors(self.rank)))
            .collect())
    }

    pub fn save_config(&self, folder: &Path, base: &BaseModel) -> Result<()> {
        let mut json = json!(self);
        json["peft_type"] = "LORA".into();
        json["task_type"] = "CAUSAL_LM".into();
        json["bias"] = "none".into();
        json["inference_mode"] = true.into();
        json["fan_in_fan_out"] = (base.config.family == Family::Gpt2).into();
        if self.alpha.fract() == 0.0 {
            // Some servers parse it as an integer.
            json["lora_alpha"] = (self.alpha as u64).into();
        }
        atomic::write_json(&folder.join(CONFIG_FILE), &json)
    }

    /// `write` supplies each tensor in fp32.
    pub fn save(
        &self,
        folder: &Path,
        base: &BaseModel,
        write: impl FnMut(&TensorLayout, &mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        self.save_config(folder, base)?;
        self.base_hash.iter().try_for_each(|hash| fs::write(folder.join(BASE_HASH_FILE), hash))?;
        let layers = self.layers(&base.layout)?;
        let tensors: Vec<_> = layers.iter().flat_map(|(_, matrices)| matrices).collect();
        write_tensors(&folder.join(WEIGHTS_FILE), &tensors, FloatType::Fp32, write)
    }
}

/// A stored adapter whose tensors have been checked against a base model.
pub struct Adapter {
    pub config: AdapterConfig,
    pub tensors: TensorFiles,
}

impl Adapter {
    pub fn open(folder: &Path, base: &BaseModel) -> Result<Self> {
        let open = || {
            let config = AdapterConfig::read(folder)?.with_context(|| format!("it has no {CONFIG_FILE}"))?;
            if let Some(expected) = &config.base_hash {
                ensure!(
                    base.hash()? == *expected,
                    "its base model, {}, has changed since training",
                    base.folder.display()
                );
            }
            let tensors = TensorFiles::open(&folder.join(WEIGHTS_FILE))?;
            let layers = config.layers(&base.layout)?;
            layers.iter().flat_map(|(_, matrices)| matrices).try_for_each(|matrix| tensors.get(matrix).map(drop))?;
            ensure!(tensors.tensors.len() == 2 * layers.len(), "it holds tensors other than LoRA's A and B");
            Ok(Self { config, tensors })
        };
        open().with_context(|| format!("the adapter in {}", folder.display()))
    }
}
