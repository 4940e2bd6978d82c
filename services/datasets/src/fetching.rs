//! Bringing an import's files into the blob store.

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt};
use luthier_api::{Content, DatasetFile, DatasetImport, new_id};
use luthier_fetch::{
    allowed_path,
    data::{self, Credentials, MOST_FILES, RemoteFile},
};
use luthier_platform::{ApiError, ApiResult, Caller, blobs::Received};
use luthier_protocol::Meter;
use luthier_recipe::Place;
use luthier_tables::{DataFile, Input, Stored, gather};
use tokio_util::io::ReaderStream;

use crate::State;

pub struct Listing {
    pub origin: String,
    files: Vec<Found>,
    is_parallel: bool,
    credentials: Credentials,
}

enum Found {
    Remote(RemoteFile),
    Local(Stored),
}

pub async fn list(state: &State, caller: &Caller, request: &DatasetImport) -> ApiResult<Listing> {
    let DatasetImport { from, hub, subset, split, source, target, .. } = request.clone();
    let (field, place) = (
        if hub.is_some() { "hub" } else { "from" },
        Place { from, hub, subset, split, source, target, ..Place::default() },
    );
    place.check().map_err(|error| ApiError::invalid("", error))?;
    let credentials = state.credentials(caller, request.secret.as_deref()).await?;
    let files = if place.is_path() {
        let (place, allowed) = (place.clone(), state.settings.allow_folder.clone());
        tokio::task::spawn_blocking(move || local(&place, &allowed)).await.map_err(anyhow::Error::from)?
    } else {
        remote(&place, &credentials, state).await
    };
    let files = files.map_err(|error| ApiError::invalid(field, error))?;
    Ok(Listing { origin: data::describe(&place), files, is_parallel: place.target.is_some(), credentials })
}

fn local(place: &Place, allowed: &[std::path::PathBuf]) -> Result<Vec<Found>> {
    [&place.from, &place.source, &place.target]
        .into_iter()
        .flatten()
        .try_for_each(|path| allowed_path(path.as_ref(), allowed).map(drop))?;
    let files = gather(place)?;
    ensure!(files.len() <= MOST_FILES, "it has more than {MOST_FILES} files; pack them in a zip archive");
    let real =
        |file: &Stored| Ok(Found::Local(Stored { name: file.name.clone(), path: allowed_path(&file.path, allowed)? }));
    files.iter().flat_map(DataFile::stored).map(real).collect()
}

async fn remote(place: &Place, credentials: &Credentials, state: &State) -> Result<Vec<Found>> {
    let mut files = data::list(place, credentials, &state.network).await?;
    if place.split.is_some() && files.iter().all(|file| !file.split.is_empty()) {
        let split = Input::choose_split(files.iter().map(|file| file.split.as_str()), place, false)?;
        files.retain(|file| file.split == split);
    }
    Ok(files.into_iter().map(Found::Remote).collect())
}

impl Listing {
    /// Each file's name and version, if all have one.
    pub fn versions(&self) -> Option<Vec<(&str, &str)>> {
        self.files
            .iter()
            .map(|file| {
                if let Found::Remote(file) = file { Some((file.name.as_str(), file.version.as_deref()?)) } else { None }
            })
            .collect()
    }

    pub async fn fetch(self, state: &State, meter: &Meter) -> ApiResult<(Vec<DatasetFile>, Vec<Received>)> {
        let size = |file: &Found| match file {
            Found::Remote(file) => file.bytes,
            Found::Local(file) => file.path.metadata().ok().map(|file| file.len()),
        };
        let (total, most) = (
            self.files.iter().map(size).try_fold(0u64, |sum, bytes| Some(sum.saturating_add(bytes?))),
            u64::from(state.settings.upload_limit_mib) << 20,
        );
        let within_limit = |bytes: u64| {
            (bytes <= most).then_some(()).with_context(|| format!("an import may hold at most {} MiB", most >> 20))
        };
        let blame = |error| ApiError::invalid("", error);
        within_limit(total.unwrap_or(0)).map_err(blame)?;
        meter.begin("downloading", total.unwrap_or(0));
        let (mut files, mut received) = (Vec::<DatasetFile>::new(), Vec::new());
        for file in self.files {
            let (name, split, chunks) = match file {
                Found::Remote(file) => {
                    (file.name.clone(), file.split.clone(), file.open(&self.credentials).await.map_err(blame)?)
                }
                Found::Local(Stored { name, path }) => {
                    let file = tokio::fs::File::open(path)
                        .await
                        .with_context(|| format!("cannot read {name}"))
                        .map_err(blame)?;
                    (name, String::new(), ReaderStream::with_capacity(file, 1 << 20).err_into().boxed())
                }
            };
            let mut failure = None;
            let counted = chunks.map(|chunk| {
                let count =
                    |chunk: bytes::Bytes| meter.advance(chunk.len() as u64).and_then(within_limit).map(|()| chunk);
                chunk.and_then(count).map_err(|error| failure.insert(error).to_string())
            });
            let blob = state.blobs.receive(format!("datasets/{}", new_id("file")), counted).await;
            let blob = failure.map_or(blob, |error| Err(blame(error)))?;
            let content = Content { name, bytes: blob.bytes, hash: blob.hash.clone() };
            received.push(blob);
            match files.last_mut().filter(|_| self.is_parallel) {
                Some(source) => source.target = Some(content),
                None => files.push(DatasetFile {
                    content,
                    target: None,
                    split,
                    inner_split: None,
                    reading: Default::default(),
                }),
            }
        }
        Ok((files, received))
    }
}
