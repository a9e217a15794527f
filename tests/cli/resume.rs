//! Checkpoints: stopping, killing, resuming and exporting.

use std::collections::BTreeMap;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use safetensors::tensor::TensorView;

use super::*;

/// f16 with a scale that overflows, falls and grows, a rate that decays, and a held-out loss.
const JOB: &str = "train --model model --data data.jsonl --eval-fraction 0.2 --eval-every 7 --steps 24 \
    --batch-size 5 --lr 3e-3 --warmup-steps 3 --precision f16 --initial-loss-scale 1048576 \
    --loss-scale-interval 3 --checkpoint-every 4 --keep-checkpoints 9 --resume";
const TWO_BY_TWO: &str = "--devices 0,0,0,0 --pp 2 --dp 2 --schedule zb-v --optimizer-barrier off";

impl Project {
    /// Starts a run, and returns once it has reported `steps` steps or ended.
    fn start(&self, line: &str, run: &str, steps: usize) -> Child {
        let mut child =
            self.command(&format!("{line} --out {run}")).stderr(Stdio::piped()).spawn().unwrap();
        let metrics = self.path(run).join("metrics.jsonl");
        let start = Instant::now();
        let reported =
            || fs::read_to_string(&metrics).unwrap_or_default().matches("\"loss\"").count();
        while reported() < steps && child.try_wait().unwrap().is_none() {
            if start.elapsed() > Duration::from_secs(300) {
                child.kill().unwrap();
                panic!("{line} hangs");
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        child
    }

    fn history(&self, run: &str) -> [Vec<Value>; 6] {
        ["step", "loss", "grad_norm", "lr", "loss_scale", "eval_loss"]
            .map(|key| self.metrics(run, key))
    }

    /// Leaves a finished run as if it had died after saving `step`.
    pub fn forget_after(&self, run: &str, step: u64) {
        let results = ["model", "adapter"].map(|name| self.path(run).join(name));
        fs::remove_dir_all(results.iter().find(|result| result.exists()).unwrap()).unwrap();
        for entry in fs::read_dir(self.path(run).join("checkpoints")).unwrap().map(Result::unwrap) {
            if entry.file_name().to_str() > Some(&format!("step-{step:08}")) {
                fs::remove_dir_all(entry.path()).unwrap();
            }
        }
    }
}

#[test]
fn a_run_that_is_killed_stopped_and_damaged_ends_with_the_bits_of_an_unbroken_one() {
    let project = Project::new();
    let line = format!("{JOB} {TWO_BY_TWO}");
    project.run(&format!("{line} --out whole"));
    let skipped = project.metrics("whole", "skipped");
    assert!(
        skipped[8..].contains(&true.into()) && skipped[8..].contains(&false.into()),
        "{skipped:?}"
    );

    let line = format!("{line} --plan whole/plan.json");
    for steps in [1, 4, 9] {
        let mut child = project.start(&line, "broken", steps);
        child.kill().unwrap();
        child.wait().unwrap();
    }
    #[cfg(unix)]
    {
        // Past all that the killed runs reported, so that it is this one that has begun to train.
        let reported = fs::read_to_string(project.path("broken/metrics.jsonl"))
            .unwrap()
            .matches("\"loss\"")
            .count();
        let mut child = project.start(&line, "broken", reported.max(12) + 1);
        if child.try_wait().unwrap().is_none() {
            // Twice at once, as `timeout` does it.
            let twice = format!("kill {0}; kill {0}", child.id());
            assert!(Command::new("sh").args(["-c", &twice]).status().unwrap().success());
        }
        let log = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
        // A slow test may find the run finished. Either way its last step is saved.
        let last = project.metrics("broken", "step").pop().unwrap();
        assert!(
            project
                .path(&format!("broken/checkpoints/step-{:08}", last.as_u64().unwrap()))
                .exists(),
            "{log}"
        );
    }
    project.run(&format!("{line} --out broken"));
    assert_eq!(project.history("broken"), project.history("whole"));
    assert!(project.weights("broken/model") == project.weights("whole/model"));

    project.forget_after("broken", 20);
    project.write("broken/checkpoints/step-00000020/first/model.safetensors", "cut");
    let log = String::from_utf8(
        project.command(&format!("{line} --out broken")).output().unwrap().stderr,
    )
    .unwrap();
    assert!(
        log.contains("step-00000020 is damaged") && log.contains("Resuming after step 16"),
        "{log}"
    );
    assert_eq!(project.history("broken"), project.history("whole"));
    assert!(project.weights("broken/model") == project.weights("whole/model"));
}

#[test]
fn another_layout_resumes_with_the_same_state_and_the_same_next_examples() {
    let project = Project::new();
    let line = format!("{JOB} --precision f32 --steps 6 --eps 1e-5 --out run");
    project.run(&format!("{line} {TWO_BY_TWO}"));
    let losses = project.metrics("run", "loss");
    let whole = numbers(&project.weights("run/model"));
    let start = numbers(&project.weights("model"));
    let distance =
        |a: &[f64]| a.iter().zip(&whole).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
    for layout in ["--devices 0,0,0 --pp 3 --dp 1", "--devices 0"] {
        project.forget_after("run", 4);
        project.run(&format!("{line} {layout}"));
        let near = |(a, b): (&Value, &Value)| {
            (a.as_f64().unwrap() / b.as_f64().unwrap() - 1.0).abs() < 1e-5
        };
        assert_eq!(
            project.metrics("run", "loss").iter().zip(&losses).filter(|&pair| near(pair)).count(),
            6
        );
        assert!(distance(&numbers(&project.weights("run/model"))) < 1e-4 * distance(&start));
    }
}

#[test]
fn a_changed_job_is_refused_with_the_difference_and_export_needs_no_gpu() {
    let project = Project::new();
    let line = format!("{TRAIN} --steps 2 --resume --out run");
    project.run(&line);
    let rows = fs::read_to_string(project.path("data.jsonl")).unwrap();
    project.write("other.jsonl", rows.split_once('\n').unwrap().1);
    let other_data = line.replace("data.jsonl", "other.jsonl");
    for (line, cause) in [
        (format!("{line} --batch-size 4"), "--batch-size was 8 and is 4"),
        (format!("{line} --steps 1"), "has taken 2 steps"),
        (format!("{line} --model run/model"), "the model that it started from differs"),
        (format!("{line} --lora-rank 2"), "shape of the model"),
        (other_data, "the data differs"),
    ] {
        assert_refused(&mut project.command(&line), &[cause, "cannot be resumed"]);
    }

    let mut export = project.command("export run --to exported");
    assert!(
        export
            .env("WGPU_BACKEND", "vulkan")
            .env("VK_DRIVER_FILES", "none")
            .output()
            .unwrap()
            .status
            .success()
    );
    assert!(project.weights("exported") == project.weights("run/model"));
    assert_refused(&mut project.command("export run --to exported"), &["already exists"]);
    copy_folder(&project.path("run/checkpoints/step-00000002"), &project.path("kept"));
    project.run("export kept --to from-the-copy");
    assert!(project.weights("from-the-copy") == project.weights("run/model"));
    assert_refused(&mut project.command("export run --to merged --merge"), &["no adapter"]);

    project.write("run/model/README.md", "mine");
    project.run(&line);
    assert!(project.path("run/model/README.md").exists());
    project.run(&format!("{line} --steps 3"));
    assert!(project.path("run/model.earlier-1/README.md").exists());
    assert_eq!(project.metrics("run", "step"), [1, 2, 3]);
    assert!(project.weights("exported") != project.weights("run/model"));
}

#[test]
fn a_run_extended_from_its_stored_config_takes_every_example_of_the_new_epoch() {
    let project = Project::new();
    project.run(&format!("{TRAIN} --batch-size 10"));
    project.run("train --resume --out runs/model-1 --epochs 2");
    let tokens: Vec<_> = project
        .metrics("runs/model-1", "trained_tokens")
        .iter()
        .map(|count| count.as_u64().unwrap())
        .collect();
    assert_eq!((tokens.len(), tokens[..3].iter().sum::<u64>()), (6, tokens[3..].iter().sum()));
}

// Windows renames no folder with an open file in it.
#[cfg(unix)]
#[test]
fn a_run_outlives_the_folder_of_its_model() {
    let project = Project::new();
    let child = project.start(&format!("{TRAIN} --steps 12"), "run", 1);
    fs::rename(project.path("model"), project.path("gone")).unwrap();
    assert!(child.wait_with_output().unwrap().status.success());
    assert!(project.path("run/model/config.json").exists());
}

#[test]
fn a_lora_run_resumes_and_exports_its_adapter_or_the_merged_model() {
    let project = Project::new();
    let line = format!("{TRAIN} --lora-rank 2 --lr 0.01 --lr-schedule constant --resume");
    project.run(&format!("{line} --steps 4 --out whole"));
    project.run(&format!("{line} --steps 2 --out parts"));
    project.run(&format!("{line} --steps 4 --out parts"));
    project.run("export parts --to adapter");
    let adapter =
        |folder: &str| fs::read(project.path(folder).join("adapter_model.safetensors")).unwrap();
    assert!(
        adapter("whole/adapter") == adapter("parts/adapter")
            && adapter("adapter") == adapter("whole/adapter")
    );
    fs::rename(project.path("model"), project.path("moved")).unwrap();
    assert_refused(&mut project.command("export parts --to merged --merge"), &["--base"]);
    project.run(
        "train --model moved --data data.jsonl --devices 0 --precision f32 --steps 1 --out other",
    );
    assert_refused(
        &mut project.command("export parts --to merged --merge --base other/model"),
        &["other weights"],
    );
    project.run("export parts --to merged --merge --base moved");
    fs::rename(project.path("moved"), project.path("model")).unwrap();
    assert!(
        project.weights("merged").len().abs_diff(project.weights("model").len()) < 100
            && project.weights("merged") != project.weights("model")
    );
}

#[test]
fn a_model_that_an_adapter_is_merged_into_is_no_base_for_it() {
    let project = Project::new();
    project
        .run(&format!("{TRAIN} --lora-rank 2 --lora-targets v_proj --lr 0.01 --steps 2 --out run"));
    project.run("export run --to merged --merge");
    let twice = "export run --to twice --merge --base merged";
    assert_refused(&mut project.command(twice), &["other weights"]);
}

#[test]
fn all_features_at_once_and_a_resume_on_another_layout_give_the_adapter_of_one_device() {
    let project = Project::new();
    let line = "train --model model --data data.jsonl --lora-rank 4 --lr 0.003 --eps 1e-4 --steps 8 \
        --checkpoint-every 4";
    project.run(&format!("{line} --devices 0 --precision f32 --out alone"));
    let line = format!("{line} --precision f16 --initial-loss-scale 256 --resume --out all");
    project.run(&format!("{line} {TWO_BY_TWO} --recompute on --transport quic"));
    project.forget_after("all", 4);
    project.run(&format!("{line} --devices 0,0,0 --pp 3 --schedule zb-h2 --optimizer-barrier off"));

    let changes = |run: &str| {
        let bytes = fs::read(project.path(run).join("adapter/adapter_model.safetensors")).unwrap();
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        // B starts from zero, so it is all change.
        let of_b = tensors.iter().filter(|(name, _)| name.contains("lora_B"));
        let values = |view: TensorView| bytemuck::pod_collect_to_vec::<u8, f32>(view.data());
        BTreeMap::from_iter(of_b.map(|(name, view)| (name.to_owned(), values(view))))
    };
    let found = changes("all");
    let right = changes("alone");
    assert!(!right.is_empty());
    for (name, right) in right {
        let error: f32 = found[&name].iter().zip(&right).map(|(a, b)| (a - b).powi(2)).sum();
        let size: f32 = right.iter().map(|value| value.powi(2)).sum();
        assert!(error.sqrt() < 0.03 * size.sqrt(), "{name}: {}", (error / size).sqrt());
    }
}

#[test]
fn a_schedule_file_that_was_edited_is_followed_on_a_resume() {
    let project = Project::new();
    let line = format!("{TRAIN} --schedule own.csv --micro-batch-size 8 --resume --out run");
    for (steps, actions) in [(1, "0F0,0B0"), (2, "0F0,0I0,0W0")] {
        project.write("own.csv", actions);
        project.run(&format!("{line} --steps {steps}"));
    }
    assert!(fs::read_to_string(project.path("run/plan.json")).unwrap().contains("0W0"));
}

#[test]
fn runs_that_start_together_without_a_folder_each_get_their_own() {
    let project = Project::new();
    let line = format!("{TRAIN} --steps 1");
    std::thread::scope(|scope| (0..2).for_each(|_| _ = scope.spawn(|| project.run(&line))));
    assert!(project.weights("runs/model-1/model") == project.weights("runs/model-2/model"));
}

#[test]
fn auto_takes_the_precision_that_fits_and_a_resumed_run_keeps_it() {
    let project = Project::new();
    // Frozen weights take half the room in f16, and here they are nearly all there is.
    let wide =
        serde_json::json!({ "vocab_size": 1 << 16, "hidden_size": 128, "num_hidden_layers": 1 });
    project.write_config("wide", wide);
    project
        .run(&format!("{TRAIN} --model wide --optimizer sgd --batch-size 1 --steps 1 --out base"));
    let line = "train --model base/model --data data.jsonl --devices 0 --lora-rank 1 --batch-size 1 \
        --memory 28MiB --resume --out run";
    assert_refused(&mut project.command(&format!("{line} --precision f32")), &["memory"]);
    for steps in [1, 2] {
        project.run(&format!("{line} --steps {steps}"));
        let plan = fs::read_to_string(project.path("run/plan.json")).unwrap();
        assert!(plan.contains(r#""precision": "f16""#), "{plan}");
    }
}

#[test]
fn a_model_that_overflows_f16_trains_in_it_and_resumes_with_its_scales() {
    let project = Project::new();
    let mut weights = project.weights("model");
    let header = 8 + u64::from_le_bytes(*weights.first_chunk().unwrap()) as usize;
    for number in weights[header..].as_chunks_mut().0 {
        *number = (100.0 * f32::from_le_bytes(*number)).to_le_bytes();
    }
    project.write("model/model.safetensors", weights);
    let line = "train --model model --data data.jsonl --steps 7 --checkpoint-every 5 --precision f16 \
        --loss-scale 256 --resume --out run";
    project.run(&format!("{line} {TWO_BY_TWO}"));
    let outcome =
        || (project.history("run"), project.metrics("run", "redone"), project.weights("run/model"));
    let unbroken = outcome();
    assert_eq!(project.metrics("run", "skipped"), [false; 7]);
    assert_ne!(unbroken.1[0], 0);

    project.forget_after("run", 5);
    project.run(&format!("{line} {TWO_BY_TWO}"));
    assert!(outcome() == unbroken);
    // Another layout finds the same tensors under the same names.
    project.forget_after("run", 5);
    project.run(&format!("{line} --devices 0 --micro-batch-size 3"));
    assert_eq!(project.metrics("run", "redone")[5], 0);
}

#[test]
fn bf16_is_refused_with_the_reason_why_it_is_not_needed() {
    let project = Project::new();
    project.write("job.toml", "precision = \"bf16\"");
    for line in [&format!("{TRAIN} --precision bf16"), "plan job.toml"] {
        assert_refused(&mut project.command(line), &["bf16 is not needed", "use f16", "scale"]);
    }
}
