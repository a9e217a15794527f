//! Copies of a run's newest checkpoint on other hosts, from which it can go on without its coordinator.
//!
//! An agent's `keeper` asks for one chunk at a time, and puts them into its `folder`. For each such
//! agent the coordinator has a `sender`, which answers from the run's `source`. Both are threads of
//! their own, so neither disk can hold up a step or a heartbeat. `protocol` has what they say.

mod folder;
mod keeper;
mod protocol;
mod sender;
mod source;
#[cfg(test)]
mod tests;

pub(super) use folder::CopyFolder;
pub(super) use keeper::CopyKeeper;
pub(super) use protocol::{CopyReply, CopyRequest};
pub(super) use sender::CopySender;
pub(super) use source::CopySource;
