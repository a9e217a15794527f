//! `plan.json`: a layout as a run stores it, to be repeated bit for bit.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::layout::Layout;
use super::request::PlanRequest;
use crate::cluster::{Device, Host, Hosts};
use crate::error::{Error, Result};
use crate::events::{self, Event};
use crate::gpu::{Adapter, Dtype};
use crate::kernels::{Choice, KernelMode};
use crate::schedule::Plan;
use crate::setting::{BATCH_SIZE, DEVICES, PLAN, PRECISION};

/// Format 3 has added the earlier layouts of a `PlanHistory`.
pub const PLAN_FORMAT: u32 = 3;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StoredPlan {
    format: u32,
    pub precision: Dtype,
    #[serde(default)]
    pub kernels: KernelMode,
    bucket_size: u64,
    pub plan: Plan,
    workers: Vec<StoredWorker>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredWorker {
    /// The number of its host, of which the coordinator's is 0.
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
    /// Its kernels. None if they name a variant that is no longer offered.
    fn choices(&self, operands: Dtype) -> Option<Vec<Choice>> {
        let choices = Vec::<Choice>::deserialize(&self.kernels).ok()?;
        Choice::are_offered(&choices, operands).then_some(choices)
    }
}

/// The precision of a checkpoint's plan.
pub fn stored_precision(json: &Value) -> Option<Dtype> {
    Dtype::deserialize(&json["precision"]).ok()
}

/// Whether a checkpoint's plan has the precision and the batch size of `layout`.
pub fn is_for_job_of(json: &Value, layout: &Layout) -> bool {
    let batch_size = Plan::deserialize(&json["plan"]).ok().map(|plan| plan.batch_size());
    stored_precision(json) == Some(layout.operands) && batch_size == Some(layout.plan.batch_size())
}

/// Whether two stored layouts differ in no more than their format, and what they call their hosts.
pub fn is_same_layout(one: &Value, other: &Value) -> bool {
    let normalised = |json: &Value| {
        let Ok(mut stored) = StoredPlan::deserialize(json) else { return json.clone() };
        stored.format = PLAN_FORMAT;
        // Hosts come in any order, so they are numbered by their first workers.
        let hosts = std::iter::once(0).chain(stored.workers.iter().map(|worker| worker.host));
        let hosts: Vec<_> = hosts.unique().collect();
        for worker in &mut stored.workers {
            worker.host = hosts.iter().take_while(|&&host| host != worker.host).count();
            worker.host_name = None;
        }
        serde_json::json!(stored)
    };
    normalised(one) == normalised(other)
}

impl StoredPlan {
    /// Reads one layout, and refuses it unless it is for this job.
    pub fn parse(json: &Value, request: &PlanRequest) -> Result<Self> {
        let PlanRequest { model, settings, .. } = request;
        let stored = Self::deserialize(json).map_err(unreadable)?;
        let Self { precision, bucket_size, plan, workers, .. } = &stored;
        plan.check(model.layers.len())?;
        if workers.len() != plan.devices.len() || *bucket_size < 1024 {
            return Err(Error::input("its workers or its bucket size do not suit its plan"));
        }
        if settings.batch_size != plan.batch_size() {
            let stored = plan.batch_size();
            let given = settings.batch_size;
            return Err(Error::input(format!("it is for {BATCH_SIZE} {stored}, not {given}")));
        }
        if settings.precision.pinned().is_some_and(|pinned| pinned != *precision) {
            return Err(Error::input(format!("it is for {PRECISION} {}", precision.name())));
        }
        Ok(stored)
    }

    /// Fails unless the members have all its devices.
    pub fn check_hosts(&self, hosts: &Hosts) -> Result<()> {
        match_hosts(&self.workers, hosts.members()).map(drop)
    }

    /// Whether it does without a device that `earlier` works on.
    pub fn lacks_device_of(&self, earlier: &Self) -> bool {
        let is_kept = |old: &StoredWorker| {
            let is_alike = |own: &&StoredWorker| {
                (&own.host_name, own.adapter, &own.name) == (&old.host_name, old.adapter, &old.name)
            };
            let count_in = |stored: &Self| stored.workers.iter().filter(is_alike).count();
            count_in(self) >= count_in(earlier)
        };
        !earlier.workers.iter().all(is_kept)
    }

    /// Whether its workers on this host are on those of `devices` that its plan counts on.
    pub fn is_on_devices(&self, devices: &[usize]) -> bool {
        let as_offered = |(&offered, worker): (&usize, &StoredWorker)| {
            worker.host != 0 || devices.get(offered) == Some(&worker.adapter)
        };
        self.plan.devices.iter().zip(&self.workers).all(as_offered)
    }
}

impl Layout {
    pub fn to_json(&self) -> Value {
        let peers = self.peers();
        let worker = |device: &Device| StoredWorker {
            host: peers.iter().position(|peer| peer.id == device.host_id()).map_or(0, |at| at + 1),
            host_name: device.peer().map(|peer| peer.offer.machine.name.clone()),
            adapter: device.info().index,
            name: device.info().name.clone(),
            kernels: serde_json::json!(device.choices()),
        };
        let stored = StoredPlan {
            format: PLAN_FORMAT,
            precision: self.operands,
            kernels: self.kernels,
            bucket_size: self.bucket_size,
            plan: self.plan.clone(),
            workers: self.devices.iter().map(worker).collect(),
        };
        serde_json::json!(stored)
    }

    pub(super) fn restore(json: &Value, hosts: &mut Hosts, request: &PlanRequest) -> Result<Self> {
        let StoredPlan { precision, mut kernels, bucket_size, plan, workers, .. } =
            StoredPlan::parse(json, request)?;
        match_hosts(&workers, hosts.members())?;
        let is_outdated = workers.iter().any(|worker| worker.choices(precision).is_none());
        if is_outdated {
            events::emit(Event::KernelsRetuned);
            hosts.profile(&request.with_operands(precision).profile_request())?;
            kernels = request.settings.kernels;
        }
        // They are matched again, since a device may have failed its profile.
        let members = match_hosts(&workers, hosts.members())?;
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

/// Finds the member that takes the part of each stored host. Hosts come in any order, so they are
/// known by their devices, and among equals by their names.
fn match_hosts<'a>(
    workers: &[StoredWorker],
    members: &'a [Host],
) -> Result<BTreeMap<usize, &'a Host>> {
    let mut stored_hosts = BTreeMap::<usize, Vec<&StoredWorker>>::new();
    for worker in workers {
        stored_hosts.entry(worker.host).or_default().push(worker);
    }
    for worker in stored_hosts.remove(&0).unwrap_or_default() {
        check_local_device(worker, &members[0])?;
    }

    // The hosts with the most workers choose first, and take the least that will do.
    let mut stored_hosts = Vec::from_iter(stored_hosts);
    stored_hosts.sort_by_key(|(_, workers)| Reverse(workers.len()));
    let mut free = Vec::from_iter(&members[1..]);
    let mut matched = BTreeMap::from([(0, &members[0])]);
    for (stored_host, workers) in stored_hosts {
        let able = (0..free.len()).filter(|&at| can_run(free[at], &workers));
        let best = able.min_by_key(|&at| {
            let offer = &free[at].offer;
            let has_other_name = Some(&offer.machine.name) != workers[0].host_name.as_ref();
            (has_other_name, offer.slots.len())
        });
        let Some(best) = best else {
            let names: Vec<_> = workers.iter().map(|worker| worker.name.as_str()).collect();
            return Err(Error::does_not_fit(format!(
                "it needs another host with {}. Leave out {PLAN} to plan afresh",
                names.join(", ")
            )));
        };
        matched.insert(stored_host, free.remove(best));
    }
    Ok(matched)
}

fn check_local_device(worker: &StoredWorker, coordinator: &Host) -> Result<()> {
    let StoredWorker { adapter, name, .. } = worker;
    let found = &Adapter::numbered(*adapter)?.info.name;
    if found != name {
        return Err(Error::does_not_fit(format!(
            "it is for {name}, but device {adapter} here is {found}. Leave out {PLAN} to plan afresh"
        )));
    }
    if !coordinator.offer.slots.iter().any(|slot| slot.device.index == *adapter) {
        return Err(Error::does_not_fit(format!(
            "it needs device {adapter}, which is not among this job's. Name it in {DEVICES}, or \
             leave out {PLAN}"
        )));
    }
    Ok(())
}

/// Whether `member` offers a slot on the same device for each of `workers`.
fn can_run(member: &Host, workers: &[&StoredWorker]) -> bool {
    workers.iter().all(|StoredWorker { adapter, name, .. }| {
        let devices = member.offer.slots.iter().map(|slot| &slot.device);
        let offered = devices.filter(|own| own.index == *adapter && own.name == *name).count();
        offered >= workers.iter().filter(|own| own.adapter == *adapter).count()
    })
}

pub fn unreadable(cause: serde_json::Error) -> Error {
    Error::input(format!("this is not the plan.json of a run: {cause}")).with_source(cause)
}
