//! Plays whole steps of a job through, as the workers will: update, gather, passes and reduction.
//!
//! The schedule simulator sees one pipeline and links of any width. Here all replicas run at once,
//! and everything that they send queues for the same links.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::job::{Job, Time};
use super::layout::{Layout, Replica, Scheduled};
use super::network::{Network, Port};
use crate::schedule::{Action, Rows, StagePlan, Work};

/// Without a barrier steps overlap, so the first is not like the rest and is not counted.
const OVERLAPPING_STEPS: usize = 3;

/// A steady step, in which no guess is wrong.
pub struct Rehearsal {
    pub step_seconds: f64,
    /// For each device, in passes, updates and exchanges.
    pub busy_seconds: Vec<f64>,
    pub busiest_port: Option<(Port, f64)>,
}

pub fn rehearse(job: &Job, scheduled: &Scheduled) -> Rehearsal {
    let layout = &scheduled.layout;
    let rings = layout.rings(job);
    let runs = layout.replicas.iter().zip(&scheduled.orders).map(|(replica, order)| {
        let microbatches = replica.microbatches(layout.micro_batch_size);
        let passes = |(index, stage): (usize, &StagePlan)| {
            job.passes(replica.device_of(index), stage.layers.clone(), stage.recompute)
        };
        let passes = replica.stages.iter().enumerate().map(passes).collect();
        Run { replica, rows: order.rows_for(microbatches), passes, microbatches }
    });
    let runs: Vec<_> = runs.collect();
    let mut workers = Workers {
        job,
        layout,
        updates: Layout::update_seconds(job, &rings),
        exchanges: Layout::exchange_seconds(job, &rings),
        rings: &rings,
        network: Network::new(job),
        clocks: vec![0.0; job.devices.len()],
        busy: vec![0.0; job.devices.len()],
        verdict: 0.0,
    };
    let steps = if layout.barrier { 1 } else { OVERLAPPING_STEPS };
    let verdicts: Vec<_> = (0..steps).map(|_| workers.step(&runs)).collect();
    let period = match verdicts[..] {
        [first, .., last] => (last - first) / (steps - 1) as f64,
        _ => workers.verdict,
    };
    let busy_seconds: Vec<_> = workers.busy.iter().map(|busy| busy / steps as f64).collect();
    let busiest_port = workers.network.busiest().map(|(port, busy)| (port, busy / steps as f64));
    // A few steps can still live off a head start, which a long run cannot.
    let loads = busy_seconds.iter().copied().chain(busiest_port.map(|(_, busy)| busy));
    Rehearsal { step_seconds: loads.fold(period, f64::max), busy_seconds, busiest_port }
}

/// What a replica does in every step.
struct Run<'a> {
    replica: &'a Replica,
    rows: Rows,
    /// F, I and W of each stage.
    passes: Vec<[Time; 3]>,
    microbatches: usize,
}

impl Run<'_> {
    fn slot(&self, action: Action) -> usize {
        (2 * action.stage.0 + usize::from(action.work != Work::Forward)) * self.microbatches
            + action.microbatch.0
    }
}

fn time_of(work: Work, [forward, input, weight]: [Time; 3]) -> Time {
    match work {
        Work::Forward => forward,
        Work::Input => input,
        Work::Weight => weight,
        Work::Backward => input + weight,
    }
}

/// How far a replica has come in one step.
struct Progress {
    /// When each F and I has its data.
    arrivals: Vec<Option<f64>>,
    /// For each stage, the earliest start of an F in which no layer waits for its weights.
    weights_ready: Vec<f64>,
    /// For each stage, its latest W or B and the end of it.
    last_weight: Vec<Option<(Action, f64)>>,
    /// For each device, the actions done, and whether the next one is on the agenda.
    rows: Vec<(usize, bool)>,
}

struct Workers<'a> {
    job: &'a Job<'a>,
    layout: &'a Layout,
    rings: &'a [Vec<usize>],
    updates: Vec<f64>,
    exchanges: Vec<f64>,
    network: Network<'a>,
    /// When each device is free.
    clocks: Vec<f64>,
    busy: Vec<f64>,
    /// When the last step's verdict is known everywhere.
    verdict: f64,
}

impl Workers<'_> {
    /// Returns the time of its verdict.
    fn step(&mut self, runs: &[Run]) -> f64 {
        let layout = self.layout;
        for device in layout.devices() {
            self.update(device, if layout.barrier { self.verdict } else { 0.0 });
        }
        let gathered = self.gather();
        // These copies are spread over the step, but take their turn on the device like any pass.
        for device in layout.devices() {
            self.clocks[device] += self.exchanges[device];
            self.busy[device] += self.exchanges[device];
        }
        let mut progress: Vec<_> = runs.iter().map(|run| self.begin(run, &gathered)).collect();
        self.run_passes(runs, &mut progress);
        self.reduce(runs, &progress);

        let first = layout.replicas[0].devices[0];
        let delay =
            layout.devices().map(|own| self.job.delay_seconds(own, first)).fold(0.0, f64::max);
        self.verdict =
            layout.devices().map(|own| self.clocks[own]).fold(0.0, f64::max) + 2.0 * delay;
        self.verdict
    }

    fn update(&mut self, device: usize, earliest: f64) {
        self.clocks[device] = self.clocks[device].max(earliest) + self.updates[device];
        self.busy[device] += self.updates[device];
    }

    /// When each layer's new weights are everywhere.
    fn gather(&mut self) -> Vec<f64> {
        let mut gathered = vec![0.0_f64; self.job.layers()];
        for (block, ring) in
            self.job.blocks.iter().zip(self.rings).filter(|(_, ring)| ring.len() > 1)
        {
            self.job.spend(8 * ring.len());
            let start = ring.iter().map(|&own| self.clocks[own]).fold(0.0, f64::max);
            if block.gathered_bytes > 0.0 {
                let end = self.network.circulate(ring, block.gathered_bytes, start);
                block.layers.iter().for_each(|&layer| gathered[layer] = gathered[layer].max(end));
            }
        }
        gathered
    }

    fn begin(&self, run: &Run, gathered: &[f64]) -> Progress {
        let (replica, size) = (run.replica, self.layout.size(run.replica));
        let ready = |(index, stage): (usize, &StagePlan)| {
            let passes = &self.job.devices[replica.device_of(index)].passes;
            let earlier =
                |later: f64, layer: usize| (later - passes[layer][0].of(size)).max(gathered[layer]);
            stage.layers.clone().rev().fold(0.0, earlier)
        };
        Progress {
            arrivals: vec![None; 2 * replica.stages.len() * run.microbatches],
            weights_ready: replica.stages.iter().enumerate().map(ready).collect(),
            last_weight: vec![None; replica.stages.len()],
            rows: vec![(0, false); replica.devices.len()],
        }
    }

    fn examples(&self, run: &Run, action: Action) -> usize {
        let size = self.layout.micro_batch_size;
        size.min(run.replica.examples - action.microbatch.0 * size)
    }

    /// Actions are taken in the order of their ends, so links serve whoever is ready first.
    fn run_passes(&mut self, runs: &[Run], progress: &mut [Progress]) {
        // Without a barrier, a device commits the last update before it writes a gradient.
        let mut committed = vec![self.layout.barrier; self.clocks.len()];
        let mut agenda = BinaryHeap::new();
        let places =
            |(index, run): (usize, &Run)| (0..run.rows.len()).map(move |place| (index, place));
        let mut woken: Vec<_> = runs.iter().enumerate().flat_map(places).collect();
        loop {
            for (index, place) in woken.drain(..) {
                let end =
                    self.start_next(&runs[index], &mut progress[index], place, &mut committed);
                // Times are not negative, so their bits sort as they do.
                agenda.extend(end.map(|end| Reverse((end.to_bits(), index, place))));
            }
            let Some(Reverse((end, index, place))) = agenda.pop() else { break };
            let (run, progress, end) = (&runs[index], &mut progress[index], f64::from_bits(end));
            let done = progress.rows[place].0;
            let action = run.rows[place][done];
            progress.rows[place] = (done + 1, false);
            woken.push((index, place));
            if matches!(action.work, Work::Weight | Work::Backward) {
                progress.last_weight[action.stage.0] = Some((action, end));
            }
            if let Some(next) = action.consumer(run.passes.len()) {
                let [from, to] = [action, next].map(|action| run.replica.device_of(action.stage.0));
                let bytes = self.job.parcel_bytes(self.examples(run, action));
                progress.arrivals[run.slot(next)] = Some(self.network.send(from, to, bytes, end));
                woken.push((index, run.replica.placement[next.stage.0]));
            }
            self.job.spend(4);
        }
        for device in self.layout.devices().filter(|&device| !committed[device]) {
            self.update(device, self.verdict);
        }
    }

    /// Starts a device's next action if it is free and the data is on its way, and returns the end.
    fn start_next(
        &mut self,
        run: &Run,
        progress: &mut Progress,
        place: usize,
        committed: &mut [bool],
    ) -> Option<f64> {
        let (done, running) = progress.rows[place];
        let &action = run.rows[place].get(done).filter(|_| !running)?;
        let mut ready = match action.producer(run.passes.len()) {
            Some(_) => progress.arrivals[run.slot(action)]?,
            None => 0.0,
        };
        let device = run.replica.devices[place];
        if action.work == Work::Forward {
            ready = ready.max(progress.weights_ready[action.stage.0]);
        } else if !std::mem::replace(&mut committed[device], true) {
            self.update(device, self.verdict);
        }
        let seconds =
            time_of(action.work, run.passes[action.stage.0]).of(self.examples(run, action));
        self.clocks[device] = self.clocks[device].max(ready) + seconds;
        self.busy[device] += seconds;
        progress.rows[place].1 = true;
        Some(self.clocks[device])
    }

    /// A block is reduced once every holder's last W has passed it, and each holder takes its
    /// blocks from the back of the model to the front.
    fn reduce(&mut self, runs: &[Run], progress: &[Progress]) {
        let job = self.job;
        let mut finished = vec![0.0_f64; job.layers()];
        for (run, progress) in runs.iter().zip(progress) {
            for (index, stage) in run.replica.stages.iter().enumerate() {
                let device = run.replica.device_of(index);
                let last = progress.last_weight[index];
                let mut end = last.map_or(self.clocks[device], |(_, end)| end);
                for layer in stage.layers.clone() {
                    finished[layer] = finished[layer].max(end);
                    if let Some((action, _)) = last {
                        let passes = job.passes(device, layer..layer + 1, stage.recompute);
                        end -= time_of(action.work, passes).of(self.examples(run, action));
                    }
                }
            }
        }
        let mut begun = vec![0.0_f64; self.clocks.len()];
        for (block, ring) in job.blocks.iter().zip(self.rings).rev() {
            if ring.len() > 1 && block.trained_numbers > 0.0 {
                let finals = block.layers.iter().map(|&layer| finished[layer]);
                let start = finals.chain(ring.iter().map(|&own| begun[own])).fold(0.0, f64::max);
                let end = self.network.circulate(ring, job.reduced_bytes(block), start);
                for &own in ring {
                    (begun[own], self.clocks[own]) = (start, self.clocks[own].max(end));
                }
            }
        }
    }
}
