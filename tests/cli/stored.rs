//! Runs that a release has stored. Their files must never be made again: add a new format beside them.

use super::*;

/// A stored run as `run`, beside the model and the data that it was started on. Its checkpoint is
/// of step 3, and its metrics go on to step 6 as the unbroken run's did.
fn project_with(run: &str) -> Project {
    let project = Project::of("qwen2");
    copy_folder(fixture(run).as_ref(), &project.path("run"));
    project
}

const RESUME: &str = "train run/config.toml --resume";

#[test]
fn stored_runs_resume_as_they_would_have_gone_on() {
    let runs = [
        ("format-1/adamw-f32", "", 1e-5),
        ("format-1/lora-f16", "--base model", 5e-3),
        ("format-2/adamw-f32", "", 1e-5),
        ("format-2/lora-f16", "--base model", 5e-3),
    ];
    for (run, base, tolerance) in runs {
        let project = project_with(run);
        let all = |keys: [&str; 4]| keys.map(|key| project.metrics("run", key));
        let exact = || all(["step", "loss_scale", "skipped", "trained_tokens"]);
        let near = || all(["loss", "grad_norm", "lr", "eval_loss"]).concat();
        let unbroken = exact();
        let figures = near();
        let times = project.metrics("run", "seconds");
        project.run(&format!("export run --to exported {base}"));
        project.run(RESUME);

        let now = project.metrics("run", "seconds");
        assert!(
            now[..3] == times[..3] && now[3..] != times[3..],
            "{run} was not taken up at step 3"
        );
        assert_eq!((exact(), near().len()), (unbroken, figures.len()));
        for (found, right) in near().iter().zip(&figures) {
            let [found, right] = [found, right].map(|figure| figure.as_f64().unwrap_or(0.0));
            assert!((found - right).abs() <= tolerance * right, "{run}: {found}, not {right}");
        }
    }
}

#[test]
fn a_stored_run_on_pairs_keeps_its_reference_and_its_dropout_masks() {
    let project = project_with("format-2/dpo-dropout");
    fs::rename(project.path("run/pairs.jsonl"), project.path("pairs.jsonl")).unwrap();
    let figures = || ["loss", "reward_margin", "eval_loss"].map(|key| project.metrics("run", key));
    let unbroken = figures().concat();
    project.run(RESUME);
    assert!(!project.path("run/reference.bin").exists(), "a reference was computed again");
    assert_eq!(figures().concat().len(), unbroken.len());
    for (found, right) in figures().concat().iter().zip(&unbroken) {
        let error = found.as_f64().unwrap() - right.as_f64().unwrap();
        assert!(error.abs() < 1e-5, "{found}, not {right}");
    }

    // A new pair takes the starting model, which is known by its stored hash.
    let pair = r#"{"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [3]}"#;
    project.write("pairs.jsonl", [pair; 5].join("\n"));
    project.run(&format!("{RESUME} --accept-changed-data --steps 7"));
    assert!(project.path("run/reference.bin").exists());
}

#[test]
fn patience_starts_afresh_in_a_run_that_was_stored_without_a_best_step() {
    let project = project_with("format-1/adamw-f32");
    // No later loss is as low as that at the start.
    let metrics = fs::read_to_string(project.path("run/metrics.jsonl")).unwrap();
    project.write("run/metrics.jsonl", metrics.replacen(r#""eval_loss":4"#, r#""eval_loss":1"#, 1));
    project.run(&format!("{RESUME} --patience 1"));
    assert_eq!(project.metrics("run", "loss").len(), 6);
    assert_eq!(fs::read_to_string(project.path("run/model/step.txt")).unwrap().trim(), "6");
}

#[test]
fn format_1_still_tells_its_own_model_and_data_from_others() {
    let project = project_with("format-1/adamw-f32");
    project
        .write_config("other", serde_json::json!({ "rms_norm_eps": 0.01, "num_hidden_layers": 1 }));
    let changed = format!("{RESUME} --model other --eval-fraction 0.5 --seed 9");
    let causes = ["shape", "started from", "norm-eps", "the data", "--seed"];
    assert_refused(&mut project.command(&changed), &causes);
}

#[test]
fn a_newer_format_is_refused_and_left_as_it_is() {
    let project = project_with("format-1/adamw-f32");
    let manifest = "run/checkpoints/step-00000003/manifest.json";
    let text = fs::read_to_string(project.path(manifest)).unwrap();
    project.write(manifest, text.replacen(r#""format": 1"#, r#""format": 3"#, 1));
    for line in [RESUME, "export run --to exported"] {
        assert_refused(&mut project.command(line), &["format 3", "newer Motley"]);
    }
    assert!(project.path(manifest).exists() && project.metrics("run", "loss").len() == 6);
}
