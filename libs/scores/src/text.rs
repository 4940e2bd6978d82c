//! Metrics of generated text, from `(prediction, reference)` pairs.

use std::{collections::HashMap, hash::Hash, sync::LazyLock};

use luthier_recipe::BleuTokenizer;
use regex::Regex;

/// The release of sacreBLEU whose scores these are.
const VERSION: &str = "2.6.0";

pub fn bleu_signature(tokenizer: BleuTokenizer) -> String {
    format!("nrefs:1|case:mixed|eff:no|tok:{tokenizer}|smooth:exp|version:{VERSION}")
}

pub fn chrf_signature() -> String {
    format!("nrefs:1|case:mixed|eff:yes|nc:6|nw:0|space:no|version:{VERSION}")
}

/// For one order of n-gram: how many the prediction has, how many the reference has, and how many they share.
type Counts = [f64; 3];

/// From 0 to 100, over the corpus, with exponential smoothing. For one sentence,
/// `effective_order` leaves out the orders that it is too short for.
pub fn bleu(pairs: &[(&str, &str)], tokenizer: BleuTokenizer, effective_order: bool) -> f64 {
    let orders = totals::<4>(pairs.iter().map(|pair| {
        let texts = [pair.0, pair.1].map(|text| tokenise(text.trim_end_matches(is_space), tokenizer));
        let [prediction, reference] =
            texts.each_ref().map(|text| text.split(is_space).filter(|word| !word.is_empty()).collect::<Vec<_>>());
        std::array::from_fn(|order| overlap(&prediction, &reference, order + 1))
    }));
    let ([length, reference_length, shared_words], mut smoothing, mut logs) = (orders[0], 1.0, Vec::new());
    for [total, _, shared] in orders.into_iter().take_while(|[total, ..]| *total > 0.0) {
        smoothing /= if shared == 0.0 { 2.0 } else { 1.0 };
        logs.push((if shared == 0.0 { smoothing } else { shared } / total).ln());
    }
    if shared_words == 0.0 || (logs.len() < orders.len() && !effective_order) {
        return 0.0;
    }
    100.0 * ((1.0 - reference_length / length).min(0.0) + logs.iter().sum::<f64>() / logs.len() as f64).exp()
}

/// From 0 to 100, over the corpus: characters up to six at a time, without spaces, and recall weighted twice.
pub fn chrf(pairs: &[(&str, &str)]) -> f64 {
    let orders = totals::<6>(pairs.iter().map(|pair| {
        let [prediction, reference] =
            [pair.0, pair.1].map(|text| text.chars().filter(|&c| !is_space(c)).collect::<Vec<_>>());
        // An order that the reference is too short for does not count against the prediction.
        std::array::from_fn(|order| {
            if reference.len() > order { overlap(&prediction, &reference, order + 1) } else { [0.0; 3] }
        })
    }));
    let rate = |side: usize| {
        crate::mean(orders.iter().filter(|[own, due, _]| own * due > 0.0).map(|counts| counts[2] / counts[side]))
    };
    match rate(0).zip(rate(1)) {
        Some((precision, recall)) if precision > 0.0 => 500.0 * precision * recall / (4.0 * precision + recall),
        _ => 0.0,
    }
}

/// The F-measure, from 0 to 1, of shared runs of `order` words, or without one of the longest common subsequence.
pub fn rouge((prediction, reference): (&str, &str), order: Option<usize>) -> f64 {
    // Scripts without spaces count a character as a word.
    static WORD: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\p{L}\p{M}\p{N}--\p{Han}\p{Hiragana}\p{Katakana}]+")
    });
    let texts = [prediction, reference].map(str::to_lowercase);
    let [prediction, reference] =
        texts.each_ref().map(|text| WORD.find_iter(text).map(|word| word.as_str()).collect::<Vec<_>>());
    let subsequence =
        || [prediction.len(), reference.len(), longest_common(&prediction, &reference)].map(|count| count as f64);
    let [own, due, shared] = order.map_or_else(subsequence, |order| overlap(&prediction, &reference, order));
    2.0 * shared / (own + due).max(1.0)
}

fn totals<const ORDERS: usize>(rows: impl Iterator<Item = [Counts; ORDERS]>) -> [Counts; ORDERS] {
    rows.fold([[0.0; 3]; ORDERS], |mut totals, row| {
        totals.as_flattened_mut().iter_mut().zip(row.as_flattened()).for_each(|(total, count)| *total += count);
        totals
    })
}

fn overlap<T: Eq + Hash>(prediction: &[T], reference: &[T], order: usize) -> Counts {
    let mut left: HashMap<_, isize, foldhash::fast::RandomState> = HashMap::default();
    reference.windows(order).for_each(|run| *left.entry(run).or_default() += 1);
    let take = |run: &&[T]| left.get_mut(*run).is_some_and(|count| std::mem::replace(count, *count - 1) > 0);
    [prediction.windows(order).len(), reference.windows(order).len(), prediction.windows(order).filter(take).count()]
        .map(|count| count as f64)
}

fn longest_common(first: &[&str], second: &[&str]) -> usize {
    let mut lengths = vec![0; second.len() + 1];
    for word in first {
        let mut diagonal = 0;
        for (index, other) in second.iter().enumerate() {
            let length = if word == other { diagonal + 1 } else { lengths[index].max(lengths[index + 1]) };
            diagonal = std::mem::replace(&mut lengths[index + 1], length);
        }
    }
    lengths[second.len()]
}

/// As Python's `split` has it.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&character)
}

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("a valid pattern")
}

/// Sets punctuation apart, but not within numbers.
fn tokenise(text: &str, tokenizer: BleuTokenizer) -> String {
    type Rules = LazyLock<Vec<(Regex, &'static str)>>;
    fn compiled(rules: &[(&str, &'static str)]) -> Vec<(Regex, &'static str)> {
        rules.iter().map(|&(source, spaced)| (pattern(source), spaced)).collect()
    }
    static ASCII: Rules = LazyLock::new(|| {
        compiled(&[
            (r"([[:punct:]--[',.\-]])", " $1 "),
            (r"([^0-9])([.,])", "$1 $2 "),
            (r"([.,])([^0-9])", " $1 $2"),
            (r"([0-9])(-)", "$1 $2 "),
        ])
    });
    static UNICODE: Rules = LazyLock::new(|| {
        compiled(&[(r"(\P{N})(\p{P})", "$1 $2 "), (r"(\p{P})(\P{N})", " $1 $2"), (r"(\p{S})", " $1 ")])
    });
    // sacreBLEU meant the first range for characters past U+FFFF; it really holds dashes and curly quotes.
    static CHINESE: LazyLock<Regex> = LazyLock::new(|| {
        pattern(concat!(
            r"[\u2001-\u2a6d\u2e80-\u2fdf\u2ff0-\u303f\u3100-\u312f\u31a0-\u31ef\u3200-\u4db5\u4e00-\u9fbb",
            r"\uf900-\ufa2d\ufa30-\ufa6a\ufa70-\ufad9\ufe10-\ufe1f\ufe30-\ufe4f\uff00-\uffef]"
        ))
    });
    let literal = [("<skipped>", ""), ("-\n", ""), ("&quot;", "\""), ("&amp;", "&"), ("&lt;", "<"), ("&gt;", ">")];
    let (text, rules) = match tokenizer {
        BleuTokenizer::Mteval13a => {
            (literal.iter().fold(format!(" {text} "), |text, (old, new)| text.replace(old, new)), &ASCII)
        }
        BleuTokenizer::Intl => (text.into(), &UNICODE),
        BleuTokenizer::Zh => (CHINESE.replace_all(text.trim_matches(is_space), " $0 ").into_owned(), &ASCII),
    };
    rules.iter().fold(text, |text, (rule, spaced)| rule.replace_all(&text, *spaced).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sentences_score_as_in_sacrebleu() {
        for (prediction, reference, expected) in [
            ("the cat sat on the mat", "the cat is on the mat", 37.991784),
            ("Hello, world!", "Hello world", 18.995892),
            ("the cat", "the cat sat on the mat", 13.533528),
            ("yes", "yes", 100.0),
            ("no", "yes", 0.0),
            ("", "yes", 0.0),
        ] {
            assert!(
                (bleu(&[(prediction, reference)], BleuTokenizer::Mteval13a, true) - expected).abs() < 1e-5,
                "{prediction}"
            );
        }
        assert_eq!(
            tokenise("It's 3.5-4, a&amp;b (x-y).", BleuTokenizer::Mteval13a)
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" "),
            "It's 3.5 - 4 , a & b ( x-y ) ."
        );
    }

    #[test]
    fn rouge_reads_any_script() {
        assert_eq!(
            [Some(1), Some(2), None].map(|order| rouge(("Привет, 日本", "привет 本日"), order)),
            [1.0, 0.0, 2.0 / 3.0]
        );
    }
}
