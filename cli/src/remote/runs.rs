//! Run folders, to and from the server.

use std::{fs, io::Write, path::Path};

use anyhow::{Context, Result, anyhow};
use luthier_api::{Client, Experiment, Page, RunFile, ScriptFormat, ScriptQuery, SubmitOptions, new_token};
use luthier_protocol::{BadInput, Checkpoints, RunFolder, atomic};
use reqwest::Method;

use super::{datasets::ensure_new, submit::make_datasets};
use crate::{output::meter, progress::log};

pub async fn upload(client: &Client, folder: &Path, options: SubmitOptions) -> Result<Experiment> {
    let run = RunFolder::new(folder);
    let recipe = run
        .recipe()
        .and_then(|recipe| recipe.with_context(|| format!("{} is not a run folder", folder.display())))
        .bad_input()?;
    // No engine may change it meanwhile.
    let _lock = run.lock().bad_input()?;
    let mut document = serde_json::json!(recipe);
    let paths = recipe
        .data
        .places()
        .into_iter()
        .filter(|(_, place)| place.is_path())
        .flat_map(|(_, place)| [place.from, place.source, place.target]);
    match paths.flatten().find(|path| !Path::new(path).exists()) {
        Some(path) => log(&format!("warning: {path} is gone, so the experiment cannot be resumed or extended")),
        None => make_datasets(client, &mut document, options.secret.as_deref()).await?,
    }
    client.upload_run(folder, &document, &options, &new_token(), meter()).await
}

pub async fn download(client: &Client, id: &str, output: &Path, with_checkpoints: bool) -> Result<()> {
    let Page { items: mut files, .. }: Page<RunFile> = client.get(&["experiments", id, "files"], &()).await?;
    if files.is_empty() {
        return Err(anyhow!("{id} has saved nothing yet")).bad_input();
    }
    files.retain(|file| with_checkpoints || Checkpoints::step_of(&file.path).is_none());
    let bytes = files.iter().map(|file| file.bytes).sum();
    let aside = atomic::Aside::begin(ensure_new(output, bytes)?)?;
    meter().begin("downloading", bytes as u64);
    for file in &files {
        let downloaded = client.download_into(&["experiments", id, "file"], file, aside.path(), meter()).await;
        downloaded.context("cannot download the run; one that is running may have saved again meanwhile")?;
    }
    aside.publish()
}

pub async fn download_script(client: &Client, id: &str, is_notebook: bool, output: &Path) -> Result<()> {
    ensure_new(output, 0)?;
    let query = ScriptQuery { format: is_notebook.then_some(ScriptFormat::Notebook) };
    let mut response = client.send(client.request(Method::GET, &["experiments", id, "script"]).query(&query)).await?;
    let aside = atomic::Aside::begin(output)?;
    let mut file = fs::File::create(aside.path())?;
    while let Some(chunk) = response.chunk().await? {
        file.write_all(&chunk)?;
    }
    aside.publish()
}
