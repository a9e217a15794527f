//! The named kinds, against their definitions and the published figures.

use super::{equal, reference, time_of};
use crate::error::ErrorKind;
use crate::ids::Stage;
use crate::schedule::{Costs, Kind, generate};

fn csv(kind: Kind, devices: usize, microbatches: usize) -> String {
    generate(kind, microbatches, &Costs::uniform(devices)).unwrap().1.to_csv()
}

#[test]
fn the_fixed_kinds_have_their_textbook_order() {
    assert_eq!(csv(Kind::GPipe, 2, 2), "0F0,0F1,0B0,0B1\n1F0,1F1,1B0,1B1\n");
    assert_eq!(csv(Kind::OneFOneB, 2, 3), "0F0,0F1,0B0,0F2,0B1,0B2\n1F0,1B0,1F1,1B1,1F2,1B2\n");
    assert_eq!(
        csv(Kind::ZbH1, 2, 3),
        "0F0,0F1,0I0,0W0,0F2,0I1,0W1,0I2,0W2\n1F0,1I0,1F1,1I1,1W0,1F2,1I2,1W1,1W2\n"
    );
    assert_eq!(
        csv(Kind::Interleaved, 2, 2),
        "0F0,0F1,2F0,2F1,2B0,2B1,0B0,0B1\n1F0,1F1,3F0,3B0,3F1,3B1,1B0,1B1\n"
    );
}

#[test]
fn every_kind_works_at_every_small_size() {
    for kind in Kind::ALL {
        let searched = [Kind::Auto, Kind::Zb, Kind::ZbV].contains(&kind);
        let (most_devices, most_microbatches) = if searched { (4, 5) } else { (7, 23) };
        for devices in 1..=most_devices {
            for microbatches in 1..=most_microbatches {
                let (chosen, schedule) =
                    generate(kind, microbatches, &Costs::uniform(devices)).unwrap();
                assert!(chosen != Kind::Auto && [chosen, Kind::Auto].contains(&kind));
                assert_eq!(
                    (schedule.devices(), schedule.stages(), schedule.microbatches()),
                    (devices, devices * chosen.stages_per_device(), microbatches)
                );
            }
        }
    }
}

#[test]
fn idle_time_and_memory_match_the_closed_forms() {
    // The letters are those of the paper: p devices, m microbatches, and the times of F, I and W.
    let p = 4.0;
    let m = 12.0;
    let [f, i, w] = [10.0, 12.0, 8.0];
    let costs = equal(4, [f, i, w], 0.0, f64::INFINITY);
    for (kind, idle, memory) in [
        (Kind::GPipe, (p - 1.0) * (f + i + w), m),
        (Kind::OneFOneB, (p - 1.0) * (f + i + w), p),
        (Kind::Interleaved, (p - 1.0) * (f + i + w) / 2.0, (3.0 * p - 1.0) / 2.0),
        (Kind::ZbH1, (p - 1.0) * (f + i - w), p),
        (Kind::ZbH2, (p - 1.0) * (f + i - 2.0 * w), 2.0 * p - 1.0),
    ] {
        let (time, peaks) = reference(&generate(kind, 12, &costs).unwrap().1, &costs);
        assert_eq!(time, m * (f + i + w) + idle, "{kind}");
        assert!((peaks[0] - memory).abs() < 1e-9, "{kind}: {peaks:?}");
    }
}

/// The 6.2B model on 8 devices with 24 microbatches, from table 5 of arXiv 2401.10241.
#[test]
fn the_published_bubbles_are_met() {
    let times = [29718.0, 29444.0, 19927.0];
    let bubble = |kind, limit| {
        let time = time_of(kind, 24, &equal(8, times, 527.0, limit));
        (1e4 * (1.0 - 24.0 * times.iter().sum::<f64>() / time)).round() / 1e4
    };
    assert_eq!(bubble(Kind::OneFOneB, 8.0), 0.2347);
    assert_eq!(bubble(Kind::ZbH1, 8.0), 0.1323);
    assert_eq!(bubble(Kind::ZbH2, 15.0), 0.0698);
    assert!(bubble(Kind::Zb, 16.0) <= 0.0029);
}

#[test]
fn the_v_has_no_bubble_in_the_memory_of_1f1b() {
    let costs = Costs::uniform(4);
    let (_, schedule) = generate(Kind::ZbV, 10, &costs).unwrap();
    let (time, peaks) = reference(&schedule, &costs);
    assert_eq!(time, 30.0);
    assert!(peaks.iter().all(|&peak| peak <= 4.0), "{peaks:?}");
    assert_eq!([0, 3, 4, 7].map(|stage| schedule.device_of(Stage(stage))), [0, 3, 3, 0]);
}

#[test]
fn auto_takes_the_simplest_of_the_fastest() {
    let choice = |costs: &Costs| generate(Kind::Auto, 8, costs).map(|(kind, _)| kind);
    let tight = equal(4, [1.0; 3], 0.0, 4.0);
    assert_eq!(choice(&Costs::uniform(1)), Ok(Kind::OneFOneB));
    assert_eq!(choice(&tight), Ok(Kind::ZbV));
}

#[test]
fn the_message_for_too_little_memory_names_the_device_and_the_fix() {
    let mut costs = Costs::uniform(3);
    costs.devices[1].memory_limit = 1.5;
    let error = generate(Kind::OneFOneB, 4, &costs).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Input);
    assert!(error.to_string().starts_with("1f1b needs 2 of memory on device 1"), "{error}");
    costs.devices[1].memory_limit = 0.9;
    let error = generate(Kind::Auto, 4, &costs).unwrap_err();
    assert!(error.to_string().ends_with("make microbatches smaller"), "{error}");
}

#[test]
fn kinds_read_as_they_print_and_the_message_for_an_unknown_one_lists_them() {
    for kind in Kind::ALL {
        assert_eq!(kind.to_string().parse(), Ok(kind));
    }
    assert_eq!("ZB_H1".parse(), Ok(Kind::ZbH1));
    let error = "zb-h3".parse::<Kind>().unwrap_err().to_string();
    assert!(Kind::ALL.iter().all(|kind| error.contains(&kind.to_string())), "{error}");
}
