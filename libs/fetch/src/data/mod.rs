//! Data that is elsewhere: a URL, S3, Azure Blob Storage, Kaggle, or a Hub dataset.

mod bucket;
mod credentials;
mod download;
mod hub;
pub(crate) mod web;

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use luthier_recipe::Place;
use luthier_tables::splits_by_name;
use object_store::{GetOptions, ObjectMeta, ObjectStore};

pub use self::{credentials::Credentials, download::download};
use crate::Network;

/// In one source.
pub const MOST_FILES: usize = 10_000;

pub struct RemoteFile {
    pub name: String,
    /// Empty for a lone file, which may be an archive of several splits.
    pub split: String,
    pub bytes: Option<u64>,
    /// Changes whenever the content does.
    pub version: Option<String>,
    origin: Origin,
}

enum Origin {
    Web(Box<web::Resource>),
    Bucket(Arc<dyn ObjectStore>, ObjectMeta),
}

/// A place's files. For parallel text they are the source and the target.
pub async fn list(place: &Place, credentials: &Credentials, network: &Network) -> Result<Vec<RemoteFile>> {
    let list = async {
        let mut files = Vec::new();
        if let Some(id) = &place.hub {
            files = hub::list(id, place.subset.as_deref(), credentials).await?;
        }
        for address in [&place.from, &place.source, &place.target].into_iter().flatten() {
            let found = match address.split_once("://").map(|(scheme, rest)| (scheme.to_lowercase(), rest)) {
                Some((scheme, _)) if ["http", "https"].contains(&scheme.as_str()) => {
                    vec![web::url(address, credentials, network).await?]
                }
                Some((scheme, rest)) if scheme == "kaggle" => vec![web::kaggle(rest, credentials).await?],
                Some((scheme, rest)) if ["s3", "az"].contains(&scheme.as_str()) => {
                    bucket::list(&scheme, rest, credentials, network).await?
                }
                _ => bail!("expected a URL that starts with https://, s3://, az:// or kaggle://"),
            };
            ensure!(place.target.is_none() || found.len() == 1, "each side of parallel text is one file");
            files.extend(found);
        }
        ensure!(files.len() <= MOST_FILES, "it has more than {MOST_FILES} files; pack them in a zip archive");
        if files.len() > 1 && place.from.is_some() {
            let splits = splits_by_name(&files.iter().map(|file| file.name.as_str()).collect::<Vec<_>>())?;
            files.iter_mut().zip(splits).for_each(|(file, split)| file.split = split);
        }
        Ok(files)
    };
    list.await.map_err(|error| credentials.hide(error)).with_context(|| format!("cannot get {}", describe(place)))
}

/// Without a URL's password and query, which may be secret.
pub fn describe(place: &Place) -> String {
    without_credentials(
        [&place.hub, &place.from, &place.source].into_iter().flatten().next().map_or("", String::as_str),
    )
}

pub fn without_credentials(address: &str) -> String {
    let Some((scheme, rest)) = address.split_once("://") else { return address.into() };
    let rest = rest.split(['?', '#']).next().unwrap_or_default();
    let host_end = rest.find('/').unwrap_or(rest.len());
    format!("{scheme}://{}", &rest[rest[..host_end].rfind('@').map_or(0, |at| at + 1)..])
}

impl RemoteFile {
    /// The content, which goes on from where a connection broke.
    pub async fn open(self, credentials: &Credentials) -> Result<BoxStream<'static, Result<Bytes>>> {
        let (credentials, name) = (credentials.clone(), self.name);
        let explain = move |error| credentials.hide(error).context(format!("cannot download {name}"));
        let chunks = match self.origin {
            Origin::Web(resource) => resource.content(),
            Origin::Bucket(store, object) => {
                let options = GetOptions { if_match: object.e_tag, ..GetOptions::default() };
                let found =
                    store.get_opts(&object.location, options).await.map_err(|error| explain(bucket::explain(error)))?;
                found.into_stream().map_err(bucket::explain).boxed()
            }
        };
        Ok(chunks.map_err(explain).boxed())
    }
}
