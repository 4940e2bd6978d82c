//! Long work on files: its progress, Ctrl-C, and a result that appears whole and overwrites nothing.

use std::{
    fs,
    io::{self, Write},
    path::Path,
    sync::{Arc, LazyLock, Once, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use luthier_api::Dtype;
use luthier_protocol::{BadInput, Meter, atomic};
use serde_json::json;
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag,
};

use crate::{
    INTERRUPTED,
    progress::{JobDisplay, log, printable},
};

static METER: LazyLock<Arc<Meter>> = LazyLock::new(Arc::default);

/// From the first call on, it is shown.
pub fn meter() -> &'static Arc<Meter> {
    static SHOWN: Once = Once::new();
    SHOWN.call_once(|| {
        thread::spawn(|| {
            let mut display = JobDisplay::default();
            loop {
                thread::sleep(Duration::from_millis(200));
                display.show(Some(METER.read()));
            }
        });
    });
    &METER
}

/// Ctrl-C then lets the work clean up, and a second ends it at once.
pub fn stoppable_meter() -> Result<&'static Arc<Meter>> {
    static CAUGHT: Once = Once::new();
    let (mut outcome, stop) = (Ok(()), || METER.is_stopped.clone());
    let catch = |signal| {
        flag::register_conditional_shutdown(signal, INTERRUPTED.into(), stop())
            .and(flag::register(signal, stop()))
            .map(drop)
    };
    CAUGHT.call_once(|| outcome = [SIGINT, SIGTERM].into_iter().try_for_each(catch));
    Ok(outcome.map(|()| meter())?)
}

pub fn is_interrupted() -> bool {
    METER.is_stopped.load(Relaxed)
}

/// With llama.cpp's spellings too.
pub fn parse_dtype(text: &str) -> Result<Dtype> {
    serde_json::from_value(json!(text.to_lowercase())).or_else(|_| text.parse())
}

/// Refuses a name that promises another kind of file than `own`, which `what` describes.
pub fn ensure_honest(output: &Path, own: &[&str], what: &str) -> Result<()> {
    let ending = output.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_known = "safetensors gguf zip pt pth ckpt bin csv json jsonl md".split(' ').any(|known| known == ending);
    if is_known && !own.contains(&ending.as_str()) {
        return Err(anyhow::anyhow!(
            "{} would be {what}, and no .{ending} file; give it another name",
            output.display()
        ))
        .bad_input();
    }
    Ok(())
}

/// Where `output` is to be written, once that is known to be free.
pub fn begin(output: &Path) -> Result<atomic::Aside> {
    if output == "-" {
        return Err(anyhow::anyhow!("the output cannot be printed; name a file or a folder")).bad_input();
    }
    atomic::ensure_new(output).bad_input()?;
    let folder = std::path::absolute(output)?.parent().map(Path::to_owned).unwrap_or_default();
    fs::create_dir_all(folder).with_context(|| format!("cannot write {}", output.display())).bad_input()?;
    atomic::Aside::begin(output)
}

pub fn write_file(output: &Path, write: impl FnOnce(&Path, &Meter) -> Result<Vec<String>>) -> Result<Vec<String>> {
    if output.is_dir() {
        return Err(anyhow::anyhow!("{} is a folder; name the file to create", output.display())).bad_input();
    }
    let aside = begin(output)?;
    let notes = aside.filling(|path| write(path, stoppable_meter()?))?;
    aside.publish().map(|()| notes)
}

pub fn write_folder(output: &Path, fill: impl FnOnce(&Path, &Meter) -> Result<Vec<String>>) -> Result<Vec<String>> {
    let aside = begin(output)?;
    fs::create_dir(aside.path()).with_context(|| format!("cannot write {}", output.display())).bad_input()?;
    let notes = aside.filling(|path| fill(path, stoppable_meter()?))?;
    aside.publish().map(|()| notes)
}

pub fn report(output: &Path, notes: &[String], json: bool) -> Result<()> {
    crate::progress::clear();
    notes.iter().for_each(|note| log(&format!("note: {note}")));
    let line = if json {
        json!({"output": output, "notes": notes}).to_string()
    } else {
        printable(&format!("Wrote {}", output.display()))
    };
    Ok(writeln!(io::stdout(), "{line}")?)
}
