//! Which rows are held out, and how often each source's rows come in a mix.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Result, bail, ensure};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// How many times longer than its sources together an epoch may be.
const LONGEST_MIX: f64 = 100.0;
const LEAST_SAMPLE: usize = 10;

/// Hashes of a row's content, by which it is kept with others.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Keys {
    /// Equal for rows that open with the same prompt or text.
    pub opening: u64,
    /// Equal for duplicates, the rows of one tree, and the pieces of one document.
    pub unit: u64,
    /// Equal for rows with the same label.
    pub stratum: u64,
}

type Grouping = fn(&Keys) -> u64;

fn shuffled(key: u64, seed: u64) -> u64 {
    xxh3_64_with_seed(&key.to_le_bytes(), seed)
}

/// Whether each row is held out. A unit stays on one side, and so does an opening unless a few serve nearly all rows.
/// Text whose documents are too long for that gives its tail.
pub fn hold_out(rows: &[Keys], share: f64, seed: u64, is_text: bool) -> Result<Vec<bool>> {
    ensure!(rows.len() > 1, "there is one row, so none can be held out; set `data.validation: none`");
    let wanted = ((rows.len() as f64 * share).round() as usize).clamp(1, rows.len() - 1);
    let count = |held: &Vec<bool>| held.iter().filter(|is_held| **is_held).count();
    let attempts: [(Grouping, bool); 3] =
        [(|keys| keys.opening, true), (|keys| keys.unit, true), (|keys| keys.unit, false)];
    let mut attempts =
        attempts.into_iter().map(|(group, is_stratified)| whole_groups(rows, wanted, seed, group, is_stratified));
    if let Some(held) = attempts.find(|held| 2 * count(held) >= wanted) {
        return Ok(held);
    }
    if is_text {
        return Ok((0..rows.len()).map(|row| row >= rows.len() - wanted).collect());
    }
    let mut sizes: HashMap<u64, usize> = HashMap::new();
    rows.iter().for_each(|keys| *sizes.entry(keys.unit).or_default() += 1);
    match sizes.iter().min_by_key(|&(&unit, &size)| (size, shuffled(unit, seed))) {
        Some((&unit, _)) if sizes.len() > 1 => Ok(rows.iter().map(|keys| keys.unit == unit).collect()),
        _ => bail!(
            "all rows are duplicates, or one conversation tree, so none can be held out; set `data.validation: none`"
        ),
    }
}

/// Whether each row is in a sample of at least [`LEAST_SAMPLE`] rows, which keeps rows together as a split does.
pub fn sample(rows: &[Keys], share: f64, seed: u64) -> Result<Vec<bool>> {
    match ((rows.len() as f64 * share) as usize).max(LEAST_SAMPLE) {
        wanted if wanted < rows.len() => hold_out(rows, wanted as f64 / rows.len() as f64, !seed, true),
        _ => Ok(vec![true; rows.len()]),
    }
}

/// Takes groups in a seeded order, while they fit their stratum's share of `wanted`.
fn whole_groups(rows: &[Keys], wanted: usize, seed: u64, group: Grouping, is_stratified: bool) -> Vec<bool> {
    let stratum = |row: usize| if is_stratified { shuffled(rows[row].stratum, seed) } else { 0 };
    let mut room: BTreeMap<u64, usize> = BTreeMap::new();
    (0..rows.len()).for_each(|row| *room.entry(stratum(row)).or_default() += 1);
    // Rounding is carried from one stratum to the next, and each keeps a row to train on.
    let (mut passed, mut given, sizes, mut served) = (0, 0, room.clone(), HashSet::new());
    for size in room.values_mut() {
        passed += *size;
        *size = ((passed * wanted + rows.len() / 2) / rows.len())
            .saturating_sub(given)
            .min(*size - 1)
            .min((*size * wanted).div_ceil(rows.len()));
        given += *size;
    }
    // A long text's rows lie together, so each stretch of a group is one entry: its key, its start and its end.
    let stretches = || rows.chunk_by(|a, b| group(a) == group(b));
    let (mut order, mut end) = (Vec::with_capacity(stretches().count()), 0);
    for stretch in stretches() {
        order.push((shuffled(group(&stretch[0]), seed), end as u32, (end + stretch.len()) as u32));
        end += stretch.len();
    }
    order.sort_unstable();
    let mut held = vec![false; rows.len()];
    for stretches in order.chunk_by(|a, b| a.0 == b.0) {
        let members = || stretches.iter().map(|&(_, start, end)| start as usize..end as usize);
        let (own, size) = (stratum(stretches[0].1 as usize), members().map(|rows| rows.len()).sum::<usize>());
        // A label whose rows come only in larger groups would otherwise never be scored.
        let is_first = room.len() > 1 && !served.contains(&own) && size < sizes[&own];
        if let Some(room) = room.get_mut(&own).filter(|room| **room >= size || (is_first && **room * 3 >= size)) {
            *room = room.saturating_sub(size);
            served.insert(own);
            members().for_each(|rows| held[rows].fill(true));
        }
    }
    held
}

/// A warning, if rows that are held out open as others do.
pub fn describe_overlap(rows: &[Keys], held: &[bool]) -> Option<String> {
    let side =
        |side: bool| rows.iter().zip(held).filter(move |(_, is_held)| **is_held == side).map(|(keys, _)| keys.opening);
    let mut scored: HashMap<u64, usize> = HashMap::new();
    side(true).for_each(|opening| *scored.entry(opening).or_default() += 1);
    let shared: usize = side(false).filter_map(|opening| scored.remove(&opening)).sum();
    (shared > 0).then(|| {
        format!(
            "{shared} of {} validation rows open as a training row does, so their scores may hide overfitting",
            side(true).count()
        )
    })
}

/// One epoch of several sources, each given as its rows and its weight. Every row comes at least once, and smaller
/// sources are repeated up to their share, spread evenly.
pub fn mix<T: Copy>(sources: &[(Vec<T>, f64)], seed: u64) -> Result<Vec<T>> {
    let rows_a_weight = sources.iter().map(|(rows, weight)| rows.len() as f64 / weight).fold(0.0, f64::max);
    let total: usize = sources.iter().map(|(rows, _)| rows.len()).sum();
    let length: f64 = sources.iter().map(|(_, weight)| weight * rows_a_weight).sum();
    ensure!(
        length <= LONGEST_MIX * total as f64,
        "data.train: these weights make an epoch more than {LONGEST_MIX} times as long as the data; even them out, or set data.limit"
    );
    let mut epoch = Vec::new();
    for (rows, weight) in sources.iter().filter(|(rows, _)| !rows.is_empty()) {
        let count = ((weight * rows_a_weight).round() as usize).max(rows.len());
        let mut extra: Vec<_> = (0..rows.len()).collect();
        extra.sort_by_cached_key(|&row| shuffled(row as u64, seed));
        let order = (0..count / rows.len()).flat_map(|_| 0..rows.len()).chain(extra).take(count);
        epoch.extend(order.enumerate().map(|(place, row)| ((place as f64 + 0.5) / count as f64, rows[row])));
    }
    epoch.sort_by(|a, b| a.0.total_cmp(&b.0));
    Ok(epoch.into_iter().map(|(_, row)| row).collect())
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn each_label_gives_its_share_and_the_seed_chooses_the_rows() {
        let rows: Vec<_> = (0..1000)
            .map(|row| Keys { opening: row, unit: row, stratum: [0, 0, 0, 0, 0, 0, 0, 1, 1, 2][row as usize % 10] })
            .collect();
        let held = hold_out(&rows, 0.1, 0, false).unwrap();
        let count = |label| rows.iter().zip(&held).filter(|(keys, held)| **held && keys.stratum == label).count();
        assert_eq!([0, 1, 2].map(count), [70, 20, 10]);
        assert!(held == hold_out(&rows, 0.1, 0, false).unwrap() && held != hold_out(&rows, 0.1, 1, false).unwrap());
    }

    #[test]
    fn a_label_whose_rows_are_all_duplicates_is_still_scored() {
        let keys = |unit, stratum| Keys { opening: unit, unit, stratum };
        let rows: Vec<_> = (0..190).map(|row| keys(row, 0)).chain((0..50).map(|row| keys(1000 + row / 5, 1))).collect();
        assert_eq!(hold_out(&rows, 0.05, 0, false).unwrap()[190..].iter().filter(|is_held| **is_held).count(), 5);
    }

    #[test]
    fn one_long_text_gives_its_tail_and_one_tree_nothing() {
        let rows = [Keys::default(); 5];
        assert_eq!(hold_out(&rows, 0.4, 0, true).unwrap(), [false, false, false, true, true]);
        assert!(hold_out(&rows, 0.4, 0, false).is_err());
    }

    #[test]
    fn a_mix_has_its_shares_and_every_row() {
        let epoch = mix(&[((0..70).collect(), 0.7), (vec![100, 101, 102, 103], 0.3)], 0).unwrap();
        assert_eq!((epoch.len(), epoch[..50].iter().filter(|row| **row >= 100).count()), (100, 15));
        assert!((0..70).chain(100..104).all(|row| epoch.contains(&row)));
        assert!(mix(&[(vec![0], 1.0), (vec![1], 1e9)], 0).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

        #[test]
        fn no_unit_is_on_both_sides(units in prop::collection::vec((0..30u64, 0..3u64), 1..200), openings in 1..30u64, share in 0.01..0.99, seed: u64) {
            let rows: Vec<_> = units.iter().chain(&[(99, 0)]).map(|&(unit, stratum)| Keys { opening: unit % openings, unit, stratum }).collect();
            let held = hold_out(&rows, share, seed, false).unwrap();
            let side = |side| rows.iter().zip(&held).filter(|(_, held)| **held == side).map(|(keys, _)| keys.unit).collect::<Vec<_>>();
            let (train, validation) = (side(false), side(true));
            prop_assert!(!train.is_empty() && !validation.is_empty() && validation.iter().all(|unit| !train.contains(unit)));
        }
    }
}
