//! A timeline for the terminal.

use super::step::{DeviceTimeline, SimulatedTimeline};
use crate::timeline_svg::without_rounding_noise;

/// With the device's number in front, a row fits in 120 columns.
const MAX_COLUMNS: usize = 112;

impl SimulatedTimeline {
    pub fn to_text(&self) -> String {
        let (columns, numbered) = self.text_scale();
        let mut lines = vec![self.heading(), String::new()];
        for (device, timeline) in self.devices.iter().enumerate() {
            lines.push(format!("{device:>4} |{}|", self.text_row(timeline, columns, numbered)));
        }
        let mut key = "F forward, I input gradient, W weight gradient, B both, . idle".to_owned();
        if self.stages > self.devices.len() {
            key += "; lower case: every second stage of a device";
        }
        lines.extend([format!("      {key}"), String::new()]);
        lines.extend(self.table());
        lines.extend([String::new(), self.summary()]);
        lines.join("\n") + "\n"
    }

    /// Returns the columns of a row, and whether every action has room for its microbatch's number.
    fn text_scale(&self) -> (usize, bool) {
        let units = self.shortest_actions_in_step();
        let label = 1 + self.microbatch_digits();
        // A whole number of columns for the shortest action keeps equal actions equally wide.
        let fitting = [label + 1, label, 1].into_iter().find_map(|width| {
            let columns = (units * width as f64).round() as usize;
            (columns <= MAX_COLUMNS).then_some((columns, width > 1))
        });
        fitting.unwrap_or((MAX_COLUMNS, false))
    }

    fn text_row(&self, timeline: &DeviceTimeline, columns: usize, numbered: bool) -> String {
        let column = |time: f64| (time / self.makespan * columns as f64).round() as usize;
        let mut row = String::new();
        for timed in &timeline.actions {
            let width = column(timed.end) - column(timed.start);
            let mut letter = timed.action.work.letter();
            if timeline.is_on_alternate_stage(timed.action) {
                letter.make_ascii_lowercase();
            }
            row += &".".repeat(column(timed.start) - row.len());
            row += &if numbered {
                format!("{:width$.width$}", format!("{letter}{}", timed.action.microbatch))
            } else {
                letter.to_string().repeat(width)
            };
        }
        format!("{row:.<columns$}")
    }

    fn table(&self) -> Vec<String> {
        let mut rows = vec![["device", "stages", "busy", "span", "peak memory"].map(String::from)];
        for (device, timeline) in self.devices.iter().enumerate() {
            let stages: Vec<_> = timeline.stages.iter().map(ToString::to_string).collect();
            let [busy, span, memory] =
                [timeline.busy, timeline.span, timeline.peak_memory].map(without_rounding_noise);
            rows.push([device.to_string(), stages.join(","), busy, span, memory]);
        }
        let widths: [usize; 5] = std::array::from_fn(|column| {
            rows.iter().map(|row| row[column].len()).fold(0, usize::max)
        });
        let line = |row: &[String; 5]| {
            let padded =
                row.iter().zip(widths).map(|(cell, width)| " ".repeat(width - cell.len()) + cell);
            padded.collect::<Vec<_>>().join("  ")
        };
        rows.iter().map(line).collect()
    }
}
