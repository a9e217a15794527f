//! Shared helpers of the schedule tests, and a second, slow simulator that the real one is compared
//! with.

mod files;
mod kinds;
mod search;

use std::collections::HashMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::costs::PipelineCosts;
use super::simulate::Simulator;
use super::{Action, Costs, DeviceCosts, Kind, Schedule, Work, generate};
use crate::ids::Stage;

fn seeded(cases: u32) -> ProptestConfig {
    let defaults = ProptestConfig::default();
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..defaults }
}

/// Describes equal devices, from the times of F, I and W and a memory limit in microbatches.
fn equal(devices: usize, [forward, input, weight]: [f64; 3], latency: f64, limit: f64) -> Costs {
    let device = DeviceCosts {
        forward,
        backward_input: input,
        backward_weight: weight,
        memory_forward: 1.0,
        memory_weight: 0.4,
        memory_limit: limit,
    };
    Costs { devices: vec![device; devices], latency, ..Costs::uniform(devices) }
}

/// Generates unequal devices with room for at least one microbatch. Some gradients take no time,
/// and some W keep more memory than their F did.
fn any_costs(devices: impl Strategy<Value = usize>) -> impl Strategy<Value = Costs> {
    let or_zero = |most: f64| prop_oneof![1 => Just(0.0), 6 => 0.1..most];
    let room = prop_oneof![Just(1.0), 1.0..12.0, Just(f64::INFINITY)];
    let device = (0.1..3.0, or_zero(3.0), or_zero(3.0), 0.1..2.0, or_zero(2.5), room).prop_map(
        |(forward, backward_input, backward_weight, memory_forward, memory_weight, room)| {
            DeviceCosts {
                forward,
                backward_input,
                backward_weight,
                memory_forward,
                memory_weight,
                memory_limit: room * memory_forward,
            }
        },
    );
    let devices = devices.prop_flat_map(move |count| prop::collection::vec(device.clone(), count));
    (devices, or_zero(2.0), any::<bool>()).prop_map(|(devices, latency, barrier)| Costs {
        devices,
        latency,
        barrier,
    })
}

fn step_time(schedule: &Schedule, costs: &Costs) -> f64 {
    let pipeline = PipelineCosts::new(costs, schedule.placement(), schedule.microbatches());
    Simulator::default().run(&pipeline, schedule.rows()).unwrap()
}

fn time_of(kind: Kind, microbatches: usize, costs: &Costs) -> f64 {
    step_time(&generate(kind, microbatches, costs).unwrap().1, costs)
}

/// Computes the step time and each device's peak memory straight from the definitions.
fn reference(schedule: &Schedule, costs: &Costs) -> (f64, Vec<f64>) {
    let mut sent: HashMap<(usize, bool, usize), f64> = HashMap::new();
    let mut spans = vec![(0.0, 0.0); schedule.devices()];
    let mut peaks = vec![0.0_f64; schedule.devices()];
    // Each sweep settles at least one more action, and the last changes nothing.
    loop {
        let before = sent.clone();
        for (device, row) in schedule.rows().iter().enumerate() {
            let cost = costs.devices[device];
            let stage_count =
                schedule.placement().iter().filter(|&&home| home == device).count() as f64;
            let mut clock = 0.0_f64;
            let mut memory = 0.0;
            for (index, action) in row.iter().enumerate() {
                let stage = action.stage.0;
                let microbatch = action.microbatch.0;
                let (time, growth) = match action.work {
                    Work::Forward => (cost.forward, cost.memory_forward),
                    Work::Input => (cost.backward_input, cost.memory_weight - cost.memory_forward),
                    Work::Weight => (cost.backward_weight, -cost.memory_weight),
                    Work::Backward => {
                        (cost.backward_input + cost.backward_weight, -cost.memory_forward)
                    }
                };
                let forward = action.work == Work::Forward;
                let source = if forward { stage.wrapping_sub(1) } else { stage + 1 };
                let communicates = action.work != Work::Weight;
                if let Some(end) = sent.get(&(source, forward, microbatch)).filter(|_| communicates)
                {
                    let remote = schedule.placement()[source] != device;
                    clock = clock.max(end + if remote { costs.latency } else { 0.0 });
                }
                if index == 0 {
                    spans[device].0 = if costs.barrier { 0.0 } else { clock };
                }
                clock += time / stage_count;
                memory += growth / stage_count;
                peaks[device] = peaks[device].max(memory);
                if communicates {
                    sent.insert((stage, forward, microbatch), clock);
                }
            }
            spans[device].1 = clock;
        }
        if sent == before {
            return (spans.iter().map(|(start, end)| end - start).fold(0.0, f64::max), peaks);
        }
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn the_simulator_agrees_with_the_definitions(
        costs in any_costs(1..=4_usize), spare in 0..4_usize, microbatches in 1..5_usize, seed: u64,
    ) {
        let devices = costs.devices.len();
        let schedule = Schedule::random(devices, devices + spare, microbatches, seed);
        prop_assert!((step_time(&schedule, &costs) - reference(&schedule, &costs).0).abs() < 1e-9);
    }

    #[test]
    fn auto_is_the_fastest_and_every_kind_fits_or_its_message_names_the_fix(
        costs in any_costs(1..=4_usize), microbatches in 1..8_usize,
    ) {
        let auto = time_of(Kind::Auto, microbatches, &costs);
        for kind in Kind::ALL.into_iter().filter(|&kind| kind != Kind::Auto) {
            match generate(kind, microbatches, &costs) {
                Ok((_, schedule)) => {
                    let (time, peaks) = reference(&schedule, &costs);
                    prop_assert_eq!(schedule.microbatches(), microbatches);
                    prop_assert!(auto <= time + 1e-6, "{kind} takes {time}, and auto {auto}");
                    for (peak, device) in peaks.into_iter().zip(&costs.devices) {
                        prop_assert!(peak <= device.memory_limit + 1e-9, "{kind} holds {peak}");
                    }
                }
                Err(error) => {
                    prop_assert!(![Kind::Zb, Kind::ZbV].contains(&kind), "{error}");
                    prop_assert!(error.to_string().contains("use the schedule zb or auto"));
                }
            }
        }
    }
}

#[test]
fn random_schedules_mix_all_work_and_reorder_microbatches() {
    let schedule = Schedule::random(2, 5, 8, 3);
    assert_eq!((schedule.devices(), schedule.stages(), schedule.microbatches()), (2, 5, 8));
    let first_stage = || schedule.rows().iter().flatten().filter(|action| action.stage == Stage(0));
    assert!(Work::ALL.iter().all(|&work| first_stage().any(|action| action.work == work)));
    let forwards = first_stage().filter(|action| action.work == Work::Forward);
    assert!(!forwards.map(|action| action.microbatch).is_sorted());
    assert_ne!(schedule, Schedule::random(2, 5, 8, 4));
}

#[test]
fn an_action_reads_as_it_prints() {
    let action = Action::new(12, Work::Weight, 340);
    assert_eq!(action.to_string(), "12W340");
    assert_eq!("12w340".parse(), Ok(action));
    for text in ["", "F", "0F", "F0", "0X0", "-1F0", "0F1.5", "0FF0", "0F99999999999"] {
        assert!(text.parse::<Action>().is_err(), "{text}");
    }
}
