//! A run's predictions, log, metrics and recipe, for people and spreadsheets.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, BufWriter, Write},
    path::Path,
};

use anyhow::{Context, Result};
use luthier_protocol::{BadInput, Event, Meter, RunFolder, describe_evaluation};
use luthier_recipe::{Recipe, to_yaml};
use luthier_tables::{Cells, CsvWriter};
use serde_json::{Value, json};

pub const LOG: &str = "log.txt";

/// As YAML for others to read: without the folders that its files were in, or the credentials that an address may have.
pub fn shareable(recipe: &Recipe) -> Result<String> {
    fn shorten(value: &mut Value) {
        match value {
            Value::String(place) => *place = short_place(place),
            Value::Array(places) => places.iter_mut().for_each(shorten),
            Value::Object(keys) => {
                keys.iter_mut()
                    .filter(|(key, _)| ["from", "source", "target", "tokenizer"].contains(&key.as_str()))
                    .for_each(|(_, place)| shorten(place));
            }
            _ => {}
        }
    }
    let mut recipe = json!(recipe);
    ["/model", "/data/train", "/data/validation"]
        .into_iter()
        .for_each(|key| recipe.pointer_mut(key).into_iter().for_each(shorten));
    to_yaml(&recipe)
}

pub fn short_place(place: &str) -> String {
    match place.strip_prefix('/') {
        Some(path) => path.trim_end_matches("/model").rsplit('/').next().unwrap_or(path).into(),
        None => luthier_fetch::data::without_credentials(place),
    }
}

/// A line that a kill cut short, or that a later release wrote, is passed over.
pub fn events(run: &RunFolder) -> impl Iterator<Item = Event> + use<> {
    let lines =
        File::open(run.events()).into_iter().flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    lines.filter_map(|line| serde_json::from_str(&line).ok())
}

fn finish(table: CsvWriter, path: &Path) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    table.finish(&mut file)?;
    Ok(file.flush()?)
}

pub fn write_predictions(run: &RunFolder, folder: &Path, meter: &Meter) -> Result<()> {
    let (source, mut table) = (run.path().join(RunFolder::PREDICTIONS), CsvWriter::new()?);
    let bytes = fs::copy(&source, folder.join(RunFolder::PREDICTIONS))?;
    (bytes > 0).then_some(()).context("it has no predictions, since it has no validation rows").bad_input()?;
    meter.begin("converting", bytes);
    for (index, line) in BufReader::new(File::open(source)?).lines().enumerate() {
        let line = line?;
        let cells = serde_json::from_str::<Cells>(&line)
            .with_context(|| format!("{}, line {}", RunFolder::PREDICTIONS, index + 1));
        table.push(&cells.bad_input()?)?;
        meter.advance(line.len() as u64 + 1)?;
    }
    finish(table, &folder.join("predictions.csv"))
}

/// A log that is in `folder` already stays.
pub fn write_logs(run: &RunFolder, recipe: &Recipe, folder: &Path) -> Result<()> {
    fs::write(folder.join(RunFolder::RECIPE), shareable(recipe)?)?;
    for name in [RunFolder::EVENTS, RunFolder::SUMMARY].into_iter().filter(|name| run.path().join(name).exists()) {
        fs::copy(run.path().join(name), folder.join(name))?;
    }
    let (mut log, mut table, mut row) =
        (File::create_new(folder.join(LOG)).ok().map(BufWriter::new), CsvWriter::new()?, Cells::new());
    for event in events(run) {
        let line = match &event {
            Event::Note { message } => Some(message.clone()),
            Event::Warning { message } => Some(format!("warning: {message}")),
            Event::Evaluated { step, scores, .. } => Some(describe_evaluation(*step, scores)),
            Event::Finished(summary) => summary.error.as_ref().map(|error| format!("error: {error}")),
            _ => event.describe_start().or(event.describe_step()),
        };
        for line in line.into_iter().chain(event.describe_glimpse()) {
            log.iter_mut().try_for_each(|log| writeln!(log, "{line}"))?;
        }
        let (step, points) = event.points();
        if !points.is_empty() {
            if row.get("step").is_some_and(|own| *own != step) {
                table.push(&std::mem::take(&mut row))?;
            }
            row.insert("step".into(), step.into());
            row.extend(points.into_iter().map(|(name, value)| (name, value.into())));
        }
    }
    if !row.is_empty() {
        table.push(&row)?;
    }
    log.iter_mut().try_for_each(Write::flush)?;
    finish(table, &folder.join("metrics.csv"))
}
