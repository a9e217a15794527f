//! A plan while it is being made, and what follows from it: rings, memory and stage costs.

use super::groups::Groups;
use super::job::Job;
use super::span::Span;
use crate::schedule::costs::{Pipeline, StageCosts};
use crate::schedule::{Action, Kind, Plan, ReplicaPlan, Rows, Schedule, StagePlan};

/// Devices go by their place in the list that the planner was offered.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub micro_batch_size: usize,
    pub barrier: bool,
    pub replicas: Vec<Replica>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Replica {
    pub examples: usize,
    pub devices: Vec<usize>,
    /// `Auto` is any kind with one stage on each device, or else the pinned file.
    pub kind: Kind,
    /// For each stage, its place in `devices`.
    pub placement: Vec<usize>,
    pub stages: Vec<StagePlan>,
}

impl Replica {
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

impl Layout {
    /// In the order of their ranks.
    pub fn devices(&self) -> impl Iterator<Item = usize> {
        self.replicas.iter().flat_map(|replica| replica.devices.iter().copied())
    }

    pub fn groups(&self) -> Groups {
        self.replicas.iter().map(|replica| replica.devices.clone()).collect()
    }

    pub fn recomputed_layers(&self) -> usize {
        let stages = self.replicas.iter().flat_map(|replica| &replica.stages);
        stages.filter(|stage| stage.recompute).map(|stage| stage.layers.len()).sum()
    }

    /// The examples in a replica's largest microbatch.
    pub fn size(&self, replica: &Replica) -> usize {
        self.micro_batch_size.min(replica.examples)
    }

    /// For each block, the devices that hold it.
    pub fn rings(&self, job: &Job) -> Vec<Vec<usize>> {
        job.spend(job.blocks.len() * self.replicas.len());
        let ring = |layers: &[usize]| {
            let (mut ring, mut places) = (Vec::new(), Vec::new());
            for replica in &self.replicas {
                places
                    .extend(layers.iter().map(|&layer| replica.placement[replica.stage_of(layer)]));
                places.sort_unstable();
                places.dedup();
                ring.extend(places.drain(..).map(|place| replica.devices[place]));
            }
            ring
        };
        job.blocks.iter().map(|block| ring(&block.layers)).collect()
    }

    /// Whether two devices of one pipeline hold the same trained parameter.
    pub fn splits_a_tie(&self, job: &Job, rings: &[Vec<usize>]) -> bool {
        let mut blocks = job.blocks.iter().zip(rings);
        blocks.any(|(block, ring)| block.trained_numbers > 0.0 && ring.len() > self.replicas.len())
    }

    /// For each device, the seconds of the update of the numbers that it owns.
    pub fn update_seconds(job: &Job, rings: &[Vec<usize>]) -> Vec<f64> {
        let mut seconds = vec![0.0; job.devices.len()];
        for (block, ring) in job.blocks.iter().zip(rings) {
            let owned = block.trained_numbers / ring.len() as f64;
            ring.iter().for_each(|&own| seconds[own] += owned * job.devices[own].update_seconds);
        }
        seconds
    }

    /// For each device, the seconds that it spends on sending and receiving what it shares.
    pub fn exchange_seconds(job: &Job, rings: &[Vec<usize>]) -> Vec<f64> {
        let mut seconds = vec![0.0; job.devices.len()];
        for (block, ring) in job.blocks.iter().zip(rings).filter(|(_, ring)| ring.len() > 1) {
            for &own in ring {
                seconds[own] += block.trained_numbers * job.devices[own].exchange_seconds;
            }
        }
        seconds
    }

    /// For each device, the memory that no schedule changes: parameters, and room for a pass to run.
    pub fn standing_bytes(&self, job: &Job, rings: &[Vec<usize>]) -> Vec<f64> {
        let mut bytes = vec![0.0_f64; job.devices.len()];
        for replica in &self.replicas {
            for (index, stage) in replica.stages.iter().enumerate() {
                let span = Span::of(job.workload, stage.layers.clone(), stage.recompute);
                let reserve = &mut bytes[replica.device_of(index)];
                *reserve = reserve.max(span.reserve_bytes(job.most_tokens(self.size(replica))));
            }
        }
        for (block, ring) in job.blocks.iter().zip(rings) {
            ring.iter().for_each(|&holder| bytes[holder] += block.bytes(ring.len(), self.barrier));
        }
        bytes
    }

    /// A replica as the schedule generators see it, with the memory that `standing_bytes` leaves.
    pub fn pipeline(&self, job: &Job, replica: &Replica, standing_bytes: &[f64]) -> Pipeline {
        job.spend(3 * job.layers());
        let size = self.size(replica);
        let crossing = |from, to| {
            job.delay_seconds(from, to) + job.sending_seconds(from, to, job.parcel_bytes(size))
        };
        let costs = |(index, stage): (usize, &StagePlan)| {
            let own = replica.device_of(index);
            let next = replica.device_of((index + 1).min(replica.stages.len() - 1));
            let span = Span::of(job.workload, stage.layers.clone(), stage.recompute);
            StageCosts::new(
                replica.placement[index],
                job.passes(own, stage.layers.clone(), stage.recompute).map(|pass| pass.of(size)),
                [span.forward_bytes, span.weight_bytes].map(|bytes| bytes * job.most_tokens(size)),
                crossing(own, next).midpoint(crossing(next, own)),
            )
        };
        let room = |&device: &usize| job.devices[device].memory - standing_bytes[device];
        Pipeline {
            stages: replica.stages.iter().enumerate().map(costs).collect(),
            memory_limits: replica.devices.iter().map(room).collect(),
            microbatches: replica.microbatches(self.micro_batch_size).max(1),
            barrier: self.barrier,
        }
    }
}

/// A replica's schedule.
#[derive(Clone, Debug)]
pub struct Order {
    pub name: String,
    pub rows: Rows,
}

impl Order {
    /// What really runs when there are only so many microbatches.
    pub fn rows_for(&self, microbatches: usize) -> Rows {
        let runs = |action: &Action| action.microbatch.0 < microbatches;
        self.rows.iter().map(|row| row.iter().copied().filter(runs).collect()).collect()
    }
}

#[derive(Clone, Debug)]
pub struct Scheduled {
    pub layout: Layout,
    /// For each replica.
    pub orders: Vec<Order>,
}

impl Scheduled {
    pub fn from_plan(plan: &Plan) -> Self {
        let replica = |replica: &ReplicaPlan| Replica {
            examples: replica.examples,
            devices: replica.ranks.iter().map(|&rank| plan.devices[rank]).collect(),
            kind: Kind::Auto,
            placement: replica.schedule.placement.clone(),
            stages: replica.stages.clone(),
        };
        let order = |replica: &ReplicaPlan| Order {
            name: replica.kind.clone(),
            rows: replica.schedule.rows.clone(),
        };
        let Plan { micro_batch_size, barrier, ref replicas, .. } = *plan;
        let orders = replicas.iter().map(order).collect();
        let replicas = replicas.iter().map(replica).collect();
        Self { layout: Layout { micro_batch_size, barrier, replicas }, orders }
    }

    pub fn into_plan(self) -> Plan {
        let (devices, mut ranks) = (self.layout.devices().collect(), 0..);
        let Layout { micro_batch_size, barrier, replicas } = self.layout;
        let replica = |(replica, order): (Replica, Order)| ReplicaPlan {
            examples: replica.examples,
            ranks: ranks.by_ref().take(replica.devices.len()).collect(),
            stages: replica.stages,
            kind: order.name,
            schedule: Schedule::new(order.rows).expect("generated schedules are valid"),
        };
        let replicas = replicas.into_iter().zip(self.orders).map(replica).collect();
        Plan { devices, micro_batch_size, barrier, replicas }
    }

    /// For each device, the most that it holds at any time.
    pub fn peak_bytes(&self, job: &Job) -> Vec<f64> {
        let layout = &self.layout;
        let mut bytes = layout.standing_bytes(job, &layout.rings(job));
        for (replica, order) in layout.replicas.iter().zip(&self.orders) {
            let pipeline = layout.pipeline(job, replica, &bytes);
            for (&device, row) in replica.devices.iter().zip(order.rows_for(pipeline.microbatches))
            {
                bytes[device] += pipeline.peak_memory(&row);
            }
        }
        bytes
    }
}
