//! From settings to a plan on open devices: measured and planned, or read from a file.

use std::fmt;
use std::sync::Arc;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Settings, devices, profile};
use crate::error::{Error, Result};
use crate::gpu::{Adapter, DeviceKind, Dtype};
use crate::kernels::matmul::{Choice, Matmuls};
use crate::model::{Model, ParameterSpec};
use crate::optim::Rule;
use crate::schedule::{
    self, DeviceProfile, Forecast, Hardware, LayerSize, ParameterSize, Plan, ReplicaPlan, Schedule,
    StagePlan, Workload,
};
use crate::text_file;

const PLAN_FORMAT: u32 = 1;
/// The rest is for the driver, staging buffers, the desktop and rounding.
const USABLE_MEMORY: f64 = 0.85;

/// The tokens that go into a model for one example.
#[derive(Clone, Copy, Debug)]
pub struct Lengths {
    pub mean: f64,
    pub most: usize,
}

/// All that decides a run's bits besides its settings and data.
pub struct Layout {
    pub plan: Plan,
    /// For each rank.
    pub devices: Vec<Arc<Matmuls>>,
    pub bucket_size: u64,
    /// None for a stored plan, which is taken as it is.
    pub(super) forecast: Option<Forecast>,
}

/// `plan.json`.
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
    pub fn choose(model: &Model, settings: &Settings, lengths: Lengths) -> Result<Self> {
        if let Some(file) = &settings.plan {
            let json = serde_json::from_str(&text_file::read(file)?).map_err(unreadable);
            return json
                .and_then(|json| Self::restore(&json, model, settings))
                .map_err(|error| error.within(file.display()));
        }
        let (pins, adapters) = (settings.pins()?, devices::offered(settings)?);
        let all_real = adapters.iter().all(|adapter| adapter.info.kind != DeviceKind::Software);
        let operands = devices::operands(settings.precision, all_real);
        let memory = memory(settings, &adapters)?;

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

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Plan { replicas, micro_batch_size, .. }, precision) =
            (&self.plan, self.operands().name());
        let pp = replicas.iter().map(|replica| replica.ranks.len()).max().unwrap_or(0);
        let (dp, kind) = (replicas.len(), &replicas[0].kind);
        write!(f, "pp {pp} × dp {dp}, {kind}, microbatches of {micro_batch_size}, {precision}")
    }
}

/// `activations` holds each layer's bytes as in [`profile::LayerFigures`], if they are known yet.
pub fn workload(
    model: &Model,
    settings: &Settings,
    operands: Dtype,
    lengths: Lengths,
    activations: &[[u64; 3]],
) -> Workload {
    let moments = if settings.rule() == Rule::Sgd { 0 } else { 8 };
    let parameters = model.parameters.iter().map(|spec| {
        let (working, trained) = (spec.working_dtype(operands), u64::from(!spec.frozen));
        ParameterSize {
            numbers: spec.stored_len() as u64,
            working_bytes: working.bytes() as u64,
            gradient_bytes: trained * 4,
            state_bytes: trained * (moments + if working == Dtype::F32 { 0 } else { 4 }),
            state_bytes_without_barrier: trained * (moments + 4),
        }
    });
    let layers = model.layers.iter().enumerate().map(|(index, layer)| {
        let [forward_bytes, weight_bytes, scratch_bytes] =
            activations.get(index).copied().unwrap_or_default();
        let parameters = layer.parameters.iter().map(|parameter| parameter.0).collect();
        LayerSize {
            name: layer.name.clone(),
            parameters,
            forward_bytes,
            weight_bytes,
            scratch_bytes,
        }
    });
    Workload {
        layers: layers.collect(),
        parameters: parameters.collect(),
        batch_size: settings.batch_size,
        mean_tokens: lengths.mean,
        most_tokens: lengths.most,
        boundary_bytes: 4 * model.width.stored() as u64,
        wire_bytes: settings.wire(operands).bytes() as u64,
    }
}

pub fn usable(memory_bytes: u64) -> u64 {
    (memory_bytes as f64 * USABLE_MEMORY) as u64
}

/// What each worker may take. Workers on one adapter share its memory equally.
fn memory(settings: &Settings, adapters: &[&Adapter]) -> Result<Vec<Option<u64>>> {
    let sharers = |own: &Adapter| {
        adapters.iter().filter(|other| other.info.index == own.info.index).count() as u64
    };
    match settings.memory[..] {
        [] => Ok(adapters
            .iter()
            .map(|own| own.info.memory_bytes.map(|bytes| usable(bytes) / sharers(own)))
            .collect()),
        [each] => Ok(vec![Some(each); adapters.len()]),
        _ if settings.memory.len() == adapters.len() => {
            Ok(settings.memory.iter().copied().map(Some).collect())
        }
        _ => Err(Error::input(format!(
            "--memory has {} sizes for {} workers: give one, or one for each",
            settings.memory.len(),
            adapters.len()
        ))),
    }
}

fn check_buffers(model: &Model, operands: Dtype, largest: u64, device: &str) -> Result<()> {
    let bytes = |spec: &ParameterSpec| {
        (if spec.frozen { operands.bytes() } else { 4 } * spec.stored_len()) as u64
    };
    match model.parameters.iter().find(|spec| bytes(spec) > largest) {
        None => Ok(()),
        Some(spec) => Err(Error::input(format!(
            "the model is too large for {device}: {} takes {}, and its driver \
             allows buffers of {}. Use a smaller model, or leave the device out with --devices",
            spec.name(),
            ByteSize(bytes(spec)),
            ByteSize(largest)
        ))),
    }
}

fn measure(
    model: &Model,
    settings: &Settings,
    offered: &[Arc<Matmuls>],
    memory: &[Option<u64>],
    lengths: Lengths,
) -> Result<(Workload, Hardware)> {
    let (mut devices, mut staging, mut figures) =
        (Vec::<DeviceProfile>::new(), Vec::new(), Vec::new());
    for (index, device) in offered.iter().enumerate() {
        // Equal cards get equal figures, or noise would split their work unequally.
        let first = offered.iter().position(|other| other.fingerprint() == device.fingerprint());
        let sharers = offered.iter().filter(|other| Arc::ptr_eq(other, device)).count() as f64;
        let twin = &offered[first.unwrap_or(index)];
        figures = profile::layers(model, twin, lengths.mean.ceil() as usize)?;
        staging.push(profile::staging_seconds(twin)?);
        devices.push(DeviceProfile {
            name: format!("{}: {}", device.gpu().info.index, device.gpu().info.name),
            memory_bytes: memory[index],
            layers: figures.iter().map(|layer| layer.times(sharers)).collect(),
            update_seconds: profile::update_seconds(twin, settings.rule())? * sharers,
            host: 0,
        });
    }
    let wire =
        if offered.len() > 1 { profile::wire_seconds(settings.transport)? } else { [0.0; 2] };
    let links = staging
        .iter()
        .map(|&from| staging.iter().map(|&to| profile::link(from, wire, to)).collect());
    let activations: Vec<_> = figures.iter().map(|layer| layer.bytes).collect();
    let workload = workload(model, settings, offered[0].operands(), lengths, &activations);
    Ok((workload, Hardware { devices, links: links.collect() }))
}
