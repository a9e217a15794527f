//! From a grouping to whole layouts, timed by formula.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::groups::Groups;
use super::job::Job;
use super::layout::{Layout, Replica};
use super::network::{Port, hops};
use super::shares::{Pace, shares};
use super::split::{Holding, Splitter, cuts_of};
use crate::planner::Pins;
use crate::schedule::generate::{MAX_DEVICES_TIMES_MICROBATCHES, plain};
use crate::schedule::{Kind, Schedule, ScheduleChoice, Work};

/// What each complication must gain to be worth having. A guess is lost at every clip, a larger
/// microbatch takes memory and lengthens a redo, and every device is one more that can fail.
const WORTH_NO_BARRIER: f64 = 1.02;
const WORTH_DOUBLE_MICROBATCH: f64 = 1.005;
const WORTH_A_DEVICE: f64 = 1.0005;
const WORTH_TWO_STAGES: f64 = 1.002;
const WORTH_RECOMPUTING: f64 = 1.002;

/// The choices that are made for all replicas at once.
#[derive(Clone, Copy, Debug)]
pub struct Style {
    pub kind: Kind,
    pub barrier: bool,
    pub micro_batch_size: usize,
    /// The most microbatches on a stage that the split leaves room for.
    pub window: usize,
}

#[derive(Clone, Debug)]
pub struct Draft {
    pub style: Style,
    pub layout: Layout,
    /// Summed over the devices.
    pub missing_bytes: f64,
    /// The device that lacks most, and how much.
    pub tightest: (usize, f64),
    /// The step time, raised for each complication.
    pub cost: f64,
}

impl Draft {
    /// A draft that fits comes before any that does not.
    pub fn rank(&self, other: &Self) -> std::cmp::Ordering {
        self.missing_bytes.total_cmp(&other.missing_bytes).then(self.cost.total_cmp(&other.cost))
    }
}

/// A kind, the devices and the microbatches.
type Shape = (u8, usize, usize);

pub struct Drafter<'a> {
    pub job: &'a Job<'a>,
    pub pins: &'a Pins,
    holdings: RefCell<BTreeMap<Shape, Rc<[Holding]>>>,
}

impl<'a> Drafter<'a> {
    pub fn new(job: &'a Job<'a>, pins: &'a Pins) -> Self {
        Self { job, pins, holdings: RefCell::default() }
    }

    fn given(&self) -> Option<&Schedule> {
        match &self.pins.schedule {
            ScheduleChoice::Given(_, schedule) => Some(schedule),
            ScheduleChoice::Kind(_) => None,
        }
    }

    /// Whether the schedule will bend to the memory that there is.
    fn is_searched(&self, kind: Kind) -> bool {
        self.given().is_none() && matches!(kind, Kind::Auto | Kind::Zb | Kind::ZbV)
    }

    pub fn cost(&self, layout: &Layout, seconds: f64) -> f64 {
        let two_stages = |replica: &Replica| replica.stages.len() > replica.devices.len();
        let complications = [
            (WORTH_NO_BARRIER, u32::from(!layout.barrier)),
            (WORTH_DOUBLE_MICROBATCH, layout.micro_batch_size.ilog2()),
            (WORTH_A_DEVICE, layout.devices().count() as u32),
            (WORTH_TWO_STAGES, u32::from(layout.replicas.iter().any(two_stages))),
            (WORTH_RECOMPUTING, u32::from(layout.recomputed_layers() > 0)),
        ];
        let factors = complications.into_iter().flat_map(|(worth, n)| (0..n).map(move |_| worth));
        seconds * factors.product::<f64>()
    }

    /// For each placement of stages, the best draft with a barrier and the best without.
    pub fn drafts(&self, groups: &Groups) -> Vec<Draft> {
        let kinds = match self.pins.schedule {
            ScheduleChoice::Kind(Kind::Auto) if groups.iter().any(|group| self.folds(group)) => {
                vec![Kind::Auto, Kind::ZbV, Kind::Interleaved]
            }
            ScheduleChoice::Kind(kind) => vec![kind],
            ScheduleChoice::Given(..) => vec![Kind::Auto],
        };
        let mut drafts = Vec::new();
        for kind in kinds {
            let Some(first) = self.best_size(groups, kind) else { continue };
            if self.pins.barrier.is_none() && first.missing_bytes == 0.0 {
                drafts.extend(self.draft(groups, Style { barrier: false, ..first.style }));
            }
            drafts.push(first);
        }
        drafts
    }

    /// Whether two stages on each device are possible and of any use.
    fn folds(&self, group: &[usize]) -> bool {
        (2..=self.job.layers() / 2).contains(&group.len())
    }

    /// The microbatch sizes to try, smallest first.
    pub fn sizes(&self, groups: &Groups) -> Vec<usize> {
        let batch = self.job.workload.batch_size;
        let longest = groups.iter().map(Vec::len).max().unwrap_or(1);
        let least = match self.given() {
            Some(schedule) => batch.div_ceil(groups.len() * schedule.microbatches()),
            None => batch.div_ceil(MAX_DEVICES_TIMES_MICROBATCHES / longest),
        };
        match self.pins.micro_batch_size {
            Some(pinned) => (pinned >= least).then_some(pinned).into_iter().collect(),
            None if self.given().is_some() => vec![least],
            None => {
                let double = |&size: &usize| (size < batch).then(|| (2 * size).min(batch));
                std::iter::successors(Some(least), double).collect()
            }
        }
    }

    /// Larger microbatches save fixed costs until bubbles or memory take more, so it stops there.
    fn best_size(&self, groups: &Groups, kind: Kind) -> Option<Draft> {
        let barrier = self.pins.barrier.unwrap_or(true);
        let mut best: Option<Draft> = None;
        for micro_batch_size in self.sizes(groups) {
            let style = Style { kind, barrier, micro_batch_size, window: usize::MAX };
            match (self.best_window(groups, style), &best) {
                (Some(draft), Some(best)) if draft.rank(best).is_ge() => break,
                (Some(draft), _) => best = Some(draft),
                (None, _) => {}
            }
        }
        best
    }

    /// Where memory is short, fewer microbatches in flight may cost less than recomputing.
    fn best_window(&self, groups: &Groups, style: Style) -> Option<Draft> {
        let mut best = self.draft(groups, style)?;
        let longest = best.layout.replicas.iter().map(|replica| replica.stages.len()).max()?;
        let mut window = longest;
        while self.is_searched(style.kind)
            && window > 1
            && (best.missing_bytes > 0.0
                || self.pins.recompute.is_none() && best.layout.recomputed_layers() > 0)
        {
            window /= 2;
            match self.draft(groups, Style { window, ..style }) {
                Some(leaner) if leaner.rank(&best).is_lt() => best = leaner,
                _ if best.missing_bytes == 0.0 => break,
                _ => {}
            }
        }
        Some(best)
    }

    /// None if the style does not suit the grouping.
    pub fn draft(&self, groups: &Groups, style: Style) -> Option<Draft> {
        let (job, Style { barrier, micro_batch_size, .. }) = (self.job, style);
        let batch = job.workload.batch_size;
        let most = self
            .given()
            .map_or(batch, |given| given.microbatches().saturating_mul(micro_batch_size));
        if micro_batch_size < *self.sizes(groups).first()? {
            return None;
        }
        let ideal: Vec<_> =
            groups.iter().map(|group| Pace::ideal(job, group, micro_batch_size)).collect();
        let replica = |(devices, examples): (&Vec<usize>, usize)| {
            let free = self.pins.schedule == ScheduleChoice::Kind(Kind::Auto);
            let kind = if free && !self.folds(devices) { Kind::Auto } else { style.kind };
            let placement = self
                .given()
                .map_or_else(|| kind.placement(devices.len()), |given| given.placement.clone());
            // Even a replica that looks too slow for any example is cut as if it had one.
            let examples = examples.max(1);
            let mut replica =
                Replica { examples, devices: devices.clone(), kind, placement, stages: Vec::new() };
            self.cut(&mut replica, groups.len(), style, None);
            replica
        };
        let guessed = shares(&ideal, batch, most);
        let replicas = groups.iter().zip(guessed.iter().copied()).map(replica).collect();
        let layout = Layout { micro_batch_size, barrier, replicas };

        let rings = layout.rings(job);
        if self.pins.barrier.is_none() && !barrier && layout.splits_a_tie(job, &rings) {
            return None;
        }
        let (paces, hidden) = self.paces(&layout, &rings, style);
        let with = |shares: Vec<usize>| {
            let (mut layout, mut missing) = (layout.clone(), Vec::new());
            for (replica, examples) in layout.replicas.iter_mut().zip(shares) {
                replica.examples = examples;
                let cuts = cuts_of(&replica.stages);
                missing.extend(self.cut(replica, groups.len(), style, Some(cuts)));
            }
            let cost = self.cost(&layout, self.seconds(&layout, &rings, &paces, hidden));
            let missing_bytes = missing.iter().sum();
            let tightest =
                layout.devices().zip(missing).max_by(|a, b| a.1.total_cmp(&b.1)).expect("a device");
            Draft { style, layout, missing_bytes, tightest, cost }
        };
        job.spend(32 * groups.len());
        let timed = with(shares(&paces, batch, most));
        // The cuts were made for the guessed shares, and a larger one may need more memory.
        let fallback = (timed.missing_bytes > 0.0).then(|| with(guessed));
        let draft = std::iter::once(timed).chain(fallback).min_by(Draft::rank)?;
        let idles = draft.layout.replicas.iter().any(|replica| replica.examples == 0);
        (!idles || self.pins.dp.is_some()).then_some(draft)
    }

    /// Gives a replica the stages between `cuts`, or else the best ones. Returns the bytes that
    /// each of its devices lacks.
    pub fn cut(
        &self,
        replica: &mut Replica,
        replicas: usize,
        style: Style,
        cuts: Option<Vec<usize>>,
    ) -> Vec<f64> {
        let splitter = Splitter {
            job: self.job,
            devices: &replica.devices,
            placement: &replica.placement,
            holdings: &self.holdings(replica, style),
            size: style.micro_batch_size.min(replica.examples),
            replicas,
            barrier: style.barrier,
            recompute: self.pins.recompute,
        };
        let (stages, strains) = splitter.weigh(&cuts.unwrap_or_else(|| splitter.cuts()));
        replica.stages = stages;
        strains.iter().map(|strain| strain.missing_bytes).collect()
    }

    fn holdings(&self, replica: &Replica, style: Style) -> Rc<[Holding]> {
        let (devices, stages) = (replica.devices.len(), replica.placement.len());
        let count = replica.microbatches(style.micro_batch_size).max(1);
        if replica.kind == Kind::GPipe {
            return vec![Holding::forwards(count); stages].into();
        }
        // Every other kind has reached its peak by then.
        let enough = if self.given().is_some() { count } else { 4 * devices + count % devices };
        let count = count.min(enough);
        let along = || {
            self.job.spend(stages * count);
            match self.given() {
                Some(given) => Holding::along(&given.rows, stages, count).into(),
                None => Holding::along(&plain(replica.kind, devices, count), stages, count).into(),
            }
        };
        let mut known = self.holdings.borrow_mut();
        let full = known.entry((replica.kind as u8, devices, count)).or_insert_with(along);
        if !self.is_searched(replica.kind) || style.window >= stages {
            return full.clone();
        }
        full.iter().map(|holding| Holding::forwards(holding.window().min(style.window))).collect()
    }

    /// Each replica's pace, and the seconds of exchanges, an F and a W, behind which syncing can hide.
    fn paces(&self, layout: &Layout, rings: &[Vec<usize>], style: Style) -> (Vec<Pace>, f64) {
        let mut hidden = f64::INFINITY;
        let standing_bytes = layout.standing_bytes(self.job, rings);
        let exchanges = Layout::exchange_seconds(self.job, rings);
        let pace = |replica: &Replica| {
            let pipeline = layout.pipeline(self.job, replica, &standing_bytes);
            let fixed = (!self.is_searched(replica.kind)).then(|| self.holdings(replica, style));
            let pace =
                Pace::of(self.job, replica, &pipeline, fixed.as_deref(), layout.micro_batch_size);
            let passes = pipeline
                .per_device(|stage| stage.duration(Work::Forward) + stage.duration(Work::Weight));
            let exchange = replica.devices.iter().map(|&own| exchanges[own]).fold(0.0, f64::max);
            hidden = hidden.min(exchange + passes.into_iter().fold(0.0, f64::max));
            pace.after(exchange)
        };
        (layout.replicas.iter().map(pace).collect(), hidden)
    }

    /// The slowest replica, the update, and the syncing that is not hidden.
    fn seconds(&self, layout: &Layout, rings: &[Vec<usize>], paces: &[Pace], hidden: f64) -> f64 {
        let job = self.job;
        let mut loads = BTreeMap::<Port, f64>::new();
        let mut occupy = |from, to, bytes| {
            let seconds = job.sending_seconds(from, to, bytes);
            Port::between(job, from, to).fold(0.0_f64, |most, port| {
                let load = loads.entry(port).or_default();
                *load += seconds;
                most.max(*load)
            })
        };
        let mut syncing = 0.0_f64;
        for (block, ring) in job.blocks.iter().zip(rings) {
            job.spend(2 * ring.len());
            for (from, to, bytes) in hops(ring, job.reduced_bytes(block) + block.gathered_bytes) {
                let delays = 2.0 * (ring.len() - 1) as f64 * job.delay_seconds(from, to);
                syncing = syncing.max(occupy(from, to, bytes) + delays);
            }
        }
        let (mut sending, mut computing) = (0.0_f64, 0.0_f64);
        for (replica, pace) in layout.replicas.iter().zip(paces) {
            computing = computing.max(pace.seconds(replica.examples));
            for stage in 1..replica.stages.len() {
                let (before, own) = (replica.device_of(stage - 1), replica.device_of(stage));
                let bytes = job.parcel_bytes(replica.examples);
                sending = sending.max(occupy(before, own, bytes)).max(occupy(own, before, bytes));
            }
        }
        let update = Layout::update_seconds(job, rings).into_iter().fold(0.0, f64::max);
        let updates = if layout.barrier { update } else { 2.0 * update };
        (computing + (syncing - hidden).max(0.0)).max(sending) + updates
    }
}
