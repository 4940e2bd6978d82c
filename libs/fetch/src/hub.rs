//! Downloads from the Hub into the cache that Transformers also uses. `hf-hub` reads HF_ENDPOINT, HF_TOKEN and HF_HOME.

use std::{
    collections::BTreeSet,
    env, fs, io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use hf_hub::{
    HFClient, HFError, HFRepository, RepoTypeModel,
    progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler},
};
use luthier_arch::{ModelConfig, read_json};
use luthier_protocol::model_files::{self, CARD, SENTENCEPIECE, SETTINGS, TOKENIZER, WEIGHTS, index_of};
use serde_json::Value;
use tokio::time::timeout;

use crate::Need;

const CONFIG: &str = "config.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";
const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// How long the Hub may take to name a revision's commit, with and without a cached copy to fall back on.
const PATIENCE_WITH_CACHE: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(60);
const STALL: Duration = Duration::from_secs(300);

pub struct Download {
    pub file: String,
    pub bytes: u64,
    pub total_bytes: u64,
}

/// Where a server keeps models, and the only token that it may use for them.
pub struct Access {
    pub cache: PathBuf,
    pub token: Option<String>,
}

impl Access {
    /// Where a commit's files lie within the cache `root`.
    pub fn snapshot(root: &Path, id: &str, commit: &str) -> PathBuf {
        cache_entry(root, id).join("snapshots").join(commit)
    }
}

/// The folder within a cache that holds every revision of a model.
fn cache_entry(root: &Path, id: &str) -> PathBuf {
    root.join(format!("models--{}", id.replace('/', "--")))
}

/// Without `access`, the user's own cache and token serve.
fn repository(id: &str, access: Option<Access>) -> Result<HFRepository<RepoTypeModel>> {
    // Given no token, the client would use the machine's own. One that fits in no header is never sent.
    let client = access.into_iter().fold(HFClient::builder(), |client, Access { cache, token }| {
        client.cache_dir(cache).token(token.unwrap_or("\n".into()))
    });
    let (owner, name) = hf_hub::split_id(id);
    Ok(client.build()?.model(owner, name))
}

/// A revision's commit, and its files.
async fn list(
    repository: &HFRepository<RepoTypeModel>,
    revision: &str,
    patience: Duration,
) -> Result<(String, BTreeSet<String>)> {
    ensure!(!is_offline(), "it is not held here, and HF_HUB_OFFLINE is set");
    let info = timeout(patience, repository.info().revision(revision.to_owned()).send()).await;
    let info = info.map_err(|_| timed_out(format!("the Hub did not answer within {patience:?}")))?.map_err(explain)?;
    let commit = info.sha.filter(|sha| is_commit(sha)).context("the Hub named no commit")?;
    Ok((commit, info.siblings.into_iter().flatten().map(|file| file.rfilename).collect()))
}

/// For a server, whose caller is waiting.
pub async fn commit_of(id: &str, revision: &str, token: Option<String>) -> Result<String> {
    let listed = list(&repository(id, Some(Access { cache: env::temp_dir(), token }))?, revision, PATIENCE / 4).await;
    Ok(listed.with_context(|| format!("cannot get the model `{id}`"))?.0)
}

/// For a server: fills [`Access::snapshot`] with the files that it lacks.
pub async fn fetch_commit(
    id: &str,
    commit: &str,
    access: Access,
    need: Need,
    on_download: impl Fn(Download) + Send + Sync + 'static,
) -> Result<()> {
    let (folder, repository) = (Access::snapshot(&access.cache, id, commit), repository(id, Some(access))?);
    let fetch = async {
        let (_, listed) = list(&repository, commit, PATIENCE).await?;
        Source { repository, commit, folder: &folder, on_download: Arc::new(on_download) }
            .download_model(&listed, need)
            .await
    };
    fetch.await.with_context(|| format!("cannot get the model `{id}`"))
}

/// The snapshot's folder and its commit.
pub fn fetch(
    id: &str,
    revision: &str,
    need: Need,
    on_download: impl Fn(Download) + Send + Sync + 'static,
) -> Result<(PathBuf, String)> {
    let root = hf_hub::resolve_cache_dir();
    let cache = cache_entry(&root, id);
    let reference = cache.join("refs").join(revision);
    let snapshot = |commit: &str| (Access::snapshot(&root, id, commit), commit.to_owned());
    let known_commit =
        if is_commit(revision) { Some(revision.to_owned()) } else { fs::read_to_string(&reference).ok() };
    let cached = known_commit.map(|commit| snapshot(commit.trim())).filter(|(folder, _)| is_whole(folder, need));
    if is_offline() || (is_commit(revision) && cached.is_some()) {
        return cached.with_context(|| format!("the model `{id}` is not in the cache, and HF_HUB_OFFLINE is set"));
    }

    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(async {
        let (repository, patience) =
            (repository(id, None)?, if cached.is_some() { PATIENCE_WITH_CACHE } else { PATIENCE });
        let ((folder, commit), listed) = match list(&repository, revision, patience).await {
            Ok((commit, listed)) => (snapshot(&commit), listed),
            Err(error) => return cached.ok_or(error),
        };
        Source { repository, commit: &commit, folder: &folder, on_download: Arc::new(on_download) }
            .download_model(&listed, need)
            .await?;
        if !is_commit(revision) && fs::read_to_string(&reference).ok().as_ref() != Some(&commit) {
            fs::create_dir_all(reference.parent().unwrap_or(&cache)).and_then(|()| fs::write(&reference, &commit))?;
        }
        Ok((folder, commit))
    });
    // A name lookup that hangs must not hold up a run from the cache.
    runtime.shutdown_background();
    result.with_context(|| format!("cannot get the model `{id}`"))
}

struct Source<'a> {
    repository: HFRepository<RepoTypeModel>,
    commit: &'a str,
    folder: &'a Path,
    on_download: Arc<dyn Fn(Download) + Send + Sync>,
}

impl Source<'_> {
    /// The config comes first, so that an unsupported model is refused before its weights arrive. The weights come
    /// last, so that a snapshot that has them is whole.
    async fn download_model(&self, listed: &BTreeSet<String>, need: Need) -> Result<()> {
        let (folder, with_weights, weights) =
            (self.folder, need == Need::Weights, weights_file(|name| listed.contains(name)));
        if listed.contains(ADAPTER_CONFIG) && weights.is_none() {
            ensure!(listed.contains(ADAPTER_WEIGHTS), "it has no {ADAPTER_WEIGHTS}, and other formats are not read");
            let files = model_files::of_format()
                .chain(["luthier.json", ADAPTER_CONFIG])
                .chain(with_weights.then_some(ADAPTER_WEIGHTS));
            for file in files.filter(|file| listed.contains(*file)) {
                self.download(file).await?;
            }
            return Ok(());
        }
        ensure!(
            need == Need::Tokenizer || listed.contains(CONFIG),
            "it has no {CONFIG}, so it is not a Transformers model"
        );
        if listed.contains(CONFIG) {
            self.download(CONFIG).await?;
        }
        let has_encoder =
            need > Need::Tokenizer && ModelConfig::parse(&read_json(&folder.join(CONFIG))?)?.encoder.is_some();
        ensure!(
            listed.contains(TOKENIZER) || (has_encoder && SENTENCEPIECE.iter().any(|file| listed.contains(*file))),
            "it has no {TOKENIZER}"
        );
        ensure!(
            !with_weights || weights.is_some(),
            "it has no {}, and other formats are not read",
            WEIGHTS.join(" or ")
        );
        if need > Need::Tokenizer && listed.contains(CARD) {
            // It is read only for the licence that it names.
            let _ = self.download(CARD).await;
        }
        let is_used = |file: &str| has_encoder || file == TOKENIZER || SETTINGS.contains(&file);
        for file in model_files::of_format().filter(|file| listed.contains(*file) && is_used(file)) {
            self.download(file).await?;
        }
        let Some(weights) = weights.filter(|_| with_weights) else { return Ok(()) };
        self.download(&weights).await?;
        for shard in shards(folder)? {
            self.download(&shard).await?;
        }
        Ok(())
    }

    async fn download(&self, file: &str) -> Result<()> {
        if self.folder.join(file).exists() {
            return Ok(());
        }
        let watch = Arc::new(Watch {
            file: file.into(),
            on_download: self.on_download.clone(),
            total_bytes: 0.into(),
            events: 0.into(),
        });
        let request = self
            .repository
            .download_file()
            .filename(file)
            .revision(self.commit)
            .progress(Progress::from(watch.clone()));
        let mut download = std::pin::pin!(request.send());
        loop {
            let events = watch.events.load(Relaxed);
            match timeout(STALL, &mut download).await {
                Ok(result) => return result.map(drop).map_err(explain).with_context(|| format!("downloading {file}")),
                Err(_) => {
                    ensure!(watch.events.load(Relaxed) > events, timed_out(format!("the download of {file} stalled")))
                }
            }
        }
    }
}

struct Watch {
    file: String,
    on_download: Arc<dyn Fn(Download) + Send + Sync>,
    total_bytes: AtomicU64,
    events: AtomicU64,
}

impl ProgressHandler for Watch {
    fn on_progress(&self, event: &ProgressEvent) {
        self.events.fetch_add(1, Relaxed);
        let bytes = match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                return self.total_bytes.store(*total_bytes, Relaxed);
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().map(|file| file.bytes_completed).sum()
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => *bytes_completed,
            _ => return,
        };
        (self.on_download)(Download { file: self.file.clone(), bytes, total_bytes: self.total_bytes.load(Relaxed) });
    }
}

/// The file that has a model's weights, or lists its shards.
fn weights_file(is_there: impl Fn(&str) -> bool) -> Option<String> {
    WEIGHTS.into_iter().flat_map(|name| [name.into(), index_of(name)]).find(|name| is_there(name))
}

/// The weight files that the snapshot's index names, unless it has one file for all.
fn shards(folder: &Path) -> Result<BTreeSet<String>> {
    let file = weights_file(|name| folder.join(name).exists()).context("it has no weights")?;
    if !file.ends_with(".json") {
        return Ok(BTreeSet::new());
    }
    let index: Value = read_json(&folder.join(&file))?;
    let names = index["weight_map"].as_object().with_context(|| format!("{file} has no weight_map"))?.values();
    let plain_name = |name: &Value| name.as_str().filter(|name| !name.contains('/')).map(str::to_owned);
    names
        .map(|name| plain_name(name).with_context(|| format!("{file} names a shard outside the model: {name}")))
        .collect()
}

fn is_whole(folder: &Path, need: Need) -> bool {
    let with_weights = need == Need::Weights;
    let has = |file: &str| folder.join(file).exists();
    let has_weights = || shards(folder).is_ok_and(|shards| shards.iter().all(|shard| has(shard)));
    ((has(CONFIG) || need == Need::Tokenizer)
        && model_files::has_vocabulary(folder)
        && (!with_weights || has_weights()))
        || (has(ADAPTER_CONFIG) && (!with_weights || has(ADAPTER_WEIGHTS)))
}

fn is_commit(revision: &str) -> bool {
    [40, 64].contains(&revision.len()) && revision.chars().all(|c| c.is_ascii_hexdigit())
}

pub fn is_on(variable: &str) -> bool {
    env::var(variable).is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE")
}

fn timed_out(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, message)
}

/// Whether a later try may succeed.
pub fn is_transient(error: &anyhow::Error) -> bool {
    match error.downcast_ref::<HFError>() {
        Some(HFError::RevisionNotFound { .. } | HFError::EntryNotFound { .. } | HFError::InvalidParameter(_)) => false,
        other => other.is_some() || error.is::<io::Error>(),
    }
}

fn explain(error: HFError) -> anyhow::Error {
    match error {
        // The Hub answers alike for a model that is absent and one that is private.
        HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            anyhow!(
                "there is no such folder, and the Hub does not offer it; check the name and revision, or, if it is private or gated, give a token (HF_TOKEN; on the platform, a secret) ({error})"
            )
        }
        other => other.into(),
    }
}
