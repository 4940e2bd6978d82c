//! The Python source that a model needs, found by reading its `import` lines.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use walkdir::WalkDir;

use super::top;

const MOST_BYTES: u64 = 256 << 20;

/// Each file's path in the package, and its text.
type Files = Vec<(String, Vec<u8>)>;

pub struct Sources {
    /// Where imports are looked for.
    roots: Vec<PathBuf>,
    /// The one package that may be taken from them, if the folder that was given is one.
    only: Option<String>,
}

/// It may find more than are imported, which does no harm.
pub fn imports(source: &str) -> Vec<String> {
    static IMPORT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?m)(?:^|[;:])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+import|import[ \t]+([\w., \t]+))")
            .expect("a pattern")
    });
    let source = source.trim_start_matches('\u{feff}').replace("\\\r\n", " ").replace("\\\n", " ");
    let lists = IMPORT.captures_iter(&source).filter_map(|found| found.get(1).or(found.get(2)));
    let names = lists.flat_map(|list| list.as_str().split(',')).filter_map(|name| name.split_whitespace().next());
    names.filter(|name| !name.starts_with('.')).map(Into::into).collect()
}

impl Sources {
    /// `folder` is a package, or holds modules and packages, itself or in `src`.
    pub fn new(folder: &Path) -> Result<Self> {
        let folder = folder
            .canonicalize()
            .ok()
            .filter(|folder| folder.is_dir())
            .with_context(|| format!("{} is not a folder of source", folder.display()))?;
        let only = folder
            .file_name()
            .filter(|_| folder.join("__init__.py").exists())
            .map(|name| name.to_string_lossy().into());
        let above = folder.parent().filter(|_| only.is_some()).map(Path::to_owned);
        Ok(Self { roots: above.into_iter().chain([folder.clone(), folder.join("src")]).collect(), only })
    }

    /// The root that has a module's file or folder. What a package imports is never its own submodule of that name.
    fn root_of(&self, module: &str, is_from_package: bool) -> Option<&Path> {
        let (path, first) = (module.replace('.', "/"), top(module));
        let is_name =
            module.split('.').all(|part| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || c == '_'));
        // A folder without `__init__.py` may as well hold logs, so it must have the very module.
        let has = |root: &Path| {
            [format!("{first}.py"), format!("{first}/__init__.py"), format!("{path}.py"), format!("{path}/__init__.py")]
                .iter()
                .any(|file| root.join(file).is_file())
                || fs::read_dir(root.join(&path))
                    .into_iter()
                    .flatten()
                    .flatten()
                    .any(|file| file.path().extension().is_some_and(|end| end == "py"))
        };
        let skipped = self.only.as_ref().is_some_and(|only| only != first);
        self.roots
            .iter()
            .skip(skipped.into())
            .map(PathBuf::as_path)
            .find(|root| is_name && !(skipped && is_from_package) && has(root))
    }

    pub fn has(&self, module: &str) -> bool {
        self.root_of(module, false).is_some()
    }

    /// The name of the one script that defines `name`.
    pub fn script_with(&self, name: &str) -> Result<String> {
        let definition = Regex::new(&format!(r"(?m)^(class|def) {}\b", regex::escape(name)))?;
        let roots = self.roots.iter().skip(self.only.is_some().into());
        let files = roots.flat_map(fs::read_dir).flatten().flatten().map(|file| file.path());
        let defines = |path: &PathBuf| {
            path.extension().is_some_and(|end| end == "py")
                && fs::read_to_string(path).is_ok_and(|text| definition.is_match(&text))
        };
        match &files.filter(defines).collect::<Vec<_>>()[..] {
            [only] => Ok(only.file_stem().unwrap_or_default().to_string_lossy().into()),
            found => {
                bail!("`{name}` was defined in the training script, and {} files of the source define it", found.len())
            }
        }
    }

    /// Every `.py` file of these modules' packages and of those that they import; and the imports that are not here.
    pub fn gather<'a>(&self, modules: impl Iterator<Item = &'a String>) -> Result<(Files, BTreeSet<String>)> {
        let (mut waiting, mut files, mut bytes): (Vec<_>, Files, _) =
            (modules.map(|module| (module.clone(), false)).collect(), Vec::new(), 0);
        let (mut packed, mut outside) = (BTreeSet::new(), BTreeSet::new());
        while let Some((module, is_from_package)) = waiting.pop() {
            let first = top(&module).to_owned();
            let Some(root) = self.root_of(&module, is_from_package) else {
                outside.insert(first);
                continue;
            };
            if !packed.insert(first.clone()) {
                continue;
            }
            let (folder, script) = (root.join(&first), root.join(format!("{first}.py")));
            let start = if script.is_file() && !folder.join("__init__.py").exists() { script } else { folder };
            let is_source = |entry: &walkdir::DirEntry| {
                !entry.file_name().to_string_lossy().starts_with('.') && !entry.path().join("pyvenv.cfg").exists()
            };
            for entry in WalkDir::new(start).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_source)
            {
                let path = entry?.into_path();
                if path.is_file() && path.extension().is_some_and(|end| end == "py") {
                    bytes += path.metadata()?.len();
                    ensure!(bytes <= MOST_BYTES, "the source has more than {} MiB", MOST_BYTES >> 20);
                    let text = fs::read(&path)?;
                    let is_package = self.only.as_ref() == Some(&first);
                    waiting.extend(
                        imports(&String::from_utf8_lossy(&text)).into_iter().map(|module| (module, is_package)),
                    );
                    files.push((path.strip_prefix(root)?.to_string_lossy().into(), text));
                }
            }
        }
        Ok((files, &outside - &packed))
    }
}
