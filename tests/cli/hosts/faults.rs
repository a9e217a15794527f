//! Hosts and devices that die, freeze and come back.

use super::*;

const TWO_STAGES: &str = "--hosts 2 --pp 2 --dp 1 --schedule zb-h1 --host-timeout 4";

/// The guest meets `action` at the `nth` phase that holds `phase`.
fn lose_guest_in(action: &str, (nth, phase): (usize, &str)) {
    let desk = Desk::new();
    let mut coordinator = desk.coordinator(&format!("{TWO_STAGES} --micro-batch-size 6 --steps 6"));
    let fault = format!("{action}:{nth}:{phase}");
    let _guest = desk.guest_with(&desk.ticket(), "", &[("MOTLEY_FAULT", &fault)]);
    for news in ["is silent", "is given up"] {
        let line = coordinator.wait_for(news);
        assert!(line.contains("host 1 (") && line.contains(phase), "{line}");
    }
    coordinator.expect_exit(0, "--pp cannot be kept");
    desk.compare_with_one_device();
}

macro_rules! in_each_phase {
    ($($test:ident: $action:literal $phase:expr,)+) => {
        $(
            #[test]
            fn $test() {
                lose_guest_in($action, $phase);
            }
        )+
    };
}

const LOADING: (usize, &str) = (1, "loading");
const FORWARD: (usize, &str) = (4, "F0 in");
const INPUT: (usize, &str) = (4, "I0 in");
const REDUCTION: (usize, &str) = (3, "reducing");
const SAVE: (usize, &str) = (2, "copying its state");

in_each_phase! {
    a_guest_killed_while_loading_is_named_and_left_behind: "kill" LOADING,
    a_guest_killed_in_f_is_named_and_left_behind: "kill" FORWARD,
    a_guest_stopped_in_f_is_named_and_left_behind: "stop" FORWARD,
    a_guest_killed_in_i_is_named_and_left_behind: "kill" INPUT,
    a_guest_stopped_in_i_is_named_and_left_behind: "stop" INPUT,
    a_guest_killed_in_a_reduction_is_named_and_left_behind: "kill" REDUCTION,
    a_guest_stopped_in_a_reduction_is_named_and_left_behind: "stop" REDUCTION,
    a_guest_killed_in_a_save_is_named_and_left_behind: "kill" SAVE,
    a_guest_stopped_in_a_save_is_named_and_left_behind: "stop" SAVE,
}

#[test]
fn a_signal_while_a_guest_is_silent_is_answered_and_asks_for_no_restart() {
    let desk = Desk::new();
    let mut coordinator =
        desk.coordinator(&format!("--hosts 2 --pp 2 --dp 1 --host-timeout 10 {ENDLESS}"));
    let guest = desk.guest("");
    desk.wait_for_more_steps(&mut coordinator);
    guest.signal("KILL");
    coordinator.signal("TERM");
    coordinator.wait_for("Stopping once");
    coordinator.expect_exit(1, "Nothing after step");
}

#[test]
fn a_guest_killed_or_stopped_in_the_handshake_is_named_and_not_counted() {
    let desk = Desk::new();
    let mut coordinator = desk.coordinator(&format!("{TWO_STAGES} --steps 2"));
    let _failed = ["kill:1:handshake", "stop:1:handshake"]
        .map(|fault| desk.guest_with(&desk.ticket(), "", &[("MOTLEY_FAULT", fault)]));
    for _ in 0..2 {
        assert!(coordinator.wait_for("silent in the handshake").contains("127.0.0.1:"));
    }
    desk.guest("").expect_exit(0, "This is host 1");
    coordinator.expect_exit(0, "Plan: pp 2");
}

fn lose_device(action: &str, cause: &str) {
    let desk = Desk::new();
    let mut coordinator = desk.coordinator(&format!("{TWO_STAGES} --steps 6"));
    let fault = format!("{action}:5:I0 in");
    desk.guest_with(&desk.ticket(), "", &[("MOTLEY_FAULT", &fault)]).expect_exit(75, cause);
    let line = coordinator.wait_for("is left out");
    assert!(["host 1 (", "device 0", cause].iter().all(|word| line.contains(word)), "{line}");
    coordinator.expect_exit(0, if action == "stall" { "has stopped working" } else { cause });
    desk.compare_with_one_device();
}

#[test]
fn a_device_that_is_lost_while_its_host_lives_counts_as_a_lost_worker() {
    lose_device("lose", "was lost");
}

#[test]
fn a_device_that_stalls_while_its_host_lives_counts_as_a_lost_worker() {
    lose_device("stall", "stalled");
}

#[test]
fn a_lone_host_that_loses_its_only_device_exits_for_a_retry() {
    let (desk, line) = (Desk::new(), format!("{JOB} --steps 6 --out run"));
    Process::start(desk.command(&line).env("MOTLEY_FAULT", "lose:12:F0 in"))
        .expect_exit(75, "was lost");
    desk.run(&line);
    desk.compare_with_one_device();
}

#[test]
fn a_job_that_no_longer_fits_waits_and_a_host_that_slept_comes_back_to_it() {
    let desk = Desk::new();
    let mut coordinator =
        desk.coordinator(&format!("--hosts 2 --memory 1KiB --host-timeout 4 {ENDLESS}"));
    let mut guest = desk.guest("");
    desk.wait_for_more_steps(&mut coordinator);

    guest.signal("STOP");
    let line = coordinator.wait_for("Waiting for another host");
    assert!(line.contains("too large") && line.contains("need"), "{line}");
    guest.signal("CONT");
    guest.wait_for("joins again");
    coordinator.wait_for("Resuming after step");
    desk.wait_for_more_steps(&mut coordinator);
    desk.stop_and_compare(&mut coordinator);
}

#[test]
fn guests_outlive_no_coordinator_and_its_ticket_is_good_when_it_resumes() {
    let (desk, flags) = (Desk::new(), "--hosts 3 --pp 3 --host-timeout 6 --steps 8");
    let mut coordinator = desk.coordinator_with(flags, &[("MOTLEY_FAULT", "kill:3:manifest.json")]);
    let ticket = desk.ticket().reveal();
    for guest in &mut [desk.guest(""), desk.guest("")] {
        guest.expect_exit(75, "the coordinator at");
    }
    assert_eq!(coordinator.status().code(), None);

    let mut guest = desk.guest("--host-timeout 300");
    let mut coordinator = desk.coordinator(flags);
    assert!(desk.ticket().reveal() == ticket);
    coordinator.wait_for("hosts are here. The others may join later");
    coordinator.expect_exit(0, "Resuming after step 2");
    guest.expect_exit(0, "This is host 1");
    desk.compare_with_one_device();
}

#[test]
fn a_guest_that_keeps_dying_and_returning_cannot_hold_the_job_back() {
    let desk = Desk::new();
    let mut coordinator =
        desk.coordinator(&format!("{TWO_STAGES} --checkpoint-every 1h {ENDLESS}"));
    let dying = || desk.guest_with(&desk.ticket(), "", &[("MOTLEY_FAULT", "kill:3:F0 in")]);
    let mut guest = dying();
    coordinator.wait_until("a warning", |coordinator| {
        if guest.has_ended() {
            guest = dying();
        }
        coordinator.said().contains("faults keep coming")
    });
    let has_saved = |_: &mut Process| {
        let names = fs::read_dir(desk.path("run/checkpoints")).unwrap();
        names.flatten().any(|entry| entry.file_name().to_str() > Some("step-00000000"))
    };
    coordinator.wait_until("a checkpoint", has_saved);
}

#[test]
fn a_job_whose_checkpoints_have_gone_does_not_start_over() {
    let desk = Desk::new();
    let mut coordinator =
        desk.coordinator(&format!("{TWO_STAGES} --checkpoint-every 1h {ENDLESS}"));
    let guest = desk.guest("");
    desk.wait_for_more_steps(&mut coordinator);
    fs::remove_dir_all(desk.path("run/checkpoints")).unwrap();
    guest.signal("KILL");
    coordinator.expect_exit(1, "the checkpoints in run have gone");
    assert!(desk.steps_done() >= 3);
}
