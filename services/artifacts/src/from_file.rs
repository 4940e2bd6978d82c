//! Work on an artifact's file: a weights file, or a zip archive of a run's folder.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use globset::GlobBuilder;
use luthier_api::{ArtifactKind, ArtifactRequest, Need, SubmitOptions};
use luthier_exports::{H2oRun, apply_tool};
use luthier_platform::{ApiError, ApiResult};
use luthier_protocol::{BadInput, Failure, Fault, Meter, RunFolder};
use luthier_weights::package::{PackageOptions, RunContext, package_checkpoint};
use serde_json::json;

use crate::{
    archive,
    catalogue::{Outcome, Stored, stored},
    job::Work,
};

pub fn takes_archive(kind: ArtifactKind) -> bool {
    matches!(kind, ArtifactKind::Package | ArtifactKind::ImportH2o)
}

pub async fn make(work: &Work<'_>) -> ApiResult<Outcome> {
    let (Work { state, job, .. }, request, output) = (work, work.request.clone(), work.output());
    let Stored { key, start, file, .. } =
        stored(state, &job.owner, request.source.as_deref().unwrap_or_default(), request.file.as_deref()).await?;
    let is_archive = takes_archive(request.kind);
    let (folder, input) = (
        work.input(),
        work.input().join(if is_archive { ".archive" } else { file.path.rsplit('/').next().unwrap_or_default() }),
    );
    job.meter.begin("fetching the source", 0);
    state.blobs.copy_to(&key, start..start + file.bytes as u64, &input).await?;
    if !is_archive {
        let name =
            format!("{}.{}", work.name, if request.kind == ArtifactKind::Inspect { "json" } else { "safetensors" });
        let notes = work.compute(move |meter| apply_tool(&request, &input, &output.join(name), meter)).await?;
        return Ok(Outcome { notes, ..Outcome::default() });
    }
    let unpack = move |meter: &Meter| {
        let moved = folder.with_file_name("source.zip");
        fs::rename(input, &moved)?;
        archive::unpack(&moved, &folder, meter).bad_input()
    };
    let root = work.compute(unpack).await?;
    if request.kind == ArtifactKind::ImportH2o {
        return import(work, root).await;
    }
    Ok(Outcome {
        notes: work.compute(move |meter| package(&request, &root, &output, meter)).await?,
        ..Outcome::default()
    })
}

fn package(request: &ArtifactRequest, root: &Path, output: &Path, meter: &Meter) -> Result<Vec<String>> {
    let choose = || {
        let pattern = request.checkpoints.as_deref().unwrap_or("**/*.ckpt");
        let matcher =
            GlobBuilder::new(pattern).literal_separator(true).build().context("checkpoints")?.compile_matcher();
        let mut found = archive::files_in(root)?;
        found.retain(|(name, _)| matcher.is_match(name));
        ensure!(!found.is_empty(), "checkpoints: nothing in the archive matches {pattern}");
        let code =
            request.code.as_ref().map(|code| root.join(code).canonicalize().ok().filter(|code| code.starts_with(root)));
        Ok((found, code.map(|code| code.context("code: the archive has no such folder")).transpose()?))
    };
    let ((found, code), mut notes, mut count) = (choose().bad_input()?, Vec::new(), 0);
    for (name, path) in &found {
        let attempt = || {
            let context = RunContext::of(path, root)?;
            let beside = context.package_path().bad_input()?;
            let target = output.join(if found.len() == 1 {
                beside.file_name().unwrap_or_default().as_ref()
            } else {
                beside.strip_prefix(root)?
            });
            fs::create_dir_all(target.parent().unwrap_or(output))?;
            package_checkpoint(
                &context,
                PackageOptions { code: code.as_deref(), class: request.class.as_deref() },
                &target,
                meter,
            )
        };
        match attempt().with_context(|| name.clone()) {
            Ok(own) => (notes, count) = ([notes, own].concat(), count + 1),
            Err(error) if request.strict == Some(true) || Failure::from(&error).fault != Fault::Input => {
                return Err(error);
            }
            Err(error) => notes.push(format!("{error:#}")),
        }
    }
    notes.dedup();
    if count == 0 { Err(anyhow::anyhow!(notes.join("\n"))).bad_input() } else { Ok(notes) }
}

/// The artifact itself is only the recipe: the weights are the new experiment's.
async fn import(work: &Work<'_>, root: PathBuf) -> ApiResult<Outcome> {
    let (Work { state, job, request, .. }, run) = (work, RunFolder::new(work.input().join(".run")));
    let h2o = work.compute(move |_| H2oRun::open(&root, None).bad_input()).await?;
    let mut models = work.models(request.secret.as_deref())?;
    let backbone = models
        .find(h2o.recipe.model.name().unwrap_or_default(), Need::Config)
        .await
        .map_err(|error| ApiError::of_call("llm_backbone", error))?;
    let (base_model, folder, output) = (Some(backbone.pinned.clone()), run.clone(), work.output());
    let convert = move |meter: &Meter| {
        fs::create_dir(folder.path())?;
        let recipe = h2o.import(&backbone, &folder, meter).bad_input()?;
        fs::copy(folder.path().join(RunFolder::RECIPE), output.join(RunFolder::RECIPE))?;
        Ok(json!(recipe))
    };
    let (recipe, options) =
        (work.compute(convert).await?, SubmitOptions { secret: request.secret.clone(), ..SubmitOptions::default() });
    let client = state.experiments.client(&job.owner)?;
    let experiment = client
        .upload_run(run.path(), &recipe, &options, &job.id, &job.meter)
        .await
        .map_err(|error| ApiError::of_call("", error))?;
    Ok(Outcome { imported: Some(experiment.id), base_model, ..Outcome::default() })
}
