//! Whole files and run folders, to and from a server.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use luthier_protocol::Meter;
use reqwest::{
    Method, RequestBuilder,
    multipart::{Form, Part},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Client, Experiment, FileQuery, IDEMPOTENCY_KEY, RunFile, SubmitOptions, Transfer};

fn counting(meter: &Arc<Meter>) -> Transfer {
    let meter = meter.clone();
    Arc::new(move |bytes| _ = meter.advance(bytes))
}

impl Client {
    /// Opens the file only when its turn comes, so that thousands need no more handles than one.
    pub fn file_part(path: &Path, name: &str, bytes: u64, on_transfer: &Transfer) -> Part {
        Part::stream_with_length(Self::file_body(path, bytes, on_transfer.clone()), bytes).file_name(name.to_owned())
    }

    /// Posts a form of any one text field and of `files`, each under its name, until the server has it.
    pub async fn upload<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
        text: Option<(&'static str, &str)>,
        files: &[(String, PathBuf)],
        meter: &Arc<Meter>,
    ) -> Result<T> {
        let size = |(_, path): &(String, PathBuf)| {
            Ok(fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?.len())
        };
        let sizes = files.iter().map(size).collect::<Result<Vec<_>>>()?;
        let send = async || {
            meter.begin("uploading", sizes.iter().sum());
            let form = text.iter().fold(Form::new(), |form, (field, text)| form.text(*field, text.to_string()));
            let parts = files
                .iter()
                .zip(&sizes)
                .map(|((name, path), &bytes)| Self::file_part(path, name, bytes, &counting(meter)));
            let request = request.try_clone().context("the request cannot be repeated")?;
            self.exchange(request.multipart(parts.fold(form, |form, part| form.part("file", part)))).await
        };
        self.persist(send).await
    }

    /// A run folder becomes an experiment, once for each `key`.
    pub async fn upload_run(
        &self,
        folder: &Path,
        recipe: &Value,
        options: &SubmitOptions,
        key: &str,
        meter: &Arc<Meter>,
    ) -> Result<Experiment> {
        let request =
            self.request(Method::POST, &["experiments", "import"]).query(options).header(IDEMPOTENCY_KEY, key);
        self.upload(request, Some(("recipe", &recipe.to_string())), &RunFile::paths_in(folder)?, meter).await
    }

    /// From a route that takes a `path`, to that path in `folder`. It appears there whole and checked, or not at all.
    pub async fn download_into(&self, route: &[&str], file: &RunFile, folder: &Path, meter: &Arc<Meter>) -> Result<()> {
        let RunFile { path, bytes, hash } = file;
        ensure!(RunFile::is_inside(path), "the server names a file outside the folder: {path}");
        let (target, request) =
            (folder.join(path), self.request(Method::GET, route).query(&FileQuery { path: path.clone() }));
        fs::create_dir_all(target.parent().unwrap_or(folder))?;
        let aside = tempfile::TempPath::try_from_path(folder.join(format!(".{}", crate::new_token())))?;
        self.download(request, &aside, *bytes, hash, &counting(meter))
            .await
            .with_context(|| format!("cannot fetch {path}"))?;
        Ok(aside.persist(target)?)
    }
}
