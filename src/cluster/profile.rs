//! What the planner needs to know, measured: each kind of layer on each device, and the links.
//! Figures are kept on disk, so the same job gets the same plan again.

use std::collections::hash_map::{Entry, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use bytes::Bytes;
use motley_transport::Tag;
use serde::{Deserialize, Serialize};

use super::crew::local_meshes;
use super::trial::{LayerFigures, Trial};
use super::{Transport, throughput};
use crate::error::Result;
use crate::folders::{self, remembered};
use crate::gpu::{DeviceKind, Dtype, QUAD};
use crate::kernels::Kernels;
use crate::kernels::{Choice, KernelMode, Tuning};
use crate::model::{Layer, Model};
use crate::optim::Rule;
use crate::planner::LinkProfile;
use crate::threads::wait_on;

/// Devices of one kind whose speeds are closer than this count as equal.
const NOISE: f64 = 0.15;

/// What a device is measured for.
#[derive(Clone, Serialize, Deserialize)]
pub struct Survey {
    #[serde(with = "crate::model::blueprint")]
    pub model: Model,
    pub operands: Dtype,
    /// The type of gradients between workers.
    pub wire: Dtype,
    pub rule: Rule,
    /// The tokens of a typical example.
    pub length: usize,
    /// The tokens of a likely microbatch, which kernels are tuned for.
    pub tokens: usize,
    pub kernels: KernelMode,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Figures {
    /// The device and its driver.
    kind: String,
    pub choices: Vec<Choice>,
    pub layers: Vec<LayerFigures>,
    pub update_seconds: f64,
    pub exchange_seconds: f64,
    pub staging_seconds: [f64; 2],
}

impl Survey {
    pub fn of(&self, device: &Arc<Tuning>) -> Result<Figures> {
        let info = &device.gpu().info;
        Ok(Figures {
            kind: format!("{} {}", info.name, info.driver),
            choices: device.choices().to_vec(),
            layers: layers(&self.model, device, self.length)?,
            update_seconds: update_seconds(device, self.rule)?,
            exchange_seconds: exchange_seconds(device, self.operands, self.wire)?,
            staging_seconds: staging_seconds(device)?,
        })
    }
}

impl Figures {
    pub fn is_like(&self, other: &Self) -> bool {
        let seconds = |own: &Self| own.layers.iter().map(LayerFigures::token_seconds).sum::<f64>();
        self.kind == other.kind && (seconds(self) - seconds(other)).abs() <= NOISE * seconds(self)
    }
}

fn measured<T: Serialize + serde::de::DeserializeOwned>(
    key: &str,
    measure: impl FnOnce() -> Result<T>,
) -> Result<T> {
    remembered(&folders::cache().join("profiles"), key, |_| true, measure)
}

/// All that a device's speed depends on. That of a software driver includes the cores that it gets.
fn key_of(device: &Tuning) -> String {
    let cores = (device.gpu().info.kind == DeviceKind::Software)
        .then(|| (std::thread::available_parallelism().ok(), std::env::var_os("LP_NUM_THREADS")));
    format!("{} {cores:?}", device.fingerprint())
}

/// Layers that are alike are measured once. Examples have about `length` tokens.
fn layers(model: &Model, device: &Arc<Tuning>, length: usize) -> Result<Vec<LayerFigures>> {
    // Nearly equal jobs share their figures, where the positions that a model has are known.
    let rounded = |positions: usize| length.next_power_of_two().min(positions);
    let length =
        model.origin.as_ref().map_or(length, |origin| rounded(origin.config.max_positions));
    let kind = |layer: &Layer| {
        let specs = layer.parameters.iter().map(|&parameter| model.spec(parameter));
        let shapes: Vec<_> =
            specs.map(|spec| (spec.role, spec.rows(), spec.cols, spec.frozen)).collect();
        // What a closure of the user's does is known only by its name and its program.
        let code =
            model.origin.is_none().then(|| (layer.name.replace(char::is_numeric, ""), program()));
        format!("{:?}", (layer.has_input, layer.has_output, model.width, shapes, code))
    };
    let (kinds, mut known) = (Vec::from_iter(model.layers.iter().map(kind)), HashMap::new());
    for kind in &kinds {
        if let Entry::Vacant(entry) = known.entry(kind) {
            let alike: Vec<_> = (0..kinds.len()).filter(|&at| kinds[at] == *kind).collect();
            let trial = Trial::new(model, &alike, device, length);
            let stack = trial.layers.len();
            let key = format!("{} {:?} {stack} {kind} {length}", key_of(device), device.choices());
            entry.insert(measured(&key, || trial.run(device))?);
        }
    }
    Ok(kinds.iter().map(|kind| known[kind]).collect())
}

/// Changes whenever this program is built again.
fn program() -> Option<(PathBuf, SystemTime)> {
    let path = std::env::current_exe().ok()?;
    let built = path.metadata().ok()?.modified().ok()?;
    Some((path, built))
}

fn update_seconds(device: &Arc<Tuning>, rule: Rule) -> Result<f64> {
    let key = format!("{} queued updates {}", key_of(device), rule == Rule::Sgd);
    measured(&key, || throughput::update_seconds(device, rule))
}

fn exchange_seconds(device: &Arc<Tuning>, operands: Dtype, wire: Dtype) -> Result<f64> {
    let key = format!("{} queued exchanges {operands:?} {wire:?}", key_of(device));
    measured(&key, || throughput::exchange_seconds(device, operands, wire))
}

pub const PROBE_BYTES: [usize; 2] = [16, 4 << 20];

/// The seconds of a small and of a large transfer out of a device and back into it.
fn staging_seconds(device: &Arc<Tuning>) -> Result<[f64; 2]> {
    measured(&format!("{} staging", key_of(device)), || {
        let stream = &mut Kernels::new(device).stream;
        let [small, large] = PROBE_BYTES.map(|bytes| {
            let tensor = stream.zeros(Dtype::F32, bytes / 16, QUAD);
            best_of_three(|| {
                let bytes = stream.download(std::slice::from_ref(&tensor)).wait()?;
                stream.upload(&tensor, &bytes);
                stream.finish()
            })
        });
        Ok([small?, large?])
    })
}

/// The seconds of a small and of a large message between two workers of this process.
pub fn wire_seconds(transport: Transport) -> Result<[f64; 2]> {
    measured(&format!("wire {transport:?}"), || {
        let meshes = wait_on(local_meshes(2, transport))?;
        let (out, back, tag) =
            (meshes[0].link(1), meshes[1].link(0), Tag { channel: 0, round: 0, index: 0 });
        let [small, large] = PROBE_BYTES.map(|bytes| {
            let payload = Bytes::from(vec![0; bytes]);
            best_of_three(|| {
                let (out, back, payload) = (out.clone(), back.clone(), payload.clone());
                let both = async move { tokio::try_join!(out.send(tag, payload), back.recv(tag)) };
                Ok(wait_on(both).map(drop)?)
            })
        });
        Ok([small?, large?])
    })
}

/// From one device's memory to another's: half of each one's round trip, and the wire.
pub fn link(from: [f64; 2], wire: [f64; 2], to: [f64; 2]) -> LinkProfile {
    let [small, large] = [0, 1].map(|size| (from[size] + to[size]) / 2.0 + wire[size]);
    LinkProfile { bytes_per_second: PROBE_BYTES[1] as f64 / large, delay_seconds: small }
}

fn best_of_three(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    (0..3).try_fold(f64::INFINITY, |best, _| {
        let start = Instant::now();
        work().map(|()| best.min(start.elapsed().as_secs_f64()))
    })
}
