//! A Hub dataset's own files, at one commit: as its card lays them out, or else by their names.

use anyhow::{Context, Result, ensure};
use globset::GlobBuilder;
use luthier_tables::{is_data, splits_by_name};
use reqwest::Url;
use serde_json::Value;

use super::{
    Credentials, Origin, RemoteFile,
    web::{Resource, endpoint, send},
};
use crate::{Network, hub_id};

/// The Hub lists a thousand files on a page.
const MOST_PAGES: usize = 200;

pub async fn list(reference: &str, subset: Option<&str>, credentials: &Credentials) -> Result<Vec<RemoteFile>> {
    let (id, revision) = hub_id(reference).ok().context("expected a Hub dataset's id, as in OWNER/NAME")?;
    let http = Network::unguarded().downloads();
    let get = |url: Url| {
        credentials.get("HF_TOKEN").into_iter().fold(http.get(url), |request, token| request.bearer_auth(token))
    };
    let url = |before: &[&str], after: &[&str]| {
        endpoint(
            "HF_ENDPOINT",
            "https://huggingface.co",
            before.iter().copied().chain(id.split('/')).chain(after.iter().copied()),
        )
    };
    let info: Value = send(&get(url(&["api", "datasets"], &["revision", revision])?)).await?.json().await?;
    let commit = info["sha"].as_str().context("the Hub named no commit")?;

    let (mut page, mut paths) = (url(&["api", "datasets"], &["tree", commit])?, Vec::new());
    page.set_query(Some("recursive=true"));
    for number in 1.. {
        let response = send(&get(page.clone())).await?;
        let links = response.headers().get("link").and_then(|links| links.to_str().ok()).unwrap_or_default();
        let next = links
            .split(',')
            .find(|link| link.contains("rel=\"next\""))
            .and_then(|link| page.join(link.split(['<', '>']).nth(1)?).ok());
        let entries: Vec<Value> = response.json().await?;
        let files = entries.iter().filter(|entry| entry["type"] == "file");
        paths.extend(files.filter_map(|entry| Some((entry["path"].as_str()?.to_owned(), entry["size"].as_u64()))));
        let Some(next) = next else { break };
        ensure!(number < MOST_PAGES, "it has more than {MOST_PAGES} pages of files");
        // A mirror may pass on the Hub's own address, where the token must not go.
        page.set_query(next.query());
    }
    paths.sort();

    let names: Vec<_> = paths.iter().map(|(path, _)| path.as_str()).collect();
    let chosen = match info["cardData"]["configs"].as_array() {
        Some(configs) => by_card(choose_subset(configs, subset)?, &names)?,
        None => by_names(&names, subset.filter(|subset| *subset != "default"))?,
    };
    ensure!(
        !chosen.is_empty(),
        "it has no data files; if a script makes it, try its converted copy, `{id}@refs/convert/parquet`"
    );
    let file = |(index, split): (usize, String)| {
        let (name, bytes) = paths[index].clone();
        let address = url(&["datasets"], &["resolve", commit].into_iter().chain(name.split('/')).collect::<Vec<_>>())?;
        Ok(RemoteFile {
            name,
            split,
            bytes,
            version: Some(commit.into()),
            origin: Origin::Web(Resource::new(get(address)).into()),
        })
    };
    chosen.into_iter().map(file).collect()
}

fn choose_subset<'a>(configs: &'a [Value], subset: Option<&str>) -> Result<&'a Value> {
    let is_chosen = |config: &&Value| match subset {
        Some(subset) => config["config_name"] == subset,
        None => configs.len() == 1 || config["default"] == true || config["config_name"] == "default",
    };
    let names: Vec<_> = configs.iter().filter_map(|config| config["config_name"].as_str()).take(50).collect();
    configs.iter().find(is_chosen).with_context(|| format!("set `subset` to one of {}", names.join(", ")))
}

/// The place and split of each file of a subset.
fn by_card(config: &Value, names: &[&str]) -> Result<Vec<(usize, String)>> {
    let folder = config["data_dir"].as_str().map(|folder| folder.trim_matches('/'));
    let each = |value: &Value| value.as_array().cloned().unwrap_or_else(|| vec![value.clone()]);
    if config["data_files"].is_null() {
        return by_names(names, folder);
    }
    let mut chosen = Vec::new();
    for entry in each(&config["data_files"]) {
        for pattern in each(entry.get("path").unwrap_or(&entry)).iter().filter_map(Value::as_str) {
            let pattern =
                [folder, Some(pattern.trim_start_matches("./"))].into_iter().flatten().collect::<Vec<_>>().join("/");
            let glob = GlobBuilder::new(&pattern).literal_separator(true).build()?.compile_matcher();
            let matches = (0..names.len())
                .filter(|&index| glob.is_match(names[index]) && (is_data(names[index]) || names[index] == pattern));
            chosen.extend(matches.map(|index| (index, entry["split"].as_str().unwrap_or("train").to_owned())));
        }
    }
    Ok(chosen)
}

fn by_names(names: &[&str], folder: Option<&str>) -> Result<Vec<(usize, String)>> {
    let within = |index: usize| {
        let name = folder.map_or(Some(names[index]), |folder| names[index].strip_prefix(folder)?.strip_prefix('/'))?;
        is_data(name).then_some((index, name))
    };
    let (indices, names): (Vec<_>, Vec<_>) = (0..names.len()).filter_map(within).unzip();
    ensure!(folder.is_none() || !names.is_empty(), "it has no such subset");
    Ok(indices.into_iter().zip(splits_by_name(&names)?).collect())
}
