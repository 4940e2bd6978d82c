//! Scoring the model as it stands on the validation rows.

use anyhow::{Result, ensure};
use luthier_arch::Footprint;
use luthier_prompts::Rows;
use luthier_protocol::{Event, Failure, Sampling, Scores};
use luthier_recipe::{Metric, Task};
use luthier_scores::{judge::Verdict, mean, text};

use super::{objective::Measured, trainer::Trainer};
use crate::generate::generate;

/// Rows packed together for evaluation, and sequences generated together.
pub const ROWS_AT_A_TIME: usize = 256;
const SEQUENCES_AT_A_TIME: usize = 32;

#[derive(Clone)]
pub struct Evaluation {
    pub step: usize,
    pub rows: Vec<Measured>,
    /// These two are empty unless a metric needs them.
    pub answers: Vec<String>,
    pub verdicts: Vec<Result<Verdict, String>>,
    pub scores: Scores,
}

impl Trainer<'_> {
    /// On the first `count` rows. The weights are those of `step`.
    pub(super) fn assess(&self, rows: &Rows, count: usize, step: usize) -> Result<Evaluation> {
        let (settings, mut measured) = (&self.job.recipe.evaluation, Vec::new());
        for first in (0..count).step_by(ROWS_AT_A_TIME) {
            measured
                .extend(self.measure(&self.validation_batch(rows, first..count.min(first + ROWS_AT_A_TIME))?, None)?);
        }
        let mut scores = self.scores(&measured);
        ensure!(
            scores.values().all(|score| score.is_finite()),
            Failure::diverged(&format!("the validation loss is not finite at step {step}"))
        );

        let answers =
            self.answers(rows, if settings.metrics().iter().any(|metric| metric.needs_text()) { count } else { 0 })?;
        let targets = (0..answers.len()).map(|row| Ok(self.question(rows, row)?.1)).collect::<Result<Vec<_>>>()?;
        scores.extend(text_scores(settings.metrics(), &answers.iter().zip(&targets).collect::<Vec<_>>(), false));
        let verdicts = settings
            .judge
            .as_ref()
            .map_or(Ok(Vec::new()), |judge| self.judge(judge, rows, &targets, &answers, &mut scores))?;
        Ok(Evaluation { step, rows: measured, answers, verdicts, scores })
    }

    /// A row's last prompt and its answer; of plain text, its first half and the rest.
    pub(super) fn question(&self, rows: &Rows, row: usize) -> Result<(Vec<u32>, String)> {
        let mut example = rows.get(row)?;
        let mut ids = example.sequences.pop().unwrap_or_default().ids;
        let rest = ids.split_off(example.prompt_tokens);
        Ok((ids, if self.job.recipe.task == Task::Text { self.model.format.decode(&rest)? } else { example.answer }))
    }

    /// To the first `count` rows.
    pub(super) fn answers(&self, rows: &Rows, count: usize) -> Result<Vec<String>> {
        let (settings, mut answers) = (self.job.recipe.evaluation.clone(), vec![String::new(); count]);
        let sampling = Sampling {
            max_new_tokens: settings.max_new_tokens,
            min_new_tokens: settings.min_new_tokens,
            max_seconds: settings.max_seconds,
            beams: settings.beams,
            repetition_penalty: settings.repetition_penalty,
            temperature: settings.temperature,
            top_k: settings.top_k,
            top_p: settings.top_p,
            stop: settings.stop,
            seed: self.job.recipe.training.seed,
        };
        if count > 0 {
            self.journal.record(&Event::Note { message: format!("answering {count} validation rows") })?;
        }
        for first in (0..count).step_by(ROWS_AT_A_TIME) {
            let mut questions = (first..count.min(first + ROWS_AT_A_TIME))
                .map(|row| Ok((row, self.question(rows, row)?)))
                .collect::<Result<Vec<_>>>()?;
            // Rows whose own answers are of a length tend to end together.
            questions.sort_by_key(|(_, (_, target))| target.len());
            // The caches get the memory that a pass's activations had.
            let Footprint { token_bytes, cache_token_bytes, .. } = self.job.budget.footprint;
            let longest = questions
                .iter()
                .map(|(_, (prompt, _))| prompt.len())
                .max()
                .unwrap_or(0)
                .saturating_add(sampling.max_new_tokens);
            let fitting = (self.limits.tokens as u64 * token_bytes / cache_token_bytes) as usize / longest;
            for group in questions.chunks((fitting.min(SEQUENCES_AT_A_TIME) / sampling.beams).max(1)) {
                let prompts: Vec<_> = group.iter().map(|(_, (prompt, _))| prompt.as_slice()).collect();
                let generated = generate(&self.model, &prompts, &sampling, self.caller, |_| {})?;
                group.iter().zip(generated).for_each(|((row, _), answer)| answers[*row] = answer.text);
                self.ensure_not_stopped()?;
            }
        }
        Ok(answers)
    }
}

/// Of `(answer, target)` pairs, without the spaces round them.
pub fn text_scores(metrics: &[Metric], pairs: &[(&String, &String)], is_one_row: bool) -> Scores {
    let pairs: Vec<_> = pairs.iter().map(|(answer, target)| (answer.trim(), target.trim())).collect();
    let rouge = |order| mean(pairs.iter().map(|&pair| text::rouge(pair, order)));
    let score = |metric: Metric| match metric {
        Metric::Bleu => Some(text::bleu(&pairs, is_one_row)),
        Metric::Chrf => Some(text::chrf(&pairs)),
        Metric::Rouge1 => rouge(Some(1)),
        Metric::Rouge2 => rouge(Some(2)),
        Metric::RougeL => rouge(None),
        Metric::ExactMatch => mean(pairs.iter().map(|(answer, target)| (answer == target).into())),
        _ => None,
    };
    metrics.iter().filter_map(|&metric| Some((metric.to_string(), score(metric)?))).collect()
}
