//! From settings to a plan on open devices.

use std::fmt;
use std::sync::Arc;

use super::problem::{Lengths, check_buffers, measure, memory, workload};
use super::{Settings, devices};
use crate::error::Result;
use crate::gpu::{DeviceKind, Dtype};
use crate::kernels::matmul::Matmuls;
use crate::model::Model;
use crate::report;
use crate::schedule::{self, Forecast, Plan, ReplicaPlan, Schedule, StagePlan};

/// All that decides a run's bits besides its settings and data.
pub struct Layout {
    pub plan: Plan,
    /// For each rank.
    pub devices: Vec<Arc<Matmuls>>,
    pub bucket_size: u64,
    /// None for a stored plan, which is taken as it is.
    pub(super) forecast: Option<Forecast>,
}

impl Layout {
    pub fn choose(model: &Model, settings: &Settings, lengths: Lengths) -> Result<Self> {
        if let Some(file) = &settings.plan {
            return Self::read(file, model, settings);
        }
        let (pins, adapters) = (settings.pins()?, devices::offered(settings)?);
        let all_real = adapters.iter().all(|adapter| adapter.info.kind != DeviceKind::Software);
        let operands = devices::operands(settings.precision, all_real);
        let memory = memory(settings, &adapters)?;
        if let Some(unknown) = memory.iter().position(Option::is_none) {
            let name = &adapters[unknown].info.name;
            report::warn(format_args!(
                "the driver of {name} does not tell its memory, so the plan may not fit. Give it with --memory"
            ));
        }

        // What cannot work is refused before anything is tuned, measured or allocated.
        schedule::check_feasible(
            &workload(model, settings, operands, lengths, &[]),
            &memory,
            &pins,
        )?;
        let offered = devices::open_all(&adapters, |_, gpu| {
            check_buffers(model, operands, gpu.limits.buffer_bytes, &gpu.info.name)?;
            devices::tune(gpu, operands)
        })?;
        let (workload, hardware) = measure(model, settings, &offered, &memory, lengths)?;
        let (plan, forecast) = schedule::plan(&workload, &hardware, &pins)?;
        let devices = plan.devices.iter().map(|&device| offered[device].clone()).collect();
        Ok(Self { plan, devices, bucket_size: settings.bucket_size, forecast: Some(forecast) })
    }

    /// Replicas that are alike, with stages of nearly equal length, all on one device.
    pub fn even(
        device: &Arc<Matmuls>,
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
            devices: vec![device.clone(); plan.devices.len()],
            plan,
            bucket_size: settings.bucket_size,
            forecast: None,
        }
    }

    pub fn operands(&self) -> Dtype {
        self.devices[0].operands()
    }

    /// Why some of the devices on offer are not used.
    pub fn left_out(&self) -> &[String] {
        self.forecast.as_ref().map_or(&[], |forecast| &forecast.left_out)
    }

    pub fn forecast(
        self,
        model: &Model,
        settings: &Settings,
        lengths: Lengths,
    ) -> Result<Forecast> {
        if let Some(forecast) = self.forecast {
            return Ok(forecast);
        }
        let (workload, hardware) =
            measure(model, settings, &self.devices, &vec![None; self.devices.len()], lengths)?;
        Ok(schedule::forecast(
            &workload,
            &hardware,
            &Plan { devices: (0..self.devices.len()).collect(), ..self.plan },
        ))
    }

    /// Each rank with its device and its layers.
    pub fn worker_names(&self, model: &Model) -> Vec<String> {
        let name = |(rank, device): (usize, &Arc<Matmuls>)| {
            let (replica, info) = (self.plan.place_of(rank).0, &device.gpu().info);
            let layers = self.plan.replicas[replica.0].layers_of(rank).count();
            let of = model.layers.len();
            format!("worker {rank}: replica {replica}, {layers} of {of} layers, on {}", info.name)
        };
        self.devices.iter().enumerate().map(name).collect()
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Plan { replicas, micro_batch_size, .. }, precision) =
            (&self.plan, self.operands().name());
        let pp = replicas.iter().map(|replica| replica.ranks.len()).max().unwrap_or(0);
        let (dp, kind) = (replicas.len(), &replicas[0].kind);
        write!(f, "pp {pp} × dp {dp}, {kind}, microbatches of {micro_batch_size}, {precision}")
    }
}
