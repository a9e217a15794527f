//! Jobs that cannot run, and input that makes no sense.

use super::*;
use crate::error::ErrorKind::{DoesNotFit, Input};
use crate::error::{Error, ErrorKind};
use crate::planner::check_feasible;
use crate::schedule::{Costs, generate};
use crate::setting::{DEVICES, DP, MICRO_BATCH_SIZE, PP, SCHEDULE};

#[track_caller]
fn assert_says(error: Error, kind: ErrorKind, parts: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    for part in parts {
        assert!(error.to_string().contains(part), "no {part:?} in: {error}");
    }
}

fn refusal(workload: &Workload, devices: usize, pins: &Pins) -> Error {
    check_feasible(workload, &vec![None; devices], pins).unwrap_err()
}

#[test]
fn the_message_names_the_pins_that_cannot_be_kept() {
    let model = model(6, 8);
    assert_says(
        refusal(&model, 1, &pinned(2, 2)),
        DoesNotFit,
        &[&format!("{PP} 2 with {DP} 2 needs 4"), &format!("`{DEVICES} 0,0,0,0`")],
    );
    assert_says(
        refusal(&model, 8, &pinned(7, 1)),
        Input,
        &["at most 6 stages", &format!("lower {PP} to 6")],
    );
    assert_says(
        refusal(&model, 8, &of_kind(Kind::ZbV, pinned(4, 1))),
        Input,
        &["needs 8", &format!("lower {PP} to 3")],
    );
    assert_says(refusal(&model, 8, &pinned(2, usize::MAX)), Input, &[&DEVICES.to_string()]);
    assert_says(refusal(&model, 8, &pinned(0, 1)), Input, &[&format!("{PP} must be at least 1")]);
    assert_says(refusal(&model, 0, &free()), DoesNotFit, &[&DEVICES.to_string()]);
    let huge = Workload { batch_size: 1 << 24, ..model };
    let ones = Pins { micro_batch_size: Some(1), ..free() };
    assert_says(
        refusal(&huge, 256, &ones),
        Input,
        &["16777216 microbatches", &format!("raise {MICRO_BATCH_SIZE} to 64")],
    );
}

#[test]
fn the_message_says_how_a_schedule_file_does_not_suit_the_job() {
    let schedule = generate(Kind::Interleaved, 2, &Costs::uniform(2)).unwrap().1;
    let file =
        || Pins { schedule: ScheduleChoice::Given("a.csv".into(), schedule.clone()), ..free() };
    assert_says(
        refusal(&model(6, 8), 1, &file()),
        DoesNotFit,
        &[&format!("{SCHEDULE} a.csv needs 2 devices")],
    );
    assert_says(
        refusal(&model(6, 8), 4, &Pins { pp: Some(3), ..file() }),
        Input,
        &["a.csv", &format!("set {PP} 2")],
    );
    assert_says(refusal(&model(3, 8), 2, &file()), Input, &["a.csv has 4 stages", "at most 3"]);
    let small = Pins { micro_batch_size: Some(2), ..file() };
    assert_says(
        refusal(&model(6, 8), 2, &small),
        DoesNotFit,
        &["4 microbatches", &format!("raise {MICRO_BATCH_SIZE} to 4")],
    );
}

#[test]
fn the_message_for_a_model_too_large_says_what_it_needs_and_what_there_is() {
    let mut model = model(4, 8);
    let early = |model: &Workload, megabytes: u64| {
        check_feasible(model, &[Some(megabytes * MB); 2], &Pins { offload: Some(false), ..free() })
    };
    assert_says(
        early(&model, 30).unwrap_err(),
        DoesNotFit,
        &["need 61.0 MiB", "2 devices have 57.2 MiB"],
    );

    let hardware = with_memory(cluster(&model, &[1.0; 2], FAST_LINK), &[34]);
    let error = plan(&model, &hardware, &Pins { recompute: Some(false), ..free() }).unwrap_err();
    assert_says(error, DoesNotFit, &["needs 32.6 MiB", "which has 32.4 MiB"]);
    planned(&model, &hardware, &free());

    model.parameters[3].numbers *= 10;
    assert_says(
        early(&model, 110).unwrap_err(),
        DoesNotFit,
        &["layer 3 needs", "the largest has 104.9 MiB"],
    );
    model.parameters[3].numbers = u64::MAX;
    assert_says(early(&model, 1_000_000).unwrap_err(), DoesNotFit, &["too large"]);
}

#[test]
fn absurd_figures_still_give_a_plan() {
    let mut model = model(4, 4);
    model.parameters[1].numbers = 10_u64.pow(13);
    for figure in [0.0, -1.0, 1e300, f64::INFINITY, f64::NAN] {
        for (slowness, rate) in [([figure; 2], 1e9), ([1.0, figure], 1e9), ([1.0; 2], figure)] {
            for pins in [free(), pinned(2, 1), pinned(1, 2)] {
                let mut hardware =
                    Hardware { margin_exponent: 0.1, ..cluster(&model, &slowness, rate) };
                hardware.devices[1].exchange_seconds = figure;
                let forecast = planned(&model, &hardware, &pins).1;
                assert!(!forecast.to_string().contains("NaN"), "{forecast}");
            }
        }
    }
}
