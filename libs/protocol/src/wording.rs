//! Events as lines of a log, the same for a local run and on the platform.

use crate::{Event, Scores};

impl Event {
    /// What is logged beside an evaluation's scores.
    pub fn describe_glimpse(&self) -> Option<String> {
        match self {
            Self::Evaluated { step, estimated_train_loss, .. } => {
                Some(format!("training loss at step {step}: about {:.4}", (*estimated_train_loss)?))
            }
            Self::Sample { step, prompt, text } => Some(format!("sample at step {step}:\n{prompt}{text}")),
            _ => None,
        }
    }

    pub fn describe_step(&self) -> Option<String> {
        let Self::Step { step, loss, learning_rate, tokens, seconds, peak_memory_mib, .. } = self else { return None };
        let (speed, memory) =
            (*tokens as f64 / seconds, peak_memory_mib.iter().map(|(device, mib)| format!(", {device} {mib} MiB")));
        Some(format!(
            "step {step}: loss {loss:.4}, learning rate {learning_rate:.3e}, {:.0} ms, {speed:.0} tokens/s{}",
            seconds * 1e3,
            memory.collect::<String>()
        ))
    }

    /// What a `Started` event says of the run.
    pub fn describe_start(&self) -> Option<String> {
        let Self::Started { steps, train_rows, validation_rows, parameters, trained_parameters, environment, .. } =
            self
        else {
            return None;
        };
        let threads =
            if environment.device == "cpu" { format!(" (threads: {})", environment.threads) } else { String::new() };
        if *steps == 0 {
            return Some(format!(
                "scoring {validation_rows} rows on {}{threads} in {}",
                environment.device, environment.precision
            ));
        }
        Some(format!(
            "training {} of {} parameters on {}{threads} in {}: {train_rows} rows, {validation_rows} for validation, {steps} steps",
            with_commas(*trained_parameters),
            with_commas(*parameters),
            environment.device,
            environment.precision,
        ))
    }
}

pub fn describe_evaluation(step: usize, scores: &Scores) -> String {
    format!("validation at step {step}: {}", describe_scores(scores))
}

pub fn describe_scores(scores: &Scores) -> String {
    let describe = |(name, score): (&String, &f64)| {
        if *score < 1e9 { format!("{name} {score:.4}") } else { format!("{name} {score:.2e}") }
    };
    scores.iter().map(describe).collect::<Vec<_>>().join(", ")
}

fn with_commas(count: u64) -> String {
    if count < 1000 { count.to_string() } else { format!("{},{:03}", with_commas(count / 1000), count % 1000) }
}
