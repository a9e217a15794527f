//! `plan.json`: a layout as a run stores it, to be repeated bit for bit.

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::layout::Layout;
use super::{Settings, devices};
use crate::error::{Error, Result};
use crate::gpu::{Adapter, Dtype};
use crate::kernels::matmul::{Choice, Matmuls};
use crate::model::Model;
use crate::schedule::{Kind, Plan, ReplicaPlan, ScheduleChoice};
use crate::text_file;

const PLAN_FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    format: u32,
    precision: Dtype,
    bucket_size: u64,
    plan: Plan,
    workers: Vec<StoredWorker>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredWorker {
    adapter: usize,
    name: String,
    matmuls: Vec<Choice>,
}

impl Layout {
    pub fn read(file: &Path, model: &Model, settings: &Settings) -> Result<Self> {
        let json = serde_json::from_str(&text_file::read(file)?).map_err(unreadable);
        json.and_then(|json| Self::restore(&json, model, settings)?.keeping_pins(settings))
            .map_err(|error| error.within(file.display()))
    }

    pub fn to_json(&self) -> Value {
        let worker = |device: &Arc<Matmuls>| {
            let info = &device.gpu().info;
            StoredWorker {
                adapter: info.index,
                name: info.name.clone(),
                matmuls: device.choices().to_vec(),
            }
        };
        let stored = Stored {
            format: PLAN_FORMAT,
            precision: self.operands(),
            bucket_size: self.bucket_size,
            plan: self.plan.clone(),
            workers: self.devices.iter().map(worker).collect(),
        };
        serde_json::json!(stored)
    }

    /// A stored plan may not overrule a flag in silence.
    fn keeping_pins(self, settings: &Settings) -> Result<Self> {
        let (pins, Plan { devices, replicas, barrier, .. }) = (settings.pins()?, &self.plan);
        let as_offered = |(&offered, device): (&usize, &Arc<Matmuls>)| {
            settings.devices.get(offered) == Some(&device.gpu().info.index)
        };
        let as_scheduled = |replica: &ReplicaPlan| match &pins.schedule {
            ScheduleChoice::Kind(kind) => *kind == Kind::Auto || replica.kind == kind.to_string(),
            ScheduleChoice::Given(_, schedule) => replica.schedule == *schedule,
        };
        let mut stages = replicas.iter().flat_map(|replica| &replica.stages);
        let kept = [
            (
                "devices",
                settings.devices.is_empty() || devices.iter().zip(&self.devices).all(as_offered),
            ),
            ("schedule", replicas.iter().all(as_scheduled)),
            ("optimizer-barrier", pins.barrier.is_none_or(|pinned| pinned == *barrier)),
            (
                "recompute",
                pins.recompute.is_none_or(|pinned| stages.all(|stage| stage.recompute == pinned)),
            ),
        ];
        match kept.into_iter().find(|(_, kept)| !kept) {
            Some((flag, _)) => Err(Error::input(format!(
                "it does not agree with --{flag}. Leave out one of the two"
            ))),
            None => Ok(self),
        }
    }

    pub fn restore(json: &Value, model: &Model, settings: &Settings) -> Result<Self> {
        if let Some(format) = json["format"].as_u64().filter(|&format| format > PLAN_FORMAT.into())
        {
            return Err(Error::input(format!(
                "it has format {format}, from a newer Motley. Upgrade to use it"
            )));
        }
        let Stored { precision, bucket_size, plan, workers, .. } =
            Stored::deserialize(json).map_err(unreadable)?;
        plan.check(model.layers.len())?;
        if workers.len() != plan.devices.len() || bucket_size < 1024 {
            return Err(Error::input("its workers or its bucket size do not suit its plan"));
        }
        let pipeline = plan.replicas[0].ranks.len();
        for (flag, given, stored) in [
            ("batch-size", Some(settings.batch_size), plan.batch_size()),
            ("micro-batch-size", settings.micro_batch_size, plan.micro_batch_size),
            ("pp", settings.pp, pipeline),
            ("dp", settings.dp, plan.replicas.len()),
        ] {
            if let Some(given) = given.filter(|&given| given != stored) {
                return Err(Error::input(format!("it is for --{flag} {stored}, not {given}")));
            }
        }
        if devices::operands(settings.precision, precision == Dtype::F16) != precision {
            return Err(Error::input(format!("it is for --precision {}", precision.name())));
        }
        let adapters = workers
            .iter()
            .map(|worker| Adapter::numbered(worker.adapter))
            .collect::<Result<Vec<_>>>()?;
        let devices = devices::open_all(&adapters, |rank, gpu| match &workers[rank] {
            worker if worker.name == gpu.info.name => {
                Matmuls::pinned(gpu, precision, &worker.matmuls)
            }
            worker => Err(Error::input(format!(
                "it is for {}, but device {} here is {}. Leave out --plan to plan afresh",
                worker.name, worker.adapter, gpu.info.name
            ))),
        })?;
        Ok(Self { plan, devices, bucket_size, forecast: None })
    }
}

fn unreadable(cause: serde_json::Error) -> Error {
    Error::input(format!("this is not the plan.json of a run: {cause}"))
}
