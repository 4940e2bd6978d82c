//! A place's files in the user's own cache. One that has not changed is not downloaded again.

use std::{fs, io::Write, path::Path};

use anyhow::Result;
use futures_util::TryStreamExt;
use luthier_arch::read_optional_json;
use luthier_protocol::{Cache, Held, atomic};
use luthier_recipe::Place;
use luthier_tables::{DataFile, Input, pair};

use super::{Credentials, RemoteFile, list};
use crate::{Download, Network};

/// The files, which stay while the entry is held, and why an earlier copy had to serve, if one did. With
/// `is_validation` given, only the split that the place then stands for is fetched.
pub fn download(
    place: &Place,
    is_validation: Option<bool>,
    cache: &Cache,
    on_download: impl Fn(Download),
) -> Result<(Vec<DataFile>, Held, Option<anyhow::Error>)> {
    let identity = serde_json::json!([place.from, place.hub, place.subset, place.source, place.target]);
    let held = cache.hold("downloads", &blake3::hash(identity.to_string().as_bytes()).to_hex())?;
    let manifest = held
        .folder
        .join(format!("{:.16}.json", blake3::hash(format!("{:?}", (&place.split, is_validation)).as_bytes()).to_hex()));
    let credentials = Credentials::of_user();
    let fetch = async {
        let mut remote = list(place, &credentials, &Network::unguarded()).await?;
        if let Some(is_validation) = is_validation.filter(|_| remote.iter().all(|file| !file.split.is_empty())) {
            let split = Input::choose_split(remote.iter().map(|file| file.split.as_str()), place, is_validation)?;
            remote.retain(|file| file.split == split);
        }
        let mut files = Vec::new();
        for (file, side) in remote.into_iter().zip(0..) {
            files.push(
                store(file, place.target.as_ref().map(|_| side), &held.folder, &credentials, &on_download).await?,
            );
        }
        let files = if place.target.is_some() { pair(files) } else { files };
        atomic::write_json(&manifest, &files).map(|()| files)
    };
    match (
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(fetch),
        read_optional_json(&manifest),
    ) {
        (Err(error), Ok(Some(earlier))) if error.is::<std::io::Error>() => Ok((earlier, held, Some(error))),
        (fetched, _) => Ok((fetched?, held, None)),
    }
}

async fn store(
    file: RemoteFile,
    side: Option<u8>,
    folder: &Path,
    credentials: &Credentials,
    on_download: &impl Fn(Download),
) -> Result<DataFile> {
    let path =
        folder.join(blake3::hash(format!("{:?}", (&file.name, side, &file.version)).as_bytes()).to_hex().as_str());
    let stored = DataFile { split: file.split.clone(), ..DataFile::new(&file.name, &path) };
    if file.version.is_some() && path.exists() {
        return Ok(stored);
    }
    let (name, total_bytes, mut bytes) = (file.name.clone(), file.bytes.unwrap_or(0), 0);
    atomic::ensure_room(&path, total_bytes)?;
    let (mut chunks, mut aside) = (file.open(credentials).await?, tempfile::NamedTempFile::new_in(folder)?);
    while let Some(chunk) = chunks.try_next().await? {
        aside.write_all(&chunk)?;
        bytes += chunk.len() as u64;
        on_download(Download { file: name.clone(), bytes, total_bytes });
    }
    aside.as_file().sync_all()?;
    fs::rename(aside.into_temp_path().keep()?, path)?;
    Ok(stored)
}
