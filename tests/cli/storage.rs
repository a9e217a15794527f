//! Saves that are cut short, a disk that is full, and other ways to lose work.

use super::process::Process;
use super::*;

const JOB: &str = "train --model model --data data.jsonl --devices 0 --precision f32 --steps 4 \
    --batch-size 2 --checkpoint-every 1 --keep-checkpoints 1 --resume";

impl Project {
    fn run_with_fault(&self, line: &str, fault: &str) -> (Option<i32>, String) {
        let output = self.command(line).env("MOTLEY_FAULT", fault).output().unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    }
}

#[test]
fn a_kill_at_each_write_and_rename_leaves_a_run_that_resumes_to_the_same_bits() {
    let project = Project::new();
    let line = format!("{JOB} --steps 2");
    project.run(&format!("{line} --out whole"));
    let survived = (1..100).position(|nth| {
        let line = format!("{line} --out killed-{nth}");
        let (code, log) = project.run_with_fault(&line, &format!("kill:{nth}:disk:"));
        assert!(matches!(code, None | Some(0)), "{log}");
        let (_, log) = project.run_with_fault(&line, "");
        assert!(log.contains("Saved the result") && !log.contains("damaged"), "{nth}: {log}");
        let run = format!("killed-{nth}");
        assert_eq!(project.metrics(&run, "loss"), project.metrics("whole", "loss"), "{nth}");
        assert!(
            project.weights(&format!("{run}/model")) == project.weights("whole/model"),
            "{nth}"
        );
        code.is_some()
    });
    assert!(survived.unwrap() > 20, "too few writes were seen");
}

#[test]
fn a_full_disk_on_the_third_save_keeps_the_old_checkpoint_and_is_tried_again() {
    let project = Project::new();
    // Checkpoint 0 has a manifest too.
    let (code, log) = project.run_with_fault(&format!("{JOB} --out run"), "full:4:manifest.json");
    let warning = log.lines().find(|line| line.starts_with("warning: step 3 was not saved"));
    assert!(warning.is_some_and(|line| line.contains("The checkpoint of step 2 stays")), "{log}");
    assert_eq!(code, Some(0), "{log}");
    assert_eq!(project.checkpoints("run"), ["step-00000004"]);

    // When it is the last save, the old one is seen to stay, and the result is still written.
    project.run_with_fault(&format!("{JOB} --steps 3 --out last"), "full:4:manifest.json");
    assert_eq!(project.checkpoints("last"), ["step-00000002"]);
    project.run("export last/checkpoints/step-00000002 --to old");
    assert!(project.path("last/model/model.safetensors").exists());
}

impl Project {
    /// A run in `disk/run`, on a planted disk with room for about `checkpoints`.
    fn on_small_disk(&self, flags: &str, checkpoints: f64) -> Command {
        let bytes = (checkpoints * 3.0 * self.weights("model").len() as f64) as u64;
        let mut command = self.command(&format!("{JOB} {flags} --out disk/run"));
        command.env("MOTLEY_DISK", format!("{bytes}:{}", self.path("disk").display()));
        command
    }

    fn wait_for_steps(&self, process: &mut Process, run: &str, steps: usize) {
        let metrics = self.path(run).join("metrics.jsonl");
        let done = || fs::read_to_string(&metrics).unwrap_or_default().lines().count();
        let goal = done() + steps;
        process.wait_until("steps", |_| done() >= goal);
    }

    /// Asserts that the last step that the run reported is saved.
    #[track_caller]
    fn assert_nothing_lost(&self, run: &str) {
        let last = self.metrics(run, "step").pop().unwrap().as_u64().unwrap();
        assert_eq!(self.checkpoints(run).pop(), Some(format!("step-{last:08}")));
    }
}

const ENDLESS: &str = "--steps 1000000 --checkpoint-every 1h";

#[test]
fn a_disk_that_is_too_small_is_refused_and_a_tight_one_costs_only_older_checkpoints() {
    let project = Project::new();
    assert_refused(&mut project.on_small_disk("", 1.5), &["the disk of disk/run", "--out"]);
    assert!(!project.path("disk").exists());
    let output = project.on_small_disk("--steps 6 --keep-checkpoints 9", 3.0).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && log.contains("step 1 was removed"), "{log}");
    project.assert_nothing_lost("disk/run");
}

#[test]
fn a_run_that_ends_on_a_full_disk_waits_for_room() {
    for (flags, signal, code) in
        [(ENDLESS, true, 1), ("--steps 150 --checkpoint-every 1h", false, 0)]
    {
        let project = Project::new();
        let mut run = Process::start(&mut project.on_small_disk(flags, 4.0));
        project.wait_for_steps(&mut run, "disk/run", 1);
        project.write("disk/filler", vec![0; 10 << 20]);
        if signal {
            run.signal("TERM");
        }
        run.wait_for("still in memory");
        fs::remove_file(project.path("disk/filler")).unwrap();
        run.expect_exit(code, "");
        project.assert_nothing_lost("disk/run");
        assert_eq!(project.path("disk/run/model").exists(), code == 0);
    }
}

#[test]
fn a_hang_up_and_an_error_in_reading_the_data_save_the_last_step() {
    let project = Project::new();
    let mut run = Process::start(&mut project.command(&format!("{JOB} {ENDLESS} --out hung-up")));
    project.wait_for_steps(&mut run, "hung-up", 2);
    // The tests themselves may run under nohup.
    run.signal("HUP");
    run.signal("USR1");
    run.expect_exit(1, "is saved");
    project.assert_nothing_lost("hung-up");

    let (code, log) =
        project.run_with_fault(&format!("{JOB} {ENDLESS} --out unread"), "full:7:data: reading");
    assert!(code == Some(1) && log.contains("Step 3 is saved"), "{log}");
    project.assert_nothing_lost("unread");
}

#[test]
fn a_rename_that_is_refused_once_and_a_full_sync_that_is_unsupported_cost_nothing() {
    let project = Project::new();
    for fault in ["busy:1:step-00000002", "unsupported:9:sync"] {
        let (code, log) =
            project.run_with_fault(&format!("{JOB} --steps 2 --out {}", &fault[..4]), fault);
        assert!(code == Some(0) && !log.contains("not saved"), "{log}");
        project.assert_nothing_lost(&fault[..4]);
    }
}

#[test]
fn a_run_follows_its_folder_when_that_is_moved_and_gets_another_when_it_is_removed() {
    let project = Project::new();
    project.run(&format!("{JOB} --steps 1 --out other"));
    let mut run = Process::start(&mut project.command(&format!("{JOB} --steps 1000000 --out run")));
    project.wait_for_steps(&mut run, "run", 3);
    fs::rename(project.path("run"), project.path("moved")).unwrap();
    fs::rename(project.path("other"), project.path("run")).unwrap();
    let page = fs::read(project.path("run/report.html")).unwrap();
    project.wait_for_steps(&mut run, "moved", 4);

    fs::remove_file(project.path("moved/.lock")).unwrap();
    run.wait_for("goes on in");
    run.signal("TERM");
    run.expect_exit(1, "is saved");
    assert_eq!(project.checkpoints("run"), ["step-00000001"]);
    assert!(fs::read(project.path("run/report.html")).unwrap() == page);
    let last = project.metrics("moved", "step").pop().unwrap().as_u64().unwrap();
    project.run(&format!("train --resume --out moved.rescued-1 --steps {}", last + 1));
    assert_eq!(project.metrics("moved.rescued-1", "step"), [last + 1]);
}
