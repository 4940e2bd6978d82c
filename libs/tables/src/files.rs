//! Which files hold data, and which split each belongs to.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use luthier_recipe::{Place, Reading};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::{
    listed,
    read::{Kind, archive, extension, nanogpt::META},
};

/// In a folder or an archive.
pub const MAX_FILES: usize = 200_000;
const TRAIN: &str = "train";
/// The split of files that belong to none.
pub const OTHER: &str = "other";
/// What accompanies data, by its name before the extension.
const NOT_DATA: [&str; 7] =
    ["readme", "license", "licence", "dataset_infos", "dataset-metadata", "dataset_dict", "sample_submission"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    /// What messages call it. Its extension says its format.
    pub name: String,
    pub path: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DataFile {
    pub content: Stored,
    /// The other side of parallel text, or the `meta.pkl` of nanoGPT's ids.
    pub target: Option<Stored>,
    /// Empty until [`arrange`] has settled it.
    pub split: String,
    /// Of a zip archive, only the files of this split are read.
    pub inner_split: Option<String>,
    pub reading: Reading,
}

impl DataFile {
    pub fn new(name: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        let content = Stored { name: name.into(), path: path.into() };
        Self { content, target: None, split: String::new(), inner_split: None, reading: Reading::default() }
    }

    pub fn stored(&self) -> impl Iterator<Item = &Stored> {
        [&self.content].into_iter().chain(&self.target)
    }
}

/// One of a recipe's sources, as files on this machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Input {
    pub files: Vec<DataFile>,
    pub weight: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inputs {
    pub train: Vec<Input>,
    pub validation: Vec<Input>,
}

impl Inputs {
    /// `key` is one of those that `Data::places` gives.
    pub fn push(&mut self, key: &str, input: Input) {
        if key == "data.train" { &mut self.train } else { &mut self.validation }.push(input);
    }
}

impl Input {
    /// Takes the split that `place` asks for. The recipe's way of reading goes before a dataset's own.
    pub fn new(mut files: Vec<DataFile>, place: &Place, reading: &Reading, is_validation: bool) -> Result<Self> {
        let split = Self::choose_split(files.iter().map(|file| file.split.as_str()), place, is_validation)?;
        files.retain(|file| file.split == split);
        let reading = place.reading(reading);
        files.iter_mut().for_each(|file| file.reading = reading.or(&file.reading));
        Ok(Self { files, weight: place.weight })
    }

    pub fn choose_split<'a>(
        splits: impl Iterator<Item = &'a str>,
        place: &Place,
        is_validation: bool,
    ) -> Result<String> {
        let splits: std::collections::BTreeSet<_> = splits.collect();
        let usual: &[&str] = if is_validation { &["validation", "test"] } else { &[TRAIN] };
        let only = splits.first().filter(|_| splits.len() == 1);
        let found = match &place.split {
            Some(asked) => splits.get(asked.as_str()),
            None => usual.iter().find(|name| splits.contains(*name)).or(only),
        };
        let asked = place.split.as_deref().unwrap_or(usual[0]);
        Ok(found
            .with_context(|| format!("there is no split `{asked}`; set `split` to one of {}", listed(&splits)))?
            .to_string())
    }

    /// What messages call it.
    pub fn name(&self) -> String {
        let first = self.files.first().map_or("the data", |file| &file.content.name);
        if self.files.len() > 1 { format!("{first}, with the other files,") } else { first.into() }
    }
}

/// The file or files that a local place names, not yet arranged.
pub fn gather(place: &Place) -> Result<Vec<DataFile>> {
    let single = |path: &Path| {
        let is_file = path.metadata().with_context(|| format!("cannot read {}", path.display()))?.is_file();
        ensure!(is_file, "{} is not a regular file; save it as one first", path.display());
        Ok(DataFile::new(path.file_name().unwrap_or_default().to_string_lossy(), path))
    };
    let path = Path::new(place.from.as_ref().or(place.source.as_ref()).context("it names no file")?);
    if let Some(target) = &place.target {
        return Ok(pair(vec![single(path)?, single(target.as_ref())?]));
    }
    if !path.is_dir() {
        return Ok(vec![with_meta(single(path)?)]);
    }
    let mut files = Vec::new();
    let is_shown =
        |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().to_string_lossy().starts_with('.');
    for entry in WalkDir::new(path).sort_by_file_name().into_iter().filter_entry(is_shown) {
        let file = entry.with_context(|| format!("cannot read {}", path.display()))?.into_path();
        let name = file.strip_prefix(path)?.to_string_lossy().into_owned();
        files.extend(
            ((is_data(&name) || holds_ids(&name)) && file.is_file() && !file.ends_with(META))
                .then(|| with_meta(DataFile::new(name, file))),
        );
        ensure!(files.len() <= MAX_FILES, "{} holds more than {MAX_FILES} data files", path.display());
    }
    // Ids that lie beside their text only repeat it.
    if files.iter().any(|file| is_data(&file.content.name)) {
        files.retain(|file| is_data(&file.content.name));
    }
    ensure!(!files.is_empty(), "{} holds no data files", path.display());
    Ok(files)
}

/// Whether it is named as nanoGPT's `train.bin` and `val.bin` are.
pub fn holds_ids(name: &str) -> bool {
    let last = name.rsplit('/').next().unwrap_or_default().to_lowercase();
    last.ends_with(".bin") && split_in_name(&last).is_some()
}

fn with_meta(file: DataFile) -> DataFile {
    let path = file.content.path.with_file_name(META);
    DataFile {
        target: (holds_ids(&file.content.name) && path.is_file()).then(|| Stored { name: META.into(), path }),
        ..file
    }
}

/// Two files, as the source and the target of parallel text.
pub fn pair(mut files: Vec<DataFile>) -> Vec<DataFile> {
    let target = files.pop().map(|file| file.content);
    files.into_iter().map(|file| DataFile { target: target.clone(), ..file }).collect()
}

/// Whether a file that is found among others is read.
pub fn is_data(name: &str) -> bool {
    let name = name.to_lowercase();
    let is_hidden = name.split('/').any(|part| (part.starts_with('.') && part != ".") || part == "__macosx");
    let last = name.rsplit('/').next().unwrap_or_default();
    Kind::of(&name) != Kind::Unknown
        && !is_hidden
        && !last.starts_with("~$")
        && !NOT_DATA.contains(&last.split('.').next().unwrap_or_default())
}

/// Gives a split to each file that has none. A zip archive becomes one file for each split within it.
pub fn arrange(files: Vec<DataFile>) -> Result<Vec<DataFile>> {
    let names: Vec<_> =
        files.iter().filter(|file| file.split.is_empty()).map(|file| file.content.name.as_str()).collect();
    let (mut splits, mut arranged) = (splits_by_name(&names)?.into_iter(), Vec::new());
    let is_alone = files.len() == 1;
    for file in files {
        if !file.split.is_empty() {
            arranged.push(file);
        } else if is_alone && extension(&file.content.name) == "zip" && file.target.is_none() {
            let inner = archive::splits(&file.content).with_context(|| format!("cannot read {}", file.content.name))?;
            arranged.extend(inner.into_iter().map(|split| DataFile {
                inner_split: Some(split.clone()),
                split,
                ..file.clone()
            }));
        } else {
            arranged.extend(splits.next().map(|split| DataFile { split, ..file }));
        }
    }
    Ok(arranged)
}

/// Names count only where one of them says `train`. A file whose name then says nothing is in the split `other`.
pub fn splits_by_name(names: &[&str]) -> Result<Vec<String>> {
    let is_text = |name: &str| Kind::of(name) == Kind::Text;
    // An essay's title may hold any word.
    let says = |name: &str| match is_text(name) {
        true => name.split('/').find_map(|part| split_word(&part.split('.').next()?.to_lowercase())),
        false => split_in_name(name),
    };
    if names.iter().any(|name| says(name) == Some(TRAIN)) {
        return Ok(names.iter().map(|name| says(name).unwrap_or(OTHER).into()).collect());
    }
    if let (Some(plain), Some(held)) = (
        names.iter().find(|name| says(name).is_none()),
        names.iter().find(|name| says(name).is_some() && !is_text(name)),
    ) {
        bail!(
            "`{held}` may be meant to be held out from `{plain}`; put `train` in the training files' names, or name the files one by one"
        );
    }
    // Beside tables, text files are most often notes about them.
    let has_tables = names.iter().any(|name| !is_text(name));
    Ok(names.iter().map(|name| if has_tables && is_text(name) { OTHER } else { TRAIN }.into()).collect())
}

/// The split that the last telling word of a path names.
fn split_in_name(name: &str) -> Option<&'static str> {
    name.to_lowercase().rsplit(|c: char| !c.is_alphabetic()).find_map(split_word)
}

fn split_word(word: &str) -> Option<&'static str> {
    match word {
        "train" | "training" => Some(TRAIN),
        "validation" | "valid" | "val" | "dev" => Some("validation"),
        "test" | "testing" | "eval" | "evaluation" => Some("test"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_give_splits_only_where_they_are_meant_to() {
        let splits = |names: &[&str]| splits_by_name(names).map(|splits| splits.join(" "));
        assert_eq!(
            splits(&["a_Train.csv", "data/dev-0.csv.gz", "test/1.json", "x.csv"]).unwrap(),
            "train validation test other"
        );
        assert_eq!(splits(&["night train.txt", "test-plan.md"]).unwrap(), "train train");
        assert_eq!(splits(&["banking_test.csv"]).unwrap(), "train");
        assert_eq!(splits(&["notes.txt", "rows.csv"]).unwrap(), "other train");
        assert!(splits(&["rows.csv", "test.csv"]).is_err());
    }
}
