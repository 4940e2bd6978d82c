//! `luthier export`

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use luthier_fetch::{Need, Whole};
use luthier_prompts::Preparation;
use luthier_protocol::{BadInput, RunFolder};
use luthier_scripts::{Export, Form, Written};
use luthier_weights::{AdapterConfig, FloatType, export_adapter, export_merged};

use crate::{data::sources, models, progress::log};

#[derive(Args)]
pub struct Arguments {
    /// A run's folder; for a script or a notebook, a recipe will do
    #[arg(value_name = "RUN_OR_RECIPE")]
    run: PathBuf,
    #[arg(long)]
    format: Format,
    /// The folder to create; for a script or a notebook, the file
    #[arg(long, short, value_name = "PATH")]
    output: PathBuf,
    /// The merged weights' type; the 16-bit ones halve the size, and round away part of the training [default: fp32]
    #[arg(long)]
    dtype: Option<Dtype>,
    /// For a script or a notebook, change a setting, as in `--set training.epochs=2`
    #[arg(long, value_name = "KEY=YAML")]
    set: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// The whole model, for Transformers
    Merged,
    /// The LoRA adapter alone, for PEFT
    Adapter,
    /// Python that does the same training with Transformers and Accelerate
    Script,
    /// The same, for Jupyter
    Notebook,
}

#[derive(Clone, Copy, ValueEnum)]
enum Dtype {
    Fp32,
    Bf16,
    Fp16,
}

pub fn run(arguments: &Arguments, json: bool) -> Result<()> {
    let Arguments { format, output, dtype, .. } = arguments;
    let (model, mut result) = (|| check(arguments).bad_input(), serde_json::json!({ "output": output }));
    let float = match dtype {
        None | Some(Dtype::Fp32) => FloatType::Fp32,
        Some(Dtype::Bf16) => FloatType::Bf16,
        Some(Dtype::Fp16) => FloatType::Fp16,
    };
    match format {
        Format::Adapter => export_adapter(&model()?, output)?,
        Format::Merged => export_merged(&models::find(&model()?, Need::Weights).bad_input()?.folders, float, output)?,
        Format::Script => result["differences"] = script(arguments, Form::Script).bad_input()?.into(),
        Format::Notebook => result["differences"] = script(arguments, Form::Notebook).bad_input()?.into(),
    }
    let beside = if result["differences"].is_null() { "" } else { ", and the folder of its rows beside it" };
    Ok(writeln!(
        io::stdout(),
        "{}",
        if json { result.to_string() } else { format!("Wrote {}{beside}", output.display()) }
    )?)
}

/// Gives the ways in which it differs from the run.
fn script(Arguments { run: source, output, dtype, set, .. }: &Arguments, form: Form) -> Result<Vec<String>> {
    ensure!(dtype.is_none(), "--dtype is for --format merged; a script has `--set training.precision=...`");
    let is_notebook = output.extension().is_some_and(|extension| extension == "ipynb");
    ensure!(
        is_notebook == (form == Form::Notebook),
        "--output: a notebook's name ends in .ipynb, and a script's in .py"
    );
    let run = RunFolder::new(source);
    let manifest = source
        .is_dir()
        .then(|| run.manifest()?.with_context(|| format!("{} is not a run folder", source.display())))
        .transpose()?;
    let path = if manifest.is_some() { &source.join(RunFolder::RECIPE) } else { Path::new(source) };
    let mut recipe = luthier_recipe::load(path, set)?;
    let ((inputs, _held), cache) = (sources::find_inputs(&recipe.data)?, &sources::cache()?);
    let found = models::of_recipe(&recipe, manifest.as_ref().map(|_| &run), Need::Config)?;
    let (adapter, (found, base)) = (found.as_ref().and_then(Whole::adapter_name), Whole::settle(found, &mut recipe));
    let now = manifest.as_ref().map(|manifest| manifest.created);
    let preparation = Preparation { recipe: &recipe, inputs: &inputs, now, cache, on_progress: &|_, _| Ok(()) };
    let export = Export {
        preparation,
        found: found.as_ref(),
        names: (&base, adapter.as_deref()),
        form,
        most_parameters: usize::MAX,
        most_tokens: u64::MAX,
    };
    let Written { mut differences, warnings, data_hash } = export.write(output)?;
    warnings.iter().for_each(|warning| log(&format!("warning: {warning}")));
    if set.is_empty() && manifest.is_some_and(|manifest| manifest.data_hash != data_hash) {
        differences.push("the data has changed since the run".into());
    }
    differences.iter().for_each(|difference| log(&format!("note: {difference}")));
    Ok(differences)
}

/// The run's `model/`.
fn check(Arguments { run, format, dtype, set, .. }: &Arguments) -> Result<PathBuf> {
    ensure!(set.is_empty(), "--set is for --format script and notebook");
    ensure!(RunFolder::new(run).is_run(), "{} is not a run folder", run.display());
    let model = models::trained_folder(run)?;
    if *format == Format::Adapter {
        ensure!(
            AdapterConfig::read(&model)?.is_some(),
            "{} trained every weight, and has no adapter; use --format merged",
            run.display()
        );
        if let Some(kind) = AdapterConfig::read(&model)?.and_then(|adapter| adapter.extras.quantization) {
            log(&format!(
                "the adapter was trained on {kind} weights, and is exact only on those; --format merged includes them"
            ));
        }
        ensure!(dtype.is_none(), "--dtype is for --format merged; an adapter is always fp32");
    }
    Ok(model)
}
