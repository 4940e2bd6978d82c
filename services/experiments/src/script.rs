//! An experiment as a script or a notebook, zipped with its rows.

use std::{fs::File, io::Seek, path::Path, time::Instant};

use actix_web::{HttpResponse, body::SizedStream, get, http::header::ContentDisposition, web};
use anyhow::{Result, ensure};
use luthier_api::{Binary, Content, DatasetFile, ScriptFormat, ScriptQuery};
use luthier_fetch::{Need, Whole};
use luthier_platform::{ApiError, ApiResult, Caller, Query, ensure_field};
use luthier_prompts::Preparation;
use luthier_protocol::{Cache, RunFolder};
use luthier_recipe::Recipe;
use luthier_scripts::{Export, Form};
use luthier_tables::{Input, Inputs};
use reqwest::Method;
use tokio::{io::AsyncWriteExt, sync::Semaphore};
use tokio_util::io::ReaderStream;
use zip::{ZipWriter, write::SimpleFileOptions};

use crate::{
    State,
    create::{dataset_files, parse_recipe},
    inherit::Inheritance,
    lifecycle::Run,
};

/// The work is done while the caller waits.
const MOST_DATA_BYTES: i64 = 100 << 20;
const MOST_PARAMETERS: usize = 200_000_000;
/// These two bound data that is compressed.
const MOST_TOKENS: u64 = 120_000_000;
const MOST_READING_SECONDS: u64 = 60;
static EXPORTS: Semaphore = Semaphore::const_new(1);

/// Download an experiment as a script or a notebook
///
/// A zip archive of `train.py` or `train.ipynb`, which does the same training with Transformers and Accelerate, and of
/// the folder that holds its rows. The experiment's data may have up to 100 MiB.
#[utoipa::path(params(ScriptQuery), responses((status = 200, body = inline(Binary), content_type = "application/zip")))]
#[get("/api/v1/experiments/{id}/script")]
pub async fn download_script(
    state: State,
    caller: Caller,
    id: web::Path<String>,
    query: Query<ScriptQuery>,
) -> ApiResult<HttpResponse> {
    let client = state.client().await?;
    let run = Run::find(&client, &caller, &id).await?;
    let [_, recipe] = run.recipes(&client).await?;
    drop(client);
    let (recipe, format) = (parse_recipe(&recipe)?, query.0.format.unwrap_or_default());
    let (permit, scratch) =
        (EXPORTS.acquire().await.map_err(anyhow::Error::from)?, tempfile::tempdir().map_err(anyhow::Error::from)?);
    if recipe.earlier_experiment().is_some() {
        Inheritance::SameAs(id.clone()).fetch_without_weights(&state, &caller, scratch.path()).await?;
    }
    let inputs = fetch_inputs(&state, &caller, &recipe, scratch.path()).await?;
    let mut models = state.models(&caller, run.0.get("secret"))?;
    let found = models
        .of_recipe(&recipe, &RunFolder::new(scratch.path()), Need::Config)
        .await
        .map_err(|error| ApiError::of_call("", error))?;
    let pack = move || {
        let _held = (permit, models);
        write(recipe, &inputs, found, format, &scratch.path().canonicalize()?)
    };
    let (archive, bytes) =
        web::block(pack).await.map_err(anyhow::Error::from)?.map_err(|error| ApiError::invalid("", error))?;
    Ok(HttpResponse::Ok()
        .content_type("application/zip")
        .insert_header(ContentDisposition::attachment(format!("{id}.zip")))
        .body(SizedStream::new(bytes, ReaderStream::new(tokio::fs::File::from_std(archive)))))
}

async fn fetch_inputs(state: &State, caller: &Caller, recipe: &Recipe, folder: &Path) -> ApiResult<Inputs> {
    let (mut inputs, mut bytes, path) = (Inputs::default(), 0, |content: &Content| folder.join(&content.hash));
    for (key, place) in recipe.data.places() {
        let id = place
            .dataset_id()
            .ok_or_else(|| ApiError::invalid(key, "its data is not on this server; use `luthier export`"))?;
        let files = dataset_files(state, caller, id).await?;
        let input = Input::new(
            files.iter().map(|file| file.at(path)).collect(),
            &place,
            &recipe.data.reading,
            key != "data.train",
        );
        let input = input.map_err(|error| ApiError::invalid(key, error))?;
        for content in files.iter().filter(|file| file.split == input.files[0].split).flat_map(DatasetFile::contents) {
            bytes += content.bytes;
            ensure_field(
                bytes <= MOST_DATA_BYTES,
                key,
                "data past 100 MiB is not exported here; download it, and use `luthier export`",
            )?;
            let target = format!("/api/v1/datasets/{id}/content?hash={}", content.hash);
            let response = state.datasets.send(Method::GET, &target, Some(caller), |request| request).await?;
            save(response, &path(content))
                .await
                .map_err(|error| ApiError::unavailable("the datasets service", error))?;
        }
        inputs.push(key, input);
    }
    Ok(inputs)
}

async fn save(response: reqwest::Response, path: &Path) -> Result<()> {
    let (mut response, mut file) = (response.error_for_status()?, tokio::fs::File::create(path).await?);
    while let Some(chunk) = response.chunk().await? {
        file.write_all(&chunk).await?;
    }
    Ok(file.flush().await?)
}

/// The archive and its size. An earlier experiment's model is named as it lies in this one's downloaded folder.
fn write(
    mut recipe: Recipe,
    inputs: &Inputs,
    found: Option<Whole>,
    format: ScriptFormat,
    scratch: &Path,
) -> Result<(File, u64)> {
    let adapter = found.as_ref().and_then(Whole::adapter_name);
    let ((found, base), cache, out) =
        (Whole::settle(found, &mut recipe), &Cache::open(&scratch.join("cache"), 0.0)?, scratch.join("out"));
    let within = |name: &'_ str| name.replace(&format!("{}/", scratch.display()), "");
    let (form, name) =
        if format == ScriptFormat::Script { (Form::Script, "train.py") } else { (Form::Notebook, "train.ipynb") };
    let start = Instant::now();
    let on_progress = &|name: &str, _| {
        ensure!(
            start.elapsed().as_secs() < MOST_READING_SECONDS,
            "{name} takes too long to read here; use `luthier export`"
        );
        Ok(())
    };
    let preparation = Preparation { recipe: &recipe, inputs, now: None, cache, on_progress };
    let (base, adapter) = (within(&base), adapter.as_deref().map(within));
    Export {
        preparation,
        found: found.as_ref(),
        names: (&base, adapter.as_deref()),
        form,
        most_parameters: MOST_PARAMETERS,
        most_tokens: MOST_TOKENS,
    }
    .write(&out.join(name))?;

    let (mut archive, quickly) =
        (ZipWriter::new(tempfile::tempfile()?), SimpleFileOptions::default().compression_level(Some(1)));
    for entry in walkdir::WalkDir::new(&out).sort_by_file_name() {
        let path = entry?.into_path();
        if path.is_file() {
            archive.start_file(path.strip_prefix(&out)?.to_string_lossy(), quickly)?;
            std::io::copy(&mut File::open(&path)?, &mut archive)?;
        }
    }
    let mut file = archive.finish()?;
    file.rewind()?;
    file.metadata().map(|metadata| (file, metadata.len())).map_err(Into::into)
}
