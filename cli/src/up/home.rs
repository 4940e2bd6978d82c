//! The data folder of `luthier up`.

use std::{
    env,
    fs::{self, File},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use luthier_api::new_token;
use luthier_protocol::atomic;

pub struct Home(PathBuf);

impl Home {
    pub const ADMIN_KEY: &str = "admin.key";
    /// The addresses and process ids.
    pub const RUNNING: &str = "running.json";
    const LOCK: &str = "up.lock";

    pub fn new(folder: Option<PathBuf>) -> Result<Self> {
        let usual = || {
            Some(
                env::var_os("XDG_DATA_HOME")
                    .map(PathBuf::from)
                    .or_else(|| Some(env::home_dir()?.join(".local/share")))?
                    .join("luthier"),
            )
        };
        let folder = folder.or(env::var_os("LUTHIER_DATA_DIR").map(Into::into)).or_else(usual);
        Ok(Self(std::path::absolute(folder.context("there is no home folder; give --data-dir")?)?))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Keeps another `luthier up` out. From here on, whatever this process or its children create is private.
    pub fn claim(&self) -> Result<File> {
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
        let lock = fs::create_dir_all(self.path("logs")).and_then(|()| File::create(self.path(Self::LOCK)));
        let lock = lock.with_context(|| format!("cannot use {} as the data folder", self.0.display()))?;
        // A client may be looking at the lock, and a killed platform's processes take a moment to go.
        for _ in 0..20 {
            if lock.try_lock().is_ok() {
                let _ = fs::remove_file(self.path(Self::RUNNING));
                return Ok(lock);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        bail!("another `luthier up` is using {}", self.0.display())
    }

    /// From the environment, or else from a file that is made on first use.
    pub fn secret(&self, variable: &str, file: &str) -> Result<String> {
        let path = self.path(file);
        if let Some(given) = env::var(variable).ok().filter(|given| !given.is_empty()) {
            return Ok(given);
        }
        if !path.exists() {
            atomic::write_file(&path, format!("{}{}\n", new_token(), new_token()).as_bytes())?;
        }
        Ok(fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?.trim().into())
    }

    /// The URL of the platform that is running here, and its admin key. Once it has stopped, the port may be anyone's.
    pub fn running(&self) -> Option<(String, Option<String>)> {
        File::open(self.path(Self::LOCK)).ok()?.try_lock_shared().err()?;
        let running: serde_json::Value = luthier_arch::read_json(&self.path(Self::RUNNING)).ok()?;
        Some((running["url"].as_str()?.into(), fs::read_to_string(self.path(Self::ADMIN_KEY)).ok()))
    }
}
