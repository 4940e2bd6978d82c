//! What a model's name stands for: a run, an adapter, a Transformers folder or a Hub id.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use luthier_exports::H2oRun;
use luthier_fetch::{Need, Whole};
use luthier_protocol::{RunFolder, Status};
use luthier_recipe::Recipe;

use crate::progress::{download_display, log};

/// The recipe's model, or the tokenizer that a new one names. `run` has the files of an earlier experiment.
pub fn of_recipe(recipe: &Recipe, run: Option<&RunFolder>, need: Need) -> Result<Option<Whole>> {
    let inherited = recipe.earlier_experiment().and(run).map(RunFolder::inherited_model).transpose()?;
    inherited
        .as_deref()
        .or(recipe.model.reference().map(Path::new))
        .map(|name| find(name, need.within(recipe)))
        .transpose()
}

pub fn find(name: &Path, need: Need) -> Result<Whole> {
    let find = |reference: &str| luthier_fetch::find(reference, need, download_display());
    ensure!(
        !luthier_recipe::is_experiment_id(&name.to_string_lossy()) || name.exists(),
        "{} is on a server; get it with `luthier experiments download`",
        name.display()
    );
    ensure_not_h2o(name)?;
    let model = find(&trained_folder(name)?.to_string_lossy())?;
    let base = model.base_reference()?.map(|reference| find(&reference));
    model.with_base(base)
}

pub fn ensure_not_h2o(folder: &Path) -> Result<()> {
    let is_h2o =
        H2oRun::is_at(folder) && !folder.join("config.json").exists() && !folder.join("adapter_config.json").exists();
    ensure!(
        !is_h2o,
        "{0} is H2O LLM Studio's; make a run of it with `luthier import-run {0} --output DIR`",
        folder.display()
    );
    Ok(())
}

/// A run's `model/`; any other name as it is.
fn trained_folder(name: &Path) -> Result<PathBuf> {
    let run = RunFolder::new(name);
    if run.manifest()?.is_none() {
        return Ok(name.into());
    }
    let summary = run.summary()?;
    let state = match summary.as_ref().map(|summary| (summary.status, &summary.error)) {
        Some((Status::Succeeded, _)) if run.model().exists() => return Ok(run.model()),
        Some((Status::Succeeded, _)) => anyhow::bail!("{} holds scores, and no model", name.display()),
        Some((_, Some(error))) => format!("the run in {} failed ({error})", name.display()),
        _ => format!("the run in {} has not finished", name.display()),
    };
    ensure!(
        run.model().exists(),
        "{state}, and has no model yet; a run writes one when it ends or is paused with Ctrl-C"
    );
    log(&format!("warning: {state}; using the model that it last wrote"));
    Ok(run.model())
}
