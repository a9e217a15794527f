//! Whole runs, and bad input.

use serde_json::json;

use super::*;

#[test]
fn two_by_two_over_quic_ends_with_the_weights_of_transformers_and_repeats_bit_for_bit() {
    let project = Project::new();
    project.write(
        "job.toml",
        "model = 'model'\ndata = 'data.jsonl'\neval-data = ['data.jsonl']\nno_shuffle = true\n\
         lr = 2e-3\nlr-schedule = 'constant'\nwarmup-steps = 2\neps = 1e-5\nclip-norm = 9\n\
         devices = [0, 0, 0, 0]\npp = 2\ndp = 2\nschedule = 'zb-h1'\ntransport = 'quic'\n",
    );
    project.run("train job.toml --clip-norm 0.5 --precision f32 --trace --out run");

    let expected: Value =
        serde_json::from_slice(&fs::read(fixture("tied/expected.json")).unwrap()).unwrap();
    let near =
        |a: &Value, b: &Value| (a.as_f64().unwrap() / b.as_f64().unwrap() - 1.0).abs() < 1e-4;
    for key in ["loss", "grad_norm"] {
        let found = project.metrics("run", key);
        assert!(
            found.len() == 3 && (0..3).all(|step| near(&found[step], &expected[key][step])),
            "{found:?}"
        );
    }
    assert!(near(&project.metrics("run", "eval_loss")[0], &expected["eval_loss"]));
    assert_eq!(project.metrics("run", "step"), [0, 1, 2, 3, 3]);
    let right = fs::read(fixture("tied/adamw.safetensors")).unwrap();
    let [before, after, right] =
        [project.weights("model"), project.weights("run/model"), right].map(|file| numbers(&file));
    let distance =
        |a: &[f64]| a.iter().zip(&right).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
    assert!(distance(&after) < 1e-3 * distance(&before));

    let trace: Vec<Value> =
        serde_json::from_slice(&fs::read(project.path("run/trace.json")).unwrap()).unwrap();
    assert!(
        ["0F0", "send", "sync"].iter().all(|name| trace.iter().any(|event| event["name"] == *name))
    );

    project.run("train run/config.toml --plan run/plan.json --out again");
    assert!(project.weights("run/model") == project.weights("again/model"));
    assert_refused(
        &mut project.command("train job.toml --plan run/plan.json --batch-size 4"),
        &["--batch-size 8"],
    );
    assert_refused(
        &mut project.command("train job.toml --plan run/plan.json --schedule gpipe"),
        &["--schedule"],
    );
    assert_refused(
        &mut project.command("train job.toml --plan run/plan.json --cut-dtype f16"),
        &["--cut-dtype"],
    );
    assert_refused(
        &mut project.command("train job.toml --out run"),
        &["run already holds a run", "--resume"],
    );
    assert!(project.weights("run/model") == project.weights("again/model"));
}

#[test]
fn a_byte_level_model_learns_a_text_from_random_weights_and_recites_it() {
    let project = Project::new();
    project.write_config(
        "tiny",
        json!({ "vocab_size": 256, "num_hidden_layers": 1, "pad_token_id": null }),
    );
    project.write("text.txt", "naïve fox; ".repeat(50));
    project.run("train --model tiny --data text.txt --seq-len 17 --steps 40 --lr 0.02 --devices 0 --precision f32");
    let sample = project.run("generate runs/tiny-1 --prompt fo --temperature 0 --max-tokens 12");
    assert_eq!(sample, "fox; naïve fo\n");
}

#[test]
fn an_epoch_ends_with_a_short_batch_and_steps_run_on_through_epochs() {
    let project = Project::new();
    project.run(&format!("{TRAIN} --batch-size 10 --out epoch"));
    project.run(&format!("{TRAIN} --batch-size 12 --steps 4 --out steps"));
    let tokens = |run| {
        project
            .metrics(run, "trained_tokens")
            .iter()
            .map(|count| count.as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    let epoch = tokens("epoch");
    let steps = tokens("steps");
    assert_eq!((epoch.len(), steps.len()), (3, 4));
    assert_eq!([steps[0] + steps[1], steps[2] + steps[3]], [epoch.iter().sum::<u64>(); 2]);
    assert_ne!(steps[0], steps[2], "the second epoch is shuffled anew");
}

#[test]
fn bad_input_gets_one_message_with_cause_and_fix_and_leaves_nothing_behind() {
    let project = Project::new();
    project.write_config(
        "mamba",
        json!({ "model_type": "mamba", "architectures": ["MambaForCausalLM"] }),
    );
    project.write_config(
        "huge",
        json!({ "hidden_size": 65_536, "intermediate_size": 262_144, "num_hidden_layers": 200 }),
    );
    project.write("typo.toml", "steps = 1\n\nbatch-sise = 4\n");
    project.write("wrong.toml", "# a comment\nprecision = 'f8'\n");
    project.write("far.jsonl", "{\"input_ids\": [1, 2]}\n{\"input_ids\": [1, 67]}\n");
    project.write("stuck.csv", "0F0,0B0\n1B0,1F0\n");
    for (flags, causes) in [
        ("--data missing.txt", &["missing.txt", "Check its path"][..]),
        ("--model ./nowhere", &["nowhere"]),
        ("--model mamba", &["mamba", "llama"]),
        ("--model huge", &["too large", "TiB", "--devices"]),
        ("--memory 64KiB", &["too large", "KiB", "raise --memory"]),
        ("--data far.jsonl", &["far.jsonl", "line 2", "67"]),
        ("--pp 7 --devices 0,0,0,0,0,0", &["--pp", "6"]),
        ("--pp 2 --dp 2", &["--devices"]),
        ("--devices 99", &["no device 99", "motley devices"]),
        ("--data data.jsonl typo.toml", &["typo.toml", "read as data"]),
        ("--out model", &["model's folder"]),
        ("--lr -1", &["--lr", "-1"]),
        ("--batch-size 0", &["--batch-size"]),
        ("--schedule zigzag", &["zigzag", "zb-h1"]),
        ("--schedule stuck.csv", &["stuck.csv", "1B0"]),
        ("--out data.jsonl/run", &["data.jsonl is a file"]),
    ] {
        assert_refused(&mut project.command(&format!("{TRAIN} {flags}")), causes);
    }
    assert_refused(
        &mut project.command("train typo.toml"),
        &["typo.toml: line 3", "`batch-sise`", "`batch-size`"],
    );
    assert_refused(&mut project.command("train wrong.toml"), &["wrong.toml: line 2", "f8", "f16"]);
    assert_refused(&mut project.command("train --data data.jsonl"), &["--model"]);
    assert_refused(&mut project.command("generate huge --prompt a"), &["no weights"]);
    // Metal is never asked when only Vulkan is allowed, and the loader is given no driver.
    for line in [TRAIN, "devices"] {
        let mut command = project.command(line);
        command
            .env("WGPU_BACKEND", "vulkan")
            .env("VK_DRIVER_FILES", "none")
            .env("VK_ICD_FILENAMES", "none");
        assert_refused(&mut command, &["no GPU adapter", "mesa-vulkan-drivers"]);
    }
    assert!(!project.path("runs").exists());
}

#[test]
fn divergence_ends_with_code_1_and_saves_no_model() {
    let project = Project::new();
    let output = project
        .command(&format!("{TRAIN} --optimizer sgd --lr 1e30 --clip-norm 0 --steps 20 --out run"))
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(!project.path("run/model").exists());
}

#[test]
fn devices_and_plans_are_listed_as_json() {
    let project = Project::new();
    let json = |line| serde_json::from_str::<Value>(&project.run(line)).unwrap();
    assert_eq!(json("devices --json")[0]["index"], 0);
    assert!(
        json("plan --model model --devices 0,0 --seq-len 24 --precision f32 --json")["step_seconds"]
            .as_f64() > Some(0.0)
    );

    project.write_config(
        "large",
        json!({ "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16 }),
    );
    project.write(
        "lab.toml",
        "[[device]]\nname = 'fast'\nmemory = '24GiB'\ntflops = 30\ncount = 2\n\
         [[device]]\nname = 'ancient'\nmemory = '1GiB'\ntflops = 0.01\n",
    );
    let left_out =
        &json("plan --model large --cluster lab.toml --batch-size 64 --json")["left_out"];
    assert!(
        left_out.to_string().contains("ancient") && !left_out.to_string().contains("fast:"),
        "{left_out}"
    );

    let forecast = json("plan --model model --cluster lab.toml --data data.jsonl --steps 7 --json");
    assert_eq!(forecast["run"]["steps"], 7);
    let seconds = forecast["step_seconds"].as_f64().map(|step| 7.0 * step);
    assert_eq!(forecast["run"]["seconds"].as_f64(), seconds);
}

#[test]
fn every_shell_gets_completions_for_the_flags() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        assert!(
            Project::new().run(&format!("completions {shell}")).contains("lora-rank"),
            "{shell}"
        );
    }
}
