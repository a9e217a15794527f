//! Random jobs, whose plans are checked against their pins, their memory, the schedule simulator
//! and a brute-force search.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proptest::{collection, option, sample};

use super::*;
use crate::error::ErrorKind;
use crate::planner::context::PlanningContext;
use crate::planner::layout::ScheduledLayout;
use crate::planner::simulate::simulate;
use crate::planner::{check_feasible, forecast};
use crate::schedule::{Costs, PipelineCosts, ReplicaPlan, StagePlan, generate, step_time};

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

prop_compose! {
    fn any_job(devices: usize, layers: usize)(
        layers in collection::vec((0.3..3.0, [0..20_000_u64, 0..20_000, 0..5_000]), 2..=layers),
        devices in collection::vec((0.5..4.0, 0.0..1e-3, option::of(20..150_u64), 0..3_usize), 1..=devices),
        batch in 1..10_usize,
        is_tied: bool,
        rate in sample::select(vec![1e7, 2e8, 5e9]),
    ) -> (Workload, Hardware) {
        let mut workload = model(layers.len(), batch);
        for (layer, &(_, bytes)) in workload.layers.iter_mut().zip(&layers) {
            let memory = &mut layer.memory;
            [memory.forward_bytes, memory.weight_bytes, memory.scratch_bytes] = bytes;
        }
        let mut hardware = cluster(&workload, &vec![1.0; devices.len()], rate);
        for (device, (slowness, fixed_seconds, memory, host)) in hardware.devices.iter_mut().zip(devices) {
            let pass = |weight: f64| PassTime { fixed_seconds, token_seconds: 1e-5 * weight * slowness };
            device.layers = layers.iter().map(|&(weight, _)| [pass(weight); 3]).collect();
            device.exchange_seconds = 1e-9 * slowness;
            device.memory_bytes = memory.map(|megabytes| megabytes * MB);
            device.host = host;
        }
        (if is_tied { tied(workload) } else { workload }, hardware)
    }
}

prop_compose! {
    fn any_pins()(
        [pp, dp, micro_batch_size] in prop::array::uniform3(option::weighted(0.4, 1..4_usize)),
        [barrier, recompute, offload] in prop::array::uniform3(option::weighted(0.3, any::<bool>())),
        kind in prop_oneof![Just(Kind::Auto), sample::select(&Kind::ALL)],
        from_file in prop::bool::weighted(0.2),
    ) -> Pins {
        let file = || generate(kind, 3, &Costs::uniform(pp.unwrap_or(2))).unwrap().1;
        let schedule =
            if from_file { ScheduleChoice::Given("a.csv".into(), file()) } else { ScheduleChoice::Kind(kind) };
        Pins { pp, dp, micro_batch_size, schedule, barrier, recompute, offload }
    }
}

/// Every way to put `layers` in order into `stages`.
fn splits(layers: usize, stages: usize) -> Vec<Vec<StagePlan>> {
    let stage = |layers| StagePlan::new(layers, false);
    if stages == 1 {
        return vec![vec![stage(0..layers)]];
    }
    let ending_at = |cut: usize| {
        splits(cut, stages - 1)
            .into_iter()
            .map(move |first| [first, vec![stage(cut..layers)]].concat())
    };
    (stages - 1..layers).flat_map(ending_at).collect()
}

/// Every 1F1B plan on up to three devices, with microbatches of one and a barrier.
fn all_plans(workload: &Workload, devices: usize) -> Vec<Plan> {
    let replicas_of = |ranks: std::ops::Range<usize>, examples: usize| -> Vec<ReplicaPlan> {
        let schedule = generate(Kind::OneFOneB, examples, &Costs::uniform(ranks.len())).unwrap().1;
        let replica = |stages| ReplicaPlan {
            examples,
            ranks: ranks.clone().collect(),
            stages,
            kind: "1f1b".into(),
            schedule: schedule.clone(),
        };
        splits(workload.layers.len(), ranks.len()).into_iter().map(replica).collect()
    };
    let mut plans = Vec::new();
    // Each entry has some replicas, the ranks that they take, and the examples that are left.
    let mut unfinished = vec![(Vec::new(), 0, workload.batch_size)];
    while let Some((replicas, ranks, left)) = unfinished.pop() {
        for (end, examples) in
            (ranks + 1..=devices).flat_map(|end| (1..=left).map(move |share| (end, share)))
        {
            let more = replicas_of(ranks..end, examples).into_iter();
            unfinished.extend(
                more.map(|more| ([replicas.clone(), vec![more]].concat(), end, left - examples)),
            );
        }
        let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
        let orders = orders.iter().map(|order| order[..ranks].to_vec());
        for devices in orders.filter(|order| left == 0 && order.iter().all(|&own| own < devices)) {
            plans.push(Plan {
                devices,
                micro_batch_size: 1,
                barrier: true,
                replicas: replicas.clone(),
                f16_cuts: Default::default(),
            });
        }
    }
    plans
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn every_plan_keeps_its_pins_and_fits_and_a_message_blames_memory_only_if_that_is_short(
        (mut workload, mut hardware) in any_job(4, 7),
        pins in any_pins(),
        token_bytes in 0..30_000_u64,
        most_tokens in 50..400_u64,
        host_megabytes in 0..60_u64,
        frozen in any::<[bool; 7]>(),
    ) {
        for (size, _) in workload.parameters.iter_mut().zip(frozen).filter(|(_, is_frozen)| *is_frozen) {
            *size = ParameterSize { numbers: 4 * size.numbers, gradient_bytes: 0, state_bytes: 0, state_bytes_without_barrier: 0, ..*size };
        }
        for device in &mut hardware.devices {
            device.host_memory = HostMemory { bytes: host_megabytes * MB, holds_device: false, byte_seconds: 1e-10 };
        }
        workload.layers.last_mut().unwrap().memory.workspace = Workspace { token_bytes, most_tokens };
        let hardware = Hardware { margin_exponent: 0.1, ..hardware };
        match plan(&workload, &hardware, &pins) {
            Ok((plan, predicted)) => {
                check(&workload, &hardware, &pins, &plan, &predicted);
                prop_assert_eq!(forecast(&workload, &hardware, &plan).step_seconds, predicted.step_seconds);
            }
            Err(error) => {
                let unlimited = vec![None; hardware.devices.len()];
                let is_memory = check_feasible(&workload, &unlimited, &pins).is_ok();
                prop_assert_eq!(is_memory, error.to_string().contains("too large"));
                // Only what no number of devices could run may be a wrong input.
                let plenty_would_do = check_feasible(&workload, &[None; 64], &pins).is_ok();
                let is_wrong_input = error.kind() == ErrorKind::Input && !plenty_would_do;
                prop_assert!(error.kind() == ErrorKind::DoesNotFit || is_wrong_input, "{error}");
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn the_search_comes_close_to_brute_force((workload, hardware) in any_job(3, 5)) {
        let context = PlanningContext::new(&workload, &hardware);
        let seconds = |plan: &Plan| {
            let scheduled = ScheduledLayout::from_plan(plan);
            let fits = scheduled.peak_bytes(&context).iter().zip(&context.devices).all(|(&peak, own)| peak.device_bytes <= own.memory);
            fits.then(|| simulate(&context, &scheduled).step_seconds)
        };
        let best = all_plans(&workload, hardware.devices.len()).iter().filter_map(seconds).reduce(f64::min);
        let pins = Pins { micro_batch_size: Some(1), barrier: Some(true), recompute: Some(false), ..free() };
        let found = plan(&workload, &hardware, &of_kind(Kind::OneFOneB, pins)).ok();
        let found = found.map(|(_, forecast)| forecast.step_seconds);
        prop_assert_eq!(found.is_some(), best.is_some());
        prop_assert!(found <= best.map(|best| 1.03 * best), "{found:?} against {best:?}");
    }

    #[test]
    fn a_margin_never_makes_a_plan_slower_than_one_device((workload, hardware) in any_job(3, 5)) {
        if let Ok((_, predicted)) = plan(&workload, &Hardware { margin_exponent: 0.5, ..hardware }, &free()) {
            let alone = predicted.single_device.as_ref().map_or(f64::INFINITY, |own| own.step_seconds);
            prop_assert!(predicted.step_seconds <= 1.03 * alone, "{predicted}");
        }
    }

    #[test]
    fn on_free_links_the_step_simulator_agrees_with_the_schedule_simulator(
        kind in sample::select(&Kind::ALL[1..]),
        devices in 1..4_usize,
        batch in 1..9_usize,
    ) {
        let workload = model(devices * kind.stages_per_device(), batch);
        let hardware = cluster(&workload, &vec![1.0; devices], f64::INFINITY);
        let pins = Pins { micro_batch_size: Some(1), barrier: Some(true), ..pinned(devices, 1) };
        let (plan, predicted) = planned(&workload, &hardware, &of_kind(kind, pins));
        let schedule = &plan.replicas[0].schedule;
        let costs = Costs { barrier: true, ..Costs::uniform(devices) };
        let pipeline = PipelineCosts::new(&costs, schedule.placement(), batch);
        let units = step_time(&pipeline, schedule.rows()).unwrap();
        prop_assert!((predicted.step_seconds - units * 1e-3 * kind.stages_per_device() as f64).abs() < 1e-7);
    }
}
