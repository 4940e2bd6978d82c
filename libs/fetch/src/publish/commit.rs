//! The one commit: small files within it, large ones by their hashes, and none that the repository has already.

use std::fs;

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use luthier_protocol::{Meter, model_files};
use reqwest::Method;
use serde_json::{Value, json};
use sha2::Digest;

use super::{File, Repository, api::json_of, is_whole_model, transfer::uses_xet};

const MOST_INLINE_BYTES: u64 = 256 << 20;
pub const BATCH: usize = 256;

/// How the Hub wants a file.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Inline,
    Lfs,
    /// In a repository that knows files by their Xet hashes alone.
    Xet,
}

impl Repository {
    /// A commit whose answer was lost may have landed, so each try begins by asking what is still to do.
    pub(super) async fn commit(&self, files: &[File], is_model: bool, meter: &Meter) -> Result<String> {
        let mut tries = 0;
        loop {
            let changed = self.changed(files).await?;
            let of = |mode: Mode| changed.iter().filter(move |(_, own)| *own == mode).map(|(file, _)| *file);
            ensure!(
                of(Mode::Inline).map(|file| file.bytes).sum::<u64>() <= MOST_INLINE_BYTES,
                "the Hub asks for too much within the commit itself"
            );
            meter.begin("uploading", of(Mode::Lfs).chain(of(Mode::Xet)).map(|file| file.bytes).sum());
            self.send_by_lfs(&of(Mode::Lfs).collect::<Vec<_>>(), meter).await?;
            let mut lines = Vec::new();
            for (file, mode) in &changed {
                let large = |algo, oid: &str| {
                    ("lfsFile", json!({"path": file.name, "algo": algo, "oid": oid, "size": file.bytes}))
                };
                lines.push(match mode {
                    Mode::Inline => ("file", json!({"path": file.name, "encoding": "base64", "content": BASE64_STANDARD.encode(fs::read(&file.path)?)})),
                    Mode::Lfs => large("sha256", &file.sha256),
                    Mode::Xet => large("xet", &self.send_by_xet(file, meter).await?),
                });
            }
            // The repository may have been made public meanwhile.
            let state = self.state().await?;
            let present =
                state["siblings"].as_array().into_iter().flatten().filter_map(|file| file["rfilename"].as_str());
            lines.extend(
                present
                    .filter(|name| is_model && is_superseded(name, files))
                    .map(|name| ("deletedFile", json!({"path": name}))),
            );
            if lines.is_empty() {
                return Ok(state["sha"].as_str().context("the Hub named no commit")?.into());
            }
            meter.advance(0)?;
            let lines =
                [("header", json!({"summary": "Publish with Luthier", "description": ""}))].into_iter().chain(lines);
            let body: String = lines.map(|(key, value)| format!("{}\n", json!({"key": key, "value": value}))).collect();
            let request = self.api.request(Method::POST, self.api.url(&self.path(&["commit", "main"]))?)?;
            if let Some(response) =
                self.api.try_once(request.header("content-type", "application/x-ndjson").body(body), &mut tries).await?
            {
                return Ok(json_of(response).await?["commitOid"].as_str().context("the Hub named no commit")?.into());
            }
        }
    }

    async fn changed<'a>(&self, files: &'a [File]) -> Result<Vec<(&'a File, Mode)>> {
        let mut changed = Vec::new();
        for batch in files.chunks(BATCH) {
            let described = |file: &File| json!({"path": file.name, "size": file.bytes, "sample": BASE64_STANDARD.encode(&file.sample)});
            let body =
                json!({"files": batch.iter().map(described).collect::<Vec<_>>(), "supportsXetUploadMode": uses_xet()});
            let reply = self.api.call(Method::POST, &self.path(&["preupload", "main"]), Some(&body)).await?;
            for file in batch {
                let answer = reply["files"].as_array().into_iter().flatten().find(|answer| answer["path"] == file.name);
                let answer = answer.with_context(|| format!("the Hub said nothing of {}", file.name))?;
                ensure!(answer["shouldIgnore"] != true, "its .gitignore leaves out {}", file.name);
                let mode = match answer["uploadMode"].as_str() {
                    _ if file.bytes == 0 => Mode::Inline,
                    Some("regular") => Mode::Inline,
                    Some("lfs") => Mode::Lfs,
                    Some("xet") if uses_xet() => Mode::Xet,
                    Some("xet") => bail!("it takes large files by Xet alone, and HF_HUB_DISABLE_XET is set"),
                    _ => bail!("the Hub wants {} as {}, which is not supported", file.name, answer["uploadMode"]),
                };
                changed.extend((!is_same(file, mode, &answer["oid"])?).then_some((file, mode)));
            }
        }
        Ok(changed)
    }
}

/// A small file is known by Git's hash of it.
fn is_same(file: &File, mode: Mode, known: &Value) -> Result<bool> {
    let (Some(known), Mode::Inline, ..=MOST_INLINE_BYTES) = (known.as_str(), mode, file.bytes) else {
        return Ok(*known == file.sha256);
    };
    let blob = [format!("blob {}\0", file.bytes).into(), fs::read(&file.path)?].concat();
    Ok(known == hex::encode(sha1::Sha1::digest(&blob)) || known == hex::encode(sha2::Sha256::digest(&blob)))
}

/// What an earlier model left, and a loader would mix with the new one.
fn is_superseded(name: &str, files: &[File]) -> bool {
    let is_loaded = is_whole_model(name)
        || model_files::of_format().chain(["added_tokens.json", "merges.txt"]).any(|own| own == name);
    is_loaded && files.iter().all(|file| file.name != name)
}
