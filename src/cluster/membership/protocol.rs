//! What the membership machine is told, and what it answers.

use std::time::Duration;

use crate::error::{Error, Result};

/// How long an [`Instruction::Wait`] lasts.
pub const WAIT_INTERVAL: Duration = Duration::from_millis(50);
/// How soon a save that has failed, as on a full disk, is tried again.
pub const SAVE_RETRY_DELAY: Duration = Duration::from_secs(60);

/// How the hosts of a run come together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaunchMode {
    /// No other host can join.
    Alone,
    /// Hosts join with a ticket, at any time.
    Ticket,
    /// A launcher starts all tasks at once, and restarts them all after a fault.
    Launcher { tasks: usize },
}

impl LaunchMode {
    pub fn is_launcher(self) -> bool {
        matches!(self, Self::Launcher { .. })
    }
}

/// What stays the same for a whole run.
#[derive(Clone, Copy, Debug)]
pub struct MembershipRules {
    pub mode: LaunchMode,
    /// The hosts that are waited for at the start, the coordinator included.
    pub expected_hosts: usize,
    /// How long they are waited for. None is for as long as it takes.
    pub gather_timeout: Option<Duration>,
    pub host_timeout: Duration,
    /// The hosts that a resumed run had at its checkpoint, or 0.
    pub earlier_hosts: usize,
    /// False for a resumed run that has only its result to write.
    pub has_steps_left: bool,
}

/// Who is there at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Census {
    /// Members and newcomers, the coordinator included.
    pub present: usize,
    pub has_newcomer: bool,
    /// Whether a newcomer's devices have been measured, so that it could be planned for at once.
    pub has_profiled_newcomer: bool,
    /// Whether a host that runs workers has asked to leave.
    pub has_leaver: bool,
    /// Whether the coordinator has more than one device, so that it could lose one and go on.
    pub has_spare_local_device: bool,
    /// How many members, and devices of members, have gone since the run's start.
    pub losses: usize,
}

/// All that the machine can know of the run at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Observation {
    /// The time since any fixed moment.
    pub now: Duration,
    pub census: Census,
    pub is_stop_requested: bool,
    /// The last step whose weights the workers hold.
    pub done: u64,
    /// The step of the newest checkpoint on the disk.
    pub saved: Option<u64>,
    /// Whether the last step is done, and has been evaluated if it is to be.
    pub is_complete: bool,
    /// Whether the run has changed its plan on the same hosts, and no step has ended since.
    pub has_untried_change: bool,
}

/// What the coordinator is to do next.
#[derive(Clone, Debug, PartialEq)]
pub enum Instruction {
    /// Let [`WAIT_INTERVAL`] pass.
    Wait,
    /// Choose a layout for the members, to go on from the newest checkpoint.
    Plan(PlanOptions),
    /// Start workers under that layout, from the newest checkpoint.
    StartWorkers {
        save_after_first_step: bool,
    },
    /// Take steps until an evaluation or a save is due, or the machine wants a pause.
    Train,
    /// Admit the profiled newcomers, and find out whether a layout with them would be better.
    CompareLayouts,
    /// Try once to save the last step.
    TrySave,
    /// Save the last step, however long the disk takes to have room.
    SaveToStop,
    /// After an error, save the last step if the workers still hold it whole.
    SaveAfterError,
    /// Save the last step, and write the result.
    WriteResult,
    StopWorkers,
    /// Wait until every member has answered or been given up, and remove what has gone.
    FindLosses,
    End(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PlanOptions {
    pub admit_newcomers: bool,
    /// Whether pins may be dropped, because the hosts are not those that they were meant for.
    pub may_drop_pins: bool,
    /// Whether the routes between hosts are to be found anew.
    pub forget_routes: bool,
    /// Whether the untried change has failed, so that the layout before it is to go on.
    pub undo_change: bool,
}

/// How an instruction has ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Done,
    /// The answer to [`Instruction::CompareLayouts`] if a change would pay.
    BetterLayoutFound,
    /// An answer to [`Instruction::Train`]: the last step has been saved, so that the workers can
    /// start again with their layers moved.
    SavedToMoveLayers,
    Failed(Error),
}

impl From<Result<()>> for Outcome {
    fn from(result: Result<()>) -> Self {
        result.map_or_else(Self::Failed, |()| Self::Done)
    }
}

/// How a run ends.
#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    Finished,
    /// It was asked to stop. A resume goes on from its newest checkpoint.
    Stopped,
    /// It was asked to stop, and a fault came before it could save. Unlike a fault by itself, this
    /// must not make a script start the run again.
    StoppedAfterFault(Error),
    /// Some of a launcher's tasks never came.
    TasksMissing {
        tasks: usize,
        waited: Duration,
    },
    Failed(Error),
}
