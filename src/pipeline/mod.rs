//! One worker: a thread that owns a device, runs a schedule's actions and updates its shards.
//!
//! Read `protocol` for what a worker is told, `worker` for the training step, `executor` for the
//! actions, `sync` for how gradients and weights travel, and `mailbox` for how it waits.

mod executor;
mod inspect;
mod mailbox;
mod protocol;
mod pulse;
mod report;
mod sync;
mod timeline;
mod worker;

pub use mailbox::{Address, Mailbox};
pub use protocol::{Command, GradSync, Order, Overflow, Reply, Report, Source, Task, Verdict};
pub use pulse::Pulse;
pub use timeline::{Activity, Span};
pub use worker::{Setup, Worker};
