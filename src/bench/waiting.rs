//! Benchmarks of the real executor and links, with layers that only wait, so that a few cores can
//! stand in for many devices.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::autograd::{Tape, Value};
use crate::cluster::open_device;
use crate::config::{Optimizer, Settings, Switch, Transport};
use crate::data::Example;
use crate::error::Result;
use crate::gpu::Dtype;
use crate::kernels::{KernelMode, Tuning};
use crate::model::Model;
use crate::optim::Decay;
use crate::placement::{Layout, Lengths, PlanRequest};
use crate::planner::{DeviceProfile, Hardware, HostMemory, LinkProfile, PassTime};
use crate::profile::tune;
use crate::schedule::{self, Costs, DeviceCosts, Kind, Work};
use crate::setting::GRAD_SYNC;
use crate::train::{StartOptions, Trainer};
use crate::worker::GradSync;

pub(super) const WIDTH: usize = 64;
pub(super) const TOKENS: usize = 16;

/// F, I and W of the 6.2B model on 8 devices in Qi et al., "Zero Bubble Pipeline
/// Parallelism", in seconds and three times as long, so that the host's own work hardly counts.
const PASS_SECONDS: [f64; 3] = [3.0 * 0.029_718, 3.0 * 0.029_444, 3.0 * 0.019_927];
const DELAY_SECONDS: f64 = 3.0 * 0.000_527;
/// What W keeps, as a share of what F keeps.
const WEIGHT_MEMORY: f64 = 131_072.0 / 303_104.0;
const DEVICES: usize = 8;
const MICROBATCHES: usize = 24;

/// Every layer has a matrix with `rows`, and does nothing in F, I and W but call `wait`, with its
/// replica, its own number, the pass and the tokens.
pub(super) fn idle_model(
    layers: usize,
    rows: usize,
    wait: impl Fn(usize, usize, Work, usize) + Clone + Send + Sync + 'static,
) -> Model {
    let mut model = Model::new(1, WIDTH);
    for layer in 0..layers {
        let name = layer.to_string();
        let own = model.matrix(&name, rows, WIDTH);
        let wait = wait.clone();
        let idle = move |tape: &mut Tape, x: &Value| {
            let replica = tape.place().replica.0;
            let wait = wait.clone();
            let passes = [Work::Forward, Work::Input, Work::Weight];
            tape.idle(x, own, passes, move |work, tokens| wait(replica, layer, work, tokens))
        };
        match layer {
            0 => model.input_layer(&name, &[own], move |tape| {
                tape.embed(own, None).map(|x| idle(tape, &x))
            }),
            _ if layer + 1 < layers => {
                model.layer(&name, &[own], move |tape, x| Ok(idle(tape, &x)))
            }
            _ => model.output_layer(&name, &[own], move |tape, x| {
                let x = idle(tape, &x);
                tape.add_loss(&x, 1.0);
                Ok(())
            }),
        }
    }
    model
}

/// Such a model, whose layers all sleep for `seconds` in F, I and W.
fn sleeping_model(layers: usize, rows: usize, seconds: [f64; 3]) -> Model {
    let [forward, input, weight] = seconds.map(Duration::from_secs_f64);
    idle_model(layers, rows, move |_, _, work, _| {
        std::thread::sleep(match work {
            Work::Forward => forward,
            Work::Input | Work::Backward => input,
            Work::Weight => weight,
        });
    })
}

pub(super) fn settings(batch_size: usize) -> Settings {
    Settings {
        batch_size,
        optimizer: Optimizer::Sgd,
        lr_schedule: Decay::Constant,
        transport: Transport::Quic,
        clip_norm: 0.0,
        ..Settings::default()
    }
}

pub(super) fn batch(size: usize) -> Vec<Example> {
    vec![Example::new(&[0; TOKENS + 1]); size]
}

/// Without a `link_rate`, in bytes a second, links are as fast as they can be.
fn throttled(link_rate: Option<f64>) -> StartOptions {
    StartOptions { link_rate, ..StartOptions::default() }
}

pub(super) fn device() -> Result<Arc<Tuning>> {
    tune(&open_device(None)?, Dtype::F32, KernelMode::Auto, |_| Ok(()))
}

#[derive(Serialize)]
pub struct PipelineRun {
    name: &'static str,
    step_seconds: f64,
    predicted_seconds: f64,
    /// Steps in a second, over those of the first run.
    speed: f64,
}

#[derive(Serialize)]
pub struct PipelineFigures {
    runs: Vec<PipelineRun>,
}

pub fn pipeline() -> Result<PipelineFigures> {
    // An activation then takes half as long as a forward pass.
    let slow = (4 * WIDTH * TOKENS) as f64 / (PASS_SECONDS[0] / 2.0);
    let device = device()?;
    let mut runs = Vec::<PipelineRun>::new();
    for (name, kind, memory, barrier, rate) in [
        ("1f1b", Kind::OneFOneB, 1, Switch::On, None),
        ("zb, twice the memory, no barrier", Kind::Zb, 2, Switch::Off, None),
        ("zb-h1 on slow links", Kind::ZbH1, 1, Switch::On, Some(slow)),
    ] {
        let [forward, backward_input, backward_weight] = PASS_SECONDS;
        let memory_limit = (memory * DEVICES) as f64;
        let each = DeviceCosts {
            forward,
            backward_input,
            backward_weight,
            memory_forward: 1.0,
            memory_weight: WEIGHT_MEMORY,
            memory_limit,
        };
        let costs = Costs {
            devices: vec![each; DEVICES],
            latency: DELAY_SECONDS,
            barrier: barrier == Switch::On,
        };
        let schedule = schedule::generate(kind, MICROBATCHES, &costs)?.1;
        let settings = Settings { optimizer_barrier: barrier, ..settings(MICROBATCHES) };
        let model = sleeping_model(DEVICES, 4, PASS_SECONDS);
        let layout = Layout::even(&device, DEVICES, &schedule, &[MICROBATCHES], &settings);
        let predicted_seconds = predict(&model, &settings, &layout, rate);

        let mut trainer = Trainer::start(model, &settings, &layout, throttled(rate))?;
        let mut seconds = Vec::new();
        trainer.train((0..5).map(|_| Ok(batch(MICROBATCHES))), |record| {
            seconds.push(record.seconds);
            Ok(())
        })?;
        // The first steps compile shaders and fill the pipeline.
        let step_seconds = seconds[2..].iter().sum::<f64>() / 3.0;
        let speed = runs.first().map_or(1.0, |first| first.step_seconds / step_seconds);
        runs.push(PipelineRun { name, step_seconds, predicted_seconds, speed });
    }
    Ok(PipelineFigures { runs })
}

fn predict(model: &Model, settings: &Settings, layout: &Layout, rate: Option<f64>) -> f64 {
    let times = PASS_SECONDS.map(|fixed_seconds| PassTime { fixed_seconds, token_seconds: 0.0 });
    let device = |host| DeviceProfile {
        name: String::new(),
        memory_bytes: None,
        layers: vec![times; DEVICES],
        update_seconds: 0.0,
        exchange_seconds: 0.0,
        host,
        host_memory: HostMemory::default(),
    };
    let link = LinkProfile { bytes_per_second: rate.unwrap_or(1e9), delay_seconds: DELAY_SECONDS };
    let hardware = Hardware {
        devices: (0..DEVICES).map(device).collect(),
        links: vec![vec![link; DEVICES]; DEVICES],
        margin_exponent: 0.0,
    };
    let workload =
        PlanRequest::new(model, settings, Lengths::uniform(TOKENS)).workload_without_activations();
    crate::planner::forecast(&workload, &hardware, &layout.plan).step_seconds
}

impl fmt::Display for PipelineFigures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{DEVICES} devices, {MICROBATCHES} microbatches{:15}step  predicted    error   speed",
            ""
        )?;
        self.runs.iter().try_for_each(|PipelineRun { name, step_seconds, predicted_seconds, speed }| {
            let error = 100.0 * (step_seconds / predicted_seconds - 1.0);
            writeln!(f, "{name:36}{step_seconds:7.3} s{predicted_seconds:9.3} s{error:+8.1}%{speed:7.2}×")
        })
    }
}

#[derive(Serialize)]
pub struct OverlapFigures {
    backward_seconds: f64,
    reduction_seconds: f64,
    /// A step with the reduction after the backward pass, and beside it.
    after_seconds: f64,
    overlap_seconds: f64,
    /// Of the shorter of the backward pass and the reduction.
    hidden_share: f64,
}

/// Two replicas of one stage, on a link over which a reduction takes as long as a backward pass.
pub fn overlap() -> Result<OverlapFigures> {
    const LAYERS: usize = 12;
    const ROWS: usize = 1024;
    const SECONDS: [f64; 3] = [0.0, 0.05, 0.05];
    // Each replica sends the half of its gradients that the other owns.
    let rate = (4 * ROWS * WIDTH / 2) as f64 / SECONDS.iter().sum::<f64>();
    let device = device()?;
    let (_, schedule) = schedule::generate(Kind::OneFOneB, 1, &Costs::uniform(1))?;
    let step_seconds = |grad_sync, rate| -> Result<f64> {
        let settings = Settings { grad_sync, ..settings(2) };
        let layout = Layout::even(&device, LAYERS, &schedule, &[1, 1], &settings);
        let mut trainer = Trainer::start(
            sleeping_model(LAYERS, ROWS, SECONDS),
            &settings,
            &layout,
            throttled(rate),
        )?;
        (0..3).try_fold(f64::INFINITY, |best, _| {
            // This waits for the last step's weights, which would otherwise share the link.
            trainer.weight_hash()?;
            let start = Instant::now();
            trainer.step(&batch(2)).map(|_| best.min(start.elapsed().as_secs_f64()))
        })
    };
    let backward_seconds = step_seconds(GradSync::Overlap, None)?;
    let after_seconds = step_seconds(GradSync::After, Some(rate))?;
    let overlap_seconds = step_seconds(GradSync::Overlap, Some(rate))?;
    let reduction_seconds = after_seconds - backward_seconds;
    let hidden_share = (after_seconds - overlap_seconds) / backward_seconds.min(reduction_seconds);
    Ok(OverlapFigures {
        backward_seconds,
        reduction_seconds,
        after_seconds,
        overlap_seconds,
        hidden_share,
    })
}

impl fmt::Display for OverlapFigures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "backward pass alone    {:.3} s", self.backward_seconds)?;
        writeln!(f, "reduction alone        {:.3} s", self.reduction_seconds)?;
        writeln!(f, "{GRAD_SYNC} after      {:.3} s", self.after_seconds)?;
        writeln!(f, "{GRAD_SYNC} overlap    {:.3} s", self.overlap_seconds)?;
        writeln!(f, "hidden                 {:.0}% of the shorter", 100.0 * self.hidden_share)
    }
}
