//! What a weights file holds, read without its values.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    gguf, lora,
    weight_file::{Container, WeightFile},
};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct WeightsReport {
    /// `safetensors`, `pytorch`, `pytorch_legacy` or `gguf`.
    pub format: String,
    pub parameters: u64,
    /// Of the tensors' values.
    pub bytes: u64,
    pub tensors: Vec<TensorReport>,
    pub metadata: BTreeMap<String, String>,
    /// What a checkpoint holds beside its weights.
    pub other_entries: Vec<String>,
    pub lora: Option<LoraReport>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct TensorReport {
    pub name: String,
    pub dtype: String,
    /// As PyTorch orders it.
    pub shape: Vec<usize>,
    pub bytes: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LoraReport {
    pub modules: usize,
    /// Such as `LoRA`, `DoRA` or `LoHa`.
    pub methods: Vec<String>,
    pub ranks: Vec<usize>,
}

pub fn inspect(path: &Path) -> Result<WeightsReport> {
    let unreadable = || format!("cannot read {}", path.display());
    let (container, file) = Container::open(path).with_context(unreadable)?;
    let (tensors, metadata, other_entries) = if container == Container::Gguf {
        let (tensors, metadata) = gguf::describe(&file).with_context(unreadable)?;
        (tensors, metadata, Vec::new())
    } else {
        let WeightFile { tensors, metadata, left_out } = WeightFile::open(path, None)?;
        let reports = tensors.into_iter().map(|(name, view)| TensorReport {
            name,
            dtype: view.dtype.to_string(),
            bytes: view.bytes(),
            shape: view.shape,
        });
        (reports.collect(), metadata, left_out)
    };
    let format = match container {
        Container::Safetensors => "safetensors",
        Container::Zip => "pytorch",
        Container::Pickle => "pytorch_legacy",
        Container::Gguf => "gguf",
    };
    let lora = lora::summarise(tensors.iter().map(|tensor| (tensor.name.as_str(), &tensor.shape[..])));
    let elements =
        |tensor: &TensorReport| tensor.shape.iter().fold(1u64, |count, &length| count.saturating_mul(length as u64));
    Ok(WeightsReport {
        format: format.into(),
        parameters: tensors.iter().map(elements).fold(0, u64::saturating_add),
        bytes: tensors.iter().map(|tensor| tensor.bytes).fold(0, u64::saturating_add),
        lora: lora.map(|(modules, methods, ranks)| LoraReport {
            modules,
            methods: methods.into_iter().map(Into::into).collect(),
            ranks: ranks.into_iter().collect(),
        }),
        tensors,
        metadata,
        other_entries,
    })
}
