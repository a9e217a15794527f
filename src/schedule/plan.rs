//! A job's layout: who holds which layers, takes which examples, and works in which order.

use std::collections::BTreeSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Schedule;
use crate::error::{Error, Result};
use crate::ids::{Replica, Stage};

/// A worker is known by its rank, which is its index in `devices`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    /// For each rank, the index of its device in the list that the planner was offered.
    pub devices: Vec<usize>,
    pub micro_batch_size: usize,
    /// Whether a step waits for the last step's overflow flag and gradient norm before its first
    /// forward pass.
    pub barrier: bool,
    pub replicas: Vec<ReplicaPlan>,
    /// The cuts that activations and their gradients cross in f16. They cross all others in f32.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub f16_cuts: BTreeSet<Cut>,
}

/// Two ranks that hold neighbouring stages, the lower first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cut([usize; 2]);

impl Cut {
    pub fn between(one: usize, other: usize) -> Self {
        Self([one.min(other), one.max(other)])
    }

    pub fn ranks(self) -> [usize; 2] {
        self.0
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReplicaPlan {
    /// The replica's share of a full batch, which may be 0.
    pub examples: usize,
    /// The rank behind each device of the schedule.
    pub ranks: Vec<usize>,
    pub stages: Vec<StagePlan>,
    /// What the schedule is called, for people.
    pub kind: String,
    /// The schedule for a full share. With fewer microbatches, the actions of the missing ones are
    /// left out.
    pub schedule: Schedule,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StagePlan {
    /// The embedding and the head count as layers.
    pub layers: Range<usize>,
    /// Whether F keeps only each layer's input, and I runs the layer again.
    pub recompute: bool,
    /// Whether each MLP takes a piece of the tokens at a time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub in_pieces: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub offload: Offload,
}

/// What a stage keeps in its host's memory. None of it changes a bit of the result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Offload {
    /// The frozen embedding, of which the device then reads only the rows that it needs.
    pub embedding: bool,
    /// The layers' inputs that recomputation keeps.
    pub inputs: bool,
    /// The master weights and the moments.
    pub optimizer: bool,
    /// The frozen weights of this many of its first layers, which are fetched for each pass.
    pub frozen_layers: usize,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl StagePlan {
    /// A stage that keeps everything on its device.
    pub fn new(layers: Range<usize>, recompute: bool) -> Self {
        Self { layers, recompute, in_pieces: false, offload: Offload::default() }
    }

    /// The layers that are fetched for each pass, in a model of `model_layers`. The embedding and
    /// the head never are.
    pub fn fetched_layers(&self, model_layers: usize) -> Range<usize> {
        let start = self.layers.start.max(1);
        let end = start.saturating_add(self.offload.frozen_layers);
        start..end.min(self.layers.end).min(model_layers - 1).max(start)
    }
}

impl ReplicaPlan {
    pub fn rank_of(&self, stage: Stage) -> usize {
        self.ranks[self.schedule.device_of(stage)]
    }

    /// A cut for each stage whose next one is on another rank.
    pub fn cuts(&self) -> impl Iterator<Item = Cut> {
        let neighbours = (1..self.stages.len())
            .map(|stage| [stage - 1, stage].map(|stage| self.rank_of(Stage(stage))));
        neighbours.filter(|[a, b]| a != b).map(|[a, b]| Cut::between(a, b))
    }

    /// The layers of all stages on `rank`.
    pub fn layers_of(&self, rank: usize) -> impl Iterator<Item = usize> {
        let held = move |(stage, _): &(usize, &StagePlan)| self.rank_of(Stage(*stage)) == rank;
        self.stages.iter().enumerate().filter(held).flat_map(|(_, stage)| stage.layers.clone())
    }
}

impl Plan {
    pub fn batch_size(&self) -> usize {
        self.replicas.iter().map(|replica| replica.examples).sum()
    }

    pub fn cuts(&self) -> BTreeSet<Cut> {
        self.replicas.iter().flat_map(ReplicaPlan::cuts).collect()
    }

    /// Each replica's share of a full batch.
    pub fn full_shares(&self) -> Vec<usize> {
        self.replicas.iter().map(|replica| replica.examples).collect()
    }

    /// Whether it differs from `other` in no more than its shares and the order of its actions, so
    /// that running workers can change from the one to the other.
    pub fn keeps_layers_of(&self, other: &Self) -> bool {
        let is_placed_alike = |(own, other): (&ReplicaPlan, &ReplicaPlan)| {
            own.ranks == other.ranks
                && own.stages == other.stages
                && own.schedule.placement() == other.schedule.placement()
        };
        let Self { devices, micro_batch_size, barrier, replicas, f16_cuts } = self;
        (devices, micro_batch_size, barrier, f16_cuts)
            == (&other.devices, &other.micro_batch_size, &other.barrier, &other.f16_cuts)
            && replicas.len() == other.replicas.len()
            && replicas.iter().zip(&other.replicas).all(is_placed_alike)
    }

    /// The replica of a rank, and the rank's device in that replica's schedule.
    pub fn position_of(&self, rank: usize) -> (Replica, usize) {
        let find = |(replica, plan): (usize, &ReplicaPlan)| {
            Some((Replica(replica), plan.ranks.iter().position(|&own| own == rank)?))
        };
        self.replicas.iter().enumerate().find_map(find).expect("a rank of this plan")
    }

    /// The ranks that hold a layer, one in each replica.
    pub fn holders(&self, layer: usize) -> Vec<usize> {
        (0..self.devices.len())
            .filter(|&rank| {
                self.replicas[self.position_of(rank).0.0].layers_of(rank).any(|own| own == layer)
            })
            .collect()
    }

    /// Returns how many of `examples` each replica takes. There may be at most a full batch. No
    /// replica gets more than its full share, and a short batch is spread in proportion.
    pub fn shares(&self, examples: usize) -> Vec<usize> {
        let full = self.batch_size();
        let mut before = 0;
        assert!(examples <= full);
        let share = |replica: &ReplicaPlan| {
            let start = (before * examples).div_ceil(full);
            before += replica.examples;
            (before * examples).div_ceil(full) - start
        };
        self.replicas.iter().map(share).collect()
    }

    /// Refuses a stored plan that does not describe a whole job for a model of `layers`.
    pub fn check(&self, layers: usize) -> Result<()> {
        let require =
            |holds: bool, fault: &str| holds.then_some(()).ok_or_else(|| Error::input(fault));
        let sizes = || self.replicas.iter().map(|replica| replica.examples);
        require(sizes().all(|examples| examples < 1 << 31), "a replica's share is absurdly large")?;
        require(self.micro_batch_size > 0 && self.batch_size() > 0, "it has an empty batch")?;
        let mut ranks: Vec<_> =
            self.replicas.iter().flat_map(|replica| replica.ranks.clone()).collect();
        ranks.sort_unstable();
        require(ranks.into_iter().eq(0..self.devices.len()), "each rank must be in one replica")?;
        for ReplicaPlan { examples, ranks, stages, schedule, .. } in &self.replicas {
            let suits = schedule.devices() == ranks.len() && schedule.stages() == stages.len();
            require(suits, "a schedule has other devices or stages than its replica")?;
            let enough = schedule.microbatches() >= examples.div_ceil(self.micro_batch_size);
            require(enough, "a schedule has too few microbatches for its replica's share")?;
            let end = stages.iter().try_fold(0, |next, StagePlan { layers, .. }| {
                (layers.start == next && !layers.is_empty()).then_some(layers.end)
            });
            require(
                end == Some(layers),
                &format!("its stages must cover the model's {layers} layers in order"),
            )?;
        }
        let are_cuts = self.f16_cuts.is_subset(&self.cuts());
        require(
            are_cuts,
            "an f16 cut must name two ranks with neighbouring stages, the lower first",
        )
    }
}
