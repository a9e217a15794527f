//! Draws a timeline as SVG: lanes of labelled bars over one time axis.
//!
//! `motley schedule` draws a simulated step with it, and a run's report draws a measured one. The
//! picture carries its own colours. Its parts also have classes, so that a page can restyle them.

// Lengths are in pixels.
const MARGIN: f64 = 20.0;
const HEADING_HEIGHT: f64 = 52.0;
const LANE_NAME_HEIGHT: f64 = 22.0;
const BAR_HEIGHT: f64 = 24.0;
/// The strip under a lane's bars, which shows its transfers or its memory.
const STRIP_HEIGHT: f64 = 12.0;
const LANE_HEIGHT: f64 = LANE_NAME_HEIGHT + BAR_HEIGHT + 2.0 + STRIP_HEIGHT;
const AXIS_AND_LEGEND_HEIGHT: f64 = 68.0;
const CHARACTER_WIDTH: f64 = 7.0;

const INK: &str = "#1f2328";
const IDLE: &str = "#f0f1f3";
const MEMORY: &str = "#b9bfc7";

/// A whole picture. Times are in the caller's unit, and start at 0.
#[derive(Default)]
pub struct Diagram {
    pub heading: Option<Heading>,
    pub lanes: Vec<TimelineLane>,
    /// The time at the right edge.
    pub end: f64,
    /// Follows each number on the axis. It may be empty.
    pub unit: &'static str,
    /// The width of the time axis, in pixels.
    pub plot_width: f64,
    /// Says in the legend what the light shade means, if any bar has it.
    pub light_meaning: &'static str,
}

pub struct Heading {
    pub title: String,
    pub subtitle: String,
}

/// What one device did.
#[derive(Default)]
pub struct TimelineLane {
    /// Stands above the lane, on the left.
    pub name: String,
    /// Stands above the lane, on the right. It may be empty.
    pub remark: String,
    pub bars: Vec<Bar>,
    /// A graph under the bars. All lanes share one scale.
    pub memory: Vec<MemoryLevel>,
}

pub struct Bar {
    pub kind: BarKind,
    pub start: f64,
    pub end: f64,
    /// Written inside the bar if it fits. The thin bars of transfers have no room for it.
    pub label: String,
    pub tooltip: String,
    /// Whether it has the light shade of its colour.
    pub is_light: bool,
}

/// The memory that a device holds from a time on.
pub struct MemoryLevel {
    pub time: f64,
    pub held: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BarKind {
    Forward,
    Input,
    Weight,
    Backward,
    Update,
    Send,
    Sync,
}

struct BarStyle {
    class: &'static str,
    legend: &'static str,
    dark: &'static str,
    light: &'static str,
}

impl BarKind {
    const ALL: [Self; 7] = [
        Self::Forward,
        Self::Input,
        Self::Weight,
        Self::Backward,
        Self::Update,
        Self::Send,
        Self::Sync,
    ];

    /// The hues of the four passes stay apart under colour blindness.
    fn style(self) -> BarStyle {
        let style = |class, legend, dark, light| BarStyle { class, legend, dark, light };
        match self {
            Self::Forward => style("forward", "F forward", "#0a64a8", "#a3cdee"),
            Self::Input => style("input", "I input gradient", "#c2510a", "#f7c59f"),
            Self::Weight => style("weight", "W weight gradient", "#0b7d60", "#a0dcc8"),
            Self::Backward => style("backward", "B both gradients", "#96487a", "#e3bbd4"),
            Self::Update => style("update", "norm and update", "#6e7781", "#c9ced4"),
            Self::Send => style("send", "to another stage", "#c99700", "#ecd68f"),
            Self::Sync => style("sync", "between replicas", "#35a7c2", "#aedce7"),
        }
    }

    /// Transfers run beside the device's own work, so each kind has a thin line in the strip. This
    /// is the distance of that line from the top of the lane's bars.
    fn transfer_offset(self) -> Option<f64> {
        match self {
            Self::Send => Some(BAR_HEIGHT + 2.0),
            Self::Sync => Some(BAR_HEIGHT + 7.0),
            _ => None,
        }
    }
}

/// The pixels that a bar needs for a label of so many characters.
pub fn label_width(characters: usize) -> f64 {
    CHARACTER_WIDTH * characters as f64 + 4.0
}

/// Writes eight significant digits, which hide the rounding of sums in any unit.
pub fn without_rounding_noise(value: f64) -> String {
    format!("{value:.7e}").parse().unwrap_or(value).to_string()
}

impl Diagram {
    /// Returns an `<svg>` element that can be a file or a part of a page. All text is escaped.
    pub fn to_svg(&self) -> String {
        let mut canvas = Canvas { diagram: self, elements: Vec::new() };
        let mut top = 0.0;
        if let Some(Heading { title, subtitle }) = &self.heading {
            canvas.text(MARGIN, 26.0, r#" font-size="15" font-weight="bold""#, title);
            canvas.text(MARGIN, 46.0, "", subtitle);
            top += HEADING_HEIGHT;
        }
        for lane in &self.lanes {
            canvas.lane(top + LANE_NAME_HEIGHT, lane);
            top += LANE_HEIGHT;
        }
        canvas.axis(top + 6.0);
        let legend_end = canvas.legend(top + 52.0);

        let width = (MARGIN + self.plot_width).max(legend_end) + MARGIN;
        let height = top + AXIS_AND_LEGEND_HEIGHT;
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="{INK}">
<rect class="background" width="100%" height="100%" fill="white"/>
{}
</svg>
"#,
            canvas.elements.join("\n")
        )
    }

    fn bars(&self) -> impl Iterator<Item = &Bar> {
        self.lanes.iter().flat_map(|lane| &lane.bars)
    }

    fn peak_memory(&self) -> f64 {
        self.lanes.iter().flat_map(|lane| &lane.memory).map(|level| level.held).fold(0.0, f64::max)
    }
}

struct Canvas<'a> {
    diagram: &'a Diagram,
    elements: Vec<String>,
}

impl Canvas<'_> {
    fn x(&self, time: f64) -> f64 {
        MARGIN + time / self.diagram.end * self.diagram.plot_width
    }

    fn text(&mut self, x: f64, y: f64, attributes: &str, text: &str) {
        let text = escaped(text);
        self.elements.push(format!(r#"<text x="{x:.1}" y="{y}"{attributes}>{text}</text>"#));
    }

    /// `top` is the upper edge of the lane's bars.
    fn lane(&mut self, top: f64, lane: &TimelineLane) {
        let width = self.diagram.plot_width;
        self.text(MARGIN, top - 5.0, "", &lane.name);
        if !lane.remark.is_empty() {
            self.text(MARGIN + width, top - 5.0, r#" text-anchor="end""#, &lane.remark);
        }
        self.elements.push(format!(
            r#"<rect class="idle" x="{MARGIN}" y="{top}" width="{width}" height="{BAR_HEIGHT}" fill="{IDLE}"><title>idle</title></rect>"#
        ));
        for kind in BarKind::ALL {
            self.bars(top, lane, kind);
        }
        for bar in &lane.bars {
            self.label(top, bar);
        }
        self.memory(top + BAR_HEIGHT + 2.0 + STRIP_HEIGHT, &lane.memory);
    }

    /// Draws a lane's bars of one kind. They share a group, which keeps a long step's file small.
    fn bars(&mut self, top: f64, lane: &TimelineLane, kind: BarKind) {
        let mut bars = lane.bars.iter().filter(|bar| bar.kind == kind).peekable();
        if bars.peek().is_none() {
            return;
        }
        let BarStyle { class, dark, light, .. } = kind.style();
        let y = top + kind.transfer_offset().unwrap_or(0.0);
        let is_transfer = kind.transfer_offset().is_some();
        let height = if is_transfer { 4.0 } else { BAR_HEIGHT };
        let least_width = if is_transfer { 2.0 } else { 0.5 };
        self.elements
            .push(format!(r#"<g class="{class}" fill="{dark}" transform="translate(0 {y})">"#));
        for bar in bars {
            let full_width = self.x(bar.end) - self.x(bar.start);
            // A narrow gap keeps neighbours of one colour apart.
            let gap = (full_width / 8.0).min(1.0);
            let x = self.x(bar.start) + gap / 2.0;
            let width = (full_width - gap).max(least_width);
            let fill = if bar.is_light { format!(r#" fill="{light}""#) } else { String::new() };
            let tooltip = escaped(&bar.tooltip);
            self.elements.push(format!(
                r#"<rect x="{x:.2}" width="{width:.2}" height="{height}"{fill}><title>{tooltip}</title></rect>"#
            ));
        }
        self.elements.push("</g>".into());
    }

    fn label(&mut self, top: f64, bar: &Bar) {
        let left = self.x(bar.start);
        let width = self.x(bar.end) - left;
        let fits = width + 1.0 >= label_width(bar.label.chars().count());
        if fits && bar.kind.transfer_offset().is_none() {
            let ink = if bar.is_light { INK } else { "white" };
            let attributes = format!(
                r#" class="label" text-anchor="middle" font-size="11" fill="{ink}" pointer-events="none""#
            );
            self.text(left + width / 2.0, top + 16.0, &attributes, &bar.label);
        }
    }

    fn memory(&mut self, baseline: f64, levels: &[MemoryLevel]) {
        let peak = self.diagram.peak_memory();
        if peak == 0.0 {
            return;
        }
        let mut path = format!("M{MARGIN} {baseline}");
        for level in levels {
            let y = baseline - STRIP_HEIGHT * level.held / peak;
            path += &format!("H{:.1}V{y:.1}", self.x(level.time));
        }
        self.elements.push(format!(r#"<path d="{path}Z" fill="{MEMORY}"/>"#));
    }

    /// Draws the time axis, with at most ten gaps between round numbers.
    fn axis(&mut self, y: f64) {
        let Diagram { end, unit, plot_width, .. } = *self.diagram;
        let decade = 10_f64.powf(end.log10().floor());
        let round_gaps = [0.2, 0.5, 1.0].map(|factor| factor * decade);
        let gap = round_gaps.into_iter().find(|gap| end / gap <= 10.0).unwrap_or(decade);
        let mut path = format!("M{MARGIN} {y}h{plot_width}");
        for tick in 0..=(end / gap) as usize {
            let time = tick as f64 * gap;
            let x = self.x(time);
            path += &format!("M{x:.1} {y}v4");
            let label = format!("{} {unit}", without_rounding_noise(time));
            self.text(x, y + 17.0, r#" text-anchor="middle" font-size="10""#, label.trim_end());
        }
        self.elements.push(format!(r#"<path class="axis" d="{path}" stroke="{INK}"/>"#));
    }

    /// Explains the colours that the picture uses, and returns the legend's right edge.
    fn legend(&mut self, y: f64) -> f64 {
        let diagram = self.diagram;
        let mut x = MARGIN;
        for kind in BarKind::ALL {
            if diagram.bars().any(|bar| bar.kind == kind) {
                let style = kind.style();
                x = self.legend_entry(x, y, style.class, style.dark, style.legend);
            }
        }
        if diagram.peak_memory() > 0.0 {
            x = self.legend_entry(x, y, "memory", MEMORY, "memory held");
        }
        if diagram.bars().any(|bar| bar.is_light) {
            let text = format!("light: {}", diagram.light_meaning);
            self.text(x, y, "", &text);
            x += 6.0 * text.len() as f64;
        }
        x
    }

    /// Returns where the next entry starts.
    fn legend_entry(&mut self, x: f64, y: f64, class: &str, fill: &str, text: &str) -> f64 {
        let top = y - 10.0;
        self.elements.push(format!(
            r#"<rect class="{class}" x="{x}" y="{top}" width="12" height="12" fill="{fill}"/>"#
        ));
        self.text(x + 17.0, y, "", text);
        x + 44.0 + 6.0 * text.len() as f64
    }
}

/// The names of files and of workers come from users, and must stay text.
fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
