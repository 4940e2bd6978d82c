//! `luthier datasets`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Subcommand;
use luthier_api::{Client, Dataset, DatasetOptions, DatasetQuery, IDEMPOTENCY_KEY, Transfer, hash_file, new_token};
use luthier_protocol::{BadInput, atomic};
use reqwest::{
    Method,
    multipart::{Form, Part},
};

use super::{Limit, Server, details, local_time, or_blank, size, transfer_bar};

#[derive(Subcommand)]
pub enum Command {
    /// Upload a JSON, JSON Lines or CSV file; the same file again gives the same dataset
    Upload {
        file: PathBuf,
        /// The file's text encoding, such as windows-1252 [default: detected]
        #[arg(long)]
        encoding: Option<String>,
    },
    /// List datasets, the newest first
    List(Limit),
    /// Show a dataset
    Show { id: String },
    /// Download a dataset's file
    Download {
        id: String,
        /// The file to create [default: the dataset's name]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Delete datasets that no experiment uses
    Delete {
        #[arg(required = true)]
        ids: Vec<String>,
    },
}

pub async fn run(server: &Server, command: Command) -> Result<()> {
    let client = &server.client;
    match command {
        Command::Upload { file, encoding } => server.print(&upload(client, &file, encoding).await?, describe),
        Command::Show { id } => server.print(&client.get(&["datasets", &id], &()).await?, describe),
        Command::Delete { ids } => server.delete("datasets", &ids).await,
        Command::List(limit) => {
            let datasets: Vec<Dataset> = client.list(&["datasets"], &(), limit.most()).await?;
            server.print_all(
                &datasets,
                ["id", "name", "status", "rows", "size", "created"],
                |Dataset { id, name, status, rows, bytes, created_at, .. }| {
                    [
                        id.clone(),
                        name.clone(),
                        status.to_string(),
                        or_blank(rows),
                        size(*bytes),
                        local_time(*created_at),
                    ]
                },
            )
        }
        Command::Download { id, output } => {
            let Dataset { name, bytes, hash, .. } = client.get(&["datasets", &id], &()).await?;
            // Someone else chose the name, so it may not lead elsewhere, or be that of a hidden file.
            let output = output.unwrap_or_else(|| name.replace('/', "_").trim_start_matches('.').into());
            let aside = atomic::Aside::begin(ensure_new(&output, bytes)?)?;
            let request = client.request(Method::GET, &["datasets", &id, "content"]);
            client.download(request, aside.path(), bytes, &hash, &transfer_bar(bytes as u64, &name).1).await?;
            aside.publish()?;
            server.print(&serde_json::json!({"output": output}), |_| format!("Wrote {}", output.display()))
        }
    }
}

/// A download overwrites nothing, and is not begun without room for it.
pub fn ensure_new(output: &Path, bytes: i64) -> Result<&Path> {
    if output.symlink_metadata().is_ok() {
        return Err(anyhow!("{} already exists; choose another --output", output.display())).bad_input();
    }
    atomic::ensure_room(output, bytes as u64)?;
    std::fs::create_dir_all(output.parent().unwrap_or(output))
        .with_context(|| format!("cannot write {}", output.display()))?;
    Ok(output)
}

fn describe(dataset: &Dataset) -> String {
    details([
        ("id", dataset.id.clone()),
        ("name", dataset.name.clone()),
        ("status", dataset.status.to_string()),
        ("error", or_blank(&dataset.error)),
        ("rows", or_blank(&dataset.rows)),
        ("columns", dataset.columns.join(", ")),
        ("size", size(dataset.bytes)),
        ("encoding", or_blank(&dataset.encoding)),
        ("created", local_time(dataset.created_at)),
    ])
}

pub async fn file_part(path: &Path, name: &str, bytes: u64, on_transfer: &Transfer) -> Result<Part> {
    Ok(Part::stream_with_length(Client::file_body(path, bytes, on_transfer.clone()).await?, bytes)
        .file_name(name.to_owned()))
}

/// Sends the file unless the project has it already. One that the server cannot read is an error, and is not kept.
pub async fn upload(client: &Client, file: &Path, encoding: Option<String>) -> Result<Dataset> {
    let size = std::fs::metadata(file)
        .map_err(Into::into)
        .and_then(|file| Some(file.len()).filter(|_| file.is_file()).context("it is not a file"));
    let bytes = size.with_context(|| format!("cannot read {}", file.display())).bad_input()?;
    let (name, hash) =
        (file.file_name().unwrap_or_default().to_string_lossy(), hash_file(file, bytes).await.bad_input()?);
    let known: Vec<Dataset> =
        client.list(&["datasets"], &DatasetQuery { hash: Some(hash.clone()), ..DatasetQuery::default() }, 1000).await?;
    if let Some(same) =
        known.into_iter().find(|known| known.name == name && known.encoding == encoding && known.error.is_none())
    {
        return Ok(same);
    }
    let (options, key, (progress, on_transfer)) =
        (DatasetOptions { encoding }, new_token(), transfer_bar(bytes, &name));
    let send = async || {
        progress.reset();
        let form = Form::new().part("file", file_part(file, &name, bytes, &on_transfer).await?);
        client
            .exchange(
                client
                    .request(Method::POST, &["datasets"])
                    .query(&options)
                    .header(IDEMPOTENCY_KEY, &key)
                    .multipart(form),
            )
            .await
    };
    let dataset: Dataset = client.persist(send).await?;
    ensure!(dataset.hash == hash, "{} changed while it was being uploaded", file.display());
    match dataset.error {
        None => Ok(dataset),
        Some(error) => client.delete(&["datasets", &dataset.id]).await.and(Err(anyhow!(error)).bad_input()),
    }
}
