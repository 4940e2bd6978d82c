//! Scoring the model as it stands on the validation rows.

use std::{collections::BTreeMap, time::Instant};

use anyhow::{Result, ensure};
use luthier_prompts::Rows;
use luthier_protocol::{Event, Failure, Sampling, Scores};
use luthier_recipe::{BleuTokenizer, Evaluation as Settings, Metric, Task};
use luthier_scores::{judge::Verdict, mean, text};

use super::{objective::Measured, trainer::Trainer};
use crate::generate::generate;

/// Rows packed together for evaluation, and sequences generated together.
pub const ROWS_AT_A_TIME: usize = 256;
const SEQUENCES_AT_A_TIME: usize = 128;

#[derive(Clone)]
pub struct Evaluation {
    pub step: usize,
    pub rows: Vec<Measured>,
    /// These two are empty unless a metric needs them.
    pub answers: Vec<String>,
    pub verdicts: Vec<Result<Verdict, String>>,
    pub scores: Scores,
    pub answers_per_second: Option<f64>,
}

impl Trainer<'_> {
    /// On the first `count` rows. The weights are those of `step`.
    pub(super) fn assess(&self, rows: &Rows, count: usize, step: usize) -> Result<Evaluation> {
        let (settings, measured) =
            (&self.job.recipe.evaluation, self.measure_rows(rows, &(0..count).collect::<Vec<_>>())?);
        let mut scores = self.scores(&measured);
        ensure!(
            scores.values().all(|score| score.is_finite()),
            Failure::diverged(&format!("the validation loss is not finite at step {step}"))
        );

        let start = Instant::now();
        let answers =
            self.answers(rows, if settings.metrics().iter().any(|metric| metric.needs_text()) { count } else { 0 })?;
        let answers_per_second = (!answers.is_empty()).then(|| answers.len() as f64 / start.elapsed().as_secs_f64());
        let targets = (0..answers.len()).map(|row| Ok(self.question(rows, row)?.1)).collect::<Result<Vec<_>>>()?;
        scores.extend(text_scores(settings, &answers.iter().zip(&targets).collect::<Vec<_>>(), false));
        let verdicts = settings
            .judge
            .as_ref()
            .map_or(Ok(Vec::new()), |judge| self.judge(judge, rows, &targets, &answers, &mut scores))?;
        Ok(Evaluation { step, rows: measured, answers, verdicts, scores, answers_per_second })
    }

    pub(super) fn measure_rows(&self, rows: &Rows, chosen: &[usize]) -> Result<Vec<Measured>> {
        let measure = |chosen: &[usize]| self.measure(&self.validation_batch(rows, chosen.iter().copied())?, None);
        Ok(chosen.chunks(ROWS_AT_A_TIME).map(measure).collect::<Result<Vec<_>>>()?.concat())
    }

    /// A row's last prompt or its source, and its answer; of plain text, its first half and the rest.
    pub(super) fn question(&self, rows: &Rows, row: usize) -> Result<(Vec<u32>, String)> {
        let mut example = rows.get(row)?;
        example.sequences.truncate(if self.job.recipe.task == Task::Seq2seq { 1 } else { usize::MAX });
        let mut ids = example.sequences.pop().unwrap_or_default().ids;
        let rest = ids.split_off(example.prompt_tokens);
        Ok((ids, if self.job.recipe.task == Task::Text { self.model.format.decode(&rest)? } else { example.answer }))
    }

    pub(super) fn sampling(&self) -> Sampling {
        let settings = self.job.recipe.evaluation.clone();
        Sampling {
            max_new_tokens: settings.max_new_tokens.unwrap_or(Settings::USUAL_NEW_TOKENS),
            min_new_tokens: settings.min_new_tokens,
            max_seconds: settings.max_seconds,
            beams: settings.beams,
            repetition_penalty: settings.repetition_penalty,
            temperature: settings.temperature,
            top_k: settings.top_k,
            top_p: settings.top_p,
            stop: settings.stop,
            seed: self.job.recipe.training.seed,
        }
    }

    /// To the first `count` rows.
    pub(super) fn answers(&self, rows: &Rows, count: usize) -> Result<Vec<String>> {
        let (sampling, mut answers) = (self.sampling(), vec![String::new(); count]);
        if count > 0 {
            self.journal.record(&Event::Note { message: format!("answering {count} validation rows") })?;
        }
        for first in (0..count).step_by(ROWS_AT_A_TIME) {
            let mut questions = (first..count.min(first + ROWS_AT_A_TIME))
                .map(|row| Ok((row, self.question(rows, row)?)))
                .collect::<Result<Vec<_>>>()?;
            // Rows whose own answers are of a length tend to end together.
            questions.sort_by_key(|(_, (_, target))| target.len());
            let longest = questions
                .iter()
                .map(|(_, (prompt, _))| prompt.len())
                .max()
                .unwrap_or(0)
                .saturating_add(sampling.max_new_tokens);
            let fitting =
                self.job.budget.footprint.cache_tokens(self.hardware.memory()?.dependable, self.limits.tokens)
                    / longest;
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
pub fn text_scores(settings: &Settings, pairs: &[(&String, &String)], is_one_row: bool) -> Scores {
    let pairs: Vec<_> = pairs.iter().map(|(answer, target)| (answer.trim(), target.trim())).collect();
    let rouge = |order| mean(pairs.iter().map(|&pair| text::rouge(pair, order)));
    let score = |metric: Metric| match metric {
        Metric::Bleu => Some(text::bleu(&pairs, bleu_tokenizer(settings), is_one_row)),
        Metric::Chrf => Some(text::chrf(&pairs)),
        Metric::Rouge1 => rouge(Some(1)),
        Metric::Rouge2 => rouge(Some(2)),
        Metric::RougeL => rouge(None),
        Metric::ExactMatch => mean(pairs.iter().map(|(answer, target)| (answer == target).into())),
        _ => None,
    };
    settings.metrics().iter().filter_map(|&metric| Some((metric.to_string(), score(metric)?))).collect()
}

fn bleu_tokenizer(settings: &Settings) -> BleuTokenizer {
    settings.bleu_tokenizer.unwrap_or(BleuTokenizer::Mteval13a)
}

pub fn signatures(settings: &Settings) -> BTreeMap<String, String> {
    let all = [(Metric::Bleu, text::bleu_signature(bleu_tokenizer(settings))), (Metric::Chrf, text::chrf_signature())];
    all.into_iter()
        .filter(|(metric, _)| settings.metrics().contains(metric))
        .map(|(metric, signature)| (metric.to_string(), signature))
        .collect()
}
