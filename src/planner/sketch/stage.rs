//! The time and the memory of any run of layers on any device, in a time that does not depend on
//! its length.

use std::ops::Range;

use crate::planner::Pins;
use crate::planner::activations::{ActivationMemory, ActivationMode};
use crate::planner::context::{LinearTime, PlanningContext};
use crate::planner::offload::update_traffic;
use crate::planner::parameters::ParameterBlock;
use crate::planner::savings::allowed_modes;

/// The room that a stage's passes need to run is taken to be that of its last few layers.
const RESERVING_LAYERS: usize = 3;

/// A trip of a whole number of periods may exceed them by this factor.
pub const ROUNDING: f64 = 1.0 + 1e-9;

/// What the rest of a layout asks of one pipeline.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Conditions {
    /// The examples in a microbatch.
    pub size: usize,
    /// About how many microbatches the pipeline gets.
    pub microbatches: f64,
    pub replicas: usize,
}

/// A stage, and where it stands in its pipeline.
pub struct StageSite {
    pub device: usize,
    pub layers: Range<usize>,
    /// The time from the end of an F until its gradient is back.
    pub after: f64,
    /// The same in a full pipeline, in which passes also wait for their devices.
    pub steady_after: f64,
    /// The microbatches that a pinned schedule keeps on the stage in any case.
    pub least_window: f64,
}

/// A stage with the savings that it needs. Times are those of one microbatch.
#[derive(Clone, Copy, Debug)]
pub struct SketchedStage {
    pub forward: f64,
    /// The backward work that the stage before waits for.
    pub backward: f64,
    /// The backward work that can wait.
    pub deferred: f64,
    /// The time from the start of an F until the stage has passed its gradient on.
    pub trip: f64,
    /// The same in a full pipeline that takes a microbatch in each period.
    pub steady_trip: f64,
    /// The microbatches that it has memory for.
    pub room: f64,
    /// The time of the update, and of the copies of what other replicas share, in each step.
    pub update: f64,
    pub exchange: f64,
    pub recomputes: bool,
    pub offloads: bool,
}

impl SketchedStage {
    pub fn busy(&self) -> f64 {
        self.forward + self.backward + self.deferred
    }

    /// The least time between two microbatches. By Little's law, only as many as there is room for
    /// get through in each trip.
    pub fn period(&self, microbatches: f64) -> f64 {
        let turnover = if self.room < microbatches { self.steady_trip / self.room } else { 0.0 };
        self.busy().max(turnover)
    }
}

/// Sums over some parameter blocks.
#[derive(Clone, Copy, Default)]
struct ParameterSums {
    copy_bytes: f64,
    state_bytes: f64,
    trained_numbers: f64,
    synced_bytes: f64,
}

impl ParameterSums {
    /// Returns these sums plus `times` the others.
    fn plus(self, times: f64, other: Self) -> Self {
        Self {
            copy_bytes: self.copy_bytes + times * other.copy_bytes,
            state_bytes: self.state_bytes + times * other.state_bytes,
            trained_numbers: self.trained_numbers + times * other.trained_numbers,
            synced_bytes: self.synced_bytes + times * other.synced_bytes,
        }
    }
}

/// The activations of every run of layers in one mode.
struct ModeTable {
    mode: ActivationMode,
    /// The bytes for each token that all layers before each keep on the device.
    kept_before: Vec<f64>,
    /// For each layer, the memory of it alone, and of the few layers that end with it.
    ending_with: Vec<[ActivationMemory; 2]>,
}

impl ModeTable {
    fn new(context: &PlanningContext, mode: ActivationMode) -> Self {
        let ending_with = (1..=context.layers()).map(|end| {
            [1, RESERVING_LAYERS].map(|count| {
                ActivationMemory::of(context.workload, end.saturating_sub(count)..end, mode)
            })
        });
        let ending_with: Vec<_> = ending_with.collect();
        let kept = ending_with.iter().map(|[alone, _]| alone.forward_bytes);
        Self { mode, kept_before: running_sums(kept, |sum, own| sum + own), ending_with }
    }
}

/// The sum of all items before each, and last the sum of all.
fn running_sums<T: Copy + Default>(
    items: impl Iterator<Item = T>,
    add: impl Fn(T, T) -> T,
) -> Vec<T> {
    let mut sums = vec![T::default()];
    for item in items {
        sums.push(add(sums[sums.len() - 1], item));
    }
    sums
}

/// Running sums over the layers, from which a stage's figures are differences.
pub struct StageTables<'a> {
    pub context: &'a PlanningContext<'a>,
    offload: Option<bool>,
    /// For each device, the times of F, I and W of all layers before each.
    passes_before: Vec<Vec<[LinearTime; 3]>>,
    untied_before: Vec<ParameterSums>,
    tied: Vec<(&'a ParameterBlock, ParameterSums)>,
    /// The modes for microbatches that are shorter than a piece, and for longer ones.
    modes: [Vec<ModeTable>; 2],
}

impl<'a> StageTables<'a> {
    pub fn new(context: &'a PlanningContext<'a>, pins: &Pins) -> Self {
        let sums = |block: &ParameterBlock| ParameterSums {
            copy_bytes: block.copy_bytes,
            state_bytes: block.state_bytes(pins.barrier.unwrap_or(true)),
            trained_numbers: block.trained_numbers,
            synced_bytes: context.reduced_bytes(block) + block.gathered_bytes,
        };
        let mut untied = vec![ParameterSums::default(); context.layers()];
        for block in context.blocks.iter().filter(|block| !block.is_tied()) {
            untied[block.layers[0]] = sums(block);
        }
        let tied = context.blocks.iter().filter(|block| block.is_tied());
        let passes_before = context.devices.iter().map(|device| {
            running_sums(device.passes.iter().copied(), |sum, own| {
                [0, 1, 2].map(|pass| sum[pass] + own[pass])
            })
        });
        // Pieces take no more time than plain recomputation, and less memory.
        let modes = [false, true].map(|is_long| {
            let modes = allowed_modes(pins, is_long).into_iter();
            let useful = modes.filter(|mode| !mode.recompute || mode.in_pieces == is_long);
            useful.map(|mode| ModeTable::new(context, mode)).collect()
        });
        Self {
            context,
            offload: pins.offload,
            passes_before: passes_before.collect(),
            untied_before: running_sums(untied.into_iter(), |sum, own| sum.plus(1.0, own)),
            tied: tied.map(|block| (block, sums(block))).collect(),
            modes,
        }
    }

    /// The times of F, I and W of a stage that saves no memory.
    pub fn passes(&self, device: usize, layers: &Range<usize>, size: usize) -> [f64; 3] {
        let before = &self.passes_before[device];
        let [start, end] = [&before[layers.start], &before[layers.end]];
        // A difference of sums may round to nothing.
        [0, 1, 2].map(|pass| (end[pass].of(size) - start[pass].of(size)).max(1e-15))
    }

    /// The bytes of gradients and weights that the holders of some layers' untied parameters sync.
    pub fn synced_bytes(&self, layers: Range<usize>) -> f64 {
        self.untied_before[layers.end].synced_bytes - self.untied_before[layers.start].synced_bytes
    }

    /// Each tied block's layers, and the bytes that its holders sync.
    pub fn tied(&self) -> impl Iterator<Item = (&[usize], f64)> {
        self.tied.iter().map(|(block, sums)| (&block.layers[..], sums.synced_bytes))
    }

    /// The parameters that a stage holds, with only its own share of their state and numbers.
    fn parameters(&self, layers: &Range<usize>, replicas: usize) -> ParameterSums {
        let shared = |sums: ParameterSums, holders: usize| ParameterSums {
            state_bytes: sums.state_bytes / holders as f64,
            trained_numbers: sums.trained_numbers / holders as f64,
            ..sums
        };
        let untied = self.untied_before[layers.end].plus(-1.0, self.untied_before[layers.start]);
        self.tied.iter().fold(shared(untied, replicas), |all, &(block, sums)| {
            match block.layers.iter().filter(|layer| layers.contains(layer)).count() {
                0 => all,
                held if held == block.layers.len() => all.plus(1.0, shared(sums, replicas)),
                _ => all.plus(1.0, shared(sums, 2 * replicas)),
            }
        })
    }

    /// Returns the stage with the first savings that let it take a microbatch every `period`, or
    /// else with those that come closest. Returns `None` if it cannot fit.
    ///
    /// Savings come in the order of `savings`, which makes the exact choice for a layout.
    pub fn stage(
        &self,
        site: &StageSite,
        period: f64,
        conditions: Conditions,
    ) -> Option<SketchedStage> {
        let context = self.context;
        let Conditions { size, microbatches, replicas } = conditions;
        context.spend_effort(4);
        let need = StageNeed {
            tables: self,
            site,
            conditions,
            period,
            passes: self.passes(site.device, &site.layers, size),
            parameters: self.parameters(&site.layers, replicas),
        };
        let is_long = context.most_tokens(size) > context.workload.piece_tokens as f64;
        let modes = &self.modes[usize::from(is_long)];
        let mut best: Option<SketchedStage> = None;
        // Keeps the best stage so far, and returns whether no further savings could help.
        let mut suffices = |stage: SketchedStage| {
            let own = stage.period(microbatches);
            if stage.room < site.least_window {
                return false;
            }
            if best.is_none_or(|best| own < best.period(microbatches)) {
                best = Some(stage);
            }
            own <= ROUNDING * if stage.offloads { period } else { period.max(stage.busy()) }
        };

        let mut resident_room = 0.0_f64;
        if self.offload != Some(true) {
            for table in modes.iter().filter(|table| !table.mode.offloads_inputs) {
                let stage = need.resident(table);
                if suffices(stage) {
                    return best;
                }
                resident_room = resident_room.max(stage.room);
            }
        }
        let may_offload = context.devices[site.device].host_memory.bytes > 0;
        if self.offload == Some(true) || self.offload.is_none() && may_offload {
            context.spend_effort(6);
            for table in modes {
                let stage = need.offloading(table);
                if stage.filter(|stage| stage.room > resident_room).is_some_and(&mut suffices) {
                    break;
                }
            }
        }
        best
    }
}

/// What a stage asks of its device before anything is saved.
struct StageNeed<'a> {
    tables: &'a StageTables<'a>,
    site: &'a StageSite,
    conditions: Conditions,
    period: f64,
    passes: [f64; 3],
    parameters: ParameterSums,
}

impl StageNeed<'_> {
    /// The bytes that the stage takes in any case, and those of each microbatch in flight.
    fn bytes(&self, table: &ModeTable) -> (f64, f64) {
        let layers = &self.site.layers;
        let tokens = self.tables.context.most_tokens(self.conditions.size);
        let last = &table.ending_with[layers.end - 1][usize::from(layers.len() > 1)];
        let parameters = self.parameters.copy_bytes + self.parameters.state_bytes;
        let kept = table.kept_before[layers.end] - table.kept_before[layers.start];
        (parameters + last.reserve_bytes(tokens), (tokens * kept).max(1e-3))
    }

    /// The steady trip of a stage whose F and backward pass take `own`. It runs an F in every period,
    /// so a gradient that comes back too late to be done before the next F waits until after it.
    fn steady_trip(&self, own: f64) -> f64 {
        let after = self.site.steady_after;
        let period = self.period.max(own);
        let left = ((after / period).floor() + 1.0) * period - after;
        after + own + if left < own { left } else { 0.0 }
    }

    /// The stage with everything on its device.
    fn resident(&self, table: &ModeTable) -> SketchedStage {
        let device = &self.tables.context.devices[self.site.device];
        let [forward, input, weight] = self.passes;
        let recomputes = table.mode.recompute;
        // A stage that recomputes seldom has room for what a deferred W keeps.
        let (backward, deferred) =
            if recomputes { (forward + input + weight, 0.0) } else { (input, weight) };
        let (fixed_bytes, microbatch_bytes) = self.bytes(table);
        let replicas = self.conditions.replicas as f64;
        let shared = if replicas > 1.0 { replicas * self.parameters.trained_numbers } else { 0.0 };
        SketchedStage {
            forward,
            backward,
            deferred,
            trip: forward + self.site.after + backward,
            steady_trip: self.steady_trip(forward + backward),
            room: ((device.memory - fixed_bytes) / microbatch_bytes).floor(),
            update: self.parameters.trained_numbers * device.update_seconds,
            exchange: shared * device.exchange_seconds,
            recomputes,
            offloads: false,
        }
    }

    /// The stage with as much in its host's memory as keeps up with `period`, if the host has room.
    fn offloading(&self, table: &ModeTable) -> Option<SketchedStage> {
        let context = self.tables.context;
        let layers = &self.site.layers;
        let device = &context.devices[self.site.device];
        let resident = self.resident(table);
        let (fixed_bytes, microbatch_bytes) = self.bytes(table);
        let window = (resident.steady_trip / self.period.max(resident.busy())).ceil();
        let window = window.min(self.conditions.microbatches.ceil()).max(self.site.least_window);
        let mut excess = match self.tables.offload {
            Some(true) => f64::INFINITY,
            _ => fixed_bytes + window * microbatch_bytes - device.memory,
        };
        let mut take = |bytes: f64| {
            let taken = if excess > 0.0 { bytes } else { 0.0 };
            excess -= taken;
            taken
        };
        let embedding = take(context.embedding_bytes(|layer| layers.contains(&layer)));
        let state = take(self.parameters.state_bytes);
        let buffers = context.frozen.buffer_bytes(layers.len());
        let saved = excess.min(context.frozen.bytes(layers.clone()) - buffers).max(0.0);
        let fetched = if saved > 0.0 { saved + buffers } else { 0.0 };

        let on_device = fixed_bytes - embedding - state - saved;
        let inputs = if table.mode.offloads_inputs { layers.end - layers.start.max(1) } else { 0 };
        let token_bytes = inputs as f64 * context.workload.boundary_bytes as f64;
        let host_spare = device
            .host_memory
            .spare_bytes(on_device + window * microbatch_bytes, embedding + state + fetched);
        let host_bytes = context.most_tokens(self.conditions.size) * token_bytes;
        let host_room = if inputs > 0 { host_spare / host_bytes } else { f64::INFINITY };
        // The byte allows for the rounding of sums that were made to meet the limit exactly.
        let room = ((device.memory + 1.0 - on_device) / microbatch_bytes).min(host_room);

        let byte_seconds = device.host_memory.byte_seconds;
        let tokens = self.conditions.size as f64 * context.mean_tokens;
        let copies = (fetched + tokens * token_bytes) * byte_seconds;
        (host_spare >= 0.0).then(|| SketchedStage {
            forward: resident.forward + copies,
            backward: resident.backward + copies,
            trip: resident.trip + 2.0 * copies,
            // The copies do not count against the window that was chosen without them.
            steady_trip: resident.steady_trip,
            room: room.floor(),
            update: resident.update + update_traffic(state) * byte_seconds,
            offloads: true,
            ..resident
        })
    }
}
