//! `luthier publish`

use std::{
    io::{self, Write},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use luthier_api::{ArtifactKind, ArtifactRequest, Dtype, PublicationRequest, Published};
use luthier_fetch::{data::Credentials, is_transient, publish::Repository};
use luthier_protocol::{BadInput, RunFolder, atomic};

use crate::{
    block_on,
    data::sources,
    export::LocalRun,
    output,
    progress::{clear, log},
    remote,
};

#[derive(Args)]
pub struct Arguments {
    /// A run's folder, or any other file or folder; on a server, an experiment's or an artifact's id
    #[arg(value_name = "WHAT")]
    source: PathBuf,
    /// For a run or an experiment: merged, adapter or gguf [default: merged]
    #[arg(long)]
    format: Option<ArtifactKind>,
    /// As for `luthier export`
    #[arg(long, value_parser = output::parse_dtype)]
    dtype: Option<Dtype>,
    /// One of its checkpoints, in place of its finished model
    #[arg(long, value_name = "N")]
    step: Option<u32>,
    /// NAME or ACCOUNT/NAME [default: the token's owner, and the run's name]
    #[arg(long, visible_alias = "repo", value_name = "NAME")]
    repository: Option<String>,
    /// Let anyone see it
    #[arg(long)]
    public: bool,
    /// On a server, the stored secret with the Hub token; here, HF_TOKEN serves
    #[arg(long, value_name = "NAME")]
    secret: Option<String>,
}

pub fn run(arguments: Arguments, json: bool) -> Result<()> {
    let name = arguments.source.to_string_lossy().into_owned();
    let is_remote = |prefix: &str| name.starts_with(prefix) && !arguments.source.exists();
    let (experiment, artifact) = (is_remote("exp_").then(|| name.clone()), is_remote("art_").then(|| name.clone()));
    let is_private = !arguments.public;
    let published = if experiment.is_some() || artifact.is_some() {
        let Arguments { format, dtype, step, repository, secret, .. } = arguments;
        let secret = secret
            .context("give --secret: the server publishes with a token that `luthier secrets set` has stored")
            .bad_input()?;
        block_on(remote::publish(PublicationRequest {
            experiment,
            format,
            dtype,
            step,
            artifact,
            repository,
            private: Some(is_private),
            secret,
        }))?
    } else {
        publish_here(&arguments)?
    };
    clear();
    if published.private && !is_private {
        log("note: the repository was private already, and stays so");
    }
    let line = format!("Published {} ({})", published.url, if published.private { "private" } else { "public" });
    Ok(writeln!(io::stdout(), "{}", if json { serde_json::to_string(&published)? } else { line })?)
}

fn publish_here(
    Arguments { source, format, dtype, step, repository, public, secret }: &Arguments,
) -> Result<Published> {
    let kind = PublicationRequest::kind_of(*format).map_err(|error| anyhow!("--{error}")).bad_input()?;
    let open = || {
        ensure!(source.exists(), "there is no {}", source.display());
        ensure!(secret.is_none(), "--secret is for what is on a server; here, HF_TOKEN serves");
        let run = LocalRun::is_at(source).then(|| LocalRun::open(source, *step)).transpose()?;
        ensure!(
            run.is_some() || (*format, *dtype, *step) == (None, None, None),
            "--format, --dtype and --step are for a run"
        );
        Ok(run)
    };
    let (run, whole) = (open().bad_input()?, source.canonicalize().unwrap_or_default());
    let own_name = if whole.is_dir() { whole.file_name() } else { source.file_stem() }
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    let (name, blame) = (run.as_ref().map_or(&own_name, |run| &run.name), |error| {
        if is_transient(&error) { Err(error) } else { Err(error).bad_input() }
    });
    let (runtime, credentials) =
        (tokio::runtime::Builder::new_current_thread().enable_all().build()?, Credentials::of_user());
    let repository = match runtime.block_on(Repository::choose(credentials, repository.as_deref(), name, !public)) {
        Ok(repository) => repository,
        Err(error) => return blame(error),
    };

    let scratch = sources::cache()?.scratch(&luthier_api::new_token())?;
    if let Some(run) = &run {
        let export = run.prepare(ArtifactRequest { dtype: *dtype, ..ArtifactRequest::new(kind) }, true)?;
        export(scratch.folder(), output::stoppable_meter()?)?.iter().for_each(|note| log(&format!("note: {note}")));
    }
    let (folder, kind) =
        if run.is_some() { (scratch.folder(), kind) } else { (source.as_path(), ArtifactKind::Upload) };
    let (meter, interrupted) = (output::stoppable_meter()?, async {
        while !output::is_interrupted() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    });
    let published = runtime.block_on(async {
        tokio::select! {
            published = luthier_exports::publish(&repository, folder, kind, meter) => published.or_else(blame),
            () = interrupted => Err(anyhow!("stopped on request; the same command goes on")),
        }
    })?;
    if let Some(run) = run.filter(|_| published.usage.is_some()) {
        atomic::write_json(&run.folder.path().join(RunFolder::PUBLICATION), &published)?;
    }
    Ok(published)
}
