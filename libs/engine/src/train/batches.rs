//! Which rows a step takes, and how they are packed into passes.

use std::cmp::Reverse;

use luthier_arch::random::{hash, hash_name};
use luthier_recipe::Training;

/// The rows of each step, as a function of the seed and the step alone.
pub struct Order {
    rows: usize,
    batch_size: usize,
    pub steps_per_epoch: usize,
    shuffle_seed: Option<u64>,
    /// The epoch that was last asked for, and its rows.
    current: Option<(usize, Vec<usize>)>,
}

impl Order {
    pub fn new(rows: usize, training: &Training) -> Self {
        let shuffle_seed = training.shuffle.then(|| hash(&[training.seed, hash_name("order")]));
        Self {
            rows,
            batch_size: training.batch_size,
            steps_per_epoch: training.steps_per_epoch(rows),
            shuffle_seed,
            current: None,
        }
    }

    /// `step` counts from 0. An epoch's last batch may be short.
    pub fn batch(&mut self, step: usize) -> &[usize] {
        let (epoch, first) = (step / self.steps_per_epoch, step % self.steps_per_epoch * self.batch_size);
        self.current.take_if(|(known, _)| *known != epoch);
        let (_, rows) = self.current.get_or_insert_with(|| {
            let mut rows: Vec<_> = (0..self.rows).collect();
            if let Some(seed) = self.shuffle_seed {
                rows.sort_by_cached_key(|&row| hash(&[seed, epoch as u64, row as u64]));
            }
            (epoch, rows)
        });
        &rows[first..self.rows.min(first + self.batch_size)]
    }
}

#[derive(Clone, Copy)]
pub struct PassLimits {
    /// A longer sequence has a pass to itself.
    pub tokens: usize,
    pub sequences: Option<usize>,
}

impl PassLimits {
    /// Longest first, each into the first pass that has room.
    pub fn pack<T>(self, mut sequences: Vec<T>, length: impl Fn(&T) -> usize) -> Vec<Vec<T>> {
        sequences.sort_by_cached_key(|sequence| Reverse(length(sequence)));
        let mut passes: Vec<(usize, Vec<T>)> = Vec::new();
        for sequence in sequences {
            let tokens = length(&sequence);
            let has_room = |(used, pass): &&mut (usize, Vec<T>)| {
                used + tokens <= self.tokens && self.sequences.is_none_or(|most| pass.len() < most)
            };
            match passes.iter_mut().find(has_room) {
                Some((used, pass)) => {
                    *used += tokens;
                    pass.push(sequence);
                }
                None => passes.push((tokens, vec![sequence])),
            }
        }
        passes.into_iter().map(|(_, pass)| pass).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]

        #[test]
        fn each_epoch_has_every_row_once_wherever_it_resumes(rows in 1..40usize, batch_size in 1..12usize, seed: u64) {
            let training = Training { batch_size, seed, ..Training::default() };
            let mut order = Order::new(rows, &training);
            let steps = order.steps_per_epoch;
            let batches: Vec<_> = (0..3 * steps).map(|step| order.batch(step).to_vec()).collect();
            for (step, batch) in batches.iter().enumerate() {
                prop_assert_eq!(&Order::new(rows, &training).batch(step).to_vec(), batch);
            }
            let mut epochs: Vec<_> = batches.chunks(steps).map(<[_]>::concat).collect();
            prop_assert!(rows < 10 || epochs[0] != epochs[1]);
            epochs.iter_mut().for_each(|epoch| epoch.sort_unstable());
            prop_assert_eq!(epochs, vec![(0..rows).collect::<Vec<_>>(); 3]);
        }

        #[test]
        fn passes_keep_every_sequence_and_their_limits(mut lengths in prop::collection::vec(1..50usize, 1..30), tokens in 1..100usize, most in 1..6usize) {
            let passes = PassLimits { tokens, sequences: Some(most) }.pack(lengths.clone(), |&length| length);
            prop_assert!(passes.iter().all(|pass| pass.len() == 1 || (pass.len() <= most && pass.iter().sum::<usize>() <= tokens)));
            let mut packed = passes.concat();
            packed.sort_unstable();
            lengths.sort_unstable();
            prop_assert_eq!(packed, lengths);
        }
    }
}
