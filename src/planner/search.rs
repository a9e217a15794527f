//! The search for a layout: estimate many candidates, simulate the best, and improve the winner.

use std::collections::BTreeSet;

use super::candidate::{Candidate, CandidateBuilder, LayoutOptions};
use super::context::PlanningContext;
use super::grouping::{Grouping, GroupingBounds, neighbours, proposals, rough_estimate, signature};
use super::layout::{NamedRows, ProposedLayout, ScheduledLayout};
use super::refusals;
use super::simulate::simulate;
use super::split::{cuts_of, move_layer};
use crate::error::Result;
use crate::planner::Pins;
use crate::schedule::{
    FULL_EFFORT, Kind, PipelineCosts, ScheduleChoice, generate_rows, is_faster, step_time,
};

/// The effort that each phase may spend. A unit takes 10 to 20 ns.
const ESTIMATING_EFFORT: usize = 40_000_000;
const REGROUPING_EFFORT: usize = 15_000_000;
const SIMULATING_EFFORT: usize = 15_000_000;
const REFINING_EFFORT: usize = 15_000_000;

/// A grouping whose rough estimate is this much slower than the best candidate is left out.
const PRUNING_FACTOR: f64 = 1.5;
/// Every small change is tried on this many of the best groupings.
const REGROUPED_GROUPINGS: usize = 4;
/// The formula underestimates some layouts, so this many candidates are simulated if they might
/// win.
const FINALISTS: usize = 12;
/// How many schedules a search tries while layouts are still being compared.
const QUICK_TRIES: usize = 4;

const ONE_STAGE_KINDS: [Kind; 5] = [Kind::OneFOneB, Kind::ZbH1, Kind::GPipe, Kind::ZbH2, Kind::Zb];

/// A layout that has been given schedules and simulated.
struct Finalist {
    options: LayoutOptions,
    scheduled: ScheduledLayout,
    cost: f64,
}

impl Finalist {
    fn best(finalists: impl IntoIterator<Item = Self>) -> Option<Self> {
        finalists
            .into_iter()
            .reduce(|best, next| if is_faster(next.cost, best.cost) { next } else { best })
    }
}

#[derive(Clone, Copy)]
enum Effort {
    Quick,
    Thorough,
}

/// Returns the best layout found. The pins must have passed `check_feasible`.
pub fn search(context: &PlanningContext, pins: &Pins) -> Result<ScheduledLayout> {
    let search = LayoutSearch::new(context, pins);
    let candidates = search.candidates();
    match search.winner(&candidates) {
        Some(winner) => Ok(search.finish(search.refine(winner)).scheduled),
        None => Err(refusals::nothing_fits(context, candidates.first())),
    }
}

/// Whether [`search`] would find a layout.
pub fn finds_any(context: &PlanningContext, pins: &Pins) -> bool {
    let search = LayoutSearch::new(context, pins);
    search.winner(&search.candidates()).is_some()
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
    let scheduled = search(context, &pins).ok()?;
    Some((scheduled.layout.replicas[0].devices[0], scheduled))
}

struct LayoutSearch<'a> {
    context: &'a PlanningContext<'a>,
    builder: CandidateBuilder<'a>,
    bounds: GroupingBounds,
}

impl<'s> LayoutSearch<'s> {
    fn new(context: &'s PlanningContext<'s>, pins: &'s Pins) -> Self {
        let batch = context.workload.batch_size;
        let bounds = GroupingBounds::new(pins, context.devices.len(), context.layers(), batch);
        Self { context, builder: CandidateBuilder::new(context, pins), bounds }
    }

    /// Builds candidates for the most promising groupings, and returns them with the best first.
    fn candidates(&self) -> Vec<Candidate> {
        let context = self.context;
        let estimated = |groups| (rough_estimate(context, self.builder.pins, &groups), groups);
        let mut proposals: Vec<_> =
            proposals(context, &self.bounds).into_iter().map(estimated).collect();
        proposals.sort_by(|a, b| a.0.seconds.total_cmp(&b.0.seconds));
        // Whatever the effort allows, try the most memory, the fewest devices and the most replicas.
        let most_memory =
            proposals.iter().rev().max_by(|a, b| a.0.spare_bytes.total_cmp(&b.0.spare_bytes));
        let possible = || proposals.iter().filter(|(estimate, _)| estimate.spare_bytes >= 0.0);
        let fewest_devices = possible().min_by_key(|(_, groups)| groups.iter().flatten().count());
        let most_replicas = possible().rev().max_by_key(|(_, groups)| groups.len());

        let mut pool = CandidatePool::default();
        for (_, groups) in [fewest_devices, most_memory, most_replicas].into_iter().flatten() {
            pool.add(self, groups);
        }
        let has_budget = context.effort_budget(ESTIMATING_EFFORT);
        // The rough estimate is biased against some numbers of replicas, so the best grouping of
        // each number comes first, then the second best of each, and so on.
        let mut counts = vec![0; context.devices.len() + 1];
        let mut queue: Vec<_> = possible().collect();
        queue.sort_by_cached_key(|(_, groups)| {
            counts[groups.len()] += 1;
            counts[groups.len()]
        });
        for (estimate, groups) in queue.into_iter().take_while(|_| has_budget()) {
            let best = pool.best().filter(|best| best.missing_bytes == 0.0);
            if best.is_none_or(|best| estimate.seconds < PRUNING_FACTOR * best.cost) {
                pool.add(self, groups);
            }
        }
        self.regroup(&mut pool);
        pool.candidates.sort_by(Candidate::compare);
        pool.candidates
    }

    /// Changes the best grouping while that helps, and then tries the runners-up.
    fn regroup(&self, pool: &mut CandidatePool) {
        let has_budget = self.context.effort_budget(REGROUPING_EFFORT);
        let mut exhausted = BTreeSet::new();
        while exhausted.len() < REGROUPED_GROUPINGS && has_budget() {
            self.context.spend_effort(pool.candidates.len());
            let open = pool
                .candidates
                .iter()
                .filter(|candidate| !exhausted.contains(&candidate.layout.groups()));
            let Some(start) = open.min_by(|a, b| a.compare(b)) else { return };
            let groups = start.layout.groups();
            let changes = neighbours(self.context, &self.bounds, &groups);
            if !changes.take_while(|_| has_budget()).any(|groups| pool.add(self, &groups)) {
                exhausted.insert(groups);
            }
        }
    }

    /// Simulates the best candidates that fit, and the one with the fewest devices.
    fn winner(&self, candidates: &[Candidate]) -> Option<Finalist> {
        let fitting = || candidates.iter().filter(|candidate| candidate.missing_bytes == 0.0);
        let fewest_devices =
            fitting().min_by_key(|candidate| candidate.layout.devices().count())?;
        let mut best: Option<Finalist> = None;
        let has_budget = self.context.effort_budget(SIMULATING_EFFORT);
        let others = fitting().filter(|&candidate| !std::ptr::eq(candidate, fewest_devices));
        let others = others.enumerate().take_while(|&(index, _)| index == 0 || has_budget());
        for candidate in
            others.map(|(_, candidate)| candidate).take(FINALISTS).chain([fewest_devices])
        {
            if best.as_ref().is_none_or(|best| is_faster(candidate.cost, best.cost)) {
                let tried =
                    self.evaluate(candidate.options, candidate.layout.clone(), Effort::Quick);
                best = Finalist::best(best.into_iter().chain(tried));
            }
        }
        best
    }

    /// Takes any small change that is faster in the simulation, until there is none.
    fn refine(&self, mut best: Finalist) -> Finalist {
        let has_budget = self.context.effort_budget(REFINING_EFFORT);
        let mut seen = vec![best.scheduled.layout.clone()];
        loop {
            let layout = &best.scheduled.layout;
            let changes =
                self.with_other_sizes(&best).chain(self.with_moved_layers(layout, best.options));
            let better = changes.take_while(|_| has_budget()).find_map(|(options, layout)| {
                self.context.spend_effort(seen.len());
                if seen.contains(&layout) {
                    return None;
                }
                seen.push(layout.clone());
                self.evaluate(options, layout, Effort::Quick)
                    .filter(|tried| is_faster(tried.cost, best.cost))
            });
            match better {
                Some(better) => best = better,
                None => return best,
            }
        }
    }

    /// Yields the same grouping with the next smaller and the next larger microbatch.
    fn with_other_sizes(
        &self,
        best: &Finalist,
    ) -> impl Iterator<Item = (LayoutOptions, ProposedLayout)> {
        let groups = best.scheduled.layout.groups();
        let options = best.options;
        let sizes = self.builder.sizes(&groups);
        let smaller = sizes.iter().copied().rfind(|&size| size < options.micro_batch_size);
        let larger = sizes.iter().copied().find(|&size| size > options.micro_batch_size);
        let candidates = smaller.into_iter().chain(larger).filter_map(move |micro_batch_size| {
            self.builder.candidate(&groups, LayoutOptions { micro_batch_size, ..options })
        });
        candidates
            .filter(|candidate| candidate.missing_bytes == 0.0)
            .map(|candidate| (candidate.options, candidate.layout))
    }

    /// Yields the layouts with one layer moved to another stage, nearest stages first. Replicas
    /// that are cut alike change together, because a step is no shorter until all of them are.
    fn with_moved_layers<'a>(
        &'a self,
        layout: &'a ProposedLayout,
        options: LayoutOptions,
    ) -> impl Iterator<Item = (LayoutOptions, ProposedLayout)> {
        let splits: BTreeSet<_> =
            layout.replicas.iter().map(|replica| cuts_of(&replica.stages)).collect();
        splits.into_iter().flat_map(move |cuts| {
            let stages = cuts.len() - 1;
            let pairs =
                (1..stages).flat_map(move |gap| (gap..stages).map(move |late| (late - gap, late)));
            pairs.flat_map(|(early, late)| [(early, late), (late, early)]).filter_map(
                move |(from, to)| {
                    let moved = move_layer(&cuts, from, to)?;
                    let mut layout = layout.clone();
                    let replicas = layout.replicas.len();
                    let alike = layout
                        .replicas
                        .iter_mut()
                        .filter(|replica| cuts_of(&replica.stages) == cuts);
                    let missing = alike.flat_map(|replica| {
                        self.builder.cut(replica, replicas, options, Some(moved.clone()))
                    });
                    (missing.sum::<f64>() == 0.0).then_some((options, layout))
                },
            )
        })
    }

    /// Searches for the winner's schedules at full effort, with a barrier and without.
    fn finish(&self, best: Finalist) -> Finalist {
        let barriers = self.builder.pins.barrier.map_or(vec![true, false], |pinned| vec![pinned]);
        let options = best.options;
        let layout = best.scheduled.layout.clone();
        // On very long steps the quick search has had all the effort that there is.
        let actions: usize =
            best.scheduled.schedules.iter().flat_map(|schedule| &schedule.rows).map(Vec::len).sum();
        let is_new =
            |&barrier: &bool| barrier != layout.barrier || QUICK_TRIES * actions < FULL_EFFORT;
        let thorough = barriers.into_iter().filter(is_new).filter_map(|barrier| {
            self.evaluate(
                LayoutOptions { barrier, ..options },
                ProposedLayout { barrier, ..layout.clone() },
                Effort::Thorough,
            )
        });
        Finalist::best([best].into_iter().chain(thorough)).expect("there is a winner")
    }

    /// Gives a layout schedules and simulates it. Returns `None` if it does not fit, or needs a
    /// barrier that it lacks.
    fn evaluate(
        &self,
        options: LayoutOptions,
        layout: ProposedLayout,
        effort: Effort,
    ) -> Option<Finalist> {
        let context = self.context;
        let rings = layout.rings(context);
        if self.builder.pins.barrier.is_none()
            && !layout.barrier
            && layout.splits_a_tied_parameter(context, &rings)
        {
            return None;
        }
        let fixed_bytes = layout.fixed_bytes(context, &rings);
        let mut pipelines = Vec::new();
        let mut schedules: Vec<NamedRows> = Vec::new();
        for replica in &layout.replicas {
            let pipeline = layout.pipeline(context, replica, &fixed_bytes);
            let slots = pipeline.slots();
            let effort = match effort {
                Effort::Quick => QUICK_TRIES * slots,
                Effort::Thorough => slots.saturating_mul(QUICK_TRIES + slots / 8),
            };
            schedules.push(match pipelines.iter().position(|known| *known == pipeline) {
                Some(same) => schedules[same].clone(),
                None => self.schedule(
                    replica.kind,
                    &pipeline,
                    effort.min(FULL_EFFORT / layout.replicas.len()),
                )?,
            });
            pipelines.push(pipeline);
        }
        let scheduled = ScheduledLayout { layout, schedules };
        let peaks = scheduled.peak_bytes(context);
        let fits = context.devices.iter().zip(peaks).all(|(device, peak)| {
            peak.device_bytes <= device.memory && peak.host_spare_bytes(device) >= 0.0
        });
        let cost = fits.then(|| {
            self.builder.cost(&scheduled.layout, simulate(context, &scheduled).step_seconds)
        })?;
        Some(Finalist { options, scheduled, cost })
    }

    /// Returns the fastest schedule of a kind that fits. Of equally fast ones it takes the
    /// simplest.
    fn schedule(&self, kind: Kind, pipeline: &PipelineCosts, effort: usize) -> Option<NamedRows> {
        if let ScheduleChoice::Given(name, schedule) = &self.builder.pins.schedule {
            return Some(NamedRows { name: name.clone(), rows: schedule.rows().to_vec() });
        }
        let kinds = match kind {
            Kind::Auto if pipeline.devices() > 1 => &ONE_STAGE_KINDS[..],
            Kind::Auto => &ONE_STAGE_KINDS[..1],
            _ => &[kind],
        };
        let timed = kinds.iter().filter_map(|&kind| {
            let searching = if matches!(kind, Kind::Zb | Kind::ZbV) {
                20 * pipeline.slots() + 10 * effort
            } else {
                0
            };
            self.context.spend_effort(2 * pipeline.slots() + searching);
            let rows = generate_rows(kind, pipeline, effort).ok()?;
            Some((step_time(pipeline, &rows)?, NamedRows { name: kind.to_string(), rows }))
        });
        timed
            .reduce(|best, next| if is_faster(next.0, best.0) { next } else { best })
            .map(|(_, schedule)| schedule)
    }
}

/// All candidates so far.
#[derive(Default)]
struct CandidatePool {
    candidates: Vec<Candidate>,
    /// The index of the best candidate.
    best: usize,
    /// The signatures of the groupings that have been tried.
    seen: BTreeSet<Grouping>,
}

impl CandidatePool {
    fn best(&self) -> Option<&Candidate> {
        self.candidates.get(self.best)
    }

    /// Adds the candidates of a grouping, unless it has been tried. Returns whether one is the new
    /// best.
    fn add(&mut self, search: &LayoutSearch, groups: &Grouping) -> bool {
        let before = self.best;
        search.context.spend_effort(4 * search.context.devices.len());
        if self.seen.insert(signature(search.context, groups)) {
            for candidate in search.builder.candidates(groups) {
                if self.best().is_some_and(|best| candidate.compare(best).is_lt()) {
                    self.best = self.candidates.len();
                }
                self.candidates.push(candidate);
            }
        }
        self.best != before
    }
}
