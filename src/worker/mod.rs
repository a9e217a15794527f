//! One worker: a thread that owns a device, runs a schedule's actions and updates its shards.
//!
//! Read these first, in this order:
//!
//! - `protocol`: what the coordinator and a worker tell each other.
//! - `command_loop`: the loop over commands, and the training step.
//! - `executor`: the forward and backward actions of one step.
//! - `event_loop`: how a worker waits, and what it does with whatever arrives meanwhile.
//!
//! Each of these parts owns its state and never waits for another rank. It is passed the
//! `WorkerContext`, which holds the device and the means to start transfers.
//!
//! - `parameter_store`: the weights, gradients and optimizer shards on the device.
//! - `activations`: activations and their gradients, on their way between pipeline stages.
//! - `gradient_sync`: the reduce-scatter that sums each gradient on its owner.
//! - `weight_sync`: the all-gather that gives updated weights to all replicas.
//! - `weight_loader`: the starting values, which come from the coordinator's `weight_server`.
//! - `layer_fetcher`: the copies of offloaded layers, for one pass.
//! - `pair_scores`: what an objective makes of a microbatch's preference pairs.
//! - `reporter`: the report that ends a step.

mod activations;
mod bucket_queue;
mod channel;
mod command_loop;
mod context;
mod copy;
mod event_loop;
mod executor;
mod gradient_sync;
mod heartbeat;
mod layer_fetcher;
mod mailbox;
mod pair_scores;
mod parameter_store;
mod protocol;
mod reporter;
mod setup;
mod span_recorder;
mod spans_by_age;
mod threads;
mod transfer;
mod weight_cache;
mod weight_loader;
mod weight_server;
mod weight_sync;

pub use bucket_queue::BUCKETS_IN_FLIGHT;
pub use copy::receive_copy;
pub use heartbeat::Heartbeat;
pub use mailbox::ReplySink;
pub use protocol::{
    BalancePass, Command, GradSync, PairScore, Reply, Report, StepRequest, Task, Verdict, Wanted,
};
pub use setup::Setup;
pub use threads::{Liveness, WorkerThreads};
pub use weight_cache::WeightCache;
pub use weight_server::WeightServer;
