//! Chooses where to cut one pipeline into stages, and which of them recompute.

use super::activations::ActivationMemory;
use super::context::PlanningContext;
use super::in_flight::PeakInFlight;
use super::parameters::ParameterBlock;
use crate::schedule::StagePlan;

/// The load that a split puts on its devices. Less is better, and earlier fields count first.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct SplitLoad {
    /// The memory that the devices lack, summed over them.
    pub missing_bytes: f64,
    /// The slowest device's time for a microbatch.
    longest: f64,
    /// The sum of the squares of the devices' times, which evens out all but the slowest.
    squares: f64,
}

impl SplitLoad {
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

/// Splits the model's layers among the stages of one pipeline.
pub struct Splitter<'a> {
    pub context: &'a PlanningContext<'a>,
    pub devices: &'a [usize],
    /// For each stage, the index of its device in `devices`.
    pub placement: &'a [usize],
    /// For each stage, the microbatches that it must have room for.
    pub in_flight: &'a [PeakInFlight],
    /// The examples in a microbatch.
    pub size: usize,
    pub replicas: usize,
    pub barrier: bool,
    /// Whether to recompute, if the user has pinned that.
    pub recompute: Option<bool>,
}

impl Splitter<'_> {
    /// Returns the best cuts found: the first layer of each stage, and then the number of layers.
    pub fn cuts(&self) -> Vec<usize> {
        let cuts = self.cut_exactly();
        if self.placement.len() > self.devices.len() { self.even_out(cuts) } else { cuts }
    }

    /// Finds the best cuts by dynamic programming. They are exact if each device has one stage.
    /// Stages that share a device each get an equal part of its time and memory.
    fn cut_exactly(&self) -> Vec<usize> {
        let context = self.context;
        let stages = self.placement.len();
        let layers = context.layers();
        let mut own_bytes = vec![0.0; layers];
        for block in context.blocks.iter().filter(|block| !block.is_tied()) {
            own_bytes[block.layers[0]] = block.bytes(self.replicas, self.barrier);
        }
        let tied: Vec<_> = context.blocks.iter().filter(|block| block.is_tied()).collect();
        let tokens = context.most_tokens(self.size);

        // `best[s][l]` is the least load with which `s` stages hold the first `l` layers, and the
        // first layer of the last of those stages.
        let mut best = vec![vec![(SplitLoad::WORST, 0); layers + 1]; stages + 1];
        best[0][0].0 = SplitLoad::default();
        for (stage, &place) in self.placement.iter().enumerate() {
            let device = &context.devices[self.devices[place]];
            let stage_count = self.placement.iter().filter(|&&other| other == place).count() as f64;
            let last_end = layers - (stages - 1 - stage);
            for end in if stage + 1 == stages { layers } else { stage + 1 }..=last_end {
                let mut activations_by_recompute = [false, true].map(ActivationMemory::empty);
                let mut parameters = 0.0;
                let mut forward = 0.0;
                let mut backward = 0.0;
                for start in (stage..end).rev() {
                    context.spend_effort(1);
                    let [f, i, w] = device.passes[start];
                    forward += f.of(self.size);
                    backward += (i + w).of(self.size);
                    parameters += own_bytes[start];
                    activations_by_recompute
                        .iter_mut()
                        .for_each(|activations| activations.prepend(context.workload, start));
                    let holds = |layer| (start..end).contains(&layer);
                    let shared: f64 = tied.iter().map(|block| self.block_bytes(block, holds)).sum();
                    let load = |recompute: bool| {
                        let activations = &activations_by_recompute[usize::from(recompute)];
                        let held = tokens * self.in_flight[stage].bytes(activations)
                            + activations.reserve_bytes(tokens);
                        let seconds = forward * if recompute { 2.0 } else { 1.0 } + backward;
                        SplitLoad::of(
                            parameters + shared + held,
                            device.memory / stage_count,
                            seconds * stage_count,
                        )
                    };
                    let own = match self.recompute {
                        Some(pinned) => load(pinned),
                        None if load(true) < load(false) => load(true),
                        None => load(false),
                    };
                    // A longer stage only loads its device more.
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
        for stage in (0..stages).rev() {
            cuts[stage] = best[stage + 1][cuts[stage + 1]].1;
        }
        cuts
    }

    /// The memory that a block takes on a device that `holds` some layers. If the device has only
    /// some of the block's layers, the block has a second holder in this pipeline.
    fn block_bytes(&self, block: &ParameterBlock, holds: impl Fn(usize) -> bool) -> f64 {
        match block.layers.iter().filter(|&&layer| holds(layer)).count() {
            0 => 0.0,
            count if count == block.layers.len() => block.bytes(self.replicas, self.barrier),
            _ => block.bytes(self.replicas + 1, self.barrier),
        }
    }

    /// Moves layers from the most loaded device to others for as long as that helps.
    fn even_out(&self, mut cuts: Vec<usize>) -> Vec<usize> {
        let stages = self.placement.len();
        let total =
            |loads: &[SplitLoad]| loads.iter().copied().fold(SplitLoad::default(), SplitLoad::and);
        let mut loads = self.evaluate(&cuts).1;
        for _ in 0..self.context.layers() {
            let worse = |a: usize, b: usize| if loads[b] > loads[a] { b } else { a };
            let worst = (0..loads.len()).fold(0, worse);
            let givers = (0..stages).filter(|&stage| self.placement[stage] == worst);
            let mut moves = givers.flat_map(|from| (0..stages).map(move |to| (from, to)));
            let better = moves.find_map(|(from, to)| {
                let moved = move_layer(&cuts, from, to)?;
                let after = self.evaluate(&moved).1;
                (total(&after) < total(&loads)).then_some((moved, after))
            });
            let Some((better_cuts, better_loads)) = better else { break };
            cuts = better_cuts;
            loads = better_loads;
        }
        cuts
    }

    /// Returns the stages between `cuts`, and the load on each device. A stage recomputes if its
    /// device is short of memory otherwise.
    pub fn evaluate(&self, cuts: &[usize]) -> (Vec<StagePlan>, Vec<SplitLoad>) {
        let context = self.context;
        context.spend_effort(2 * context.layers());
        let recompute = self.recompute == Some(true);
        let mut stages: Vec<_> =
            cuts.windows(2).map(|cut| StagePlan { layers: cut[0]..cut[1], recompute }).collect();
        let place_of = |layer| self.placement[cuts.partition_point(|&cut| cut <= layer) - 1];
        let mut parameters = vec![0.0; self.devices.len()];
        for block in &context.blocks {
            for (index, &layer) in block.layers.iter().enumerate() {
                let place = place_of(layer);
                if block.layers[..index].iter().all(|&earlier| place_of(earlier) != place) {
                    parameters[place] += self.block_bytes(block, |layer| place_of(layer) == place);
                }
            }
        }
        let tokens = context.most_tokens(self.size);
        let device_load = |(place, parameters): (usize, f64)| {
            let own = || (0..self.placement.len()).filter(|&stage| self.placement[stage] == place);
            let load_of = |stages: &[StagePlan]| {
                let mut held = 0.0;
                let mut reserve = 0.0_f64;
                let mut seconds = 0.0;
                for stage in own() {
                    let StagePlan { ref layers, recompute } = stages[stage];
                    let activations =
                        ActivationMemory::of(context.workload, layers.clone(), recompute);
                    let [f, i, w] = context.passes(self.devices[place], layers.clone(), recompute);
                    held += self.in_flight[stage].bytes(&activations);
                    reserve = reserve.max(activations.reserve_bytes(tokens));
                    seconds += (f + i + w).of(self.size);
                }
                let bytes = parameters + tokens * held + reserve;
                SplitLoad::of(bytes, context.devices[self.devices[place]].memory, seconds)
            };
            let mut load = load_of(&stages);
            // Earlier stages hold more microbatches, so they save more.
            for stage in own() {
                if self.recompute.is_none() && load.missing_bytes > 0.0 {
                    stages[stage].recompute = true;
                    match load_of(&stages) {
                        lighter if lighter < load => load = lighter,
                        _ => stages[stage].recompute = false,
                    }
                }
            }
            load
        };
        let loads = parameters.into_iter().enumerate().map(device_load).collect();
        (stages, loads)
    }
}

/// Returns the cuts with one layer less in the stage `from` and one more in `to`, if `from` can
/// spare one.
pub fn move_layer(cuts: &[usize], from: usize, to: usize) -> Option<Vec<usize>> {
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
