//! `train --json`.

use serde_json::Value;

use super::{Project, TRAIN};

fn events(output: &str) -> Vec<Value> {
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_run_prints_its_steps_evaluations_and_result_and_never_its_ticket() {
    let project = Project::new();
    let output = project.run(&format!(
        "{TRAIN} --steps 2 --eval-data data.jsonl --hosts 1 --listen 127.0.0.1:0 --out run --json"
    ));
    let events = events(&output);
    let values = |name: &str, field: &str| -> Vec<_> {
        let named = events.iter().filter(|line| line["event"].as_str().unwrap() == name);
        named.map(|line| line[field].clone()).collect()
    };
    assert_eq!(values("step", "loss"), project.metrics("run", "loss"));
    assert_eq!(values("evaluated", "step"), [0, 2]);
    let last = events.last().unwrap();
    assert_eq!(last["event"], "result");
    assert!(!project.weights(last["folder"].as_str().unwrap()).is_empty());

    assert_eq!(values("ticket_written", "file").len(), 1);
    let ticket = std::fs::read_to_string(project.path("run/ticket")).unwrap();
    assert!(!output.contains(ticket.trim()));
}

#[test]
fn an_error_is_the_last_line_and_keeps_its_exit_code() {
    let output = Project::new().command("train missing.toml --json").output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    let events = events(str::from_utf8(&output.stdout).unwrap());
    assert!(matches!(&events[..], [last] if last["event"] == "error" && last["kind"] == "Input"));
}

#[test]
fn a_run_finishes_though_its_reader_has_gone() {
    let project = Project::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = project.command(&format!("{TRAIN} --steps 2 --out run --json"));
    assert!(command.stdout(writer).output().unwrap().status.success());
    assert_eq!(project.metrics("run", "loss").len(), 2);
    assert!(!project.weights("run/model").is_empty());
}
