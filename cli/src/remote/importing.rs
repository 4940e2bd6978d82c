//! Making a dataset on the server, and waiting until it is ready.

use std::{collections::HashMap, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use luthier_api::{
    Client, Content, Dataset, DatasetFile, DatasetImport, DatasetQuery, DatasetStatus, IDEMPOTENCY_KEY,
    ReadingDocument, dataset_hash, hash_file, new_token,
};
use luthier_protocol::BadInput;
use luthier_recipe::{Place, Reading};
use luthier_tables::{DataFile, Input, Insight, Stored, arrange, gather};
use reqwest::{Method, multipart::Form};
use serde_json::json;

use super::{size, transfer_bar};
use crate::progress::{bar, log};

/// Sends a local place's files, unless the project has that dataset already.
pub async fn upload(client: &Client, place: &Place, reading: &Reading, name: Option<String>) -> Result<Dataset> {
    let find = || {
        ensure!(place.is_path(), "that is not a file of this machine; use `luthier datasets import`");
        let files = gather(place)?;
        let mut arranged = arrange(files.clone())?;
        if place.split.is_some() {
            arranged = Input::new(arranged, place, reading, false)?.files;
        }
        Ok((files, arranged))
    };
    let ((mut files, arranged), mut contents) = (find().bad_input()?, HashMap::new());
    files.retain(|file| place.split.is_none() || arranged.iter().any(|kept| kept.content == file.content));
    for Stored { name, path } in files.iter().flat_map(DataFile::stored) {
        let bytes = path.metadata().with_context(|| format!("cannot read {}", path.display())).bad_input()?.len();
        contents.insert(
            path,
            Content { name: name.clone(), bytes: bytes as i64, hash: hash_file(path, bytes).await.bad_input()? },
        );
    }
    let described = |DataFile { content, target, split, inner_split, .. }| {
        let (content, target) =
            (contents[&content.path].clone(), target.map(|target: Stored| contents[&target.path].clone()));
        DatasetFile { content, target, split, inner_split, reading: reading.clone() }
    };
    let query = DatasetQuery {
        hash: Some(dataset_hash(&arranged.into_iter().map(described).collect::<Vec<_>>())),
        ..DatasetQuery::default()
    };
    if let Some(same) =
        client.list::<Dataset>(&["datasets"], &query, 1000).await?.into_iter().find(|known| known.error.is_none())
    {
        return Ok(same);
    }

    let folder = place.from.as_ref().map(Path::new).filter(|path| path.is_dir()).and_then(Path::file_name);
    let name = name.or(folder.map(|folder| folder.to_string_lossy().into())).unwrap_or_default();
    let (key, (progress, on_transfer)) =
        (new_token(), transfer_bar(contents.values().map(|content| content.bytes as u64).sum(), &name));
    let send = async || {
        progress.reset();
        let mut form = Form::new().text("name", name.clone()).text("reading", json!(reading).to_string());
        for (Stored { name, path }, field) in files.iter().flat_map(|file| file.stored().zip(["file", "target"])) {
            form = form.part(field, Client::file_part(path, name, contents[path].bytes as u64, &on_transfer));
        }
        client.exchange(client.request(Method::POST, &["datasets"]).header(IDEMPOTENCY_KEY, &key).multipart(form)).await
    };
    let dataset = client.persist(send).await?;
    progress.finish_and_clear();
    let dataset = wait(client, dataset).await?;
    ensure!(
        place.split.is_some() || dataset.hash == query.hash,
        "{} changed while it was being uploaded",
        dataset.name
    );
    Ok(dataset)
}

pub async fn import(
    client: &Client,
    place: &Place,
    reading: &Reading,
    name: Option<String>,
    secret: Option<String>,
) -> Result<Dataset> {
    let (Place { from, hub, subset, split, source, target, .. }, reading) =
        (place.clone(), Some(ReadingDocument(json!(reading))));
    let request = DatasetImport { from, hub, subset, split, source, target, secret, name, reading };
    wait(client, client.post(&["datasets", "import"], &request).await?).await
}

/// A failed import is an error. Its dataset stays, so that its bad rows can be listed, or its files read anew.
pub async fn wait(client: &Client, mut dataset: Dataset) -> Result<Dataset> {
    let display = bar(0, "{spinner} importing {wide_msg}");
    while dataset.status == DatasetStatus::Importing {
        display.set_message(match dataset.progress.unwrap_or_default() {
            progress if progress.rows > 0 => format!("{} rows", progress.rows),
            progress => [Some(progress.bytes), progress.total_bytes]
                .iter()
                .flatten()
                .map(|bytes| size(*bytes as i64))
                .collect::<Vec<_>>()
                .join(" of "),
        });
        tokio::time::sleep(Duration::from_millis(200)).await;
        dataset = client.get(&["datasets", &dataset.id], &()).await?;
    }
    drop(display);
    let id = &dataset.id;
    if let Some(error) = dataset.error {
        let again = if dataset.bytes > 0 {
            format!("\nIts files are kept as {id}: `luthier datasets combine {id} OPTIONS` reads them anew.")
        } else {
            String::new()
        };
        return Err(anyhow!("{error}{again}")).bad_input();
    }
    let insight: Insight = client.get(&["datasets", id, "insight"], &()).await?;
    let skipped = (dataset.bad_rows > 0)
        .then(|| format!("skipped {} bad rows; `luthier datasets bad-rows {id}` lists them", dataset.bad_rows));
    insight.notes.into_iter().chain(skipped).for_each(|note| log(&format!("warning: {note}")));
    Ok(dataset)
}
