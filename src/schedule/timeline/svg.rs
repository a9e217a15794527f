//! A simulated step as a picture: a lane of actions for each device, over a graph of its memory.

use super::step::{DeviceTimeline, SimulatedTimeline, TimedAction};
use crate::schedule::Work;
use crate::timeline_svg::{
    Bar, BarKind, Diagram, Heading, MemoryLevel, TimelineLane, label_width, without_rounding_noise,
};

/// The time axis is wide enough to label the shortest action, within these numbers of pixels.
const NARROWEST_PLOT: f64 = 720.0;
const WIDEST_PLOT: f64 = 2400.0;

impl SimulatedTimeline {
    pub fn to_svg(&self) -> String {
        let wanted_width = self.shortest_actions_in_step() * label_width(self.microbatch_digits());
        let lanes = self.devices.iter().enumerate().map(|(number, device)| lane(number, device));
        let diagram = Diagram {
            heading: Some(Heading { title: self.heading(), subtitle: self.summary() }),
            lanes: lanes.collect(),
            end: self.makespan,
            unit: "",
            plot_width: wanted_width.ceil().clamp(NARROWEST_PLOT, WIDEST_PLOT),
            light_meaning: "every second stage of a device",
        };
        diagram.to_svg()
    }
}

fn lane(number: usize, device: &DeviceTimeline) -> TimelineLane {
    let stages = match &device.stages[..] {
        [only] => format!("stage {only}"),
        [first, second] => format!("stages {first}, {second}"),
        many => format!("{} stages", many.len()),
    };
    let busy = 100.0 * device.busy / device.span;
    let peak = without_rounding_noise(device.peak_memory);
    TimelineLane {
        name: format!("device {number}: {stages}"),
        remark: format!("{busy:.1}% busy, peak memory {peak}"),
        bars: device.actions.iter().map(|timed| bar(timed, device)).collect(),
        memory: memory_levels(&device.actions),
    }
}

fn bar(timed: &TimedAction, device: &DeviceTimeline) -> Bar {
    let TimedAction { action, start, end, .. } = *timed;
    Bar {
        kind: match action.work {
            Work::Forward => BarKind::Forward,
            Work::Input => BarKind::Input,
            Work::Weight => BarKind::Weight,
            Work::Backward => BarKind::Backward,
        },
        start,
        end,
        label: action.microbatch.to_string(),
        tooltip: format!(
            "{action}: {} to {}",
            without_rounding_noise(start),
            without_rounding_noise(end)
        ),
        is_light: device.is_on_alternate_stage(action),
    }
}

/// Memory is taken when an action starts, and freed when it ends.
fn memory_levels(actions: &[TimedAction]) -> Vec<MemoryLevel> {
    let mut levels = Vec::new();
    let mut held = 0.0;
    for timed in actions {
        let time = if timed.memory > held { timed.start } else { timed.end };
        held = timed.memory;
        levels.push(MemoryLevel { time, held });
    }
    levels
}
