//! Metrics of one label, from each row's `(prediction, target)`. A target is 1 where the row has the label, else 0.

use crate::numbers::ranks;

/// Predictions are 0 or 1. `None` where no row has the label or is given it.
pub fn f1(pairs: &[(f64, f64)]) -> Option<f64> {
    let (hits, all) =
        pairs.iter().fold((0.0, 0.0), |(hits, all), (given, due)| (hits + given * due, all + given + due));
    (all > 0.0).then(|| 2.0 * hits / all)
}

/// The chance that a row with the label outscores one without. `None` unless there are both.
pub fn auc(pairs: &[(f64, f64)]) -> Option<f64> {
    let (scores, targets): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
    let positives: f64 = targets.iter().sum();
    let (negatives, rank_sum) =
        (pairs.len() as f64 - positives, ranks(&scores).iter().zip(targets).map(|(rank, due)| rank * due).sum::<f64>());
    (positives * negatives > 0.0).then(|| (rank_sum - positives * (positives + 1.0) / 2.0) / (positives * negatives))
}
