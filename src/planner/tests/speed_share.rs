//! Where a plan says that the devices' speed goes.

use super::*;
use crate::planner::RunLength;
use crate::planner::speed_share::SpeedShare;

/// The parts in thousandths, in the order of the fields.
fn parts(workload: &Workload, hardware: &Hardware, pins: Pins) -> [u32; 7] {
    let pins = Pins { barrier: Some(true), micro_batch_size: Some(1), ..pins };
    let SpeedShare { reached, left_out, recomputation, offload, waiting, links, sync_and_update } =
        planned(workload, hardware, &of_kind(Kind::GPipe, pins)).1.speed_share;
    [reached, left_out, recomputation, offload, waiting, links, sync_and_update]
        .map(|part| (1000.0 * part).round() as u32)
}

#[test]
fn each_loss_is_put_down_to_its_cause() {
    let job = model(4, 4);
    let pair = cluster(&job, &[1.0; 2], f64::INFINITY);
    let unequal = cluster(&job, &[1.0, 3.0], FAST_LINK);
    assert_eq!(parts(&job, &unequal, pinned(1, 1)), [750, 250, 0, 0, 0, 0, 0]);
    let recomputing = Pins { recompute: Some(true), ..pinned(1, 2) };
    assert_eq!(parts(&job, &pair, recomputing), [750, 0, 250, 0, 0, 0, 0]);
    // Four microbatches take 24 ms on each stage, and filling and draining take 6 ms.
    assert_eq!(parts(&job, &pair, pinned(2, 1)), [800, 0, 0, 0, 200, 0, 0]);

    // The first activation and the last gradient are 5 ms on their way.
    let mut slow = pair;
    slow.links.iter_mut().flatten().for_each(|link| link.delay_seconds = 5e-3);
    slow.devices.iter_mut().for_each(|device| device.update_seconds = 5e-9);
    // The update takes 10 ms, and so does the verdict's way there and back.
    assert_eq!(parts(&job, &slow, pinned(2, 1)), [400, 0, 0, 0, 100, 333, 167]);
}

#[test]
fn the_text_gives_parts_that_add_up_and_the_length_of_a_run() {
    let job = model(4, 4);
    let mut forecast = planned(&job, &cluster(&job, &[1.0], FAST_LINK), &free()).1;
    let third = 1.0 / 3.0;
    forecast.speed_share =
        SpeedShare { reached: third, waiting: third, links: third, ..forecast.speed_share };
    forecast.run = Some(RunLength { steps: 1500, seconds: 5430.4 });
    let text = forecast.to_string();
    let share = "summed speed: 34% reached; 33% goes to waiting in the pipeline, 33% to links\n";
    assert!(
        text.contains(share) && text.contains("whole run: 1500 steps in 1h 30m 30s\n"),
        "{text}"
    );
}
