//! Sources as files on this machine.

use std::{env, path::PathBuf};

use anyhow::{Context, Result, bail};
use luthier_protocol::{Cache, Held, launch::tools_folder};
use luthier_recipe::{Data, Place, Reading};
use luthier_tables::{DataFile, Input, Inputs, arrange, gather};

use super::Source;
use crate::progress::{download_display, log};

pub struct Found {
    pub files: Vec<DataFile>,
    /// Keeps downloads in the cache.
    pub held: Option<Held>,
}

/// The user's own, for downloaded data and for tokens.
pub fn cache() -> Result<Cache> {
    let root = env::var_os("LUTHIER_CACHE_DIR").map(PathBuf::from).or_else(|| Some(tools_folder()?.join("cache")));
    let budget = env::var("LUTHIER_CACHE_GIB").map_or(Ok(50.0), |text| text.parse()).context("LUTHIER_CACHE_GIB")?;
    root.context("there is no home folder")
        .and_then(|root| Cache::open(&root, budget))
        .context("set LUTHIER_CACHE_DIR to a folder for Luthier's cache")
}

/// With `is_validation` given, splits that the place does not stand for may be left out.
fn find(place: &Place, is_validation: Option<bool>) -> Result<Found> {
    if let Some(id) = place.dataset_id() {
        bail!(
            "{id} is on a server; use `luthier submit` or `luthier datasets`, or download it and name its files, as in `--set data.train=FILE`"
        );
    } else if place.is_path() {
        return Ok(Found { files: arrange(gather(place)?)?, held: None });
    }
    let cache = cache()?;
    let (files, held, failure) = luthier_fetch::data::download(place, is_validation, &cache, download_display())?;
    failure.inspect(|error| log(&format!("warning: {error:#}; using the copy from before")));
    cache.trim()?;
    Ok(Found { files: arrange(files)?, held: Some(held) })
}

pub fn find_input(place: &Place, reading: &Reading, is_validation: bool) -> Result<(Input, Option<Held>)> {
    let Found { files, held } = find(place, Some(is_validation))?;
    let mut others: Vec<_> = files
        .iter()
        .filter(|file| file.split == "other" && place.split.is_none())
        .map(|file| file.content.name.clone())
        .collect();
    others.truncate(5);
    if !others.is_empty() {
        log(&format!(
            "warning: some files are in no split, and are not read: see {} with --split other",
            others.join(", ")
        ));
    }
    Ok((Input::new(files, place, reading, is_validation)?, held))
}

pub fn find_inputs(data: &Data) -> Result<(Inputs, Vec<Held>)> {
    let (mut inputs, mut all_held) = (Inputs::default(), Vec::new());
    for (key, place) in data.places() {
        let (input, held) = find_input(&place, &data.reading, key != "data.train").context(key)?;
        inputs.push(key, input);
        all_held.extend(held);
    }
    Ok((inputs, all_held))
}

impl Source {
    pub fn one_split(&self) -> Result<(Input, Option<Held>)> {
        find_input(&self.place.place()?, &self.reading.reading()?, false)
    }

    /// Unless one is asked for.
    pub fn all_splits(&self) -> Result<Found> {
        let (place, reading) = (self.place.place()?, self.reading.reading()?);
        if place.split.is_some() {
            return self.one_split().map(|(input, held)| Found { files: input.files, held });
        }
        let mut found = find(&place, None)?;
        found.files.iter_mut().for_each(|file| file.reading = reading.clone());
        Ok(found)
    }
}
