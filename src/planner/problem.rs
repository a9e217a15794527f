//! What the planner is told: the work, the hardware, and what the user has pinned.

use crate::schedule::ScheduleChoice;

/// The work of one training step.
#[derive(Clone, Debug)]
pub struct Workload {
    /// The model's layers, with the embedding first and the head last.
    pub layers: Vec<LayerSize>,
    /// A parameter that several layers list is tied.
    pub parameters: Vec<ParameterSize>,
    pub batch_size: usize,
    /// The tokens in a typical example, which decide the time of a step.
    pub mean_tokens: f64,
    /// The tokens in the longest example, which decide the memory that is needed.
    pub most_tokens: usize,
    /// The bytes for each token that go from one stage to the next in f32, in each direction. A
    /// recomputed layer keeps only this much.
    pub boundary_bytes: u64,
    /// The bytes for each token that cross a cut in f16.
    pub f16_cut_bytes: u64,
    /// Whether all cuts carry f16, or none. `None` leaves it to the planner, cut by cut.
    pub f16_cuts: Option<bool>,
    /// The bytes that are sent for each number of a gradient that is reduced.
    pub wire_bytes: u64,
    /// The tokens in one piece, for the layers that can run in pieces.
    pub piece_tokens: usize,
}

#[derive(Clone, Debug)]
pub struct LayerSize {
    pub name: String,
    /// The layer's parameters, as indices into `Workload::parameters`.
    pub parameters: Vec<usize>,
    pub memory: LayerMemory,
    /// Its memory when it is recomputed in pieces, on more tokens than one piece has.
    pub memory_in_pieces: LayerMemory,
}

/// What a layer needs besides its parameters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LayerMemory {
    /// The bytes for each token that are held from F to I.
    pub forward_bytes: u64,
    /// The bytes for each token that are held from I to W.
    pub weight_bytes: u64,
    /// The bytes for each token that are needed only while one of the layer's passes runs.
    pub scratch_bytes: u64,
    /// The bytes that its passes need however few the tokens, such as for a decoded matrix.
    pub fixed_bytes: u64,
    pub workspace: Workspace,
}

/// Scratch memory of a pass that takes a block of tokens at a time, as the head does. It stops
/// growing at a whole block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Workspace {
    pub token_bytes: u64,
    pub most_tokens: u64,
}

impl Workspace {
    /// The bytes that a microbatch of `tokens` needs.
    pub fn bytes(self, tokens: u64) -> u64 {
        self.token_bytes * tokens.min(self.most_tokens)
    }

    /// Returns the larger of the two in every field.
    pub fn covering(self, other: Self) -> Self {
        Self {
            token_bytes: self.token_bytes.max(other.token_bytes),
            most_tokens: self.most_tokens.max(other.most_tokens),
        }
    }
}

/// A parameter's count of numbers, and the bytes that each number takes. The ranks that hold a
/// parameter reduce its gradient in a ring, share its state equally, and gather its working
/// weights.
#[derive(Clone, Copy, Debug)]
pub struct ParameterSize {
    pub numbers: u64,
    pub working_bytes: f64,
    /// This is 0 if the parameter is frozen.
    pub gradient_bytes: u64,
    /// The master weight and the moments, under an optimizer barrier.
    pub state_bytes: u64,
    /// The same without a barrier, when the master weight always needs a copy of its own.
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
    /// The memory that the job may take, or `None` if that is unknown.
    pub memory_bytes: Option<u64>,
    /// The times of F, I and W of each layer.
    pub layers: Vec<[PassTime; 3]>,
    /// The time of the gradient norm and the update, for each number that the device owns.
    pub update_seconds: f64,
    /// The device's own time in the reduction and the gather, for each trained number that it
    /// shares with others. In a ring of any size that is one division, one download and one upload.
    pub exchange_seconds: f64,
    /// Devices with the same number are on one host.
    pub host: usize,
    pub host_memory: HostMemory,
}

/// The part of its host's memory that a device may offload to. By default there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HostMemory {
    pub bytes: u64,
    /// Whether the device's own memory is a part of these bytes, as an integrated GPU's is.
    pub holds_device: bool,
    /// The time that it takes the device to read or write a byte there.
    pub byte_seconds: f64,
}

impl HostMemory {
    /// What is left of it, which is below zero if it is overdrawn. A device that offloads nothing
    /// is held only to its own limit.
    pub(super) fn spare_bytes(self, on_device: f64, on_host: f64) -> f64 {
        let of_device = if self.holds_device && on_host > 0.0 { on_device } else { 0.0 };
        self.bytes as f64 - on_host - of_device
    }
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
    /// `links[from][to]` is the link from one device to another.
    pub links: Vec<Vec<LinkProfile>>,
    /// Gives slow devices a margin against errors of measurement. If a device is n times slower
    /// than the reference, the search multiplies its times by n to this power. The reference is the
    /// best device that could do the job alone, or else the fastest.
    pub margin_exponent: f64,
}

/// The choices that the user has fixed. `None` leaves a choice to the planner.
#[derive(Clone, Debug)]
pub struct Pins {
    /// The number of devices in each pipeline.
    pub pp: Option<usize>,
    /// The number of replicas.
    pub dp: Option<usize>,
    pub micro_batch_size: Option<usize>,
    pub schedule: ScheduleChoice,
    pub barrier: Option<bool>,
    pub recompute: Option<bool>,
    pub offload: Option<bool>,
}
