//! A timeline as a picture: a row of actions for each device, over a graph of its memory.

use super::{Bar, Timeline, Track, figure};
use crate::schedule::Work;

// Lengths are in pixels.
const MARGIN: f64 = 16.0;
const LEFT: f64 = 96.0;
const RIGHT: f64 = 112.0;
const TOP: f64 = 64.0;
const BOTTOM: f64 = 64.0;
const ACTION_HEIGHT: f64 = 24.0;
const MEMORY_HEIGHT: f64 = 12.0;
const TRACK_HEIGHT: f64 = ACTION_HEIGHT + MEMORY_HEIGHT + 10.0;
const DIGIT_WIDTH: f64 = 7.0;
const NARROWEST_PLOT: f64 = 720.0;
const WIDEST_PLOT: f64 = 2400.0;

const INK: &str = "#1f2328";
const IDLE: &str = "#f0f1f3";
const MEMORY: &str = "#b9bfc7";

/// A name, a dark shade and a light one. The hues stay apart under colour blindness.
fn style(work: Work) -> (&'static str, &'static str, &'static str) {
    match work {
        Work::Forward => ("F forward", "#0a64a8", "#a3cdee"),
        Work::Input => ("I input gradient", "#c2510a", "#f7c59f"),
        Work::Weight => ("W weight gradient", "#0b7d60", "#a0dcc8"),
        Work::Backward => ("B both gradients", "#96487a", "#e3bbd4"),
    }
}

impl Timeline {
    pub fn to_svg(&self) -> String {
        let labelled = self.shortest_actions_in_step() * label_width(self.microbatch_digits());
        let plot = labelled.ceil().clamp(NARROWEST_PLOT, WIDEST_PLOT);
        let mut canvas = Canvas { elements: Vec::new(), timeline: self, plot };
        let axis = TOP + TRACK_HEIGHT * self.devices.len() as f64;
        canvas.text(MARGIN, 26.0, r#" font-size="15" font-weight="bold""#, &self.heading());
        canvas.text(MARGIN, 46.0, "", &self.summary());
        for (device, track) in self.devices.iter().enumerate() {
            canvas.track(device, track);
        }
        canvas.axis(axis);
        canvas.key(axis + 46.0);

        let (width, height) = (LEFT + plot + RIGHT, axis + BOTTOM);
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="{INK}">
<rect width="100%" height="100%" fill="white"/>
{}
</svg>
"#,
            canvas.elements.join("\n")
        )
    }
}

fn label_width(digits: usize) -> f64 {
    DIGIT_WIDTH * digits as f64 + 4.0
}

struct Canvas<'a> {
    timeline: &'a Timeline,
    /// The width of the whole step.
    plot: f64,
    elements: Vec<String>,
}

impl Canvas<'_> {
    fn x(&self, time: f64) -> f64 {
        LEFT + time / self.timeline.makespan * self.plot
    }

    fn text(&mut self, x: f64, y: f64, attributes: &str, text: &str) {
        // The heading may hold a file's name.
        let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        self.elements.push(format!(r#"<text x="{x:.1}" y="{y}"{attributes}>{text}</text>"#));
    }

    fn rect(&mut self, [x, y, width, height]: [f64; 4], fill: &str, tooltip: &str) {
        self.elements.push(format!(
            r#"<rect x="{x:.2}" y="{y}" width="{width:.2}" height="{height}" fill="{fill}"><title>{tooltip}</title></rect>"#
        ));
    }

    fn track(&mut self, device: usize, track: &Track) {
        let top = TOP + TRACK_HEIGHT * device as f64;
        let (line, floor) = (top + 16.0, top + ACTION_HEIGHT + 2.0 + MEMORY_HEIGHT);
        self.text(MARGIN, line, "", &format!("device {device}"));
        self.rect([LEFT, top, self.plot, ACTION_HEIGHT], IDLE, "idle");
        for bar in &track.actions {
            self.bar(top, bar, track.is_alternate(bar.action));
        }
        self.memory(floor, track);
        let (right, small) = (LEFT + self.plot + 8.0, r#" font-size="10""#);
        self.text(right, line, "", &format!("{:.1}% busy", 100.0 * track.busy / track.span));
        self.text(right, floor - 2.0, small, &format!("peak {}", figure(track.peak_memory)));
        let stages: Vec<_> = track.stages.iter().map(ToString::to_string).collect();
        let stages = match &stages[..] {
            [only] => format!("stage {only}"),
            [first, second] => format!("stages {first}, {second}"),
            many => format!("{} stages", many.len()),
        };
        self.text(MARGIN, floor - 6.0, small, &stages);
    }

    fn bar(&mut self, top: f64, bar: &Bar, light: bool) {
        let (left, width) = (self.x(bar.start), self.x(bar.end) - self.x(bar.start));
        let (_, dark_shade, light_shade) = style(bar.action.work);
        let (fill, ink) = if light { (light_shade, INK) } else { (dark_shade, "white") };
        let tooltip = format!("{}: {} to {}", bar.action, figure(bar.start), figure(bar.end));
        let seam = (width / 8.0).min(1.0);
        self.rect([left + seam / 2.0, top, width - seam, ACTION_HEIGHT], fill, &tooltip);
        let label = bar.action.microbatch.to_string();
        if width + 1.0 >= label_width(label.len()) {
            let attributes = format!(
                r#" text-anchor="middle" font-size="11" fill="{ink}" pointer-events="none""#
            );
            self.text(left + width / 2.0, top + 16.0, &attributes, &label);
        }
    }

    /// Memory is taken when an action starts and freed when it ends. All devices share one scale.
    fn memory(&mut self, floor: f64, track: &Track) {
        if self.timeline.peak_memory == 0.0 {
            return;
        }
        let (mut path, mut held) = (format!("M{LEFT} {floor}"), 0.0);
        for bar in &track.actions {
            let x = self.x(if bar.memory > held { bar.start } else { bar.end });
            held = bar.memory;
            path +=
                &format!("H{x:.1}V{:.1}", floor - MEMORY_HEIGHT * held / self.timeline.peak_memory);
        }
        self.elements.push(format!(r#"<path d="{path}Z" fill="{MEMORY}"/>"#));
    }

    fn axis(&mut self, y: f64) {
        let makespan = self.timeline.makespan;
        let decade = 10_f64.powf(makespan.log10().floor());
        let round_steps = [0.2, 0.5, 1.0].map(|step| step * decade);
        let step = round_steps.into_iter().find(|step| makespan / step <= 10.0).unwrap_or(decade);
        let mut path = format!("M{LEFT} {y}h{}", self.plot);
        for tick in 0..=(makespan / step) as usize {
            let time = tick as f64 * step;
            path += &format!("M{:.1} {y}v4", self.x(time));
            self.text(
                self.x(time),
                y + 17.0,
                r#" text-anchor="middle" font-size="10""#,
                &figure(time),
            );
        }
        self.elements.push(format!(r#"<path d="{path}" stroke="{INK}"/>"#));
    }

    fn key(&mut self, y: f64) {
        let timeline = self.timeline;
        let bars = || timeline.devices.iter().flat_map(|track| &track.actions);
        let used = Work::ALL.into_iter().filter(|&work| bars().any(|bar| bar.action.work == work));
        let mut x = LEFT;
        for (name, fill, _) in used.map(style).chain([("memory held", MEMORY, MEMORY)]) {
            self.rect([x, y - 10.0, 12.0, 12.0], fill, name);
            self.text(x + 17.0, y, "", name);
            x += 48.0 + 6.0 * name.len() as f64;
        }
        if timeline.stages > timeline.devices.len() {
            self.text(x, y, "", "light: every second stage of a device");
        }
    }
}
