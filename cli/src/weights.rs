//! `luthier convert`, `luthier lora` and `luthier inspect`

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use clap::{Args, Subcommand};
use indicatif::{HumanBytes, HumanCount};
use luthier_api::{ArtifactKind, ArtifactRequest, Dtype};
use luthier_exports::apply_tool;
use luthier_protocol::BadInput;
use luthier_weights::{LoraReport, WeightsReport};

use crate::{output, progress::table};

#[derive(Args)]
pub struct Files {
    /// A .safetensors, .ckpt, .pt, .pth or .bin file
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The safetensors file to create
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// fp16, bf16 or fp32 [default: each float keeps its type]
    #[arg(long, value_parser = output::parse_dtype)]
    dtype: Option<Dtype>,
}

#[derive(Args)]
pub struct Convert {
    #[command(flatten)]
    files: Files,
    /// The checkpoint's entry that has the weights, such as `ema` [default: `state_dict`, `model` or the like]
    #[arg(long)]
    key: Option<String>,
}

#[derive(Subcommand)]
pub enum Lora {
    /// Multiply the change that a LoRA makes
    Rescale {
        #[command(flatten)]
        files: Files,
        /// From 0.01 to 100
        #[arg(long, allow_negative_numbers = true, value_name = "F")]
        factor: f64,
    },
    /// Remove what a LoRA changes in text encoders
    StripTextEncoders {
        #[command(flatten)]
        files: Files,
        /// Keep those that are not CLIP, such as T5
        #[arg(long)]
        clip_only: bool,
    },
}

pub fn convert(Convert { files, key }: Convert, json: bool) -> Result<()> {
    apply(ArtifactRequest { key, ..ArtifactRequest::new(ArtifactKind::Convert) }, &files, json)
}

pub fn lora(command: Lora, json: bool) -> Result<()> {
    match command {
        Lora::Rescale { files, factor } => apply(
            ArtifactRequest { factor: Some(factor), ..ArtifactRequest::new(ArtifactKind::RescaleLora) },
            &files,
            json,
        ),
        Lora::StripTextEncoders { files, clip_only } => apply(
            ArtifactRequest { clip_only: Some(clip_only), ..ArtifactRequest::new(ArtifactKind::StripTextEncoders) },
            &files,
            json,
        ),
    }
}

fn apply(request: ArtifactRequest, Files { input, output, dtype }: &Files, json: bool) -> Result<()> {
    let request = ArtifactRequest { source: Some(input.display().to_string()), dtype: *dtype, ..request };
    request.check().map_err(|error| anyhow!("--{error}")).bad_input()?;
    output::ensure_honest(output, &["safetensors"], "a safetensors file")?;
    output::report(output, &output::write_file(output, |aside, meter| apply_tool(&request, input, aside, meter))?, json)
}

pub fn inspect(file: &Path, json: bool) -> Result<()> {
    let report = luthier_weights::inspect(file).bad_input()?;
    Ok(writeln!(io::stdout(), "{}", if json { serde_json::to_string(&report)? } else { describe(&report) })?)
}

fn describe(
    WeightsReport { format, parameters, bytes, tensors, metadata, other_entries, lora }: &WeightsReport,
) -> String {
    let rows = tensors.iter().map(|tensor| {
        vec![
            tensor.name.clone(),
            tensor.dtype.clone(),
            format!("{:?}", tensor.shape),
            HumanBytes(tensor.bytes).to_string(),
        ]
    });
    let one_line = |text: &str| {
        format!("{:.100}{}", text.replace(char::is_whitespace, " "), if text.chars().count() > 100 { "…" } else { "" })
    };
    let adapts = |LoraReport { modules, methods, ranks }: &LoraReport| {
        let ranks: Vec<_> = ranks.iter().map(usize::to_string).collect();
        format!(
            "{} on {modules} modules{}{}",
            methods.join(", "),
            if ranks.is_empty() { "" } else { ", of rank " },
            ranks.join(", ")
        )
    };
    let facts = [
        ("format", format.clone()),
        ("tensors", format!("{}, with {} values in {}", tensors.len(), HumanCount(*parameters), HumanBytes(*bytes))),
        ("adapter", lora.as_ref().map(adapts).unwrap_or_default()),
        ("also holds", one_line(&other_entries.join(", "))),
    ];
    let facts =
        facts.into_iter().filter(|(_, value)| !value.is_empty()).map(|(label, value)| vec![label.into(), value]);
    let tables =
        [table(rows), table(metadata.iter().map(|(key, value)| vec![one_line(key), one_line(value)])), table(facts)];
    tables.into_iter().filter(|table| !table.is_empty()).collect::<Vec<_>>().join("\n\n")
}
