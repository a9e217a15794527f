//! What the search promises as offers grow, and how much work it takes.

use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::planner::candidate::CandidateBuilder;
use crate::planner::context::PlanningContext;
use crate::planner::finalist::{Scheduling, evaluate};
use crate::planner::search::{Budget, search};
use crate::planner::sketch::Sketcher;
use crate::planner::{forecast, plan_within};

const SMALL_BUDGET: Budget =
    Budget { at_start: 400_000, for_each_device: 100_000, for_each_early_device: 0 };

/// Unequal devices, `per_host` on each host, of which few or none hold a model of 12 layers.
fn mixed(workload: &Workload, devices: usize, per_host: usize, rate: f64, seed: u64) -> Hardware {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let slowness: Vec<_> = (0..devices).map(|_| rng.random_range(1.0..6.0)).collect();
    let memory: Vec<_> =
        (0..devices).map(|_| *[60, 80, 120, 200].choose(&mut rng).unwrap()).collect();
    let mut hardware = with_memory(cluster(workload, &slowness, rate), &memory);
    for own in 0..devices {
        hardware.devices[own].host = own / per_host;
        hardware.devices[own].host_memory =
            HostMemory { bytes: 40 * MB, holds_device: false, byte_seconds: 1e-10 };
        for other in (0..devices).filter(|other| other / per_host == own / per_host) {
            hardware.links[own][other].bytes_per_second = 1e10;
        }
    }
    Hardware { margin_exponent: 0.1, ..hardware }
}

fn offer(hardware: &Hardware, devices: &[usize]) -> Hardware {
    let links_from = |&from: &usize| devices.iter().map(|&to| hardware.links[from][to]).collect();
    Hardware {
        devices: devices.iter().map(|&own| hardware.devices[own].clone()).collect(),
        links: devices.iter().map(links_from).collect(),
        ..*hardware
    }
}

#[test]
fn a_device_at_the_end_of_an_offer_never_lengthens_the_step() {
    let workload = Workload { f16_cuts: None, ..model(12, 24) };
    // With so little effort the search is far from the best plan, and the promise must still hold.
    for (seed, per_host, rate, pins) in [
        (0, 1, 1e7, free()),
        (1, 4, 1e7, free()),
        (2, 2, 1e9, free()),
        (3, 2, 1e8, of_kind(Kind::OneFOneB, Pins { pp: Some(3), ..free() })),
    ] {
        let hardware = mixed(&workload, 14, per_host, rate, seed);
        let step = |count: usize| {
            let first = offer(&hardware, &Vec::from_iter(0..count));
            let planned = plan_within(&workload, &first, &pins, SMALL_BUDGET);
            planned.map_or(f64::INFINITY, |(_, forecast)| forecast.step_seconds)
        };
        let steps = Vec::from_iter((1..=14).map(step));
        assert!(steps.is_sorted_by(|fewer, more| more <= fewer), "{steps:?}");
        assert!(steps[13] < steps[4], "{steps:?}");
    }
}

#[test]
fn neither_the_order_of_an_offer_nor_a_missing_device_gives_a_clearly_faster_plan() {
    let workload = model(12, 16);
    for (seed, per_host, rate) in [(4, 1, 2e7), (5, 2, 2e8)] {
        let hardware = mixed(&workload, 5, per_host, rate, seed);
        let step = |devices: &[usize]| {
            planned(&workload, &offer(&hardware, devices), &free()).1.step_seconds
        };
        let mut devices = Vec::from_iter(0..5);
        let whole = step(&devices);
        devices.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
        let shuffled = step(&devices);
        let least = whole.min(shuffled).min(step(&devices[1..]));
        assert!(whole.max(shuffled) < 1.03 * least, "{whole} and {shuffled} against {least}");
    }
}

#[test]
fn the_one_good_host_is_found_among_many_on_a_slow_network() {
    let workload = model(12, 24);
    let mut hardware = mixed(&workload, 32, 4, 1e5, 6);
    let good = [16, 17, 18, 19];
    for own in good {
        hardware.devices[own].memory_bytes = Some(400 * MB);
        hardware.devices[own].layers =
            cluster(&workload, &[0.9], FAST_LINK).devices.remove(0).layers;
    }
    let (mut plan, _) = plan_within(&workload, &hardware, &free(), SMALL_BUDGET).unwrap();
    plan.devices.sort_unstable();
    assert_eq!(plan.devices, good);
}

#[test]
fn the_work_stays_within_its_budget_however_many_devices_and_layers_there_are() {
    for (devices, layers) in [(16, 12), (64, 12), (16, 200)] {
        let workload = model(layers, 32);
        let hardware = with_memory(mixed(&workload, devices, 4, 1e8, 7), &[8 * layers as u64]);
        let context = PlanningContext::new(&workload, &hardware);
        search(&context, &free(), SMALL_BUDGET).unwrap();
        // The last piece of work may overdraw the budget.
        let allowed = SMALL_BUDGET.for_devices(devices);
        let spent = context.effort_spent();
        assert!(spent < allowed + allowed / 4, "{spent} for {devices} devices, {layers} layers");
    }
}

#[test]
fn the_work_of_cutting_a_pipeline_grows_about_as_its_layers_do() {
    let [few, many] = [80, 640].map(|layers| {
        let workload = model(layers, 16);
        let hardware = cluster(&workload, &[1.0, 3.0, 2.0, 6.0], FAST_LINK);
        let context = PlanningContext::new(&workload, &hardware);
        let pins = of_kind(Kind::OneFOneB, Pins { micro_batch_size: Some(1), ..free() });
        let candidates = CandidateBuilder::new(&context, &pins).candidates(&vec![vec![0, 1, 2, 3]]);
        let stages = &candidates[0].layout.replicas[0].stages;
        assert!(stages[0].layers.len().abs_diff(layers / 2) <= 1, "{stages:?}");
        context.effort_spent()
    });
    // Each doubling of the layers also adds one short pass.
    assert!(many <= 10 * few, "{few} and {many}");
}

#[test]
fn a_sketch_comes_close_to_the_simulation() {
    let workload = model(12, 48);
    let pins = free();
    let groupings =
        [vec![vec![0, 1, 2, 3]], vec![vec![0, 4, 1, 5]], vec![vec![0, 1, 2], vec![4, 5, 6, 7]]];
    for (rate, groups) in
        [3e6, 1e8, 1e10].into_iter().flat_map(|rate| groupings.iter().map(move |own| (rate, own)))
    {
        let hardware = mixed(&workload, 8, 2, rate, 8);
        let context = PlanningContext::new(&workload, &hardware);
        let sketch = Sketcher::new(&context, &pins).sketch(groups, 1, None);
        let builder = CandidateBuilder::new(&context, &pins);
        let draft = builder.draft_of(&sketch).unwrap();
        let simulated = evaluate(&builder, draft, Scheduling::Quick(&[]), f64::INFINITY).unwrap();
        let ratio = sketch.score.cost / simulated.cost;
        assert!((0.88..1.12).contains(&ratio), "{ratio} for {groups:?} at {rate}");
    }
}

#[test]
fn slow_devices_come_first_where_their_memory_spares_the_fast_ones_recomputing() {
    let mut workload = model(12, 48);
    workload.parameters.iter_mut().for_each(|size| size.numbers /= 16);
    let hardware = with_memory(cluster(&workload, &[1.0, 1.5, 3.0], FAST_LINK), &[13]);
    let (plan, predicted) = planned(&workload, &hardware, &free());
    assert_eq!(plan.devices, [2, 1, 0]);
    assert_eq!(forecast(&workload, &hardware, &plan).speed_share.recomputation, 0.0);
    assert!(predicted.speed_share.reached > 0.9, "{predicted}");
}
