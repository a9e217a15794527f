//! Whether a run goes on after an error, judged by the faults since its newest checkpoint.

use super::protocol::LaunchMode;
use crate::error::ErrorKind;

/// This many faults that no lost host or device explains, with no save between them, end a run.
pub const MOST_UNEXPLAINED_FAULTS: u32 = 3;

/// What is known of an error once every host has answered or been given up.
#[derive(Clone, Copy, Debug)]
pub struct FaultReport {
    pub kind: ErrorKind,
    /// Whether a host or a device has gone.
    pub has_loss: bool,
    /// The step of the newest checkpoint.
    pub saved: Option<u64>,
    /// Whether the job has taken steps under some layout, and so is known to fit.
    pub has_trained: bool,
}

/// The faults since one checkpoint.
#[derive(Debug, Default)]
pub struct FaultCount {
    checkpoint: Option<u64>,
    all: u32,
    unexplained: u32,
}

impl FaultCount {
    /// Whether faults keep coming before anything is saved, as from a host that dies and returns.
    pub fn is_repeating(&self) -> bool {
        self.all > 1
    }

    /// Forgets the faults if the run has saved another step since.
    pub fn note_checkpoint(&mut self, saved: Option<u64>) {
        if self.checkpoint != saved {
            *self = Self { checkpoint: saved, ..Self::default() };
        }
    }

    /// Counts the error, and returns whether the run should go on from its checkpoint.
    pub fn allows_recovery(&mut self, mode: LaunchMode, fault: FaultReport) -> bool {
        let FaultReport { kind, has_loss, saved, has_trained } = fault;
        self.note_checkpoint(saved);
        // A device that runs out of memory is only to blame if the job has fitted before, and if
        // the next device does not run out too.
        let is_fault = kind.is_transient() || (has_loss && has_trained && self.all == 0);
        if !is_fault {
            return false;
        }
        self.all += 1;
        self.unexplained += u32::from(!has_loss);
        has_loss || (mode == LaunchMode::Ticket && self.unexplained < MOST_UNEXPLAINED_FAULTS)
    }
}
