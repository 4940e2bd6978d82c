//! Any file of weights, known by its content: safetensors, or a PyTorch checkpoint.

use std::{collections::BTreeMap, fs::File, io::Read, os::unix::fs::FileExt, path::Path, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::Metadata;

use crate::{torch::Checkpoint, view::View};

pub(crate) const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Container {
    Safetensors,
    Zip,
    Pickle,
    Gguf,
}

pub(crate) struct WeightFile {
    pub tensors: Vec<(String, View)>,
    pub metadata: BTreeMap<String, String>,
    /// What a checkpoint holds beside its weights.
    pub left_out: Vec<String>,
}

impl Container {
    pub fn open(path: &Path) -> Result<(Self, Arc<File>)> {
        ensure!(!path.is_dir(), "it is a folder; name a weights file within it");
        let (file, mut start) = (File::open(path)?, Vec::new());
        (&file).take(64).read_to_end(&mut start)?;
        let container = match start[..] {
            [b'P', b'K', 3, 4, ..] => Self::Zip,
            [b'G', b'G', b'U', b'F', ..] => Self::Gguf,
            [_, _, _, _, _, _, _, 0, b'{', ..] => Self::Safetensors,
            [0x80, 2..=5, ..] => Self::Pickle,
            [] => bail!("it is empty"),
            _ if start.starts_with(b"version https://git-lfs") => {
                bail!("it is a Git LFS pointer, and not the weights; fetch them with `git lfs pull`")
            }
            _ if start.trim_ascii_start().starts_with(b"<") => bail!("it is a web page, and not the weights"),
            _ => bail!("it is neither safetensors nor a PyTorch checkpoint"),
        };
        Ok((container, file.into()))
    }
}

impl WeightFile {
    /// `key` names the entry of a checkpoint that has the weights, where that is not the usual one.
    pub fn open(path: &Path, key: Option<&str>) -> Result<Self> {
        let open = || match Container::open(path)? {
            (Container::Gguf, _) => bail!("it is a GGUF file, which can only be inspected"),
            (Container::Safetensors, _) if key.is_some() => {
                bail!("it is safetensors, which has no keys to choose from")
            }
            (Container::Safetensors, file) => Self::of_safetensors(file),
            (container, file) => Checkpoint::read(container, file)?.weights(key),
        };
        open().with_context(|| format!("cannot read {}", path.display()))
    }

    pub(crate) fn of_safetensors(file: Arc<File>) -> Result<Self> {
        let (mut length, file_bytes) = ([0; 8], file.metadata()?.len());
        file.read_exact_at(&mut length, 0)?;
        let header_bytes = u64::from_le_bytes(length);
        ensure!(header_bytes <= MAX_HEADER_BYTES, "its header is larger than safetensors allows");
        ensure!(8 + header_bytes <= file_bytes, "it is cut short within its header");
        let mut header = vec![0; header_bytes as usize];
        file.read_exact_at(&mut header, 8)?;
        let header: Metadata = serde_json::from_slice(&header).context("its header is damaged")?;
        let expected = (8 + header_bytes).saturating_add(header.data_len() as u64);
        ensure!(file_bytes == expected, "it has {file_bytes} bytes, but its header describes {expected}");
        let mut infos: Vec<_> = header.tensors().into_iter().collect();
        infos.sort_by(|(a, first), (b, second)| (first.data_offsets, a).cmp(&(second.data_offsets, b)));
        let tensors = infos.into_iter().map(|(name, info)| {
            let (offset, shape) = (8 + header_bytes + info.data_offsets.0 as u64, info.shape.clone());
            (name, View { file: file.clone(), offset, dtype: info.dtype, shape, strides: None })
        });
        let metadata = header.metadata().clone().into_iter().flatten().collect();
        Ok(Self { tensors: tensors.collect(), metadata, left_out: Vec::new() })
    }
}

/// A few of `names`, for a message.
pub(crate) fn some_of<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let names: Vec<_> = names.into_iter().collect();
    let shown: Vec<_> = names.iter().take(12).map(|name| format!("{:.100}", name.as_ref())).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
