//! The zip archive that `torch.package.PackageImporter` reads.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::File,
    io::{BufReader, BufWriter, Write},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use luthier_protocol::{Meter, atomic};
use serde_json::Value;
use sha2::{Digest, Sha256};
use zip::{CompressionMethod, ZipArchive, ZipWriter, write::SimpleFileOptions};

use super::{LOADER, sources::imports, top};
use crate::{
    torch::pickle::{Graph, Id, Node},
    view::View,
};

const FORMAT: u32 = 1;
const ROOT: &str = "package";
const LOADER_SOURCE: &str = include_str!("../../python/luthier_package.py");

pub struct Contents {
    header: Value,
    pub files: Vec<(String, Vec<u8>)>,
    /// Those that it imports from where it is loaded.
    pub modules: BTreeSet<String>,
    storages: BTreeMap<String, View>,
}

pub fn is_package(path: &Path) -> bool {
    let archive = File::open(path).ok().and_then(|file| ZipArchive::new(BufReader::new(file)).ok());
    archive.is_some_and(|archive| archive.file_names().flatten().any(|name| name.ends_with("/.data/extern_modules")))
}

impl Contents {
    pub fn new(header: Value) -> Self {
        // Pickles before protocol 3 call the first two by older names.
        let usual = ["builtins", "copyreg", "collections"].map(String::from).into_iter();
        let modules = usual.chain(imports(LOADER_SOURCE).iter().map(|module| top(module).into())).collect();
        Self { header, files: vec![(format!("{LOADER}.py"), LOADER_SOURCE.into())], modules, storages: BTreeMap::new() }
    }

    /// With the storages of its tensors, which load on the CPU wherever they were saved.
    pub fn add_pickle(
        &mut self,
        path: &str,
        graph: &mut Graph,
        root: Id,
        storages: &HashMap<String, View>,
    ) -> Result<()> {
        let cpu = graph.add_text("cpu");
        for id in graph.pickle(root)?.1 {
            let Node::Persistent(reference) = graph.nodes[id] else { continue };
            let [word, class, key, _, count, ..] = *graph.items(reference) else {
                bail!("a tensor's description is damaged")
            };
            let name = graph.text(key).filter(|name| name.chars().all(|c| c.is_ascii_alphanumeric()));
            let (name, stored) =
                name.and_then(|name| storages.get_key_value(name)).context("a tensor's values are missing")?;
            self.storages.insert(format!(".data/{name}.storage"), stored.clone());
            graph.nodes[reference] = Node::Tuple(vec![word, class, key, cpu, count]);
        }
        self.files.push((path.into(), graph.pickle(root)?.0));
        Ok(())
    }

    pub fn write(mut self, output: &Path, meter: &Meter) -> Result<()> {
        self.modules.retain(|module| !["__builtin__", "torch_package_importer", "model"].contains(&module.as_str()));
        self.files.push((
            ".data/extern_modules".into(),
            self.modules.iter().flat_map(|module| [module, "\n"]).collect::<String>().into(),
        ));
        self.files.push((".data/version".into(), "6\n".into()));
        let mut names = BTreeSet::new();
        ensure!(self.files.iter().all(|(name, _)| names.insert(name)), "its source has a file called {LOADER}.py");
        let bytes = self.storages.values().map(View::bytes).sum();
        atomic::ensure_room(output, bytes)?;
        meter.begin("packing", bytes);

        let (mut archive, mut checksums) = (ZipWriter::new(BufWriter::new(File::create(output)?)), BTreeMap::new());
        let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).with_alignment(64);
        for (name, bytes) in &self.files {
            archive.start_file(format!("{ROOT}/{name}"), stored)?;
            archive.write_all(bytes)?;
            checksums.insert(name, hex::encode(Sha256::digest(bytes)));
        }
        for (name, view) in &self.storages {
            archive.start_file(format!("{ROOT}/{name}"), stored.large_file(view.bytes() >= u32::MAX.into()))?;
            let mut hasher = Sha256::new();
            for start in (0..view.elements()).step_by(1 << 22) {
                let bytes: Vec<u8> = view.read_as(start, (view.elements() - start).min(1 << 22))?;
                rayon::join(|| archive.write_all(&bytes), || hasher.update(&bytes)).0?;
                meter.advance(bytes.len() as u64)?;
            }
            checksums.insert(name, hex::encode(hasher.finalize()));
        }
        let mut header = self.header;
        (header["format"], header["luthier"]) = (FORMAT.into(), env!("CARGO_PKG_VERSION").into());
        header["sha256"] = serde_json::json!(checksums);
        archive.start_file(format!("{ROOT}/package_header/package_header.json"), stored)?;
        serde_json::to_writer_pretty(&mut archive, &header)?;
        Ok(archive.finish()?.flush()?)
    }
}
