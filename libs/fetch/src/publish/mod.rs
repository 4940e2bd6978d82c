//! Publishes a folder to the Hub in one commit. Done again after any failure, it sends only what the Hub lacks.

mod api;
mod commit;
mod transfer;

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use luthier_protocol::{Meter, RunFolder, model_files};
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use self::api::{Api, Refusal};
use crate::data::Credentials;

const MOST_FILES: usize = 10_000;

pub struct Repository {
    api: Api,
    pub id: String,
    wants_private: bool,
    /// Where Xet remembers what it has sent; its usual place when absent.
    pub xet_cache: Option<PathBuf>,
}

pub struct Commit {
    pub url: String,
    pub id: String,
    pub private: bool,
}

struct File {
    name: String,
    path: PathBuf,
    bytes: u64,
    sha256: String,
    sample: Vec<u8>,
}

/// Any name as a repository's.
pub fn safe_name(name: &str) -> String {
    let ascii = deunicode::deunicode(name);
    let words = ascii.split(|c: char| !c.is_ascii_alphanumeric() && !"_.".contains(c));
    let words = words.map(|word| word.split('.').filter(|part| !part.is_empty()).collect::<Vec<_>>().join("."));
    let joined = format!("{:.96}", words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-"));
    match joined.trim_end_matches(['-', '.']) {
        "" => "model".into(),
        name => [".git", ".ipynb"]
            .iter()
            .find_map(|end| Some(format!("{}-{}", name.strip_suffix(end)?, &end[1..])))
            .unwrap_or(name.into()),
    }
}

/// `NAME` or `ACCOUNT/NAME`.
pub fn check_name(repository: &str) -> Result<()> {
    let is_fit = repository.split('/').count() <= 2 && repository.split('/').all(|part| safe_name(part) == part);
    ensure!(
        is_fit,
        "`{repository:.200}` is not a repository's name: expected NAME or ACCOUNT/NAME, each of up to 96 letters, digits, `_`, and single `-` or `.` between those"
    );
    Ok(())
}

impl Repository {
    /// Settles the name, and refuses at once what could not be published there. Nothing is created yet.
    pub async fn choose(
        credentials: Credentials,
        given: Option<&str>,
        usual_name: &str,
        private: bool,
    ) -> Result<Self> {
        let (api, mut id) = (Api::new(credentials)?, given.map_or_else(|| safe_name(usual_name), Into::into));
        check_name(&id)?;
        let owner = api
            .call(Method::GET, &["api", "whoami-v2"], None)
            .await
            .context("the Hub does not say whose the token is")?;
        ensure!(
            owner["auth"]["accessToken"]["role"] != "read",
            "the token may only read; publishing needs one that may write"
        );
        if !id.contains('/') {
            id = format!("{}/{id}", owner["name"].as_str().context("the Hub names no owner of the token")?);
        }
        let repository = Self { api, id, wants_private: private, xet_cache: None };
        match repository.state().await {
            Err(error) if !Refusal::is(&error, &[StatusCode::NOT_FOUND, StatusCode::UNAUTHORIZED]) => Err(error),
            _ => Ok(repository),
        }
    }

    fn path<'a>(&'a self, rest: &[&'a str]) -> Vec<&'a str> {
        ["api", "models"].into_iter().chain(self.id.split('/')).chain(rest.iter().copied()).collect()
    }

    /// Fails if it is public, and should not be.
    async fn state(&self) -> Result<Value> {
        let state = self.api.call(Method::GET, &self.path(&[]), None).await?;
        ensure!(
            state["private"] == true || !self.wants_private,
            "{} exists and is public; choose another repository, or publish publicly",
            self.id
        );
        Ok(state)
    }

    async fn create(&self) -> Result<Value> {
        let ((owner, name), private) = (self.id.split_once('/').unwrap_or_default(), self.wants_private);
        let body = json!({"name": name, "organization": owner, "type": "model", "private": private, "visibility": if private { "private" } else { "public" }});
        match self.api.call(Method::POST, &["api", "repos", "create"], Some(&body)).await {
            // A token may be allowed to write to a repository, and not to create one.
            Err(refused)
                if Refusal::is(
                    &refused,
                    &[StatusCode::UNAUTHORIZED, StatusCode::PAYMENT_REQUIRED, StatusCode::FORBIDDEN],
                ) =>
            {
                self.state().await.map_err(|error| if error.is::<Refusal>() { refused } else { error })
            }
            Err(error) if !Refusal::is(&error, &[StatusCode::CONFLICT]) => Err(error),
            _ => self.state().await,
        }
    }

    /// Every file of `folder` but the hidden ones. With `is_model`, they are all of a model, and take any other's place.
    pub async fn publish(&self, folder: &Path, is_model: bool, meter: &Arc<Meter>) -> Result<Commit> {
        let publish = async {
            let (source, counter) = (folder.to_owned(), meter.clone());
            let files = tokio::task::spawn_blocking(move || read_files(&source, &counter)).await??;
            if let Some(card) = files.iter().find(|file| file.name == model_files::CARD) {
                let body = json!({"content": fs::read_to_string(&card.path)?, "repoType": "model"});
                self.api.call(Method::POST, &["api", "validate-yaml"], Some(&body)).await.context("its README.md")?;
            }
            let state = self.create().await?;
            let present =
                state["siblings"].as_array().into_iter().flatten().filter_map(|file| file["rfilename"].as_str());
            ensure_compatible(&files, present)?;
            let id = self.commit(&files, is_model, meter).await?;
            Ok(Commit {
                url: self.api.url(&self.id.split('/').collect::<Vec<_>>())?.into(),
                id,
                private: state["private"] == true,
            })
        };
        publish.await.map_err(|error: anyhow::Error| {
            self.api.credentials.hide(error.context(format!("cannot publish to {}", self.id)))
        })
    }
}

fn is_adapter(name: &str) -> bool {
    name == "adapter_config.json"
}

fn is_whole_model(name: &str) -> bool {
    let whole = name.strip_suffix(".index.json").unwrap_or(name).replace(|c: char| c.is_ascii_digit(), "0");
    model_files::WEIGHTS.contains(&whole.replace("-00000-of-00000", "").as_str())
}

/// Transformers would put the adapter on top of the model that is beside it.
fn ensure_compatible<'a>(files: &[File], mut present: impl Iterator<Item = &'a str>) -> Result<()> {
    let has = |is_kind: fn(&str) -> bool| files.iter().any(|file| is_kind(&file.name));
    match present.find(|name| (has(is_adapter) && is_whole_model(name)) || (has(is_whole_model) && is_adapter(name))) {
        Some(name) => {
            bail!("it has {name}, and an adapter and a whole model cannot share a repository; choose another")
        }
        None => Ok(()),
    }
}

fn read_files(folder: &Path, meter: &Meter) -> Result<Vec<File>> {
    let is_shown =
        |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().to_string_lossy().starts_with('.');
    let entries =
        WalkDir::new(folder).sort_by_file_name().into_iter().filter_entry(is_shown).collect::<Result<Vec<_>, _>>()?;
    if let Some(run) = entries.iter().find(|entry| entry.file_type().is_dir() && RunFolder::new(entry.path()).is_run())
    {
        bail!(
            "{} is a run, whose checkpoints and rows would go too; publish one run, or an export",
            run.path().display()
        );
    }
    let paths: Vec<_> = entries.into_iter().map(walkdir::DirEntry::into_path).filter(|path| path.is_file()).collect();
    ensure!((1..=MOST_FILES).contains(&paths.len()), "expected 1 to {MOST_FILES} files, and there are {}", paths.len());
    meter.begin("hashing", paths.iter().flat_map(fs::metadata).map(|file| file.len()).sum());
    let read = |path: PathBuf| {
        let (mut hasher, mut sample) = (Sha256::new(), Vec::new());
        fs::File::open(&path)?.take(512).read_to_end(&mut sample)?;
        meter.pass(fs::File::open(&path)?, |bytes| {
            hasher.update(bytes);
            Ok(())
        })?;
        let name = path.strip_prefix(if path == folder { folder.parent().unwrap_or(folder) } else { folder })?;
        let name = name.to_str().with_context(|| format!("the name of {} is not UTF-8", path.display()))?.into();
        Ok(File { name, bytes: path.metadata()?.len(), path, sha256: hex::encode(hasher.finalize()), sample })
    };
    paths.into_iter().map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_becomes_one_that_the_hub_takes() {
        for (name, expected) in [
            ("SmolLM2-135M on tickets.jsonl (clone)", "SmolLM2-135M-on-tickets.jsonl-clone"),
            ("--a--b..c. .d/é.git", "a-b.c-d-e-git"),
            ("?!", "model"),
            (&format!("{} b", "a".repeat(95)), &"a".repeat(95)),
        ] {
            assert_eq!(safe_name(name), expected);
            assert!(check_name(&format!("me/{expected}")).is_ok() && check_name(name).is_err());
        }
    }
}
