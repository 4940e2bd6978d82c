//! `luthier export`

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use luthier_api::{ArtifactKind, ArtifactRequest, Dtype, FieldError, RunFile};
use luthier_arch::read_optional_json;
use luthier_exports::{RunExport, Wanted, needed_files};
use luthier_fetch::Need;
use luthier_protocol::{BadInput, Checkpoints, Meter, RunFolder, atomic};
use luthier_recipe::{Recipe, is_experiment_id};
use luthier_scripts::Form;

use crate::{block_on, models, output, remote, script};

#[derive(Args)]
pub struct Arguments {
    /// A run's folder, one of its checkpoints', or an experiment's id; for a script or a notebook, a recipe will do
    #[arg(value_name = "RUN")]
    run: PathBuf,
    #[arg(long)]
    format: Format,
    /// The folder to create; for a package, a card, a script or a notebook, the file; for GGUF, either
    #[arg(long, short, value_name = "PATH")]
    output: PathBuf,
    /// fp32, bf16 or fp16, and for GGUF also q8_0 or q4_0; the smaller round away part of the training [default: fp32; for GGUF, fp16]
    #[arg(long, value_parser = output::parse_dtype)]
    dtype: Option<Dtype>,
    /// One of its checkpoints, in place of its finished model
    #[arg(long, value_name = "N")]
    step: Option<u32>,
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
    /// The whole model for llama.cpp, with a Modelfile for Ollama
    Gguf,
    /// The whole model, for torch.package
    Package,
    /// The model card alone
    Card,
    /// The validation rows' predictions, as CSV and JSON Lines
    Predictions,
    /// The log, the metrics and the recipe
    Logs,
    /// Python that does the same training with Transformers and Accelerate
    Script,
    /// The same, for Jupyter
    Notebook,
}

pub fn run(Arguments { run, format, output, dtype, step, set }: &Arguments, json: bool) -> Result<()> {
    let refuse = |message: &str| Err(anyhow!("{message}")).bad_input();
    let experiment = run.to_str().filter(|id| is_experiment_id(id) && !run.exists());
    let kind: ArtifactKind = match format {
        Format::Script | Format::Notebook if experiment.is_some() => {
            return refuse("for an experiment, use `luthier experiments script`");
        }
        Format::Script | Format::Notebook if dtype.is_some() || step.is_some() => {
            return refuse("--dtype and --step are for a model; a script has `--set training.precision=...`");
        }
        Format::Script => return script::run(run, Form::Script, set, output, json),
        Format::Notebook => return script::run(run, Form::Notebook, set, output, json),
        _ if !set.is_empty() => return refuse("--set is for --format script and notebook"),
        _ => format.to_possible_value().unwrap_or_default().get_name().parse()?,
    };
    let request = ArtifactRequest { dtype: *dtype, step: *step, ..ArtifactRequest::new(kind) };
    let (own, what) = match format {
        Format::Package => (vec!["pt", "zip"], "a torch.package file"),
        Format::Card => (vec!["md"], "Markdown"),
        _ => (
            [(*format == Format::Gguf).then_some("gguf"), experiment.map(|_| "zip")].into_iter().flatten().collect(),
            "a folder",
        ),
    };
    output::ensure_honest(output, &own, what)?;
    if let Some(id) = experiment {
        return block_on(remote::export(&ArtifactRequest { experiment: Some(id.into()), ..request }, output, json));
    }
    let (run, aside) = (LocalRun::open(run, *step).bad_input()?, output::begin(output)?);
    let export = run.prepare(request, false)?;
    fs::create_dir(aside.path()).with_context(|| format!("cannot write {}", output.display())).bad_input()?;
    let notes = aside.filling(|folder| export(folder, output::stoppable_meter()?))?;
    publish_folder(aside, output)?;
    output::report(output, &notes, json)
}

pub fn is_folder(output: &Path) -> bool {
    output.is_dir() || output.as_os_str().as_encoded_bytes().ends_with(b"/")
}

/// A lone file takes the name `output` itself; so does a GGUF file if that ends in `.gguf`, with its Modelfile beside it.
pub fn publish_folder(folder: atomic::Aside, output: &Path) -> Result<()> {
    let files: Vec<_> = fs::read_dir(folder.path())?.flatten().map(|file| file.path()).collect();
    let is_gguf = |path: &Path| path.extension().is_some_and(|ending| ending == "gguf");
    let Some(file) =
        files.iter().find(|file| !is_folder(output) && (files.len() == 1 || (is_gguf(file) && is_gguf(output))))
    else {
        return folder.publish();
    };
    if let Ok(text) = fs::read_to_string(folder.path().join("Modelfile")) {
        let (beside, name) = (output.with_extension("Modelfile"), output.file_name().unwrap_or_default());
        atomic::ensure_new(&beside).bad_input()?;
        atomic::write_file(
            &beside,
            format!("FROM \"./{}\"\n{}", name.display(), text.split_once('\n').unwrap_or_default().1).as_bytes(),
        )?;
    }
    folder.publish_one(file)
}

pub struct LocalRun {
    pub folder: RunFolder,
    pub name: String,
    recipe: Recipe,
    step: Option<u32>,
}

impl LocalRun {
    /// The run that `path` is, or is a checkpoint of; and that checkpoint's step.
    fn locate(path: &Path) -> Option<(RunFolder, Option<u32>)> {
        let path = path.canonicalize().ok()?;
        let folder = path.ancestors().step_by(2).take(2).map(RunFolder::new).find(RunFolder::is_run)?;
        let within = path.strip_prefix(folder.path()).ok()?.to_str()?;
        let step =
            if within.is_empty() { None } else { Some(Checkpoints::step_of(&format!("{within}/"))?.try_into().ok()?) };
        Some((folder, step))
    }

    pub fn is_at(path: &Path) -> bool {
        Self::locate(path).is_some()
    }

    pub fn open(path: &Path, step: Option<u32>) -> Result<Self> {
        models::ensure_not_h2o(path)?;
        ensure!(path.exists(), "there is no {}", path.display());
        let (folder, own_step) =
            Self::locate(path).with_context(|| format!("{} is not a run folder", path.display()))?;
        ensure!(
            own_step.zip(step).is_none_or(|(own, asked)| own == asked),
            "--step names another checkpoint than {}",
            path.display()
        );
        let recipe = folder.recipe()?.context("the run has not begun")?;
        let name =
            recipe.name.clone().unwrap_or(folder.path().file_name().unwrap_or_default().to_string_lossy().into());
        Ok(Self { folder, name, recipe, step: own_step.or(step) })
    }

    /// Beside the run, or beside its checkpoint.
    pub fn package_path(&self) -> PathBuf {
        let name = luthier_fetch::publish::safe_name(&self.name);
        match self.step.map(|step| self.folder.checkpoints().folder(step as usize)) {
            Some(folder) => {
                folder.with_file_name(format!("{name}_{}.pt", folder.file_name().unwrap_or_default().display()))
            }
            None => self.folder.path().with_added_extension("pt"),
        }
    }

    /// Checks the request and fetches any base model. What it gives then fills an empty folder, and gives notes.
    pub fn prepare(
        &self,
        request: ArtifactRequest,
        is_portable: bool,
    ) -> Result<impl FnOnce(&Path, &Meter) -> Result<Vec<String>>> {
        let (Self { folder: run, name, recipe, step }, place) = (self, self.folder.path());
        let request = ArtifactRequest { experiment: Some(name.clone()), step: *step, ..request };
        let blame = |error: FieldError| match error.field.as_str() {
            "step" => anyhow!("`{}` is made of the whole run, and not of one checkpoint", request.kind),
            _ => anyhow!("--{error}"),
        };
        request.check().map_err(blame).bad_input()?;
        let (paths, wanted): (Vec<_>, _) =
            (RunFile::paths_in(place)?.into_iter().map(|(path, _)| path).collect(), Wanted::of(&request));
        needed_files(&request, recipe, &paths).with_context(|| place.display().to_string()).bad_input()?;
        let found = match wanted {
            Wanted::Nothing => Ok(None),
            Wanted::Trained(need) => models::find(place, need).map(Some),
            Wanted::Start => models::of_recipe(recipe, Some(run), Need::Weights),
        };
        let published = read_optional_json(&place.join(RunFolder::PUBLICATION))?;
        Ok(move |folder: &Path, meter: &Meter| {
            let (request, published, datasets) = (&request, published.as_ref(), &Default::default());
            RunExport { run, recipe, name, request, is_portable, published, datasets }.write(
                found.bad_input(),
                folder,
                meter,
            )
        })
    }
}
