//! The options that `luthier data` and `luthier datasets` share.

use anyhow::{Context, Result};
use clap::Args;
use luthier_recipe::{Place, Reading, anchor_sources, part_from_value};
use serde_json::{Map, Value, json};

#[derive(Args, Default)]
pub struct PlaceOptions {
    /// A file, a folder, or a URL: https://, s3://, az:// or kaggle://
    #[arg(required_unless_present = "hub", conflicts_with = "hub")]
    data: Option<String>,
    /// The line-by-line translation of DATA
    #[arg(long, value_name = "FILE", conflicts_with = "hub")]
    target: Option<String>,
    /// A Hub dataset, in place of DATA
    #[arg(long, value_name = "ID")]
    hub: Option<String>,
    /// The Hub dataset's subset
    #[arg(long, requires = "hub", value_name = "NAME")]
    subset: Option<String>,
    /// Only this split
    #[arg(long, value_name = "NAME")]
    split: Option<String>,
}

impl PlaceOptions {
    pub fn named(data: String) -> Self {
        Self { data: Some(data), ..Self::default() }
    }

    /// With absolute paths.
    pub fn place(&self) -> Result<Place> {
        let Self { data, target, hub, subset, split } = self;
        let mut place = json!({if target.is_some() { "source" } else { "from" }: data, "target": target, "hub": hub, "subset": subset, "split": split});
        anchor_sources(&mut place, &std::env::current_dir()?);
        Ok(serde_json::from_value(place)?)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Reading (each is found from the file when absent)")]
pub struct ReadingOptions {
    /// Columns by name or 1-based position, as in prompt=question,answer=2
    #[arg(long, value_delimiter = ',', value_name = "ROLE=COLUMN")]
    columns: Vec<String>,
    /// `text` is one document, and `lines` a row for each line
    #[arg(long, value_parser = ["csv", "json", "text", "lines"])]
    format: Option<String>,
    /// Such as windows-1252
    #[arg(long)]
    encoding: Option<String>,
    /// The character between a CSV's cells, or `tab`
    #[arg(long, value_name = "CHARACTER")]
    delimiter: Option<String>,
    /// The character that quotes a CSV's cells, or `none`
    #[arg(long, value_name = "CHARACTER")]
    quote: Option<String>,
    /// Whether there is a row of column names
    #[arg(long)]
    header: Option<bool>,
    /// The workbook's sheet
    #[arg(long, value_name = "NAME")]
    sheet: Option<String>,
    /// The key or column to translate from
    #[arg(long, value_name = "CODE")]
    source_language: Option<String>,
    /// The key or column to translate into
    #[arg(long, value_name = "CODE")]
    target_language: Option<String>,
    /// Leave out rows that cannot be used, and do not fail
    #[arg(long)]
    pub skip_bad_rows: bool,
}

impl ReadingOptions {
    pub fn reading(&self) -> Result<Reading> {
        let column = |assignment: &String| {
            let (role, column) = assignment.split_once('=').context("--columns: expected ROLE=COLUMN")?;
            Ok((role.trim().into(), column.parse::<u64>().map_or(column.into(), Value::from)))
        };
        let Self {
            columns,
            format,
            encoding,
            delimiter,
            quote,
            header,
            sheet,
            source_language,
            target_language,
            skip_bad_rows,
        } = self;
        let reading = json!({
            "columns": columns.iter().map(column).collect::<Result<Map<_, _>>>()?,
            "format": format, "encoding": encoding, "delimiter": delimiter, "quote": quote, "header": header, "sheet": sheet,
            "source_language": source_language, "target_language": target_language, "bad_rows": skip_bad_rows.then_some("skip"),
        });
        part_from_value(reading, "data")
    }
}

#[derive(Args)]
#[command(next_help_heading = None)]
pub struct RowOptions {
    /// Print what the model would learn from, such as whole conversations, in place of the cells
    #[arg(long)]
    pub assembled: bool,
    /// Only rows with this text in a cell, in any letter case
    #[arg(long, value_name = "TEXT")]
    pub search: Option<String>,
    /// Pass over this many rows
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub offset: usize,
    /// The most rows to print
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
    /// Print CSV, for a spreadsheet; a cell that could run as a formula gets an apostrophe
    #[arg(long)]
    pub csv: bool,
}

#[derive(Args)]
#[command(next_help_heading = None)]
pub struct TokenOptions {
    /// Also measure the first split in this model's tokens
    #[arg(long)]
    pub model: Option<String>,
    /// Count the rows that this limit would cut [default: 2048, or the model's context]
    #[arg(long, requires = "model", value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(4..), value_name = "N")]
    pub max_length: Option<usize>,
}
