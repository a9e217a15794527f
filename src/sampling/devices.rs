//! The devices that a model may be sampled on, and loading it there.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::plan::{ContextRange, Plan, Room, Wishes};
use crate::cluster::Offer;
use crate::config::{Precision, Switch};
use crate::error::Result;
use crate::gpu::{Adapter, DeviceInfo, DeviceKind, Dtype, Gpu, usable};
use crate::kernels::{KernelMode, Kernels, Tuning};
use crate::model::{Generator, Model, Sampling};
use crate::profile::tune;

/// Each field means what the setting of that name means in training.
#[derive(Clone, Debug)]
pub struct SamplingSettings {
    pub devices: Vec<usize>,
    pub memory: Vec<u64>,
    pub precision: Precision,
    pub offload: Switch,
    pub kernels: KernelMode,
}

pub struct HostDevices {
    settings: SamplingSettings,
    rooms: Vec<Room>,
    host_bytes: u64,
    /// By the adapter's number. However many stages an adapter gets, it is opened once.
    opened: BTreeMap<usize, Arc<Tuning>>,
}

impl HostDevices {
    pub fn find(settings: SamplingSettings) -> Result<Self> {
        let Offer { machine, slots } = Offer::own(&settings.devices, &settings.memory)?;
        let share_of = |device: &DeviceInfo| {
            let uses = slots.iter().filter(|slot| slot.device.index == device.index).count();
            device.budget().map(|bytes| bytes / uses as u64)
        };
        let mut rooms = Vec::from_iter(slots.iter().map(|slot| Room {
            bytes: slot.memory_bytes.or_else(|| share_of(&slot.device)).unwrap_or(u64::MAX),
            device: slot.device.clone(),
        }));
        if settings.devices.is_empty() {
            let is_card = |room: &Room| room.device.kind == DeviceKind::Discrete;
            rooms.sort_by_key(|room| std::cmp::Reverse((is_card(room), room.bytes)));
        }
        let host_bytes = machine.memory_bytes.map_or(u64::MAX, usable);
        Ok(Self { settings, rooms, host_bytes, opened: BTreeMap::new() })
    }

    pub fn plan(&self, model: &Model, context: ContextRange) -> Result<Plan> {
        let SamplingSettings { precision, offload, ref devices, .. } = self.settings;
        let wishes = Wishes { precision, offload, context, uses_all: !devices.is_empty() };
        Plan::find(model, &self.rooms, self.host_bytes, wishes)
    }

    pub fn load<'a>(
        &mut self,
        model: &'a Model,
        plan: &Plan,
        sampling: Sampling,
    ) -> Result<Generator<'a>> {
        let mut stages = Vec::new();
        for stage in &plan.stages {
            stages.push((Kernels::new(&self.open(stage.device.index)?), stage.layers.clone()));
        }
        Generator::load(model, stages, &plan.storage, plan.limits, sampling)
    }

    pub fn open(&mut self, adapter: usize) -> Result<Arc<Tuning>> {
        if let Some(tuning) = self.opened.get(&adapter) {
            return Ok(tuning.clone());
        }
        let gpu = Gpu::open(Adapter::numbered(adapter)?)?;
        let tuning = tune(&gpu, Dtype::F32, self.settings.kernels, |_| Ok(()))?.for_single_tokens();
        self.opened.insert(adapter, tuning.clone());
        Ok(tuning)
    }
}
