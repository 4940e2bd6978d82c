//! Reads safetensors files, one or sharded, a tensor at a time.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use luthier_arch::{BLOCK, TensorLayout, read_json};
use safetensors::{Dtype, tensor::Metadata};
use serde::Deserialize;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::FloatType;

const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Default)]
pub struct TensorFiles {
    pub(crate) tensors: BTreeMap<String, Entry>,
    pub(crate) paths: Vec<PathBuf>,
}

#[derive(Clone)]
pub(crate) struct Entry {
    /// Absent for a tensor that is all new.
    file: Option<Arc<File>>,
    offset: u64,
    dtype: Dtype,
    pub shape: Vec<usize>,
    /// The values in the file. `filler` gives those after them.
    stored: usize,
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
        Self { file: None, offset: 0, dtype: Dtype::F32, shape: shape.into(), stored: 0, filler: Some(filler) }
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
        let (single, index) = (folder.join("model.safetensors"), folder.join("model.safetensors.index.json"));
        if single.exists() {
            return Self::open(&single);
        }
        ensure!(index.exists(), "{} has no model.safetensors; weights in other formats are not read", folder.display());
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
        let float = FloatType::of(entry.dtype)
            .with_context(|| format!("the tensor `{name}` is {}, which is not supported", entry.dtype))?;
        Ok(StoredTensor { float, layout, entry })
    }

    /// BLAKE3 of `first` and then the files.
    pub(crate) fn hash(&self, first: Option<PathBuf>) -> Result<String> {
        let mut hasher = blake3::Hasher::new();
        for path in first.iter().chain(&self.paths) {
            hasher.update_mmap_rayon(path).with_context(|| format!("cannot read {}", path.display()))?;
        }
        Ok(hasher.finalize().to_string())
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let mut read = || {
            let file = Arc::new(File::open(path)?);
            let (mut length, file_bytes) = ([0; 8], file.metadata()?.len());
            file.read_exact_at(&mut length, 0)?;
            let header_bytes = u64::from_le_bytes(length);
            ensure!(
                header_bytes <= MAX_HEADER_BYTES.min(file_bytes),
                "it is not a safetensors file; is it a Git LFS pointer?"
            );
            let mut header = vec![0; header_bytes as usize];
            file.read_exact_at(&mut header, 8)?;
            let metadata: Metadata = serde_json::from_slice(&header)?;
            let expected = (8 + header_bytes).saturating_add(metadata.data_len() as u64);
            ensure!(file_bytes == expected, "it has {file_bytes} bytes, but its header describes {expected}");
            for (name, info) in metadata.tensors() {
                let offset = 8 + header_bytes + info.data_offsets.0 as u64;
                let (file, shape) = (Some(file.clone()), info.shape.clone());
                self.tensors.insert(
                    name,
                    Entry { file, offset, dtype: info.dtype, stored: shape.iter().product(), shape, filler: None },
                );
            }
            Ok(())
        };
        read().with_context(|| format!("cannot read {}", path.display()))?;
        self.paths.push(path.into());
        Ok(())
    }
}

impl StoredTensor<'_> {
    /// Fills `bytes` with the stored values from element `start` on.
    pub fn read_into(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        let offset = self.entry.offset + (start * self.float.bytes()) as u64;
        let read = self.entry.file.iter().try_for_each(|file| file.read_exact_at(bytes, offset));
        read.with_context(|| format!("cannot read the tensor `{}`", self.layout.name))
    }

    pub fn read_f32(&self, start: usize, count: usize) -> Result<Vec<f32>> {
        let stored = self.entry.stored.saturating_sub(start).min(count);
        let mut values = if self.float == FloatType::Fp32 {
            let mut values = vec![0.0; stored];
            self.read_into(start, bytemuck::cast_slice_mut(&mut values)).map(|()| values)?
        } else {
            let mut words = vec![0; stored];
            self.read_into(start, bytemuck::cast_slice_mut(&mut words)).map(|()| self.float.widen(&words))?
        };
        values.extend(
            self.entry
                .filler
                .iter()
                .flat_map(|filler| (start + stored..start + count).map(|index| filler.value(index))),
        );
        Ok(values)
    }

    /// The tensor in runs of whole rows and whole blocks, each a few megabytes, as (first element, values).
    pub(crate) fn blocks(&self) -> impl Iterator<Item = Result<(usize, Vec<f32>)>> {
        let (elements, row) = (self.layout.elements(), *self.layout.shape.last().unwrap_or(&1));
        let step = (1usize << 20).next_multiple_of(row * BLOCK);
        (0..elements).step_by(step).map(move |start| Ok((start, self.read_f32(start, step.min(elements - start))?)))
    }
}
