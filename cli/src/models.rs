//! What a model's name stands for: a run, an adapter, a Transformers folder or a Hub id.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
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
    find(&trained_folder(name)?.to_string_lossy())?.with_base(find)
}

/// A run's `model/`; any other name as it is.
pub fn trained_folder(name: &Path) -> Result<PathBuf> {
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
