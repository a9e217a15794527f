//! Builds a whole schedule by playing the step through, each device choosing by a recipe.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::recipe::{Order, Priority, Recipe};
use crate::schedule::costs::Pipeline;
use crate::schedule::simulate::Ends;
use crate::schedule::{Action, Rows, Work};

/// The rows and their step time, or `None` if the recipe leads into a deadlock.
pub fn dispatch(pipeline: &Pipeline, recipe: &Recipe) -> Option<(Rows, f64)> {
    let mut step = Step::new(pipeline, recipe);
    step.propose(pipeline.stages[0].device);
    while let Some(Reverse((start, device))) = step.agenda.pop() {
        let due = step.devices[device].next.take_if(|(_, due)| due.to_bits() == start);
        if let Some((action, start)) = due {
            step.run(device, action, start);
        }
    }
    let finished = step.stages.iter().all(|stage| stage.backwards == pipeline.microbatches);
    finished.then(|| {
        let rows = step.devices.into_iter().map(|mut device| {
            device.row.extend(device.put_off);
            device.row
        });
        (rows.collect(), step.step_time)
    })
}

#[derive(Default)]
struct Device {
    stages: Vec<usize>,
    row: Vec<Action>,
    /// How many F and I it has run.
    turns: usize,
    /// The F or I that it would run as things stand, and when.
    next: Option<(Action, f64)>,
    /// Weight gradients that wait for a gap, oldest first.
    put_off: VecDeque<Action>,
    clock: f64,
    /// Its work and its idle time so far: what the step takes if it never idles again.
    committed: f64,
    memory: f64,
    /// The part of `memory` that running W cannot free.
    activations: f64,
}

/// How many microbatches a stage has passed each way. They go in order.
#[derive(Clone, Copy, Default)]
struct Passed {
    forwards: usize,
    backwards: usize,
}

struct Step<'a> {
    pipeline: &'a Pipeline,
    recipe: &'a Recipe<'a>,
    devices: Vec<Device>,
    stages: Vec<Passed>,
    ends: Ends,
    /// (start, device), earliest first. Times are not negative, so their bits sort as they do.
    agenda: BinaryHeap<Reverse<(u64, usize)>>,
    /// The most that any device has committed.
    step_time: f64,
}

impl<'a> Step<'a> {
    fn new(pipeline: &'a Pipeline, recipe: &'a Recipe<'a>) -> Self {
        let busy = pipeline.busy();
        let mut devices: Vec<_> =
            busy.iter().map(|&committed| Device { committed, ..Device::default() }).collect();
        for (stage, costs) in pipeline.stages.iter().enumerate() {
            devices[costs.device].stages.push(stage);
        }
        let mut ends = Ends::default();
        ends.reset(pipeline);
        Self {
            pipeline,
            recipe,
            devices,
            stages: vec![Passed::default(); pipeline.stages.len()],
            ends,
            agenda: BinaryHeap::new(),
            step_time: busy.into_iter().fold(0.0, f64::max),
        }
    }

    /// Books a device's next action, if its data is on the way.
    fn propose(&mut self, index: usize) {
        let device = &self.devices[index];
        let start_of = |action| self.ends.arrival(self.pipeline, action).max(device.clock);
        let action = match self.recipe.order {
            Order::Script(script) => {
                script[index].get(device.turns).copied().filter(|&action| self.has_room(action))
            }
            Order::Soonest(priority) => self.soonest(device, priority),
        };
        let Some(action) = action else { return };
        let start = start_of(action);
        if start < f64::INFINITY {
            let booked = self.devices[index].next.replace((action, start));
            if booked.is_none_or(|(_, booked_start)| booked_start != start) {
                self.agenda.push(Reverse((start.to_bits(), index)));
            }
        }
    }

    fn soonest(&self, device: &Device, priority: Priority) -> Option<Action> {
        let mut best = (None, (f64::INFINITY, 0.0));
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
                if key < best.1 {
                    best = (Some(action), key);
                }
            }
        }
        best.0
    }

    /// The next F and the next I of a stage, as far as its window and the memory allow them.
    fn allowed(&self, stage: usize) -> [Option<Action>; 2] {
        let Passed { forwards, backwards } = self.stages[stage];
        let rule = self.recipe.stages[stage];
        let forward = Action::new(stage, Work::Forward, forwards);
        let may_forward = forwards < self.pipeline.microbatches
            && forwards - backwards < rule.window
            && self.has_room(forward);
        let may_backward = backwards < forwards && !(may_forward && rule.strict);
        let backward = Action::new(stage, Work::Input, backwards);
        [may_forward.then_some(forward), may_backward.then_some(backward)]
    }

    /// Whether an action fits once every W that was put off has run. An I can always become a B.
    fn has_room(&self, action: Action) -> bool {
        let index = self.pipeline.device(action);
        let activations = self.devices[index].activations + self.pipeline.growth(action);
        action.work != Work::Forward || self.pipeline.fits(index, activations)
    }

    fn run(&mut self, index: usize, mut action: Action, start: f64) {
        let pipeline = self.pipeline;
        while let Some(&weight) = self.devices[index].put_off.front()
            && self.goes_first(weight, action, start)
        {
            self.devices[index].put_off.pop_front();
            self.append(index, weight);
        }
        let device = &mut self.devices[index];
        if start > device.clock {
            if pipeline.barrier || !device.row.is_empty() {
                device.committed += start - device.clock;
                self.step_time = self.step_time.max(device.committed);
            }
            device.clock = start;
        }
        device.turns += 1;
        let passed = &mut self.stages[action.stage.0];
        if action.work == Work::Forward {
            passed.forwards += 1;
            device.activations += pipeline.growth(action);
        } else {
            passed.backwards += 1;
            device.activations += pipeline.growth(action.with(Work::Backward));
            if pipeline.fits(index, device.memory + pipeline.growth(action)) {
                device.put_off.push_back(action.with(Work::Weight));
            } else {
                // There is no room for what W would keep, and B keeps nothing.
                action.work = Work::Backward;
            }
        }
        self.append(index, action);
        self.propose(index);
        if let Some(consumer) = action.consumer(pipeline.stages.len()) {
            self.propose(pipeline.device(consumer));
        }
    }

    /// Whether to run a W before an action that could begin at `start`.
    fn goes_first(&self, weight: Action, action: Action, start: f64) -> bool {
        let index = self.pipeline.device(action);
        let device = &self.devices[index];
        let gap = start - device.clock;
        let worth_filling =
            gap >= self.recipe.stages[action.stage.0].least_gap * self.pipeline.duration(weight);
        let idling_costs = device.committed + gap > self.step_time.max(self.recipe.tolerated_time);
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
