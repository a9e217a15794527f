//! What the planner offloads, and when.

use super::*;
use crate::error::ErrorKind;
use crate::schedule::Offload;

/// Twelve layers of a frozen 4 MB each, and an adapter with 0.4 MB of state beside them. An example
/// of 1,000 tokens keeps 10 MB in a layer, or 0.4 MB if that is recomputed.
fn adapter_job(batch_size: usize) -> Workload {
    let mut job = Workload { mean_tokens: 1000.0, most_tokens: 1000, ..model(12, batch_size) };
    let trained = ParameterSize { numbers: 50_000, ..job.parameters[0] };
    let frozen = ParameterSize {
        gradient_bytes: 0,
        state_bytes: 0,
        state_bytes_without_barrier: 0,
        ..job.parameters[0]
    };
    job.parameters = [vec![frozen; 12], vec![trained; 10]].concat();
    for layer in 1..11 {
        job.layers[layer].parameters.push(11 + layer);
    }
    job
}

fn cards(job: &Workload, count: usize, megabytes: u64, host_megabytes: u64) -> Hardware {
    let mut hardware = with_memory(cluster(job, &vec![1.0; count], FAST_LINK), &[megabytes]);
    for device in &mut hardware.devices {
        device.host_memory =
            HostMemory { bytes: host_megabytes * MB, holds_device: false, byte_seconds: 1e-10 };
    }
    hardware
}

fn offload_on(job: &Workload, hardware: &Hardware) -> Offload {
    planned(job, hardware, &free()).0.replicas[0].stages[0].offload
}

#[test]
fn the_less_memory_there_is_the_more_moves_in_the_order_of_its_cost() {
    let job = adapter_job(16);
    let moved = |megabytes| {
        let offload = offload_on(&job, &cards(&job, 1, megabytes, 1000));
        (offload.embedding, offload.optimizer, offload.inputs, offload.frozen_layers)
    };
    // Recomputing, the job takes 72 MB.
    assert_eq!(moved(73), (false, false, false, 0));
    assert!(matches!(moved(69), (true, false, false, 0) | (false, true, false, 0)));
    assert_eq!(moved(65), (true, true, false, 0));
    assert_eq!(moved(61), (true, true, true, 0));
    // Here one more frozen layer takes less time than the inputs would.
    assert_eq!(moved(49), (true, true, false, 6));
    assert_eq!(moved(29), (true, true, true, 10));
}

#[test]
fn what_is_moved_takes_the_hosts_memory_and_time() {
    let job = adapter_job(16);
    let (_, roomy) = planned(&job, &cards(&job, 1, 73, 1000), &free());
    let (_, tight) = planned(&job, &cards(&job, 1, 29, 53), &free());
    let device = &tight.replicas[0].devices[0];
    // Eleven frozen layers, the state, and eleven inputs.
    assert_eq!(device.offloaded_bytes, 44 * MB + 4 * MB + 11 * 400_000);
    let added = tight.step_seconds - roomy.step_seconds;
    assert!(added > 0.1 && (device.offload_seconds - added).abs() < 1e-6, "{added}");

    let refusal = |hardware: &Hardware, pins: &Pins| plan(&job, hardware, pins).unwrap_err().kind();
    assert_eq!(refusal(&cards(&job, 1, 29, 50), &free()), ErrorKind::DoesNotFit);
    let forbidden = Pins { offload: Some(false), ..free() };
    assert_eq!(refusal(&cards(&job, 1, 65, 1000), &forbidden), ErrorKind::DoesNotFit);
}

#[test]
fn a_device_within_its_hosts_memory_gains_only_what_that_has_beyond_it() {
    let job = adapter_job(16);
    let fits = |host_megabytes| {
        let mut hardware = cards(&job, 1, 61, host_megabytes);
        hardware.devices[0].host_memory.holds_device = true;
        plan(&job, &hardware, &free()).is_ok()
    };
    assert_eq!([fits(61), fits(80)], [false, true]);
}

#[test]
fn a_tied_embedding_moves_only_from_a_device_without_the_head() {
    let job = tied(adapter_job(4));
    let embedding_moves = |pp| {
        let pins = Pins { offload: Some(true), ..pinned(pp, 1) };
        planned(&job, &cards(&job, pp, 1000, 1000), &pins).0.replicas[0].stages[0].offload.embedding
    };
    assert_eq!([embedding_moves(1), embedding_moves(2)], [false, true]);
}

#[test]
fn a_searched_schedule_keeps_no_more_inputs_than_the_host_can_take() {
    let job = adapter_job(32);
    for kind in [Kind::Zb, Kind::ZbV] {
        let pins = of_kind(kind, Pins { offload: Some(true), ..pinned(3, 1) });
        let (_, forecast) = planned(&job, &cards(&job, 3, 1000, 26), &pins);
        assert!(forecast.replicas[0].devices.iter().all(|device| device.offloaded_bytes > 0));
    }
}

#[test]
fn long_examples_run_in_pieces_before_anything_moves() {
    let mut job = Workload { piece_tokens: 100, ..adapter_job(4) };
    for layer in &mut job.layers {
        layer.memory_in_pieces = LayerMemory { forward_bytes: 4_000, ..layer.memory };
    }
    let stage = |megabytes| {
        let (plan, _) = planned(&job, &cards(&job, 1, megabytes, 1000), &free());
        (plan.replicas[0].stages[0].in_pieces, plan.replicas[0].stages[0].offload)
    };
    assert_eq!([stage(73), stage(67)], [false, true].map(|pieces| (pieces, Offload::default())));

    let pins = Pins { offload: Some(true), micro_batch_size: Some(1), ..free() };
    let in_pieces = |megabytes| {
        planned(&job, &cards(&job, 1, megabytes, 1000), &pins).0.replicas[0].stages[0].in_pieces
    };
    assert_eq!([in_pieces(29), in_pieces(23)], [false, true]);
}
