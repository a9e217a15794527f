//! From devices and their measurements to a layout: which device runs which layers, and in what
//! precision.
//!
//! The `placer` is the way in. It keeps a checkpoint's layout while that suits, and otherwise chooses a
//! `precision` and has `search` put a `request` to the planner, within the user's `constraints` and
//! the `host_memory` that checkpoints need. `plan_file` stores a `layout` and reads it back. A job
//! that does not fit gets `advice`.
//!
//! While a run trains, `changes` alters its layout as `rebalance` advises or the file of a `replay`
//! says, and keeps the `history` of its layouts.

mod advice;
mod assignments;
mod changes;
mod constraints;
mod history;
mod host_memory;
mod layout;
mod pins;
mod placer;
mod plan_file;
mod precision;
mod rebalance;
mod replay;
mod request;
mod search;

pub use changes::Rebalancer;
pub use layout::Layout;
pub use placer::{Placer, forecast_described};
pub use rebalance::{Controller, Problem};
pub use request::{Lengths, PlanRequest, TIMING_UNCERTAINTY};
