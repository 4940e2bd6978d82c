//! `luthier keys`, `projects`, `secrets`, `webhooks` and `workers`

use std::io::{self, IsTerminal};

use anyhow::Result;
use clap::Subcommand;
use luthier_api::{Delivery, Device, Key, NewKey, NewProject, NewWebhook, Page, Role, Secret, SecretValue, Webhook};
use reqwest::Method;

use super::{Limit, Server, local_time, or_blank, size};
use crate::progress::log;

#[derive(Subcommand)]
pub enum Keys {
    /// Create a key for this project, and print it once
    Create {
        name: String,
        /// viewer, editor or admin
        #[arg(long, default_value = "editor")]
        role: Role,
    },
    /// List this project's keys
    List,
    /// Revoke keys
    Revoke {
        #[arg(required = true)]
        ids: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum Projects {
    /// Create a project, and print its first admin key once
    Create { name: String },
}

#[derive(Subcommand)]
pub enum Secrets {
    /// Store a secret, which is read from standard input
    Set { name: String },
    /// List the secrets' names
    List,
    /// Delete secrets
    Delete {
        #[arg(required = true)]
        names: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum Webhooks {
    /// Create a webhook, and print its signing secret once
    Create {
        url: String,
        /// Only this type, such as luthier.experiment.succeeded; may be repeated
        #[arg(long = "event", value_name = "TYPE")]
        events: Vec<String>,
    },
    /// List the webhooks
    List,
    /// List a webhook's deliveries
    Deliveries {
        id: String,
        #[command(flatten)]
        limit: Limit,
    },
    /// Delete webhooks
    Delete {
        #[arg(required = true)]
        ids: Vec<String>,
    },
}

fn print_key(server: &Server, key: &Key) -> Result<()> {
    log(&format!(
        "created {}, an API key of the project {} with the {} role; it is not shown again",
        key.id, key.project, key.role
    ));
    server.print(key, |key| or_blank(&key.key))
}

pub async fn keys(server: &Server, command: Keys) -> Result<()> {
    match command {
        Keys::Create { name, role } => print_key(server, &server.client.post(&["keys"], &NewKey { name, role }).await?),
        Keys::Revoke { ids } => server.delete("keys", &ids).await,
        Keys::List => {
            let keys: Vec<Key> = server.client.list(&["keys"], &(), usize::MAX).await?;
            server.print_all(&keys, ["id", "name", "project", "role", "created", "revoked"], |key| {
                let revoked = or_blank(&key.revoked_at.map(local_time));
                [
                    key.id.clone(),
                    key.name.clone(),
                    key.project.clone(),
                    key.role.to_string(),
                    local_time(key.created_at),
                    revoked,
                ]
            })
        }
    }
}

pub async fn projects(server: &Server, Projects::Create { name }: Projects) -> Result<()> {
    print_key(server, &server.client.post(&["projects"], &NewProject { name }).await?)
}

pub async fn secrets(server: &Server, command: Secrets) -> Result<()> {
    match command {
        Secrets::Set { name } => {
            // Never an argument, which other users and the shell's history would see.
            let value = if io::stdin().is_terminal() {
                log("Paste the value and press Enter. It is not shown.");
                console::Term::stderr().read_secure_line()?
            } else {
                io::read_to_string(io::stdin())?.trim_end_matches(['\r', '\n']).into()
            };
            let request = server.client.request(Method::PUT, &["secrets", &name]).json(&SecretValue { value });
            server.print(&server.client.call::<Secret>(request).await?, |secret| format!("Stored {}", secret.id))
        }
        Secrets::Delete { names } => server.delete("secrets", &names).await,
        Secrets::List => {
            let secrets: Vec<Secret> = server.client.list(&["secrets"], &(), usize::MAX).await?;
            server.print_all(&secrets, ["name", "updated"], |secret| [secret.id.clone(), local_time(secret.updated_at)])
        }
    }
}

pub async fn webhooks(server: &Server, command: Webhooks) -> Result<()> {
    match command {
        Webhooks::Create { url, events } => {
            let webhook: Webhook = server.client.post(&["webhooks"], &NewWebhook { url, events }).await?;
            log(&format!("created {}; its signing secret is not shown again", webhook.id));
            server.print(&webhook, |webhook| or_blank(&webhook.secret))
        }
        Webhooks::Delete { ids } => server.delete("webhooks", &ids).await,
        Webhooks::List => {
            let webhooks: Vec<Webhook> = server.client.list(&["webhooks"], &(), usize::MAX).await?;
            server.print_all(&webhooks, ["id", "url", "events"], |Webhook { id, url, events, .. }| {
                [id.clone(), url.clone(), if events.is_empty() { "all".into() } else { events.join(", ") }]
            })
        }
        Webhooks::Deliveries { id, limit } => {
            let deliveries: Vec<Delivery> =
                server.client.list(&["webhooks", &id, "deliveries"], &(), limit.most()).await?;
            server.print_all(
                &deliveries,
                ["time", "event", "status", "attempts", "error"],
                |Delivery { created_at, event, status, attempts, error, .. }| {
                    [local_time(*created_at), event.clone(), status.to_string(), attempts.to_string(), or_blank(error)]
                },
            )
        }
    }
}

pub async fn workers(server: &Server) -> Result<()> {
    let devices: Page<Device> = server.client.get(&["workers"], &()).await?;
    server.print_all(&devices.items, ["worker", "device", "model", "memory", "cores", "labels", "state"], |device| {
        let Device { worker, name, model, memory_bytes, cores, labels, busy } = device.clone();
        [
            worker,
            name,
            model,
            size(memory_bytes),
            cores.to_string(),
            labels.join(", "),
            if busy { "busy" } else { "free" }.into(),
        ]
    })
}
