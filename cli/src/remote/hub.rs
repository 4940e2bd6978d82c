//! `luthier models` and `luthier publications`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use indicatif::HumanCount;
use luthier_api::{BaseModel, ModelRequest, Publication};
use luthier_protocol::{BadInput, model_files};
use reqwest::Method;

use super::{Limit, Server, details, jobs, local_time, or_blank, size};
use crate::output;

#[derive(Subcommand)]
pub enum Models {
    /// Bring a model from the Hub to the server, or move to its newest commit
    Fetch {
        /// A Hub id, with any @REVISION
        model: String,
        /// The stored secret with a Hub token, for a private or gated model
        #[arg(long, value_name = "NAME")]
        secret: Option<String>,
    },
    /// Upload a Transformers folder or a PEFT adapter
    Upload {
        folder: PathBuf,
        /// What recipes will call it, in the form of a Hub id [default: local/ and the folder's name]
        #[arg(long)]
        name: Option<String>,
    },
    /// List the models that the server holds, and whether it can train each
    List(Limit),
    /// Show a model, by the id that `list` gives
    Show { id: String },
    /// Delete models that no experiment needs, by the ids that `list` gives
    Delete {
        #[arg(required = true)]
        ids: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum Publications {
    /// List publications
    List(Limit),
    /// Show a publication
    Show { id: String },
    /// Stop a publication
    Cancel { id: String },
}

pub async fn models(server: &Server, command: Models) -> Result<()> {
    let client = &server.client;
    let model: BaseModel = match command {
        Models::Fetch { model, secret } => {
            if model.starts_with(['.', '/']) {
                return Err(anyhow::anyhow!("{model} is no Hub id; for a folder, use `luthier models upload`"))
                    .bad_input();
            }
            jobs::wait(client, "models", client.post(&["models"], &ModelRequest { model, secret }).await?).await?
        }
        Models::Upload { folder, name } => {
            let (files, own) = (model_files_in(&folder).bad_input()?, folder.canonicalize()?);
            let name = name.unwrap_or(format!(
                "local/{}",
                luthier_fetch::publish::safe_name(&own.file_name().unwrap_or_default().to_string_lossy())
            ));
            let uploaded = client.upload(
                client.request(Method::POST, &["models", "upload"]),
                Some(("name", &name)),
                &files,
                output::meter(),
            );
            jobs::wait(client, "models", uploaded.await?).await?
        }
        Models::List(limit) => {
            let models: Vec<BaseModel> = client.list(&["models"], &(), limit.most()).await?;
            return server.print_all(
                &models,
                ["id", "name", "commit", "status", "holds", "size", "trainable"],
                |model| {
                    let BaseModel { id, name, commit, status, holds, bytes, .. } = model;
                    [
                        id.clone(),
                        name.clone(),
                        format!("{commit:.10}"),
                        status.to_string(),
                        or_blank(holds),
                        size(*bytes),
                        format!("{:.60}", trainable(model)),
                    ]
                },
            );
        }
        Models::Show { id } => client.get(&["models", &id], &()).await?,
        Models::Delete { ids } => return server.delete("models", &ids).await,
    };
    server.print(&model, |model| {
        details([
            ("id", model.id.clone()),
            ("model", format!("{}@{}", model.name, model.commit)),
            ("status", jobs::status(model)),
            ("holds", or_blank(&model.holds.map(|holds| format!("{holds}, {}", size(model.bytes))))),
            ("architecture", or_blank(&model.verdict.architecture)),
            ("parameters", or_blank(&model.verdict.parameters.map(HumanCount))),
            ("licence", or_blank(&model.verdict.license)),
            ("trainable", trainable(model)),
        ])
    })
}

fn trainable(BaseModel { verdict, .. }: &BaseModel) -> String {
    or_blank(&verdict.trainable.map(|_| verdict.reason.as_ref().map_or("yes".into(), |reason| format!("no: {reason}"))))
}

/// Only what a model is read from, since a folder may hold much else.
fn model_files_in(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let entries = folder.read_dir().with_context(|| format!("cannot read {}", folder.display()))?.flatten();
    let mut files: Vec<(String, _)> =
        entries.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path())).collect();
    let has_safetensors = files.iter().any(|(name, _)| name.ends_with(".safetensors"));
    let others = ["config.json", "adapter_config.json", "luthier.json", "origin.json", model_files::CARD];
    let is_used = |name: &str| model_files::is_weights(name) && (name.contains(".safetensors") || !has_safetensors);
    files.retain(|(name, _)| is_used(name) || model_files::of_format().chain(others).any(|own| own == name));
    ensure!(
        files.iter().any(|(name, _)| is_used(name)),
        "{} has no model's weights as Transformers or PEFT saves them; `luthier export` makes those of a run",
        folder.display()
    );
    Ok(files)
}

pub async fn publications(server: &Server, command: Publications) -> Result<()> {
    let client = &server.client;
    let publications: Vec<Publication> = match command {
        Publications::List(limit) => client.list(&["publications"], &(), limit.most()).await?,
        Publications::Show { id } => vec![client.get(&["publications", &id], &()).await?],
        Publications::Cancel { id } => vec![client.post(&["publications", &id, "cancel"], &()).await?],
    };
    server.print_all(&publications, ["id", "artifact", "created", "url", "status"], |publication| {
        let Publication { id, artifact, created_at, published, .. } = publication;
        [
            id.clone(),
            artifact.clone(),
            local_time(*created_at),
            or_blank(&published.as_ref().map(|own| &own.url)),
            jobs::status(publication),
        ]
    })
}
