//! What happens while training pauses for a save that is pulled from the workers.

use super::*;

/// Every save is streamed, in ranges of 1,000 numbers.
const STREAMED: (&str, &str) = ("MOTLEY_SAVE_LIMITS", "0:1000");

#[test]
fn an_agent_killed_in_a_streamed_save_leaves_no_part_of_that_checkpoint() {
    let project = Project::new();
    let flags = "--hosts 2 --pp 2 --dp 1 --host-timeout 4 --steps 3";
    let mut coordinator = project.coordinator_with(flags, &[STREAMED]);
    let fault = ("MOTLEY_FAULT", "kill:5:copying its state");
    let _agent = project.agent_with(&project.ticket(), "", &[fault]);
    assert!(coordinator.wait_for("is given up").contains("copying its state"));
    coordinator.expect_exit(0, "Resuming after step 0");
    assert_eq!(project.checkpoints("run"), ["step-00000000", "step-00000002", "step-00000003"]);
    project.compare_with_one_device();
}

#[test]
fn a_signal_in_a_streamed_save_lets_it_finish_and_takes_no_further_step() {
    let project = Project::new();
    let mut command = project.command(&format!("{JOB} {ENDLESS} --out run"));
    // The process freezes with the save's first file begun, and gets the signal there.
    command.envs([STREAMED, ("MOTLEY_FAULT", "stop:1:model.safetensors")]);
    let mut run = Process::start(&mut command);
    let has_begun = |entry: std::io::Result<fs::DirEntry>| {
        let folders = fs::read_dir(entry.unwrap().path().join("folder")).into_iter().flatten();
        folders.flatten().any(|inner| inner.path().join("folder/model.safetensors").exists())
    };
    let checkpoints = project.path("run/checkpoints");
    run.wait_until("a save", |_| {
        fs::read_dir(&checkpoints).is_ok_and(|mut all| all.any(has_begun))
    });
    run.signal("TERM");
    // The file appears a moment before the process freezes, so one wake-up could come too early.
    run.wait_until("exit", |run| {
        let has_ended = run.has_ended();
        if !has_ended {
            run.signal("CONT");
        }
        has_ended
    });
    run.expect_exit(1, "Step 2 is saved");
    assert_eq!(project.steps_done(), 2);
    project.run("export run --to run/model");
    project.compare_with_one_device();
}
