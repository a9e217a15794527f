//! Simulates a schedule. Each action runs as soon as its device is free and its data has arrived.

use super::Action;
use super::costs::PipelineCosts;

/// When each action ends, as far as is known.
#[derive(Debug, Default)]
pub(super) struct EndTimes(Vec<f64>);

impl EndTimes {
    /// Forgets every action.
    pub fn reset(&mut self, pipeline: &PipelineCosts) {
        self.0.clear();
        self.0.resize(pipeline.slots(), f64::INFINITY);
    }

    pub fn set(&mut self, pipeline: &PipelineCosts, action: Action, time: f64) {
        self.0[pipeline.slot(action)] = time;
    }

    /// When an action ends. This is infinite until it has run.
    pub fn get(&self, pipeline: &PipelineCosts, action: Action) -> f64 {
        self.0[pipeline.slot(action)]
    }

    /// When an action's data arrives from the neighbouring stage; infinite until it is sent.
    pub fn arrival(&self, pipeline: &PipelineCosts, action: Action) -> f64 {
        match action.producer(pipeline.stages.len()) {
            Some(producer) => self.get(pipeline, producer) + pipeline.delay(producer, action),
            None => 0.0,
        }
    }
}

/// How far a device has come.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct DeviceProgress {
    /// How many of its actions have run.
    pub done: usize,
    /// When its first action began.
    pub start: f64,
    /// When its latest action ended.
    pub end: f64,
    /// Whether its next action needs data that has not been sent.
    waiting: bool,
}

/// Where an action stands in the rows of a schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RowIndex {
    pub device: usize,
    pub index: usize,
}

/// Times schedules in one visit to each action. It keeps its buffers, so that a search can run it
/// thousands of times without allocating.
#[derive(Debug, Default)]
pub(super) struct Simulator {
    pub ends: EndTimes,
    pub devices: Vec<DeviceProgress>,
    /// Every action, each after all that it waits for.
    pub order: Vec<RowIndex>,
    runnable: Vec<usize>,
}

impl Simulator {
    /// Returns the time of a step, or `None` for a deadlock. `devices` then says where each is
    /// stuck.
    ///
    /// The rows must keep F, I and W of each stage and microbatch in that order.
    pub fn run(&mut self, pipeline: &PipelineCosts, rows: &[Vec<Action>]) -> Option<f64> {
        self.ends.reset(pipeline);
        self.order.clear();
        self.devices.clear();
        self.devices.resize(rows.len(), DeviceProgress::default());
        self.runnable.extend(0..rows.len());
        while let Some(device) = self.runnable.pop() {
            self.advance(pipeline, device, &rows[device]);
        }
        let finished = self.devices.iter().zip(rows).all(|(device, row)| device.done == row.len());
        finished.then(|| if pipeline.barrier { self.makespan() } else { self.longest_span() })
    }

    /// Runs a device until it needs data that has not been sent.
    fn advance(&mut self, pipeline: &PipelineCosts, device: usize, row: &[Action]) {
        let mut progress = self.devices[device];
        while let Some(&action) = row.get(progress.done) {
            let start = self.ends.arrival(pipeline, action).max(progress.end);
            if start == f64::INFINITY {
                progress.waiting = true;
                break;
            }
            if progress.done == 0 {
                progress.start = start;
            }
            progress.end = start + pipeline.duration(action);
            self.ends.set(pipeline, action, progress.end);
            self.order.push(RowIndex { device, index: progress.done });
            progress.done += 1;
            if let Some(consumer) = action.consumer(pipeline.stages.len()) {
                let receiver = pipeline.device(consumer);
                if std::mem::take(&mut self.devices[receiver].waiting) {
                    self.runnable.push(receiver);
                }
            }
        }
        self.devices[device] = progress;
    }

    /// The time from the first action of any device to the last of any.
    pub fn makespan(&self) -> f64 {
        self.devices.iter().map(|device| device.end).fold(0.0, f64::max)
    }

    /// The longest that one device takes from its first action to its last.
    pub fn longest_span(&self) -> f64 {
        self.devices.iter().map(|device| device.end - device.start).fold(0.0, f64::max)
    }
}

/// The time of a step in which the devices follow these rows, or `None` if they deadlock.
pub fn step_time(pipeline: &PipelineCosts, rows: &[Vec<Action>]) -> Option<f64> {
    Simulator::default().run(pipeline, rows)
}

/// Whether a step time beats another by more than the rounding of their sums.
pub fn is_faster(time: f64, than: f64) -> bool {
    time < than * (1.0 - 1e-9)
}
