//! The two forms that `torch.save` writes: a zip archive, and before PyTorch 1.6, pickles and storages end to end.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufReader, Read, Seek},
    os::unix::fs::FileExt,
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use zip::{CompressionMethod, ZipArchive};

use super::{
    Checkpoint,
    pickle::{Graph, Node},
    tensors::Storage,
};
use crate::{view::View, weight_file::Container};

/// The number that opens the older form, as it is pickled.
const MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const BIG_ENDIAN: &str = "it was saved on a big-endian machine, which is not supported";

fn bytes_at(file: &Arc<File>, offset: u64, bytes: u64) -> View {
    View { file: file.clone(), offset, dtype: Dtype::U8, shape: vec![bytes as usize], strides: None }
}

impl Checkpoint {
    pub fn read(container: Container, file: Arc<File>) -> Result<Self> {
        // Shared, repeated and compressed values may outgrow their file, but not without bound.
        let most_bytes = file.metadata()?.len().saturating_mul(32) + (64 << 20);
        let mut checkpoint = Self { graph: Graph::default(), root: 0, storages: HashMap::new(), most_bytes };
        (&*file).rewind()?;
        match container {
            Container::Zip => checkpoint.read_zip(&file)?,
            Container::Pickle => checkpoint.read_legacy(&file)?,
            _ => bail!("it is not a PyTorch checkpoint"),
        }
        Ok(checkpoint)
    }

    fn read_zip(&mut self, file: &Arc<File>) -> Result<()> {
        let mut archive = ZipArchive::new(BufReader::new(&**file)).ok().context("it is cut short, or damaged")?;
        let names: Vec<String> = archive.file_names().map(|name| name.unwrap_or_default().into()).collect();
        let has = |end: &str| names.iter().any(|name| name.split_once('/').is_some_and(|(_, rest)| rest == end));
        ensure!(!has(".data/extern_modules"), "it is a torch.package, and not a checkpoint");
        let root = names.iter().find_map(|name| name.strip_suffix("/data.pkl").filter(|root| !root.contains('/')));
        let root = root.context("it is a zip archive, but not one that `torch.save` wrote")?;
        ensure!(!has("constants.pkl"), "it is a TorchScript program; save its `state_dict()` instead");
        if let Ok(order) = archive.by_name(&format!("{root}/byteorder")) {
            ensure!(io::read_to_string(order.take(16))? == "little", BIG_ENDIAN);
        }
        self.root = self.graph.read(&mut BufReader::new(archive.by_name(&format!("{root}/data.pkl"))?))?;

        let (prefix, file_bytes, mut unpacked) = (format!("{root}/data/"), file.metadata()?.len(), None);
        for (index, key) in
            names.iter().enumerate().filter_map(|(index, name)| Some((index, name.strip_prefix(&prefix)?)))
        {
            let mut entry = archive.by_index(index).with_context(|| format!("its storage {key} is damaged"))?;
            let (start, bytes) = (entry.data_start().unwrap_or(u64::MAX), entry.size());
            let storage = if entry.compression() == CompressionMethod::Stored {
                ensure!(start.saturating_add(bytes) <= file_bytes, "its storage {key} reaches past its end");
                bytes_at(file, start, bytes)
            } else {
                let spill = unpacked.take().map_or_else(|| tempfile::tempfile().map(Arc::new), Ok)?;
                let start = spill.metadata()?.len();
                self.ensure_plausible(start.saturating_add(bytes))?;
                let bytes = io::copy(&mut (&mut entry).take(bytes), &mut &*spill)?;
                bytes_at(unpacked.insert(spill), start, bytes)
            };
            self.storages.insert(key.into(), storage);
        }
        Ok(())
    }

    fn read_legacy(&mut self, file: &Arc<File>) -> Result<()> {
        let mut source = BufReader::new(&**file);
        let magic = self.graph.read(&mut source)?;
        let is_torch = matches!(&self.graph.nodes[magic], Node::Opaque(number) if number == MAGIC);
        ensure!(is_torch, "it is a pickle, but not one that `torch.save` wrote");
        let mut next = || self.graph.read(&mut source);
        let [_version, system, root, keys] = [next()?, next()?, next()?, next()?];
        let is_big = self.graph.get(system, "little_endian").and_then(|flag| self.graph.scalar(flag));
        ensure!(is_big.as_deref() != Some("false"), BIG_ENDIAN);

        let storages = (0..self.graph.nodes.len()).filter_map(|id| Storage::of(&self.graph, id).ok());
        let widths: HashMap<_, _> = storages.map(|storage| (storage.key, storage.dtype.bitsize() as u64 / 8)).collect();
        let (mut offset, file_bytes) = (source.stream_position()?, file.metadata()?.len());
        for key in self.graph.items(keys).iter().filter_map(|&key| self.graph.text(key)) {
            let width =
                widths.get(key).with_context(|| format!("its storage {key} is of a type that is not supported"))?;
            let (mut count, cut) = ([0; 8], "it is cut short within its values");
            file.read_exact_at(&mut count, offset).ok().context(cut)?;
            let bytes = u64::from_le_bytes(count).saturating_mul(*width);
            ensure!(bytes <= file_bytes - offset - 8, cut);
            self.storages.insert(key.into(), bytes_at(file, offset + 8, bytes));
            offset += 8 + bytes;
        }
        self.root = root;
        Ok(())
    }

    pub(super) fn ensure_plausible(&self, bytes: u64) -> Result<()> {
        ensure!(
            bytes <= self.most_bytes,
            "it describes {} MiB of tensors or more, far more than it holds",
            bytes >> 20
        );
        Ok(())
    }
}
