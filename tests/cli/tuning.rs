//! `--kernels`, and the kernels of stored plans.

use serde_json::json;
use sha2::{Digest, Sha256};

use super::*;

impl Project {
    pub fn read_json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    pub fn first_device(&self) -> Value {
        serde_json::from_str::<Value>(&self.run("devices --json")).unwrap()[0].clone()
    }

    /// Standard error.
    #[track_caller]
    pub fn notes_of(&self, line: &str) -> String {
        let Output { status, stderr, .. } = self.command(line).output().unwrap();
        let notes = String::from_utf8(stderr).unwrap();
        assert!(status.success(), "{line}: {notes}");
        notes
    }
}

const RETUNED: &str = "no longer offered, so they are tuned again";

#[test]
fn plain_kernels_come_from_a_config_and_stay_through_plans_and_resumes() {
    let project = Project::new();
    project.write(
        "job.toml",
        "kernels = 'plain'\nmodel = 'model'\ndata = ['data.jsonl']\ndevices = [0]",
    );
    let line = "train job.toml --precision f16 --resume";
    project.run(&format!("{line} --out run --steps 1"));
    let plan = project.read_json("run/plan.json");
    assert!(plan["kernels"] == "plain" && !plan.to_string().contains("cooperative"), "{plan}");
    assert!(!project.notes_of("train --resume --out run --steps 2").contains("afresh"));

    let repeat = format!("{line} --out again --steps 1 --plan run/plan.json");
    assert_refused(
        &mut project.command(&format!("{repeat} --kernels cooperative")),
        &["--kernels"],
    );
    project.run(&format!("{repeat} --kernels auto"));
    assert_eq!(project.read_json("again/plan.json"), plan);

    assert!(
        project.notes_of(&format!("{line} --out run --steps 3 --kernels auto")).contains("afresh")
    );
    assert_eq!(project.read_json("run/plan.json")["kernels"], "auto");
}

#[test]
fn cooperative_kernels_are_taken_in_f16_or_refused_by_name() {
    let project = Project::new();
    let device = project.first_device();
    let line = "train --model model --data data.jsonl --devices 0 --kernels cooperative --steps 1 --out run";
    if device["cooperative_tiles"] == json!([]) {
        let causes = ["--kernels cooperative", device["name"].as_str().unwrap()];
        let doctor = "doctor --devices 0 --compile-only --kernels cooperative";
        assert_refused(&mut project.command(doctor), &["--kernels cooperative"]);
        for line in
            [line, "bench kernels --kernels cooperative", "bench train --kernels cooperative"]
        {
            assert_refused(&mut project.command(line), &causes);
        }
        return;
    }
    assert!(!project.notes_of(line).contains("failed"));
    let plan = project.read_json("run/plan.json");
    assert_eq!(plan["precision"], "f16");
    let choices = plan["workers"][0]["kernels"].as_array().unwrap();
    for choice in choices.iter().filter(|choice| choice["job"].is_object()) {
        assert!(choice["ranking"][0].to_string().contains("cooperative"), "{choice}");
    }
}

/// A stored plan or manifest, as if it had been made on the first device here.
fn moved_here(project: &Project, stored: &str) -> Value {
    fn rename(value: &mut Value, device: &Value) {
        if let Some(workers) = value.get_mut("workers").and_then(Value::as_array_mut) {
            workers.iter_mut().for_each(|worker| worker["name"] = device["name"].clone());
        }
        if let Some(hosts) = value.get_mut("hosts") {
            let slot = json!([0, device["name"], device["driver"], null]).to_string();
            *hosts = json!({ "version": env!("CARGO_PKG_VERSION"), "devices": [[slot]] });
        }
        value.as_object_mut().into_iter().flatten().for_each(|(_, inner)| rename(inner, device));
    }
    let mut value = serde_json::from_slice(&fs::read(fixture(stored)).unwrap()).unwrap();
    rename(&mut value, &project.first_device());
    value
}

/// A manifest with the hash of its own text.
fn sealed(mut manifest: Value) -> String {
    manifest["sha256"] = "0".repeat(64).into();
    manifest["sha256"] = format!("{:x}", Sha256::digest(manifest.to_string())).into();
    manifest.to_string()
}

#[test]
fn a_released_run_whose_kernels_are_gone_keeps_its_layout_and_is_tuned_again() {
    let project = Project::of("qwen2");
    let manifest = "checkpoints/step-00000003/manifest.json";
    copy_folder(fixture("format-1/lora-f16").as_ref(), &project.path("run"));
    let stored = moved_here(&project, &format!("format-1/lora-f16/{manifest}"));
    let stored_plan = &stored["run"]["plan"];
    assert!(stored_plan.to_string().contains(r#""family":"cooperative","tile":8,"each":4"#));
    project.write(&format!("run/{manifest}"), sealed(stored.clone()));
    project.write("released.json", stored_plan.to_string());
    let unbroken = project.metrics("run", "loss");

    project.run("export run --to exported --base model");
    for (run, flags) in [("run", "--resume"), ("again", "--plan released.json")] {
        let notes = project.notes_of(&format!("train run/config.toml {flags} --out {run}"));
        assert!(notes.contains(RETUNED) && !notes.contains("afresh"), "{notes}");
        assert_eq!(project.read_json(&format!("{run}/plan.json"))["plan"], stored_plan["plan"]);
        let losses = project.metrics(run, "loss");
        assert_eq!(losses.len(), unbroken.len());
        for (found, right) in losses.iter().zip(&unbroken) {
            let [found, right] = [found, right].map(|loss| loss.as_f64().unwrap());
            assert!((found - right).abs() <= 5e-3 * right, "{run}: {found}, not {right}");
        }
    }
    assert!(!project.notes_of("train run/config.toml --resume --steps 7").contains(RETUNED));
}

#[test]
fn a_released_plan_whose_kernels_are_still_offered_keeps_them() {
    let project = Project::of("qwen2");
    let stored = moved_here(&project, "format-1/adamw-f32/checkpoints/step-00000003/manifest.json");
    let stored_plan = &stored["run"]["plan"];
    project.write("released.json", stored_plan.to_string());
    project.write("job.toml", fs::read(fixture("format-1/adamw-f32/config.toml")).unwrap());
    assert!(!project.notes_of("train job.toml --plan released.json --out run").contains(RETUNED));
    let rankings = |plan: &Value| -> Vec<_> {
        let choices = plan["workers"][0]["kernels"].as_array().unwrap();
        choices.iter().map(|choice| choice["ranking"].clone()).collect()
    };
    assert_eq!(rankings(&project.read_json("run/plan.json")), rankings(stored_plan));
}
