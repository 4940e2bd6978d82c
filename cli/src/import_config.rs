//! `luthier import-config`

use std::{
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, Result};
use clap::Args;
use luthier_api::ConfigImport;
use luthier_protocol::BadInput;
use luthier_recipe::{anchor_sources, h2o, read_yaml, to_yaml};

use crate::progress::log;

#[derive(Args)]
pub struct Arguments {
    /// Its paths start at the current folder, as in H2O
    #[arg(value_name = "CFG")]
    config: PathBuf,
}

pub fn run(Arguments { config }: &Arguments, json: bool) -> Result<()> {
    let imported = read_yaml(config).and_then(|config| h2o::import(&config));
    let h2o::Import { mut recipe, mut notes } =
        imported.with_context(|| format!("cannot import {}", config.display())).bad_input()?;
    for key in ["train", "validation"] {
        let source = &mut recipe["data"][key];
        let mut anchored = source.clone();
        anchor_sources(&mut anchored, &std::env::current_dir()?);
        match anchored.as_str().map(|path| std::fs::exists(path).unwrap_or(false)) {
            Some(false) => notes.push(format!("data.{key}: {source} is not here; put the file's place in the recipe")),
            _ => *source = anchored,
        }
    }
    if json {
        return Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&ConfigImport { recipe, notes })?)?);
    }
    notes.iter().for_each(|note| log(&format!("note: {note}")));
    Ok(write!(io::stdout(), "{}", to_yaml(&recipe)?)?)
}
