//! A plan on open devices.

use std::fmt;
use std::sync::Arc;

use crate::cluster::{Device, Peer};
use crate::config::{CutDtype, Settings};
use crate::gpu::Dtype;
use crate::kernels::{KernelMode, Tuning};
use crate::model::{Layer, Model};
use crate::optim::{Bucket, make_buckets};
use crate::planner::Forecast;
use crate::schedule::{Plan, ReplicaPlan, Schedule, StagePlan};

/// All that decides a run's bits besides its settings and data.
#[derive(Clone)]
pub struct Layout {
    pub plan: Plan,
    /// The device of each rank.
    pub devices: Vec<Device>,
    pub operands: Dtype,
    /// The setting that its devices were tuned under.
    pub kernels: KernelMode,
    pub bucket_size: u64,
    /// None for a stored plan, which is taken as it is.
    pub(super) forecast: Option<Forecast>,
}

impl Layout {
    /// For benchmarks and tests: a replica for each of `shares`, which count examples, with stages
    /// of nearly equal length, and all on one device.
    pub fn even(
        device: &Arc<Tuning>,
        layers: usize,
        schedule: &Schedule,
        shares: &[usize],
        settings: &Settings,
    ) -> Self {
        let pp = schedule.devices();
        let stages = schedule.stages();
        let cut = |stage: usize| stage * layers / stages;
        let recompute = settings.recompute.pinned() == Some(true);
        let replica = |(index, &examples): (usize, &usize)| ReplicaPlan {
            examples,
            ranks: (index * pp..(index + 1) * pp).collect(),
            stages: (0..stages)
                .map(|stage| StagePlan::new(cut(stage)..cut(stage + 1), recompute))
                .collect(),
            kind: "given".into(),
            schedule: schedule.clone(),
        };
        let mut plan = Plan {
            devices: (0..pp * shares.len()).collect(),
            micro_batch_size: settings.micro_batch_size.unwrap_or(1),
            barrier: settings.optimizer_barrier.pinned().unwrap_or(true),
            replicas: shares.iter().enumerate().map(replica).collect(),
            f16_cuts: Default::default(),
        };
        if settings.cut_dtype == CutDtype::F16 {
            plan.f16_cuts = plan.cuts();
        }
        Self::on_one_device(device, plan, settings)
    }

    /// For benchmarks and tests: `plan`, with all its ranks on one device.
    pub fn on_one_device(device: &Arc<Tuning>, plan: Plan, settings: &Settings) -> Self {
        Self {
            devices: vec![device.clone().into(); plan.devices.len()],
            operands: device.operands(),
            kernels: settings.kernels,
            plan,
            bucket_size: settings.bucket_size,
            forecast: None,
        }
    }

    /// The time of a step as the planner predicts it, or 0 for a stored plan.
    pub(super) fn step_seconds(&self) -> f64 {
        self.forecast.as_ref().map_or(0.0, |forecast| forecast.step_seconds)
    }

    /// The other hosts that it uses.
    pub fn peers(&self) -> Vec<Arc<Peer>> {
        let mut peers: Vec<_> = self.devices.iter().filter_map(Device::peer).cloned().collect();
        peers.sort_by_key(|peer| peer.id);
        peers.dedup_by_key(|peer| peer.id);
        peers
    }

    /// The groups of trained parameters whose gradients are reduced together.
    pub fn buckets(&self, model: &Model) -> Vec<Bucket> {
        let trained = |layer: &Layer| model.trained(layer.parameters.iter().copied());
        let trained: Vec<_> = model.layers.iter().map(trained).collect();
        let holders = trained.iter().enumerate().map(|(at, own)| (&own[..], self.plan.holders(at)));
        let stored_len = |parameter| model.spec(parameter).stored_len();
        make_buckets(&holders.collect::<Vec<_>>(), stored_len, (self.bucket_size / 4) as usize)
    }

    /// Each rank in words, with its device and its layers.
    pub fn worker_names(&self, model: &Model) -> Vec<String> {
        let name = |(rank, device): (usize, &Device)| {
            let replica = self.plan.position_of(rank).0;
            let layers = self.plan.replicas[replica.0].layers_of(rank).count();
            let of = model.layers.len();
            format!("worker {rank}: replica {replica}, {layers} of {of} layers, on {device}")
        };
        self.devices.iter().enumerate().map(name).collect()
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Plan { replicas, micro_batch_size, .. } = &self.plan;
        let precision = self.operands.name();
        let pp = replicas.iter().map(|replica| replica.ranks.len()).max().unwrap_or(0);
        let dp = replicas.len();
        let kind = &replicas[0].kind;
        write!(f, "pp {pp} × dp {dp}, {kind}, microbatches of {micro_batch_size}, {precision}")?;
        match self.plan.f16_cuts.len() {
            0 => Ok(()),
            count => write!(f, ", {count} of {} cuts in f16", self.plan.cuts().len()),
        }
    }
}
