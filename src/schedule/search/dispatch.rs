//! Builds a whole schedule by simulating a step in which each device chooses its next action by a
//! policy.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::policy::{ActionSelection, DispatchPolicy, Priority};
use crate::schedule::costs::PipelineCosts;
use crate::schedule::simulate::EndTimes;
use crate::schedule::{Action, ActionRows, Work};

/// Returns the rows and their step time, or `None` if the policy leads into a deadlock.
pub fn dispatch(pipeline: &PipelineCosts, policy: &DispatchPolicy) -> Option<(ActionRows, f64)> {
    let mut dispatcher = Dispatcher::new(pipeline, policy);
    dispatcher.book_next(pipeline.stages[0].device);
    while let Some(Reverse(WakeTime { start_bits, device })) = dispatcher.queue.pop() {
        // The queue may still hold a booking that an earlier one has replaced.
        let due =
            dispatcher.devices[device].next.take_if(|next| next.start.to_bits() == start_bits);
        if let Some(Booking { action, start }) = due {
            dispatcher.run(device, action, start);
        }
    }
    let finished = dispatcher.stages.iter().all(|stage| stage.backwards == pipeline.microbatches);
    finished.then(|| {
        let rows = dispatcher.devices.into_iter().map(|mut device| {
            device.row.extend(device.deferred_weights);
            device.row
        });
        (rows.collect(), dispatcher.step_time)
    })
}

/// An action, and when it would start.
struct Booking {
    action: Action,
    start: f64,
}

/// The time at which a device has booked an action.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct WakeTime {
    /// Times are not negative, so their bits sort as they do.
    start_bits: u64,
    device: usize,
}

#[derive(Default)]
struct DeviceState {
    stages: Vec<usize>,
    row: Vec<Action>,
    /// How many F and I it has run.
    passes_run: usize,
    /// The F or I that it would run as things stand, and when.
    next: Option<Booking>,
    /// Weight gradients that wait for a gap, oldest first.
    deferred_weights: VecDeque<Action>,
    clock: f64,
    /// All its work plus its idle time so far, which is what the step takes if it never idles
    /// again.
    projected_time: f64,
    memory: f64,
    /// The part of `memory` that running W cannot free.
    activations: f64,
}

/// How many microbatches a stage has passed each way. They go in order.
#[derive(Clone, Copy, Default)]
struct StageProgress {
    forwards: usize,
    backwards: usize,
}

struct Dispatcher<'a> {
    pipeline: &'a PipelineCosts,
    policy: &'a DispatchPolicy<'a>,
    devices: Vec<DeviceState>,
    stages: Vec<StageProgress>,
    ends: EndTimes,
    /// The bookings, earliest first.
    queue: BinaryHeap<Reverse<WakeTime>>,
    /// The longest `projected_time` of any device.
    step_time: f64,
}

impl<'a> Dispatcher<'a> {
    fn new(pipeline: &'a PipelineCosts, policy: &'a DispatchPolicy<'a>) -> Self {
        let busy = pipeline.busy();
        let mut devices: Vec<_> = busy
            .iter()
            .map(|&projected_time| DeviceState { projected_time, ..DeviceState::default() })
            .collect();
        for (stage, costs) in pipeline.stages.iter().enumerate() {
            devices[costs.device].stages.push(stage);
        }
        let mut ends = EndTimes::default();
        ends.reset(pipeline);
        Self {
            pipeline,
            policy,
            devices,
            stages: vec![StageProgress::default(); pipeline.stages.len()],
            ends,
            queue: BinaryHeap::new(),
            step_time: busy.into_iter().fold(0.0, f64::max),
        }
    }

    /// Books a device's next action, if its data is on the way.
    fn book_next(&mut self, index: usize) {
        let device = &self.devices[index];
        let start_of = |action| self.ends.arrival(self.pipeline, action).max(device.clock);
        let action = match self.policy.selection {
            ActionSelection::Script(script) => script[index]
                .get(device.passes_run)
                .copied()
                .filter(|&action| self.has_room(action)),
            ActionSelection::Soonest(priority) => self.soonest(device, priority),
        };
        let Some(action) = action else { return };
        let start = start_of(action);
        if start < f64::INFINITY {
            let booked = self.devices[index].next.replace(Booking { action, start });
            if booked.is_none_or(|booked| booked.start != start) {
                self.queue.push(Reverse(WakeTime { start_bits: start.to_bits(), device: index }));
            }
        }
    }

    /// The allowed F or I that can start soonest. `priority` breaks ties.
    fn soonest(&self, device: &DeviceState, priority: Priority) -> Option<Action> {
        let mut best = None;
        let mut best_key = (f64::INFINITY, 0.0);
        for &stage in &device.stages {
            for action in self.allowed(stage) {
                let Some(action) = action else { continue };
                let arrival = self.ends.arrival(self.pipeline, action);
                let rank = match priority {
                    Priority::Oldest => action.microbatch.0 as f64,
                    Priority::Newest => -(action.microbatch.0 as f64),
                    Priority::FirstArrived => arrival,
                };
                let key = (arrival.max(device.clock), rank);
                if key < best_key {
                    best = Some(action);
                    best_key = key;
                }
            }
        }
        best
    }

    /// The next F and the next I of a stage, as far as its window and the memory allow them.
    fn allowed(&self, stage: usize) -> [Option<Action>; 2] {
        let StageProgress { forwards, backwards } = self.stages[stage];
        let rule = self.policy.stages[stage];
        let forward = Action::new(stage, Work::Forward, forwards);
        let may_forward = forwards < self.pipeline.microbatches
            && forwards - backwards < rule.window
            && self.has_room(forward);
        let may_backward = backwards < forwards && !(may_forward && rule.strict);
        let backward = Action::new(stage, Work::Input, backwards);
        [may_forward.then_some(forward), may_backward.then_some(backward)]
    }

    /// Whether an action fits once every deferred W has run. An I always does, because it can
    /// become a B.
    fn has_room(&self, action: Action) -> bool {
        let index = self.pipeline.device(action);
        let activations = self.devices[index].activations + self.pipeline.growth(action);
        action.work != Work::Forward || self.pipeline.fits(index, activations)
    }

    /// Runs an F or I on the device `index`, after any deferred W that should go first.
    fn run(&mut self, index: usize, mut action: Action, start: f64) {
        let pipeline = self.pipeline;
        while let Some(&weight) = self.devices[index].deferred_weights.front()
            && self.goes_first(weight, action, start)
        {
            self.devices[index].deferred_weights.pop_front();
            self.append(index, weight);
        }
        let device = &mut self.devices[index];
        if start > device.clock {
            if pipeline.barrier || !device.row.is_empty() {
                device.projected_time += start - device.clock;
                self.step_time = self.step_time.max(device.projected_time);
            }
            device.clock = start;
        }
        device.passes_run += 1;
        let progress = &mut self.stages[action.stage.0];
        if action.work == Work::Forward {
            progress.forwards += 1;
            device.activations += pipeline.growth(action);
        } else {
            progress.backwards += 1;
            device.activations += pipeline.growth(action.with(Work::Backward));
            if pipeline.fits(index, device.memory + pipeline.growth(action)) {
                device.deferred_weights.push_back(action.with(Work::Weight));
            } else {
                // There is no room for what W would keep, and B keeps nothing.
                action.work = Work::Backward;
            }
        }
        self.append(index, action);
        self.book_next(index);
        if let Some(consumer) = action.consumer(pipeline.stages.len()) {
            self.book_next(pipeline.device(consumer));
        }
    }

    /// Whether to run a W before an action that could begin at `start`.
    fn goes_first(&self, weight: Action, action: Action, start: f64) -> bool {
        let index = self.pipeline.device(action);
        let device = &self.devices[index];
        let gap = start - device.clock;
        let worth_filling =
            gap >= self.policy.stages[action.stage.0].least_gap * self.pipeline.duration(weight);
        let idling_costs =
            device.projected_time + gap > self.step_time.max(self.policy.tolerated_time);
        let needs_room = !self.pipeline.fits(index, device.memory + self.pipeline.growth(action));
        needs_room || (gap > 0.0 && (worth_filling || idling_costs))
    }

    fn append(&mut self, index: usize, action: Action) {
        let device = &mut self.devices[index];
        device.row.push(action);
        device.memory += self.pipeline.growth(action);
        device.clock += self.pipeline.duration(action);
        self.ends.set(self.pipeline, action, device.clock);
    }
}
