//! The choices that a person would make by hand.

use super::*;
use crate::planner::forecast;
use crate::schedule::{Costs, generate};
use crate::setting::{DP, PP};

fn gain(forecast: &Forecast) -> f64 {
    forecast.single_device.as_ref().unwrap().step_seconds / forecast.step_seconds
}

#[test]
fn one_device_gets_the_plainest_plan() {
    let model = model(6, 8);
    let (plan, forecast) = planned(&model, &cluster(&model, &[1.0], FAST_LINK), &free());
    let replica = &plan.replicas[0];
    assert_eq!((plan.micro_batch_size, plan.barrier, &*replica.kind), (1, true, "1f1b"));
    assert!(!replica.stages[0].recompute);
    assert!((forecast.step_seconds - 8.0 * 6.0 * 3e-3).abs() < 1e-7);
}

#[test]
fn microbatches_grow_only_while_that_saves_time() {
    let model = model(6, 256);
    let size_with = |fixed_seconds| {
        let mut hardware = cluster(&model, &[1.0], FAST_LINK);
        hardware.devices[0]
            .layers
            .iter_mut()
            .flatten()
            .for_each(|pass| pass.fixed_seconds = fixed_seconds);
        planned(&model, &hardware, &free()).0.micro_batch_size
    };
    assert_eq!([1e-6, 1e-4, 1e-2].map(size_with), [1, 16, 256]);
}

#[test]
fn a_slow_device_gets_fewer_layers_or_examples() {
    let model = model(12, 16);
    let hardware = cluster(&model, &[3.0, 1.0], FAST_LINK);
    let plan = planned(&model, &hardware, &pinned(2, 1)).0;
    assert_eq!([0, 1].map(|device| layers_on(&plan, device)), [3, 9]);
    assert_eq!(shares(&planned(&model, &hardware, &pinned(1, 2)).0), [4, 12]);
}

#[test]
fn equal_devices_get_equal_shares_even_if_some_get_none() {
    for (batch, expected) in [(12, [3; 4]), (10, [3, 3, 2, 2]), (2, [1, 1, 0, 0])] {
        let model = model(6, batch);
        let hardware = cluster(&model, &[1.0; 4], FAST_LINK);
        for micro_batch_size in [None, Some(2), Some(64)] {
            let plan = planned(&model, &hardware, &Pins { micro_batch_size, ..pinned(1, 4) }).0;
            assert_eq!((shares(&plan), plan.devices), (expected.to_vec(), vec![0, 1, 2, 3]));
        }
    }
}

#[test]
fn a_device_that_would_slow_the_job_is_left_out_and_the_text_says_why() {
    let model = model(6, 8);
    let (plan, forecast) =
        planned(&model, &cluster(&model, &[1.0, 100.0, 1.0], FAST_LINK), &free());
    assert_eq!(plan.devices, [0, 2]);
    assert!(forecast.left_out[0].starts_with("gpu 1 is left out: it is 100.0 times slower"));

    let (plan, forecast) = planned(&model, &cluster(&model, &[1.0, 1.0], 1e4), &free());
    assert_eq!(plan.devices, [0]);
    assert!(forecast.left_out[0].starts_with("gpu 1 is left out: its link"));

    let (_, forecast) = planned(&model, &cluster(&model, &[1.0, 2.0], 1e4), &free());
    assert!(forecast.left_out[0].contains("2.0 times slower than any device in use, and its link"));
}

#[test]
fn a_device_five_times_slower_still_helps_in_a_pipeline() {
    let model = model(12, 16);
    let (plan, forecast) = planned(&model, &cluster(&model, &[1.0, 5.0], 1e8), &free());
    assert_eq!((plan.replicas.len(), layers_on(&plan, 1)), (1, 2));
    assert!(gain(&forecast) > 1.1, "{forecast}");
}

#[test]
fn a_slow_device_keeps_time_to_spare_under_a_margin() {
    let model = model(12, 126);
    let exact = cluster(&model, &[1.0, 5.0], FAST_LINK);
    let with_margin = Hardware { margin_exponent: 0.1, ..exact.clone() };
    let [tight, loose] = [&exact, &with_margin].map(|own| planned(&model, own, &pinned(1, 2)));
    assert_eq!([shares(&tight.0), shares(&loose.0)], [[105, 21], [106, 20]]);
    assert_eq!(loose.1.step_seconds, forecast(&model, &exact, &loose.0).step_seconds);

    // The margin costs 1% if the timings are right, and saves more if they are a tenth off.
    let really = cluster(&model, &[1.0, 5.5], FAST_LINK);
    let [tight, loose] = [tight, loose].map(|(plan, _)| forecast(&model, &really, &plan));
    assert!(tight.step_seconds > 1.04 * loose.step_seconds, "{tight}{loose}");
}

#[test]
fn a_margin_leaves_equal_devices_their_equal_shares() {
    let model = model(6, 12);
    let hardware = Hardware { margin_exponent: 0.1, ..cluster(&model, &[1.0; 3], FAST_LINK) };
    assert_eq!(shares(&planned(&model, &hardware, &pinned(1, 3)).0), [4; 3]);
}

#[test]
fn exchanging_takes_a_device_s_time_even_on_a_free_link() {
    let model = model(8, 16);
    let mut hardware = cluster(&model, &[1.0; 2], FAST_LINK);
    // For the whole model, as long as four examples.
    hardware.devices[1].exchange_seconds = 12e-9;
    let (plan, forecast) = planned(&model, &hardware, &pinned(1, 2));
    assert_eq!((shares(&plan), plan.devices), (vec![10, 6], vec![0, 1]));
    assert!((forecast.step_seconds - 10.0 * 8.0 * 3e-3).abs() < 1e-4, "{forecast}");
    assert_eq!(planned(&model, &hardware, &free()).0.replicas.len(), 1);
}

#[test]
fn a_slow_link_favours_a_pipeline_over_replicas() {
    let model = model(8, 8);
    let shape = |rate| {
        let plan = planned(&model, &cluster(&model, &[1.0; 2], rate), &free()).0;
        (plan.devices.len(), plan.replicas.len())
    };
    assert_eq!([FAST_LINK, 1e8].map(shape), [(2, 2), (2, 1)]);
}

#[test]
fn a_heavy_head_has_a_stage_nearly_to_itself() {
    let model = model(10, 16);
    let mut hardware = cluster(&model, &[1.0; 2], FAST_LINK);
    for device in &mut hardware.devices {
        device.layers[9].iter_mut().for_each(|pass| pass.token_seconds *= 7.0);
    }
    let plan = planned(&model, &hardware, &of_kind(Kind::Zb, pinned(2, 1))).0;
    assert_eq!(plan.replicas[0].stages[1].layers, 8..10);
}

#[test]
fn a_tied_embedding_on_a_slow_link_stays_on_one_device() {
    let model = tied(model(8, 8));
    let hardware = cluster(&model, &[1.0; 2], 5e7);
    let plan = planned(&model, &hardware, &free()).0;
    assert_eq!((&*plan.replicas[0].kind, plan.holders(0)), ("zb-v", plan.holders(7)));
    assert!(planned(&model, &hardware, &of_kind(Kind::ZbH2, pinned(2, 1))).0.barrier);
}

#[test]
fn the_barrier_goes_only_if_that_gains_and_fits() {
    let model = model(4, 8);
    let hardware = cluster(&model, &[1.0; 4], FAST_LINK);
    let pins = pinned(4, 1);
    assert!(!planned(&model, &hardware, &pins).0.barrier);
    assert!(planned(&model, &with_memory(hardware.clone(), &[20]), &pins).0.barrier);
    assert!(
        planned(&Workload { batch_size: 64, ..model }, &hardware, &of_kind(Kind::GPipe, pins))
            .0
            .barrier
    );
}

#[test]
fn only_the_stage_that_is_short_of_memory_recomputes() {
    let model = model(4, 8);
    let hardware = with_memory(cluster(&model, &[1.0; 2], FAST_LINK), &[35, 60]);
    let plan = planned(&model, &hardware, &of_kind(Kind::GPipe, pinned(2, 1))).0;
    let replica = &plan.replicas[0];
    let recomputing =
        replica.ranks.iter().zip(&replica.stages).filter(|(_, stage)| stage.recompute);
    assert_eq!(recomputing.map(|(&rank, _)| plan.devices[rank]).collect::<Vec<_>>(), [0]);
}

#[test]
fn small_devices_team_up_beside_a_large_one() {
    let model = model(8, 12);
    let hardware = with_memory(cluster(&model, &[1.0; 3], FAST_LINK), &[200, 70, 70]);
    let plan = planned(&model, &hardware, &Pins { dp: Some(2), ..free() }).0;
    assert_eq!(plan.replicas.iter().map(|replica| replica.ranks.len()).collect::<Vec<_>>(), [1, 2]);
    assert_eq!(shares(&plan), [4, 8]);
}

#[test]
fn both_ends_of_a_long_pipeline_have_room_for_their_large_layers() {
    let mut model = model(12, 4);
    [0, 11].into_iter().for_each(|end| model.parameters[end].numbers *= 4);
    let memory = [20, 20, 70, 20, 20, 20, 20, 70, 20, 20, 20, 20];
    let hardware = with_memory(cluster(&model, &[1.0; 12], FAST_LINK), &memory);
    let plan = planned(&model, &hardware, &of_kind(Kind::Zb, pinned(12, 1))).0;
    assert_eq!([plan.devices[0], plan.devices[11]], [2, 7]);
}

#[test]
fn a_pipeline_is_found_that_gains_in_only_one_order() {
    let model = model(2, 8);
    let mut hardware = cluster(&model, &[1.0, 1.2], 1e7);
    for device in &mut hardware.devices {
        device.layers[1].iter_mut().for_each(|pass| pass.token_seconds *= 5.0);
    }
    assert_eq!(planned(&model, &hardware, &of_kind(Kind::OneFOneB, free())).0.devices, [1, 0]);
}

#[test]
fn a_pipeline_crosses_between_hosts_once() {
    let model = model(4, 8);
    let mut hardware = cluster(&model, &[1.0; 4], 2e7);
    for own in 0..4 {
        hardware.devices[own].host = own % 2;
        hardware.links[own][(own + 2) % 4].bytes_per_second = FAST_LINK;
    }
    let plan = planned(&model, &hardware, &pinned(4, 1)).0;
    assert_eq!(plan.devices.windows(2).filter(|pair| pair[0] % 2 != pair[1] % 2).count(), 1);
}

#[test]
fn the_rings_of_one_host_queue_for_its_interface() {
    let model = model(2, 2);
    let mut hardware = cluster(&model, &[1e-6; 4], 4e6);
    let plan = planned(&model, &hardware, &Pins { barrier: Some(true), ..pinned(2, 2) }).0;
    // Each device sends half of a layer's 4 MB of gradients, and half of its weights.
    assert!((forecast(&model, &hardware, &plan).step_seconds - 1.0).abs() < 0.03);
    plan.devices.iter().enumerate().for_each(|(rank, &own)| hardware.devices[own].host = rank / 2);
    let shared = forecast(&model, &hardware, &plan);
    assert!((shared.step_seconds - 2.0).abs() < 0.03, "{shared}");
    assert!(shared.bottleneck.starts_with("the host of"));
}

#[test]
fn every_kind_runs_on_one_device_and_with_fewer_microbatches_than_stages() {
    let model = model(6, 2);
    for (kind, pp) in Kind::ALL.into_iter().flat_map(|kind| [(kind, 1), (kind, 3)]) {
        let hardware = cluster(&model, &[1.0; 3], FAST_LINK);
        assert_eq!(planned(&model, &hardware, &of_kind(kind, pinned(pp, 1))).0.devices.len(), pp);
    }
}

#[test]
fn a_schedule_file_sets_the_devices_and_the_microbatch_size() {
    let model = model(6, 10);
    let schedule = generate(Kind::Interleaved, 4, &Costs::uniform(2)).unwrap().1;
    let pins = Pins { schedule: ScheduleChoice::Given("a.csv".into(), schedule), ..free() };
    let (plan, forecast) = planned(&model, &cluster(&model, &[1.0; 3], FAST_LINK), &pins);
    assert_eq!((plan.devices.len(), plan.micro_batch_size), (2, 3));
    assert!(forecast.left_out[0].ends_with("too few devices remain for another pipeline of 2"));
}

#[test]
fn the_text_shows_the_whole_plan() {
    let model = model(4, 4);
    let hardware = with_memory(cluster(&model, &[1.0; 3], FAST_LINK), &[50]);
    let text = planned(&model, &hardware, &of_kind(Kind::OneFOneB, pinned(2, 1))).1.to_string();
    let expected = format!(
        "\
2 devices in 1 replica, microbatches of 1, optimizer barrier on

replica 0: 4 examples in 4 microbatches, schedule 1f1b
  device  name                 memory  busy  layers
       0  gpu 0  34.5 MiB of 47.7 MiB   80%  layer 0 to layer 1 (2)
       1  gpu 1  32.6 MiB of 47.7 MiB   80%  layer 2 to layer 3 (2)

predicted step: 0.0300 s, 13333 tokens/s
summed speed: 53% reached; 34% goes to devices left out, 13% to waiting in the pipeline
bottleneck: gpu 0 computes for 80% of a step
best single device: none can hold the model
gpu 2 is left out: {PP} 2 with {DP} 1 takes only 2 devices
"
    );
    assert_eq!(text, expected);
}
