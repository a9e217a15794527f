//! Turns a grouping of devices into whole layouts: their microbatch size, cuts, savings and shares.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use super::context::PlanningContext;
use super::grouping::{Grouping, least_micro_batch_size};
use super::in_flight::PeakInFlight;
use super::layout::{ProposedLayout, ProposedReplica};
use super::penalties::Complications;
use super::savings::SavingsChooser;
use super::shares::{ReplicaTiming, shares};
use super::sketch::Sketch;
use super::split::{Splitter, cuts_of};
use super::step_formula::StepFormula;
use crate::planner::Pins;
use crate::schedule::{Kind, Schedule, ScheduleChoice, StagePlan, fixed_rows};

/// The choices that are made for all replicas at once.
#[derive(Clone, Copy, Debug)]
pub struct LayoutOptions {
    pub kind: Kind,
    pub barrier: bool,
    pub micro_batch_size: usize,
    /// The most microbatches on a stage that the split leaves room for.
    pub window: usize,
}

/// A layout that fits as far as its stages go, and what their savings follow from.
#[derive(Clone, Debug)]
pub struct Draft {
    pub options: LayoutOptions,
    pub layout: ProposedLayout,
    /// For each replica, the microbatches that each stage has room for. Without them, that follows
    /// from the kind of schedule.
    pub windows: Option<Vec<Vec<usize>>>,
    /// Whether its schedules leave time for messages to queue.
    pub expects_queues: bool,
}

/// A layout, with estimates of its cost and of the memory that it lacks.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub options: LayoutOptions,
    pub layout: ProposedLayout,
    /// The memory that the devices lack, summed over them. It is 0 if the layout fits.
    pub missing_bytes: f64,
    /// The shortfall of the device that lacks most.
    pub worst_shortfall: Shortfall,
    /// The step time, raised for each complication.
    pub cost: f64,
}

/// The memory that a device lacks.
#[derive(Clone, Copy, Debug)]
pub struct Shortfall {
    pub device: usize,
    pub bytes: f64,
}

impl Candidate {
    /// Orders candidates from best to worst. One that fits comes before any that does not.
    pub fn compare(&self, other: &Self) -> std::cmp::Ordering {
        self.missing_bytes.total_cmp(&other.missing_bytes).then(self.cost.total_cmp(&other.cost))
    }

    pub fn into_draft(self) -> Draft {
        Draft { options: self.options, layout: self.layout, windows: None, expects_queues: false }
    }
}

/// All that decides how many microbatches a schedule keeps in flight.
#[derive(PartialEq, Eq, Hash)]
struct ScheduleShape {
    kind: Kind,
    devices: usize,
    microbatches: usize,
}

pub struct CandidateBuilder<'a> {
    pub context: &'a PlanningContext<'a>,
    pub pins: &'a Pins,
    in_flight_cache: RefCell<HashMap<ScheduleShape, Rc<[PeakInFlight]>>>,
}

impl<'a> CandidateBuilder<'a> {
    pub fn new(context: &'a PlanningContext<'a>, pins: &'a Pins) -> Self {
        Self { context, pins, in_flight_cache: RefCell::default() }
    }

    fn pinned_schedule(&self) -> Option<&Schedule> {
        match &self.pins.schedule {
            ScheduleChoice::Given(_, schedule) => Some(schedule),
            ScheduleChoice::Kind(_) => None,
        }
    }

    /// Whether the schedule will be searched for, and so adapts to the memory that there is.
    fn is_searched(&self, kind: Kind) -> bool {
        self.pinned_schedule().is_none() && matches!(kind, Kind::Auto | Kind::Zb | Kind::ZbV)
    }

    /// Raises a layout's step time by the penalty of each complication that it has.
    pub fn cost(&self, layout: &ProposedLayout, seconds: f64) -> f64 {
        let two_stages = |replica: &ProposedReplica| replica.stages.len() > replica.devices.len();
        let complications = Complications {
            devices: layout.devices().count(),
            micro_batch_size: layout.micro_batch_size,
            lacks_barrier: !layout.barrier,
            has_two_stages: layout.replicas.iter().any(two_stages),
            recomputes: layout.recomputed_layers() > 0,
            offloads: layout.offloads(),
        };
        seconds * complications.penalty()
    }

    /// Whether the pins allow a schedule that adapts to a sketch's cuts and windows.
    pub fn takes_sketches(&self) -> bool {
        matches!(self.pins.schedule, ScheduleChoice::Kind(Kind::Auto | Kind::Zb))
    }

    /// Returns a sketch as a layout, if the pins allow that and it really fits.
    pub fn draft_of(&self, sketch: &Sketch) -> Option<Draft> {
        let ScheduleChoice::Kind(kind) = self.pins.schedule else { return None };
        if !self.takes_sketches() || sketch.score.missing_layers > 0 {
            return None;
        }
        let barrier = self.pins.barrier.unwrap_or(true);
        let micro_batch_size = sketch.micro_batch_size;
        let replicas = sketch.pipelines.iter().zip(&sketch.shares).map(|(pipeline, &examples)| {
            let stage = |position| StagePlan::new(pipeline.layers(position), false);
            ProposedReplica {
                examples,
                devices: pipeline.devices.clone(),
                kind,
                placement: kind.placement(pipeline.devices.len()),
                stages: (0..pipeline.devices.len()).map(stage).collect(),
            }
        });
        let draft = Draft {
            options: LayoutOptions { kind, barrier, micro_batch_size, window: usize::MAX },
            layout: ProposedLayout { micro_batch_size, barrier, replicas: replicas.collect() },
            windows: Some(sketch.pipelines.iter().map(|pipeline| pipeline.windows()).collect()),
            expects_queues: sketch.has_queues,
        };
        self.with_savings(draft, 0..sketch.pipelines.len())
    }

    /// Chooses the savings of some replicas anew. Returns `None` if none make them fit.
    pub fn with_savings(
        &self,
        mut draft: Draft,
        changed: impl IntoIterator<Item = usize>,
    ) -> Option<Draft> {
        let Draft { options, layout, windows, .. } = &mut draft;
        let replicas = layout.replicas.len();
        let fits = changed.into_iter().all(|index| {
            let replica = &mut layout.replicas[index];
            let count = replica.microbatches(options.micro_batch_size).max(1);
            let in_flight = match windows {
                Some(windows) => windows[index]
                    .iter()
                    .map(|&own| PeakInFlight::forwards(own.min(count)))
                    .collect(),
                None => self.in_flight(replica, *options),
            };
            let cuts = Some(cuts_of(&replica.stages));
            let missing = self.cut_for(&in_flight, replica, replicas, *options, cuts);
            missing.iter().all(|&bytes| bytes == 0.0)
        });
        fits.then_some(draft)
    }

    /// The most examples that one replica can take.
    pub fn most_examples(&self, options: LayoutOptions) -> usize {
        self.pinned_schedule().map_or(self.context.workload.batch_size, |schedule| {
            schedule.microbatches().saturating_mul(options.micro_batch_size)
        })
    }

    /// Returns, for each placement of stages, the best candidate with a barrier and the best
    /// without.
    pub fn candidates(&self, groups: &Grouping) -> Vec<Candidate> {
        let kinds = match self.pins.schedule {
            ScheduleChoice::Kind(Kind::Auto)
                if groups.iter().any(|group| self.suits_two_stages(group)) =>
            {
                vec![Kind::Auto, Kind::ZbV, Kind::Interleaved]
            }
            ScheduleChoice::Kind(kind) => vec![kind],
            ScheduleChoice::Given(..) => vec![Kind::Auto],
        };
        let mut candidates = Vec::new();
        for kind in kinds {
            let Some(first) = self.best_size(groups, kind) else { continue };
            if self.pins.barrier.is_none() && first.missing_bytes == 0.0 {
                candidates.extend(
                    self.candidate(groups, LayoutOptions { barrier: false, ..first.options }),
                );
            }
            candidates.push(first);
        }
        candidates
    }

    /// Whether two stages on each device are possible and of any use.
    fn suits_two_stages(&self, group: &[usize]) -> bool {
        (2..=self.context.layers() / 2).contains(&group.len())
    }

    /// The microbatch sizes to try, smallest first.
    pub fn sizes(&self, groups: &Grouping) -> Vec<usize> {
        let batch = self.context.workload.batch_size;
        let least = least_micro_batch_size(self.pins, batch, groups);
        match self.pins.micro_batch_size {
            Some(pinned) => (pinned >= least).then_some(pinned).into_iter().collect(),
            None if self.pinned_schedule().is_some() => vec![least],
            None => {
                let double = |&size: &usize| (size < batch).then(|| (2 * size).min(batch));
                std::iter::successors(Some(least), double).collect()
            }
        }
    }

    /// Tries ever larger microbatches, which save fixed costs. It stops once bubbles or memory cost
    /// more than that saves.
    fn best_size(&self, groups: &Grouping, kind: Kind) -> Option<Candidate> {
        let barrier = self.pins.barrier.unwrap_or(true);
        let mut best: Option<Candidate> = None;
        for micro_batch_size in self.sizes(groups) {
            let options = LayoutOptions { kind, barrier, micro_batch_size, window: usize::MAX };
            match (self.best_window(groups, options), &best) {
                (Some(candidate), Some(best)) if candidate.compare(best).is_ge() => break,
                (Some(candidate), _) => best = Some(candidate),
                (None, _) => {}
            }
        }
        best
    }

    /// Tries ever fewer microbatches in flight. Where memory is short, that may cost less than
    /// recomputing.
    fn best_window(&self, groups: &Grouping, options: LayoutOptions) -> Option<Candidate> {
        let mut best = self.candidate(groups, options)?;
        let longest = best.layout.replicas.iter().map(|replica| replica.stages.len()).max()?;
        let mut window = longest;
        while self.is_searched(options.kind)
            && window > 1
            && (best.missing_bytes > 0.0
                || self.pins.offload.is_none() && best.layout.offloads()
                || self.pins.recompute.is_none() && best.layout.recomputed_layers() > 0)
        {
            window /= 2;
            match self.candidate(groups, LayoutOptions { window, ..options }) {
                Some(leaner) if leaner.compare(&best).is_lt() => best = leaner,
                _ if best.missing_bytes == 0.0 => break,
                _ => {}
            }
        }
        Some(best)
    }

    /// Cuts each pipeline and shares out the batch. Returns `None` if the options do not suit the
    /// grouping.
    pub fn candidate(&self, groups: &Grouping, options: LayoutOptions) -> Option<Candidate> {
        let context = self.context;
        let LayoutOptions { barrier, micro_batch_size, .. } = options;
        let batch = context.workload.batch_size;
        let most = self.most_examples(options);
        if micro_batch_size < *self.sizes(groups).first()? {
            return None;
        }
        let ideal: Vec<_> = groups
            .iter()
            .map(|group| ReplicaTiming::ideal(context, group, micro_batch_size))
            .collect();
        let replica = |(devices, examples): (&Vec<usize>, usize)| {
            let free = self.pins.schedule == ScheduleChoice::Kind(Kind::Auto);
            let kind =
                if free && !self.suits_two_stages(devices) { Kind::Auto } else { options.kind };
            let placement = self.pinned_schedule().map_or_else(
                || kind.placement(devices.len()),
                |schedule| schedule.placement().to_vec(),
            );
            // Even a replica that looks too slow for any example is cut as if it had one.
            let examples = examples.max(1);
            let mut replica = ProposedReplica {
                examples,
                devices: devices.clone(),
                kind,
                placement,
                stages: Vec::new(),
            };
            self.cut(&mut replica, groups.len(), options, None);
            replica
        };
        let guessed = shares(&ideal, batch, most);
        let replicas = groups.iter().zip(guessed.iter().copied()).map(replica).collect();
        let layout = ProposedLayout { micro_batch_size, barrier, replicas };

        let rings = layout.rings(context);
        if self.pins.barrier.is_none()
            && !barrier
            && layout.splits_a_tied_parameter(context, &rings)
        {
            return None;
        }
        let formula = StepFormula::new(context, &layout, &rings, |replica| {
            (!self.is_searched(replica.kind)).then(|| self.in_flight(replica, options))
        });
        let with_shares = |shares: Vec<usize>| {
            let mut layout = layout.clone();
            let mut missing = Vec::new();
            for (replica, examples) in layout.replicas.iter_mut().zip(shares) {
                replica.examples = examples;
                let cuts = cuts_of(&replica.stages);
                missing.extend(self.cut(replica, groups.len(), options, Some(cuts)));
            }
            let cost = self.cost(&layout, formula.seconds(&layout));
            let missing_bytes = missing.iter().sum();
            let shortfalls =
                layout.devices().zip(missing).map(|(device, bytes)| Shortfall { device, bytes });
            let worst_shortfall =
                shortfalls.max_by(|a, b| a.bytes.total_cmp(&b.bytes)).expect("a device");
            Candidate { options, layout, missing_bytes, worst_shortfall, cost }
        };
        context.spend_effort(32 * groups.len());
        let timed = with_shares(shares(&formula.timings, batch, most));
        // The cuts were made for the guessed shares, and a larger one may need more memory.
        let fallback = (timed.missing_bytes > 0.0).then(|| with_shares(guessed));
        let candidate = std::iter::once(timed).chain(fallback).min_by(Candidate::compare)?;
        let idles = candidate.layout.replicas.iter().any(|replica| replica.examples == 0);
        (!idles || self.pins.dp.is_some()).then_some(candidate)
    }

    /// Gives a replica the stages between `cuts`, or else the best ones. Returns the bytes that
    /// each of its devices lacks.
    pub fn cut(
        &self,
        replica: &mut ProposedReplica,
        replicas: usize,
        options: LayoutOptions,
        cuts: Option<Vec<usize>>,
    ) -> Vec<f64> {
        self.cut_for(&self.in_flight(replica, options), replica, replicas, options, cuts)
    }

    /// The same, with room for these microbatches on each stage.
    fn cut_for(
        &self,
        in_flight: &[PeakInFlight],
        replica: &mut ProposedReplica,
        replicas: usize,
        options: LayoutOptions,
        cuts: Option<Vec<usize>>,
    ) -> Vec<f64> {
        let splitter = Splitter {
            context: self.context,
            devices: &replica.devices,
            placement: &replica.placement,
            in_flight,
            replicas,
            barrier: options.barrier,
            savings: SavingsChooser::new(
                self.context,
                self.pins,
                options.micro_batch_size.min(replica.examples),
                replica.microbatches(options.micro_batch_size).max(1),
            ),
        };
        let (stages, loads) = splitter.evaluate(&cuts.unwrap_or_else(|| splitter.cuts()));
        replica.stages = stages;
        loads.iter().map(|load| load.missing_bytes).collect()
    }

    /// The microbatches that each stage of a replica must have room for.
    fn in_flight(&self, replica: &ProposedReplica, options: LayoutOptions) -> Rc<[PeakInFlight]> {
        let devices = replica.devices.len();
        let stages = replica.placement.len();
        let count = replica.microbatches(options.micro_batch_size).max(1);
        if replica.kind == Kind::GPipe {
            return vec![PeakInFlight::forwards(count); stages].into();
        }
        // Every other generated kind reaches its peak within four microbatches for each device.
        let enough =
            if self.pinned_schedule().is_some() { count } else { 4 * devices + count % devices };
        let count = count.min(enough);
        let along = || {
            self.context.spend_effort(stages * count);
            match self.pinned_schedule() {
                Some(schedule) => PeakInFlight::along(schedule.rows(), stages, count).into(),
                None => {
                    PeakInFlight::along(&fixed_rows(replica.kind, devices, count), stages, count)
                        .into()
                }
            }
        };
        let mut known = self.in_flight_cache.borrow_mut();
        let full = known
            .entry(ScheduleShape { kind: replica.kind, devices, microbatches: count })
            .or_insert_with(along);
        if !self.is_searched(replica.kind) || options.window >= stages {
            return full.clone();
        }
        full.iter().map(|peak| PeakInFlight::forwards(peak.window().min(options.window))).collect()
    }
}
