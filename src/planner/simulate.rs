//! Simulates whole steps of a job as the workers will run them: update, gather, passes and
//! reduction.
//!
//! The schedule simulator sees one pipeline and links of any width. Here all replicas run at once,
//! and everything that they send queues for the same links.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::context::{LinearTime, PlanningContext};
use super::layout::{ProposedLayout, ProposedReplica, ScheduledLayout};
use super::network::{LinkLoad, LinkQueues};
use crate::schedule::{Action, ActionRows, StagePlan, Work};

/// Without a barrier steps overlap, so the first is not like the rest and is not counted.
const OVERLAPPING_STEPS: usize = 3;

/// The times of a steady step, which neither overflows nor clips.
pub struct SimulatedStep {
    pub step_seconds: f64,
    /// The time that each device spends in passes, updates and exchanges.
    pub busy_seconds: Vec<f64>,
    pub busiest_link: Option<LinkLoad>,
}

pub fn simulate(context: &PlanningContext, scheduled: &ScheduledLayout) -> SimulatedStep {
    let layout = &scheduled.layout;
    let rings = layout.rings(context);
    let works = layout.replicas.iter().zip(&scheduled.schedules).map(|(replica, schedule)| {
        let microbatches = replica.microbatches(layout.micro_batch_size);
        let passes = |(index, stage): (usize, &StagePlan)| {
            context.passes(replica.device_of(index), stage, stage.layers.clone())
        };
        let passes = replica.stages.iter().enumerate().map(passes).collect();
        ReplicaWork { replica, rows: schedule.rows_for(microbatches), passes, microbatches }
    });
    let works: Vec<_> = works.collect();
    let mut simulator = StepSimulator {
        context,
        layout,
        updates: layout.update_seconds(context, &rings),
        exchanges: ProposedLayout::exchange_seconds(context, &rings),
        rings: &rings,
        network: LinkQueues::new(context),
        clocks: vec![0.0; context.devices.len()],
        busy: vec![0.0; context.devices.len()],
        decided_at: 0.0,
    };
    let steps = if layout.barrier { 1 } else { OVERLAPPING_STEPS };
    let decisions: Vec<_> = (0..steps).map(|_| simulator.step(&works)).collect();
    let period = match decisions[..] {
        [first, .., last] => (last - first) / (steps - 1) as f64,
        _ => simulator.decided_at,
    };
    let busy_seconds: Vec<_> = simulator.busy.iter().map(|busy| busy / steps as f64).collect();
    let busiest_link = simulator
        .network
        .busiest()
        .map(|load| LinkLoad { seconds: load.seconds / steps as f64, ..load });
    // A few overlapping steps can gain from a head start that a long run uses up, so a step is
    // taken to be at least as long as the busiest device or link needs.
    let loads = busy_seconds.iter().copied().chain(busiest_link.map(|load| load.seconds));
    SimulatedStep { step_seconds: loads.fold(period, f64::max), busy_seconds, busiest_link }
}

/// What a replica does in every step.
struct ReplicaWork<'a> {
    replica: &'a ProposedReplica,
    rows: ActionRows,
    /// The times of F, I and W of each stage.
    passes: Vec<[LinearTime; 3]>,
    microbatches: usize,
}

impl ReplicaWork<'_> {
    /// The index of an F or I in `ReplicaProgress::arrivals`.
    fn slot(&self, action: Action) -> usize {
        (2 * action.stage.0 + usize::from(action.work != Work::Forward)) * self.microbatches
            + action.microbatch.0
    }
}

fn time_of(work: Work, [forward, input, weight]: [LinearTime; 3]) -> LinearTime {
    match work {
        Work::Forward => forward,
        Work::Input => input,
        Work::Weight => weight,
        Work::Backward => input + weight,
    }
}

/// How far a replica has come in one step.
struct ReplicaProgress {
    /// When each F and I has its data.
    arrivals: Vec<Option<f64>>,
    /// For each stage, the earliest start of an F in which no layer waits for its weights.
    weights_ready: Vec<f64>,
    /// For each stage, its latest W or B.
    last_weight: Vec<Option<FinishedAction>>,
    rows: Vec<RowProgress>,
}

#[derive(Clone, Copy)]
struct FinishedAction {
    action: Action,
    end: f64,
}

/// How far a device has come in its row.
#[derive(Clone, Copy, Default)]
struct RowProgress {
    done: usize,
    /// Whether the next action has started.
    running: bool,
}

struct StepSimulator<'a> {
    context: &'a PlanningContext<'a>,
    layout: &'a ProposedLayout,
    rings: &'a [Vec<usize>],
    /// The seconds that each device takes for an update.
    updates: Vec<f64>,
    /// The seconds that each device takes to copy the gradients and weights that it shares.
    exchanges: Vec<f64>,
    network: LinkQueues<'a>,
    /// When each device is free.
    clocks: Vec<f64>,
    busy: Vec<f64>,
    /// When every device knows the last step's overflow flag and gradient norm.
    decided_at: f64,
}

impl StepSimulator<'_> {
    /// Runs one step, and returns when its overflow flag and norm are known everywhere.
    fn step(&mut self, works: &[ReplicaWork]) -> f64 {
        let layout = self.layout;
        for device in layout.devices() {
            self.update(device, if layout.barrier { self.decided_at } else { 0.0 });
        }
        let gathered = self.gather();
        // These copies are spread over the step, but take their turn on the device like any pass.
        for device in layout.devices() {
            self.clocks[device] += self.exchanges[device];
            self.busy[device] += self.exchanges[device];
        }
        let mut progress: Vec<_> = works.iter().map(|work| self.begin(work, &gathered)).collect();
        self.run_passes(works, &mut progress);
        self.reduce(works, &progress);

        let first = layout.replicas[0].devices[0];
        let delay = layout
            .devices()
            .map(|device| self.context.delay_seconds(device, first))
            .fold(0.0, f64::max);
        self.decided_at =
            layout.devices().map(|device| self.clocks[device]).fold(0.0, f64::max) + 2.0 * delay;
        self.decided_at
    }

    fn update(&mut self, device: usize, earliest: f64) {
        self.clocks[device] = self.clocks[device].max(earliest) + self.updates[device];
        self.busy[device] += self.updates[device];
    }

    /// Gathers the updated weights, and returns when each layer's are on all its holders.
    fn gather(&mut self) -> Vec<f64> {
        let mut gathered = vec![0.0_f64; self.context.layers()];
        for (block, ring) in
            self.context.blocks.iter().zip(self.rings).filter(|(_, ring)| ring.len() > 1)
        {
            self.context.spend_effort(8 * ring.len());
            let start = ring.iter().map(|&device| self.clocks[device]).fold(0.0, f64::max);
            if block.gathered_bytes > 0.0 {
                let end = self.network.circulate(ring, block.gathered_bytes, start);
                for &layer in &block.layers {
                    gathered[layer] = gathered[layer].max(end);
                }
            }
        }
        gathered
    }

    fn begin(&self, work: &ReplicaWork, gathered: &[f64]) -> ReplicaProgress {
        let replica = work.replica;
        let size = self.layout.largest_microbatch(replica);
        let ready = |(index, stage): (usize, &StagePlan)| {
            let passes = &self.context.devices[replica.device_of(index)].passes;
            let earlier =
                |later: f64, layer: usize| (later - passes[layer][0].of(size)).max(gathered[layer]);
            stage.layers.clone().rev().fold(0.0, earlier)
        };
        ReplicaProgress {
            arrivals: vec![None; 2 * replica.stages.len() * work.microbatches],
            weights_ready: replica.stages.iter().enumerate().map(ready).collect(),
            last_weight: vec![None; replica.stages.len()],
            rows: vec![RowProgress::default(); replica.devices.len()],
        }
    }

    fn examples(&self, work: &ReplicaWork, action: Action) -> usize {
        let size = self.layout.micro_batch_size;
        size.min(work.replica.examples - action.microbatch.0 * size)
    }

    /// Runs every action of the step. They are taken in the order of their ends, so a link serves
    /// the transfer that is ready first.
    fn run_passes(&mut self, works: &[ReplicaWork], progress: &mut [ReplicaProgress]) {
        // Without a barrier, a device commits the last update before it writes a gradient.
        let mut committed = vec![self.layout.barrier; self.clocks.len()];
        let mut queue = BinaryHeap::new();
        let positions = |(index, work): (usize, &ReplicaWork)| {
            (0..work.rows.len()).map(move |position| (index, position))
        };
        let mut woken: Vec<_> = works.iter().enumerate().flat_map(positions).collect();
        loop {
            for (index, position) in woken.drain(..) {
                let end =
                    self.start_next(&works[index], &mut progress[index], position, &mut committed);
                // Times are not negative, so their bits sort as they do.
                queue.extend(end.map(|end| Reverse((end.to_bits(), index, position))));
            }
            let Some(Reverse((end, index, position))) = queue.pop() else { break };
            let work = &works[index];
            let progress = &mut progress[index];
            let end = f64::from_bits(end);
            let done = progress.rows[position].done;
            let action = work.rows[position][done];
            progress.rows[position] = RowProgress { done: done + 1, running: false };
            woken.push((index, position));
            if matches!(action.work, Work::Weight | Work::Backward) {
                progress.last_weight[action.stage.0] = Some(FinishedAction { action, end });
            }
            if let Some(next) = action.consumer(work.passes.len()) {
                let [from, to] =
                    [action, next].map(|action| work.replica.device_of(action.stage.0));
                let bytes = self.context.cut_bytes(from, to, self.examples(work, action));
                progress.arrivals[work.slot(next)] = Some(self.network.send(from, to, bytes, end));
                woken.push((index, work.replica.placement[next.stage.0]));
            }
            self.context.spend_effort(4);
        }
        for device in self.layout.devices().filter(|&device| !committed[device]) {
            self.update(device, self.decided_at);
        }
    }

    /// Starts a device's next action if it is free and the data is on its way, and returns the end.
    fn start_next(
        &mut self,
        work: &ReplicaWork,
        progress: &mut ReplicaProgress,
        position: usize,
        committed: &mut [bool],
    ) -> Option<f64> {
        let RowProgress { done, running } = progress.rows[position];
        let &action = work.rows[position].get(done).filter(|_| !running)?;
        let mut ready = match action.producer(work.passes.len()) {
            Some(_) => progress.arrivals[work.slot(action)]?,
            None => 0.0,
        };
        let device = work.replica.devices[position];
        if action.work == Work::Forward {
            ready = ready.max(progress.weights_ready[action.stage.0]);
        } else if !std::mem::replace(&mut committed[device], true) {
            self.update(device, self.decided_at);
        }
        let seconds =
            time_of(action.work, work.passes[action.stage.0]).of(self.examples(work, action));
        self.clocks[device] = self.clocks[device].max(ready) + seconds;
        self.busy[device] += seconds;
        progress.rows[position].running = true;
        Some(self.clocks[device])
    }

    /// Reduces the gradients. A block is reduced once every holder's last W has passed it, and each
    /// holder takes its blocks from the back of the model to the front.
    fn reduce(&mut self, works: &[ReplicaWork], progress: &[ReplicaProgress]) {
        let context = self.context;
        let mut finished = vec![0.0_f64; context.layers()];
        for (work, progress) in works.iter().zip(progress) {
            for (index, stage) in work.replica.stages.iter().enumerate() {
                let device = work.replica.device_of(index);
                let last = progress.last_weight[index];
                let mut end = last.map_or(self.clocks[device], |last| last.end);
                for layer in stage.layers.clone() {
                    finished[layer] = finished[layer].max(end);
                    if let Some(FinishedAction { action, .. }) = last {
                        let passes = context.passes(device, stage, layer..layer + 1);
                        end -= time_of(action.work, passes).of(self.examples(work, action));
                    }
                }
            }
        }
        let mut begun = vec![0.0_f64; self.clocks.len()];
        for (block, ring) in context.blocks.iter().zip(self.rings).rev() {
            if ring.len() > 1 && block.trained_numbers > 0.0 {
                let finals = block.layers.iter().map(|&layer| finished[layer]);
                let start =
                    finals.chain(ring.iter().map(|&device| begun[device])).fold(0.0, f64::max);
                let end = self.network.circulate(ring, context.reduced_bytes(block), start);
                for &device in ring {
                    begun[device] = start;
                    self.clocks[device] = self.clocks[device].max(end);
                }
            }
        }
    }
}
