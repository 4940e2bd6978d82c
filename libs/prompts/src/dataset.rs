//! A recipe's data, ready to train on: each source tokenised once into the cache, then split and mixed.

use std::{
    fs::{self, File},
    rc::Rc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use luthier_arch::ModelConfig;
use luthier_protocol::{Cache, Held, ModelFolders, atomic};
use luthier_recipe::{Recipe, Task, Validation};
use luthier_tables::{
    DataFile, Input, Inputs, Keys, Record, Report, Sample, describe_overlap, hold_out, mix, read_records, sample,
};

use crate::{
    ChatFormat, Corpus, Example, FormatOptions, Labeller, Labelling, Targets, is_reasoned,
    store::{Store, StoreWriter},
    tokenizer::TokenizerFiles,
};

pub struct Preparation<'a> {
    pub recipe: &'a Recipe,
    pub inputs: &'a Inputs,
    /// The date that templates print, in seconds since 1970.
    pub now: Option<i64>,
    pub cache: &'a Cache,
    /// Called often while there is work, with a source's name and its rows so far. An error ends the work.
    pub on_progress: &'a dyn Fn(&str, usize) -> Result<()>,
}

pub struct Dataset {
    pub format: ChatFormat,
    pub labelling: Labelling,
    /// Of all sources.
    pub targets: Targets,
    pub train: Rows,
    pub validation: Option<Rows>,
    pub warnings: Vec<String>,
    /// Of the tokens and labels, their sides and their order.
    pub hash: String,
    /// In all sources, each row once.
    pub tokens: u64,
    /// Whether nothing had to be tokenised.
    pub was_cached: bool,
}

pub struct Rows {
    stores: Rc<[Store]>,
    /// A store, and a row of it.
    places: Vec<[u32; 2]>,
}

impl Rows {
    pub fn count(&self) -> usize {
        self.places.len()
    }

    pub fn get(&self, row: usize) -> Result<Example> {
        let [store, row] = self.places[row];
        self.stores[store as usize].row(row as usize)
    }

    /// The next row, if it goes on with the same text.
    pub fn sequel(&self, row: usize, example: &Example) -> Result<Option<Example>> {
        let [store, number] = self.places[row];
        let next = (self.places.get(row + 1) == Some(&[store, number + 1])).then(|| self.get(row + 1)).transpose()?;
        Ok(next.filter(|next| {
            next.keys == example.keys && next.sequences[0].ids.first() == example.sequences[0].ids.last()
        }))
    }

    pub fn longest_sequence(&self) -> usize {
        self.stores.iter().map(|store| store.summary.longest_sequence).max().unwrap_or(0)
    }
}

/// The error by which reading ends early.
#[derive(Debug)]
struct Enough;

impl std::fmt::Display for Enough {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("no more rows are wanted")
    }
}

/// A source, and what tells its rows from any others.
#[derive(Clone)]
struct Source {
    input: Input,
    limit: Option<usize>,
    identity: String,
    /// When each file was last changed.
    versions: Vec<std::time::SystemTime>,
}

fn versions(input: &Input) -> Result<Vec<std::time::SystemTime>> {
    let modified = |file: &luthier_tables::Stored| fs::metadata(&file.path)?.modified();
    input
        .files
        .iter()
        .flat_map(DataFile::stored)
        .map(|file| modified(file).with_context(|| format!("cannot read {}", file.name)))
        .collect()
}

impl Preparation<'_> {
    /// The folders of the recipe's model, from those that were `found` for it. A new model's stay while they are held.
    pub fn model(&self, found: Option<&ModelFolders>) -> Result<(ModelFolders, Option<Held>)> {
        let Some(model) = self.recipe.model.described() else {
            return Ok((found.context("the model was not found")?.clone(), None));
        };
        let (sources, mut corpus) = (if found.is_some() { Vec::new() } else { self.sources()? }, Corpus::new(model));
        let named = found.map(TokenizerFiles::named).transpose();
        let identities: Vec<_> = sources.iter().map(|source| &source.identity).collect();
        let entry = self.entry(&format!(
            "{} {model:?} {identities:?} {:?}",
            env!("SOURCE_HASH"),
            named?.map(|files| files.identity)
        ))?;
        let (_turn, folder) = (self.wait_for_turn(&entry, "the vocabulary")?, entry.folder.join("model"));
        if !folder.exists() {
            for (number, source) in sources.iter().enumerate() {
                let is_validation = number >= self.inputs.train.len();
                let outcome = self.read(source, &mut Report::default(), |record| {
                    ensure!(corpus.wants(is_validation), Enough);
                    record.sample.iter().flat_map(Sample::texts).for_each(|(text, _)| corpus.push(&text));
                    Ok(())
                });
                outcome.or_else(|error| error.downcast().map(|Enough| ()))?;
            }
            atomic::write_folder(&folder, |folder| corpus.write_model(model, found, folder))?;
        }
        Ok((folder.into(), Some(entry)))
    }

    fn sources(&self) -> Result<Vec<Source>> {
        let (Inputs { train, validation }, data) = (self.inputs, &self.recipe.data);
        let limited = train
            .iter()
            .map(|input| (input, data.limit))
            .chain(validation.iter().map(|input| (input, data.validation_limit)));
        limited.map(|(input, limit)| self.identify(input, limit)).collect()
    }

    pub fn run(&self, model: &ModelFolders, config: &ModelConfig) -> Result<Dataset> {
        let (&Self { recipe, inputs, now, .. }, data, sources) = (self, &self.recipe.data, self.sources()?);
        let thinking =
            || sources[..inputs.train.len()].iter().try_fold(false, |found, source| Ok(found || self.reasons(source)?));
        let (format, mut was_cached) = (ChatFormat::read(model, &FormatOptions::of(recipe, &thinking, now))?, true);
        let labelling = Labelling::of(recipe, config, &format)?;
        let stores: Rc<[Store]> = sources
            .iter()
            .map(|source| self.store(source, &format, &labelling, &mut was_cached))
            .collect::<Result<_>>()?;
        let targets =
            stores.iter().try_fold(Targets::default(), |all, store| all.joined(recipe.task, &store.summary.targets))?;
        let mut warnings: Vec<_> = stores.iter().flat_map(|store| store.summary.report.warnings()).collect();
        warnings.dedup();

        let needs_keys = data.validation.get().is_some() || data.sample.is_some();
        let rows = stores.iter().filter(|_| needs_keys).map(|store| store.summary.rows).sum();
        let (mut keys, mut hasher) = (Vec::with_capacity(rows), blake3::Hasher::new());
        for store in stores.iter() {
            store.each_entry(|entry| {
                keys.extend(needs_keys.then(|| entry.keys()));
                hasher.update(&entry.hash.to_le_bytes());
            })?;
        }
        let [train, validation] = self.divide(&stores, keys, &mut warnings)?;
        [&train, &validation]
            .iter()
            .for_each(|places| _ = hasher.update(blake3::hash(bytemuck::cast_slice(places)).as_bytes()));
        self.cache.trim()?;
        let rows = |places| Rows { stores: stores.clone(), places };
        let (hash, tokens) = (hasher.finalize().to_string(), stores.iter().map(|store| store.summary.tokens).sum());
        Ok(Dataset {
            format,
            labelling,
            targets,
            train: rows(train),
            validation: data.validation.get().map(|_| rows(validation)),
            warnings,
            hash,
            tokens,
            was_cached,
        })
    }

    /// The rows of an epoch, and those for validation.
    fn divide(&self, stores: &[Store], keys: Vec<Keys>, warnings: &mut Vec<String>) -> Result<[Vec<[u32; 2]>; 2]> {
        let (Self { recipe, inputs, .. }, data, seed) = (self, &self.recipe.data, self.recipe.training.seed);
        let places = |store: usize| (0..stores[store].summary.rows as u32).map(move |row| [store as u32, row]);
        let mut train: Vec<Vec<_>> = (0..inputs.train.len()).map(|store| places(store).collect()).collect();
        let mut validation: Vec<_> = (inputs.train.len()..stores.len()).flat_map(places).collect();
        let (mut held, is_text): (Vec<_>, _) =
            ((0..keys.len()).map(|row| row + validation.len() >= keys.len()).collect(), recipe.task == Task::Text);
        if let Some(Validation::Share(share)) = data.validation.get() {
            // Rows past the limit would be of use to neither side.
            let share = data.validation_limit.map_or(*share, |limit| share.min(limit as f64 / keys.len() as f64));
            held = hold_out(&keys, share, seed, is_text)?;
            let mut is_held = held.iter();
            train.iter_mut().for_each(|rows| validation.extend(rows.extract_if(.., |_| is_held.next() == Some(&true))));
        }
        // A text's tail is of the same document as the rest, and no overlap.
        let may_overlap = (!is_text || !inputs.validation.is_empty()) && !recipe.only_evaluates();
        warnings.extend(describe_overlap(&keys, &held).filter(|_| may_overlap));
        let starts: Vec<usize> =
            (0..stores.len()).map(|count| stores[..count].iter().map(|store| store.summary.rows).sum()).collect();
        let sides = train.iter_mut().map(|rows| (rows, data.sample)).chain([(&mut validation, data.validation_sample)]);
        for (rows, share) in sides.filter_map(|(rows, share)| Some((rows, share?))) {
            let own: Vec<_> = rows.iter().map(|&[store, row]| keys[starts[store as usize] + row as usize]).collect();
            let mut is_taken = sample(&own, share, seed)?.into_iter();
            rows.retain(|_| is_taken.next() == Some(true));
        }
        drop(keys);
        validation.truncate(data.validation_limit.unwrap_or(usize::MAX));
        let mut train = match inputs.train.iter().map(|input| input.weight).collect::<Option<Vec<_>>>() {
            Some(weights) => mix(&train.into_iter().zip(weights).collect::<Vec<_>>(), seed)?,
            None => train.concat(),
        };
        train.extend(validation.iter().filter(|_| data.train_on_validation));
        Ok([train, validation])
    }

    fn identify(&self, input: &Input, limit: Option<usize>) -> Result<Source> {
        let (versions, mut identity) =
            (versions(input)?, format!("{} {:?} {limit:?}", env!("SOURCE_HASH"), self.recipe.task));
        for file in &input.files {
            identity += &serde_json::to_string(&(&file.inner_split, &file.reading, file.target.is_some()))?;
            for stored in file.stored() {
                (self.on_progress)(&stored.name, 0)?;
                let hash =
                    File::open(&stored.path).and_then(|file| Ok(blake3::Hasher::new().update_reader(file)?.finalize()));
                identity +=
                    &format!("{:?} {}", stored.name, hash.with_context(|| format!("cannot read {}", stored.name))?);
            }
        }
        Ok(Source { input: input.clone(), limit, identity, versions })
    }

    fn entry(&self, identity: &str) -> Result<Held> {
        self.cache.hold("tokens", &blake3::hash(identity.as_bytes()).to_hex())
    }

    /// Runs that start together take turns, and the later ones find the work done.
    fn wait_for_turn(&self, entry: &Held, name: &str) -> Result<File> {
        let turn = File::create(entry.folder.join("turn"))?;
        while let Err(fs::TryLockError::WouldBlock) = turn.try_lock() {
            (self.on_progress)(name, 0)?;
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(turn)
    }

    fn read(&self, source: &Source, report: &mut Report, mut keep: impl FnMut(Record) -> Result<()>) -> Result<()> {
        let (name, mut rows) = (source.input.name(), 0);
        read_records(&source.input, Some(self.recipe.task.into()), source.limit, report, |record| {
            rows += 1;
            (self.on_progress)(&name, rows).and_then(|()| keep(record))
        })?;
        ensure!(versions(&source.input)? == source.versions, "{name} changed while it was being read");
        Ok(())
    }

    /// Whether any answer opens with its reasoning.
    fn reasons(&self, source: &Source) -> Result<bool> {
        let entry = self.entry(&source.identity)?;
        let path = entry.folder.join("reasons.json");
        if let Ok(Some(known)) = luthier_arch::read_optional_json(&path) {
            return Ok(known);
        }
        let mut found = false;
        self.read(source, &mut Report::default(), |record| {
            found |= is_reasoned(&record);
            Ok(())
        })?;
        // Another run may be writing the same.
        let _ = atomic::write_json(&path, &found);
        Ok(found)
    }

    fn store(
        &self,
        source: &Source,
        format: &ChatFormat,
        labelling: &Labelling,
        was_cached: &mut bool,
    ) -> Result<Store> {
        let entry = self.entry(&format!("{} {} {labelling:?}", source.identity, format.identity))?;
        let _turn = self.wait_for_turn(&entry, &source.input.name())?;
        if let Some(store) = Store::open(&entry.folder) {
            return Ok(store);
        }
        *was_cached = false;
        let (mut writer, mut report) = (StoreWriter::new(&entry.folder)?, Report::default());
        let mut keep = |example| writer.push(&example);
        let mut labeller = Labeller::new(format, labelling, &mut keep);
        let oriented = Source { input: format.oriented(&source.input)?, ..source.clone() };
        self.read(&oriented, &mut report, |record| labeller.push(record))?;
        let targets = labeller.finish(&mut report)?;
        report.ensure_usable(&source.input.name())?;
        let store = writer.finish(report, targets)?;
        ensure!(store.summary.rows > 0, "{} has too little text to learn from", source.input.name());
        Ok(store)
    }
}
