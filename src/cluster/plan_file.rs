//! `plan.json`: a layout as a run stores it, to be repeated bit for bit.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Settings;
use super::device::Device;
use super::hosts::{Hosts, Member};
use super::layout::Layout;
use super::problem::Brief;
use crate::console;
use crate::error::{Error, Result};
use crate::gpu::{Adapter, Dtype};
use crate::kernels::{Choice, KernelMode};
use crate::schedule::{Kind, Plan, ReplicaPlan, ScheduleChoice};
use crate::text_file;

const PLAN_FORMAT: u32 = 2;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    format: u32,
    precision: Dtype,
    #[serde(default)]
    kernels: KernelMode,
    bucket_size: u64,
    plan: Plan,
    workers: Vec<StoredWorker>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredWorker {
    /// The coordinator is 0.
    #[serde(default)]
    host: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    host_name: Option<String>,
    adapter: usize,
    name: String,
    /// A list of [`Choice`]s, unless they are of a version with other variants.
    kernels: Value,
}

impl StoredWorker {
    /// None if they name a variant that is no longer offered.
    fn choices(&self, operands: Dtype) -> Option<Vec<Choice>> {
        let choices = Vec::<Choice>::deserialize(&self.kernels).ok()?;
        Choice::are_offered(&choices, operands).then_some(choices)
    }
}

/// Of a checkpoint's plan.
pub fn precision_of(json: &Value) -> Option<Dtype> {
    Dtype::deserialize(&json["precision"]).ok()
}

impl Layout {
    pub(super) fn read(file: &Path, hosts: &mut Hosts, brief: &Brief) -> Result<Self> {
        let json = serde_json::from_str(&text_file::read(file)?).map_err(unreadable);
        json.and_then(|json| Self::restore(&json, hosts, brief)?.keeping_pins(brief.settings))
            .map_err(|error| error.within(file.display()))
    }

    pub fn to_json(&self) -> Value {
        let peers = self.peers();
        let worker = |device: &Device| StoredWorker {
            host: peers.iter().position(|peer| peer.id == device.host()).map_or(0, |at| at + 1),
            host_name: device.peer().map(|peer| peer.machine.name.clone()),
            adapter: device.info().index,
            name: device.info().name.clone(),
            kernels: serde_json::json!(device.choices()),
        };
        let stored = Stored {
            format: PLAN_FORMAT,
            precision: self.operands,
            kernels: self.kernels,
            bucket_size: self.bucket_size,
            plan: self.plan.clone(),
            workers: self.devices.iter().map(worker).collect(),
        };
        serde_json::json!(stored)
    }

    /// A stored plan may not overrule a flag in silence.
    fn keeping_pins(self, settings: &Settings) -> Result<Self> {
        let (pins, Plan { devices, replicas, barrier, .. }) = (settings.pins()?, &self.plan);
        for (flag, given, stored) in [
            ("micro-batch-size", settings.micro_batch_size, self.plan.micro_batch_size),
            ("pp", settings.pp, replicas[0].ranks.len()),
            ("dp", settings.dp, replicas.len()),
        ] {
            if let Some(given) = given.filter(|&given| given != stored) {
                return Err(Error::input(format!("it is for --{flag} {stored}, not {given}")));
            }
        }
        let as_offered = |(&offered, device): (&usize, &Device)| {
            device.peer().is_some() || settings.devices.get(offered) == Some(&device.info().index)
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
            ("kernels", [KernelMode::Auto, self.kernels].contains(&settings.kernels)),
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

    pub(super) fn restore(json: &Value, hosts: &mut Hosts, brief: &Brief) -> Result<Self> {
        let Brief { model, settings, .. } = brief;
        if let Some(format) = json["format"].as_u64().filter(|&format| format > PLAN_FORMAT.into())
        {
            return Err(Error::input(format!(
                "it has format {format}, from a newer Motley. Upgrade to use it"
            )));
        }
        let Stored { precision, mut kernels, bucket_size, plan, workers, .. } =
            Stored::deserialize(json).map_err(unreadable)?;
        plan.check(model.layers.len())?;
        if workers.len() != plan.devices.len() || bucket_size < 1024 {
            return Err(Error::input("its workers or its bucket size do not suit its plan"));
        }
        if settings.batch_size != plan.batch_size() {
            let (stored, given) = (plan.batch_size(), settings.batch_size);
            return Err(Error::input(format!("it is for --batch-size {stored}, not {given}")));
        }
        if settings.precision.pinned().is_some_and(|pinned| pinned != precision) {
            return Err(Error::input(format!("it is for --precision {}", precision.name())));
        }
        members_for(&workers, hosts.members())?;
        let is_outdated = workers.iter().any(|worker| worker.choices(precision).is_none());
        if is_outdated {
            console::note(
                "The plan names kernels that are no longer offered, so they are tuned again. Its \
                 layout stays, and results may differ in their last bits",
            );
            hosts.survey(&Brief { operands: precision, ..*brief }.survey())?;
            kernels = settings.kernels;
        }
        // A survey may have cost a device.
        let members = members_for(&workers, hosts.members())?;
        let device = |worker: &StoredWorker| {
            let member = members[&worker.host];
            let stored = worker.choices(precision).filter(|_| !is_outdated);
            let choices = stored.as_deref().unwrap_or_else(|| member.tuned_kernels(worker.adapter));
            hosts.device(member, worker.adapter, precision, choices)
        };
        let devices = workers.iter().map(device).collect::<Result<_>>()?;
        Ok(Self { plan, devices, operands: precision, kernels, bucket_size, forecast: None })
    }
}

/// Who takes the part of each stored host. Guests come in any order, so they are known by their
/// devices, and among equals by their names.
fn members_for<'a>(
    workers: &[StoredWorker],
    members: &'a [Member],
) -> Result<BTreeMap<usize, &'a Member>> {
    let afresh = "Leave out --plan to plan afresh";
    for StoredWorker { adapter, name, .. } in workers.iter().filter(|worker| worker.host == 0) {
        let found = &Adapter::numbered(*adapter)?.info.name;
        if found != name {
            return Err(Error::input(format!(
                "it is for {name}, but device {adapter} here is {found}. {afresh}"
            )));
        }
        if !members[0].offer.slots.iter().any(|slot| slot.device.index == *adapter) {
            return Err(Error::input(format!(
                "it needs device {adapter}, which is not among this job's. Name it in --devices, \
                 or leave out --plan"
            )));
        }
    }
    let mut parts: Vec<Vec<&StoredWorker>> = Vec::new();
    for host in
        workers.iter().map(|worker| worker.host).filter(|&host| host > 0).collect::<BTreeSet<_>>()
    {
        parts.push(workers.iter().filter(|worker| worker.host == host).collect());
    }
    // The most demanding choose first, and take the least that will do.
    parts.sort_by_key(|part| Reverse(part.len()));
    let (mut free, mut taken) = (Vec::from_iter(&members[1..]), BTreeMap::from([(0, &members[0])]));
    for part in parts {
        let can_play = |member: &Member| {
            part.iter().all(|StoredWorker { adapter, name, .. }| {
                let devices = member.offer.slots.iter().map(|slot| &slot.device);
                let offered = devices.filter(|own| (own.index, &own.name) == (*adapter, name));
                offered.count() >= part.iter().filter(|own| own.adapter == *adapter).count()
            })
        };
        let unlikeness = |&at: &usize| {
            (
                Some(&free[at].offer.machine.name) != part[0].host_name.as_ref(),
                free[at].offer.slots.len(),
            )
        };
        let Some(at) = (0..free.len()).filter(|&at| can_play(free[at])).min_by_key(unlikeness)
        else {
            let names: Vec<_> = part.iter().map(|worker| worker.name.as_str()).collect();
            return Err(Error::input(format!(
                "it needs another host with {}. {afresh}",
                names.join(", ")
            )));
        };
        taken.insert(part[0].host, free.remove(at));
    }
    Ok(taken)
}

fn unreadable(cause: serde_json::Error) -> Error {
    Error::input(format!("this is not the plan.json of a run: {cause}"))
}
