//! `luthier export --format script` and `notebook`

use std::{
    io::{self, Write},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use luthier_fetch::{Need, Whole};
use luthier_prompts::Preparation;
use luthier_protocol::{BadInput, RunFolder};
use luthier_scripts::{Export, Form, Written};

use crate::{data::sources, models, progress::log};

pub fn run(source: &Path, form: Form, set: &[String], output: &Path, json: bool) -> Result<()> {
    let result = serde_json::json!({"output": output, "differences": write(source, form, set, output).bad_input()?});
    let line = format!("Wrote {}, and the folder of its rows beside it", output.display());
    Ok(writeln!(io::stdout(), "{}", if json { result.to_string() } else { line })?)
}

/// Gives the ways in which it differs from the run.
fn write(source: &Path, form: Form, set: &[String], output: &Path) -> Result<Vec<String>> {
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
