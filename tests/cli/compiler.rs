//! A driver that crashes while it compiles a variant.

use super::*;

/// Of one product, in all its forms.
const CRASH: &str = "crash:1:rows=16 quads=1 width=16";
const VARIANT: &str = "register 16x4 in 16x1";

fn with_own_cache(project: &Project, line: &str, fault: &str) -> Output {
    let mut command = project.command(line);
    command.env("MOTLEY_CACHE", project.path("cache")).env("MOTLEY_FAULT", fault).output().unwrap()
}

#[test]
fn a_crash_on_a_first_start_costs_the_variant_and_not_the_run() {
    let project = Project::new();
    let Output { status, stderr, .. } = with_own_cache(
        &project,
        &format!("{TRAIN} --steps 2 --out run"),
        "crash:1:rows=32 quads=2",
    );
    let notes = String::from_utf8_lossy(&stderr);
    assert!(status.success() && notes.contains("the driver crashed on it"), "{notes}");
    assert_eq!(project.metrics("run", "loss").len(), 2);
    let plan = project.read_json("run/plan.json").to_string();
    assert!(plan.contains(r#""rows":16,"quads":4"#) && !plan.contains(r#""rows":32,"quads":2"#));
}

#[test]
fn the_doctor_reports_a_crash_goes_on_and_remembers_it() {
    let project = Project::new();
    // The last fault never strikes, so its crashes can only be remembered ones.
    for (flags, fault) in [("", CRASH), ("--compile-only", CRASH), ("", "crash:1:no shader")] {
        let line = format!("doctor --devices 0 --json {flags} --only f32 tn register x4");
        let Output { status, stdout, .. } = with_own_cache(&project, &line, fault);
        assert_eq!(status.code(), Some(1));
        let report: Value = serde_json::from_slice(&stdout).unwrap();
        let checks = report["devices"][0]["checks"].as_array().unwrap();
        assert!(checks.iter().any(|check| check["status"] == "ok"), "{report}");
        for check in checks {
            let crashed = check["detail"].as_str().is_some_and(|why| why.contains("crashed"));
            assert_eq!(crashed, check["variant"] == VARIANT, "{check}");
            assert_eq!(crashed, check["status"] == "failed", "{check}");
        }
    }
}

#[test]
fn rows_are_reduced_another_way_in_a_shader_that_crashes_with_subgroups() {
    let project = Project::new();
    project.run(&format!("{TRAIN} --steps 1 --out first"));
    let mut plan = project.read_json("first/plan.json");
    let choices = plan["workers"][0]["kernels"].as_array_mut().unwrap();
    for choice in choices.iter_mut().filter(|choice| choice["job"] == "rows") {
        choice["ranking"] = serde_json::json!([{ "rows": "subgroup" }]);
    }
    project.write("plan.json", plan.to_string());
    let line = format!("{TRAIN} --steps 1 --plan plan.json --out run");
    let Output { status, stderr, .. } =
        with_own_cache(&project, &line, "crash:1:squared_norm team=subgroup");
    let notes = String::from_utf8_lossy(&stderr);
    assert!(status.success() && notes.contains("the driver crashed on it"), "{notes}");
    let [right, found] =
        ["first", "run"].map(|run| project.metrics(run, "grad_norm")[0].as_f64().unwrap());
    assert!((found - right).abs() <= 1e-5 * right, "{found}, not {right}");
}
