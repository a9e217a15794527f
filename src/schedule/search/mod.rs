//! The search for a fast schedule on given costs, behind `zb` and `zb-v`.
//!
//! It goes from coarse to fine. A `recipe` is a few numbers for each stage, which `dispatch` turns
//! into a whole schedule, so one change to it reshapes every round of a long step. The search tries
//! likely recipes, climbs from the best, and gives back the memory that bought no time. Then
//! `polish` moves single actions, which mends the warm-up and the cool-down.
//!
//! Effort is counted in actions and the random numbers have a fixed seed, so the result depends on
//! neither the host nor its load.

mod dispatch;
mod polish;
mod recipe;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use self::dispatch::dispatch;
use self::recipe::Recipe;
use super::costs::Pipeline;
use super::simulate::{Simulator, faster};
use super::{Action, Rows, Work};

/// How many actions guessing and climbing may each place: about a tenth of a second's worth.
pub(crate) const FULL_EFFORT: usize = 2_000_000;
/// Polishing only times actions, which is this many times cheaper than placing them.
const POLISHING_RATE: usize = 3;

/// The memory that `trim` tries, in units of what 1F1B needs on its first device.
const MEMORY_STEPS: [f64; 5] = [1.0, 1.5, 2.0, 3.0, 4.0];

/// A schedule inside the memory limits, no slower than any of the `known` ones that fit.
///
/// Each device must have room for one microbatch on all its stages.
pub(crate) fn search(pipeline: &Pipeline, known: &[Rows], effort: usize) -> Rows {
    let mut best = Best::new(pipeline);
    let mut scripts = Vec::new();
    for rows in known.iter().filter(|rows| pipeline.overflow(rows).is_none()) {
        let step_time = Simulator::default().run(pipeline, rows).expect("known schedules run");
        best.offer(step_time, || rows.clone());
        scripts.push(without_weights(rows));
    }
    let actions = pipeline.slots();
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    if !best.is_optimal() {
        let scripted =
            scripts.iter().flat_map(|rows| Recipe::following(rows, pipeline.stages.len()));
        let guesses = Recipe::guesses(pipeline).into_iter().take(effort.div_ceil(actions));
        let start = first_best(pipeline, scripted.chain(guesses), best.floor);
        let tries = actions.min(effort / actions);
        let found = trim(pipeline, climb(pipeline, start, tries, best.floor, &mut rng));
        best.offer(found.step_time, || found.rows);
    }
    let moves = (2 * actions).min(POLISHING_RATE * effort / actions);
    polish::polish(pipeline, &mut best, moves, &mut rng);
    best.rows
}

/// The fastest schedule so far. Of equals it keeps the first, which is the plainest.
struct Best {
    rows: Rows,
    step_time: f64,
    /// No schedule is faster than this.
    floor: f64,
}

impl Best {
    fn new(pipeline: &Pipeline) -> Self {
        Self { rows: Rows::new(), step_time: f64::INFINITY, floor: floor(pipeline) }
    }

    fn offer(&mut self, step_time: f64, rows: impl FnOnce() -> Rows) {
        if faster(step_time, self.step_time) {
            (self.rows, self.step_time) = (rows(), step_time);
        }
    }

    fn is_optimal(&self) -> bool {
        !faster(self.floor, self.step_time)
    }
}

/// A recipe and what came of it.
struct Trial<'a> {
    recipe: Recipe<'a>,
    rows: Rows,
    step_time: f64,
}

impl<'a> Trial<'a> {
    fn of(pipeline: &Pipeline, recipe: Recipe<'a>) -> Option<Self> {
        dispatch(pipeline, &recipe).map(|(rows, step_time)| Self { recipe, rows, step_time })
    }
}

fn first_best<'a>(
    pipeline: &Pipeline,
    recipes: impl Iterator<Item = Recipe<'a>>,
    floor: f64,
) -> Trial<'a> {
    let mut trials = recipes.filter_map(|recipe| Trial::of(pipeline, recipe));
    let mut best = trials.next().expect("the first guess cannot deadlock");
    while faster(floor, best.step_time)
        && let Some(trial) = trials.next()
    {
        if faster(trial.step_time, best.step_time) {
            best = trial;
        }
    }
    best
}

/// Varies a recipe at random. Changes that make no difference are kept, to cross plateaus.
fn climb<'a>(
    pipeline: &Pipeline,
    mut best: Trial<'a>,
    tries: usize,
    floor: f64,
    rng: &mut ChaCha8Rng,
) -> Trial<'a> {
    let mut current = best.recipe.clone();
    for _ in 0..tries {
        if !faster(floor, best.step_time) {
            break;
        }
        let trial = Trial::of(pipeline, current.varied(floor, best.step_time, rng));
        if let Some(trial) = trial.filter(|trial| !faster(best.step_time, trial.step_time)) {
            current = trial.recipe.clone();
            if faster(trial.step_time, best.step_time) {
                best = trial;
            }
        }
    }
    best
}

/// The same recipe in the least memory in which it is as fast. Left alone, a device without gaps
/// puts off every W that its limit allows, and there may be no limit.
fn trim<'a>(pipeline: &Pipeline, found: Trial<'a>) -> Trial<'a> {
    let one_microbatch = pipeline.per_device(|stage| stage.growth(Work::Forward));
    let within = |step: f64| {
        let mut tighter = pipeline.clone();
        for (limit, memory) in tighter.memory_limits.iter_mut().zip(&one_microbatch) {
            *limit = limit.min(step * pipeline.devices() as f64 * memory);
        }
        tighter
    };
    let trimmed = MEMORY_STEPS
        .into_iter()
        .map(within)
        .take_while(|tighter| tighter.overflow(&found.rows).is_some())
        .filter_map(|tighter| Trial::of(&tighter, found.recipe.clone()))
        .find(|trial| !faster(found.step_time, trial.step_time));
    trimmed.unwrap_or(found)
}

/// The order of F and I alone.
fn without_weights(rows: &Rows) -> Rows {
    let split = |&action: &Action| match action.work {
        Work::Forward => Some(action),
        Work::Input | Work::Backward => Some(action.with(Work::Input)),
        Work::Weight => None,
    };
    rows.iter().map(|row| row.iter().filter_map(split).collect()).collect()
}

/// A lower bound on the step time, at which the search can stop. A device must do all its own
/// work. It must also wait until any later stage has passed every microbatch both ways, and the
/// last gradient has come back.
pub(crate) fn floor(pipeline: &Pipeline) -> f64 {
    let busy = pipeline.busy();
    let mut first_starts = vec![None; pipeline.devices()];
    let (mut floor, mut start, mut way_back) = (0.0_f64, 0.0, f64::NEG_INFINITY);
    for (index, stage) in pipeline.stages.iter().enumerate() {
        let [forward, input, weight, _] = Work::ALL.map(|work| stage.duration(work));
        let first_start = *first_starts[stage.device].get_or_insert(start);
        let uncounted = if pipeline.barrier { 0.0 } else { first_start };
        way_back = way_back.max(weight - uncounted);
        let both_ways = pipeline.microbatches as f64 * (forward + input);
        floor = floor.max(first_start - uncounted + busy[stage.device]);
        floor = floor.max(start + both_ways + way_back);
        let delay = pipeline.delay_after(index);
        start += forward + delay;
        way_back += input + delay;
    }
    floor
}
