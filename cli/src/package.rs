//! `luthier package`

use std::{
    collections::HashSet,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use luthier_api::{ArtifactKind, ArtifactRequest};
use luthier_protocol::{BadInput, Failure, atomic::Aside};
use luthier_weights::package::{PackageOptions, RunContext, expand, is_package, package_checkpoint};
use serde_json::json;

use crate::{
    exit_code_of,
    export::LocalRun,
    output::{is_interrupted, stoppable_meter},
    progress::{clear, log, printable},
};

#[derive(Args)]
pub struct Arguments {
    /// Checkpoint files, patterns such as 'runs/**/*.ckpt', Luthier's runs, or their checkpoints' folders
    #[arg(required = true, value_name = "CHECKPOINT")]
    checkpoints: Vec<PathBuf>,
    /// The model's source: its package, or the folder that it is imported from
    #[arg(long, value_name = "DIR")]
    code: Option<PathBuf>,
    /// The model's class, as in my_models.Net [default: `model.class_path` in the run's config.yaml]
    #[arg(long, value_name = "NAME")]
    class: Option<String>,
    /// Make again those packages that exist
    #[arg(long)]
    force: bool,
    /// Stop at the first failure
    #[arg(long)]
    strict: bool,
    /// Print the packages' paths, and write nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(arguments: &Arguments, json: bool) -> Result<ExitCode> {
    let (mut status, mut sources, mut packages) = (ExitCode::SUCCESS, HashSet::new(), HashSet::new());
    let each = |pattern| {
        expand(pattern).bad_input().map_or_else(|error| vec![Err(error)], |found| found.into_iter().map(Ok).collect())
    };
    let found: Vec<Result<PathBuf>> = arguments.checkpoints.iter().map(PathBuf::as_path).flat_map(each).collect();
    for checkpoint in found
        .into_iter()
        .filter(|found| found.as_ref().map_or(true, |path| sources.insert(path.canonicalize().unwrap_or(path.clone()))))
    {
        let outcome = checkpoint.and_then(|checkpoint| {
            let (package, outcome) =
                package(&checkpoint, arguments, &mut packages).with_context(|| checkpoint.display().to_string())?;
            Ok((json!({"checkpoint": checkpoint, "package": package, "outcome": outcome}), package))
        });
        clear();
        match outcome {
            Ok((line, _)) if json => writeln!(io::stdout(), "{line}")?,
            Ok((_, package)) => writeln!(io::stdout(), "{}", printable(&package.to_string_lossy()))?,
            Err(error) if arguments.strict || is_interrupted() => return Err(error),
            Err(error) => {
                log(&format!("error: {error:#}"));
                status = exit_code_of(Failure::from(&error).fault);
            }
        }
    }
    Ok(status)
}

/// Gives the package's path, and what became of it.
fn package(checkpoint: &Path, arguments: &Arguments, taken: &mut HashSet<PathBuf>) -> Result<(PathBuf, &'static str)> {
    let (Arguments { code, class, force, dry_run, .. }, context) =
        (arguments, RunContext::of(checkpoint, "/".as_ref())?);
    if checkpoint.is_dir() && !LocalRun::is_at(checkpoint) {
        let pattern = checkpoint.join("**/*.ckpt");
        return Err(anyhow!("it is no run of Luthier's; name its checkpoints, as in '{}'", pattern.display()))
            .bad_input();
    }
    let own = checkpoint.is_dir().then(|| LocalRun::open(checkpoint, None)).transpose().bad_input()?;
    let mut plan = || {
        let path = match &own {
            Some(own) => own.package_path(),
            None => context.package_path()?,
        };
        ensure!(
            own.is_none() || (code.is_none() && class.is_none()),
            "--code and --class are not for Luthier's own runs"
        );
        ensure!(
            !path.exists() || is_package(&path),
            "its package would be {}, which is there and is no package; rename that",
            path.display()
        );
        ensure!(path != checkpoint, "it is a package already");
        ensure!(taken.insert(std::path::absolute(&path)?), "its package would be {}, as another's is", path.display());
        Ok(path)
    };
    let path = plan().bad_input()?;
    if path.exists() && !force {
        log(&format!("note: {} exists; --force makes it again", path.display()));
        return Ok((path, "skipped"));
    }
    if *dry_run {
        return Ok((path, "planned"));
    }
    let aside = Aside::begin(&path)?;
    let notes = match own {
        Some(own) => {
            let folder = tempfile::tempdir_in(aside.path().parent().unwrap_or(checkpoint))?;
            let notes =
                own.prepare(ArtifactRequest::new(ArtifactKind::Package), true)?(folder.path(), stoppable_meter()?)?;
            fs::rename(folder.path().join(luthier_exports::PACKAGE), aside.path()).map(|()| notes)?
        }
        None => {
            let options = PackageOptions { code: code.as_deref(), class: class.as_deref() };
            aside.filling(|file| package_checkpoint(&context, options, file, stoppable_meter()?))?
        }
    };
    notes.iter().for_each(|note| log(&format!("note: {}: {note}", path.display())));
    aside.publish().map(|()| (path, "written"))
}
