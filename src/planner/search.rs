//! The search for a layout: draft many, rehearse the best, and improve the winner.

use std::collections::BTreeSet;

use super::draft::{Draft, Drafter, Style};
use super::groups::{Bounds, Groups, glance, neighbours, proposals, signature};
use super::job::Job;
use super::layout::{Layout, Order, Scheduled};
use super::refusals;
use super::rehearsal::rehearse;
use super::split::{cuts_of, hand_over};
use crate::error::Result;
use crate::planner::Pins;
use crate::schedule::costs::Pipeline;
use crate::schedule::generate::order;
use crate::schedule::search::FULL_EFFORT;
use crate::schedule::simulate::{Simulator, faster};
use crate::schedule::{Kind, ScheduleChoice};

/// The work that each phase may spend. A unit takes 10 to 20 ns.
const DRAFTING_EFFORT: usize = 40_000_000;
const REGROUPING_EFFORT: usize = 15_000_000;
const REHEARSING_EFFORT: usize = 15_000_000;
const REFINING_EFFORT: usize = 15_000_000;

/// A grouping that looks this much slower than the best draft is not drafted.
const HOPELESS: f64 = 1.5;
/// Of how many groupings every small change is tried.
const REGROUPED: usize = 4;
/// Formulas flatter some layouts, so this many drafts are rehearsed if they might win.
const FINALISTS: usize = 12;
/// How many schedules a search tries while layouts are still being compared.
const QUICK_TRIES: usize = 4;

const ONE_STAGE_KINDS: [Kind; 5] = [Kind::OneFOneB, Kind::ZbH1, Kind::GPipe, Kind::ZbH2, Kind::Zb];

/// A layout that has been rehearsed.
struct Finalist {
    style: Style,
    scheduled: Scheduled,
    cost: f64,
}

impl Finalist {
    fn best(finalists: impl IntoIterator<Item = Self>) -> Option<Self> {
        finalists
            .into_iter()
            .reduce(|best, next| if faster(next.cost, best.cost) { next } else { best })
    }
}

#[derive(Clone, Copy)]
enum Effort {
    Quick,
    Thorough,
}

/// The pins must have passed `check_feasible`.
pub fn search(job: &Job, pins: &Pins) -> Result<Scheduled> {
    let bounds = Bounds::new(pins, job.devices.len(), job.layers(), job.workload.batch_size);
    let search = Search { job, drafter: Drafter::new(job, pins), bounds };
    let drafts = search.drafts();
    match search.winner(&drafts) {
        Some(winner) => Ok(search.finish(search.refine(winner)).scheduled),
        None => Err(refusals::nothing_fits(job, pins, drafts.first())),
    }
}

/// The fastest device that can do the whole job, and its plan.
pub fn alone(job: &Job) -> Option<(usize, Scheduled)> {
    let pins = Pins {
        pp: Some(1),
        dp: Some(1),
        micro_batch_size: None,
        schedule: ScheduleChoice::Kind(Kind::Auto),
        barrier: Some(true),
        recompute: None,
    };
    let alone = search(job, &pins).ok()?;
    Some((alone.layout.replicas[0].devices[0], alone))
}

struct Search<'a> {
    job: &'a Job<'a>,
    drafter: Drafter<'a>,
    bounds: Bounds,
}

impl Search<'_> {
    /// Best first.
    fn drafts(&self) -> Vec<Draft> {
        let job = self.job;
        let glanced = |groups| (glance(job, &groups), groups);
        let mut proposals: Vec<_> = proposals(job, &self.bounds).into_iter().map(glanced).collect();
        proposals.sort_by(|a, b| a.0.seconds.total_cmp(&b.0.seconds));
        // Whatever the effort allows, try the most memory, the fewest devices and the most replicas.
        let roomiest =
            proposals.iter().rev().max_by(|a, b| a.0.spare_bytes.total_cmp(&b.0.spare_bytes));
        let possible = || proposals.iter().filter(|(glance, _)| glance.spare_bytes >= 0.0);
        let plainest = possible().min_by_key(|(_, groups)| groups.iter().flatten().count());
        let widest = possible().rev().max_by_key(|(_, groups)| groups.len());

        let mut pool = Pool::default();
        for (_, groups) in [plainest, roomiest, widest].into_iter().flatten() {
            pool.add(self, groups);
        }
        let may_go_on = job.allow(DRAFTING_EFFORT);
        // A glance misjudges some numbers of replicas as a whole, so they take turns.
        let mut turns = vec![0; job.devices.len() + 1];
        let mut queue: Vec<_> = possible().collect();
        queue.sort_by_cached_key(|(_, groups)| {
            turns[groups.len()] += 1;
            turns[groups.len()]
        });
        for (glance, groups) in queue.into_iter().take_while(|_| may_go_on()) {
            let best = pool.best().filter(|best| best.missing_bytes == 0.0);
            if best.is_none_or(|best| glance.seconds < HOPELESS * best.cost) {
                pool.add(self, groups);
            }
        }
        self.regroup(&mut pool);
        pool.drafts.sort_by(Draft::rank);
        pool.drafts
    }

    /// Changes the best grouping while that helps, and then tries the runners-up.
    fn regroup(&self, pool: &mut Pool) {
        let may_go_on = self.job.allow(REGROUPING_EFFORT);
        let mut exhausted = BTreeSet::new();
        while exhausted.len() < REGROUPED && may_go_on() {
            self.job.spend(pool.drafts.len());
            let open =
                pool.drafts.iter().filter(|draft| !exhausted.contains(&draft.layout.groups()));
            let Some(start) = open.min_by(|a, b| a.rank(b)) else { return };
            let groups = start.layout.groups();
            let changes = neighbours(self.job, &self.bounds, &groups);
            if !changes.take_while(|_| may_go_on()).any(|groups| pool.add(self, &groups)) {
                exhausted.insert(groups);
            }
        }
    }

    fn winner(&self, drafts: &[Draft]) -> Option<Finalist> {
        let fitting = || drafts.iter().filter(|draft| draft.missing_bytes == 0.0);
        let plainest = fitting().min_by_key(|draft| draft.layout.devices().count())?;
        let (mut best, may_go_on) = (None::<Finalist>, self.job.allow(REHEARSING_EFFORT));
        let others = fitting().filter(|&draft| !std::ptr::eq(draft, plainest));
        let others = others.enumerate().take_while(|&(index, _)| index == 0 || may_go_on());
        for draft in others.map(|(_, draft)| draft).take(FINALISTS).chain([plainest]) {
            if best.as_ref().is_none_or(|best| faster(draft.cost, best.cost)) {
                let tried = self.try_out(draft.style, draft.layout.clone(), Effort::Quick);
                best = Finalist::best(best.into_iter().chain(tried));
            }
        }
        best
    }

    /// Takes any small change that the rehearsal likes, until there is none.
    fn refine(&self, mut best: Finalist) -> Finalist {
        let may_go_on = self.job.allow(REFINING_EFFORT);
        let mut seen = vec![best.scheduled.layout.clone()];
        loop {
            let layout = &best.scheduled.layout;
            let changes = self.restyled(&best).chain(self.recut(layout, best.style));
            let better = changes.take_while(|_| may_go_on()).find_map(|(style, layout)| {
                self.job.spend(seen.len());
                if seen.contains(&layout) {
                    return None;
                }
                seen.push(layout.clone());
                self.try_out(style, layout, Effort::Quick)
                    .filter(|tried| faster(tried.cost, best.cost))
            });
            match better {
                Some(better) => best = better,
                None => return best,
            }
        }
    }

    /// The same grouping with the next smaller and the next larger microbatch.
    fn restyled(&self, best: &Finalist) -> impl Iterator<Item = (Style, Layout)> {
        let (groups, style) = (best.scheduled.layout.groups(), best.style);
        let sizes = self.drafter.sizes(&groups);
        let smaller = sizes.iter().copied().rfind(|&size| size < style.micro_batch_size);
        let larger = sizes.iter().copied().find(|&size| size > style.micro_batch_size);
        let drafts = smaller.into_iter().chain(larger).filter_map(move |micro_batch_size| {
            self.drafter.draft(&groups, Style { micro_batch_size, ..style })
        });
        drafts.filter(|draft| draft.missing_bytes == 0.0).map(|draft| (draft.style, draft.layout))
    }

    /// The layouts with one layer handed to another stage, nearest first. Replicas that are cut
    /// alike change together, as a step is no shorter until all of them are.
    fn recut<'a>(
        &'a self,
        layout: &'a Layout,
        style: Style,
    ) -> impl Iterator<Item = (Style, Layout)> {
        let splits: BTreeSet<_> =
            layout.replicas.iter().map(|replica| cuts_of(&replica.stages)).collect();
        splits.into_iter().flat_map(move |cuts| {
            let stages = cuts.len() - 1;
            let pairs =
                (1..stages).flat_map(move |gap| (gap..stages).map(move |late| (late - gap, late)));
            pairs.flat_map(|(early, late)| [(early, late), (late, early)]).filter_map(
                move |(from, to)| {
                    let (moved, mut layout) = (hand_over(&cuts, from, to)?, layout.clone());
                    let replicas = layout.replicas.len();
                    let alike = layout
                        .replicas
                        .iter_mut()
                        .filter(|replica| cuts_of(&replica.stages) == cuts);
                    let missing = alike.flat_map(|replica| {
                        self.drafter.cut(replica, replicas, style, Some(moved.clone()))
                    });
                    (missing.sum::<f64>() == 0.0).then_some((style, layout))
                },
            )
        })
    }

    /// Searches in earnest for the winner's schedules, with a barrier and without.
    fn finish(&self, best: Finalist) -> Finalist {
        let barriers = self.drafter.pins.barrier.map_or(vec![true, false], |pinned| vec![pinned]);
        let (style, layout) = (best.style, best.scheduled.layout.clone());
        // On very long steps the quick search has had all the effort that there is.
        let actions: usize =
            best.scheduled.orders.iter().flat_map(|order| &order.rows).map(Vec::len).sum();
        let is_new =
            |&barrier: &bool| barrier != layout.barrier || QUICK_TRIES * actions < FULL_EFFORT;
        let thorough = barriers.into_iter().filter(is_new).filter_map(|barrier| {
            self.try_out(
                Style { barrier, ..style },
                Layout { barrier, ..layout.clone() },
                Effort::Thorough,
            )
        });
        Finalist::best([best].into_iter().chain(thorough)).expect("there is a winner")
    }

    /// Schedules and rehearses a layout. None if it does not fit, or needs a barrier that it lacks.
    fn try_out(&self, style: Style, layout: Layout, effort: Effort) -> Option<Finalist> {
        let (job, rings) = (self.job, layout.rings(self.job));
        if self.drafter.pins.barrier.is_none()
            && !layout.barrier
            && layout.splits_a_tie(job, &rings)
        {
            return None;
        }
        let standing_bytes = layout.standing_bytes(job, &rings);
        let (mut pipelines, mut orders) = (Vec::new(), Vec::<Order>::new());
        for replica in &layout.replicas {
            let pipeline = layout.pipeline(job, replica, &standing_bytes);
            let slots = pipeline.slots();
            let effort = match effort {
                Effort::Quick => QUICK_TRIES * slots,
                Effort::Thorough => slots.saturating_mul(QUICK_TRIES + slots / 8),
            };
            orders.push(match pipelines.iter().position(|known| *known == pipeline) {
                Some(twin) => orders[twin].clone(),
                None => self.schedule(
                    replica.kind,
                    &pipeline,
                    effort.min(FULL_EFFORT / layout.replicas.len()),
                )?,
            });
            pipelines.push(pipeline);
        }
        let scheduled = Scheduled { layout, orders };
        let peaks = scheduled.peak_bytes(job);
        let fits = job.devices.iter().zip(peaks).all(|(device, peak)| peak <= device.memory);
        let cost = fits.then(|| {
            self.drafter.cost(&scheduled.layout, rehearse(job, &scheduled).step_seconds)
        })?;
        Some(Finalist { style, scheduled, cost })
    }

    /// The fastest schedule of a kind that fits. Of equals, the first is the plainest.
    fn schedule(&self, kind: Kind, pipeline: &Pipeline, effort: usize) -> Option<Order> {
        if let ScheduleChoice::Given(name, schedule) = &self.drafter.pins.schedule {
            return Some(Order { name: name.clone(), rows: schedule.rows.clone() });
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
            self.job.spend(2 * pipeline.slots() + searching);
            let rows = order(kind, pipeline, effort).ok()?;
            Some((
                Simulator::default().run(pipeline, &rows)?,
                Order { name: kind.to_string(), rows },
            ))
        });
        timed
            .reduce(|best, next| if faster(next.0, best.0) { next } else { best })
            .map(|(_, order)| order)
    }
}

/// All drafts so far.
#[derive(Default)]
struct Pool {
    drafts: Vec<Draft>,
    best: usize,
    drafted: BTreeSet<Groups>,
}

impl Pool {
    fn best(&self) -> Option<&Draft> {
        self.drafts.get(self.best)
    }

    /// Drafts a grouping that is new. Returns whether it gave a new best.
    fn add(&mut self, search: &Search, groups: &Groups) -> bool {
        let before = self.best;
        search.job.spend(4 * search.job.devices.len());
        if self.drafted.insert(signature(search.job, groups)) {
            for draft in search.drafter.drafts(groups) {
                if self.best().is_some_and(|best| draft.rank(best).is_lt()) {
                    self.best = self.drafts.len();
                }
                self.drafts.push(draft);
            }
        }
        self.best != before
    }
}
