//! Estimates a layout's step time by a formula, for any shares of the batch.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::context::PlanningContext;
use super::in_flight::PeakInFlight;
use super::layout::{ProposedLayout, ProposedReplica};
use super::network::{LinkResource, RingHop, hops};
use super::shares::ReplicaTiming;
use crate::schedule::Work;

pub struct StepFormula<'a> {
    context: &'a PlanningContext<'a>,
    rings: &'a [Vec<usize>],
    /// One for each replica.
    pub timings: Vec<ReplicaTiming>,
    /// The seconds of gradient syncing that can hide behind other work: a device's own copies, one F
    /// and one W.
    hidden_seconds: f64,
}

impl<'a> StepFormula<'a> {
    /// `in_flight` gives what a replica's stages hold at most, or `None` if its schedule will be
    /// searched for.
    pub fn new(
        context: &'a PlanningContext<'a>,
        layout: &ProposedLayout,
        rings: &'a [Vec<usize>],
        in_flight: impl Fn(&ProposedReplica) -> Option<Rc<[PeakInFlight]>>,
    ) -> Self {
        let fixed_bytes = layout.fixed_bytes(context, rings);
        let exchanges = ProposedLayout::exchange_seconds(context, rings);
        let mut timings = Vec::new();
        let mut hidden_seconds = f64::INFINITY;
        for replica in &layout.replicas {
            let pipeline = layout.pipeline(context, replica, &fixed_bytes);
            let in_flight = in_flight(replica);
            let size = layout.micro_batch_size;
            let timing = ReplicaTiming::of(context, replica, &pipeline, in_flight.as_deref(), size);
            let passes = pipeline
                .per_device(|stage| stage.duration(Work::Forward) + stage.duration(Work::Weight));
            let exchange = replica.devices.iter().map(|&own| exchanges[own]).fold(0.0, f64::max);
            hidden_seconds = hidden_seconds.min(exchange + passes.into_iter().fold(0.0, f64::max));
            timings.push(timing.with_overhead(exchange));
        }
        Self { context, rings, timings, hidden_seconds }
    }

    /// A step of the same `layout` with any shares: the slowest replica, the update, and the syncing
    /// that is not hidden.
    pub fn seconds(&self, layout: &ProposedLayout) -> f64 {
        let Self { context, rings, ref timings, hidden_seconds } = *self;
        let mut loads = BTreeMap::<LinkResource, f64>::new();
        let mut occupy = |from, to, bytes| {
            let seconds = context.sending_seconds(from, to, bytes);
            LinkResource::between(context, from, to).fold(0.0_f64, |most, resource| {
                let load = loads.entry(resource).or_default();
                *load += seconds;
                most.max(*load)
            })
        };
        let mut syncing = 0.0_f64;
        for (block, ring) in context.blocks.iter().zip(rings) {
            context.spend_effort(2 * ring.len());
            for RingHop { from, to, bytes } in
                hops(ring, context.reduced_bytes(block) + block.gathered_bytes)
            {
                let delays = 2.0 * (ring.len() - 1) as f64 * context.delay_seconds(from, to);
                syncing = syncing.max(occupy(from, to, bytes) + delays);
            }
        }
        let mut sending = 0.0_f64;
        let mut computing = 0.0_f64;
        for (replica, timing) in layout.replicas.iter().zip(timings) {
            computing = computing.max(timing.seconds(replica.examples));
            for stage in 1..replica.stages.len() {
                let before = replica.device_of(stage - 1);
                let own = replica.device_of(stage);
                let bytes = context.activation_bytes(replica.examples);
                sending = sending.max(occupy(before, own, bytes)).max(occupy(own, before, bytes));
            }
        }
        let update = layout.update_seconds(context, rings).into_iter().fold(0.0, f64::max);
        let updates = if layout.barrier { update } else { 2.0 * update };
        (computing + (syncing - hidden_seconds).max(0.0)).max(sending) + updates
    }
}
