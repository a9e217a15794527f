//! A tuned device as the coordinator knows it, on its own host or on another.

use std::fmt;
use std::sync::Arc;

use super::hosts::{self, Peer};
use crate::gpu::DeviceInfo;
use crate::kernels::{Choice, Tuning};

#[derive(Clone)]
pub enum Device {
    Here(Arc<Tuning>),
    There { peer: Arc<Peer>, info: Arc<DeviceInfo>, choices: Vec<Choice> },
}

impl Device {
    pub fn here(&self) -> Option<&Arc<Tuning>> {
        if let Self::Here(tuning) = self { Some(tuning) } else { None }
    }

    pub fn peer(&self) -> Option<&Arc<Peer>> {
        if let Self::There { peer, .. } = self { Some(peer) } else { None }
    }

    /// The coordinator is host 0.
    pub fn host(&self) -> usize {
        self.peer().map_or(0, |peer| peer.id)
    }

    pub fn machine(&self) -> &hosts::Machine {
        self.peer().map_or(hosts::Machine::own(), |peer| &peer.machine)
    }

    pub fn info(&self) -> &DeviceInfo {
        match self {
            Self::Here(tuning) => &tuning.gpu().info,
            Self::There { info, .. } => info,
        }
    }

    pub fn choices(&self) -> &[Choice] {
        match self {
            Self::Here(tuning) => tuning.choices(),
            Self::There { choices, .. } => choices,
        }
    }

    /// Whether both are one piece of hardware, which two processes may have opened.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.machine() == other.machine() && self.info().is_same_as(other.info())
    }
}

impl From<Arc<Tuning>> for Device {
    fn from(tuning: Arc<Tuning>) -> Self {
        Self::Here(tuning)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info().fmt(f)?;
        self.peer().map_or(Ok(()), |peer| write!(f, " of {}", peer.name))
    }
}
