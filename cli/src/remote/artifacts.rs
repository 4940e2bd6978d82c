//! `luthier artifacts`

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use clap::{Args, Subcommand};
use luthier_api::{
    Artifact, ArtifactKind, ArtifactQuery, ArtifactRequest, Client, Dtype, FieldError, RunFile, hash_file,
};
use luthier_protocol::{BadInput, atomic};
use reqwest::Method;

use super::{Limit, Server, details, jobs, local_time, or_blank, size, transfer_bar};
use crate::output;

#[derive(Args)]
pub struct Create {
    /// merged, adapter, gguf, card, predictions, logs, package, convert, rescale_lora, strip_text_encoders, inspect or import_h2o
    kind: ArtifactKind,
    /// An experiment's or an artifact's id, or a file to upload; for package and import_h2o, a zip archive
    #[arg(value_name = "FROM")]
    source: String,
    /// One of the experiment's checkpoints
    #[arg(long, value_name = "N")]
    step: Option<u32>,
    /// Which of the artifact's files
    #[arg(long, value_name = "PATH")]
    file: Option<String>,
    /// fp32, bf16 or fp16; for gguf also q8_0 or q4_0
    #[arg(long, value_parser = output::parse_dtype)]
    dtype: Option<Dtype>,
    /// For convert: the checkpoint's entry that has the weights
    #[arg(long)]
    key: Option<String>,
    /// For rescale_lora: from 0.01 to 100
    #[arg(long, value_name = "F")]
    factor: Option<f64>,
    /// For strip_text_encoders: keep those that are not CLIP
    #[arg(long)]
    clip_only: bool,
    /// For package: which files of the archive [default: **/*.ckpt]
    #[arg(long, value_name = "PATTERN")]
    checkpoints: Option<String>,
    /// For package: the archive's folder with the model's source
    #[arg(long, value_name = "DIR")]
    code: Option<String>,
    /// For package: the model's class
    #[arg(long, value_name = "NAME")]
    class: Option<String>,
    /// For package: fail if any checkpoint does
    #[arg(long)]
    strict: bool,
    /// For import_h2o: the stored secret with a Hub token
    #[arg(long, value_name = "NAME")]
    secret: Option<String>,
    /// Download it here once it is made
    #[arg(long, short, value_name = "PATH")]
    output: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Make an artifact, and wait for it; Ctrl-C leaves it being made
    Create(Box<Create>),
    /// Upload a file, to work on or to publish
    Upload { file: PathBuf },
    /// List artifacts
    List {
        /// Only those made from this experiment
        #[arg(long, value_name = "ID")]
        experiment: Option<String>,
        #[command(flatten)]
        limit: Limit,
    },
    /// Show an artifact, and what it was made from
    Show { id: String },
    /// Download an artifact
    Download {
        id: String,
        /// The file to create; for several files, the folder or a .zip
        #[arg(long, short, value_name = "PATH")]
        output: PathBuf,
    },
    /// Stop making an artifact
    Cancel { id: String },
    /// Delete artifacts
    Delete {
        #[arg(required = true)]
        ids: Vec<String>,
    },
}

pub async fn run(server: &Server, command: Command) -> Result<()> {
    let client = &server.client;
    match command {
        Command::Create(create) => {
            let Create {
                kind,
                source,
                step,
                file,
                dtype,
                key,
                factor,
                clip_only,
                checkpoints,
                code,
                class,
                strict,
                secret,
                output,
            } = *create;
            let is_file =
                Path::new(&source).exists() || !["exp_", "art_"].iter().any(|prefix| source.starts_with(prefix));
            let (experiment, source) =
                if !is_file && source.starts_with("exp_") { (Some(source), None) } else { (None, Some(source)) };
            let (clip_only, strict) = (clip_only.then_some(true), strict.then_some(true));
            let mut request = ArtifactRequest {
                kind,
                experiment,
                step,
                source,
                file,
                dtype,
                key,
                factor,
                clip_only,
                checkpoints,
                code,
                class,
                strict,
                secret,
            };
            let explain = |error: FieldError| match error.field.as_str() {
                "experiment" => {
                    anyhow!("`{kind}` is made from an experiment's id; for a run's folder, use `luthier export`")
                }
                "source" => anyhow!("`{kind}` is made from a file or an artifact's id"),
                field => anyhow!("--{}: {}", field.replace('_', "-"), error.message),
            };
            request.check().map_err(explain).bad_input()?;
            if let Some(source) = request.source.as_mut().filter(|_| is_file) {
                *source = upload(client, source.as_ref()).await?.id;
            }
            make(server, &request, output.as_deref()).await
        }
        Command::Upload { file } => server.print(&upload(client, &file).await?, |artifact| artifact.id.clone()),
        Command::List { experiment, limit } => {
            let artifacts: Vec<Artifact> =
                client.list(&["artifacts"], &ArtifactQuery { experiment, ..Default::default() }, limit.most()).await?;
            server.print_all(&artifacts, ["id", "kind", "name", "status", "size", "created"], |artifact| {
                let Artifact { id, request, name, status, content, created_at, .. } = artifact;
                let bytes = or_blank(&content.as_ref().map(|content| size(content.bytes)));
                [id.clone(), request.kind.to_string(), name.clone(), status.to_string(), bytes, local_time(*created_at)]
            })
        }
        Command::Show { id } => server.print(&client.get(&["artifacts", &id], &()).await?, describe),
        Command::Download { id, output } => {
            let artifact = jobs::wait(client, "artifacts", client.get(&["artifacts", &id], &()).await?).await?;
            download(server, &artifact, &output).await
        }
        Command::Cancel { id } => server.print(&client.post(&["artifacts", &id, "cancel"], &()).await?, describe),
        Command::Delete { ids } => server.delete("artifacts", &ids).await,
    }
}

pub async fn make(server: &Server, request: &ArtifactRequest, output: Option<&Path>) -> Result<()> {
    output.into_iter().try_for_each(atomic::ensure_new).bad_input()?;
    let artifact = jobs::wait(&server.client, "artifacts", server.client.post(&["artifacts"], request).await?).await?;
    match output {
        Some(output) => download(server, &artifact, output).await,
        None => server.print(&artifact, describe),
    }
}

/// Sends nothing that the project has already.
async fn upload(client: &Client, path: &Path) -> Result<Artifact> {
    let file = path
        .metadata()
        .ok()
        .filter(fs::Metadata::is_file)
        .with_context(|| format!("{} is no file; pack a folder in a zip archive", path.display()));
    let (hash, name) = (
        hash_file(path, file.bad_input()?.len()).await.bad_input()?,
        path.file_name().unwrap_or_default().to_string_lossy(),
    );
    let known: Vec<Artifact> =
        client.list(&["artifacts"], &ArtifactQuery { hash: Some(hash), ..Default::default() }, 1000).await?;
    match known
        .into_iter()
        .find(|known| known.request.kind == ArtifactKind::Upload && known.files.iter().all(|file| file.path == name))
    {
        Some(known) => Ok(known),
        None => {
            client
                .upload(
                    client.request(Method::POST, &["artifacts", "upload"]),
                    None,
                    &[(name.into(), path.into())],
                    output::meter(),
                )
                .await
        }
    }
}

async fn download(server: &Server, Artifact { id, content, files, notes, .. }: &Artifact, output: &Path) -> Result<()> {
    let (client, RunFile { path, bytes, hash }) = (&server.client, content.as_ref().context("it has no files")?);
    let aside = output::begin(output)?;
    atomic::ensure_room(output, *bytes as u64)?;
    let ending = output.extension().filter(|ending| *ending == "gguf" || *ending == "zip");
    if files.len() == 1 && !crate::export::is_folder(output) || ending.is_some_and(|ending| ending == "zip") {
        let (_progress, on_transfer) = transfer_bar(*bytes as u64, path);
        client
            .download(
                client.request(Method::GET, &["artifacts", id, "content"]),
                aside.path(),
                *bytes,
                hash,
                &on_transfer,
            )
            .await?;
        return aside.publish().and_then(|()| output::report(output, notes, server.json));
    }
    output::meter().begin("downloading", *bytes as u64);
    for file in files {
        client.download_into(&["artifacts", id, "file"], file, aside.path(), output::meter()).await?;
    }
    crate::export::publish_folder(aside, output)?;
    output::report(output, notes, server.json)
}

fn describe(artifact: &Artifact) -> String {
    let settings = artifact
        .request
        .settings()
        .into_iter()
        .map(|(key, value)| format!("{key} {}", value.as_str().map_or(value.to_string(), Into::into)));
    let files = artifact.files.iter().map(|file| format!("{} ({})", file.path, size(file.bytes)));
    details([
        ("id", artifact.id.clone()),
        ("kind", artifact.request.kind.to_string()),
        ("name", artifact.name.clone()),
        ("made with", settings.collect::<Vec<_>>().join(", ")),
        ("base model", or_blank(&artifact.base_model)),
        ("status", jobs::status(artifact)),
        ("files", files.collect::<Vec<_>>().join("\n")),
        ("BLAKE3", or_blank(&artifact.content.as_ref().map(|content| &content.hash))),
        ("notes", artifact.notes.join("\n")),
        ("experiment", or_blank(&artifact.imported)),
        ("created", local_time(artifact.created_at)),
    ])
}
