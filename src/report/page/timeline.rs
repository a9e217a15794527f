//! What each worker did when, in one recent step that is like its neighbours.

use std::collections::VecDeque;
use std::time::Instant;

use indicatif::HumanCount;
use minijinja::{Value, context};

use super::axis::Axis;
use super::format::duration;
use crate::events::StepRecord;
use crate::events::{Activity, Span};
use crate::ids::Step;

/// The steps whose median time is the norm.
const RECENT_STEPS: usize = 15;
/// A steady step's time is within this factor of the norm.
const STEADY_FACTOR: f64 = 1.15;
/// Bounds the page's size. Of a step with more, the start is shown.
const MOST_SPANS: usize = 4000;
/// In percent of the drawing: no name fits in a narrower span.
const NARROWEST_LABELLED: f64 = 2.8;

struct Sample {
    step: Step,
    is_steady: bool,
    /// By rank.
    spans: Vec<Vec<Span>>,
}

pub struct Timeline {
    sample: Option<Sample>,
    recent_seconds: VecDeque<f64>,
    /// False after a pause, when the pipeline is empty, and after a skip, when work is redone.
    is_flowing: bool,
    /// What lies before this is not part of a step: an evaluation, say.
    since: Instant,
}

impl Timeline {
    pub fn new() -> Self {
        let recent_seconds = VecDeque::new();
        Self { sample: None, recent_seconds, is_flowing: false, since: Instant::now() }
    }

    /// Steps start again now, after a pause.
    pub fn resume(&mut self) {
        (self.is_flowing, self.since) = (false, Instant::now());
    }

    pub fn step(&mut self, record: &StepRecord) {
        let was_flowing = std::mem::replace(&mut self.is_flowing, !record.skipped);
        let is_steady = was_flowing && !record.skipped && self.is_usual(record.seconds);
        let has_better = !is_steady && self.sample.as_ref().is_some_and(|kept| kept.is_steady);
        if has_better || record.workers.is_empty() {
            return;
        }
        let spans = record.workers.iter().map(|report| {
            report.spans.iter().filter(|span| span.start >= self.since).cloned().collect()
        });
        self.sample = Some(Sample { step: record.step, is_steady, spans: spans.collect() });
    }

    /// Counts `seconds` among the recent times, and compares it with their median.
    fn is_usual(&mut self, seconds: f64) -> bool {
        self.recent_seconds.push_front(seconds);
        self.recent_seconds.truncate(RECENT_STEPS);
        let mut sorted = Vec::from(self.recent_seconds.clone());
        sorted.sort_by(f64::total_cmp);
        let median = sorted[(sorted.len() - 1) / 2];
        (median / STEADY_FACTOR..=median * STEADY_FACTOR).contains(&seconds)
    }

    /// None until a step has had spans.
    pub fn draw(&self, workers: &[String]) -> Option<Value> {
        let Sample { step, is_steady, spans } = self.sample.as_ref()?;
        let mut starts: Vec<_> = spans.iter().flatten().map(|span| span.start).collect();
        starts.sort_unstable();
        let (origin, cut) = (*starts.first()?, starts.get(MOST_SPANS).copied());
        let end = cut.or(spans.iter().flatten().map(|span| span.end).max())?;

        let length = (end - origin).as_secs_f64();
        let (unit, per_second) = if length < 10.0 { ("ms", 1e3) } else { ("s", 1.0) };
        let axis = Axis::up_to(length * per_second, 0.01);
        let place = |at: Instant| axis.place((at.min(end) - origin).as_secs_f64() * per_second);
        let draw = |span: &Span| {
            let (left, right) = (place(span.start), place(span.end));
            context! {
                left,
                right,
                kind => kind(span),
                name => &span.name,
                time => duration((span.end - span.start).as_secs_f64()),
                is_labelled => span.activity == Activity::Compute && right - left >= NARROWEST_LABELLED,
            }
        };
        let rows = workers.iter().zip(spans).map(|(name, spans)| {
            let shown = spans.iter().filter(|span| cut.is_none_or(|cut| span.start < cut));
            context! { name, spans => Value::from_iter(shown.map(draw)) }
        });
        Some(context! {
            step => HumanCount(step.0).to_string(),
            is_steady => *is_steady,
            is_cut => cut.is_some(),
            unit,
            ticks => axis.ticks(),
            rows => Value::from_iter(rows),
        })
    }
}

/// Its class in the style sheet. An action's name is its stage, its letter and its microbatch.
fn kind(span: &Span) -> &'static str {
    match (span.activity, span.name.trim_matches(|c: char| c.is_ascii_digit())) {
        (Activity::Send, _) => "send",
        (Activity::Sync, _) => "sync",
        (Activity::Compute, "F") => "forward",
        (Activity::Compute, "I") => "input",
        (Activity::Compute, "W") => "weight",
        (Activity::Compute, "B") => "backward",
        (Activity::Compute, _) => "update",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::events::WorkerStats;

    /// The step that is shown after steps of these times, of which 0 means a skip.
    fn shown(times: &[f64]) -> (u64, bool) {
        let mut timeline = Timeline::new();
        for (step, &seconds) in (1..).map(Step).zip(times) {
            let (skipped, workers) = (seconds == 0.0, vec![WorkerStats::default()]);
            timeline.step(&StepRecord { step, seconds, skipped, workers, ..StepRecord::default() });
        }
        timeline.sample.map(|sample| (sample.step.0, sample.is_steady)).unwrap()
    }

    #[test]
    fn the_latest_steady_step_is_shown_and_any_step_before_there_is_one() {
        assert_eq!(shown(&[9.0]), (1, false));
        assert_eq!(shown(&[9.0, 1.0, 1.0, 1.1]), (4, true));
        assert_eq!(shown(&[9.0, 1.0, 1.0, 3.0, 0.4]), (3, true));
        assert_eq!(shown(&[9.0, 1.0, 0.0, 1.0]), (2, true));
    }
}
