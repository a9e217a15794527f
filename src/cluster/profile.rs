//! What the planner needs to know, measured: each kind of layer on each device, and the links.
//! Figures are kept on disk, so the same job gets the same plan again.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use motley_transport::Tag;
use serde::{Deserialize, Serialize};

use super::Transport;
use super::crew::local_meshes;
use crate::autograd::{Batch, Place, Purpose, Weights};
use crate::error::Result;
use crate::folders::{self, remembered};
use crate::gpu::{DeviceKind, Dtype, QUAD};
use crate::kernels::matmul::{Choice, Matmuls};
use crate::kernels::{Kernels, Packed};
use crate::model::Model;
use crate::optim::{Piece, Rule, Shards, Update};
use crate::schedule::{LinkProfile, PassTime};
use crate::threads::runtime;

/// Devices of one kind whose speeds are closer than this count as equal.
const NOISE: f64 = 0.15;

/// What a device is measured for.
#[derive(Clone, Serialize, Deserialize)]
pub struct Survey {
    #[serde(with = "crate::model::blueprint")]
    pub model: Model,
    pub operands: Dtype,
    pub rule: Rule,
    /// The tokens of a typical example.
    pub length: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Figures {
    /// The device and its driver.
    kind: String,
    pub choices: Vec<Choice>,
    pub layers: Vec<LayerFigures>,
    pub update_seconds: f64,
    pub staging_seconds: [f64; 2],
}

impl Survey {
    pub fn of(&self, device: &Arc<Matmuls>) -> Result<Figures> {
        let info = &device.gpu().info;
        Ok(Figures {
            kind: format!("{} {}", info.name, info.driver),
            choices: device.choices().to_vec(),
            layers: layers(&self.model, device, self.length)?,
            update_seconds: update_seconds(device, self.rule)?,
            staging_seconds: staging_seconds(device)?,
        })
    }
}

impl Figures {
    pub fn is_like(&self, other: &Self) -> bool {
        let seconds = |figures: &Self| -> f64 {
            figures.layers.iter().flat_map(|layer| layer.seconds).map(|[_, token]| token).sum()
        };
        self.kind == other.kind && (seconds(self) - seconds(other)).abs() <= NOISE * seconds(self)
    }
}

/// One layer on one device.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LayerFigures {
    /// For F, I and W: the seconds of any pass, and those that each token adds.
    seconds: [[f64; 2]; 3],
    /// For each token: held from F to I, from I to W, and only during a pass.
    pub bytes: [u64; 3],
}

impl LayerFigures {
    /// For one of `sharers` workers that keep the device busy together.
    pub fn times(&self, sharers: f64) -> [PassTime; 3] {
        self.seconds.map(|[fixed, token]| PassTime {
            fixed_seconds: fixed * sharers,
            token_seconds: token * sharers,
        })
    }
}

fn measured<T: Serialize + serde::de::DeserializeOwned>(
    key: &str,
    measure: impl FnOnce() -> Result<T>,
) -> Result<T> {
    remembered(&folders::cache().join("profiles"), key, |_| true, measure)
}

/// All that a device's speed depends on. That of a software driver includes the cores that it gets.
fn key_of(device: &Matmuls) -> String {
    let cores = (device.gpu().info.kind == DeviceKind::Software)
        .then(|| (std::thread::available_parallelism().ok(), std::env::var_os("LP_NUM_THREADS")));
    format!("{} {cores:?}", device.fingerprint())
}

/// Layers with the same shapes are measured once. Examples have about `length` tokens.
fn layers(model: &Model, device: &Arc<Matmuls>, length: usize) -> Result<Vec<LayerFigures>> {
    // Nearly equal jobs share their figures.
    let positions = model.origin.as_ref().map_or(usize::MAX, |origin| origin.config.max_positions);
    let length = length.next_power_of_two().min(positions);
    let mut known = HashMap::new();
    let figures = |(index, layer): (usize, &crate::model::Layer)| {
        let specs = layer.parameters.iter().map(|&parameter| model.spec(parameter));
        let shapes: Vec<_> =
            specs.map(|spec| (spec.role, spec.rows(), spec.cols, spec.frozen)).collect();
        let kind = format!("{:?}", (layer.has_input, layer.has_output, model.width, shapes));
        if let Some(&figures) = known.get(&kind) {
            return Ok(figures);
        }
        let key = format!("{} {:?} {kind} {length}", key_of(device), device.choices());
        let figures = measured(&key, || measure_layer(model, index, device, length))?;
        known.insert(kind, figures);
        Ok(figures)
    };
    model.layers.iter().enumerate().map(figures).collect()
}

fn measure_layer(
    model: &Model,
    layer: usize,
    device: &Arc<Matmuls>,
    length: usize,
) -> Result<LayerFigures> {
    let (kernels, mut weights, mut numbers) = (&mut Kernels::new(device), Weights::new(), 1);
    for &parameter in &model.layers[layer].parameters {
        weights.insert(parameter, model.spec(parameter).allocate(kernels, true));
        numbers += model.spec(parameter).stored_len();
    }
    // As many tokens as take a moment on this device. Time and memory grow in a line from there.
    let many =
        1 << (device.gpu().limits.flops / numbers).clamp(64, length.clamp(256, 4096)).ilog2();
    let few = many / 4;
    let mut pass = |tokens| time_passes(model, layer, kernels, &weights, tokens, length);
    // The first pass compiles, and other work on the machine only ever adds time.
    let mut best = |tokens, repeats| {
        (0..repeats).try_fold(([f64::INFINITY; 3], [0; 3]), |(best, _), _| {
            pass(tokens).map(|(seconds, bytes)| ([0, 1, 2].map(|i| best[i].min(seconds[i])), bytes))
        })
    };
    let ((short, _), (long, bytes)) = (best(few, 3)?, best(many, 2)?);
    let line = |i: usize| {
        let slope = ((long[i] - short[i]) / (many - few) as f64).clamp(0.0, long[i] / many as f64);
        [long[i] - slope * many as f64, slope]
    };
    Ok(LayerFigures {
        seconds: [0, 1, 2].map(line),
        bytes: bytes.map(|bytes| bytes.div_ceil(many as u64)),
    })
}

/// The seconds of F, I and W, and the bytes as in [`LayerFigures`] but for all tokens.
fn time_passes(
    model: &Model,
    layer: usize,
    kernels: &mut Kernels,
    weights: &Weights,
    tokens: usize,
    length: usize,
) -> Result<([f64; 3], [u64; 3])> {
    let mut packed = Packed::default();
    for start in (0..tokens).step_by(length) {
        let ids: Vec<_> =
            (start..tokens.min(start + length)).map(|at| (at % model.vocabulary) as u32).collect();
        packed.push(&ids, &vec![Some(0); ids.len()]);
    }
    let mut batch = Batch::upload(kernels, &packed, Purpose::Train, Place::default());
    let rows = |kernels: &mut Kernels| kernels.zeros_per_token(tokens, model.width.stored());
    let before = kernels.stream.held_bytes();
    let mut lap = Instant::now();
    let mut end_lap = |kernels: &mut Kernels| -> Result<_> {
        kernels.stream.finish()?;
        let seconds = std::mem::replace(&mut lap, Instant::now()).elapsed().as_secs_f64();
        Ok((seconds, kernels.stream.held_bytes() - before))
    };
    end_lap(kernels)?;

    let input = model.layers[layer].has_input.then(|| rows(kernels));
    let recorded = model.forward(layer, kernels, weights, &mut batch, input)?.recorded;
    let forward = end_lap(kernels)?;
    let gradient = model.layers[layer].has_output.then(|| rows(kernels));
    let deferred = recorded.input_gradient(kernels, weights, &batch.tokens, 1.0, gradient).1;
    let input = end_lap(kernels)?;
    deferred.run(kernels);
    let weight = end_lap(kernels)?;
    let scratch =
        (kernels.stream.allocated_bytes() - before).saturating_sub(forward.1.max(input.1));
    Ok(([forward.0, input.0, weight.0], [forward.1, input.1, scratch]))
}

/// The seconds that the norm and the update of one number take.
fn update_seconds(device: &Arc<Matmuls>, rule: Rule) -> Result<f64> {
    const SIDE: usize = 1024;
    measured(&format!("{} update {}", key_of(device), rule == Rule::Sgd), || {
        let (kernels, mut model) = (&mut Kernels::new(device), Model::new(SIDE, SIDE));
        let piece = Piece { parameter: model.matrix("", SIDE, SIDE), numbers: 0..SIDE * SIDE };
        let (weight, mut shards) =
            (model.spec(piece.parameter).allocate(kernels, true), Shards::new(rule, false));
        shards.own(kernels, &piece, (&weight, &[vec![0.0; SIDE * SIDE]], 0), 0.0);
        let gradients: Vec<_> =
            shards.pieces().map(|(_, target)| target.gradient.clone()).collect();
        let seconds = best_of_three(|| {
            kernels.squared_norm(&gradients, 1.0);
            shards.commit(kernels, &Update { rate: 0.0, gradient_factor: 1.0, unused: Vec::new() });
            kernels.stream.finish()
        })?;
        Ok(seconds / (SIDE * SIDE) as f64)
    })
}

pub const PROBE_BYTES: [usize; 2] = [16, 4 << 20];

/// The seconds of a small and of a large transfer out of a device and back into it.
fn staging_seconds(device: &Arc<Matmuls>) -> Result<[f64; 2]> {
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
        let meshes = runtime().block_on(local_meshes(2, transport))?;
        let (out, back, tag) =
            (meshes[0].link(1), meshes[1].link(0), Tag { channel: 0, round: 0, index: 0 });
        let [small, large] = PROBE_BYTES.map(|bytes| {
            let payload = Bytes::from(vec![0; bytes]);
            let transfer =
                || async { tokio::try_join!(out.send(tag, payload.clone()), back.recv(tag)) };
            best_of_three(|| Ok(runtime().block_on(transfer()).map(drop)?))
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
