//! Zip archives: those that users bring, and those that hold an artifact's files.

use std::{
    fs::{self, File},
    io::{BufReader, BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use luthier_api::RunFile;
use luthier_protocol::{Meter, atomic};
use walkdir::WalkDir;
use zip::{CompressionMethod, ZipArchive, ZipWriter, write::SimpleFileOptions};

const MOST_ENTRIES: usize = 100_000;

/// Each file within `folder`, and its path there.
pub fn files_in(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let entries = WalkDir::new(folder).sort_by_file_name().into_iter().collect::<Result<Vec<_>, _>>()?;
    let files = entries.into_iter().filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path);
    files.map(|path| Ok((path.strip_prefix(folder)?.to_string_lossy().into(), path))).collect()
}

/// Gives the one file that has all of `folder`'s, and where each starts in it. They are not compressed, so that each
/// can be read from its place.
pub fn pack(folder: &Path, zip: PathBuf, meter: &Meter) -> Result<(PathBuf, Vec<(RunFile, u64)>)> {
    let (found, mut files) = (files_in(folder)?, Vec::new());
    meter.begin("packing", found.iter().flat_map(|(_, path)| path.metadata()).map(|file| file.len()).sum());
    let mut archive =
        (found.len() > 1).then(|| File::create(&zip)).transpose()?.map(BufWriter::new).map(ZipWriter::new);
    for (name, path) in &found {
        let (mut hasher, bytes) = (blake3::Hasher::new(), path.metadata()?.len());
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .large_file(bytes >= u32::MAX.into());
        archive.iter_mut().try_for_each(|archive| archive.start_file(name, options))?;
        meter.pass(File::open(path)?, |bytes| {
            rayon::join(
                || archive.iter_mut().try_for_each(|archive| archive.write_all(bytes)),
                || _ = hasher.update(bytes),
            )
            .0
        })?;
        files.push((RunFile { path: name.clone(), bytes: bytes as i64, hash: hasher.finalize().to_string() }, 0));
        archive.iter().try_for_each(|_| fs::remove_file(path))?;
    }
    let Some(archive) = archive else { return Ok((found.into_iter().next().context("nothing was made")?.1, files)) };
    archive.finish()?.flush()?;
    let mut archive = ZipArchive::new(File::open(&zip)?)?;
    for (index, (_, start)) in files.iter_mut().enumerate() {
        *start = archive.by_index_raw(index)?.data_start().context("an entry has no place")?;
    }
    Ok((zip, files))
}

/// Gives the folder that has its content, which is `folder` or the one folder that was zipped. A link becomes a copy of
/// the archive's file that it leads to, as H2O's checkpoint may be one; any other is passed over.
pub fn unpack(path: &Path, folder: &Path, meter: &Meter) -> Result<PathBuf> {
    let mut archive =
        ZipArchive::new(BufReader::new(File::open(path)?)).ok().context("it is not a whole zip archive")?;
    ensure!(archive.len() <= MOST_ENTRIES, "the archive has more than {MOST_ENTRIES} entries");
    let bytes = (0..archive.len())
        .map(|index| Ok(archive.by_index_raw(index)?.size()))
        .try_fold(0u64, |sum, bytes: Result<u64>| anyhow::Ok(sum.saturating_add(bytes?)))?;
    ensure!(
        bytes <= 32 * path.metadata()?.len() + (256 << 20),
        "the archive unpacks to {} MiB, far more than weights compress by",
        bytes >> 20
    );
    atomic::ensure_room(folder, bytes)?;
    meter.begin("unpacking", bytes);
    let mut links = Vec::new();
    for index in 0..archive.len() {
        let entry = archive.by_index(index)?;
        // Windows' own archiver once wrote backslashes.
        let name = entry.name()?.replace('\\', "/");
        let parts: Vec<_> = name.split('/').filter(|part| !["", "."].contains(part)).collect();
        ensure!(!parts.contains(&".."), "the archive names a file outside itself: {name:.200}");
        if name.ends_with('/')
            || parts.is_empty()
            || parts.iter().any(|part| part.starts_with('.') || *part == "__MACOSX")
        {
            continue;
        }
        let (target, is_link, size) = (folder.join(parts.join("/")), entry.is_symlink(), entry.size());
        let write = || {
            fs::create_dir_all(target.parent().unwrap_or(folder))?;
            if is_link {
                links.push((target.clone(), std::io::read_to_string(entry.take(4096))?));
                return Ok(());
            }
            let mut file = File::create(&target)?;
            meter.pass(entry.take(size + 1), |bytes| file.write_all(bytes))
        };
        write().with_context(|| format!("cannot unpack {name:.200}"))?;
    }
    for (link, target) in links.iter().take(1000) {
        let parts: Vec<_> =
            target.split('/').rev().take(2).filter(|part| !part.starts_with('.') && !part.is_empty()).collect();
        let mut places =
            (1..=parts.len()).rev().map(|count| link.with_file_name(parts[..count].iter().rev().collect::<PathBuf>()));
        places.find(|place| place.is_file()).into_iter().try_for_each(|place| fs::hard_link(place, link))?;
    }
    let top: Vec<_> =
        fs::read_dir(folder).ok().context("the archive is empty")?.flatten().map(|entry| entry.path()).collect();
    Ok(match &top[..] {
        [only] if only.is_dir() && !only.ends_with("checkpoints") => only.clone(),
        _ => folder.into(),
    })
}
