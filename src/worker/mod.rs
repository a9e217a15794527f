//! One worker: a thread that owns a device, runs a schedule's actions and updates its shards.
//!
//! Read `protocol` for what a worker is told, `worker` for the training step, `executor` for the
//! actions, `sync` for how gradients and weights travel, and `mailbox` for how it waits. State
//! comes from the coordinator through `supply` and `load`, and goes back through `copy`.

mod copy;
mod executor;
mod heartbeat;
mod inspect;
mod load;
mod mailbox;
mod protocol;
mod report;
mod scales;
mod sync;
mod threads;
mod timeline;
mod weight_cache;
mod weight_server;
mod worker;

pub use copy::receive_copy;
pub use heartbeat::Heartbeat;
pub use mailbox::{Address, Mailbox, ReplySink};
pub use protocol::{Command, GradSync, Reply, Report, StepRequest, Task, Verdict, Wanted};
pub use sync::BUCKETS_IN_FLIGHT;
pub use threads::{Liveness, WorkerThreads};
pub use weight_cache::WeightCache;
pub use weight_server::WeightServer;
pub use worker::{Setup, Worker};
