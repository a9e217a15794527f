//! Chooses where to cut one pipeline into stages.

use std::ops::Add;

use super::context::PlanningContext;
use super::in_flight::PeakInFlight;
use super::parameters::ParameterBlock;
use super::savings::{DeviceStages, ParameterBytes, SavingsChooser, SplitLoad};
use crate::schedule::StagePlan;

/// A cut is first sought among at most about this many layers, so that the effort grows about as the
/// layers do, and not as their square.
const COARSE_CHOICES: usize = 40;

/// Splits the model's layers among the stages of one pipeline.
pub struct Splitter<'a> {
    pub context: &'a PlanningContext<'a>,
    pub devices: &'a [usize],
    /// For each stage, the index of its device in `devices`.
    pub placement: &'a [usize],
    /// For each stage, the microbatches that it must have room for.
    pub in_flight: &'a [PeakInFlight],
    pub replicas: usize,
    pub barrier: bool,
    pub savings: SavingsChooser<'a>,
}

impl Splitter<'_> {
    /// Returns the best cuts found: the first layer of each stage, and then the number of layers.
    pub fn cuts(&self) -> Vec<usize> {
        let layers = self.context.layers();
        let stages = self.placement.len();
        let mut stride = layers.div_ceil(COARSE_CHOICES.max(2 * stages));
        // The embedding and the head are unlike the rest, and may each need a stage.
        let everywhere = (1..layers - 1).step_by(stride).chain([layers - 1]).collect();
        let mut cuts = self.best_among(vec![everywhere; stages - 1]);
        while stride > 1 {
            stride = stride.div_ceil(2);
            let around = |&cut: &usize| {
                let near = (0..=4).filter_map(|step| (cut + step * stride).checked_sub(2 * stride));
                near.filter(|layer| (1..layers).contains(layer)).collect()
            };
            cuts = self.best_among(cuts[1..stages].iter().map(around).collect());
        }
        if self.placement.len() > self.devices.len() { self.even_out(cuts) } else { cuts }
    }

    /// Finds the best cuts by dynamic programming, given the `choices` of layers for each cut between
    /// two stages, in order. Stages that share a device each get an equal part of its time and
    /// memory.
    fn best_among(&self, choices: Vec<Vec<usize>>) -> Vec<usize> {
        let context = self.context;
        let stages = self.placement.len();
        let layers = context.layers();
        let mut own_bytes = vec![ParameterBytes::default(); layers];
        for block in context.blocks.iter().filter(|block| !block.is_tied()) {
            own_bytes[block.layers[0]] = self.block_bytes(block, |_| true);
        }
        let tied: Vec<_> = context.blocks.iter().filter(|block| block.is_tied()).collect();

        let choices = [vec![vec![0]], choices, vec![vec![layers]]].concat();

        // `best[s][c]` is the least load with which `s` stages hold the layers before `choices[s][c]`,
        // and the choice at which the last of those stages then starts.
        let mut best: Vec<_> =
            choices.iter().map(|own| vec![(SplitLoad::WORST, 0); own.len()]).collect();
        best[0][0].0 = SplitLoad::default();
        for (stage, &position) in self.placement.iter().enumerate() {
            let device = &context.devices[self.devices[position]];
            let parts = self.placement.iter().filter(|&&other| other == position).count() as f64;
            let possible = stage + 1..=layers - (stages - 1 - stage);
            let ends = choices[stage + 1].iter().enumerate();
            for (end_choice, &end) in ends.filter(|(_, end)| possible.contains(end)) {
                let mut demand = [self.savings.empty_stage(end, self.in_flight[stage])];
                let mut untied = ParameterBytes::default();
                let starts = choices[stage].iter().enumerate().rev();
                for (start_choice, &start) in
                    starts.filter(|(_, start)| (stage..end).contains(start))
                {
                    while demand[0].layers.start > start {
                        context.spend_effort(2);
                        self.savings.grow(&mut demand[0], device);
                        untied = untied + own_bytes[demand[0].layers.start];
                    }
                    context.spend_effort(2);
                    let holds = |layer| (start..end).contains(&layer);
                    let shared = tied.iter().map(|block| self.block_bytes(block, holds));
                    demand[0].parameters = shared.fold(untied, Add::add);
                    let (_, own) =
                        self.savings.choose(DeviceStages { device, stages: &demand, parts });
                    // A longer stage only loads its device more.
                    if own > best[stage + 1][end_choice].0 {
                        break;
                    }
                    let whole = best[stage][start_choice].0.and(own);
                    if whole < best[stage + 1][end_choice].0 {
                        best[stage + 1][end_choice] = (whole, start_choice);
                    }
                }
            }
        }
        let mut cuts = vec![layers; stages + 1];
        let mut choice = 0;
        for stage in (0..stages).rev() {
            choice = best[stage + 1][choice].1;
            cuts[stage] = choices[stage][choice];
        }
        cuts
    }

    /// The memory that a block takes on a device that `holds` some layers. If the device has only
    /// some of the block's layers, the block has a second holder in this pipeline.
    fn block_bytes(&self, block: &ParameterBlock, holds: impl Fn(usize) -> bool) -> ParameterBytes {
        let holders = match block.layers.iter().filter(|&&layer| holds(layer)).count() {
            0 => return ParameterBytes::default(),
            count if count == block.layers.len() => self.replicas,
            _ => self.replicas + 1,
        };
        ParameterBytes {
            all: block.bytes(holders, self.barrier),
            state: block.owned_state_bytes(holders, self.barrier),
            embedding: if block.is_only_embedding(holds) { block.frozen_bytes } else { 0.0 },
        }
    }

    /// Moves layers from the most loaded device to others for as long as that helps.
    fn even_out(&self, mut cuts: Vec<usize>) -> Vec<usize> {
        let stages = self.placement.len();
        let total =
            |loads: &[SplitLoad]| loads.iter().copied().fold(SplitLoad::default(), SplitLoad::and);
        let mut loads = self.evaluate(&cuts).1;
        for _ in 0..self.context.layers().min(COARSE_CHOICES) {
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

    /// Returns the stages between `cuts`, each with the savings that its device needs, and the load
    /// on each device.
    pub fn evaluate(&self, cuts: &[usize]) -> (Vec<StagePlan>, Vec<SplitLoad>) {
        let context = self.context;
        context.spend_effort(2 * context.layers());
        let stage_of = |layer| cuts.partition_point(|&cut| cut <= layer) - 1;
        let position_of = |layer| self.placement[stage_of(layer)];
        let mut parameters = vec![ParameterBytes::default(); self.placement.len()];
        for block in &context.blocks {
            for (index, &layer) in block.layers.iter().enumerate() {
                let position = position_of(layer);
                if block.layers[..index].iter().all(|&earlier| position_of(earlier) != position) {
                    let own = &mut parameters[stage_of(layer)];
                    *own = *own + self.block_bytes(block, |layer| position_of(layer) == position);
                }
            }
        }
        let mut plans = vec![StagePlan::new(0..0, false); self.placement.len()];
        let device_load = |(position, &device): (usize, &usize)| {
            let device = &context.devices[device];
            let own =
                || (0..self.placement.len()).filter(|&stage| self.placement[stage] == position);
            let demand = |stage: usize| {
                let mut demand = self.savings.empty_stage(cuts[stage + 1], self.in_flight[stage]);
                for _ in cuts[stage]..cuts[stage + 1] {
                    self.savings.grow(&mut demand, device);
                }
                demand.parameters = parameters[stage];
                demand
            };
            let stages: Vec<_> = own().map(demand).collect();
            let (savings, load) =
                self.savings.choose(DeviceStages { device, stages: &stages, parts: 1.0 });
            for (stage, plan) in own().zip(self.savings.plans(&stages, savings)) {
                plans[stage] = plan;
            }
            load
        };
        let loads = self.devices.iter().enumerate().map(device_load).collect();
        (plans, loads)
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
