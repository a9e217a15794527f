//! The learning rate of a run that is given more steps.

use super::*;

fn rates(project: &Project, run: &str) -> Vec<f64> {
    project.metrics(run, "lr").iter().map(|rate| rate.as_f64().unwrap()).collect()
}

#[test]
fn an_extended_wsd_run_goes_back_to_its_stable_part_and_equals_one_planned_so() {
    let project = Project::new();
    let wsd = format!(
        "{TRAIN} --lr 1e-3 --lr-schedule wsd --warmup-steps 1 --decay-steps 3 --keep-checkpoints 1"
    );
    project.run(&format!("{wsd} --steps 6 --checkpoint-every 2 --out run"));
    assert_eq!(project.checkpoints("run"), ["step-00000003", "step-00000006"]);
    let longer = "train --resume --out run --steps 8";
    for refused in ["--devices 99", "--memory 1KiB"] {
        assert_refused(&mut project.command(&format!("{longer} {refused}")), &[]);
        assert_eq!(project.checkpoints("run"), ["step-00000003", "step-00000006"]);
    }
    project.run(longer);
    let kept = ["step-00000005", "step-00000006.decayed-1", "step-00000008"];
    assert_eq!(project.checkpoints("run"), kept);

    project.run(&format!("{wsd} --steps 8 --plan run/plan.json --out planned"));
    assert_eq!(rates(&project, "run")[..6], [1e-3; 6]);
    assert_eq!(rates(&project, "run"), rates(&project, "planned"));
    assert!(project.weights("run/model") == project.weights("planned/model"));

    assert_refused(&mut project.command(&format!("{wsd} --steps 3")), &["--decay-steps"]);
    assert_refused(&mut project.command(&format!("{TRAIN} --decay-steps 1")), &["wsd"]);
}

#[test]
fn a_rate_that_would_jump_warms_up_again_and_a_later_resume_repeats_that() {
    let project = Project::new();
    project.run(&format!("{TRAIN} --lr 1e-3 --warmup-steps 3 --steps 8 --out run"));
    project.run("train --resume --out run --steps 20 --checkpoint-every 1 --keep-checkpoints 20");
    let unbroken = rates(&project, "run");
    let rise = &unbroken[7..12];
    assert!(rise.is_sorted() && rise[1] < rise[4] / 1.5, "{unbroken:?}");

    for step in 10..=20 {
        fs::remove_dir_all(project.path(&format!("run/checkpoints/step-{step:08}"))).unwrap();
    }
    project.run("train --resume --out run");
    assert_eq!(rates(&project, "run"), unbroken);
}

/// Its checkpoint is of step 7, in the middle of a second warm-up, and its metrics go on to step 12.
#[test]
fn a_stored_run_goes_on_with_its_second_warm_up_and_its_evaluations() {
    let project = Project::new();
    copy_folder(fixture("format-2/rewarming").as_ref(), &project.path("run"));
    let stored = || ["step", "lr", "held_out"].map(|key| project.metrics("run", key));
    let unbroken = stored();
    project.run("train --resume --out run");
    assert!(project.path("run/checkpoints/step-00000008").exists());
    assert_eq!(stored(), unbroken);
}
