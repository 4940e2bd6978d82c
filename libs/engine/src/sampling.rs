//! Chooses the next token from its logits.

use anyhow::{Result, ensure};
use luthier_protocol::Sampling;

const MAX_STOP_STRINGS: usize = 64;
const MAX_BEAMS: usize = 64;

pub fn check(sampling: &Sampling) -> Result<()> {
    ensure!(sampling.temperature >= 0.0 && sampling.temperature.is_finite(), "the temperature must be 0 or more");
    ensure!(
        sampling.top_k != Some(0) && sampling.max_new_tokens > 0,
        "top-k and the number of new tokens must be 1 or more"
    );
    ensure!((1..=MAX_BEAMS).contains(&sampling.beams), "the beams must be from 1 to {MAX_BEAMS}");
    ensure!(sampling.repetition_penalty > 0.0, "the repetition penalty must be above 0");
    ensure!(sampling.top_p.is_none_or(|top_p| top_p > 0.0 && top_p <= 1.0), "top-p must be above 0 and at most 1");
    ensure!(
        sampling.stop.len() <= MAX_STOP_STRINGS && !sampling.stop.contains(&String::new()),
        "give at most {MAX_STOP_STRINGS} stop strings, none of them empty"
    );
    Ok(())
}

/// Makes the tokens in `seen` less likely, and those in `banned` impossible, as Transformers does.
pub fn penalise(scores: &mut [f32], seen: &[u32], banned: &[u32], sampling: &Sampling) {
    let penalty = sampling.repetition_penalty as f32;
    if penalty != 1.0 {
        for id in seen.iter().collect::<std::collections::HashSet<_>>() {
            let score = &mut scores[*id as usize];
            *score = if *score < 0.0 { *score * penalty } else { *score / penalty };
        }
    }
    banned.iter().for_each(|&id| scores.get_mut(id as usize).into_iter().for_each(|score| *score = f32::NEG_INFINITY));
}

/// `draw` is uniform in `[0, 1)`.
pub fn sample(logits: &[f32], sampling: &Sampling, draw: f64) -> Result<u32> {
    let highest = highest(logits)?;
    if sampling.temperature == 0.0 {
        return Ok(logits.iter().position(|&logit| logit == highest).unwrap_or(0) as u32);
    }
    let candidates = candidates(logits, highest, sampling);
    Ok(candidates[reaching(&candidates, draw * total(&candidates))].0)
}

pub fn highest(logits: &[f32]) -> Result<f32> {
    let highest =
        logits.iter().fold(f32::NEG_INFINITY, |highest, &logit| if logit > highest { logit } else { highest });
    ensure!(highest.is_finite(), "the model's output is not finite");
    Ok(highest)
}

/// The tokens that may be drawn, with their odds: after temperature, then top-k, then top-p, as in Transformers.
pub fn candidates(logits: &[f32], highest: f32, sampling: &Sampling) -> Vec<(u32, f64)> {
    let odds = logits.iter().map(|&logit| (f64::from(logit - highest) / sampling.temperature).exp());
    let mut candidates: Vec<(u32, f64)> = (0..).zip(odds).collect();
    let likelier_first = |a: &(u32, f64), b: &(u32, f64)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    if let Some(top_k) = sampling.top_k.filter(|&top_k| top_k < candidates.len()) {
        candidates.select_nth_unstable_by(top_k, likelier_first);
        candidates.truncate(top_k);
    }
    if let Some(top_p) = sampling.top_p {
        let whole = total(&candidates);
        // All the tokens below this floor together are too few to matter, and need no sorting.
        let floor = (1.0 - top_p) * whole / candidates.len() as f64;
        candidates.retain(|&(_, odds)| odds >= floor);
        candidates.sort_unstable_by(likelier_first);
        candidates.truncate(reaching(&candidates, top_p * whole) + 1);
    }
    candidates
}

fn total(candidates: &[(u32, f64)]) -> f64 {
    candidates.iter().map(|(_, odds)| odds).sum()
}

/// The first candidate at which the running total passes `mass`.
fn reaching(candidates: &[(u32, f64)], mut mass: f64) -> usize {
    let passes = |(_, odds): &(u32, f64)| {
        mass -= odds;
        mass < 0.0
    };
    candidates.iter().position(passes).unwrap_or(candidates.len() - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_drawn_in_the_right_shares() {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        for (temperature, top_k, top_p, expected) in [
            (0.0, None, None, [0, 630, 0, 0]),
            (1.0, None, None, [63, 252, 126, 189]),
            (0.5, None, None, [21, 336, 84, 189]),
            (1.0, Some(3), None, [0, 280, 140, 210]),
            (1.0, None, Some(0.65), [0, 360, 0, 270]),
            (1.0, Some(2), Some(0.55), [0, 630, 0, 0]),
        ] {
            let sampling = Sampling { temperature, top_k, top_p, ..Sampling::default() };
            let mut counts = [0; 4];
            (0..630).for_each(|draw| {
                counts[sample(&logits, &sampling, (f64::from(draw) + 0.5) / 630.0).unwrap() as usize] += 1
            });
            assert_eq!(counts, expected, "{sampling:?}");
        }
    }
}
