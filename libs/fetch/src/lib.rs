//! Finds a model: in a folder, in the standard Hugging Face cache, or on the Hub.

mod cache;
mod hub;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

pub use cache::{Cache, Held, Source};
pub use hub::{Download, is_transient};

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
    from_hub(reference, None, on_download)
}

/// Without `access`, the user's own cache and token serve.
fn from_hub(
    reference: &str,
    access: Option<hub::Access>,
    on_download: impl Fn(Download) + Send + Sync + 'static,
) -> Result<Model> {
    let (id, revision) = hub_id(reference)?;
    let (folder, commit) = hub::fetch(id, revision, access, on_download)?;
    Ok(Model { folder, pinned: format!("{id}@{commit}") })
}

/// A Hub reference's id and revision.
fn hub_id(reference: &str) -> Result<(&str, &str)> {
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
    let revision = revision.unwrap_or("main");
    ensure!(revision.split('/').all(|part| !part.is_empty() && part != ".."), "`{revision}` is not a revision");
    Ok((id, revision))
}
