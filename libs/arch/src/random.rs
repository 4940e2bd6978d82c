//! Counter-based randomness: a value is a function of where it is used, so there is no state to save.

/// A well-mixed function of a list of counters.
pub fn hash(counters: &[u64]) -> u64 {
    // SplitMix64's step and finaliser.
    counters.iter().fold(0, |state: u64, &counter| {
        let x = (state ^ counter).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    })
}

pub fn hash_name(name: &str) -> u64 {
    hash(&name.bytes().map(u64::from).collect::<Vec<_>>())
}

/// In `[0, 1)`.
pub fn uniform(counters: &[u64]) -> f64 {
    (hash(counters) >> 11) as f64 / (1u64 << 53) as f64
}
