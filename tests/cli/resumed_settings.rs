//! A resume is the stored run, with only the changes that were asked for.

use super::*;

#[track_caller]
fn changes(project: &Project, line: &str) -> Vec<String> {
    let (code, log) = project.outcome(line);
    assert_eq!(code, Some(0), "{log}");
    log.lines().filter_map(|line| line.strip_prefix("Changed: ")).map(String::from).collect()
}

#[test]
fn stored_settings_hold_and_each_change_is_printed() {
    let project = Project::new();
    fs::copy(project.path("data.jsonl"), project.path("held-out.jsonl")).unwrap();
    let own = "--lr 0.01 --lr-schedule constant --checkpoint-every 1 --keep-checkpoints 10";
    project.run(&format!("{TRAIN} --epochs 1 {own} --eval-data held-out.jsonl --out run"));
    let line = format!("{TRAIN} --resume --out run");
    assert_eq!(changes(&project, &line), [""; 0]);

    project.write("held-out.jsonl", r#"{"input_ids": [1, 2, 3]}"#);
    let log = changes(&project, &format!("{line} --steps 5"));
    assert_eq!(log[..2], ["--epochs was 1 and is not set", "--steps was not set and is 5"]);
    assert!(log.len() == 3 && log[2].contains("held-out data"), "{log:?}");
    assert_eq!(project.metrics("run", "lr"), [0.01; 5]);
    assert_eq!(project.checkpoints("run").len(), 6);
}

#[test]
fn a_full_tune_resumes_from_another_folder_and_without_its_base() {
    let project = Project::new();
    let line = format!("{TRAIN} --lr 0.01 --lr-schedule constant --keep-checkpoints 1");
    project.run(&format!("{line} --steps 4 --out whole"));
    project.run(&format!("{line} --steps 1 --out run"));
    let mut elsewhere = project.command("train --resume --out . --steps 2");
    let output = elsewhere.current_dir(project.path("run")).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && log.matches("Changed").count() == 1, "{log}");
    fs::remove_dir_all(project.path("model")).unwrap();
    for steps in [3, 4] {
        project.run(&format!("train --resume --out run --steps {steps}"));
    }
    assert!(project.weights("run/model") == project.weights("whole/model"));
}

#[test]
fn data_that_reads_differently_is_refused_with_the_reason_until_it_is_accepted() {
    let project = Project::of("qwen2");
    copy_folder(fixture("format-1/adamw-f32").as_ref(), &project.path("run"));
    let rows = fs::read_to_string(project.path("data.jsonl")).unwrap();
    project.write("data.jsonl", rows.split_once('\n').unwrap().1);
    let line = "train --resume --out run";
    assert_refused(&mut project.command(line), &["CHANGELOG.md", "--accept-changed-data"]);
    project.run("export run --to exported");
    assert!(changes(&project, &format!("{line} --accept-changed-data"))[0].starts_with("the data"));

    project.write("data.jsonl", rows);
    assert_refused(
        &mut project.command(line),
        &["it was `input_ids` rows: 18", "and is `input_ids` rows: 19"],
    );
}

#[test]
fn a_copy_of_a_project_resumes_on_its_own_files() {
    let original = Project::new();
    let copy = Project::new();
    original.run(&format!("{TRAIN} --steps 1 --out run"));
    // A resume from another folder must not tie the run to where its files are now.
    let mut from_within = original.command("train --resume --out .");
    assert!(from_within.current_dir(original.path("run")).output().unwrap().status.success());
    assert_refused(&mut copy.command("train --resume --out run"), &["holds no run to resume"]);
    copy_folder(&original.path("run"), &copy.path("run"));
    original.write("data.jsonl", "changed");
    assert_eq!(changes(&copy, "train --resume --out run --steps 2"), ["--steps was 1 and is 2"]);
}
