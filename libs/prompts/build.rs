//! Cached tokens are named after the code that made them, so that no change to it can leave stale ones.

use std::hash::{DefaultHasher, Hash, Hasher};

fn main() -> std::io::Result<()> {
    let mut hasher = DefaultHasher::new();
    for place in ["src", "../tables/src", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={place}");
        for entry in walkdir::WalkDir::new(place).sort_by_file_name() {
            let entry = entry?;
            entry.file_type().is_file().then(|| std::fs::read(entry.path())).transpose()?.hash(&mut hasher);
        }
    }
    println!("cargo::rustc-env=SOURCE_HASH={:x}", hasher.finish());
    Ok(())
}
