//! How the engine is started, by the command line and by workers alike.

use std::{
    env, fs,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Stdio},
};

use anyhow::{Result, ensure};

const LIBTORCH_VERSION: &str = "2.11.";
/// How the dynamic loader exits when a library is missing.
const LOADER_FAILED: i32 = 127;
const SIGKILL: i32 = 9;

/// The engine's input and output are piped, and it sees no credentials.
pub fn engine_command() -> Result<Command> {
    let program = env::current_exe()?.with_file_name("luthier-engine");
    ensure!(program.exists(), "cannot find {}, which belongs beside `luthier`", program.display());
    let mut command = Command::new(program);
    if let Some(libtorch) = find_libtorch()? {
        let inherited = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
        let folders = [libtorch.join("lib")].into_iter().chain(inherited.iter().flat_map(env::split_paths));
        command.env("LD_LIBRARY_PATH", env::join_paths(folders)?);
    }
    for (name, _) in env::vars_os().filter(|(name, _)| name != "LUTHIER_KERNELS") {
        if ["HF_", "AWS_", "AZURE_", "KAGGLE_", "LUTHIER_", "MLFLOW_", "OPENAI_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            command.env_remove(name);
        }
    }
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    Ok(command)
}

/// Why an engine ended without a last event.
pub fn cause_of_death(status: ExitStatus) -> String {
    match (status.signal(), status.code()) {
        (Some(SIGKILL), _) => "the engine was killed, which most often means that memory ran out".into(),
        (_, Some(LOADER_FAILED)) => format!(
            "the engine cannot load libtorch {LIBTORCH_VERSION}x; run scripts/build, or set LUTHIER_LIBTORCH to that wheel's `torch` folder"
        ),
        _ => format!("the engine ended early ({status})"),
    }
}

/// Where set-up installs.
pub fn tools_folder() -> Option<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    env::var_os("LUTHIER_HOME").map(PathBuf::from).or_else(|| Some(cache?.join("luthier")))
}

/// The `torch` folder of the right wheel: as the user says, as set-up installed it, or as Python has it.
fn find_libtorch() -> Result<Option<PathBuf>> {
    let is_right = |folder: &PathBuf| {
        fs::read_to_string(folder.join("version.py"))
            .is_ok_and(|text| text.contains(&format!("__version__ = '{LIBTORCH_VERSION}")))
    };
    if let Some(folder) = env::var_os("LUTHIER_LIBTORCH").map(PathBuf::from) {
        ensure!(
            is_right(&folder),
            "LUTHIER_LIBTORCH: {} is not the `torch` folder of torch {LIBTORCH_VERSION}x",
            folder.display()
        );
        return Ok(Some(folder));
    }
    let from_python = || {
        // Run from the root, so that no module in the current folder is imported.
        let script = "import importlib.util; print(importlib.util.find_spec('torch').origin, end='')";
        let output = Command::new("python3").args(["-c", script]).current_dir("/").output().ok()?;
        Some(Path::new(str::from_utf8(&output.stdout).ok()?).parent()?.to_owned())
    };
    Ok(tools_folder().map(|home| home.join("libtorch")).filter(is_right).or_else(|| from_python().filter(is_right)))
}
