//! A resume is the stored run, with only the changes that were asked for.

use super::*;

#[track_caller]
fn changes(desk: &Desk, line: &str) -> Vec<String> {
    let (code, said) = desk.outcome(line);
    assert_eq!(code, Some(0), "{said}");
    said.lines().filter_map(|line| line.strip_prefix("Changed: ")).map(String::from).collect()
}

#[test]
fn stored_settings_hold_and_each_change_is_printed() {
    let desk = Desk::new();
    fs::copy(desk.path("data.jsonl"), desk.path("held-out.jsonl")).unwrap();
    let own = "--lr 0.01 --lr-schedule constant --checkpoint-every 1 --keep-checkpoints 10";
    desk.run(&format!("{TRAIN} --epochs 1 {own} --eval-data held-out.jsonl --out run"));
    let line = format!("{TRAIN} --resume --out run");
    assert_eq!(changes(&desk, &line), [""; 0]);

    desk.write("held-out.jsonl", r#"{"input_ids": [1, 2, 3]}"#);
    let said = changes(&desk, &format!("{line} --steps 5"));
    assert_eq!(said[..2], ["--epochs was 1 and is not set", "--steps was not set and is 5"]);
    assert!(said.len() == 3 && said[2].contains("held-out data"), "{said:?}");
    assert_eq!(desk.metrics("run", "lr"), [0.01; 5]);
    assert_eq!(desk.checkpoints("run").len(), 6);
}

#[test]
fn a_full_tune_resumes_from_another_folder_and_without_its_base() {
    let desk = Desk::new();
    let line = format!("{TRAIN} --lr 0.01 --lr-schedule constant --keep-checkpoints 1");
    desk.run(&format!("{line} --steps 4 --out whole"));
    desk.run(&format!("{line} --steps 1 --out run"));
    let mut elsewhere = desk.command("train --resume --out . --steps 2");
    let output = elsewhere.current_dir(desk.path("run")).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.matches("Changed").count() == 1, "{said}");
    fs::remove_dir_all(desk.path("model")).unwrap();
    for steps in [3, 4] {
        desk.run(&format!("train --resume --out run --steps {steps}"));
    }
    assert!(desk.weights("run/model") == desk.weights("whole/model"));
}

#[test]
fn data_that_reads_differently_is_refused_with_the_reason_until_it_is_accepted() {
    let desk = Desk::of("qwen2");
    copy_folder(fixture("format-1/adamw-f32").as_ref(), &desk.path("run"));
    let rows = fs::read_to_string(desk.path("data.jsonl")).unwrap();
    desk.write("data.jsonl", rows.split_once('\n').unwrap().1);
    let line = "train --resume --out run";
    assert_refused(&mut desk.command(line), &["CHANGELOG.md", "--accept-changed-data"]);
    desk.run("export run --to exported");
    assert!(changes(&desk, &format!("{line} --accept-changed-data"))[0].starts_with("the data"));

    desk.write("data.jsonl", rows);
    assert_refused(
        &mut desk.command(line),
        &["it was `input_ids` rows: 18", "and is `input_ids` rows: 19"],
    );
}

#[test]
fn a_copy_of_a_project_resumes_on_its_own_files() {
    let (original, copy) = (Desk::new(), Desk::new());
    original.run(&format!("{TRAIN} --steps 1 --out run"));
    copy_folder(&original.path("run"), &copy.path("run"));
    original.write("data.jsonl", "changed");
    assert_eq!(changes(&copy, "train --resume --out run --steps 2"), ["--steps was 1 and is 2"]);
}
