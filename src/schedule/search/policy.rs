//! The few choices that decide a dispatched schedule, with good first guesses and random changes.

use rand::Rng;

use crate::schedule::costs::PipelineCosts;
use crate::schedule::{ActionRows, Work};

#[derive(Clone, Debug)]
pub struct DispatchPolicy<'a> {
    pub selection: ActionSelection<'a>,
    pub stages: Vec<StageRule>,
    /// A device fills even a short gap with a W if idling would stretch the step beyond this.
    pub tolerated_time: f64,
}

/// How a device picks its next F or I.
#[derive(Clone, Copy, Debug)]
pub enum ActionSelection<'a> {
    /// It follows its row of these, whatever the windows say.
    Script(&'a ActionRows),
    /// It takes the one that can start soonest, of those that the windows allow.
    Soonest(Priority),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StageRule {
    /// The most microbatches that may be between their F and their I.
    pub window: usize,
    /// Whether an I waits until the window is full, as in 1F1B. Otherwise whichever is ready goes
    /// first.
    pub strict: bool,
    /// The share of a W that a gap must hold to be filled. The rest of the W delays what follows.
    pub least_gap: f64,
}

/// Which microbatch a device takes when several are ready.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Priority {
    Oldest,
    Newest,
    FirstArrived,
}

const PRIORITIES: [Priority; 3] = [Priority::Oldest, Priority::FirstArrived, Priority::Newest];

/// Which gaps are filled with a W. The fields are those of `StageRule` and `DispatchPolicy`.
struct GapFilling {
    least_gap: f64,
    tolerated_time: f64,
}

/// A gap that is shorter than a W is filled if idling would cost time, or never, or always.
const GAP_FILLINGS: [GapFilling; 3] = [
    GapFilling { least_gap: 1.0, tolerated_time: 0.0 },
    GapFilling { least_gap: 1.0, tolerated_time: f64::INFINITY },
    GapFilling { least_gap: 0.0, tolerated_time: 0.0 },
];

/// One of a stage's microbatches is at the stage itself, and not on the round trip. A little less
/// than one is subtracted for it, so that a capacity of one does not divide by zero, and rounding
/// down still uses the whole capacity.
const NEARLY_ONE: f64 = 0.999;

impl<'a> DispatchPolicy<'a> {
    /// Returns policies that keep a given order of F and I, and only place each W.
    pub fn following(script: &'a ActionRows, stages: usize) -> [Self; 3] {
        GAP_FILLINGS.map(|GapFilling { least_gap, tolerated_time }| DispatchPolicy {
            selection: ActionSelection::Script(script),
            stages: vec![StageRule { window: 1, strict: false, least_gap }; stages],
            tolerated_time,
        })
    }

    /// Returns policies to start from. The first cannot deadlock: it is not strict, and its windows
    /// leave room for the oldest microbatch on every stage.
    pub fn guesses(pipeline: &PipelineCosts) -> Vec<Self> {
        let mut policies = Vec::new();
        let windows = window_guesses(pipeline);
        for GapFilling { least_gap, tolerated_time } in GAP_FILLINGS {
            for strict in [false, true] {
                // A strict stage offers one action at a time, so alone it has nothing to choose.
                let choices = !strict || pipeline.stages.len() > pipeline.devices();
                for &priority in &PRIORITIES[..if choices { PRIORITIES.len() } else { 1 }] {
                    policies.extend(windows.iter().map(|windows| {
                        let rule = |&window: &usize| StageRule { window, strict, least_gap };
                        let stages = windows.iter().map(rule).collect();
                        DispatchPolicy {
                            selection: ActionSelection::Soonest(priority),
                            stages,
                            tolerated_time,
                        }
                    }));
                }
            }
        }
        policies
    }

    /// Returns this policy with one choice changed at random, on a run of neighbouring stages.
    /// `step_time` is what this policy achieves, and `lower_bound` what none can beat.
    pub fn varied(&self, lower_bound: f64, step_time: f64, rng: &mut impl Rng) -> Self {
        let mut policy = self.clone();
        let count = policy.stages.len() as u32;
        let [one, other] = [(); 2].map(|()| rng.random_range(0..count) as usize);
        let run = match rng.random_range(0..4) {
            0 => one..=one,
            1 => 0..=one,
            2 => one..=count as usize - 1,
            _ => one.min(other)..=one.max(other),
        };
        let rules = policy.stages[run].iter_mut();
        let share: f64 = rng.random();
        let choices = if matches!(self.selection, ActionSelection::Script(_)) { 3 } else { 10 };
        match rng.random_range(0..choices) {
            0 => policy.tolerated_time = lower_bound + 1.25 * share * (step_time - lower_bound),
            1..3 => rules.for_each(|rule| rule.least_gap = (1.5 * share - 0.25).clamp(0.0, 1.0)),
            3..5 => rules.for_each(|rule| rule.window += 1),
            5..7 => rules.for_each(|rule| rule.window = (rule.window - 1).max(1)),
            7..9 => rules.for_each(|rule| rule.strict = !self.stages[one].strict),
            _ => {
                policy.selection =
                    ActionSelection::Soonest(PRIORITIES[(share * PRIORITIES.len() as f64) as usize])
            }
        }
        // A stage never holds more microbatches than the one that feeds it.
        let mut upstream = usize::MAX;
        for rule in &mut policy.stages {
            upstream = upstream.min(rule.window);
            rule.window = upstream;
        }
        policy
    }
}

/// By Little's law a stage must hold as many microbatches as enter while one makes the round trip
/// from it to the last stage and back. They enter at the pace of F in the warm-up, and later at the
/// pace of the slowest device, so the guesses range between the two.
fn window_guesses(pipeline: &PipelineCosts) -> Vec<Vec<usize>> {
    let slowest = |times: Vec<f64>| times.into_iter().fold(0.0, f64::max);
    let warm_up = slowest(pipeline.stages.iter().map(|s| s.duration(Work::Forward)).collect());
    let steady =
        slowest(pipeline.per_device(|s| s.duration(Work::Forward) + s.duration(Work::Input)));
    let direct = round_trips(pipeline, |trip| trip);
    // A warm-up without any gap makes the first gradient wait, on each stage, for an F to end.
    let gapless = round_trips(pipeline, |trip| (trip / warm_up).ceil() * warm_up);
    let capacities = capacities(pipeline);

    let mut guesses = Vec::new();
    let midway = warm_up.midpoint(steady);
    for (trips, interval) in
        [(&direct, warm_up), (&gapless, warm_up), (&direct, midway), (&direct, steady)]
    {
        let stages = || trips.iter().zip(&capacities);
        // Where memory is short, windows are either cut off at the front or all shrink alike.
        let affordable = stages().map(|(trip, &capacity)| trip / (capacity as f64 - NEARLY_ONE));
        for interval in [interval, affordable.fold(interval, f64::max)] {
            for round in [f64::floor, f64::ceil] {
                let mut upstream = pipeline.microbatches;
                let window = |(trip, &capacity): (&f64, &usize)| {
                    upstream = upstream.min(capacity).min((1.0 + round(trip / interval)) as usize);
                    upstream
                };
                let guess: Vec<_> = stages().map(window).collect();
                if !guesses.contains(&guess) {
                    guesses.push(guess);
                }
            }
        }
    }
    guesses
}

/// Returns for each stage the time from the end of an F until its gradient is back. `taken_up`
/// turns such a trip into the time until the stage begins on that gradient.
fn round_trips(pipeline: &PipelineCosts, taken_up: impl Fn(f64) -> f64) -> Vec<f64> {
    let mut trips = vec![0.0; pipeline.stages.len()];
    for (stage, costs) in pipeline.stages.iter().enumerate().skip(1).rev() {
        let work = costs.duration(Work::Forward) + costs.duration(Work::Input);
        trips[stage - 1] = taken_up(trips[stage]) + work + 2.0 * pipeline.delay_after(stage - 1);
    }
    trips
}

/// How many microbatches each stage can hold while the others on its device hold one each.
fn capacities(pipeline: &PipelineCosts) -> Vec<usize> {
    let one_each = pipeline.per_device(|stage| stage.growth(Work::Forward));
    let capacities = pipeline.stages.iter().map(|stage| {
        let holding =
            |more: usize| one_each[stage.device] + more as f64 * stage.growth(Work::Forward);
        1 + (1..pipeline.microbatches)
            .take_while(|&n| pipeline.fits(stage.device, holding(n)))
            .count()
    });
    capacities.collect()
}
