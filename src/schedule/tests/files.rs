//! Reading schedules, and what is said about bad ones.

use proptest::prelude::*;

use super::seeded;
use crate::error::ErrorKind;
use crate::ids::Stage;
use crate::schedule::Schedule;

const PLAIN: &str = "0F0,0F1,0B0,0I1,0W1\n1F0,1F1,1B0,1B1\n";

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let expected = Schedule::from_csv(PLAIN).unwrap();
    assert_eq!(expected.to_csv(), PLAIN);
    for text in [
        format!("\u{feff}{}", PLAIN.replace('\n', "\r\n")),
        PLAIN.replace('\n', "\r"),
        PLAIN.replace(',', " ,\u{a0} "),
        PLAIN.replace(',', "\t"),
        PLAIN.replace(',', " "),
        format!("sep=;\n{}", PLAIN.replace(',', ";")),
        PLAIN.to_lowercase().trim_end().to_owned(),
        format!("# two devices, by hand\n\n{}", PLAIN.replace('\n', ",,\n,,,\n \n")),
        "\"0F0\",\"0F1\",\"0B0\",\"0I1\",\"0W1\"\n\"1F0\", \"1F1\", \"1B0\", \"1B1\"".to_owned(),
    ] {
        assert_eq!(Schedule::from_csv(&text).as_ref(), Ok(&expected), "{text:?}");
    }
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes: Vec<_> = format!("\u{feff}{PLAIN}").encode_utf16().flat_map(to_bytes).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let text = crate::text_file::read(file.path()).unwrap();
        assert_eq!(Schedule::from_csv(&text).as_ref(), Ok(&expected));
    }
}

#[test]
fn communication_cells_are_dropped_and_overlap_pairs_run_in_order() {
    for text in [
        "0UNSHARD,0F0,0SEND_F0,0RECV_B0,(0F1;0B0)OVERLAP_F_B,0I1,0W1,0WAIT_SEND_F0,0REDUCE_GRAD",
        "0F0;\"(0F1;0B0)OVERLAP_F_B\";0I1;0W1;0reshard",
        "0F0;(0f1; 0b0)overlap_f_b;0I1;0W1",
    ] {
        assert_eq!(Schedule::from_csv(text).unwrap().to_csv(), "0F0,0F1,0B0,0I1,0W1\n", "{text}");
    }
}

#[test]
fn the_file_decides_the_placement() {
    let schedule = Schedule::from_csv("1F0,1B0\n0F0,2F0,2B0,0B0").unwrap();
    assert_eq!([0, 1, 2].map(|stage| schedule.device_of(Stage(stage))), [1, 0, 1]);
}

#[test]
fn the_message_for_each_fault_names_its_cell() {
    for (text, message) in [
        ("\n,,\n", "the schedule is empty"),
        ("0F0,0B0\n1UNSHARD", "device 1 has no F, I, W or B"),
        ("\n0F0,,0X0", "line 2, cell 3: cannot read \"0X0\""),
        ("0F0,(0B0;0F1)OVERLAP", "line 1, cell 2: cannot read \"0F1)OVERLAP\""),
        ("0F0,0SEND_F0,0F0,0B0", "0F0 (line 1, cell 3) repeats work of 0F0 (line 1, cell 1)"),
        ("0F0,0B0,0W0", "0W0 (line 1, cell 3) repeats work of 0B0 (line 1, cell 2)"),
        ("0F0,0W0,0I0", "0W0 (line 1, cell 2) must come after 0I0 (line 1, cell 3)"),
        ("0B0,0F0", "0B0 (line 1, cell 1) must come after 0F0 (line 1, cell 2)"),
        ("0F0,0B0,0B1", "0B1 (line 1, cell 3) needs 0F1, which is missing"),
        ("0F0,0I0", "0I0 (line 1, cell 2) must be followed by 0W0, which is missing"),
        ("0F0,0F1,0B0", "0F1 (line 1, cell 2) must be followed by 0I1 or 0B1, which is missing"),
        ("0F0\n0B0", "0B0 (line 2, cell 1) is not on the device of 0F0 (line 1, cell 1)"),
        ("1F0,1B0", "1F0 (line 1, cell 1) needs stage 0, which is missing"),
        ("0F0,0B0\n4000000000F0,4000000000B0", "4000000000F0 (line 2, cell 1) needs stage 1"),
        (
            "0F0,0B0,0F4000000000,0B4000000000",
            "0B4000000000 (line 1, cell 4) means 4000000001 microbatches on every stage, but 0F1 is",
        ),
        (
            "1F0,0F0,1B0,0B0",
            "deadlock: 1F0 (line 1, cell 1) waits for 0F0, which stands behind 1F0",
        ),
    ] {
        let error = Schedule::from_csv(text).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input);
        assert!(error.to_string().starts_with(message), "{text:?} gave: {error}");
    }
}

#[test]
fn the_message_for_a_deadlock_names_the_circle_and_not_those_that_wait_for_it() {
    let text = "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n2F0,2F1,2B0,2B1";
    assert_eq!(
        Schedule::from_csv(text).unwrap_err().to_string(),
        "deadlock: 1B0 (line 2, cell 2) waits for 2B0, which stands behind 2F1 (line 3, cell 2), \
         which waits for 1F1, which stands behind 1B0 (line 2, cell 2); reorder one of these"
    );
}

#[test]
fn a_stored_schedule_is_rows_of_strings_and_the_message_for_a_bad_one_names_the_cell() {
    let schedule = Schedule::from_csv("0F0,0B0\n1F0,1B0").unwrap();
    assert_eq!(serde_json::to_string(&schedule).unwrap(), r#"[["0F0","0B0"],["1F0","1B0"]]"#);
    let error = serde_json::from_str::<Schedule>(r#"[["0B0","0F0"]]"#).unwrap_err();
    assert!(error.to_string().starts_with("0B0 (device 0, cell 1) must come after"), "{error}");
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn any_schedule_survives_csv_and_json(devices in 1..4_usize, spare in 0..3_usize, seed: u64) {
        let schedule = Schedule::random(devices, devices + spare, 3, seed);
        prop_assert_eq!(&Schedule::from_csv(&schedule.to_csv()).unwrap(), &schedule);
        let json = serde_json::to_string(&schedule).unwrap();
        prop_assert_eq!(serde_json::from_str::<Schedule>(&json).unwrap(), schedule);
    }

    #[test]
    fn losing_any_action_gives_a_message_that_names_it(seed: u64, device in 0..3_usize, pick: prop::sample::Index) {
        let mut rows = Schedule::random(3, 4, 3, seed).rows().to_vec();
        let index = pick.index(rows[device].len());
        let lost = rows[device].remove(index).to_string();
        let error = Schedule::new(rows).unwrap_err().to_string();
        prop_assert!(error.contains(&lost), "{lost}: {error}");
    }

    #[test]
    fn any_swap_runs_or_gives_a_message_with_a_cell(seed: u64, picks: [prop::sample::Index; 2]) {
        let mut rows = Schedule::random(3, 5, 3, seed).rows().to_vec();
        let [one, other] = picks.map(|pick| pick.index(rows[0].len()));
        rows[0].swap(one, other);
        match Schedule::new(rows.clone()) {
            Ok(schedule) => prop_assert_eq!(schedule.rows(), rows),
            Err(error) => prop_assert!(error.to_string().contains("(device 0, cell "), "{error}"),
        }
    }
}
