//! The few choices that decide a dispatched schedule, good first guesses, and small changes.

use rand::Rng;

use crate::schedule::Work;
use crate::schedule::costs::Pipeline;

#[derive(Clone, Debug, PartialEq)]
pub struct Recipe {
    pub stages: Vec<StageRule>,
    pub priority: Priority,
    /// A device fills even a short gap with a W if idling would stretch the step beyond this.
    pub tolerated_time: f64,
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

impl Recipe {
    /// Recipes to start from. The first cannot deadlock: it is not strict, and its windows leave
    /// room for the oldest microbatch on every stage.
    pub fn guesses(pipeline: &Pipeline) -> Vec<Recipe> {
        let mut recipes = Vec::new();
        let windows = window_guesses(pipeline);
        for (least_gap, tolerated_time) in [(1.0, 0.0), (1.0, f64::INFINITY), (0.0, 0.0)] {
            for strict in [false, true] {
                // A strict stage offers one action at a time, so alone it has nothing to choose.
                let choices = !strict || pipeline.stages.len() > pipeline.devices();
                for &priority in &PRIORITIES[..if choices { PRIORITIES.len() } else { 1 }] {
                    recipes.extend(windows.iter().map(|windows| {
                        let rule = |&window: &usize| StageRule { window, strict, least_gap };
                        Recipe {
                            stages: windows.iter().map(rule).collect(),
                            priority,
                            tolerated_time,
                        }
                    }));
                }
            }
        }
        recipes
    }

    /// The same with one choice changed, on a run of neighbouring stages.
    /// `step_time` is what this recipe achieves, and `floor` what none can beat.
    pub fn varied(&self, floor: f64, step_time: f64, rng: &mut impl Rng) -> Recipe {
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
        match rng.random_range(0..10) {
            0..2 => rules.for_each(|rule| rule.window += 1),
            2..4 => rules.for_each(|rule| rule.window = (rule.window - 1).max(1)),
            4..6 => rules.for_each(|rule| rule.least_gap = (1.5 * share - 0.25).clamp(0.0, 1.0)),
            6..8 => rules.for_each(|rule| rule.strict = !self.stages[one].strict),
            8 => recipe.tolerated_time = floor + 1.25 * share * (step_time - floor),
            _ => recipe.priority = PRIORITIES[(share * PRIORITIES.len() as f64) as usize],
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
    let trips = round_trips(pipeline);
    let slowest = |times: Vec<f64>| times.into_iter().fold(0.0, f64::max);
    let forward = pipeline.stages.iter().map(|stage| stage.duration(Work::Forward));
    let warm_up = slowest(forward.collect());
    let without_weights =
        slowest(pipeline.per_device(|s| s.duration(Work::Forward) + s.duration(Work::Input)));
    let rooms = rooms(pipeline);

    let mut guesses = Vec::new();
    for pace in [warm_up, (warm_up + without_weights) / 2.0, without_weights] {
        // Where memory is short, all windows shrink alike rather than being cut off at the front.
        let affordable = trips.iter().zip(&rooms).map(|(trip, &room)| trip / (room as f64 - 0.999));
        for pace in [pace, affordable.fold(pace, f64::max)] {
            for round in [f64::floor, f64::ceil] {
                let mut upstream = pipeline.microbatches;
                let window = |(trip, &room): (&f64, &usize)| {
                    upstream = upstream.min(room).min((1.0 + round(trip / pace)) as usize);
                    upstream
                };
                let guess: Vec<_> = trips.iter().zip(&rooms).map(window).collect();
                if !guesses.contains(&guess) {
                    guesses.push(guess);
                }
            }
        }
    }
    guesses
}

/// For each stage, from the end of an F until its gradient is back, if nothing is in the way.
fn round_trips(pipeline: &Pipeline) -> Vec<f64> {
    let mut trips = vec![0.0; pipeline.stages.len()];
    for (stage, pair) in pipeline.stages.windows(2).enumerate().rev() {
        let travel = if pair[0].device == pair[1].device { 0.0 } else { 2.0 * pipeline.latency };
        let work = pair[1].duration(Work::Forward) + pair[1].duration(Work::Input);
        trips[stage] = trips[stage + 1] + travel + work;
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
