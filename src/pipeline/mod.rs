//! One worker: a thread that owns a device, runs a schedule's actions and updates its shards.
//!
//! Read `protocol` for what a worker is told, `worker` for the training step, `executor` for the
//! actions, `sync` for how gradients and weights travel, and `mailbox` for how it waits. State
//! comes from the coordinator through `supply` and `load`, and goes back through `copy`.

mod copy;
mod executor;
mod inspect;
mod load;
mod mailbox;
mod protocol;
mod pulse;
mod report;
mod scales;
mod supply;
mod sync;
mod timeline;
mod weight_cache;
mod worker;

pub use copy::receive_copy;
pub use mailbox::{Address, Mailbox, ReplySink};
pub use protocol::{Command, GradSync, Order, Reply, Report, Task, Verdict, Wanted};
pub use pulse::Pulse;
pub use supply::Stock;
pub use sync::BUCKETS_IN_FLIGHT;
pub use timeline::{Activity, Span};
pub use weight_cache::WeightCache;
pub use worker::{Setup, Worker};
