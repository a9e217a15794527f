//! Adds up what a sketch sends over each link in a step.

use super::pipeline::SketchedPipeline;
use super::stage::StageTables;
use crate::planner::context::PlanningContext;
use crate::planner::network::hops;

/// The seconds for which a link is taken in a step.
#[derive(Clone, Copy, Default)]
struct Load {
    activations: f64,
    /// The part of that which the busiest single cut takes.
    largest_cut: f64,
    sync: f64,
}

/// The loads of the links that are named after one device.
#[derive(Clone, Copy, Default)]
struct DeviceLoads {
    /// To other devices of its host: onwards in its pipeline or ring, and back.
    local: [Load; 2],
    /// Out of and into its host, if it is the host's first device.
    interface: [Load; 2],
}

/// The busiest links of a step.
pub struct Traffic {
    /// The longest that any link is taken by gradients and weights.
    pub sync_seconds: f64,
    /// The longest that a link with activations is taken by everything.
    pub shared_seconds: f64,
    /// The longest that a link is taken by cuts whose messages may meet those of its busiest cut.
    pub contested_seconds: f64,
    /// The root mean square of all loads, which falls when any of them does.
    pub typical_seconds: f64,
}

pub struct TrafficCounter<'a> {
    tables: &'a StageTables<'a>,
    /// For each device, the first one of its host.
    first_on_host: &'a [usize],
    loads: Vec<DeviceLoads>,
    longest_delay: f64,
}

impl<'a> TrafficCounter<'a> {
    /// `first_on_host` covers all devices that will be counted.
    pub fn new(tables: &'a StageTables<'a>, first_on_host: &'a [usize]) -> Self {
        tables.context.spend_effort(first_on_host.len() / 2);
        let loads = vec![DeviceLoads::default(); first_on_host.len()];
        Self { tables, first_on_host, loads, longest_delay: 0.0 }
    }

    fn context(&self) -> &'a PlanningContext<'a> {
        self.tables.context
    }

    fn occupy(&mut self, from: usize, to: usize, is_back: bool, add: impl Fn(&mut Load)) {
        let [sender, receiver] = [from, to].map(|device| self.first_on_host[device]);
        if sender == receiver {
            add(&mut self.loads[from].local[usize::from(is_back)]);
        } else {
            add(&mut self.loads[sender].interface[0]);
            add(&mut self.loads[receiver].interface[1]);
        }
    }

    fn sync(&mut self, from: usize, to: usize, bytes: f64) {
        if bytes > 0.0 {
            let seconds = self.context().sending_seconds(from, to, bytes);
            self.occupy(from, to, false, |load| load.sync += seconds);
            self.longest_delay = self.longest_delay.max(self.context().delay_seconds(from, to));
        }
    }

    pub fn add_activations(&mut self, pipeline: &SketchedPipeline, examples: usize) {
        let bytes = self.context().activation_bytes(examples);
        for pair in pipeline.devices.windows(2) {
            for (from, to, is_back) in [(pair[0], pair[1], false), (pair[1], pair[0], true)] {
                let seconds = self.context().sending_seconds(from, to, bytes);
                self.occupy(from, to, is_back, |load| {
                    load.activations += seconds;
                    load.largest_cut = load.largest_cut.max(seconds);
                });
            }
        }
    }

    /// Adds what one of `replicas` sends to the `next` in the rings of the untied parameters.
    pub fn add_rings(&mut self, own: &SketchedPipeline, next: &SketchedPipeline, replicas: usize) {
        let part = (replicas - 1) as f64 / replicas as f64;
        let mut sender = 0;
        let mut receiver = 0;
        while sender < own.devices.len() {
            let [sent, received] = [own.layers(sender), next.layers(receiver)];
            let shared = sent.start.max(received.start)..sent.end.min(received.end);
            let bytes = part * self.tables.synced_bytes(shared.clone());
            self.sync(own.devices[sender], next.devices[receiver], bytes);
            sender += usize::from(shared.end == sent.end);
            receiver += usize::from(shared.end == received.end);
        }
    }

    /// Adds the rings of the tied parameters, which may pass several devices of a pipeline.
    pub fn add_tied_rings<'p>(
        &mut self,
        pipelines: impl Iterator<Item = &'p SketchedPipeline> + Clone,
    ) {
        for (layers, bytes) in self.tables.tied().filter(|&(_, bytes)| bytes > 0.0) {
            let holders = pipelines
                .clone()
                .flat_map(|pipeline| layers.iter().map(|&layer| pipeline.device_of_layer(layer)));
            let mut ring: Vec<_> = holders.collect();
            ring.dedup();
            self.context().spend_effort(2 * ring.len());
            hops(&ring, bytes).for_each(|hop| self.sync(hop.from, hop.to, hop.bytes));
        }
    }

    pub fn finish(self, replicas: usize) -> Traffic {
        let mut sync = 0.0_f64;
        let mut shared_seconds = 0.0_f64;
        let mut contested_seconds = 0.0_f64;
        let mut squares = 0.0;
        let mut count = 0.0_f64;
        for load in self.loads.iter().flat_map(|loads| loads.local.iter().chain(&loads.interface)) {
            let both = load.activations + load.sync;
            sync = sync.max(load.sync);
            shared_seconds = shared_seconds.max(if load.activations > 0.0 { both } else { 0.0 });
            contested_seconds = contested_seconds.max(load.activations - load.largest_cut);
            squares += both * both;
            count += f64::from(both > 0.0);
        }
        // A shard crosses all hops but one in turn, in the reduction and again in the gather.
        let delays = 2.0 * (replicas - 1) as f64 * self.longest_delay;
        let typical_seconds = (squares / count.max(1.0)).sqrt();
        Traffic { sync_seconds: sync + delays, shared_seconds, contested_seconds, typical_seconds }
    }
}
