//! What the planner is told: the work, the hardware, and what the user has pinned.

use serde::{Deserialize, Serialize};

use crate::schedule::ScheduleChoice;

/// One step of a job.
#[derive(Clone, Debug)]
pub struct Workload {
    /// The embedding first and the head last.
    pub layers: Vec<LayerSize>,
    /// A parameter that several layers list is tied.
    pub parameters: Vec<ParameterSize>,
    pub batch_size: usize,
    /// Tokens in a typical example, for time.
    pub mean_tokens: f64,
    /// Tokens in the longest example, for memory.
    pub most_tokens: usize,
    /// For each token, what crosses a cut in each direction. A recomputed layer keeps only this.
    pub boundary_bytes: u64,
    /// For each number of a gradient that is reduced.
    pub wire_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct LayerSize {
    pub name: String,
    /// Places in `Workload::parameters`.
    pub parameters: Vec<usize>,
    pub memory: LayerMemory,
}

/// What a layer needs besides its parameters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LayerMemory {
    /// For each token, held from F to I.
    pub forward_bytes: u64,
    /// For each token, held from I to W.
    pub weight_bytes: u64,
    /// For each token, needed only while one of its passes runs.
    pub scratch_bytes: u64,
    pub workspace: Workspace,
}

impl LayerMemory {
    /// Enough for either.
    pub fn covering(self, other: Self) -> Self {
        Self {
            forward_bytes: self.forward_bytes.max(other.forward_bytes),
            weight_bytes: self.weight_bytes.max(other.weight_bytes),
            scratch_bytes: self.scratch_bytes.max(other.scratch_bytes),
            workspace: self.workspace.covering(other.workspace),
        }
    }
}

/// Scratch memory of a pass that takes a block of tokens at a time, as the head does. It stops
/// growing at a whole block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Workspace {
    pub token_bytes: u64,
    pub most_tokens: u64,
}

impl Workspace {
    /// For a microbatch of `tokens`.
    pub fn bytes(self, tokens: u64) -> u64 {
        self.token_bytes * tokens.min(self.most_tokens)
    }

    /// Enough for either.
    pub fn covering(self, other: Self) -> Self {
        Self {
            token_bytes: self.token_bytes.max(other.token_bytes),
            most_tokens: self.most_tokens.max(other.most_tokens),
        }
    }
}

/// Bytes for each of `numbers`. The ranks that hold a parameter reduce its gradient in a ring,
/// share its state equally, and gather its working weights.
#[derive(Clone, Copy, Debug)]
pub struct ParameterSize {
    pub numbers: u64,
    pub working_bytes: u64,
    /// 0 if it is frozen.
    pub gradient_bytes: u64,
    /// Master weights and moments, with a barrier and without.
    pub state_bytes: u64,
    pub state_bytes_without_barrier: u64,
}

/// The time of one pass over a microbatch.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PassTime {
    pub fixed_seconds: f64,
    pub token_seconds: f64,
}

#[derive(Clone, Debug)]
pub struct DeviceProfile {
    pub name: String,
    /// What the job may take. None where nobody knows.
    pub memory_bytes: Option<u64>,
    /// F, I and W of each layer.
    pub layers: Vec<[PassTime; 3]>,
    /// For the norm and the update of one number.
    pub update_seconds: f64,
    /// For each trained number that it shares with others: its part in the reduction and the gather.
    /// A ring of any size takes one division, one download and one upload.
    pub exchange_seconds: f64,
    /// Devices with the same number are on one host.
    pub host: usize,
}

/// One direction of a connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkProfile {
    pub bytes_per_second: f64,
    pub delay_seconds: f64,
}

#[derive(Clone, Debug)]
pub struct Hardware {
    pub devices: Vec<DeviceProfile>,
    /// From each device to each device.
    pub links: Vec<Vec<LinkProfile>>,
    /// A device that is n times slower than the best one that could do the job alone, or else the
    /// fastest, is planned for as if its passes took n to this power as long as these say.
    pub doubt: f64,
}

/// None leaves the choice to the planner.
#[derive(Clone, Debug)]
pub struct Pins {
    pub pp: Option<usize>,
    pub dp: Option<usize>,
    pub micro_batch_size: Option<usize>,
    pub schedule: ScheduleChoice,
    pub barrier: Option<bool>,
    pub recompute: Option<bool>,
}
