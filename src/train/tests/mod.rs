//! Whole jobs on real workers. Every replica gets different data, and raw gradients are compared.

mod adapters;
mod barrier;
mod buffers;
mod cuts;
mod delta_nets;
mod dropout;
mod experts;
mod families;
mod faults;
mod library;
mod offload;
mod preferences;
mod probe;
mod quantized;
mod saves;
mod scales;
mod shares;
mod transformers;
mod wording;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::{StartOptions, Trainer};
use crate::checkpoint::{Retention, Store, Writer};
use crate::cluster::Device;
use crate::config::{Optimizer, Precision, Settings};
use crate::data::{Dataset, Example, ReadOptions, Tokenizer};
use crate::events::StepRecord;
use crate::gpu::{Adapter, Dtype, Gpu};
use crate::held_folder::HeldFolder;
use crate::kernels::Tuning;
use crate::kernels::testing::{cramped_gpu, gpu, shared_tuning};
use crate::model::Model;
use crate::optim::Decay;
use crate::placement::Layout;
use crate::schedule::{Costs, Kind, Schedule, generate};

type Tensors = BTreeMap<String, Vec<f32>>;

/// Plain SGD in f32, with buckets small enough that layers have several.
fn settings() -> Settings {
    Settings {
        optimizer: Optimizer::Sgd,
        precision: Precision::F32,
        lr: Some(0.05),
        lr_schedule: Decay::Constant,
        weight_decay: 0.0,
        clip_norm: 0.0,
        bucket_size: 8192,
        stall_timeout: 120,
        ..Settings::default()
    }
}

fn f16(scale: f32) -> Settings {
    Settings { precision: Precision::F16, initial_loss_scale: scale, ..settings() }
}

/// The update with which PyTorch made each fixture's `adamw.safetensors`.
fn with_adamw(base: Settings) -> Settings {
    Settings {
        optimizer: Optimizer::Adamw,
        lr: Some(0.002),
        warmup_steps: Some(2),
        eps: 1e-5,
        weight_decay: 0.1,
        clip_norm: 0.5,
        ..base
    }
}

fn schedule(kind: Kind, pp: usize, microbatches: usize) -> Schedule {
    generate(kind, microbatches, &Costs::uniform(pp)).unwrap().1
}

fn layout(model: &Model, settings: &Settings, schedule: &Schedule, shares: &[usize]) -> Layout {
    let operands = if settings.precision == Precision::F16 { Dtype::F16 } else { Dtype::F32 };
    Layout::even(&shared_tuning(gpu(), operands), model.layers.len(), schedule, shares, settings)
}

fn launch(model: &Model, settings: &Settings, layout: &Layout) -> Trainer {
    layout.plan.check(model.layers.len()).unwrap();
    Trainer::start(model.clone(), settings, layout, StartOptions::default()).unwrap()
}

/// `pp` devices in each replica, and a replica for each share of the batch.
fn start(model: &Model, settings: &Settings, kind: Kind, pp: usize, shares: &[usize]) -> Trainer {
    let microbatches =
        shares.iter().max().unwrap().div_ceil(settings.micro_batch_size.unwrap_or(1));
    launch(model, settings, &layout(model, settings, &schedule(kind, pp, microbatches), shares))
}

/// A new trainer, from a checkpoint of this one.
fn save_and_load(mut trainer: Trainer, settings: &Settings, layout: &Layout) -> Trainer {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::of_run(folder.path());
    let model = trainer.model().clone();
    let mut state = trainer.snapshot().unwrap()().unwrap();
    let writer = Writer::new(HeldFolder::take(folder.path()).unwrap().into(), Retention::newest(1));
    writer.save(&model, &mut state, &trainer.counters(), &Default::default()).unwrap();
    let resumed = Some(store.newest().unwrap().unwrap().checkpoint);
    Trainer::start(model, settings, layout, StartOptions { resumed, ..StartOptions::default() })
        .unwrap()
}

/// For a test that counts what a device does, which others must not add to.
fn own_device(operands: Dtype) -> Device {
    Tuning::untuned(&Gpu::open(Adapter::numbered(0).unwrap()).unwrap(), operands).into()
}

/// Moves a rank to a device without f16 shaders and with tiny limits.
fn cramp(layout: &mut Layout, rank: usize) {
    layout.devices[rank] = shared_tuning(cramped_gpu(), layout.operands).into();
}

/// Takes a step, and returns the gradients of the tensors that it used.
fn step_with_gradients(
    trainer: &mut Trainer,
    model: &Model,
    batch: &[Example],
) -> (StepRecord, Tensors) {
    let seen = Arc::new(Mutex::new(Tensors::new()));
    let names = model.tensors();
    let shared = seen.clone();
    trainer.set_gradient_hook(move |gradients| {
        for (name, _) in &names {
            shared
                .lock()
                .unwrap()
                .extend(gradients.read(name)?.map(|values| (name.clone(), values)));
        }
        Ok(())
    });
    let record = trainer.step(batch).unwrap();
    (record, std::mem::take(&mut seen.lock().unwrap()))
}

fn weights(trainer: &mut Trainer, model: &Model) -> Tensors {
    model
        .tensors()
        .into_iter()
        .map(|(name, _)| (name.clone(), trainer.weight(&name).unwrap()))
        .collect()
}

fn difference(a: &Tensors, b: &Tensors) -> Tensors {
    let each = |(name, a): (&String, &Vec<f32>)| {
        (name.clone(), a.iter().zip(&b[name]).map(|(a, b)| a - b).collect())
    };
    a.iter().map(each).collect()
}

/// The tensor that is furthest off, and its error as a share of its norm.
#[track_caller]
fn largest_error(found: &Tensors, right: &Tensors) -> (String, f64) {
    assert_eq!(found.keys().collect::<Vec<_>>(), right.keys().collect::<Vec<_>>());
    let norm = |values: &[f32]| values.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt();
    let errors = difference(found, right).into_iter().map(|(name, error)| {
        assert_eq!(found[&name].len(), right[&name].len(), "{name}");
        let share = norm(&error) / norm(&right[&name]).max(f64::MIN_POSITIVE);
        (name, share.abs())
    });
    errors.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default()
}

/// Each tensor must be within `tolerance` of its own norm.
#[track_caller]
fn assert_close(found: &Tensors, right: &Tensors, tolerance: f64) {
    let (name, error) = largest_error(found, right);
    assert!(error <= tolerance, "{name} is off by {error:.2e}");
}

#[track_caller]
fn assert_near(found: impl Into<Option<f64>>, right: f64, tolerance: f64) {
    let found = found.into().expect("a figure");
    assert!((found - right).abs() <= tolerance * right.abs(), "{found}, not {right}");
}

/// A tiny model, its rows, and what transformers made of them in f64.
struct Fixture {
    folder: PathBuf,
    model: Model,
    rows: Vec<Example>,
    expected: serde_json::Value,
}

impl Fixture {
    fn open(name: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name);
        let base = folder.with_file_name(name.trim_end_matches("-lora")).join("model");
        let mut model = Model::open(base.to_str().unwrap()).unwrap();
        if name.ends_with("-lora") {
            model = model.with_adapter(folder.join("adapter")).unwrap();
        }
        let tokenizer = Tokenizer::open(&folder).unwrap();
        let options = &ReadOptions::new(24, model.vocabulary);
        let data = Dataset::open(&[folder.join("data.jsonl")], &tokenizer, options).unwrap();
        let rows = (0..data.len()).map(|index| data.example(index).unwrap()).collect();
        let expected =
            serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap();
        Self { folder, model, rows, expected }
    }

    fn both() -> [Self; 2] {
        ["untied", "tied"].map(Self::open)
    }

    fn all() -> [Self; 9] {
        [
            "untied",
            "tied",
            "qwen2",
            "qwen3",
            "gpt2",
            "qwen3-lora",
            "gpt2-lora",
            "qwen3_moe",
            "qwen3_moe-lora",
        ]
        .map(Self::open)
    }

    fn figure(&self, pointer: &str) -> f64 {
        self.expected.pointer(pointer).unwrap().as_f64().unwrap()
    }

    fn tensors(&self, file: &str) -> Tensors {
        let bytes = std::fs::read(self.folder.join(file)).unwrap();
        let stored = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        stored
            .iter()
            .map(|(name, view)| (name.to_owned(), Dtype::F32.decode(view.data())))
            .collect()
    }

    /// The first step must have transformers' loss, norm and gradients.
    #[track_caller]
    fn check_first_step(&self, trainer: &mut Trainer, tolerance: f64) -> StepRecord {
        let (record, gradients) = step_with_gradients(trainer, &self.model, &self.rows[..8]);
        assert_near(record.loss, self.figure("/loss/0"), tolerance / 10.0);
        assert_close(&gradients, &self.tensors("gradients.safetensors"), tolerance);
        assert_near(record.grad_norm, self.figure("/grad_norm/0"), tolerance);
        trainer.weight_hash().unwrap();
        record
    }
}
