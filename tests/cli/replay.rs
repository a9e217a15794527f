//! A plan file's changes of layout that fail.

use super::*;

#[test]
fn a_move_that_runs_out_of_memory_is_undone_and_costs_no_device() {
    let project = Project::new();
    let job = "train --model model --data data.jsonl --batch-size 4 --devices 0,0 --precision f32";
    project.run(&format!("{job} --steps 1 --pp 1 --dp 2 --out replicas"));
    project.run(&format!("{job} --steps 1 --pp 2 --schedule 1f1b --out pipeline"));
    let replicas = project.json("replicas/plan.json");
    let mut plan = project.json("pipeline/plan.json");
    plan["earlier"] = serde_json::json!([{ "last_step": 2, "layout": replicas }]);
    project.write("moving.json", plan.to_string());

    // Only the pipeline has a stage 1.
    let mut command = project.command(&format!("{job} --steps 4 --plan moving.json --out run"));
    let output = command.env("MOTLEY_FAULT", "exhaust:1:running 1F0").output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && log.contains("is out of memory"), "{log}");
    assert_eq!(project.json("run/plan.json"), replicas);
    assert_eq!(project.metrics("run", "loss").len(), 4);
}
