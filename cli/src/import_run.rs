//! `luthier import-run`

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use luthier_exports::H2oRun;
use luthier_fetch::Need;
use luthier_protocol::{BadInput, RunFolder};

use crate::{output, progress::download_display};

#[derive(Args)]
pub struct Arguments {
    /// The experiment's folder, with cfg.yaml and checkpoint.pth
    #[arg(value_name = "H2O_DIR")]
    folder: PathBuf,
    /// The run folder to create
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
    /// Where the backbone's config and tokenizer are, if not where cfg.yaml says: a Hub id or a folder
    #[arg(long, value_name = "MODEL")]
    backbone: Option<String>,
}

pub fn run(Arguments { folder, output, backbone }: &Arguments, json: bool) -> Result<()> {
    let h2o = H2oRun::open(folder, backbone.as_deref()).bad_input()?;
    let backbone = luthier_fetch::find(h2o.recipe.model.name().unwrap_or_default(), Need::Config, download_display());
    let backbone = backbone.context("its llm_backbone (if that has moved, give --backbone)").bad_input()?;
    let notes = output::write_folder(output, |aside, meter| {
        h2o.import(&backbone, &RunFolder::new(aside), meter).map(|_| Vec::new()).bad_input()
    })?;
    output::report(output, &notes, json)
}
