//! The binary, from outside.

mod chat;
mod compiler;
mod devices;
mod evaluation;
mod extension;
#[cfg(unix)]
mod hosts;
mod json_events;
mod kernels;
#[cfg(unix)]
mod process;
mod replay;
mod results;
mod resume;
mod resumed_settings;
#[cfg(unix)]
mod storage;
mod stored;
mod train;
mod tuning;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// A user's working folder, with a model and data.
struct Project(TempDir);

fn fixture(path: &str) -> String {
    format!("{}/tests/fixtures/{path}", env!("CARGO_MANIFEST_DIR"))
}

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy_folder(&entry.path(), &to.join(entry.file_name())),
            false => _ = fs::copy(entry.path(), to.join(entry.file_name())).unwrap(),
        }
    }
}

impl Project {
    fn new() -> Self {
        Self::of("tied")
    }

    /// With a fixture's `model` and `data.jsonl`.
    fn of(name: &str) -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        fs::create_dir(project.path("model")).unwrap();
        for file in ["model/config.json", "model/model.safetensors", "data.jsonl"] {
            fs::copy(fixture(&format!("{name}/{file}")), project.path(file)).unwrap();
        }
        project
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
        // Without the cards of this machine, which its Vulkan may not see.
        command.env("MOTLEY_SYSTEM_ROOT", self.path("system"));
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

    /// The exit code and standard error.
    fn outcome(&self, line: &str) -> (Option<i32>, String) {
        let output = self.command(line).output().unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    }

    fn json(&self, file: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(file)).unwrap()).unwrap()
    }

    fn checkpoints(&self, run: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(run).join("checkpoints")).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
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
