//! Where a run stands, for those who look at it from outside.
//!
//! The coordinator keeps a `board` up to date. Its `snapshot` is what `motley status` shows, from the
//! run's folder or through the ticket, and other hosts are sent the part on progress. The board also
//! collects each `mark` for the report. `pace` gives the speed and the time left.

mod board;
mod mark;
mod pace;
mod snapshot;

pub use board::StatusBoard;
pub use mark::{Mark, MarkKind};
pub use pace::Pace;
pub use snapshot::{HostState, HostStatus, RunProgress, RunState, Status, WorkerStatus};
