//! What a run delivers is what it trained.

use serde_json::json;

use super::*;

impl Project {
    /// With the fixture's model in bf16 as `base`.
    fn with_narrow_base() -> Self {
        let project = Project::new();
        project.run(&format!("{TRAIN} --steps 1 --save-dtype bf16 --out first"));
        fs::rename(project.path("first/model"), project.path("base")).unwrap();
        project
    }

    fn dtype(&self, model: &str) -> Value {
        self.json(&format!("{model}/config.json"))["dtype"].take()
    }
}

#[test]
fn a_result_keeps_the_type_of_its_source_only_if_that_keeps_what_was_learnt() {
    let project = Project::with_narrow_base();
    let line = format!("{TRAIN} --model base --steps 3");
    for (rate, dtype) in [("2e-5", "float32"), ("0.2", "bfloat16")] {
        project.run(&format!("{line} --lr {rate} --out full-{rate}"));
        project.run(&format!("export full-{rate} --to exported-{rate}"));
        project.run(&format!("{line} --lr {rate} --lora-rank 2 --out lora-{rate}"));
        project.run(&format!("export lora-{rate} --merge --to merged-{rate}"));
        for model in
            [format!("full-{rate}/model"), format!("exported-{rate}"), format!("merged-{rate}")]
        {
            assert_eq!(project.dtype(&model), dtype, "{model}");
        }
    }
    project.run("train --resume --out full-0.2 --save-dtype f32");
    assert_eq!(project.dtype("full-0.2/model"), "float32");
    assert!(
        project.weights("full-0.2/model")
            == project.weights("full-0.2/checkpoints/step-00000003/model")
    );
}

#[test]
fn a_run_that_learns_nothing_fails_and_one_that_gets_worse_says_so_last() {
    let project = Project::new();
    for (run, flags, cause) in [
        ("skipped", "--precision f16 --initial-loss-scale 1e12 --steps 3", "none of the 3 steps"),
        ("wild", "--lr 1e30 --steps 1", "diverged"),
    ] {
        let (code, log) = project.outcome(&format!("{TRAIN} {flags} --out {run}"));
        assert!(code == Some(1) && log.contains(cause), "{log}");
        assert!(!project.path(run).join("model").exists());
    }
    assert_refused(&mut project.command("export skipped --to exported"), &["no step"]);
    assert_eq!(project.outcome("export wild --to exported").0, Some(1));
    for (flags, is_worse) in
        [("--lr 3", true), ("--lr 3 --eval-fraction 0.2", true), ("--lr 1e-3", false)]
    {
        let (code, log) = project.outcome(&format!("{TRAIN} --steps 2 {flags}"));
        let says_so =
            log.lines().rev().take(2).any(|line| line.contains("ends worse than it began"));
        assert_eq!((code, says_so), (Some(0), is_worse), "{log}");
    }
}

#[test]
fn a_result_spells_out_what_converters_need_and_carries_every_template() {
    let project = Project::new();
    let minimal = json!({"model_type": "llama", "vocab_size": 256, "hidden_size": 32,
        "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4});
    project.write("minimal/config.json", minimal.to_string());
    project.write("minimal/additional_chat_templates/rag.jinja", "{{ documents }}");
    project.run(&format!("{TRAIN} --model minimal --steps 1 --out run"));
    project.run("export run --to exported");
    let config = project.json("exported/config.json");
    let keys = ["architectures", "max_position_embeddings", "rms_norm_eps"];
    assert_eq!(
        keys.map(|key| config[key].clone()),
        [json!(["LlamaForCausalLM"]), json!(2048), json!(1e-6)]
    );
    assert!(project.path("exported/additional_chat_templates/rag.jinja").exists());
    assert_refused(&mut project.command("export exported/config.json --to b"), &["is a file"]);
    assert_refused(&mut project.command("export run --to tuned.GGUF"), &["tokenizer.json"]);
}

#[test]
fn a_fault_in_a_long_line_of_a_config_is_shown_as_an_excerpt() {
    let project = Project::new();
    let long = "x".repeat(400_000);
    for line in
        [format!("model = '{long}' oops"), format!("{long} = 1"), format!("steps = '{long}'")]
    {
        project.write("job.toml", format!("seed = 1\n{line}\n"));
        let (code, log) = project.outcome("train job.toml");
        assert!(code == Some(2) && log.contains("line 2") && log.len() < 2000, "{log:.2000}");
    }
}

#[test]
fn a_result_is_written_again_if_it_is_of_an_earlier_attempt_or_has_lost_its_weights() {
    let project = Project::new();
    project.run(&format!("{TRAIN} --steps 2 --lr 1e-3 --out run"));
    project.run(&format!("{TRAIN} --steps 2 --lr 1e-2 --out other"));
    // As if the run had gone back, reached its last step again, and been killed before its result.
    let last = "checkpoints/step-00000002";
    fs::remove_dir_all(project.path("run").join(last)).unwrap();
    fs::rename(project.path("other").join(last), project.path("run").join(last)).unwrap();
    for _ in 0..2 {
        project.run("train --resume --out run");
        assert!(project.weights("run/model") == project.weights("other/model"));
        fs::remove_file(project.path("run/model/model.safetensors")).unwrap();
    }
}
