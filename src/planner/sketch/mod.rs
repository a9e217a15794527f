//! Estimates a whole layout in a time that grows only with its devices, so that the search can
//! compare some hundred thousand.
//!
//! A sketch has one stage on each device and a barrier. It follows the simulation in all that
//! usually decides a step: the microbatches that memory lets each `stage` hold, the waits in each
//! `pipeline`, and the `traffic` that queues at each host's interface.

mod pipeline;
mod stage;
mod traffic;

use std::rc::Rc;

use self::pipeline::PipelineCutter;
pub use self::pipeline::SketchedPipeline;
use self::stage::{Conditions, StageTables};
use self::traffic::TrafficCounter;
use super::context::PlanningContext;
use super::grouping::Grouping;
use super::penalties::Complications;
use crate::planner::Pins;

/// A pipeline is cut anew when its microbatches change by more than this factor.
const STALE_FACTOR: f64 = 1.3;
/// Where several cuts keep one link busy, their messages delay the passes by about this part of the
/// time that they contest.
const QUEUEING_SHARE: f64 = 0.25;
/// A step takes as long as its slowest part, so improving any other shows no gain. The cost gives
/// the typical replica and the typical link these weights, which lead a search across that plateau.
const TYPICAL_REPLICA_WEIGHT: f64 = 0.25;
const TYPICAL_LINK_WEIGHT: f64 = 0.01;

/// Less is better, and earlier fields count first.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Score {
    /// The most layers that any pipeline has no memory for.
    pub missing_layers: usize,
    /// The step time, raised for each complication.
    pub cost: f64,
}

impl Score {
    pub const WORST: Self = Self { missing_layers: usize::MAX, cost: f64::INFINITY };

    pub fn times(self, factor: f64) -> Self {
        Self { cost: self.cost * factor, ..self }
    }

    pub fn compare(&self, other: &Self) -> std::cmp::Ordering {
        self.missing_layers.cmp(&other.missing_layers).then(self.cost.total_cmp(&other.cost))
    }
}

#[derive(Clone, Debug)]
pub struct Sketch {
    pub pipelines: Vec<Rc<SketchedPipeline>>,
    /// The examples of each pipeline.
    pub shares: Vec<usize>,
    pub micro_batch_size: usize,
    /// Whether the messages of several cuts share a link.
    pub has_queues: bool,
    pub score: Score,
}

impl Sketch {
    pub fn groups(&self) -> Grouping {
        self.pipelines.iter().map(|pipeline| pipeline.devices.clone()).collect()
    }

    pub fn devices(&self) -> impl Iterator<Item = usize> {
        self.pipelines.iter().flat_map(|pipeline| pipeline.devices.iter().copied())
    }
}

pub struct Sketcher<'a> {
    pub context: &'a PlanningContext<'a>,
    pins: &'a Pins,
    tables: StageTables<'a>,
    /// For each device, the first one of its host.
    first_on_host: Vec<usize>,
}

impl<'a> Sketcher<'a> {
    pub fn new(context: &'a PlanningContext<'a>, pins: &'a Pins) -> Self {
        let devices = &context.devices;
        let first_on_host = |own: usize| {
            (0..own).find(|&other| devices[other].host == devices[own].host).unwrap_or(own)
        };
        Self {
            context,
            pins,
            tables: StageTables::new(context, pins),
            first_on_host: (0..devices.len()).map(first_on_host).collect(),
        }
    }

    /// Cuts each pipeline of a grouping. One that `parent` has too keeps its cuts.
    pub fn sketch(&self, groups: &Grouping, size: usize, parent: Option<&Sketch>) -> Sketch {
        let context = self.context;
        let speeds: Vec<_> = groups.iter().map(|group| context.summed_speed(group)).collect();
        let examples_for_speed = context.workload.batch_size as f64 / speeds.iter().sum::<f64>();
        // The parent's pipelines, by their first devices.
        let mut inherited = vec![None; groups.iter().map(|group| group[0] + 1).max().unwrap_or(0)];
        for pipeline in parent.iter().flat_map(|parent| &parent.pipelines) {
            if let Some(slot) = inherited.get_mut(pipeline.devices[0]) {
                *slot = Some(pipeline);
            }
        }
        let pipeline = |(group, speed): (&Vec<usize>, f64)| {
            let examples = (speed * examples_for_speed).max(1.0);
            let size = size.min(examples.ceil() as usize);
            let microbatches = (examples / size as f64).max(1.0);
            let conditions = Conditions { size, microbatches, replicas: groups.len() };
            let known = inherited[group[0]].filter(|known| {
                let change = known.conditions.microbatches / microbatches;
                known.devices == *group
                    && known.missing_layers == 0
                    && known.conditions.size == size
                    && change.max(change.recip()) < STALE_FACTOR
            });
            match known {
                Some(known) if known.conditions.replicas == groups.len() => Rc::clone(known),
                _ => {
                    let cutter = PipelineCutter::new(&self.tables, self.pins, group, conditions);
                    let kept = known.and_then(|known| cutter.with_cuts(known.cuts.clone()));
                    Rc::new(kept.unwrap_or_else(|| cutter.best()))
                }
            }
        };
        self.estimate(groups.iter().zip(speeds).map(pipeline).collect(), size)
    }

    /// Returns a sketch with other cuts in one replica, if they fit.
    pub fn with_cuts(&self, sketch: &Sketch, replica: usize, cuts: Vec<usize>) -> Option<Sketch> {
        let SketchedPipeline { devices, conditions, .. } = &*sketch.pipelines[replica];
        let recut = PipelineCutter::new(&self.tables, self.pins, devices, *conditions);
        let recut = Rc::new(recut.with_cuts(cuts)?);
        let mut pipelines = sketch.pipelines.clone();
        pipelines[replica] = recut;
        Some(self.estimate(pipelines, sketch.micro_batch_size))
    }

    /// Shares out the batch, and estimates the step.
    fn estimate(&self, pipelines: Vec<Rc<SketchedPipeline>>, micro_batch_size: usize) -> Sketch {
        let context = self.context;
        let replicas = pipelines.len();
        let devices = || pipelines.iter().flat_map(|pipeline| &pipeline.devices);
        let device_count = devices().count();
        context.spend_effort(30 + 12 * replicas + 5 * device_count);
        let missing = pipelines.iter().map(|pipeline| pipeline.missing_layers);
        if let Some(missing_layers @ 1..) = missing.max() {
            // Among layouts that lack as many layers, the one with most memory is closest.
            let memory: f64 = devices().map(|&device| context.devices[device].memory).sum();
            let score = Score { missing_layers, cost: replicas as f64 / memory.max(1.0) };
            return Sketch {
                pipelines,
                shares: Vec::new(),
                micro_batch_size,
                has_queues: false,
                score,
            };
        }

        let (shares, typical_replica) = self.shares(&pipelines);
        let offered = devices().max().map_or(0, |last| last + 1);
        let mut counter = TrafficCounter::new(&self.tables, &self.first_on_host[..offered]);
        let mut slowest_replica = 0.0_f64;
        let mut shortest_trip = f64::INFINITY;
        // The reduction starts within the last W, and the gather ends within the first F.
        let mut overlap = f64::INFINITY;
        for (index, (pipeline, &examples)) in pipelines.iter().zip(&shares).enumerate() {
            let microbatches = examples as f64 / pipeline.conditions.size as f64;
            if examples > 0 {
                slowest_replica = slowest_replica.max(pipeline.seconds(microbatches));
            }
            shortest_trip = shortest_trip.min(pipeline.stages[0].trip);
            overlap = overlap.min(pipeline.stages[0].busy());
            counter.add_activations(pipeline, examples);
            if replicas > 1 {
                counter.add_rings(pipeline, &pipelines[(index + 1) % replicas], replicas);
            }
        }
        counter.add_tied_rings(pipelines.iter().map(|pipeline| &**pipeline));
        let traffic = counter.finish(replicas);

        let stages = || pipelines.iter().flat_map(|pipeline| &pipeline.stages);
        let exchange = stages().map(|stage| stage.exchange).fold(0.0, f64::max);
        let update = stages().map(|stage| stage.update).fold(0.0, f64::max);
        let passes =
            slowest_replica + TYPICAL_REPLICA_WEIGHT * (typical_replica - slowest_replica).min(0.0);
        let link_use = (traffic.shared_seconds / passes).min(1.0);
        let queueing = QUEUEING_SHARE * link_use * traffic.contested_seconds;
        let on_devices = passes + queueing + exchange.max(traffic.sync_seconds - overlap);
        let on_links = match traffic.shared_seconds {
            0.0 => 0.0,
            seconds => seconds + shortest_trip,
        };
        let seconds = soft_max(on_devices, on_links) + update;
        let complications = Complications {
            devices: device_count,
            micro_batch_size,
            lacks_barrier: false,
            has_two_stages: false,
            recomputes: stages().any(|stage| stage.recomputes),
            offloads: stages().any(|stage| stage.offloads),
        };
        let cost =
            (seconds + TYPICAL_LINK_WEIGHT * traffic.typical_seconds) * complications.penalty();
        let score = Score { missing_layers: 0, cost };
        Sketch { pipelines, shares, micro_batch_size, has_queues: queueing > 0.0, score }
    }

    /// Returns the shares with which the last replica ends soonest, and when all would end if
    /// examples could be split.
    fn shares(&self, pipelines: &[Rc<SketchedPipeline>]) -> (Vec<usize>, f64) {
        let batch = self.context.workload.batch_size;
        // Near the share that it was cut for, a replica takes a ramp and a time for each example.
        let line = |pipeline: &Rc<SketchedPipeline>| {
            let Conditions { size, microbatches, .. } = pipeline.conditions;
            let ramp = pipeline.seconds(microbatches) - microbatches * pipeline.period;
            (ramp.max(0.0), pipeline.period / size as f64)
        };
        let lines: Vec<_> = pipelines.iter().map(line).collect();
        let rate: f64 = lines.iter().map(|(_, per_example)| per_example.recip()).sum();
        let even_end = (batch as f64
            + lines.iter().map(|(ramp, per_example)| ramp / per_example).sum::<f64>())
            / rate;
        let least = usize::from(self.pins.dp.is_none());
        let within = |&(ramp, per_example): &(f64, f64)| {
            (((even_end - ramp) / per_example) as usize).clamp(least, batch)
        };
        let mut shares: Vec<_> = lines.iter().map(within).collect();

        // Rounding leaves a few examples too many or too few. In each round, the replicas that it
        // suits best give or take one.
        let end = |index: usize, share: usize| lines[index].0 + share as f64 * lines[index].1;
        let mut order: Vec<_> = (0..shares.len()).collect();
        loop {
            let total: usize = shares.iter().sum();
            let mismatch = total.abs_diff(batch);
            let count = mismatch.min(shares.len().div_ceil(4));
            let step = (mismatch / shares.len()).max(1);
            self.context.spend_effort(2 * shares.len());
            if total < batch {
                order.sort_by(|&a, &b| {
                    end(a, shares[a] + step).total_cmp(&end(b, shares[b] + step)).then(a.cmp(&b))
                });
                order[..count].iter().for_each(|&index| shares[index] += step);
            } else if total > batch {
                let key = |index: usize| {
                    if shares[index] > least { end(index, shares[index]) } else { -1.0 }
                };
                order.sort_by(|&a, &b| key(b).total_cmp(&key(a)).then(b.cmp(&a)));
                for &index in &order[..count] {
                    shares[index] = shares[index].saturating_sub(step).max(least);
                }
            } else {
                return (shares, even_end);
            }
        }
    }
}

/// The larger of two times, and 4% more if they are equal: devices and links that are both busy
/// all the time hold each other up.
fn soft_max(one: f64, other: f64) -> f64 {
    let larger = one.max(other);
    // This is the 16-norm, by four squarings and four square roots.
    let ratio = (0..4).fold(one.min(other) / larger, |ratio, _| ratio * ratio);
    larger * (0..4).fold(1.0 + ratio, |sum, _| sum.sqrt())
}
