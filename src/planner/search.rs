//! The search for a layout. It takes up the devices one at a time, in the order of the offer.
//!
//! For each it explores sketches, simulates the most promising, and refines the winner. That
//! replaces the plan so far only if its step is no longer. Nothing depends on the devices that are
//! still to come, not even the effort that may be spent. So the search for a longer offer passes
//! through the very plan of a shorter one, and can only improve on it.

use super::candidate::{Candidate, CandidateBuilder};
use super::context::PlanningContext;
use super::cuts::choose_f16_cuts;
use super::explore::Explorer;
use super::finalist::{Finalist, Scheduling, evaluate};
use super::interchangeable::with_earliest_devices;
use super::layout::ScheduledLayout;
use super::refine::refine;
use super::refusals::{check_feasible, nothing_fits};
use super::simulate::simulate;
use super::sketch::{Score, Sketch};
use crate::error::Result;
use crate::planner::Pins;
use crate::schedule::{Kind, Plan, ScheduleChoice, is_faster};

/// The effort that a search may spend. What one device leaves is there for the next.
#[derive(Clone, Copy)]
pub struct Budget {
    pub at_start: usize,
    pub for_each_device: usize,
    /// What each of the first [`EARLY_DEVICES`] adds besides.
    pub for_each_early_device: usize,
}

impl Budget {
    /// A unit takes 10 to 20 ns.
    pub const FULL: Self =
        Self { at_start: 20_000_000, for_each_device: 7_000_000, for_each_early_device: 5_000_000 };

    pub fn for_devices(self, devices: usize) -> usize {
        let early = devices.min(EARLY_DEVICES) * self.for_each_early_device;
        self.at_start + devices * self.for_each_device + early
    }
}

/// One more device changes the best plan most while there are fewer than this.
const EARLY_DEVICES: usize = 32;
/// The most sketches that are examined for one more device.
const EXAMINED_SKETCHES: usize = 24;
/// A sketch is examined if it is estimated to cost at most this many times the best layout, because
/// other cuts or two stages on a device may gain that much.
const EXAMINING_REACH: f64 = 1.15;
/// The same for a sketch that is simulated just as it is.
const SIMULATING_REACH: f64 = 1.06;
/// A layout is refined if it costs at most this many times the best that has been.
const REFINING_REACH: f64 = 1.02;
/// A sketch that gains this much on all before it is examined even if the effort is overdrawn.
const BREAKTHROUGH: f64 = 1.1;
/// Finishing a plan takes about the effort of this many simulations.
const SETTLING_SIMULATIONS: usize = 6;
/// A sketch only estimates memory, so one that lacks room for this few layers may fit after all.
const DOUBTFUL_LAYERS: usize = 2;

/// Returns the best plan found. The pins must have passed `check_feasible`.
pub fn search(context: &PlanningContext, pins: &Pins, budget: Budget) -> Result<Plan> {
    let mut search = LayoutSearch::new(context, pins, budget);
    for devices in search.offers() {
        if let Some(contender) = search.contender(devices) {
            search.consider(contender, devices);
        }
    }
    match search.chosen {
        Some(chosen) => Ok(with_earliest_devices(context.hardware, chosen.plan)),
        None => Err(nothing_fits(context, search.closest.as_ref())),
    }
}

/// Whether [`search`] would find a layout.
pub fn finds_any(context: &PlanningContext, pins: &Pins) -> bool {
    let mut search = LayoutSearch::new(context, pins, Budget::FULL);
    search.offers().any(|devices| search.contender(devices).is_some())
}

/// Returns the fastest device that can do the whole job alone, and its layout.
pub fn best_single_device(
    context: &PlanningContext,
    offload: Option<bool>,
) -> Option<(usize, ScheduledLayout)> {
    let pins = Pins {
        pp: Some(1),
        dp: Some(1),
        micro_batch_size: None,
        schedule: ScheduleChoice::Kind(Kind::Auto),
        barrier: Some(true),
        recompute: None,
        offload: offload.filter(|&is_on| !is_on),
    };
    let builder = CandidateBuilder::new(context, &pins);
    let candidates =
        (0..context.devices.len()).flat_map(|own| builder.candidates(&vec![vec![own]]));
    let best =
        best_of(&builder, candidates.collect(), f64::INFINITY, Budget::FULL.for_each_device)?;
    Some((best.draft.layout.replicas[0].devices[0], best.scheduled()))
}

/// Simulates the candidates that fit and might cost less than `limit`, and returns the best.
fn best_of(
    builder: &CandidateBuilder,
    mut candidates: Vec<Candidate>,
    limit: f64,
    effort: usize,
) -> Option<Finalist> {
    let has_budget = builder.context.effort_budget(effort);
    candidates.retain(|candidate| candidate.missing_bytes == 0.0);
    candidates.sort_by(Candidate::compare);
    let mut best: Option<Finalist> = None;
    for (index, candidate) in candidates.into_iter().enumerate() {
        let limit = best.as_ref().map_or(limit, |best| best.cost.min(limit));
        let is_spent = index > 0 && limit.is_finite() && !has_budget();
        if is_spent || !is_faster(candidate.cost, limit) {
            break;
        }
        let tried = evaluate(builder, candidate.into_draft(), Scheduling::Quick(&[]), limit);
        best = Finalist::best(best.into_iter().chain(tried));
    }
    best
}

/// A finished plan, with its predicted step.
struct Choice {
    plan: Plan,
    seconds: f64,
    cost: f64,
}

struct LayoutSearch<'a> {
    context: &'a PlanningContext<'a>,
    builder: CandidateBuilder<'a>,
    explorer: Explorer<'a>,
    budget: Budget,
    /// The best score of the sketches that have been examined.
    examined: Score,
    /// The least cost of any layout before it was refined.
    least_unrefined: f64,
    /// What the candidates of one grouping took last time.
    rebuilding_effort: usize,
    chosen: Option<Choice>,
    /// The candidate that lacks least memory, which explains a refusal.
    closest: Option<Candidate>,
}

impl<'a> LayoutSearch<'a> {
    fn new(context: &'a PlanningContext<'a>, pins: &'a Pins, budget: Budget) -> Self {
        Self {
            context,
            builder: CandidateBuilder::new(context, pins),
            explorer: Explorer::new(context, pins),
            budget,
            examined: Score::WORST,
            least_unrefined: f64::INFINITY,
            rebuilding_effort: 0,
            chosen: None,
            closest: None,
        }
    }

    /// The numbers of first devices on which the job might run.
    fn offers(&self) -> std::ops::Range<usize> {
        let memory: Vec<_> =
            self.context.hardware.devices.iter().map(|own| own.memory_bytes).collect();
        let counts: Vec<_> = (0..memory.len()).collect();
        let too_few = counts.partition_point(|&count| {
            check_feasible(self.context.workload, &memory[..count], self.builder.pins).is_err()
        });
        too_few..memory.len() + 1
    }

    /// The effort that is left while the first `devices` are searched.
    fn spare_effort(&self, devices: usize) -> usize {
        self.budget.for_devices(devices).saturating_sub(self.context.effort_spent())
    }

    /// What a new layout must cost less than, to be refined and to beat the `best` new one so far.
    fn limit(&self, best: Option<&Finalist>) -> f64 {
        (REFINING_REACH * self.least_unrefined).min(best.map_or(f64::INFINITY, |best| best.cost))
    }

    /// Returns the best new layout of the first `devices`, if it might beat the plan so far.
    fn contender(&mut self, devices: usize) -> Option<Finalist> {
        // Even an overdrawn budget leaves the new device a part of its own effort.
        let effort = self.spare_effort(devices).max(self.budget.for_each_device);
        self.explorer.explore(devices, effort / 3);
        let (sketches, simulated) = self.simulate_sketches(devices);
        let rebuilt = self.rebuild(&sketches, self.limit(simulated.as_ref()), devices);
        Finalist::best(simulated.into_iter().chain(rebuilt))
            .filter(|best| best.cost <= self.limit(None))
    }

    /// Tries the sketches' groupings with exact cuts, and with every placement of stages.
    fn rebuild(&mut self, sketches: &[Sketch], limit: f64, devices: usize) -> Option<Finalist> {
        let effort = self.spare_effort(devices) / 6;
        let start = self.context.effort_spent();
        let mut candidates = Vec::new();
        for (index, sketch) in sketches.iter().enumerate() {
            let is_needed = index == 0 && (limit.is_infinite() || !self.builder.takes_sketches());
            let spent = self.context.effort_spent();
            let is_affordable = spent + self.rebuilding_effort <= start + effort;
            if (is_needed || is_affordable) && might_beat(self.context, sketch, limit) {
                candidates.extend(self.builder.candidates(&sketch.groups()));
                self.rebuilding_effort = self.context.effort_spent() - spent;
            }
        }
        let closest = self.closest.iter().chain(&candidates).min_by(|a, b| a.compare(b));
        self.closest = closest.cloned();
        best_of(&self.builder, candidates, limit, effort)
    }

    /// Takes the most promising new sketches. Returns them, and the best in the simulation.
    fn simulate_sketches(&mut self, devices: usize) -> (Vec<Sketch>, Option<Finalist>) {
        let has_budget = self.context.effort_budget(self.spare_effort(devices) / 4);
        let mut sketches = Vec::new();
        let mut best: Option<Finalist> = None;
        while sketches.len() < EXAMINED_SKETCHES {
            let limit = self.limit(best.as_ref());
            let Self { context, examined, .. } = *self;
            let Some(sketch) = self.explorer.next_to_examine(|sketch| {
                let is_likely = sketch.score.missing_layers <= DOUBTFUL_LAYERS;
                sketch.score.times(BREAKTHROUGH) < examined
                    || has_budget() && is_likely && might_beat(context, sketch, limit)
            }) else {
                break;
            };
            if sketch.score < self.examined {
                self.examined = sketch.score;
            }
            if sketch.score.cost < SIMULATING_REACH * limit {
                let draft = self.builder.draft_of(&sketch);
                let tried = draft.and_then(|draft| {
                    evaluate(&self.builder, draft, Scheduling::Quick(&[]), limit)
                });
                best = Finalist::best(best.into_iter().chain(tried));
            }
            sketches.push(sketch);
        }
        (sketches, best)
    }

    /// Refines a layout, and makes it the plan if it is better and its step is no longer.
    fn consider(&mut self, contender: Finalist, devices: usize) {
        self.least_unrefined = self.least_unrefined.min(contender.cost);
        let refined = refine(&self.builder, contender, self.spare_effort(devices) / 2);
        if self.chosen.as_ref().is_some_and(|chosen| !is_faster(refined.cost, chosen.cost)) {
            return;
        }
        // The promise is about the step as it is printed, after some cuts have gone back to f32.
        let PlanningContext { workload, hardware, .. } = *self.context;
        let scheduled = refined.scheduled();
        let mut plan = scheduled.clone().into_plan();
        plan.f16_cuts = choose_f16_cuts(workload, hardware, &plan);
        let settled = PlanningContext::of_plan(workload, hardware, &plan);
        let seconds = simulate(&settled, &scheduled).step_seconds;
        self.context.spend_effort(SETTLING_SIMULATIONS * settled.effort_spent());
        if self.chosen.as_ref().is_none_or(|chosen| seconds <= chosen.seconds) {
            self.chosen = Some(Choice { plan, seconds, cost: refined.cost });
        }
    }
}

/// Whether some layout of a sketch's grouping might cost less than `limit`.
fn might_beat(context: &PlanningContext, sketch: &Sketch, limit: f64) -> bool {
    match sketch.score.missing_layers {
        0 => sketch.score.cost < EXAMINING_REACH * limit,
        _ => limit.is_infinite() || context.least_seconds(sketch.devices()) < limit,
    }
}
