//! Which example stands at each position of a run.
//!
//! The permutation is written out here, rather than taken from a crate, because a resumed run
//! depends on it and no random-number crate promises the same shuffle in its next version.

/// The rounds of the Feistel network. Four suffice for wide halves, but small data sets have narrow
/// halves, which mix more slowly.
const ROUNDS: u64 = 8;
/// The least width of a half. Narrower halves give some permutations much more often than others.
const MIN_HALF_BITS: u32 = 4;

/// The order of the examples: a pure function of seed and position, with no table in memory.
#[derive(Clone, Copy, Debug)]
pub struct ExampleOrder {
    examples: u64,
    shuffle_seed: Option<u64>,
}

impl ExampleOrder {
    /// Without a seed, every epoch is in file order.
    pub fn new(examples: usize, shuffle_seed: Option<u64>) -> Self {
        assert!(examples > 0, "an order needs at least one example");
        Self { examples: examples as u64, shuffle_seed }
    }

    /// The example at `position`, which runs on through the epochs.
    pub fn index(&self, position: u64) -> usize {
        let epoch = position / self.examples;
        let mut index = position % self.examples;
        if let Some(seed) = self.shuffle_seed {
            let key = mix(mix(seed) ^ epoch);
            let bits = u64::BITS - (self.examples - 1).leading_zeros();
            let half_bits = bits.div_ceil(2).max(MIN_HALF_BITS);
            // Following a permutation's cycle until it is back in range permutes the range.
            index = feistel(index, half_bits, key);
            while index >= self.examples {
                index = feistel(index, half_bits, key);
            }
        }
        index as usize
    }
}

/// A permutation of the numbers of `2 * half_bits` bits, chosen by `key`.
fn feistel(value: u64, half_bits: u32, key: u64) -> u64 {
    let mask = (1 << half_bits) - 1;
    let mut left = value >> half_bits;
    let mut right = value & mask;
    for round in 0..ROUNDS {
        let mixed = left ^ (mix(key ^ (round << 32 | right)) & mask);
        left = right;
        right = mixed;
    }
    left << half_bits | right
}

/// One step of SplitMix64.
pub fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn epoch(examples: usize, seed: Option<u64>, epoch: u64) -> Vec<usize> {
        let order = ExampleOrder::new(examples, seed);
        let length = examples as u64;
        (epoch * length..(epoch + 1) * length).map(|position| order.index(position)).collect()
    }

    #[test]
    fn without_a_seed_every_epoch_is_in_file_order() {
        assert_eq!(epoch(4, None, 0), [0, 1, 2, 3]);
        assert_eq!(epoch(4, None, 3), [0, 1, 2, 3]);
    }

    #[test]
    fn every_epoch_holds_every_example_once() {
        for examples in [1, 2, 3, 17, 255, 256, 257, 1024, 1025, 5000] {
            for number in [0, 1, 1 << 40] {
                let mut indices = epoch(examples, Some(7), number);
                indices.sort_unstable();
                assert!(indices.into_iter().eq(0..examples), "{examples} examples");
            }
        }
    }

    #[test]
    fn epochs_and_seeds_have_their_own_orders() {
        assert_ne!(epoch(50, Some(0), 0), epoch(50, Some(0), 1));
        assert_ne!(epoch(50, Some(0), 0), epoch(50, Some(1), 0));
        assert_ne!(epoch(50, Some(0), 1), epoch(50, Some(1), 0));
    }

    #[test]
    fn all_orders_of_a_small_set_are_about_equally_likely() {
        let mut counts = std::collections::HashMap::new();
        for number in 0..1200 {
            *counts.entry(epoch(3, Some(0), number)).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), 6);
        assert!(counts.values().all(|count| (150..250).contains(count)), "{counts:?}");
    }

    /// If this fails, runs saved by earlier versions would resume on other examples.
    #[test]
    fn the_order_never_changes() {
        assert_eq!(epoch(10, Some(42), 0), [0, 2, 1, 8, 5, 3, 6, 9, 4, 7]);
        assert_eq!(ExampleOrder::new(3_000_000_000, Some(42)).index(u64::MAX), 798_251_560);
    }
}
