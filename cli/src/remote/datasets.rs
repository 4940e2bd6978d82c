//! `luthier datasets`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Subcommand;
use luthier_api::{
    Content, ContentQuery, Dataset, DatasetCombination, DatasetFile, DatasetPart, Page, ReadingDocument, RowQuery,
    TokenQuery,
};
use luthier_protocol::{BadInput, atomic};
use luthier_tables::{BadRow, Insight, Record, TokenInsight};
use reqwest::Method;
use serde_json::json;

use super::{Limit, Server, details, importing, local_time, or_blank, size, transfer_bar};
use crate::{
    data::{
        PlaceOptions, ReadingOptions, RowOptions, TokenOptions,
        display::{self, Enough, RowPrinter},
    },
    progress::log,
};

/// Without `--limit`, `--json` or `--csv`.
const ROWS_SHOWN: usize = 20;

#[derive(Subcommand)]
pub enum Command {
    /// Upload a file or a folder of this machine; the same content again gives the same dataset
    Upload(Making),
    /// Have the server fetch a URL, a Hub dataset, or a path that its admin has allowed
    Import {
        /// The stored secret that holds the credentials
        #[arg(long, value_name = "NAME")]
        secret: Option<String>,
        #[command(flatten)]
        making: Making,
    },
    /// Make one dataset of several, or read one anew with other options
    Combine {
        /// A dataset's id. ID:SPLIT takes one split, and NEW=ID:SPLIT or NEW=ID puts it in the split NEW
        #[arg(required = true, value_name = "PART")]
        parts: Vec<String>,
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        reading: ReadingOptions,
    },
    /// List datasets, the newest first
    List(Limit),
    /// Show a dataset
    Show { id: String },
    /// Show the shape, columns, lengths, labels, duplicates and overlap
    Inspect {
        id: String,
        #[command(flatten)]
        tokens: TokenOptions,
        /// The stored secret that holds a Hub token for the model
        #[arg(long, requires = "model", value_name = "NAME")]
        secret: Option<String>,
    },
    /// Print rows as they were read, or as they are assembled; 20, unless for a script or a spreadsheet
    Rows {
        id: String,
        /// [default: the first]
        #[arg(long, value_name = "NAME")]
        split: Option<String>,
        #[command(flatten)]
        rows: RowOptions,
    },
    /// List the rows that cannot be used, by line, field and reason
    BadRows {
        id: String,
        /// Print CSV, for a spreadsheet
        #[arg(long)]
        csv: bool,
    },
    /// Download a dataset's files, as they arrived
    Download {
        id: String,
        /// The file to create, or the folder for several [default: the dataset's name]
        #[arg(long, short, value_name = "PATH")]
        output: Option<PathBuf>,
    },
    /// Delete datasets that no experiment uses
    Delete {
        #[arg(required = true)]
        ids: Vec<String>,
    },
}

#[derive(clap::Args)]
pub struct Making {
    #[command(flatten)]
    place: PlaceOptions,
    /// [default: the file's]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    reading: ReadingOptions,
}

pub async fn run(server: &Server, command: Command) -> Result<()> {
    let client = &server.client;
    match command {
        Command::Upload(Making { place, name, reading }) => {
            let (place, reading) = (place.place()?, reading.reading().bad_input()?);
            server.print(&importing::upload(client, &place, &reading, name).await?, describe)
        }
        Command::Import { secret, making: Making { place, name, reading } } => {
            let (place, reading) = (place.place()?, reading.reading().bad_input()?);
            server.print(&importing::import(client, &place, &reading, name, secret).await?, describe)
        }
        Command::Combine { parts, name, reading } => {
            let reading = Some(ReadingDocument(json!(reading.reading().bad_input()?)));
            let combination =
                DatasetCombination { parts: parts.iter().map(|text| part(text)).collect(), name, reading };
            server.print(
                &importing::wait(client, client.post(&["datasets", "combine"], &combination).await?).await?,
                describe,
            )
        }
        Command::Show { id } => server.print(&client.get(&["datasets", &id], &()).await?, describe),
        Command::Inspect { id, tokens: TokenOptions { model, max_length }, secret } => {
            let insight: Insight = client.get(&["datasets", &id, "insight"], &()).await?;
            let tokens: Option<TokenInsight> = match model {
                Some(model) => {
                    client
                        .get(&["datasets", &id, "tokens"], &TokenQuery { model, max_length, split: None, secret })
                        .await?
                }
                None => None,
            };
            Server { json: false, client: client.clone() }
                .print(&(), |()| display::insight(&insight, tokens.as_ref(), server.json))
        }
        Command::Rows { id, split, rows } => print_rows(server, &id, split, rows).await,
        Command::BadRows { id, csv } => display::print_bad_rows(
            &client.list::<BadRow>(&["datasets", &id, "bad-rows"], &(), usize::MAX).await?,
            server.json,
            csv,
        ),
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
        Command::Download { id, output } => download(server, &id, output).await,
    }
}

fn part(text: &str) -> DatasetPart {
    let (into, rest) = text.split_once('=').map_or((None, text), |(into, rest)| (Some(into.into()), rest));
    let (dataset, split) = rest.split_once(':').map_or((rest, None), |(dataset, split)| (dataset, Some(split.into())));
    DatasetPart { dataset: dataset.into(), split, into }
}

async fn print_rows(server: &Server, id: &str, split: Option<String>, mut options: RowOptions) -> Result<()> {
    let is_cut = options.limit.is_none() && !server.json && !options.csv;
    options.limit = options.limit.or(is_cut.then_some(ROWS_SHOWN));
    let limit = options.limit.map_or(1000, |limit| limit.saturating_add(options.offset).min(999) as u32 + 1);
    let mut query = RowQuery { split, search: options.search.clone(), limit: Some(limit), cursor: None };
    let mut printer = RowPrinter::new(&options, server.json).bad_input()?;
    loop {
        let Page { items, next }: Page<Record> = server.client.get(&["datasets", id, "rows"], &query).await?;
        match items.into_iter().try_for_each(|record| printer.print(record)) {
            Ok(()) if next.is_some() => query.cursor = next,
            Err(error) if !error.is::<Enough>() => return Err(error),
            outcome => {
                printer.finish()?;
                if is_cut && outcome.is_err() {
                    log("there are more; see --limit and --offset");
                }
                return Ok(());
            }
        }
    }
}

async fn download(server: &Server, id: &str, output: Option<PathBuf>) -> Result<()> {
    let (client, path) = (&server.client, ["datasets", id, "content"]);
    let Dataset { name, bytes, .. } = client.get(&["datasets", id], &()).await?;
    let Page { items: files, .. }: Page<DatasetFile> = client.get(&["datasets", id, "files"], &()).await?;
    // An archive is listed once for each split within it.
    let mut archives = std::collections::HashSet::new();
    let distinct = files.iter().filter(|file| file.inner_split.is_none() || archives.insert(&file.content.hash));
    let contents: Vec<_> = distinct.flat_map(|file| file.contents().map(|content| (&file.split, content))).collect();
    // Someone else chose the names, so they may not lead elsewhere, or be those of hidden files.
    let plain = |name: &str| name.replace('/', "_").trim_start_matches('.').to_owned();
    let output =
        output.unwrap_or_else(|| plain(if let [(_, only)] = contents[..] { &only.name } else { &name }).into());
    ensure!(!contents.is_empty(), "{id} has no files yet");
    let (aside, (_progress, on_transfer)) =
        (atomic::Aside::begin(ensure_new(&output, bytes)?)?, transfer_bar(bytes as u64, &name));
    for (number, (split, Content { name, bytes, hash })) in contents.iter().enumerate() {
        let mut target = aside.path().to_owned();
        if contents.len() > 1 {
            let folder = target.join(plain(split));
            std::fs::create_dir_all(&folder)?;
            target = Some(folder.join(plain(name)))
                .filter(|path| !path.exists())
                .unwrap_or_else(|| folder.join(format!("{number}-{}", plain(name))));
        }
        let request = client.request(Method::GET, &path).query(&ContentQuery { hash: Some(hash.clone()) });
        client.download(request, &target, *bytes, hash, &on_transfer).await?;
    }
    aside.publish()?;
    server.print(&json!({"output": output}), |_| format!("Wrote {}", output.display()))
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
    let splits: Vec<_> = dataset.splits.iter().map(|split| format!("{} in {}", split.rows, split.name)).collect();
    details([
        ("id", dataset.id.clone()),
        ("name", dataset.name.clone()),
        ("status", dataset.status.to_string()),
        ("error", or_blank(&dataset.error)),
        ("shape", or_blank(&dataset.shape.map(|shape| shape.noun()))),
        ("rows", splits.join(", ")),
        ("bad rows", or_blank(&Some(dataset.bad_rows).filter(|rows| *rows > 0))),
        ("columns", dataset.columns.join(", ")),
        ("size", size(dataset.bytes)),
        ("from", or_blank(&dataset.origin)),
        ("created", local_time(dataset.created_at)),
    ])
}
