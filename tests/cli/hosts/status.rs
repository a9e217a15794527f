//! A job as it is seen from outside: by `motley status`, on its other hosts, and in its record.

use serde_json::json;

use super::*;

const TWO_STAGES: &str = "--hosts 2 --pp 2 --dp 1 --no-rebalance";

impl Project {
    fn status(&self, run: &str) -> Value {
        serde_json::from_str(&self.run(&format!("status {run} --json"))).unwrap()
    }

    fn host_states(&self) -> Value {
        let status = self.status("run/ticket");
        status["hosts"].as_array().unwrap().iter().map(|host| host["state"].clone()).collect()
    }
}

#[test]
fn the_ticket_the_folder_and_the_other_hosts_all_say_where_a_job_stands() {
    let project = Project::new();
    let mut coordinator = project.coordinator(&format!("{TWO_STAGES} {ENDLESS}"));
    coordinator.wait_for("1 of 2 hosts");
    assert_eq!(project.status(&project.ticket().reveal())["state"], "waiting");
    assert_eq!(project.host_states(), json!(["waiting"]));

    // Whoever has asked for the status has taken no host's number.
    let mut worker = project.agent("");
    for line in ["This is host 1", "Model: model", "This host runs worker 1", "/1000000  loss"] {
        worker.wait_for(line);
    }
    let started = project.last_start();
    let status = project.status("run/ticket");
    let busy = status["hosts"][1]["workers"][0]["busy"].as_f64().unwrap();
    assert!(busy > 0.0 && status["seconds_left"].as_f64() > Some(0.0), "{status}");
    assert_eq!((&status["state"], &status["steps"]), (&json!("training"), &json!(1_000_000)));
    coordinator.wait_until("its status", |_| project.status("run")["state"] == "training");
    assert_eq!(project.last_start(), started);

    // No layer fits in this memory.
    let mut spare =
        project.agent(&format!("--memory 1KiB --keep-copy {}", project.path("copy").display()));
    spare.wait_for("This host stands by");
    assert_eq!(project.host_states(), json!(["working", "working", "standing_by"]));
    spare
        .wait_until("a copy", |_| project.status("run/ticket")["hosts"][2]["copied_step"].is_u64());
    assert_eq!(project.status("copy")["state"], "copy");
    spare.signal("TERM");
    spare.expect_exit(0, "the job goes on without it");

    coordinator.signal("TERM");
    worker.expect_exit(1, "the job was stopped");
    coordinator.expect_code(1);
    let status = project.status("run");
    assert_eq!(status["state"], "stopped");
    assert_eq!(
        [&status["step"], &status["saved_step"]],
        [project.steps_done(); 2].map(Value::from).each_ref()
    );

    let steps = project.steps_done() + 1;
    let mut coordinator = project.coordinator(&format!("{TWO_STAGES} --steps {steps}"));
    let mut worker = project.agent("");
    worker.expect_exit(0, "The job has finished");
    coordinator.expect_code(0);
    assert_eq!(project.status("run")["state"], "finished");
    let changes = fs::read_to_string(project.path("run/changes.jsonl")).unwrap();
    let kinds =
        changes.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["kind"].take());
    assert_eq!(Value::from_iter(kinds), json!(["joined", "joined", "left", "joined", "resumed"]));
}
