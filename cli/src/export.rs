//! `luthier export`

use std::{
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use luthier_protocol::{BadInput, RunFolder};
use luthier_weights::{AdapterConfig, FloatType, export_adapter, export_merged};

use crate::models;

#[derive(Args)]
pub struct Arguments {
    /// A run's folder
    run: PathBuf,
    #[arg(long)]
    format: Format,
    /// The folder to create
    #[arg(long, short, value_name = "PATH")]
    output: PathBuf,
    /// The merged weights' type; the 16-bit ones halve the size, and round away part of the training [default: fp32]
    #[arg(long)]
    dtype: Option<Dtype>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// The whole model, for Transformers
    Merged,
    /// The LoRA adapter alone, for PEFT
    Adapter,
}

#[derive(Clone, Copy, ValueEnum)]
enum Dtype {
    Fp32,
    Bf16,
    Fp16,
}

pub fn run(arguments: &Arguments, json: bool) -> Result<()> {
    let Arguments { format, output, dtype, .. } = arguments;
    let model = check(arguments).bad_input()?;
    let float = match dtype {
        None | Some(Dtype::Fp32) => FloatType::Fp32,
        Some(Dtype::Bf16) => FloatType::Bf16,
        Some(Dtype::Fp16) => FloatType::Fp16,
    };
    match format {
        Format::Adapter => export_adapter(&model, output)?,
        Format::Merged => export_merged(&models::find(&model).bad_input()?.folders, float, output)?,
    }
    let output = output.display().to_string();
    Ok(writeln!(
        io::stdout(),
        "{}",
        if json { serde_json::json!({ "output": output }).to_string() } else { format!("Wrote {output}") }
    )?)
}

/// The run's `model/`.
fn check(Arguments { run, format, dtype, .. }: &Arguments) -> Result<PathBuf> {
    ensure!(RunFolder::new(run).is_run(), "{} is not a run folder", run.display());
    let model = models::trained_folder(run)?;
    if *format == Format::Adapter {
        ensure!(
            AdapterConfig::read(&model)?.is_some(),
            "{} trained every weight, and has no adapter; use --format merged",
            run.display()
        );
        if let Some(kind) = AdapterConfig::read(&model)?.and_then(|adapter| adapter.extras.quantization) {
            crate::progress::log(&format!(
                "the adapter was trained on {kind} weights, and is exact only on those; --format merged includes them"
            ));
        }
        ensure!(dtype.is_none(), "--dtype is for --format merged; an adapter is always fp32");
    }
    Ok(model)
}
