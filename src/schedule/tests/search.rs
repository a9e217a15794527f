//! How good the search is: against every possible order where that can be listed, and on costs
//! that the fixed kinds handle badly.

use proptest::prelude::*;

use super::{any_costs, equal, reference, seeded, step_time, time_of};
use crate::schedule::costs::PipelineCosts;
use crate::schedule::simulate::Simulator;
use crate::schedule::step_time_lower_bound;
use crate::schedule::{Action, Costs, Kind, Schedule, Work, generate};

/// Every row for one stage that takes the microbatches in order.
fn all_rows(stage: usize, microbatches: usize, done: [usize; 3]) -> Vec<Vec<Action>> {
    if done[2] == microbatches {
        return vec![Vec::new()];
    }
    let mut rows = Vec::new();
    for (phase, available) in [microbatches, done[0], done[1]].into_iter().enumerate() {
        if done[phase] < available {
            let first = Action::new(stage, Work::ALL[phase], done[phase]);
            let mut next = done;
            next[phase] += 1;
            let rests = all_rows(stage, microbatches, next).into_iter();
            rows.extend(rests.map(|rest| [vec![first], rest].concat()));
        }
    }
    rows
}

fn optimum_on_two_devices(microbatches: usize, costs: &Costs) -> f64 {
    let pipeline = PipelineCosts::new(costs, &[0, 1], microbatches);
    let [firsts, seconds] = [0, 1].map(|stage| all_rows(stage, microbatches, [0; 3]));
    let pairs = firsts.iter().flat_map(|a| seconds.iter().map(|b| [a.clone(), b.clone()]));
    let mut simulator = Simulator::default();
    let fitting = pairs.filter(|rows| pipeline.overflow(rows).is_none());
    fitting.filter_map(|rows| simulator.run(&pipeline, &rows)).fold(f64::INFINITY, f64::min)
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn the_search_finds_the_optimum_of_a_tiny_pipeline(costs in any_costs(Just(2))) {
        let found = time_of(Kind::Zb, 3, &costs);
        let optimum = optimum_on_two_devices(3, &costs);
        prop_assert!(found <= optimum + 1e-6, "{found} against {optimum}");
    }

    #[test]
    fn no_schedule_beats_the_lower_bound(
        costs in any_costs(1..=4_usize), spare in 0..3_usize, microbatches in 1..4_usize, seed: u64,
    ) {
        // A span can be cut short by beginning with a late microbatch, which the search never does.
        let costs = Costs { barrier: costs.barrier || microbatches > 1, ..costs };
        let devices = costs.devices.len();
        let schedule = Schedule::random(devices, devices + spare, microbatches, seed);
        let bound = step_time_lower_bound(&PipelineCosts::new(&costs, schedule.placement(), microbatches));
        let time = step_time(&schedule, &costs);
        prop_assert!(bound <= time + 1e-9, "{bound} against {time}");
    }
}

fn unequal() -> Costs {
    let mut costs = equal(4, [1.0; 3], 5.0, 8.0);
    let times = [[8.0, 9.0, 5.0], [10.0, 11.0, 7.0], [9.0, 10.0, 6.0], [13.0, 14.0, 9.0]];
    for (device, times) in costs.devices.iter_mut().zip(times) {
        [device.forward, device.backward_input, device.backward_weight] = times;
    }
    costs
}

#[test]
fn the_slowest_device_never_idles_where_the_fixed_kinds_make_it() {
    let busy = 12.0 * (13.0 + 14.0 + 9.0);
    assert!((time_of(Kind::Zb, 12, &unequal()) - busy).abs() < 1e-6);
    assert!(time_of(Kind::ZbH2, 12, &unequal()) > 1.05 * busy);
}

#[test]
fn the_same_costs_give_the_same_schedule() {
    let costs = Costs { latency: 9.0, ..unequal() };
    assert_eq!(generate(Kind::ZbV, 8, &costs), generate(Kind::ZbV, 8, &costs));
}

#[test]
fn without_a_limit_memory_does_not_grow_with_the_microbatches() {
    let costs = equal(4, [10.0, 11.0, 7.0], 1.0, f64::INFINITY);
    for kind in [Kind::Zb, Kind::ZbV] {
        let (_, peaks) = reference(&generate(kind, 40, &costs).unwrap().1, &costs);
        assert!(peaks.iter().all(|&peak| peak <= 12.0 + 1e-9), "{kind}: {peaks:?}");
    }
}

#[test]
fn less_memory_than_1f1b_costs_time_in_proportion() {
    // By Little's law, 5 in flight instead of 6 need a fifth longer.
    let full = time_of(Kind::ZbH1, 24, &equal(6, [1.0; 3], 0.0, 6.0));
    assert!(time_of(Kind::Zb, 24, &equal(6, [1.0; 3], 0.0, 5.0)) <= 1.2 * full);
}

#[test]
fn the_backward_stays_whole_when_w_would_keep_too_much() {
    let mut costs = equal(2, [1.0; 3], 0.0, 1.0);
    costs.devices[1].memory_weight = 3.0;
    let csv = generate(Kind::Zb, 2, &costs).unwrap().1.to_csv();
    assert_eq!(csv, "0F0,0I0,0W0,0F1,0I1,0W1\n1F0,1B0,1F1,1B1\n");
}
