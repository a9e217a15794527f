//! Going on from a guest's copy, restarted guests, and finished jobs that are started again.

use super::*;

/// No test that waited this out would end.
const PATIENT: &str = "--hosts 2 --pp 2 --dp 1 --host-timeout 100000";

impl Project {
    fn keeper(&self, variables: &[(&str, &str)]) -> Process {
        let flags = format!("--keep-copy {}", self.path("copy").display());
        self.agent_with(&self.ticket(), &flags, variables)
    }
}

#[test]
fn a_job_goes_on_from_a_guests_copy_with_the_command_in_its_message_and_ends_at_once_when_repeated()
{
    let project = Project::new();
    let mut coordinator = project.coordinator(&format!("{PATIENT} {ENDLESS}"));
    let secret = project.ticket().reveal();
    // It dies as its second copy is about to take the place of the first.
    let mut keeper = project.keeper(&[("MOTLEY_FAULT", "kill:2:copy/checkpoints/step-")]);
    keeper.status();
    let copied = project.checkpoints("copy").pop().unwrap();
    let step: usize = copied.strip_prefix("step-").unwrap().parse().unwrap();
    let before_loss = project.step_lines();
    coordinator.signal("KILL");
    coordinator.status();
    fs::remove_dir_all(project.path("run")).unwrap();

    let mut keeper = project.command("join --devices 0 --host-timeout 1 --keep-copy copy");
    let mut keeper = Process::start(keeper.env("MOTLEY_TICKET", secret));
    keeper.expect_exit(75, &format!("a copy of step {step}"));
    let command = keeper.wait_for("  motley train");
    assert!(!project.path("copy/ticket").exists());

    fs::rename(project.path("data.jsonl"), project.path("elsewhere.jsonl")).unwrap();
    let command = command.trim().strip_prefix("motley ").unwrap();
    let line = format!("{command} --data elsewhere.jsonl --steps {}", step + 3);
    let mut coordinator = Process::start(&mut project.command(&line));
    coordinator.wait_for("motley join");
    let mut keeper = Process::start(&mut project.command("join copy --devices 0 --keep-copy last"));
    coordinator.expect_code(0);
    keeper.expect_code(0);
    assert_eq!(project.checkpoints("last"), [format!("step-{:08}", step + 3)]);
    assert_eq!(project.metrics("last", "seconds"), project.metrics("copy", "seconds"));
    assert_refused(&mut project.command("join copy --keep-copy copy"), &["is not a copy"]);

    let started = project.path("copy/plan.json").metadata().unwrap().modified().unwrap();
    let mut repeated = Process::start(&mut project.command(&line));
    repeated.expect_exit(0, &coordinator.wait_for("Weight hash"));

    fs::rename(project.path("copy"), project.path("run")).unwrap();
    fs::rename(project.path("elsewhere.jsonl"), project.path("data.jsonl")).unwrap();
    assert_eq!(project.last_start(), started);
    assert_eq!(project.steps_kept(&before_loss), step);
    project.compare_with_one_device();
}

#[test]
fn a_coordinator_that_hears_of_its_replacement_saves_and_stops() {
    let project = Project::new();
    let mut coordinator = project.coordinator(&format!("--listen 127.0.0.1:0 {ENDLESS}"));
    project.wait_for_more_steps(&mut coordinator);
    let id = fs::read_to_string(project.path("run/run-id")).unwrap();
    project.write("copy/copy-of", format!("{}\n1\n", id.lines().next().unwrap()));
    let mut keeper = project.keeper(&[]);
    coordinator.expect_exit(2, "has been replaced");
    keeper.expect_exit(2, "has been replaced");
    let last = project.metrics("run", "step").pop().unwrap().as_u64().unwrap();
    assert_eq!(project.checkpoints("run").pop().unwrap(), format!("step-{last:08}"));
}

#[test]
fn a_restarted_guest_takes_its_place_at_once_and_a_live_one_beside_it_is_left_alone() {
    let project = Project::new();
    let mut coordinator = project.coordinator(&format!("{PATIENT} {ENDLESS}"));
    let mut first = project.agent("");
    project.wait_for_more_steps(&mut coordinator);
    first.signal("STOP");
    let mut beside = project.agent("");
    coordinator.wait_for("host 2 (");
    beside.signal("TERM");
    first.signal("CONT");
    project.wait_for_more_steps(&mut coordinator);
    assert!(!first.has_ended() && !coordinator.output().contains("given up"));

    beside.status();
    first.signal("KILL");
    first.status();
    let started = project.last_start();
    let full_disk = format!("1:{}", project.path("model").display());
    let mut again = project.keeper(&[("MOTLEY_DISK", &full_disk)]);
    coordinator.wait_until("new workers", |_| project.last_start() > started);
    assert_eq!(project.layout_size(), A_STAGE_ON_EACH_OF_TWO);

    // Its full disk costs the job nothing.
    again.wait_for("was not copied");
    project.wait_for_more_steps(&mut coordinator);
    project.stop_and_compare(&mut coordinator);
}
