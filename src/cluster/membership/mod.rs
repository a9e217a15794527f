//! What a run does as hosts come and go, and after a fault. Nothing here reads a clock, touches a
//! socket, sleeps or prints, so `simulation` can take it through thousands of histories in seconds.
//!
//! The `machine` is told how its last instruction ended and what can be observed now, and answers
//! with the next instruction (see `protocol`). `recovery` counts faults for it. A `watchdog` for each
//! connection decides when silence becomes a loss.

mod machine;
mod protocol;
mod recovery;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
mod watchdog;

pub use machine::Membership;
pub use protocol::{
    Census, Ending, Instruction, LaunchMode, MembershipRules, Observation, Outcome, PlanOptions,
    SAVE_RETRY_DELAY, WAIT_INTERVAL,
};
pub use watchdog::{Deadlines, Disconnect, SilenceAlarm, SilenceChange, Watchdog, WatchdogTick};
