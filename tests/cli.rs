//! The binary, from outside.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

/// An empty folder to run in.
struct Desk(TempDir);

fn fixture(path: &str) -> String {
    format!("{}/tests/fixtures/{path}", env!("CARGO_MANIFEST_DIR"))
}

impl Desk {
    /// With the tied fixture as `model` and `data.jsonl`.
    fn new() -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        fs::create_dir(desk.path("model")).unwrap();
        for file in ["model/config.json", "model/model.safetensors", "data.jsonl"] {
            fs::copy(fixture(&format!("tied/{file}")), desk.path(file)).unwrap();
        }
        desk
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    /// A folder with the fixture's config, changed, and no weights.
    fn write_config(&self, folder: &str, changes: Value) {
        let mut config: Value =
            serde_json::from_slice(&fs::read(self.path("model/config.json")).unwrap()).unwrap();
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.write(&format!("{folder}/config.json"), config.to_string());
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_motley"));
        command.current_dir(self.0.path()).args(line.split_whitespace());
        command.env("MOTLEY_CACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"));
        command.env("HF_HOME", self.path("hub")).env("HF_HUB_OFFLINE", "1");
        command
    }

    /// Standard output.
    #[track_caller]
    fn run(&self, line: &str) -> String {
        let Output { status, stdout, stderr } = self.command(line).output().unwrap();
        assert!(status.success(), "{line}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    fn metrics(&self, run: &str, key: &str) -> Vec<Value> {
        let text = fs::read_to_string(self.path(run).join("metrics.jsonl")).unwrap();
        text.lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).unwrap().get(key).cloned())
            .collect()
    }

    fn weights(&self, folder: &str) -> Vec<u8> {
        fs::read(self.path(folder).join("model.safetensors")).unwrap()
    }
}

#[track_caller]
fn assert_refused(command: &mut Command, causes: &[&str]) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2), "{command:?}: {message}");
    assert_eq!(message.matches("error:").count(), 1, "{message}");
    assert!(causes.iter().all(|cause| message.contains(cause)), "{command:?}: {message}");
}

fn numbers(safetensors: &[u8]) -> Vec<f64> {
    let tensors = safetensors::SafeTensors::deserialize(safetensors).unwrap();
    let mut names = tensors.names();
    names.sort_unstable();
    let values =
        |name| bytemuck::pod_collect_to_vec::<u8, f32>(tensors.tensor(name).unwrap().data());
    names.into_iter().flat_map(values).map(f64::from).collect()
}

const TRAIN: &str = "train --model model --data data.jsonl --precision f32 --devices 0";

#[test]
fn two_by_two_over_quic_ends_with_the_weights_of_transformers_and_repeats_bit_for_bit() {
    let desk = Desk::new();
    desk.write(
        "job.toml",
        "model = 'model'\ndata = 'data.jsonl'\neval-data = ['data.jsonl']\nno_shuffle = true\n\
         lr = 2e-3\nlr-schedule = 'constant'\nwarmup-steps = 2\neps = 1e-5\nclip-norm = 9\n\
         devices = [0, 0, 0, 0]\npp = 2\ndp = 2\nschedule = 'zb-h1'\ntransport = 'quic'\n",
    );
    desk.run("train job.toml --clip-norm 0.5 --precision f32 --trace --out run");

    let expected: Value =
        serde_json::from_slice(&fs::read(fixture("tied/expected.json")).unwrap()).unwrap();
    let near =
        |a: &Value, b: &Value| (a.as_f64().unwrap() / b.as_f64().unwrap() - 1.0).abs() < 1e-4;
    for key in ["loss", "grad_norm"] {
        let found = desk.metrics("run", key);
        assert!(
            found.len() == 3 && (0..3).all(|step| near(&found[step], &expected[key][step])),
            "{found:?}"
        );
    }
    assert!(near(&desk.metrics("run", "eval_loss")[0], &expected["eval_loss"]));
    assert_eq!(desk.metrics("run", "step"), [0, 1, 2, 3, 3]);
    let right = fs::read(fixture("tied/adamw.safetensors")).unwrap();
    let [before, after, right] =
        [desk.weights("model"), desk.weights("run/model"), right].map(|file| numbers(&file));
    let distance =
        |a: &[f64]| a.iter().zip(&right).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
    assert!(distance(&after) < 1e-3 * distance(&before));

    let trace: Vec<Value> =
        serde_json::from_slice(&fs::read(desk.path("run/trace.json")).unwrap()).unwrap();
    assert!(
        ["0F0", "send", "sync"].iter().all(|name| trace.iter().any(|event| event["name"] == *name))
    );

    desk.run("train run/config.toml --plan run/plan.json --out again");
    assert!(desk.weights("run/model") == desk.weights("again/model"));
    assert_refused(
        &mut desk.command("train job.toml --plan run/plan.json --batch-size 4"),
        &["--batch-size 8"],
    );
    assert_refused(&mut desk.command("train job.toml --out run"), &["run already holds", "--out"]);
    assert!(desk.weights("run/model") == desk.weights("again/model"));
}

#[test]
fn a_byte_level_model_learns_a_text_from_random_weights_and_recites_it() {
    let desk = Desk::new();
    desk.write_config(
        "tiny",
        json!({ "vocab_size": 256, "num_hidden_layers": 1, "pad_token_id": null }),
    );
    desk.write("text.txt", "naïve fox; ".repeat(50));
    desk.run("train --model tiny --data text.txt --seq-len 17 --steps 40 --lr 0.02 --devices 0 --precision f32");
    let sample = desk.run("generate runs/tiny-1 --prompt fo --temperature 0 --max-tokens 12");
    assert_eq!(sample, "fox; naïve fo\n");
}

#[test]
fn an_epoch_ends_with_a_short_batch_and_steps_run_on_through_epochs() {
    let desk = Desk::new();
    desk.run(&format!("{TRAIN} --batch-size 10 --out epoch"));
    desk.run(&format!("{TRAIN} --batch-size 12 --steps 4 --out steps"));
    let tokens = |run| {
        desk.metrics(run, "trained_tokens")
            .iter()
            .map(|count| count.as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    let (epoch, steps) = (tokens("epoch"), tokens("steps"));
    assert_eq!((epoch.len(), steps.len()), (3, 4));
    assert_eq!([steps[0] + steps[1], steps[2] + steps[3]], [epoch.iter().sum::<u64>(); 2]);
    assert_ne!(steps[0], steps[2], "the second epoch is shuffled anew");
}

#[test]
fn bad_input_gets_one_message_with_cause_and_fix_and_leaves_nothing_behind() {
    let desk = Desk::new();
    desk.write_config(
        "mamba",
        json!({ "model_type": "mamba", "architectures": ["MambaForCausalLM"] }),
    );
    desk.write_config(
        "huge",
        json!({ "hidden_size": 65_536, "intermediate_size": 262_144, "num_hidden_layers": 200 }),
    );
    desk.write("typo.toml", "steps = 1\n\nbatch-sise = 4\n");
    desk.write("wrong.toml", "# a comment\nprecision = 'f8'\n");
    desk.write("far.jsonl", "{\"input_ids\": [1, 2]}\n{\"input_ids\": [1, 67]}\n");
    desk.write("stuck.csv", "0F0,0B0\n1B0,1F0\n");
    for (flags, causes) in [
        ("--data missing.txt", &["missing.txt", "Check its path"][..]),
        ("--model ./nowhere", &["nowhere"]),
        ("--model mamba", &["mamba", "llama"]),
        ("--model huge", &["GiB", "--pp"]),
        ("--memory 64KiB", &["KiB", "--pp"]),
        ("--data far.jsonl", &["far.jsonl", "line 2", "67"]),
        ("--pp 7 --devices 0,0,0,0,0,0", &["--pp", "6"]),
        ("--pp 2 --dp 2", &["--devices"]),
        ("--devices 99", &["no device 99", "motley devices"]),
        ("--lr -1", &["--lr", "-1"]),
        ("--batch-size 0", &["--batch-size"]),
        ("--schedule zigzag", &["zigzag", "zb-h1"]),
        ("--schedule stuck.csv", &["stuck.csv", "1B0"]),
        ("--out data.jsonl/run", &["data.jsonl is a file"]),
    ] {
        assert_refused(&mut desk.command(&format!("{TRAIN} {flags}")), causes);
    }
    assert_refused(
        &mut desk.command("train typo.toml"),
        &["typo.toml: line 3", "`batch-sise`", "`batch-size`"],
    );
    assert_refused(&mut desk.command("train wrong.toml"), &["wrong.toml: line 2", "f8", "f16"]);
    assert_refused(&mut desk.command("train --data data.jsonl"), &["--model"]);
    assert_refused(&mut desk.command("generate huge --prompt a"), &["no weights"]);
    // Metal is never asked when only Vulkan is allowed, and the loader is given no driver.
    for line in [TRAIN, "devices"] {
        let mut command = desk.command(line);
        command
            .env("WGPU_BACKEND", "vulkan")
            .env("VK_DRIVER_FILES", "none")
            .env("VK_ICD_FILENAMES", "none");
        assert_refused(&mut command, &["no GPU adapter", "mesa-vulkan-drivers"]);
    }
    assert!(!desk.path("runs").exists());
}

#[test]
fn divergence_ends_with_code_1_and_saves_no_model() {
    let desk = Desk::new();
    let output = desk
        .command(&format!("{TRAIN} --optimizer sgd --lr 1e30 --clip-norm 0 --steps 20 --out run"))
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(!desk.path("run/model").exists());
}

#[test]
fn devices_and_plans_are_listed_as_json() {
    let desk = Desk::new();
    let json = |line| serde_json::from_str::<Value>(&desk.run(line)).unwrap();
    assert_eq!(json("devices --json")[0]["index"], 0);
    assert!(
        json("plan --model model --devices 0,0 --seq-len 24 --precision f32 --json")["step_seconds"]
            .as_f64() > Some(0.0)
    );

    desk.write_config(
        "large",
        json!({ "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16 }),
    );
    desk.write(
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
}
