//! Metrics, as sacreBLEU, `rouge-score` and scikit-learn define them. One that is undefined for its data is `None`.

pub mod judge;
pub mod labels;
pub mod numbers;
pub mod text;

pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}
