//! A tuned device as the coordinator knows it, on its own host or on another.

use std::fmt;
use std::sync::Arc;

use super::offer::Machine;
use super::peer::{COORDINATOR_ID, Peer};
use crate::gpu::DeviceInfo;
use crate::kernels::{Choice, Tuning};
use crate::planner::HostMemory;
use crate::profile::Measurements;

#[derive(Clone)]
pub enum Device {
    Local(Arc<Tuning>),
    Remote { peer: Arc<Peer>, info: Arc<DeviceInfo>, choices: Vec<Choice> },
}

/// A device on which the planner may put one worker.
pub struct OfferedDevice {
    pub device: Device,
    pub measurements: Measurements,
    /// How many times as long as these its passes have taken in this run, as far as is known.
    pub slowdown: f64,
    /// What that worker may take, if it is known.
    pub memory_bytes: Option<u64>,
    /// Whether that comes out of the host's own memory, as for an integrated GPU.
    pub shares_host_memory: bool,
    /// What it may offload to.
    pub host_memory: HostMemory,
}

impl Device {
    pub fn local(&self) -> Option<&Arc<Tuning>> {
        if let Self::Local(tuning) = self { Some(tuning) } else { None }
    }

    /// Its host, unless that is the coordinator.
    pub fn peer(&self) -> Option<&Arc<Peer>> {
        if let Self::Remote { peer, .. } = self { Some(peer) } else { None }
    }

    pub fn host_id(&self) -> usize {
        self.peer().map_or(COORDINATOR_ID, |peer| peer.id)
    }

    pub fn machine(&self) -> &Machine {
        self.peer().map_or(Machine::own(), |peer| &peer.offer.machine)
    }

    pub fn info(&self) -> &DeviceInfo {
        match self {
            Self::Local(tuning) => &tuning.gpu().info,
            Self::Remote { info, .. } => info,
        }
    }

    /// The kernel variants that it runs.
    pub fn choices(&self) -> &[Choice] {
        match self {
            Self::Local(tuning) => tuning.choices(),
            Self::Remote { choices, .. } => choices,
        }
    }

    /// Whether both are workers on one adapter of one host.
    pub fn is_adapter_of(&self, other: &Self) -> bool {
        self.host_id() == other.host_id() && self.info().index == other.info().index
    }

    /// Whether both are one piece of hardware, which two processes may have opened.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.machine() == other.machine() && self.info().is_same_as(other.info())
    }
}

impl From<Arc<Tuning>> for Device {
    fn from(tuning: Arc<Tuning>) -> Self {
        Self::Local(tuning)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.peer() {
            Some(peer) => write!(f, "{} of {}", self.info(), peer.name),
            None => self.info().fmt(f),
        }
    }
}
