//! Which cuts between stages carry f16.
//!
//! The search counts f16 on every cut that may have it. Rounding is only worth a gain, so the cuts
//! that the step does not wait for then go back to f32.

use std::collections::{BTreeMap, BTreeSet};

use super::context::PlanningContext;
use super::layout::ScheduledLayout;
use super::simulate::simulate;
use crate::planner::{Hardware, Workload};
use crate::schedule::{Cut, Plan};

/// The share by which f32 on some cuts may lengthen a step that does not count as waiting for them.
const NEGLIGIBLE_WAIT: f64 = 0.01;

/// The cuts of `plan` that should carry f16.
pub fn choose_f16_cuts(workload: &Workload, hardware: &Hardware, plan: &Plan) -> BTreeSet<Cut> {
    let all = plan.cuts();
    match workload.f16_cuts {
        Some(true) => return all,
        None if !all.is_empty() => {}
        _ => return BTreeSet::new(),
    }
    let mut context = PlanningContext::new(workload, hardware);
    let loads = loads(&context, plan);
    let from_load = |least: f64| all.iter().copied().filter(|cut| loads[cut] >= least).collect();
    let scheduled = ScheduledLayout::from_plan(plan);
    let mut step_seconds = |cuts: BTreeSet<Cut>| {
        context.set_f16_cuts(plan, &cuts);
        simulate(&context, &scheduled).step_seconds
    };
    let limit = (1.0 + NEGLIGIBLE_WAIT) * step_seconds(all.clone());

    // The busiest cuts come first, so a bisection finds the fewest with a few simulations.
    let mut thresholds: Vec<_> = loads.values().copied().chain([f64::INFINITY]).collect();
    thresholds.sort_by(|a, b| b.total_cmp(a));
    thresholds.dedup();
    let lowest = thresholds.len() - 1;
    let too_high =
        thresholds[..lowest].partition_point(|&least| step_seconds(from_load(least)) > limit);
    from_load(thresholds[too_high])
}

/// For how long each cut's link carries its rows in a step, both ways.
fn loads(context: &PlanningContext, plan: &Plan) -> BTreeMap<Cut, f64> {
    let mut loads = BTreeMap::new();
    for replica in &plan.replicas {
        let bytes = context.activation_bytes(replica.examples);
        for cut in replica.cuts() {
            let [a, b] = cut.ranks().map(|rank| plan.devices[rank]);
            *loads.entry(cut).or_default() +=
                context.sending_seconds(a, b, bytes) + context.sending_seconds(b, a, bytes);
        }
    }
    loads
}
