//! Looks for good sketches, by drawing likely groupings and by random walks from the best so far.
//!
//! Few replicas and many, or few devices and many, are far apart for any walk, and which wins can
//! change with one more device. So each such niche keeps its own best sketches, and goes on
//! improving them.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::changes::change;
use super::context::PlanningContext;
use super::grouping::{
    Grouping, GroupingBounds, Shape, draw_grouping, in_ring_order, least_micro_batch_size,
};
use super::sketch::{Score, Sketch, Sketcher};
use super::split::move_layer;
use crate::planner::Pins;

/// The sketches that a niche keeps.
const NICHE_SIZE: usize = 6;
/// In the order of examination, each better sketch in its niche costs a sketch this much.
const RUNNER_UP_PENALTY: f64 = 0.01;
/// A sketch must gain this much to be examined again, or to count as progress.
const PROGRESS: f64 = 1.002;
/// The exploration ends after this many tries without progress, or fewer on a small offer.
const PATIENCE: usize = 6000;
/// Whether a job fits is a matter of few choices, so one that does not is given up sooner.
const PATIENCE_WITHOUT_FIT: usize = 600;
/// A walk takes this many steps for each device on offer, up to a limit.
const WALK_STEPS: usize = 12;
const LONGEST_WALK: usize = 240;
/// A walk has this many steps for each grouping that is drawn before it.
const STEPS_PER_DRAW: usize = 8;
/// A walk of few devices at first takes steps that lose up to this part of the time.
const TOLERANCE: f64 = 0.12;
/// A drawn grouping is not sketched if its devices could not come within this factor of the best.
const HOPELESS_FACTOR: f64 = 1.5;

/// About how many replicas a sketch has, and about how many devices.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Niche {
    replicas: u32,
    devices: u32,
}

impl Niche {
    fn of(sketch: &Sketch) -> Self {
        // This gives 1, 2, 3, 4 and 6 a niche each, and then two to each doubling.
        let coarse = |count: usize| (count * count).ilog2();
        Self { replicas: coarse(sketch.pipelines.len()), devices: coarse(sketch.devices().count()) }
    }
}

struct Entry {
    sketch: Sketch,
    /// It is equal for sketches that differ only in their cuts or in equal devices.
    signature: u64,
    /// Its score when it was last examined.
    examined_at: Score,
}

pub struct Explorer<'a> {
    sketcher: Sketcher<'a>,
    pins: &'a Pins,
    /// The entries of each niche, with the best first.
    niches: BTreeMap<Niche, Vec<Entry>>,
    best: Score,
    /// The tries since the best sketch last made progress, and its score then.
    fruitless_tries: usize,
    at_last_progress: Score,
    rng: ChaCha8Rng,
}

/// The first devices of an offer, and the groupings that they allow.
struct Offer {
    devices: usize,
    bounds: GroupingBounds,
}

impl<'a> Explorer<'a> {
    pub fn new(context: &'a PlanningContext<'a>, pins: &'a Pins) -> Self {
        Self {
            sketcher: Sketcher::new(context, pins),
            pins,
            niches: BTreeMap::new(),
            best: Score::WORST,
            fruitless_tries: 0,
            at_last_progress: Score::WORST,
            rng: ChaCha8Rng::seed_from_u64(0),
        }
    }

    fn context(&self) -> &'a PlanningContext<'a> {
        self.sketcher.context
    }

    /// Explores layouts of the first `devices`, which must pass `check_feasible`.
    pub fn explore(&mut self, devices: usize, effort: usize) {
        let context = self.context();
        let batch = context.workload.batch_size;
        let bounds = GroupingBounds::new(self.pins, devices, context.layers(), batch);
        let offer = Offer { devices, bounds };
        let has_budget = context.effort_budget(effort);
        let steps = LONGEST_WALK.min(WALK_STEPS * devices);
        self.fruitless_tries = 0;
        while self.niches.is_empty()
            || has_budget() && self.fruitless_tries < self.patience(devices)
        {
            for _ in 0..steps.div_ceil(STEPS_PER_DRAW) {
                self.draw(&offer);
                if !has_budget() {
                    break;
                }
            }
            if let Some(start) = self.promising() {
                self.walk(&offer, start, steps, &has_budget);
            }
        }
    }

    /// The tries without progress after which an exploration ends.
    fn patience(&self, devices: usize) -> usize {
        let most = if self.best.missing_layers > 0 { PATIENCE_WITHOUT_FIT } else { PATIENCE };
        most.min(40 * devices.pow(3))
    }

    /// Takes the most promising sketch that has not been examined as it is now, and that `suits`.
    pub fn next_to_examine(&mut self, suits: impl Fn(&Sketch) -> bool) -> Option<Sketch> {
        self.context().spend_effort(NICHE_SIZE * self.niches.len());
        let entries = self.niches.values_mut().flat_map(|entries| entries.iter_mut().enumerate());
        let open = entries.filter(|(_, entry)| {
            entry.sketch.score.times(PROGRESS) < entry.examined_at && suits(&entry.sketch)
        });
        let priority = |(ahead, entry): &(usize, &mut Entry)| {
            entry.sketch.score.times(1.0 + RUNNER_UP_PENALTY * *ahead as f64)
        };
        let (_, entry) = open.min_by(|a, b| priority(a).compare(&priority(b)))?;
        entry.examined_at = entry.sketch.score;
        Some(entry.sketch.clone())
    }

    /// Draws a sketch to go on from. The better a niche is, the more often it is taken.
    fn promising(&mut self) -> Option<Sketch> {
        self.sketcher.context.spend_effort(4 * self.niches.len());
        let mut niches: Vec<_> = self.niches.values().collect();
        niches.sort_by(|a, b| a[0].sketch.score.compare(&b[0].sketch.score));
        let uniform: f64 = self.rng.random();
        let favouring_first = uniform * uniform * uniform;
        let entries = niches.get((favouring_first * niches.len().min(16) as f64) as usize)?;
        let entry = if self.rng.random_ratio(3, 4) {
            entries.first()
        } else {
            entries.choose(&mut self.rng)
        };
        entry.map(|entry| entry.sketch.clone())
    }

    /// Tries a grouping that is built from the whole offer.
    fn draw(&mut self, offer: &Offer) {
        let like = self.promising();
        let near = like
            .as_ref()
            .filter(|_| self.rng.random_ratio(2, 3))
            .map(|like| Shape { devices: like.devices().count(), replicas: like.pipelines.len() });
        let shape = Shape::draw(&offer.bounds, offer.devices, near, &mut self.rng);
        let size =
            like.filter(|_| self.rng.random_ratio(3, 4)).map_or(1, |like| like.micro_batch_size);
        let groups = draw_grouping(self.context(), offer.devices, shape, &mut self.rng);
        let sketch = self.sketch(offer, groups, size, None, self.best.times(HOPELESS_FACTOR));
        self.record(sketch.as_ref());
    }

    /// Takes random steps. One that loses is taken too, but by less and less as the walk goes on.
    fn walk(
        &mut self,
        offer: &Offer,
        mut here: Sketch,
        steps: usize,
        has_budget: impl Fn() -> bool,
    ) {
        let tolerance = TOLERANCE * self.rng.random::<f64>() / here.devices().count() as f64;
        for left in (0..steps).rev().take_while(|_| has_budget()) {
            let loss = tolerance * self.rng.random::<f64>() * left as f64 / steps as f64;
            let limit = here.score.times(1.0 + loss);
            let next = self.step(offer, &here, limit);
            self.record(next.as_ref());
            if let Some(next) = next.filter(|next| next.score <= limit) {
                here = next;
            }
        }
    }

    /// Moves a layer, doubles or halves the microbatch, or changes the grouping.
    fn step(&mut self, offer: &Offer, here: &Sketch, limit: Score) -> Option<Sketch> {
        let replica = self.rng.random_range(0..here.pipelines.len());
        let pipeline = &here.pipelines[replica];
        let stages = pipeline.stages.len();
        let mut size = here.micro_batch_size;
        match self.rng.random_range(0..32) {
            0..10 if stages > 1 => {
                let [from, to] = [(); 2].map(|()| self.rng.random_range(0..stages));
                self.sketcher.with_cuts(here, replica, move_layer(&pipeline.cuts, from, to)?)
            }
            10 if self.pins.micro_batch_size.is_none() => {
                let batch = self.context().workload.batch_size;
                size = if self.rng.random() { batch.min(2 * size) } else { size.div_ceil(2) };
                self.sketch(offer, here.groups(), size, Some(here), limit)
            }
            _ => {
                let mut groups = here.groups();
                change(self.context(), offer.devices, &mut groups, &mut self.rng);
                self.sketch(offer, groups, size, Some(here), limit)
            }
        }
    }

    /// Sketches a grouping, unless the pins forbid it or its devices are too slow to meet `limit`.
    fn sketch(
        &self,
        offer: &Offer,
        groups: Grouping,
        size: usize,
        parent: Option<&Sketch>,
        limit: Score,
    ) -> Option<Sketch> {
        let context = self.context();
        let groups = in_ring_order(context, groups);
        let is_too_slow = limit.missing_layers == 0
            && context.least_seconds(groups.iter().flatten().copied()) > limit.cost;
        if !offer.bounds.admit(&groups) || is_too_slow {
            return None;
        }
        let least = least_micro_batch_size(self.pins, context.workload.batch_size, &groups);
        let size = self.pins.micro_batch_size.unwrap_or(size.max(least));
        (size >= least).then(|| self.sketcher.sketch(&groups, size, parent))
    }

    /// Counts a try, and keeps its sketch if that is among the best of its niche.
    fn record(&mut self, sketch: Option<&Sketch>) {
        self.fruitless_tries += 1;
        let Some(sketch) = sketch else { return };
        if sketch.score < self.best {
            self.best = sketch.score;
        }
        if sketch.score.times(PROGRESS) < self.at_last_progress {
            self.at_last_progress = sketch.score;
            self.fruitless_tries = 0;
        }
        let entries = self.niches.entry(Niche::of(sketch)).or_default();
        if entries.get(NICHE_SIZE - 1).is_some_and(|last| last.sketch.score <= sketch.score) {
            return;
        }
        let signature = signature(self.sketcher.context, sketch);
        match entries.iter_mut().find(|entry| entry.signature == signature) {
            Some(same) if sketch.score < same.sketch.score => same.sketch = sketch.clone(),
            Some(_) => return,
            None => {
                entries.push(Entry { sketch: sketch.clone(), signature, examined_at: Score::WORST })
            }
        }
        entries.sort_by(|a, b| a.sketch.score.compare(&b.sketch.score));
        entries.truncate(NICHE_SIZE);
    }
}

/// Hashes each device's speed and memory, and the link to the next one of its pipeline.
fn signature(context: &PlanningContext, sketch: &Sketch) -> u64 {
    let mut hasher = DefaultHasher::new();
    for pipeline in &sketch.pipelines {
        context.spend_effort(2 * pipeline.devices.len());
        for (position, &own) in pipeline.devices.iter().enumerate() {
            let device = &context.devices[own];
            let next = pipeline.devices.get(position + 1).copied().unwrap_or(own);
            let link = context.sending_seconds(own, next, 1.0);
            [device.speed, device.memory, link].map(f64::to_bits).hash(&mut hasher);
        }
    }
    hasher.finish()
}
