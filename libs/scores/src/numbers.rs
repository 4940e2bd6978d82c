//! Correlations of `(prediction, target)` pairs.

use crate::mean;

pub fn pearson(pairs: &[(f64, f64)]) -> Option<f64> {
    let (left, right) = (mean(pairs.iter().map(|pair| pair.0))?, mean(pairs.iter().map(|pair| pair.1))?);
    let sum = |term: fn(f64, f64) -> f64| pairs.iter().map(|(x, y)| term(x - left, y - right)).sum::<f64>();
    let varies = pairs.iter().any(|pair| pair.0 != pairs[0].0) && pairs.iter().any(|pair| pair.1 != pairs[0].1);
    varies.then(|| sum(|x, y| x * y) / (sum(|x, _| x * x) * sum(|_, y| y * y)).sqrt())
}

pub fn spearman(pairs: &[(f64, f64)]) -> Option<f64> {
    let (left, right): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
    pearson(&ranks(&left).into_iter().zip(ranks(&right)).collect::<Vec<_>>())
}

/// From 1. Equal values share the mean of their ranks.
pub(crate) fn ranks(values: &[f64]) -> Vec<f64> {
    let (mut order, mut ranks, mut passed): (Vec<_>, _, _) = ((0..values.len()).collect(), vec![0.0; values.len()], 0);
    order.sort_by(|&a, &b| values[a].total_cmp(&values[b]));
    for tied in order.chunk_by(|&a, &b| values[a] == values[b]) {
        tied.iter().for_each(|&index| ranks[index] = passed as f64 + (tied.len() + 1) as f64 / 2.0);
        passed += tied.len();
    }
    ranks
}
