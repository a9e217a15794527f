//! The order of examples from several sources, each of which supplies a set share of them.
//!
//! The sources take turns as evenly as their weights allow, so every batch has nearly the exact
//! shares. Each goes through its own examples in its own [`ExampleOrder`], and starts again when it
//! has used them all.

use super::order::{ExampleOrder, mix};

/// Shares are counted in whole parts, so that no platform's rounding can change a turn.
const PARTS: f64 = (1_u64 << 32) as f64;

/// The consecutive examples of a data set that come from one source.
#[derive(Clone, Copy, Debug)]
pub struct WeightedSource {
    pub examples: usize,
    pub mean_tokens: f64,
    /// The fraction of all positions that it fills.
    pub share: f64,
}

/// A pure function of the seed and the position.
#[derive(Clone, Debug)]
pub struct Mixture(Vec<Ingredient>);

#[derive(Clone, Debug)]
struct Ingredient {
    first_example: usize,
    order: ExampleOrder,
    parts: u128,
    /// Its parts and those of all later sources.
    parts_from_here: u128,
}

impl Mixture {
    /// All examples alike: each epoch is a permutation of them.
    pub fn unweighted(examples: usize, shuffle_seed: Option<u64>) -> Self {
        let order = ExampleOrder::new(examples, shuffle_seed);
        Self(vec![Ingredient { first_example: 0, order, parts: 1, parts_from_here: 1 }])
    }

    pub fn weighted(sources: &[WeightedSource], shuffle_seed: Option<u64>) -> Self {
        let parts_of = |source: &WeightedSource| ((source.share * PARTS).round() as u128).max(1);
        let mut parts_from_here = sources.iter().map(parts_of).sum();
        let mut first_example = 0;
        let mut ingredients = Vec::new();
        for (number, source) in (0..).zip(sources) {
            let own_seed = shuffle_seed.map(|seed| mix(seed) ^ number);
            let order = ExampleOrder::new(source.examples, own_seed);
            let parts = parts_of(source);
            ingredients.push(Ingredient { first_example, order, parts, parts_from_here });
            first_example += source.examples;
            parts_from_here -= parts;
        }
        Self(ingredients)
    }

    /// The example at `position`, which runs on through the epochs.
    pub fn index(&self, mut position: u64) -> usize {
        // A source has its rounded share of any first positions, and leaves the rest to the later ones.
        for Ingredient { first_example, order, parts, parts_from_here } in &self.0 {
            let turns_in =
                |positions: u128| (positions * parts + parts_from_here / 2) / parts_from_here;
            let turns_before = turns_in(position.into());
            if turns_in(u128::from(position) + 1) > turns_before {
                return first_example + order.index(turns_before as u64);
            }
            position -= turns_before as u64;
        }
        unreachable!("the last source takes every position that is left")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mixture(seed: Option<u64>) -> Mixture {
        let sources = [(4, 0.6), (50, 0.3), (7, 0.1)];
        Mixture::weighted(
            &sources.map(|(examples, share)| WeightedSource { examples, mean_tokens: 1.0, share }),
            seed,
        )
    }

    #[test]
    fn without_weights_the_order_is_that_of_all_examples() {
        let (mixture, order) = (Mixture::unweighted(13, Some(5)), ExampleOrder::new(13, Some(5)));
        assert!((0..50).chain([u64::MAX]).all(|at| mixture.index(at) == order.index(at)));
    }

    #[test]
    fn every_stretch_has_the_shares_and_a_source_repeats_nothing_before_it_has_used_all() {
        let mixture = mixture(Some(3));
        let indices: Vec<_> = (0..1000).map(|position| mixture.index(position)).collect();
        for (examples, share) in [(0..4, 0.6), (4..54, 0.3), (54..61, 0.1)] {
            for stretch in indices.windows(32) {
                let count = stretch.iter().filter(|&index| examples.contains(index)).count();
                assert!((count as f64 - 32.0 * share).abs() < 1.5, "{count} of {examples:?}");
            }
            let mut own = indices.clone();
            own.retain(|index| examples.contains(index));
            for pass in own.chunks_exact_mut(examples.len()) {
                pass.sort_unstable();
                assert!(pass.iter().copied().eq(examples.clone()));
            }
        }
    }

    /// If this fails, runs saved by earlier versions would resume on other examples.
    #[test]
    fn the_order_never_changes() {
        let first =
            |seed| (0..10).map(|position| mixture(seed).index(position)).collect::<Vec<_>>();
        assert_eq!(first(None), [0, 4, 1, 54, 2, 3, 5, 0, 6, 1]);
        assert_eq!(first(Some(42)), [0, 33, 2, 58, 1, 3, 29, 1, 36, 0]);
    }
}
