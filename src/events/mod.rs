//! How the library tells of its progress without printing: typed events, sent to a sink.

mod best_step;
mod event;
mod long_task;
mod plan_change;
mod sink;
mod step_record;
mod warning;
mod worker_stats;

pub use best_step::{BestPlace, BestStep, Score};
pub use event::{Event, LongTask, Subject};
pub use long_task::TaskProgress;
pub use plan_change::{ChangeCause, DeviceSpeed, PlanChange};
#[cfg(test)]
pub use sink::record;
pub use sink::{EventSink, emit, inherit_sink, set_event_sink, warn};
pub use step_record::{Rewards, StepRecord};
pub use warning::Warning;
pub use worker_stats::{Activity, Span, WorkerStats};
