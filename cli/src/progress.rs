//! What the terminal shows: progress bars and log lines on standard error, and tables.

use std::{
    io::{self, Write},
    sync::{LazyLock, Mutex, PoisonError},
    time::{Duration, Instant},
};

use comfy_table::{Table, presets};
use indicatif::{HumanDuration, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use luthier_fetch::Download;
use luthier_protocol::{Event, JobProgress, describe_evaluation};

/// Without a terminal there is no bar, and a line is logged this often.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// The weight of the newest step in the smoothed speed.
const SMOOTHING: f64 = 0.1;
const SILENT_DOWNLOAD_BYTES: u64 = 10 << 20;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub fn log(line: &str) {
    // A closed terminal must not end a run.
    let _ = BARS.suspend(|| writeln!(io::stderr(), "{}", printable(line)));
}

/// Control characters in users' text must not reach the terminal as commands.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && !c.is_whitespace(), "\u{fffd}")
}

pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .add_rows(rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>()));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

pub fn bar(length: u64, template: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
    BARS.add(ProgressBar::new(length).with_style(style).with_finish(ProgressFinish::AndClear))
}

pub fn download_display() -> impl Fn(Download) + Send + Sync {
    let current: Mutex<Option<ProgressBar>> = Mutex::default();
    move |Download { file, bytes, total_bytes }| {
        let mut current = current.lock().unwrap_or_else(PoisonError::into_inner);
        current.take_if(|bar| bar.message() != file);
        if total_bytes > SILENT_DOWNLOAD_BYTES && bytes < total_bytes {
            let begin = || {
                log(&format!("downloading {file}"));
                bar(total_bytes, "[{bar:30}] {bytes}/{total_bytes}, {eta} left").with_message(file)
            };
            current.get_or_insert_with(begin).set_position(bytes);
        }
    }
}

/// The bar of a job's current stage.
#[derive(Default)]
pub struct JobDisplay(Option<ProgressBar>);

impl JobDisplay {
    pub fn show(&mut self, progress: Option<JobProgress>) {
        let JobProgress { stage, bytes, total_bytes } = progress.unwrap_or_default();
        let is_over = stage.is_empty() || total_bytes.is_some_and(|total| bytes >= total);
        self.0.take_if(|bar| is_over || bar.message() != stage || bar.length() != total_bytes.or(Some(0)));
        if !is_over {
            let template =
                if total_bytes.is_some() { "{msg} [{bar:30}] {bytes}/{total_bytes}" } else { "{spinner} {msg}" };
            let bar =
                self.0.get_or_insert_with(|| bar(total_bytes.unwrap_or(0), template).with_message(printable(&stage)));
            bar.set_position(bytes);
            bar.tick();
        }
    }
}

/// Before a result is printed.
pub fn clear() {
    let _ = BARS.clear();
}

pub struct RowCounter {
    bar: ProgressBar,
    rows: std::cell::Cell<u64>,
}

impl RowCounter {
    pub fn new(work: &'static str) -> Self {
        Self { bar: bar(0, "{spinner} {msg}: {human_pos} rows").with_message(work), rows: 0.into() }
    }

    pub fn count(&self) {
        self.rows.update(|rows| rows + 1);
        if self.rows.get().is_multiple_of(4096) {
            self.bar.set_position(self.rows.get());
        }
    }
}

#[derive(Default)]
pub struct TrainingDisplay {
    bar: Option<ProgressBar>,
    logged: Option<Instant>,
    /// Decaying sums of steps, tokens and seconds.
    recent: [f64; 3],
}

impl TrainingDisplay {
    pub fn show(&mut self, event: &Event) {
        match *event {
            Event::Started { step, steps, .. } => {
                event.describe_start().inspect(|line| log(line));
                self.begin(step as u64, steps as u64);
            }
            Event::Step { step, loss, tokens, seconds, .. } => self.show_step(step as u64, loss, tokens, seconds),
            Event::Evaluated { step, ref scores, .. } => log(&describe_evaluation(step, scores)),
            _ => {}
        }
        event.describe_glimpse().inspect(|line| log(line));
    }

    pub fn begin(&mut self, step: u64, steps: u64) {
        self.bar.insert(bar(steps, "[{bar:20}] {pos}/{len}  {wide_msg}").with_position(step)).tick();
    }

    pub fn show_step(&mut self, step: u64, loss: f64, tokens: u64, seconds: f64) {
        let newest = [1.0, tokens as f64, seconds];
        let Some(bar) = &self.bar else { return };
        self.recent = std::array::from_fn(|index| self.recent[index] * (1.0 - SMOOTHING) + newest[index]);
        let ([steps, tokens, seconds], total) = (self.recent, bar.length().unwrap_or(step));
        let left = Duration::try_from_secs_f64(total.saturating_sub(step) as f64 * seconds / steps).unwrap_or_default();
        let message = format!("loss {loss:.4}  {:.0} tokens/s  {} left", tokens / seconds, HumanDuration(left));
        if BARS.is_hidden() && (step == total || self.logged.is_none_or(|logged| logged.elapsed() >= LOG_INTERVAL)) {
            log(&format!("step {step}/{total}  {message}"));
            self.logged = Some(Instant::now());
        }
        bar.set_position(step);
        bar.set_message(message);
    }
}
