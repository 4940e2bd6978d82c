//! Finds a model: in a folder, in the standard Hugging Face cache, or on the Hub.

mod hub;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

pub use hub::Download;

pub struct Model {
    pub folder: PathBuf,
    /// Always names these same files: an absolute path, or `ID@COMMIT`.
    pub pinned: String,
}

/// `reference` is a folder, or a Hub id with an optional `@REVISION`.
pub fn find(reference: &str, on_download: impl Fn(Download) + Send + Sync + 'static) -> Result<Model> {
    let path = Path::new(reference);
    if path.is_dir() {
        let folder = path.canonicalize()?;
        return Ok(Model { pinned: folder.to_string_lossy().into_owned(), folder });
    }
    let (id, revision) = luthier_recipe::split_revision(reference);
    let is_name = |part: &str| {
        !part.is_empty()
            && !part.starts_with(['.', '-'])
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    ensure!(
        id.split('/').count() <= 2 && id.split('/').all(is_name),
        "the model `{reference}` is neither a folder nor a Hub id"
    );
    let (folder, commit) = hub::fetch(id, revision.unwrap_or("main"), on_download)?;
    Ok(Model { folder, pinned: format!("{id}@{commit}") })
}
