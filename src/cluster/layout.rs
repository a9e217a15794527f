//! From settings to a plan on open devices.

use std::fmt;
use std::sync::Arc;

use super::device::Device;
use super::hosts::{Hosts, Offer, Peer};
use super::problem::{Brief, Lengths, Seat};
use super::{Settings, host_memory, precision};
use crate::error::Result;
use crate::gpu::Dtype;
use crate::kernels::{KernelMode, Tuning};
use crate::model::Model;
use crate::optim::{Bucket, make_buckets};
use crate::planner::{Forecast, Pins};
use crate::schedule::{self, Plan, ReplicaPlan, Schedule, StagePlan};

/// All that decides a run's bits besides its settings and data.
pub struct Layout {
    pub plan: Plan,
    /// For each rank.
    pub devices: Vec<Device>,
    pub operands: Dtype,
    /// What its devices were tuned under.
    pub kernels: KernelMode,
    pub bucket_size: u64,
    /// None for a stored plan, which is taken as it is.
    pub(super) forecast: Option<Forecast>,
}

impl Layout {
    /// On this host alone, for a job that saves no checkpoints.
    pub fn choose(model: &Model, settings: &Settings, lengths: Lengths) -> Result<Self> {
        let hosts =
            &mut Hosts::new(Offer::own(&settings.devices, &settings.memory)?, settings, None);
        let brief = Brief { model, settings, lengths, operands: Dtype::F32, saves: false };
        let operands = precision::choose(hosts, &brief, None, false)?;
        Self::first(hosts, &Brief { operands, ..brief })
    }

    /// As the settings pin it.
    pub(super) fn first(hosts: &mut Hosts, brief: &Brief) -> Result<Self> {
        match &brief.settings.plan {
            Some(file) => Self::read(file, hosts, brief),
            None => Self::plan(hosts, brief, &brief.settings.pins()?),
        }
    }

    pub(super) fn plan(hosts: &mut Hosts, brief: &Brief, pins: &Pins) -> Result<Self> {
        // What cannot work is refused before anything here is tuned, measured or allocated.
        crate::planner::check_feasible(&brief.workload(&[]), &hosts.memory(), pins)?;
        hosts.survey(&brief.survey())?;
        let mut seats = hosts.seats(brief.operands)?;
        loop {
            let (workload, hardware) = brief.problem(&seats)?;
            let (plan, mut forecast) = crate::planner::plan(&workload, &hardware, pins)?;
            let devices = plan.devices.iter().map(|&seat| seats[seat].device.clone()).collect();
            let (operands, bucket_size) = (brief.operands, brief.settings.bucket_size);
            let kernels = brief.settings.kernels;
            let layout = Self { plan, devices, operands, kernels, bucket_size, forecast: None };
            if !brief.saves || host_memory::fits(&layout, brief, &mut forecast, &mut seats)? {
                return Ok(Self { forecast: Some(forecast), ..layout });
            }
        }
    }

    /// Replicas that are alike, with stages of nearly equal length, all on one device.
    pub fn even(
        device: &Arc<Tuning>,
        layers: usize,
        schedule: &Schedule,
        shares: &[usize],
        settings: &Settings,
    ) -> Self {
        let (pp, stages) = (schedule.devices(), schedule.stages());
        let cut = |stage: usize| stage * layers / stages;
        let recompute = settings.recompute.pinned() == Some(true);
        let replica = |(index, &examples): (usize, &usize)| ReplicaPlan {
            examples,
            ranks: (index * pp..(index + 1) * pp).collect(),
            stages: (0..stages)
                .map(|stage| StagePlan { layers: cut(stage)..cut(stage + 1), recompute })
                .collect(),
            kind: "given".into(),
            schedule: schedule.clone(),
        };
        let plan = Plan {
            devices: (0..pp * shares.len()).collect(),
            micro_batch_size: settings.micro_batch_size.unwrap_or(1),
            barrier: settings.optimizer_barrier.pinned().unwrap_or(true),
            replicas: shares.iter().enumerate().map(replica).collect(),
        };
        Self {
            devices: vec![device.clone().into(); plan.devices.len()],
            operands: device.operands(),
            kernels: settings.kernels,
            plan,
            bucket_size: settings.bucket_size,
            forecast: None,
        }
    }

    /// As the planner predicts it, or 0 for a stored plan.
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

    pub fn buckets(&self, model: &Model) -> Vec<Bucket> {
        let trained = |layer: &crate::model::Layer| model.trained(layer.parameters.iter().copied());
        let trained: Vec<_> = model.layers.iter().map(trained).collect();
        let holders = trained.iter().enumerate().map(|(at, own)| (&own[..], self.plan.holders(at)));
        let stored_len = |parameter| model.spec(parameter).stored_len();
        make_buckets(&holders.collect::<Vec<_>>(), stored_len, (self.bucket_size / 4) as usize)
    }

    /// For a layout on this host.
    pub(super) fn forecast(self, brief: &Brief) -> Result<Forecast> {
        if let Some(forecast) = self.forecast {
            return Ok(forecast);
        }
        let brief = Brief { operands: self.operands, ..*brief };
        let seat = |device: Device| {
            let figures = brief.survey().of(device.here().expect("a device of this host"))?;
            Ok(Seat { device, figures, memory: None, shares_host_memory: false })
        };
        let seats = self.devices.into_iter().map(seat).collect::<Result<Vec<_>>>()?;
        let (workload, hardware) = brief.problem(&seats)?;
        let plan = Plan { devices: (0..seats.len()).collect(), ..self.plan };
        Ok(crate::planner::forecast(&workload, &hardware, &plan))
    }

    /// Each rank with its device and its layers.
    pub fn worker_names(&self, model: &Model) -> Vec<String> {
        let name = |(rank, device): (usize, &Device)| {
            let replica = self.plan.place_of(rank).0;
            let layers = self.plan.replicas[replica.0].layers_of(rank).count();
            let of = model.layers.len();
            format!("worker {rank}: replica {replica}, {layers} of {of} layers, on {device}")
        };
        self.devices.iter().enumerate().map(name).collect()
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Plan { replicas, micro_batch_size, .. }, precision) =
            (&self.plan, self.operands.name());
        let pp = replicas.iter().map(|replica| replica.ranks.len()).max().unwrap_or(0);
        let (dp, kind) = (replicas.len(), &replicas[0].kind);
        write!(f, "pp {pp} × dp {dp}, {kind}, microbatches of {micro_batch_size}, {precision}")
    }
}
