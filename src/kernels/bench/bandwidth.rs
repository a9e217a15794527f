//! The kernels that are bound by memory, beside a plain copy.

use std::sync::Arc;

use super::figure::{Figure, Speed};
use crate::error::Result;
use crate::gpu::{DeviceKind, Dtype, Gpu, Launch, QUAD, Shader, Tensor};
use crate::kernels::head::Logits;
use crate::kernels::shader_files::shader;
use crate::kernels::tuner::{TimedWork, best_seconds};
use crate::kernels::tuning::{Operation, WorkShape};
use crate::kernels::{
    Activation, Angles, Function, Gain, Heads, KernelLabel, Kernels, Moments, Norm, Packed, Tuning,
    UpdateFactors, UpdateTarget,
};

const COPY: Shader = shader!("copy");
/// The width of the rows, which is about that of a small model.
const WIDTH: usize = 768;
/// On a real GPU, the tensors must be larger than its caches.
const UNCACHED_ROWS: usize = 32_768;

/// A kernel's name, and its work on some rows.
type NamedWork = (&'static str, fn(&mut Kernels, usize) -> TimedWork);

const ELEMENTWISE: [NamedWork; 11] = [
    ("sum", |kernels, rows| {
        let [a, b] = operands(kernels, rows, [WIDTH; 2]);
        TimedWork::of(move |kernels| drop(kernels.add(&a, &b)))
    }),
    ("swiglu forward", |kernels, rows| {
        let [x] = operands(kernels, rows, [2 * WIDTH]);
        TimedWork::of(move |kernels| drop(kernels.glu(Activation::Silu, &x)))
    }),
    ("swiglu backward", |kernels, rows| {
        let [x, dy] = operands(kernels, rows, [2 * WIDTH, WIDTH]);
        TimedWork::of(move |kernels| drop(kernels.glu_backward(Activation::Silu, &x, &dy)))
    }),
    ("gelu forward", |kernels, rows| {
        let [x] = operands(kernels, rows, [WIDTH]);
        TimedWork::of(move |kernels| drop(kernels.map(Function::GELU, &x, WIDTH.into())))
    }),
    ("gelu backward", |kernels, rows| {
        let [x, dy] = operands(kernels, rows, [WIDTH; 2]);
        TimedWork::of(move |kernels| {
            drop(kernels.map_backward(Function::GELU, &x, WIDTH.into(), &dy))
        })
    }),
    ("rotary", |kernels, rows| {
        let heads = Heads::new(8, 2, 64);
        let [qkv] = operands(kernels, rows, [heads.qkv_cols()]);
        let rows = kernels.noise(Dtype::F32, rows, heads.dim);
        let angles = Angles { rows, pairs: heads.dim / 2, scales_queries: false };
        TimedWork::of(move |kernels| drop(kernels.rotate(&qkv, &angles, heads)))
    }),
    ("gain gradient", |kernels, rows| {
        let norm = norm(kernels, rows);
        let [dy] = operands(kernels, rows, [WIDTH]);
        let stats = kernels.noise(Dtype::F32, rows, QUAD);
        TimedWork::of(move |kernels| drop(kernels.gain_partial_sums(&dy, &norm, &stats)))
    }),
    ("softmax backward", |kernels, rows| {
        let logits = logits(kernels, rows);
        let [d_logits] = operands(kernels, rows, [WIDTH]);
        TimedWork::of(move |kernels| kernels.score_backward(&logits, 1.0, &d_logits))
    }),
    ("divide", |kernels, rows| {
        let gradient = flat(kernels, Dtype::F32, rows);
        let wire = flat(kernels, kernels.operands, rows);
        TimedWork::of(move |kernels| kernels.pre_divide(&gradient, 0.5, &wire))
    }),
    ("sgd", |kernels, rows| update(kernels, rows, false)),
    ("adamw", |kernels, rows| update(kernels, rows, true)),
];

/// The kernels that are timed with each way to reduce rows.
const REDUCTIONS: [NamedWork; 4] = [
    ("squared norm", |kernels, rows| {
        let gradients = [flat(kernels, Dtype::F32, rows)];
        TimedWork::of(move |kernels| drop(kernels.squared_norm(&gradients, 1.0)))
    }),
    ("rms norm forward", |kernels, rows| {
        TimedWork::new(kernels, Operation::Rows, WorkShape::Rows { rows, width: WIDTH })
    }),
    ("rms norm backward", |kernels, rows| {
        let norm = norm(kernels, rows);
        let [dy] = operands(kernels, rows, [WIDTH]);
        let [addend, dx] = [(); 2].map(|()| kernels.noise(Dtype::F32, rows, WIDTH));
        TimedWork::of(move |kernels| drop(kernels.norm_backward(&norm, &dy, Some(&addend), &dx)))
    }),
    ("softmax forward", |kernels, rows| {
        let logits = logits(kernels, rows);
        TimedWork::of(move |kernels| kernels.score(&logits))
    }),
];

fn rows_on(gpu: &Gpu) -> usize {
    if gpu.info.kind == DeviceKind::Software { 2048 } else { UNCACHED_ROWS }
}

/// The copy shader on a stream of its own, to be timed in turns with other work.
pub struct PlainCopy {
    kernels: Kernels,
    work: TimedWork,
    bytes: u64,
}

impl PlainCopy {
    /// The copy that all other kernels are compared with. On a CPU it fits the caches.
    pub fn usual(gpu: &Arc<Gpu>) -> Self {
        Self::of_rows(gpu, rows_on(gpu))
    }

    /// A copy that reads and writes about this many bytes, but no more than the usual one of a GPU.
    pub fn moving(gpu: &Arc<Gpu>, bytes: u64) -> Self {
        let rows = bytes as usize / (2 * WIDTH * Dtype::F32.bytes());
        Self::of_rows(gpu, rows.clamp(1, UNCACHED_ROWS))
    }

    fn of_rows(gpu: &Arc<Gpu>, rows: usize) -> Self {
        let mut kernels = Kernels::isolated(Tuning::plain(gpu, Dtype::F32));
        let work = copy(&mut kernels, rows);
        Self { bytes: work.work(&mut kernels).bytes, kernels, work }
    }

    /// The bytes that it reads and writes in a second, in one sample.
    pub fn bandwidth(&mut self) -> Result<f64> {
        Ok(self.bytes as f64 / self.work.seconds(&mut self.kernels, 1)?)
    }
}

pub fn measure(
    gpu: &Arc<Gpu>,
    precision: Dtype,
    words: &[String],
    report: &mut dyn FnMut(Figure) -> Result<()>,
) -> Result<()> {
    let rows = rows_on(gpu);
    let teams = Operation::Rows.candidates(gpu, precision);
    let with_teams = |entry| teams.iter().map(move |&team| (entry, Some(team)));
    let plain = [("copy", copy as _)].into_iter().chain(ELEMENTWISE).map(|entry| (entry, None));
    for ((kernel, make), team) in plain.chain(REDUCTIONS.into_iter().flat_map(with_teams)) {
        let label = KernelLabel::new(
            kernel,
            precision,
            team.map_or(String::new(), |team| team.to_string()),
        );
        if !label.holds_all(words) {
            continue;
        }
        let tuning = Tuning::plain(gpu, precision)
            .with_only(Operation::Rows, team.unwrap_or(Operation::Rows.plain()));
        let kernels = &mut Kernels::isolated(tuning);
        let both = [make(kernels, rows), copy(kernels, rows)];
        let bytes = both.each_ref().map(|workload| workload.work(kernels).bytes as f64);
        let seconds = best_seconds(kernels, &both)?;
        let [gb_per_second, copied] = [0, 1].map(|at| bytes[at] / seconds[at] / 1e9);
        let speed = Speed::Bandwidth { gb_per_second, share_of_copy: gb_per_second / copied };
        report(Figure { label, speed })?;
    }
    Ok(())
}

/// Launches each of these kernels once, for a dry run.
pub fn launch_memory_bound(kernels: &mut Kernels) {
    for (_, make) in ELEMENTWISE.into_iter().chain(REDUCTIONS) {
        make(kernels, 1).launch(kernels);
    }
    let gradient = flat(kernels, Dtype::F32, 1);
    for dtype in [kernels.operands, Dtype::Bf16] {
        let wire = flat(kernels, dtype, 1);
        kernels.pre_divide(&gradient, 0.5, &wire);
        kernels.post_divide(&gradient, 0.5, Some(&wire), 0.5);
    }
}

fn copy(kernels: &mut Kernels, rows: usize) -> TimedWork {
    let [x, y] = [(); 2].map(|()| flat(kernels, Dtype::F32, rows));
    TimedWork::of(move |kernels| {
        kernels.for_each_flat(&[&x, &y], |rows| {
            Launch::new(COPY).read("x", x.slice_rows(rows)).write("y", y.slice_rows(rows))
        })
    })
}

fn update(kernels: &mut Kernels, rows: usize, adam: bool) -> TimedWork {
    let [gradient, master, first] = [(); 3].map(|()| flat(kernels, Dtype::F32, rows));
    let moments = adam
        .then(|| Moments { first, second: kernels.stream.zeros(Dtype::F32, master.rows(), QUAD) });
    let working = (kernels.operands != Dtype::F32).then(|| flat(kernels, kernels.operands, rows));
    let target = UpdateTarget { gradient, master, working, moments };
    let factors = UpdateFactors {
        gradient_factor: 1.0,
        decay: 1e-5,
        rate: 1e-4,
        blend1: 0.1,
        blend2: 0.05,
        second_factor: 1.0,
        eps: 1e-8,
        commit: true,
    };
    TimedWork::of(move |kernels| kernels.update(&target, &factors))
}

fn operands<const N: usize>(kernels: &mut Kernels, rows: usize, widths: [usize; N]) -> [Tensor; N] {
    widths.map(|cols| kernels.noise(kernels.operands, rows, cols))
}

fn flat(kernels: &mut Kernels, dtype: Dtype, rows: usize) -> Tensor {
    kernels.noise(dtype, rows * WIDTH / QUAD, QUAD)
}

fn norm(kernels: &mut Kernels, rows: usize) -> Norm {
    let [x, gain] = [rows, 1].map(|rows| kernels.noise(Dtype::F32, rows, WIDTH));
    Norm { x, gain: Gain::Plain(gain), bias: None, width: WIDTH, eps: 1e-5 }
}

fn logits(kernels: &mut Kernels, rows: usize) -> Logits {
    let mut packed = Packed::default();
    packed.push(&vec![0; rows], &vec![Some(0); rows]);
    let records = kernels.upload_tokens(&packed).trained;
    let [values, stats] = [WIDTH, QUAD].map(|cols| kernels.noise(Dtype::F32, rows, cols));
    Logits { values, ids: 0..WIDTH, records, stats, cap: None }
}
