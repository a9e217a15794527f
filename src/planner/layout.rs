//! A plan while it is being made, and what follows from it: rings, memory and the costs of stages.

use super::activations::ActivationMemory;
use super::context::{DeviceModel, PlanningContext};
use super::grouping::Grouping;
use super::in_flight::PeakInFlight;
use super::offload::{OffloadedParameters, update_traffic};
use crate::schedule::{
    Action, ActionRows, Kind, Offload, PipelineCosts, Plan, ReplicaPlan, Schedule, StageCosts,
    StagePlan,
};

/// The memory that one worker takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryUse {
    pub device_bytes: f64,
    pub host_bytes: f64,
}

impl MemoryUse {
    pub fn host_spare_bytes(self, device: &DeviceModel) -> f64 {
        device.host_memory.spare_bytes(self.device_bytes, self.host_bytes)
    }
}

/// A plan without its schedules. A device is known by its index in the list that the planner was
/// offered.
#[derive(Clone, Debug, PartialEq)]
pub struct ProposedLayout {
    pub micro_batch_size: usize,
    pub barrier: bool,
    pub replicas: Vec<ProposedReplica>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ProposedReplica {
    pub examples: usize,
    pub devices: Vec<usize>,
    /// The kind of schedule. Here `Auto` stands for any kind with one stage on each device, or for
    /// the pinned file.
    pub kind: Kind,
    /// For each stage, the index of its device in `devices`.
    pub placement: Vec<usize>,
    pub stages: Vec<StagePlan>,
}

impl ProposedReplica {
    pub fn device_of(&self, stage: usize) -> usize {
        self.devices[self.placement[stage]]
    }

    pub fn stage_of(&self, layer: usize) -> usize {
        self.stages.partition_point(|stage| stage.layers.end <= layer)
    }

    pub fn microbatches(&self, micro_batch_size: usize) -> usize {
        self.examples.div_ceil(micro_batch_size)
    }
}

impl ProposedLayout {
    /// The devices in use, in the order of their ranks.
    pub fn devices(&self) -> impl Iterator<Item = usize> {
        self.replicas.iter().flat_map(|replica| replica.devices.iter().copied())
    }

    pub fn groups(&self) -> Grouping {
        self.replicas.iter().map(|replica| replica.devices.clone()).collect()
    }

    pub fn recomputed_layers(&self) -> usize {
        let stages = self.replicas.iter().flat_map(|replica| &replica.stages);
        stages.filter(|stage| stage.recompute).map(|stage| stage.layers.len()).sum()
    }

    pub fn offloads(&self) -> bool {
        let mut stages = self.replicas.iter().flat_map(|replica| &replica.stages);
        stages.any(|stage| stage.offload != Offload::default())
    }

    /// The examples in a replica's largest microbatch.
    pub fn largest_microbatch(&self, replica: &ProposedReplica) -> usize {
        self.micro_batch_size.min(replica.examples)
    }

    /// Returns the devices that hold each parameter block, which form its ring.
    pub fn rings(&self, context: &PlanningContext) -> Vec<Vec<usize>> {
        context.spend_effort(context.blocks.len() * self.replicas.len());
        let ring = |layers: &[usize]| {
            let mut ring = Vec::new();
            let mut positions = Vec::new();
            for replica in &self.replicas {
                positions
                    .extend(layers.iter().map(|&layer| replica.placement[replica.stage_of(layer)]));
                positions.sort_unstable();
                positions.dedup();
                ring.extend(positions.drain(..).map(|position| replica.devices[position]));
            }
            ring
        };
        context.blocks.iter().map(|block| ring(&block.layers)).collect()
    }

    /// Whether two devices of one pipeline hold the same trained parameter.
    pub fn splits_a_tied_parameter(&self, context: &PlanningContext, rings: &[Vec<usize>]) -> bool {
        let mut blocks = context.blocks.iter().zip(rings);
        blocks.any(|(block, ring)| block.trained_numbers > 0.0 && ring.len() > self.replicas.len())
    }

    /// For each device, the seconds of the update of the numbers that it owns.
    pub fn update_seconds(&self, context: &PlanningContext, rings: &[Vec<usize>]) -> Vec<f64> {
        let mut seconds = self.offloaded_state_seconds(context, rings);
        for (block, ring) in context.blocks.iter().zip(rings) {
            let owned = block.trained_numbers / ring.len() as f64;
            for &device in ring {
                seconds[device] += owned * context.devices[device].update_seconds;
            }
        }
        seconds
    }

    /// For each device, the bytes of optimizer state that it keeps in its host's memory.
    fn offloaded_state_bytes(&self, context: &PlanningContext, rings: &[Vec<usize>]) -> Vec<f64> {
        let mut offloads = vec![false; context.devices.len()];
        for replica in &self.replicas {
            for (index, stage) in replica.stages.iter().enumerate() {
                offloads[replica.device_of(index)] |= stage.offload.optimizer;
            }
        }
        let mut bytes = vec![0.0; context.devices.len()];
        for (block, ring) in context.blocks.iter().zip(rings) {
            for &holder in ring.iter().filter(|&&holder| offloads[holder]) {
                bytes[holder] += block.owned_state_bytes(ring.len(), self.barrier);
            }
        }
        bytes
    }

    /// For each device, the seconds that this state adds to an update.
    pub fn offloaded_state_seconds(
        &self,
        context: &PlanningContext,
        rings: &[Vec<usize>],
    ) -> Vec<f64> {
        let bytes = self.offloaded_state_bytes(context, rings).into_iter().zip(&context.devices);
        bytes
            .map(|(bytes, device)| update_traffic(bytes) * device.host_memory.byte_seconds)
            .collect()
    }

    /// For each device, the seconds that it spends on sending and receiving what it shares.
    pub fn exchange_seconds(context: &PlanningContext, rings: &[Vec<usize>]) -> Vec<f64> {
        let mut seconds = vec![0.0; context.devices.len()];
        for (block, ring) in context.blocks.iter().zip(rings).filter(|(_, ring)| ring.len() > 1) {
            for &device in ring {
                seconds[device] += block.trained_numbers * context.devices[device].exchange_seconds;
            }
        }
        seconds
    }

    /// For each device, the memory that no schedule changes: parameters, and room for a pass to run.
    pub fn fixed_bytes(&self, context: &PlanningContext, rings: &[Vec<usize>]) -> Vec<MemoryUse> {
        let mut reserves = vec![0.0_f64; context.devices.len()];
        let mut offloaded = vec![OffloadedParameters::default(); context.devices.len()];
        for (own, bytes) in offloaded.iter_mut().zip(self.offloaded_state_bytes(context, rings)) {
            own.add_state(bytes);
        }
        for replica in &self.replicas {
            let tokens = context.most_tokens(self.largest_microbatch(replica));
            for (index, stage) in replica.stages.iter().enumerate() {
                let device = replica.device_of(index);
                let reserve =
                    ActivationMemory::of_stage(context.workload, stage).reserve_bytes(tokens);
                reserves[device] = reserves[device].max(reserve);
                let holds = |layer| replica.device_of(replica.stage_of(layer)) == device;
                offloaded[device].add_frozen(
                    &context.frozen,
                    stage,
                    context.embedding_bytes(holds),
                );
            }
        }
        let without_parameters = |device: usize| MemoryUse {
            device_bytes: reserves[device] - offloaded[device].freed_bytes(&context.frozen),
            host_bytes: offloaded[device].host_bytes,
        };
        let mut uses: Vec<_> = (0..context.devices.len()).map(without_parameters).collect();
        for (block, ring) in context.blocks.iter().zip(rings) {
            for &holder in ring {
                uses[holder].device_bytes += block.bytes(ring.len(), self.barrier);
            }
        }
        uses
    }

    /// Describes a replica to the schedule generators, with the memory that `fixed_bytes` leaves.
    pub fn pipeline(
        &self,
        context: &PlanningContext,
        replica: &ProposedReplica,
        fixed_bytes: &[MemoryUse],
    ) -> PipelineCosts {
        let mut pipeline = self.pipeline_on_devices(context, replica, fixed_bytes);
        // The generators know one memory for each device. So inputs that take a share of the room
        // in the host's memory are said to take that share of the room on the device.
        let tokens = context.most_tokens(self.largest_microbatch(replica));
        for (index, stage) in
            replica.stages.iter().enumerate().filter(|(_, stage)| stage.offload.inputs)
        {
            let device = replica.device_of(index);
            let on_host = tokens * ActivationMemory::of_stage(context.workload, stage).host_bytes;
            let share =
                on_host / fixed_bytes[device].host_spare_bytes(&context.devices[device]).max(1.0);
            let room = pipeline.memory_limits[replica.placement[index]];
            if room.is_finite() {
                pipeline.stages[index].hold_after_forward(share * room.max(0.0));
            }
        }
        pipeline
    }

    /// The same, with only the memory that is really on the devices.
    fn pipeline_on_devices(
        &self,
        context: &PlanningContext,
        replica: &ProposedReplica,
        fixed_bytes: &[MemoryUse],
    ) -> PipelineCosts {
        context.spend_effort(3 * context.layers());
        let size = self.largest_microbatch(replica);
        let crossing = |from, to| {
            context.delay_seconds(from, to)
                + context.sending_seconds(from, to, context.cut_bytes(from, to, size))
        };
        let costs = |(index, stage): (usize, &StagePlan)| {
            let device = replica.device_of(index);
            let next = replica.device_of((index + 1).min(replica.stages.len() - 1));
            let activations = ActivationMemory::of_stage(context.workload, stage);
            StageCosts::new(
                replica.placement[index],
                context.passes(device, stage, stage.layers.clone()).map(|pass| pass.of(size)),
                [activations.forward_bytes, activations.weight_bytes]
                    .map(|bytes| bytes * context.most_tokens(size)),
                crossing(device, next).midpoint(crossing(next, device)),
            )
        };
        let room =
            |&device: &usize| context.devices[device].memory - fixed_bytes[device].device_bytes;
        PipelineCosts {
            stages: replica.stages.iter().enumerate().map(costs).collect(),
            memory_limits: replica.devices.iter().map(room).collect(),
            microbatches: replica.microbatches(self.micro_batch_size).max(1),
            barrier: self.barrier,
        }
    }
}

/// A replica's schedule before it is validated, with the name of its kind or file.
#[derive(Clone, Debug)]
pub struct NamedRows {
    pub name: String,
    pub rows: ActionRows,
}

impl NamedRows {
    /// The rows without the actions of microbatches beyond the first `microbatches`.
    pub fn rows_for(&self, microbatches: usize) -> ActionRows {
        let runs = |action: &Action| action.microbatch.0 < microbatches;
        self.rows.iter().map(|row| row.iter().copied().filter(runs).collect()).collect()
    }
}

/// A layout with its schedules, which is all that a plan holds.
#[derive(Clone, Debug)]
pub struct ScheduledLayout {
    pub layout: ProposedLayout,
    /// The schedule of each replica.
    pub schedules: Vec<NamedRows>,
}

impl ScheduledLayout {
    pub fn from_plan(plan: &Plan) -> Self {
        let replica = |replica: &ReplicaPlan| ProposedReplica {
            examples: replica.examples,
            devices: replica.ranks.iter().map(|&rank| plan.devices[rank]).collect(),
            kind: Kind::Auto,
            placement: replica.schedule.placement().to_vec(),
            stages: replica.stages.clone(),
        };
        let schedule = |replica: &ReplicaPlan| NamedRows {
            name: replica.kind.clone(),
            rows: replica.schedule.rows().to_vec(),
        };
        let Plan { micro_batch_size, barrier, ref replicas, .. } = *plan;
        let schedules = replicas.iter().map(schedule).collect();
        let replicas = replicas.iter().map(replica).collect();
        Self { layout: ProposedLayout { micro_batch_size, barrier, replicas }, schedules }
    }

    pub fn into_plan(self) -> Plan {
        let devices = self.layout.devices().collect();
        let mut ranks = 0..;
        let ProposedLayout { micro_batch_size, barrier, replicas } = self.layout;
        let replica = |(replica, schedule): (ProposedReplica, NamedRows)| ReplicaPlan {
            examples: replica.examples,
            ranks: ranks.by_ref().take(replica.devices.len()).collect(),
            stages: replica.stages,
            kind: schedule.name,
            schedule: Schedule::new(schedule.rows).expect("generated schedules are valid"),
        };
        let replicas = replicas.into_iter().zip(self.schedules).map(replica).collect();
        Plan { devices, micro_batch_size, barrier, replicas, f16_cuts: Default::default() }
    }

    /// For each device, the most memory that it holds at any time.
    pub fn peak_bytes(&self, context: &PlanningContext) -> Vec<MemoryUse> {
        let layout = &self.layout;
        let mut uses = layout.fixed_bytes(context, &layout.rings(context));
        for (replica, schedule) in layout.replicas.iter().zip(&self.schedules) {
            let pipeline = layout.pipeline_on_devices(context, replica, &uses);
            let rows = schedule.rows_for(pipeline.microbatches);
            for (&device, row) in replica.devices.iter().zip(&rows) {
                uses[device].device_bytes += pipeline.peak_memory(row);
            }
            if replica.stages.iter().any(|stage| stage.offload.inputs) {
                let tokens = context.most_tokens(layout.largest_microbatch(replica));
                let in_flight = PeakInFlight::along(&rows, replica.stages.len(), usize::MAX);
                for (index, stage) in replica.stages.iter().enumerate() {
                    let each =
                        tokens * ActivationMemory::of_stage(context.workload, stage).host_bytes;
                    uses[replica.device_of(index)].host_bytes +=
                        in_flight[index].window() as f64 * each;
                }
            }
        }
        uses
    }
}
