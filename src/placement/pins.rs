//! Whether a plan keeps the user's pins.

use crate::planner::Pins;
use crate::schedule::{Kind, Offload, Plan, ReplicaPlan, ScheduleChoice};
use crate::setting::{self, Setting};

/// The settings of those `pins` that `plan` does not keep.
pub fn broken_pins(plan: &Plan, pins: &Pins) -> Vec<Setting> {
    let Plan { replicas, micro_batch_size, barrier, .. } = plan;
    let as_scheduled = |replica: &ReplicaPlan| match &pins.schedule {
        ScheduleChoice::Kind(kind) => *kind == Kind::Auto || replica.kind == kind.to_string(),
        ScheduleChoice::Given(_, schedule) => replica.schedule == *schedule,
    };
    let stages = || replicas.iter().flat_map(|replica| &replica.stages);
    let offloads = stages().any(|stage| stage.offload != Offload::default());
    let recomputes_as = |pinned| stages().all(|stage| stage.recompute == pinned);
    let kept = [
        (setting::DP, pins.dp.is_none_or(|dp| dp == replicas.len())),
        (setting::PP, pins.pp.is_none_or(|pp| replicas.iter().all(|own| own.ranks.len() == pp))),
        (setting::SCHEDULE, replicas.iter().all(as_scheduled)),
        (
            setting::MICRO_BATCH_SIZE,
            pins.micro_batch_size.is_none_or(|size| size == *micro_batch_size),
        ),
        (setting::RECOMPUTE, pins.recompute.is_none_or(recomputes_as)),
        (setting::OFFLOAD, pins.offload.is_none_or(|pinned| pinned == offloads)),
        (setting::OPTIMIZER_BARRIER, pins.barrier.is_none_or(|pinned| pinned == *barrier)),
    ];
    kept.into_iter().filter_map(|(setting, is_kept)| (!is_kept).then_some(setting)).collect()
}
