//! Groups gradients into buckets that are reduced together, and gives every number an owner.
//!
//! Vendors round differently, so replicas that each updated a weight would drift apart. Instead
//! every number has one owner, which gets its summed gradient and hands out its new value.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::autograd::Parameter;
use crate::gpu::QUAD;

/// A range of a parameter's stored numbers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fragment {
    pub parameter: Parameter,
    pub numbers: Range<usize>,
}

/// Gradients that are reduced together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bucket {
    /// The ranks that hold these parameters. A tied parameter is held by both ends of every
    /// replica, so one reduction sums over its uses and the replicas, and its norm is counted once.
    pub ring: Vec<usize>,
    /// What each member of the ring owns.
    pub shards: Vec<Vec<Fragment>>,
}

impl Bucket {
    pub fn fragments(&self) -> impl Iterator<Item = &Fragment> {
        self.shards.iter().flatten()
    }

    /// The index of `rank` in the ring, if it is a member.
    pub fn position(&self, rank: usize) -> Option<usize> {
        self.ring.iter().position(|&member| member == rank)
    }

    pub fn owned_by(&self, rank: usize) -> &[Fragment] {
        self.position(rank).map_or(&[], |position| &self.shards[position])
    }
}

/// Makes buckets of at most `most_numbers`, in the order in which a forward pass needs them.
///
/// `layers` gives each layer's parameters and the ranks that hold it. No bucket spans layers, so
/// replicas may cut their pipelines in different places.
pub fn make_buckets(
    layers: &[(&[Parameter], Vec<usize>)],
    stored_len: impl Fn(Parameter) -> usize,
    most_numbers: usize,
) -> Vec<Bucket> {
    let mut holders: BTreeMap<Parameter, BTreeSet<usize>> = BTreeMap::new();
    for (parameters, ranks) in layers {
        for &parameter in *parameters {
            holders.entry(parameter).or_default().extend(ranks);
        }
    }
    let mut buckets = Vec::new();
    for (parameters, _) in layers {
        let mut by_ring: BTreeMap<Vec<usize>, Vec<Fragment>> = BTreeMap::new();
        // A tied parameter goes with the first layer that lists it.
        for (parameter, ring) in
            parameters.iter().filter_map(|parameter| holders.remove_entry(parameter))
        {
            let whole = Fragment { parameter, numbers: 0..stored_len(parameter) };
            by_ring.entry(ring.into_iter().collect()).or_default().push(whole);
        }
        for (ring, fragments) in by_ring {
            let count = quads(&fragments).div_ceil((most_numbers / QUAD).max(1));
            let bucket = |fragments: Vec<_>| Bucket {
                shards: split(&fragments, ring.len()),
                ring: ring.clone(),
            };
            buckets.extend(split(&fragments, count).into_iter().map(bucket));
        }
    }
    buckets
}

fn quads(fragments: &[Fragment]) -> usize {
    fragments.iter().map(|fragment| fragment.numbers.len() / QUAD).sum()
}

/// Splits fragments into `parts` whose sizes differ by at most one quad of numbers. Some may be empty.
fn split(fragments: &[Fragment], parts: usize) -> Vec<Vec<Fragment>> {
    let boundary = |part: usize| quads(fragments) * part / parts * QUAD;
    let part = |wanted: Range<usize>| {
        let mut at = 0;
        let cut = |fragment: &Fragment| {
            let start = wanted.start.max(at);
            let end = wanted.end.min(at + fragment.numbers.len());
            let shift = |offset: usize| fragment.numbers.start + offset - at;
            let cut =
                (start < end).then(|| Fragment { numbers: shift(start)..shift(end), ..*fragment });
            at += fragment.numbers.len();
            cut
        };
        fragments.iter().filter_map(cut).collect()
    };
    (0..parts).map(|index| part(boundary(index)..boundary(index + 1))).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn every_number_has_one_owner_among_its_holders(
            quads in prop::array::uniform4(1..40_usize),
            replicas in 1..6_usize,
            most_quads in 1..50_usize,
        ) {
            let [tied, a, b, c] = [0, 1, 2, 3].map(Parameter);
            let stage = |stage| (0..replicas).map(|replica| 2 * replica + stage).collect::<Vec<_>>();
            let layers = [(&[tied][..], stage(0)), (&[a, b], stage(0)), (&[tied, c], stage(1))];
            let buckets = make_buckets(&layers, |parameter| QUAD * quads[parameter.0], QUAD * most_quads);

            let rings = [(0..2 * replicas).collect(), stage(0), stage(0), stage(1)];
            let mut next = [0; 4];
            for bucket in &buckets {
                prop_assert!(bucket.fragments().map(|fragment| fragment.numbers.len()).sum::<usize>() <= QUAD * most_quads);
                prop_assert_eq!(bucket.shards.len(), bucket.ring.len());
                for Fragment { parameter, numbers } in bucket.fragments() {
                    prop_assert_eq!(&bucket.ring, &rings[parameter.0]);
                    prop_assert_eq!(numbers.start, next[parameter.0]);
                    next[parameter.0] = numbers.end;
                }
            }
            prop_assert_eq!(next, quads.map(|quads| QUAD * quads));
        }
    }
}
