//! The times and the memory of every action in one simulated step, and the figures that sum it up.

use serde::Serialize;

use crate::error::{Error, Result};
use crate::ids::Stage;
use crate::schedule::costs::PipelineCosts;
use crate::schedule::simulate::Simulator;
use crate::schedule::{Action, Costs, Schedule};
use crate::timeline_svg::without_rounding_noise;

/// One simulated step. Its fields are the JSON format of `motley schedule`.
#[derive(Debug, Serialize)]
pub struct SimulatedTimeline {
    /// The kind, or the file that the schedule came from.
    schedule: String,
    pub(super) stages: usize,
    microbatches: usize,
    /// The longest time that one device takes from its first action to its last.
    longest_span: f64,
    /// The time from the first action of any device to the last of any.
    pub(super) makespan: f64,
    /// The share of the longest span for which the busiest device idles.
    bubble_by_span: f64,
    /// The share of the makespan for which the busiest device idles.
    bubble_by_makespan: f64,
    peak_memory: f64,
    pub(super) devices: Vec<DeviceTimeline>,
}

#[derive(Debug, Serialize)]
pub(super) struct DeviceTimeline {
    pub stages: Vec<Stage>,
    /// The time that it computes.
    pub busy: f64,
    /// The time from the start of its first action to the end of its last.
    pub span: f64,
    pub peak_memory: f64,
    pub actions: Vec<TimedAction>,
}

#[derive(Debug, Serialize)]
pub(super) struct TimedAction {
    pub action: Action,
    pub start: f64,
    pub end: f64,
    /// The memory that the device holds after the action.
    pub memory: f64,
}

impl SimulatedTimeline {
    /// Simulates a schedule, which must keep to the memory limits. `name` heads the drawings.
    pub fn new(name: String, schedule: &Schedule, costs: &Costs) -> Result<Self> {
        costs.check()?;
        let pipeline = PipelineCosts::new(costs, schedule.placement(), schedule.microbatches());
        let mut simulator = Simulator::default();
        simulator.run(&pipeline, schedule.rows()).expect("a valid schedule runs");
        let busy = pipeline.busy();
        let device_timeline = |device: usize| {
            let row = schedule.actions(device);
            let actions = timed_actions(&pipeline, &simulator, row);
            if let Some(timed) = actions.iter().find(|timed| !pipeline.fits(device, timed.memory)) {
                return Err(Error::input(format!(
                    "{name}: at {} device {device} holds {} of memory, over its limit of {}; raise \
                     the limit, or move that action after a W or B",
                    timed.action, timed.memory, pipeline.memory_limits[device]
                )));
            }
            let stages = (0..schedule.stages()).map(Stage);
            Ok(DeviceTimeline {
                stages: stages.filter(|&stage| schedule.device_of(stage) == device).collect(),
                busy: busy[device],
                span: simulator.devices[device].end - simulator.devices[device].start,
                peak_memory: pipeline.peak_memory(row),
                actions,
            })
        };
        let devices = (0..schedule.devices()).map(device_timeline).collect::<Result<Vec<_>>>()?;
        let busiest = busy.into_iter().fold(0.0, f64::max);
        // Rounding can leave a span a hair shorter than the work in it.
        let bubble = |step_time: f64| (1.0 - busiest / step_time).max(0.0);
        Ok(Self {
            schedule: name,
            stages: schedule.stages(),
            microbatches: schedule.microbatches(),
            longest_span: simulator.longest_span(),
            makespan: simulator.makespan(),
            bubble_by_span: bubble(simulator.longest_span()),
            bubble_by_makespan: bubble(simulator.makespan()),
            peak_memory: devices.iter().map(|device| device.peak_memory).fold(0.0, f64::max),
            devices,
        })
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a timeline holds only names and numbers") + "\n"
    }

    pub(super) fn heading(&self) -> String {
        let count =
            |n: usize, one: &str, many: &str| format!("{n} {}", if n == 1 { one } else { many });
        format!(
            "{}: {}, {}, {}",
            self.schedule,
            count(self.devices.len(), "device", "devices"),
            count(self.stages, "stage", "stages"),
            count(self.microbatches, "microbatch", "microbatches")
        )
    }

    pub(super) fn summary(&self) -> String {
        format!(
            "bubble {:.2}% by longest span ({}), {:.2}% by makespan ({}); peak memory {}",
            100.0 * self.bubble_by_span,
            without_rounding_noise(self.longest_span),
            100.0 * self.bubble_by_makespan,
            without_rounding_noise(self.makespan),
            without_rounding_noise(self.peak_memory)
        )
    }

    /// The length of the step, as a multiple of its shortest action.
    pub(super) fn shortest_actions_in_step(&self) -> f64 {
        let times = self
            .devices
            .iter()
            .flat_map(|device| &device.actions)
            .map(|timed| timed.end - timed.start);
        self.makespan / times.filter(|&time| time > 0.0).fold(self.makespan, f64::min)
    }

    pub(super) fn microbatch_digits(&self) -> usize {
        (self.microbatches - 1).to_string().len()
    }
}

impl DeviceTimeline {
    /// Whether an action belongs to the second, fourth or another even-numbered stage of this
    /// device. Drawings set those apart from their neighbours.
    pub fn is_on_alternate_stage(&self, action: Action) -> bool {
        self.stages.binary_search(&action.stage).is_ok_and(|rank| rank % 2 == 1)
    }
}

fn timed_actions(
    pipeline: &PipelineCosts,
    simulator: &Simulator,
    row: &[Action],
) -> Vec<TimedAction> {
    let mut end = 0.0;
    let timed = |(&action, memory): (&Action, f64)| {
        let start = simulator.ends.arrival(pipeline, action).max(end);
        end = simulator.ends.get(pipeline, action);
        TimedAction { action, start, end, memory: memory.max(0.0) }
    };
    row.iter().zip(pipeline.memory_along(row)).map(timed).collect()
}
