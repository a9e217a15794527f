//! The report's timeline: what each worker did in one recent step that is typical of the run.

use std::collections::VecDeque;
use std::time::Instant;

use indicatif::HumanCount;
use minijinja::{Value, context};

use super::format::duration;
use crate::events::StepRecord;
use crate::events::{Activity, Span};
use crate::ids::Step;
use crate::statistics::median_low;
use crate::timeline_svg::{Bar, BarKind, Diagram, TimelineLane};

/// The usual time of a step is the median of this many recent ones.
const RECENT_STEPS: usize = 15;
/// A steady step's time is within this factor of the usual time.
const STEADY_FACTOR: f64 = 1.15;
/// This bounds the page's size. If a step has more spans, only its start is shown.
const MOST_SPANS: usize = 4000;
/// The width of the time axis in pixels, at which the picture fills the page.
const PLOT_WIDTH: f64 = 1080.0;

struct ShownStep {
    step: Step,
    is_steady: bool,
    /// The spans of each worker, by rank.
    spans: Vec<Vec<Span>>,
}

pub struct MeasuredTimeline {
    shown_step: Option<ShownStep>,
    recent_seconds: VecDeque<f64>,
    /// Whether the next step follows a normal one. After a pause the pipeline is empty, and after a
    /// skipped step work is redone.
    follows_normal_step: bool,
    /// Work before this time, such as an evaluation, is not part of a step.
    since: Instant,
}

impl MeasuredTimeline {
    pub fn new() -> Self {
        let recent_seconds = VecDeque::new();
        Self { shown_step: None, recent_seconds, follows_normal_step: false, since: Instant::now() }
    }

    /// Notes that steps start again now, after a pause.
    pub fn resume(&mut self) {
        self.follows_normal_step = false;
        self.since = Instant::now();
    }

    pub fn step(&mut self, record: &StepRecord) {
        let followed_normal_step =
            std::mem::replace(&mut self.follows_normal_step, !record.skipped);
        let is_steady = followed_normal_step && !record.skipped && self.is_usual(record.seconds);
        let has_better = !is_steady && self.shown_step.as_ref().is_some_and(|kept| kept.is_steady);
        if has_better || record.workers.is_empty() {
            return;
        }
        let spans = record.workers.iter().map(|report| {
            report.spans.iter().filter(|span| span.start >= self.since).cloned().collect()
        });
        self.shown_step = Some(ShownStep { step: record.step, is_steady, spans: spans.collect() });
    }

    /// Counts `seconds` among the recent times, and compares it with their median.
    fn is_usual(&mut self, seconds: f64) -> bool {
        self.recent_seconds.push_front(seconds);
        self.recent_seconds.truncate(RECENT_STEPS);
        let median = median_low(self.recent_seconds.iter().copied()).unwrap_or(seconds);
        (median / STEADY_FACTOR..=median * STEADY_FACTOR).contains(&seconds)
    }

    /// Returns what the template needs to show the timeline, or `None` until a step has had spans.
    pub fn draw(&self, workers: &[String]) -> Option<Value> {
        let ShownStep { step, is_steady, spans } = self.shown_step.as_ref()?;
        let mut starts: Vec<_> = spans.iter().flatten().map(|span| span.start).collect();
        starts.sort_unstable();
        let origin = *starts.first()?;
        let cut = starts.get(MOST_SPANS).copied();
        let end = cut.or(spans.iter().flatten().map(|span| span.end).max())?;

        let length = (end - origin).as_secs_f64();
        let (unit, per_second) = if length < 10.0 { ("ms", 1e3) } else { ("s", 1.0) };
        let time = |at: Instant| (at.min(end) - origin).as_secs_f64() * per_second;
        let bar = |span: &Span| Bar {
            kind: bar_kind(span),
            start: time(span.start),
            end: time(span.end),
            label: span.name.clone(),
            tooltip: format!("{}: {}", span.name, duration((span.end - span.start).as_secs_f64())),
            is_light: false,
        };
        let lanes = workers.iter().zip(spans).map(|(name, spans)| {
            let shown = spans.iter().filter(|span| cut.is_none_or(|cut| span.start < cut));
            TimelineLane {
                name: name.clone(),
                bars: shown.map(bar).collect(),
                ..TimelineLane::default()
            }
        });
        let diagram = Diagram {
            lanes: lanes.collect(),
            // An axis needs some length, even if the spans took no time.
            end: time(end).max(0.01),
            unit,
            plot_width: PLOT_WIDTH,
            ..Diagram::default()
        };
        Some(context! {
            step => HumanCount(step.0).to_string(),
            is_steady => *is_steady,
            is_cut => cut.is_some(),
            svg => Value::from_safe_string(diagram.to_svg()),
        })
    }
}

/// An action's span has a name such as `2F0`, whose letter says which pass it ran.
fn bar_kind(span: &Span) -> BarKind {
    match (span.activity, span.name.trim_matches(|c: char| c.is_ascii_digit())) {
        (Activity::Send, _) => BarKind::Send,
        (Activity::Sync, _) => BarKind::Sync,
        (Activity::Compute, "F") => BarKind::Forward,
        (Activity::Compute, "I") => BarKind::Input,
        (Activity::Compute, "W") => BarKind::Weight,
        (Activity::Compute, "B") => BarKind::Backward,
        (Activity::Compute, _) => BarKind::Update,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::events::WorkerStats;

    /// Runs steps of these times, where 0 means a skipped step. Returns the step that is shown, and
    /// whether it is steady.
    fn shown(times: &[f64]) -> (u64, bool) {
        let mut timeline = MeasuredTimeline::new();
        for (step, &seconds) in (1..).map(Step).zip(times) {
            let skipped = seconds == 0.0;
            let workers = vec![WorkerStats::default()];
            timeline.step(&StepRecord { step, seconds, skipped, workers, ..StepRecord::default() });
        }
        timeline.shown_step.map(|shown_step| (shown_step.step.0, shown_step.is_steady)).unwrap()
    }

    #[test]
    fn the_latest_steady_step_is_shown_and_any_step_before_there_is_one() {
        assert_eq!(shown(&[9.0]), (1, false));
        assert_eq!(shown(&[9.0, 1.0, 1.0, 1.1]), (4, true));
        assert_eq!(shown(&[9.0, 1.0, 1.0, 3.0, 0.4]), (3, true));
        assert_eq!(shown(&[9.0, 1.0, 0.0, 1.0]), (2, true));
    }
}
