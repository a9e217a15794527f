//! One simulated step, to be shown as text, SVG or JSON.

mod svg;
mod text;

use serde::Serialize;

use super::costs::Pipeline;
use super::simulate::Simulator;
use super::{Action, Costs, Schedule};
use crate::error::{Error, Result};
use crate::ids::Stage;

/// Its fields are the JSON format.
#[derive(Debug, Serialize)]
pub struct Timeline {
    /// The kind, or the file that the schedule came from.
    schedule: String,
    stages: usize,
    microbatches: usize,
    longest_span: f64,
    makespan: f64,
    /// The share of the longest span for which the busiest device idles.
    bubble_by_span: f64,
    /// The same share of the makespan.
    bubble_by_makespan: f64,
    peak_memory: f64,
    devices: Vec<Track>,
}

#[derive(Debug, Serialize)]
struct Track {
    stages: Vec<Stage>,
    busy: f64,
    span: f64,
    peak_memory: f64,
    actions: Vec<Bar>,
}

#[derive(Debug, Serialize)]
struct Bar {
    action: Action,
    start: f64,
    end: f64,
    /// What the device holds afterwards.
    memory: f64,
}

impl Timeline {
    /// Simulates a schedule, which must keep to the memory limits. `name` heads the drawings.
    pub fn new(name: String, schedule: &Schedule, costs: &Costs) -> Result<Self> {
        costs.check()?;
        let pipeline = Pipeline::new(costs, &schedule.placement, schedule.microbatches);
        let mut simulator = Simulator::default();
        simulator.run(&pipeline, &schedule.rows).expect("a valid schedule runs");
        let busy = pipeline.busy();
        let track = |device: usize| {
            let row = schedule.actions(device);
            let actions = bars(&pipeline, &simulator, row);
            if let Some(bar) = actions.iter().find(|bar| !pipeline.fits(device, bar.memory)) {
                return Err(Error::input(format!(
                    "{name}: at {} device {device} holds {} of memory, over its limit of {}; raise \
                     the limit, or move that action after a W or B",
                    bar.action, bar.memory, pipeline.memory_limits[device]
                )));
            }
            let stages = (0..schedule.stages()).map(Stage);
            Ok(Track {
                stages: stages.filter(|&stage| schedule.device_of(stage) == device).collect(),
                busy: busy[device],
                span: simulator.devices[device].end - simulator.devices[device].start,
                peak_memory: pipeline.peak_memory(row),
                actions,
            })
        };
        let devices = (0..schedule.devices()).map(track).collect::<Result<Vec<_>>>()?;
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
            peak_memory: devices.iter().map(|track| track.peak_memory).fold(0.0, f64::max),
            devices,
        })
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a timeline holds only names and numbers") + "\n"
    }

    fn heading(&self) -> String {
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

    fn summary(&self) -> String {
        format!(
            "bubble {:.2}% by longest span ({}), {:.2}% by makespan ({}); peak memory {}",
            100.0 * self.bubble_by_span,
            figure(self.longest_span),
            100.0 * self.bubble_by_makespan,
            figure(self.makespan),
            figure(self.peak_memory)
        )
    }

    /// How many units of width the whole step needs for its shortest action to get one.
    fn shortest_actions_in_step(&self) -> f64 {
        let times = self.devices.iter().flat_map(|track| &track.actions).map(|b| b.end - b.start);
        self.makespan / times.filter(|&time| time > 0.0).fold(self.makespan, f64::min)
    }

    fn microbatch_digits(&self) -> usize {
        (self.microbatches - 1).to_string().len()
    }
}

impl Track {
    /// Whether an action is of the second, fourth or other even stage of this device.
    fn is_alternate(&self, action: Action) -> bool {
        self.stages.binary_search(&action.stage).is_ok_and(|rank| rank % 2 == 1)
    }
}

fn bars(pipeline: &Pipeline, simulator: &Simulator, row: &[Action]) -> Vec<Bar> {
    let mut end = 0.0;
    let bar = |(&action, memory): (&Action, f64)| {
        let start = simulator.ends.arrival(pipeline, action).max(end);
        end = simulator.ends.get(pipeline, action);
        Bar { action, start, end, memory: memory.max(0.0) }
    };
    row.iter().zip(pipeline.memory_along(row)).map(bar).collect()
}

/// Eight significant digits, which hide the rounding of sums in any unit.
fn figure(value: f64) -> String {
    format!("{value:.7e}").parse().unwrap_or(value).to_string()
}
