//! `motley doctor`, `bench kernels` and `bench train`.

use serde_json::Value;

use super::{Project, assert_refused};

fn json(project: &Project, line: &str) -> Value {
    serde_json::from_str(&project.run(&format!("{line} --json"))).unwrap()
}

#[test]
fn the_doctor_names_the_device_and_each_variant_that_it_checked() {
    let project = Project::new();
    let line = "doctor --devices 0 --only f32 softmax";
    let text = project.run(line);
    let report = json(&project, line);
    let examined = &report["devices"][0];
    assert_eq!(examined["device"]["name"], json(&project, "devices")[0]["name"]);
    assert!(text.contains(examined["device"]["driver"].as_str().unwrap()), "{text}");
    let checks = examined["checks"].as_array().unwrap();
    assert!(checks.iter().any(|check| check["variant"] == "shared"), "{report}");
    assert!(checks.iter().all(|check| check["status"] == "ok" && check["kernel"] == "softmax"));
    assert!(text.contains(&format!("{} passed, 0 failed", checks.len())), "{text}");
}

#[test]
fn a_device_or_a_kernel_that_does_not_exist_is_refused() {
    let project = Project::new();
    assert_refused(&mut project.command("doctor --devices 99"), &["no device 99"]);
    assert_refused(&mut project.command("doctor --only fourier"), &["fourier"]);
    assert_refused(&mut project.command("bench kernels --only fourier"), &["fourier"]);
    assert_refused(&mut project.command("bench kernels --size 100"), &["multiple of 8"]);
}

#[test]
fn kernels_are_measured_beside_their_yardsticks() {
    let project = Project::new();
    for (only, keys) in [
        ("f32 nt 8x4", ["gflops", "times_naive"]),
        ("f32 adamw", ["gb_per_second", "share_of_copy"]),
    ] {
        let report = json(&project, &format!("bench kernels --size 64 --only {only}"));
        let figure = &report["kernels"][0];
        assert!(keys.iter().all(|&key| figure[key].as_f64().unwrap() > 0.0), "{report}");
    }
}

#[test]
fn memory_grows_in_a_line_with_the_tokens_and_a_steady_step_makes_nothing() {
    let project = Project::new();
    project.write_config("long", serde_json::json!({ "max_position_embeddings": 1024 }));
    let [short, middle, long] = [64, 256, 1024].map(|tokens| {
        let line = format!("bench train --model long --precision f32 --steps 2 --tokens {tokens}");
        let report = json(&project, &line);
        assert_eq!(report["steady_creations"], 0, "{report}");
        assert!(report["host_seconds_per_step"].as_f64().unwrap() > 0.0, "{report}");
        report["peak_bytes"].as_f64().unwrap()
    });
    // Buffers are rounded up by at most an eighth.
    let growth = ((long - middle) / 768.0) / ((middle - short) / 192.0);
    assert!((0.875..=1.125).contains(&growth), "{short}, {middle}, {long}");
}

/// The index of a dump, whose files must all be there.
fn dumped(project: &Project, folder: &str) -> Vec<Value> {
    let index = project.read_json(&format!("{folder}/shaders.json")).as_array().unwrap().clone();
    for shader in &index {
        let file = shader["file"].as_str().unwrap();
        let code = std::fs::read(project.path(folder).join(file)).unwrap();
        let spirv_magic = 0x0723_0203_u32.to_ne_bytes();
        assert!(if file.ends_with(".spv") {
            code.starts_with(&spirv_magic)
        } else {
            code.len() > 100
        });
    }
    index
}

#[test]
fn the_shaders_of_a_model_too_large_for_any_device_compile_from_its_config_alone() {
    let project = Project::new();
    let config = serde_json::json!({
        "model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "vocab_size": 1000,
        "num_hidden_layers": 4000, "num_attention_heads": 2, "num_key_value_heads": 1,
    });
    project.write("deep/config.json", config.to_string());
    let report = json(
        &project,
        "doctor --devices 0,0 --compile-only --model deep --dump dump --only f16 8x4",
    );
    let checks = report["devices"][0]["checks"].as_array().unwrap();
    let index = dumped(&project, "dump");
    assert!(checks.len() == index.len() && checks.iter().all(|check| check["status"] == "ok"));
    for kernel in ["matmul nt", "matmul nn", "matmul tn"] {
        let forms = index.iter().filter(|shader| shader["kernel"] == kernel);
        assert!(forms.count() > 1, "{index:?}");
    }
    assert_refused(&mut project.command("doctor --dump dump"), &["--compile-only"]);
    assert_refused(&mut project.command("doctor --compile-only --dump data.jsonl"), &["--dump"]);
}

#[test]
fn the_variants_of_other_gpus_are_dumped_on_any_device() {
    let project = Project::new();
    project.run("doctor --any-gpu --dump dump --model model --kernels plain --only f16 forward");
    project
        .run("doctor --any-gpu --dump dump --model model --kernels cooperative --only f16 forward");
    let index = dumped(&project, "dump");
    assert_eq!(std::fs::read_dir(project.path("dump")).unwrap().count(), index.len() + 1);
    let has = |kernel: &str, variant: &str| {
        let is_it = |shader: &Value| shader["variant"].as_str().unwrap().starts_with(variant);
        index.iter().any(|shader| shader["kernel"] == kernel && is_it(shader))
    };
    assert!(has("attention forward", "cooperative 16"), "{index:?}");
    assert!(!has("attention forward", "register"), "{index:?}");
}
