//! Where to cut one pipeline, and which of its stages recompute.

use super::job::Job;
use super::span::Span;
use super::weights::Block;
use crate::schedule::{Rows, StagePlan, Work};

/// How many microbatches a stage holds at its two fullest moments, as (F to I, I to W): when it has
/// the most of the first sort, and when it has the most of the second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Holding([(usize, usize); 2]);

impl Holding {
    pub fn forwards(count: usize) -> Self {
        Self([(count, 0); 2])
    }

    /// For each stage of a schedule.
    pub fn along(rows: &Rows, stages: usize, microbatches: usize) -> Vec<Self> {
        let (mut peaks, mut held) = (vec![Self::default(); stages], vec![(0, 0); stages]);
        for action in rows.iter().flatten().filter(|action| action.microbatch.0 < microbatches) {
            let (now, Self([first, second])) =
                (&mut held[action.stage.0], &mut peaks[action.stage.0]);
            *now = match action.work {
                Work::Forward => (now.0 + 1, now.1),
                Work::Input => (now.0 - 1, now.1 + 1),
                Work::Weight => (now.0, now.1 - 1),
                Work::Backward => (now.0 - 1, now.1),
            };
            *first = (*first).max(*now);
            if (now.1, now.0) > (second.1, second.0) {
                *second = *now;
            }
        }
        peaks
    }

    pub fn window(self) -> usize {
        self.0[0].0
    }

    fn bytes(self, span: &Span) -> f64 {
        let at = |(forwards, weights): (usize, usize)| {
            forwards as f64 * span.forward_bytes + weights as f64 * span.weight_bytes
        };
        at(self.0[0]).max(at(self.0[1]))
    }
}

/// How hard a split is on its devices. Less is better, field by field.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Strain {
    /// Summed over the devices.
    pub missing_bytes: f64,
    /// The slowest device's time for a microbatch.
    longest: f64,
    /// Evens out the others.
    squares: f64,
}

impl Strain {
    const WORST: Self = Self { missing_bytes: f64::INFINITY, longest: 0.0, squares: 0.0 };

    fn of(bytes: f64, memory: f64, seconds: f64) -> Self {
        Self {
            missing_bytes: (bytes - memory).max(0.0),
            longest: seconds,
            squares: seconds * seconds,
        }
    }

    fn and(self, other: Self) -> Self {
        Self {
            missing_bytes: self.missing_bytes + other.missing_bytes,
            longest: self.longest.max(other.longest),
            squares: self.squares + other.squares,
        }
    }
}

/// One pipeline's side of the problem.
pub struct Splitter<'a> {
    pub job: &'a Job<'a>,
    pub devices: &'a [usize],
    pub placement: &'a [usize],
    pub holdings: &'a [Holding],
    /// Examples in a microbatch.
    pub size: usize,
    pub replicas: usize,
    pub barrier: bool,
    pub recompute: Option<bool>,
}

impl Splitter<'_> {
    /// The first layer of each stage, and then the number of layers.
    pub fn cuts(&self) -> Vec<usize> {
        let cuts = self.cut_exactly();
        if self.placement.len() > self.devices.len() { self.even_out(cuts) } else { cuts }
    }

    /// The best cuts if each device has one stage, by dynamic programming. Stages that share a
    /// device each get an equal part of its time and memory.
    fn cut_exactly(&self) -> Vec<usize> {
        let (job, stages, layers) = (self.job, self.placement.len(), self.job.layers());
        let mut own_bytes = vec![0.0; layers];
        for block in job.blocks.iter().filter(|block| !block.is_tied()) {
            own_bytes[block.layers[0]] = block.bytes(self.replicas, self.barrier);
        }
        let tied: Vec<_> = job.blocks.iter().filter(|block| block.is_tied()).collect();
        let tokens = job.most_tokens(self.size);

        // best[stages so far][layers so far] holds the strain, and where the last stage starts.
        let mut best = vec![vec![(Strain::WORST, 0); layers + 1]; stages + 1];
        best[0][0].0 = Strain::default();
        for (stage, &place) in self.placement.iter().enumerate() {
            let device = &job.devices[self.devices[place]];
            let sharers = self.placement.iter().filter(|&&other| other == place).count() as f64;
            let last_end = layers - (stages - 1 - stage);
            for end in if stage + 1 == stages { layers } else { stage + 1 }..=last_end {
                let mut spans = [false, true].map(Span::empty);
                let (mut parameters, mut forward, mut backward) = (0.0, 0.0, 0.0);
                for start in (stage..end).rev() {
                    job.spend(1);
                    let [f, i, w] = device.passes[start];
                    forward += f.of(self.size);
                    backward += (i + w).of(self.size);
                    parameters += own_bytes[start];
                    spans.iter_mut().for_each(|span| span.prepend(job.workload, start));
                    let holds = |layer| (start..end).contains(&layer);
                    let shared: f64 = tied.iter().map(|block| self.block_bytes(block, holds)).sum();
                    let strain = |recompute: bool| {
                        let span = &spans[usize::from(recompute)];
                        let held =
                            tokens * self.holdings[stage].bytes(span) + span.reserve_bytes(tokens);
                        let seconds = forward * if recompute { 2.0 } else { 1.0 } + backward;
                        Strain::of(
                            parameters + shared + held,
                            device.memory / sharers,
                            seconds * sharers,
                        )
                    };
                    let own = match self.recompute {
                        Some(pinned) => strain(pinned),
                        None if strain(true) < strain(false) => strain(true),
                        None => strain(false),
                    };
                    // A longer stage only strains its device more.
                    if own > best[stage + 1][end].0 {
                        break;
                    }
                    let whole = best[stage][start].0.and(own);
                    if whole < best[stage + 1][end].0 {
                        best[stage + 1][end] = (whole, start);
                    }
                }
            }
        }
        let mut cuts = vec![layers; stages + 1];
        (0..stages).rev().for_each(|stage| cuts[stage] = best[stage + 1][cuts[stage + 1]].1);
        cuts
    }

    /// What a device that `holds` some layers has of a block. One that it holds only in part has a
    /// second holder in this pipeline.
    fn block_bytes(&self, block: &Block, holds: impl Fn(usize) -> bool) -> f64 {
        match block.layers.iter().filter(|&&layer| holds(layer)).count() {
            0 => 0.0,
            count if count == block.layers.len() => block.bytes(self.replicas, self.barrier),
            _ => block.bytes(self.replicas + 1, self.barrier),
        }
    }

    /// Hands layers from the most strained device to others for as long as that helps.
    fn even_out(&self, mut cuts: Vec<usize>) -> Vec<usize> {
        let stages = self.placement.len();
        let total =
            |strains: &[Strain]| strains.iter().copied().fold(Strain::default(), Strain::and);
        let mut strains = self.weigh(&cuts).1;
        for _ in 0..self.job.layers() {
            let worse = |a: usize, b: usize| if strains[b] > strains[a] { b } else { a };
            let worst = (0..strains.len()).fold(0, worse);
            let givers = (0..stages).filter(|&stage| self.placement[stage] == worst);
            let mut moves = givers.flat_map(|from| (0..stages).map(move |to| (from, to)));
            let better = moves.find_map(|(from, to)| {
                let moved = hand_over(&cuts, from, to)?;
                let after = self.weigh(&moved).1;
                (total(&after) < total(&strains)).then_some((moved, after))
            });
            let Some(better) = better else { break };
            (cuts, strains) = better;
        }
        cuts
    }

    /// The stages between `cuts`, recomputing where their device is short of memory otherwise, and
    /// the strain on each device.
    pub fn weigh(&self, cuts: &[usize]) -> (Vec<StagePlan>, Vec<Strain>) {
        let job = self.job;
        job.spend(2 * job.layers());
        let recompute = self.recompute == Some(true);
        let mut stages: Vec<_> =
            cuts.windows(2).map(|cut| StagePlan { layers: cut[0]..cut[1], recompute }).collect();
        let place_of = |layer| self.placement[cuts.partition_point(|&cut| cut <= layer) - 1];
        let mut parameters = vec![0.0; self.devices.len()];
        for block in &job.blocks {
            for (index, &layer) in block.layers.iter().enumerate() {
                let place = place_of(layer);
                if block.layers[..index].iter().all(|&earlier| place_of(earlier) != place) {
                    parameters[place] += self.block_bytes(block, |layer| place_of(layer) == place);
                }
            }
        }
        let tokens = job.most_tokens(self.size);
        let weigh_device = |(place, parameters): (usize, f64)| {
            let own = || (0..self.placement.len()).filter(|&stage| self.placement[stage] == place);
            let strain_of = |stages: &[StagePlan]| {
                let (mut held, mut reserve, mut seconds) = (0.0, 0.0_f64, 0.0);
                for stage in own() {
                    let StagePlan { ref layers, recompute } = stages[stage];
                    let span = Span::of(job.workload, layers.clone(), recompute);
                    let [f, i, w] = job.passes(self.devices[place], layers.clone(), recompute);
                    held += self.holdings[stage].bytes(&span);
                    reserve = reserve.max(span.reserve_bytes(tokens));
                    seconds += (f + i + w).of(self.size);
                }
                let bytes = parameters + tokens * held + reserve;
                Strain::of(bytes, job.devices[self.devices[place]].memory, seconds)
            };
            let mut strain = strain_of(&stages);
            // Earlier stages hold more microbatches, so they save more.
            for stage in own() {
                if self.recompute.is_none() && strain.missing_bytes > 0.0 {
                    stages[stage].recompute = true;
                    match strain_of(&stages) {
                        lighter if lighter < strain => strain = lighter,
                        _ => stages[stage].recompute = false,
                    }
                }
            }
            strain
        };
        let strains = parameters.into_iter().enumerate().map(weigh_device).collect();
        (stages, strains)
    }
}

/// The cuts with one layer less in `from` and one more in `to`, if `from` can spare one.
pub fn hand_over(cuts: &[usize], from: usize, to: usize) -> Option<Vec<usize>> {
    (from != to && cuts[from + 1] - cuts[from] > 1).then(|| {
        let mut cuts = cuts.to_vec();
        for cut in &mut cuts[from.min(to) + 1..=from.max(to)] {
            *cut = if from < to { *cut - 1 } else { *cut + 1 };
        }
        cuts
    })
}

pub fn cuts_of(stages: &[StagePlan]) -> Vec<usize> {
    std::iter::once(0).chain(stages.iter().map(|stage| stage.layers.end)).collect()
}
