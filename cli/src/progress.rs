//! Progress bars and log lines on standard error.

use std::{
    io::{self, Write},
    sync::{LazyLock, Mutex, PoisonError},
    time::{Duration, Instant},
};

use indicatif::{HumanCount, HumanDuration, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use luthier_fetch::Download;
use luthier_protocol::{Event, Scores};

/// Without a terminal there is no bar, and a line is logged this often.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// The weight of the newest step in the smoothed speed.
const SMOOTHING: f64 = 0.1;
const SILENT_DOWNLOAD_BYTES: u64 = 10 << 20;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub fn log(line: &str) {
    // A closed terminal must not end a run.
    let _ = BARS.suspend(|| writeln!(io::stderr(), "{line}"));
}

fn bar(length: u64, template: &str) -> ProgressBar {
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
            Event::Started {
                step,
                steps,
                train_rows,
                validation_rows,
                parameters,
                trained_parameters,
                ref environment,
            } => {
                let threads = if environment.device == "cpu" {
                    format!(" (threads: {})", environment.threads)
                } else {
                    String::new()
                };
                log(&format!(
                    "training {} of {} parameters on {}{threads} in {}: {train_rows} rows, {validation_rows} for validation, {steps} steps",
                    HumanCount(trained_parameters),
                    HumanCount(parameters),
                    environment.device,
                    environment.precision,
                ));
                let bar = bar(steps as u64, "[{bar:20}] {pos}/{len}  {wide_msg}").with_position(step as u64);
                bar.tick();
                self.bar = Some(bar);
            }
            Event::Step { step, loss, tokens, seconds, .. } => {
                self.show_step(step as u64, loss, [1.0, tokens as f64, seconds])
            }
            Event::Evaluated { step, ref scores } => {
                log(&format!("validation at step {step}: {}", describe_scores(scores)))
            }
            _ => {}
        }
    }

    fn show_step(&mut self, step: u64, loss: f64, newest: [f64; 3]) {
        let Some(bar) = &self.bar else { return };
        self.recent = std::array::from_fn(|index| self.recent[index] * (1.0 - SMOOTHING) + newest[index]);
        let ([steps, tokens, seconds], total) = (self.recent, bar.length().unwrap_or(step));
        let left = Duration::try_from_secs_f64((total - step) as f64 * seconds / steps).unwrap_or_default();
        let message = format!("loss {loss:.4}  {:.0} tokens/s  {} left", tokens / seconds, HumanDuration(left));
        if BARS.is_hidden() && (step == total || self.logged.is_none_or(|logged| logged.elapsed() >= LOG_INTERVAL)) {
            log(&format!("step {step}/{total}  {message}"));
            self.logged = Some(Instant::now());
        }
        bar.set_position(step);
        bar.set_message(message);
    }
}

pub fn describe_scores(scores: &Scores) -> String {
    let describe = |(name, score): (&String, &f64)| {
        if *score < 1e9 { format!("{name} {score:.4}") } else { format!("{name} {score:.2e}") }
    };
    scores.iter().map(describe).collect::<Vec<_>>().join(", ")
}
