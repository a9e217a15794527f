//! How much of the workers' state a save holds in memory at once.

use crate::model::RANGE_LEN;

/// The most ranges that a save holds: two on their way, one in the devices' layout and in the
/// file's, the base model's to compare it with, and the buffers of readbacks and links.
const RANGES_AT_ONCE: u64 = 8;

/// Decides between the two ways to save. A small state is copied to the coordinator at once, and
/// written while training goes on. A large one is *streamed*: training pauses, and the coordinator
/// pulls one range after another from the workers as it writes.
#[derive(Clone, Copy, Debug)]
pub struct SaveLimits {
    /// The largest state that is copied at once.
    pub snapshot_bytes: u64,
    /// How many numbers move at a time.
    pub range_len: usize,
}

impl Default for SaveLimits {
    /// A snapshot has room for an adapter of rank 16 on a model of 8B, with Adam's moments.
    fn default() -> Self {
        Self::planted().unwrap_or(Self { snapshot_bytes: 512 << 20, range_len: RANGE_LEN })
    }
}

impl SaveLimits {
    /// Whether a job streams its saves, if its master weights and moments take `state_bytes`.
    pub fn streams(self, state_bytes: u64) -> bool {
        state_bytes > self.snapshot_bytes
    }

    /// The memory that a save takes on one host. `passing_bytes` of the job's `state_bytes` pass
    /// through it: all on the coordinator, and on a guest what its workers own.
    pub fn host_bytes(self, state_bytes: u64, passing_bytes: u64) -> u64 {
        let ranges = passing_bytes.min(RANGES_AT_ONCE * (self.range_len * size_of::<f32>()) as u64);
        if self.streams(state_bytes) { ranges } else { passing_bytes + ranges }
    }

    /// Under the Cargo feature `faults`, tests make a process stream the saves of a tiny model with
    /// `MOTLEY_SAVE_LIMITS=SNAPSHOT_BYTES:RANGE_LEN`.
    fn planted() -> Option<Self> {
        let limits =
            cfg!(feature = "faults").then(|| std::env::var("MOTLEY_SAVE_LIMITS").ok())??;
        let (bytes, len) = limits.split_once(':')?;
        Some(Self { snapshot_bytes: bytes.parse().ok()?, range_len: len.parse().ok()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_takes_under_a_gibibyte_whatever_the_state() {
        let limits = SaveLimits::default();
        let on_coordinator = |state| limits.host_bytes(state, state);
        assert!(on_coordinator(limits.snapshot_bytes) > limits.snapshot_bytes);
        assert!(on_coordinator(limits.snapshot_bytes) < 1 << 30);
        assert_eq!(on_coordinator(96 << 30), on_coordinator(limits.snapshot_bytes + 1));
        assert!(on_coordinator(96 << 30) < limits.snapshot_bytes);
        assert_eq!(limits.host_bytes(96 << 30, 0), 0);
    }
}
