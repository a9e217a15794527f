//! The search for a fast schedule on given costs, behind `zb` and `zb-v`.
//!
//! It goes from coarse to fine. A `policy` is a few numbers for each stage, which `dispatch` turns
//! into a whole schedule, so one change to it reshapes every round of a long step. The search tries
//! likely policies, hill-climbs from the best, and gives back the memory that saved no time. Then
//! `polish` moves single actions, which improves the warm-up and the cool-down.
//!
//! Effort is counted in actions and the random numbers have a fixed seed, so the result depends on
//! neither the host nor its load.

mod best;
mod dispatch;
mod policy;
mod polish;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use self::best::BestSchedule;
pub use self::best::step_time_lower_bound;
use self::dispatch::dispatch;
use self::policy::DispatchPolicy;
use super::costs::PipelineCosts;
use super::simulate::{is_faster, step_time};
use super::{Action, ActionRows, Work};

/// How many actions the first guesses may place, and the hill climbing too. Each takes about a
/// tenth of a second at this effort.
pub const FULL_EFFORT: usize = 2_000_000;
/// Polishing only times actions, which is this many times cheaper than placing them.
const POLISHING_RATE: usize = 3;

/// The memory that `trim` tries, in units of what 1F1B needs on its first device.
const MEMORY_STEPS: [f64; 5] = [1.0, 1.5, 2.0, 3.0, 4.0];

/// Returns a schedule that keeps the memory limits, and is no slower than any of the `known` ones
/// that keep them.
///
/// Each device must have room for one microbatch on all its stages.
pub(super) fn search(pipeline: &PipelineCosts, known: &[ActionRows], effort: usize) -> ActionRows {
    let mut best = BestSchedule::new(pipeline);
    let mut scripts = Vec::new();
    for rows in known.iter().filter(|rows| pipeline.overflow(rows).is_none()) {
        let time = step_time(pipeline, rows).expect("known schedules run");
        best.offer(time, || rows.clone());
        scripts.push(without_weights(rows));
    }
    let actions = pipeline.slots();
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    if !best.is_optimal() {
        let scripted =
            scripts.iter().flat_map(|rows| DispatchPolicy::following(rows, pipeline.stages.len()));
        let guesses = DispatchPolicy::guesses(pipeline).into_iter().take(effort.div_ceil(actions));
        let start = first_best(pipeline, scripted.chain(guesses), best.lower_bound);
        let tries = actions.min(effort / actions);
        let found = trim(pipeline, climb(pipeline, start, tries, best.lower_bound, &mut rng));
        best.offer(found.step_time, || found.rows);
    }
    let moves = (2 * actions).min(POLISHING_RATE * effort / actions);
    polish::polish(pipeline, &mut best, moves, &mut rng);
    best.rows
}

/// A policy, and the schedule that dispatching by it gives.
struct Dispatched<'a> {
    policy: DispatchPolicy<'a>,
    rows: ActionRows,
    step_time: f64,
}

impl<'a> Dispatched<'a> {
    fn of(pipeline: &PipelineCosts, policy: DispatchPolicy<'a>) -> Option<Self> {
        dispatch(pipeline, &policy).map(|(rows, step_time)| Self { policy, rows, step_time })
    }
}

/// Returns the first of the fastest policies. It stops early at one that reaches `lower_bound`.
fn first_best<'a>(
    pipeline: &PipelineCosts,
    policies: impl Iterator<Item = DispatchPolicy<'a>>,
    lower_bound: f64,
) -> Dispatched<'a> {
    let mut results = policies.filter_map(|policy| Dispatched::of(pipeline, policy));
    let mut best = results.next().expect("the first guess cannot deadlock");
    while is_faster(lower_bound, best.step_time)
        && let Some(result) = results.next()
    {
        if is_faster(result.step_time, best.step_time) {
            best = result;
        }
    }
    best
}

/// Varies a policy at random. Changes that make no difference are kept, to cross plateaus.
fn climb<'a>(
    pipeline: &PipelineCosts,
    mut best: Dispatched<'a>,
    tries: usize,
    lower_bound: f64,
    rng: &mut ChaCha8Rng,
) -> Dispatched<'a> {
    let mut current = best.policy.clone();
    for _ in 0..tries {
        if !is_faster(lower_bound, best.step_time) {
            break;
        }
        let result = Dispatched::of(pipeline, current.varied(lower_bound, best.step_time, rng));
        if let Some(result) = result.filter(|result| !is_faster(best.step_time, result.step_time)) {
            current = result.policy.clone();
            if is_faster(result.step_time, best.step_time) {
                best = result;
            }
        }
    }
    best
}

/// Runs the same policy in the least memory in which it is as fast. Otherwise a device without gaps
/// defers every W that its limit allows, and there may be no limit.
fn trim<'a>(pipeline: &PipelineCosts, found: Dispatched<'a>) -> Dispatched<'a> {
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
        .filter_map(|tighter| Dispatched::of(&tighter, found.policy.clone()))
        .find(|result| !is_faster(found.step_time, result.step_time));
    trimmed.unwrap_or(found)
}

/// Returns the order of F and I alone, with each B turned into an I.
fn without_weights(rows: &ActionRows) -> ActionRows {
    let split = |&action: &Action| match action.work {
        Work::Forward => Some(action),
        Work::Input | Work::Backward => Some(action.with(Work::Input)),
        Work::Weight => None,
    };
    rows.iter().map(|row| row.iter().filter_map(split).collect()).collect()
}
