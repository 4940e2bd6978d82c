//! A model's weight files, one or sharded, with its tensors by name.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use luthier_arch::{BLOCK, TensorLayout, read_json};
use luthier_protocol::model_files::{WEIGHTS, index_of};
use rayon::prelude::*;
use serde::Deserialize;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{FloatType, view::View, weight_file::WeightFile};

#[derive(Default)]
pub struct TensorFiles {
    pub(crate) tensors: BTreeMap<String, Entry>,
    pub(crate) paths: Vec<PathBuf>,
}

#[derive(Clone)]
pub(crate) struct Entry {
    /// Absent for a tensor that is all new.
    view: Option<View>,
    pub shape: Vec<usize>,
    /// Gives the values after those of the file.
    filler: Option<Filler>,
}

/// Values that no file has: uniform about a mean for each column.
#[derive(Clone)]
pub(crate) struct Filler {
    pub means: Arc<[f32]>,
    pub deviation: f32,
    pub seed: u64,
}

impl Entry {
    pub fn new(shape: &[usize], filler: Filler) -> Self {
        Self { view: None, shape: shape.into(), filler: Some(filler) }
    }

    pub fn zeros(shape: &[usize]) -> Self {
        Self::new(shape, Filler { means: [0.0].into(), deviation: 0.0, seed: 0 })
    }

    pub fn grow(&mut self, shape: &[usize], filler: Filler) {
        self.filler.get_or_insert(filler);
        self.shape = shape.into();
    }

    pub fn is_whole(&self) -> bool {
        self.filler.is_none()
    }
}

impl Filler {
    fn value(&self, index: usize) -> f32 {
        let uniform = xxh3_64_with_seed(&index.to_le_bytes(), self.seed) as i64 as f32 / i64::MAX as f32;
        self.means[index % self.means.len()] + uniform * self.deviation * 3f32.sqrt()
    }
}

pub struct StoredTensor<'a> {
    pub float: FloatType,
    layout: &'a TensorLayout,
    entry: &'a Entry,
}

impl TensorFiles {
    pub fn open(path: &Path) -> Result<Self> {
        let mut files = Self::default();
        files.add(path)?;
        Ok(files)
    }

    /// The weights of a Transformers folder.
    pub fn open_model(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let name = WEIGHTS.into_iter().find(|name| folder.join(name).exists() || folder.join(index_of(name)).exists());
        let name = name.with_context(|| format!("{} has no {}", folder.display(), WEIGHTS.join(" or ")))?;
        let (single, index) = (folder.join(name), folder.join(index_of(name)));
        if single.exists() {
            return Self::open(&single);
        }
        let mut files = Self::default();
        for shard in read_json::<Index>(&index)?.weight_map.into_values().collect::<BTreeSet<_>>() {
            ensure!(!shard.contains('/'), "{} names a shard outside its folder: {shard}", index.display());
            files.add(&folder.join(shard))?;
        }
        Ok(files)
    }

    /// The tensor of this name, which must have this shape.
    pub fn get<'a>(&'a self, layout: &'a TensorLayout) -> Result<StoredTensor<'a>> {
        let TensorLayout { name, shape } = layout;
        let entry = self.tensors.get(name).with_context(|| format!("the tensor `{name}` is missing"))?;
        ensure!(
            entry.shape == *shape,
            "the tensor `{name}` has shape {:?}, but the config implies {shape:?}",
            entry.shape
        );
        let dtype = entry.view.as_ref().map_or(FloatType::Fp32.dtype(), |view| view.dtype);
        let float =
            FloatType::of(dtype).with_context(|| format!("the tensor `{name}` is {dtype}, which is not supported"))?;
        Ok(StoredTensor { float, layout, entry })
    }

    pub(crate) fn views(&self) -> impl Iterator<Item = (String, View)> {
        self.tensors.iter().filter_map(|(name, entry)| Some((name.clone(), entry.view.clone()?)))
    }

    /// BLAKE3 of `first` and then the files.
    pub(crate) fn hash(&self, first: Option<PathBuf>) -> Result<String> {
        // A mapped file would count as this process's memory.
        let (mut hasher, mut buffer) = (blake3::Hasher::new(), vec![0; 1 << 23]);
        for path in first.iter().chain(&self.paths) {
            let mut read = || {
                let file = File::open(path)?;
                let length = file.metadata()?.len();
                for start in (0..length).step_by(buffer.len()) {
                    let filled = (length - start).min(buffer.len() as u64) as usize;
                    let parts = buffer[..filled].par_chunks_mut(1 << 20).enumerate();
                    parts.try_for_each(|(index, part)| file.read_exact_at(part, start + ((index as u64) << 20)))?;
                    hasher.update_rayon(&buffer[..filled]);
                }
                anyhow::Ok(())
            };
            read().with_context(|| format!("cannot read {}", path.display()))?;
        }
        Ok(hasher.finalize().to_string())
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        for (name, view) in WeightFile::open(path, None)?.tensors {
            self.tensors.insert(name, Entry { shape: view.shape.clone(), view: Some(view), filler: None });
        }
        self.paths.push(path.into());
        Ok(())
    }
}

impl StoredTensor<'_> {
    /// Fills `bytes` with the stored values from element `start` on.
    pub fn read_into(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        let read = self.entry.view.iter().try_for_each(|view| view.read(start, bytes));
        read.with_context(|| format!("cannot read the tensor `{}`", self.layout.name))
    }

    pub fn read_f32(&self, start: usize, count: usize) -> Result<Vec<f32>> {
        let stored = self.entry.view.as_ref().map_or(0, View::elements).saturating_sub(start).min(count);
        let read = self.entry.view.as_ref().map_or(Ok(Vec::new()), |view| view.read_f32(start, stored));
        let mut values = read.with_context(|| format!("cannot read the tensor `{}`", self.layout.name))?;
        values.extend(
            self.entry
                .filler
                .iter()
                .flat_map(|filler| (start + stored..start + count).map(|index| filler.value(index))),
        );
        Ok(values)
    }

    pub(crate) fn columns(&self) -> usize {
        *self.layout.shape.last().unwrap_or(&1)
    }

    /// Its rows in runs of about a megabyte, each of whole blocks.
    pub(crate) fn runs(&self) -> Vec<Range<usize>> {
        let (rows, step) =
            (self.layout.elements() / self.columns(), (1usize << 18).div_ceil(self.columns()).next_multiple_of(BLOCK));
        (0..rows).step_by(step).map(|first| first..rows.min(first + step)).collect()
    }

    /// Each run as (first element, values).
    pub(crate) fn blocks(&self) -> impl Iterator<Item = Result<(usize, Vec<f32>)>> {
        let places = self.runs().into_iter().map(|rows| (rows.start * self.columns(), rows.len() * self.columns()));
        places.map(|(start, count)| Ok((start, self.read_f32(start, count)?)))
    }
}
