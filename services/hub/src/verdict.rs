//! Whether Luthier can train a model, as far as the files that are held can tell.

use std::path::Path;

use anyhow::Result;
use luthier_api::{ModelVerdict, Need};
use luthier_arch::{Layout, ModelConfig, TensorLayout};
use luthier_prompts::{ChatFormat, FormatOptions};
use luthier_weights::{AdapterConfig, BaseModel, Origin, TensorFiles};

pub fn of(folder: &Path, name: &str, holds: Need) -> ModelVerdict {
    let mut verdict = ModelVerdict { license: Origin::of(folder, name).license, ..ModelVerdict::default() };
    let outcome = examine(folder, holds, &mut verdict);
    let reason = outcome
        .err()
        .map(|error| format!("{error:#}").replace(&*folder.to_string_lossy(), name).replace('\0', "\u{fffd}"));
    ModelVerdict { trainable: Some(reason.is_none()), reason, ..verdict }
}

fn examine(folder: &Path, holds: Need, verdict: &mut ModelVerdict) -> Result<()> {
    if AdapterConfig::read(folder)?.is_some() {
        verdict.architecture = Some("adapter".into());
        return if holds == Need::Weights {
            TensorFiles::open(&folder.join("adapter_model.safetensors")).map(drop)
        } else {
            Ok(())
        };
    }
    let config = ModelConfig::read(folder)?;
    verdict.architecture = Some(config.class().into());
    verdict.parameters =
        Some(Layout::of(&config).tensors().into_iter().map(TensorLayout::elements).sum::<usize>() as u64);
    if holds == Need::Weights {
        BaseModel::open(folder)?;
    }
    ChatFormat::read(&folder.to_owned().into(), &FormatOptions::default()).map(drop)
}
