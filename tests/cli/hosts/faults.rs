//! Hosts and devices that die, freeze and come back.

use super::*;

const TWO_STAGES: &str = "--hosts 2 --pp 2 --dp 1 --schedule zb-h1 --host-timeout 4";

/// The `nth` time that a worker enters a phase whose description holds `phase`.
struct Moment {
    nth: usize,
    phase: &'static str,
}

/// The agent meets the fault `action` at that moment.
fn lose_agent_in(action: &str, Moment { nth, phase }: Moment) {
    let project = Project::new();
    let mut coordinator =
        project.coordinator(&format!("{TWO_STAGES} --micro-batch-size 6 --steps 6"));
    let fault = format!("{action}:{nth}:{phase}");
    let _agent = project.agent_with(&project.ticket(), "", &[("MOTLEY_FAULT", &fault)]);
    for text in ["is silent", "is given up"] {
        let line = coordinator.wait_for(text);
        assert!(line.contains("host 1 (") && line.contains(phase), "{line}");
    }
    coordinator.expect_code(0);
    assert_eq!(project.layout_size(), ONE_DEVICE);
    project.compare_with_one_device();
}

macro_rules! in_each_phase {
    ($($test:ident: $action:literal $phase:expr,)+) => {
        $(
            #[test]
            fn $test() {
                lose_agent_in($action, $phase);
            }
        )+
    };
}

const LOADING: Moment = Moment { nth: 1, phase: "loading" };
const FORWARD: Moment = Moment { nth: 4, phase: "F0 in" };
const INPUT: Moment = Moment { nth: 4, phase: "I0 in" };
const REDUCTION: Moment = Moment { nth: 3, phase: "reducing" };
const SAVE: Moment = Moment { nth: 2, phase: "copying its state" };

in_each_phase! {
    an_agent_killed_while_loading_is_named_and_left_behind: "kill" LOADING,
    an_agent_killed_in_f_is_named_and_left_behind: "kill" FORWARD,
    an_agent_killed_in_i_is_named_and_left_behind: "kill" INPUT,
    an_agent_stopped_in_i_is_named_and_left_behind: "stop" INPUT,
    an_agent_killed_in_a_reduction_is_named_and_left_behind: "kill" REDUCTION,
    an_agent_stopped_in_a_reduction_is_named_and_left_behind: "stop" REDUCTION,
    an_agent_killed_in_a_save_is_named_and_left_behind: "kill" SAVE,
    an_agent_stopped_in_a_save_is_named_and_left_behind: "stop" SAVE,
}

#[test]
fn a_signal_while_an_agent_is_silent_asks_for_no_restart_and_the_message_says_what_is_saved() {
    let project = Project::new();
    let mut coordinator =
        project.coordinator(&format!("--hosts 2 --pp 2 --dp 1 --host-timeout 10 {ENDLESS}"));
    let agent = project.agent("");
    project.wait_for_more_steps(&mut coordinator);
    agent.signal("KILL");
    coordinator.signal("TERM");
    coordinator.wait_for("Stopping once");
    coordinator.expect_exit(1, "Nothing after step");
}

#[test]
fn an_agent_that_is_stopped_while_its_coordinator_is_silent_says_so_and_asks_for_no_restart() {
    let project = Project::new();
    let coordinator = project.coordinator("--hosts 3 --host-timeout 4");
    let mut agent = project.agent("");
    agent.wait_for("This is host 1");
    coordinator.signal("STOP");
    agent.signal("TERM");
    agent.expect_exit(1, "interrupted");
}

#[test]
fn an_agent_killed_or_stopped_in_the_handshake_is_named_and_not_counted() {
    let project = Project::new();
    let mut coordinator = project.coordinator(&format!("{TWO_STAGES} --steps 2"));
    let _failed = ["kill:1:handshake", "stop:1:handshake"]
        .map(|fault| project.agent_with(&project.ticket(), "", &[("MOTLEY_FAULT", fault)]));
    for _ in 0..2 {
        assert!(coordinator.wait_for("silent in the handshake").contains("127.0.0.1:"));
    }
    project.agent("").expect_exit(0, "This is host 1");
    coordinator.expect_code(0);
    assert_eq!(project.layout_size(), A_STAGE_ON_EACH_OF_TWO);
}

fn lose_device(action: &str, cause: &str) {
    let project = Project::new();
    let mut coordinator = project.coordinator(&format!("{TWO_STAGES} --steps 6"));
    let fault = format!("{action}:5:I0 in");
    project.agent_with(&project.ticket(), "", &[("MOTLEY_FAULT", &fault)]).expect_exit(75, cause);
    let line = coordinator.wait_for("is left out");
    assert!(["host 1 (", "device 0", cause].iter().all(|word| line.contains(word)), "{line}");
    coordinator.expect_exit(0, if action == "stall" { "has stopped working" } else { cause });
    assert_eq!(project.layout_size(), ONE_DEVICE);
    project.compare_with_one_device();
}

#[test]
fn a_device_that_is_lost_while_its_host_lives_is_named_and_counts_as_a_lost_worker() {
    lose_device("lose", "was lost");
}

#[test]
fn a_device_that_stalls_while_its_host_lives_is_named_and_counts_as_a_lost_worker() {
    lose_device("stall", "stalled");
}

#[test]
fn a_lone_host_that_loses_its_only_device_exits_for_a_retry() {
    let project = Project::new();
    let line = format!("{JOB} --steps 6 --out run");
    Process::start(project.command(&line).env("MOTLEY_FAULT", "lose:12:F0 in")).expect_code(75);
    project.run(&line);
    project.compare_with_one_device();
}

#[test]
fn a_job_that_no_longer_fits_says_why_it_waits_and_a_host_that_slept_comes_back_to_it() {
    let project = Project::new();
    let mut coordinator =
        project.coordinator(&format!("--hosts 2 --memory 1KiB --host-timeout 4 {ENDLESS}"));
    let mut agent = project.agent("");
    project.wait_for_more_steps(&mut coordinator);

    agent.signal("STOP");
    let line = coordinator.wait_for("Waiting for another host");
    assert!(line.contains("too large") && line.contains("need"), "{line}");
    agent.signal("CONT");
    agent.wait_for("joins again");
    coordinator.wait_for("Resuming after step");
    project.wait_for_more_steps(&mut coordinator);
    project.stop_and_compare(&mut coordinator);
}

#[test]
fn agents_name_a_lost_coordinator_and_exit_and_its_ticket_is_good_when_it_resumes() {
    let project = Project::new();
    let flags = "--hosts 3 --pp 3 --host-timeout 6 --steps 8";
    let mut coordinator =
        project.coordinator_with(flags, &[("MOTLEY_FAULT", "kill:3:manifest.json")]);
    let ticket = project.ticket().reveal();
    for agent in &mut [project.agent(""), project.agent("")] {
        agent.expect_exit(75, "the coordinator at");
    }
    assert_eq!(coordinator.status().code(), None);
    let before_resume = project.step_lines();

    let mut agent = project.agent("--host-timeout 300");
    let mut coordinator = project.coordinator(flags);
    assert!(project.ticket().reveal() == ticket);
    coordinator.wait_for("hosts are here. The others may join later");
    coordinator.expect_code(0);
    agent.expect_code(0);
    assert_eq!(project.steps_kept(&before_resume), 2);
    project.compare_with_one_device();
}

#[test]
fn an_agent_that_keeps_dying_and_returning_cannot_hold_the_job_back() {
    let project = Project::new();
    let mut coordinator =
        project.coordinator(&format!("{TWO_STAGES} --checkpoint-every 1h {ENDLESS}"));
    let dying = || project.agent_with(&project.ticket(), "", &[("MOTLEY_FAULT", "kill:3:F0 in")]);
    let mut agent = dying();
    coordinator.wait_until("a warning", |coordinator| {
        if agent.has_ended() {
            agent = dying();
        }
        coordinator.output().contains("faults keep coming")
    });
    let has_saved = |_: &mut Process| {
        let names = fs::read_dir(project.path("run/checkpoints")).unwrap();
        names.flatten().any(|entry| entry.file_name().to_str() > Some("step-00000000"))
    };
    coordinator.wait_until("a checkpoint", has_saved);
}

#[test]
fn a_job_whose_checkpoints_have_gone_says_so_and_does_not_start_over() {
    let project = Project::new();
    let mut coordinator =
        project.coordinator(&format!("{TWO_STAGES} --checkpoint-every 1h {ENDLESS}"));
    let agent = project.agent("");
    project.wait_for_more_steps(&mut coordinator);
    let before_loss = project.step_lines();
    fs::remove_dir_all(project.path("run/checkpoints")).unwrap();
    agent.signal("KILL");
    coordinator.expect_exit(1, "the checkpoints in run have gone");
    assert_eq!(project.steps_kept(&before_loss), before_loss.len());
}
