//! The few choices that decide a dispatched schedule, good first guesses, and small changes.

use rand::Rng;

use crate::schedule::costs::Pipeline;
use crate::schedule::{Rows, Work};

#[derive(Clone, Debug)]
pub struct Recipe<'a> {
    pub order: Order<'a>,
    pub stages: Vec<StageRule>,
    /// A device fills even a short gap with a W if idling would stretch the step beyond this.
    pub tolerated_time: f64,
}

/// How a device picks its next F or I.
#[derive(Clone, Copy, Debug)]
pub enum Order<'a> {
    /// From its row of a script, whatever the windows say.
    Script(&'a Rows),
    /// The one that can start soonest, of those that the windows allow.
    Soonest(Priority),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StageRule {
    /// The most microbatches between F and I.
    pub window: usize,
    /// An I waits until the window is full, as in 1F1B. Otherwise whichever is ready goes first.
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

/// (least gap, tolerated time): fill a short gap if it would cost time, never, and always.
const FILLINGS: [(f64, f64); 3] = [(1.0, 0.0), (1.0, f64::INFINITY), (0.0, 0.0)];

/// The microbatch at the stage itself is not on the trip. A little less than one, so that a room of
/// one divides, and rounding down still fills the room.
const NEARLY_ONE: f64 = 0.999;

impl<'a> Recipe<'a> {
    /// Recipes that keep a given order of F and I, and only place each W.
    pub fn following(script: &'a Rows, stages: usize) -> [Self; 3] {
        FILLINGS.map(|(least_gap, tolerated_time)| Recipe {
            order: Order::Script(script),
            stages: vec![StageRule { window: 1, strict: false, least_gap }; stages],
            tolerated_time,
        })
    }

    /// Recipes to start from. The first cannot deadlock: it is not strict, and its windows leave
    /// room for the oldest microbatch on every stage.
    pub fn guesses(pipeline: &Pipeline) -> Vec<Self> {
        let mut recipes = Vec::new();
        let windows = window_guesses(pipeline);
        for (least_gap, tolerated_time) in FILLINGS {
            for strict in [false, true] {
                // A strict stage offers one action at a time, so alone it has nothing to choose.
                let choices = !strict || pipeline.stages.len() > pipeline.devices();
                for &priority in &PRIORITIES[..if choices { PRIORITIES.len() } else { 1 }] {
                    recipes.extend(windows.iter().map(|windows| {
                        let rule = |&window: &usize| StageRule { window, strict, least_gap };
                        let stages = windows.iter().map(rule).collect();
                        Recipe { order: Order::Soonest(priority), stages, tolerated_time }
                    }));
                }
            }
        }
        recipes
    }

    /// The same with one choice changed, on a run of neighbouring stages.
    /// `step_time` is what this recipe achieves, and `floor` what none can beat.
    pub fn varied(&self, floor: f64, step_time: f64, rng: &mut impl Rng) -> Self {
        let mut recipe = self.clone();
        let count = recipe.stages.len() as u32;
        let [one, other] = [(); 2].map(|()| rng.random_range(0..count) as usize);
        let run = match rng.random_range(0..4) {
            0 => one..=one,
            1 => 0..=one,
            2 => one..=count as usize - 1,
            _ => one.min(other)..=one.max(other),
        };
        let rules = recipe.stages[run].iter_mut();
        let share: f64 = rng.random();
        let choices = if matches!(self.order, Order::Script(_)) { 3 } else { 10 };
        match rng.random_range(0..choices) {
            0 => recipe.tolerated_time = floor + 1.25 * share * (step_time - floor),
            1..3 => rules.for_each(|rule| rule.least_gap = (1.5 * share - 0.25).clamp(0.0, 1.0)),
            3..5 => rules.for_each(|rule| rule.window += 1),
            5..7 => rules.for_each(|rule| rule.window = (rule.window - 1).max(1)),
            7..9 => rules.for_each(|rule| rule.strict = !self.stages[one].strict),
            _ => {
                recipe.order =
                    Order::Soonest(PRIORITIES[(share * PRIORITIES.len() as f64) as usize])
            }
        }
        // A stage never holds more microbatches than the one that feeds it.
        let mut upstream = usize::MAX;
        for rule in &mut recipe.stages {
            upstream = upstream.min(rule.window);
            rule.window = upstream;
        }
        recipe
    }
}

/// By Little's law a stage must hold as many microbatches as enter while one makes the round trip
/// from it to the last stage and back. They enter at the pace of F in the warm-up, and later at the
/// pace of the slowest device, so the guesses range between the two.
fn window_guesses(pipeline: &Pipeline) -> Vec<Vec<usize>> {
    let slowest = |times: Vec<f64>| times.into_iter().fold(0.0, f64::max);
    let warm_up = slowest(pipeline.stages.iter().map(|s| s.duration(Work::Forward)).collect());
    let steady =
        slowest(pipeline.per_device(|s| s.duration(Work::Forward) + s.duration(Work::Input)));
    let direct = round_trips(pipeline, |trip| trip);
    // A warm-up without any gap makes the first gradient wait, on each stage, for an F to end.
    let gapless = round_trips(pipeline, |trip| (trip / warm_up).ceil() * warm_up);
    let rooms = rooms(pipeline);

    let mut guesses = Vec::new();
    let midway = warm_up.midpoint(steady);
    for (trips, pace) in
        [(&direct, warm_up), (&gapless, warm_up), (&direct, midway), (&direct, steady)]
    {
        let stages = || trips.iter().zip(&rooms);
        // Where memory is short, windows are either cut off at the front or all shrink alike.
        let affordable = stages().map(|(trip, &room)| trip / (room as f64 - NEARLY_ONE));
        for pace in [pace, affordable.fold(pace, f64::max)] {
            for round in [f64::floor, f64::ceil] {
                let mut upstream = pipeline.microbatches;
                let window = |(trip, &room): (&f64, &usize)| {
                    upstream = upstream.min(room).min((1.0 + round(trip / pace)) as usize);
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

/// For each stage, from the end of an F until its gradient is back. `taken_up` turns such a trip
/// into the time until the stage begins on that gradient.
fn round_trips(pipeline: &Pipeline, taken_up: impl Fn(f64) -> f64) -> Vec<f64> {
    let mut trips = vec![0.0; pipeline.stages.len()];
    for (stage, costs) in pipeline.stages.iter().enumerate().skip(1).rev() {
        let work = costs.duration(Work::Forward) + costs.duration(Work::Input);
        trips[stage - 1] = taken_up(trips[stage]) + work + 2.0 * pipeline.delay_after(stage - 1);
    }
    trips
}

/// How many microbatches each stage can hold while the others on its device hold one each.
fn rooms(pipeline: &Pipeline) -> Vec<usize> {
    let one_each = pipeline.per_device(|stage| stage.growth(Work::Forward));
    let rooms = pipeline.stages.iter().map(|stage| {
        let holding =
            |more: usize| one_each[stage.device] + more as f64 * stage.growth(Work::Forward);
        1 + (1..pipeline.microbatches)
            .take_while(|&n| pipeline.fits(stage.device, holding(n)))
            .count()
    });
    rooms.collect()
}
