//! Where cuts carry f16.

use super::*;
use crate::planner::{forecast, reshare};
use crate::schedule::Cut;

/// A pipeline of three devices, of which device 0 has links of `slow` bytes a second.
fn planned_with(f16_cuts: Option<bool>, slow: f64) -> (Plan, Forecast) {
    let workload = Workload { f16_cuts, ..model(6, 24) };
    let mut hardware = cluster(&workload, &[1.0; 3], FAST_LINK);
    for other in [1, 2] {
        hardware.links[0][other].bytes_per_second = slow;
        hardware.links[other][0].bytes_per_second = slow;
    }
    let (plan, predicted) = planned(&workload, &hardware, &pinned(3, 1));
    let stored = forecast(&Workload { f16_cuts: Some(false), ..workload }, &hardware, &plan);
    assert_eq!(stored.step_seconds, predicted.step_seconds, "a stored plan keeps its cuts");
    (plan, predicted)
}

#[test]
fn only_the_cuts_that_a_step_waits_for_take_f16() {
    let (plan, narrow) = planned_with(None, 2e6);
    let has_slow_link = |cut: &Cut| cut.ranks().iter().any(|&rank| plan.devices[rank] == 0);
    assert_eq!(plan.f16_cuts, plan.cuts().into_iter().filter(has_slow_link).collect());
    assert_eq!(narrow.f16_cuts.len(), plan.f16_cuts.len());

    let (plan, wide) = planned_with(Some(false), 2e6);
    assert!(plan.f16_cuts.is_empty());
    assert!(narrow.step_seconds < 0.6 * wide.step_seconds, "{narrow}{wide}");
    assert!(planned_with(None, FAST_LINK).0.f16_cuts.is_empty());
}

#[test]
fn new_shares_follow_the_types_of_the_plans_own_cuts() {
    let workload = model(4, 48);
    let mut hardware = cluster(&workload, &[1.0; 4], FAST_LINK);
    let (mut plan, _) = planned(&workload, &hardware, &pinned(2, 2));
    // Both replicas wait for their cuts, and only the first has halved its traffic.
    hardware.links.iter_mut().flatten().for_each(|link| link.bytes_per_second = 1e6);
    plan.f16_cuts = plan.replicas[0].cuts().collect();
    for f16_cuts in [Some(false), None] {
        let workload = Workload { f16_cuts, ..workload.clone() };
        let shares = shares(&reshare(&workload, &hardware, &plan, &free().schedule));
        assert!(2 * shares[0] > 3 * shares[1], "{shares:?}");
    }
}

#[test]
fn a_pin_takes_f16_on_fast_links_too_and_the_plan_stores_it() {
    let mut plan = planned_with(Some(true), FAST_LINK).0;
    let mut stored = serde_json::json!(plan);
    assert_eq!(stored["f16_cuts"], serde_json::json!([[0, 1], [1, 2]]));
    assert_eq!(serde_json::from_value::<Plan>(stored.clone()).unwrap(), plan);

    stored.as_object_mut().unwrap().remove("f16_cuts");
    assert!(serde_json::from_value::<Plan>(stored).unwrap().f16_cuts.is_empty());
    plan.f16_cuts.insert(Cut::between(0, 2));
    assert!(plan.check(6).is_err());
}
