//! The speed of every variant of every kernel, beside a yardstick.

mod bandwidth;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) use bandwidth::launch_memory_bound;
use serde::Serialize;

use super::label::Label;
use super::matmul::{self, Order};
use super::tuning::{Case, Job, Shape, Tuning, Variant, Workload};
use super::{KernelMode, Kernels};
use crate::error::Result;
use crate::gpu::{DeviceKind, Dtype, Gpu};

const STRETCHES: usize = 5;
const HEAD_COLS: usize = 64;
/// A larger naive product could take minutes, or trip a GPU's watchdog.
const LARGEST_NAIVE: usize = 1024;
const NAIVE: Variant = Variant::Product(matmul::Variant::Naive);

/// One variant of one kernel.
#[derive(Debug, Serialize)]
pub struct Figure {
    #[serde(flatten)]
    pub label: Label,
    #[serde(flatten)]
    pub speed: Speed,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Speed {
    Arithmetic {
        gflops: f64,
        times_naive: Option<f64>,
    },
    /// Of the bytes that it must read and write at the least.
    Bandwidth {
        gb_per_second: f64,
        share_of_copy: f64,
    },
    /// It gave a wrong answer or did not compile, so training never uses it.
    Unusable {
        unusable: String,
    },
}

/// Reports the kernels whose label holds all of `words`. Products are cubes of `size`.
pub fn measure(
    gpu: &Arc<Gpu>,
    size: usize,
    mode: KernelMode,
    words: &[String],
    mut report: impl FnMut(Figure) -> Result<()>,
) -> Result<()> {
    mode.check(gpu, Dtype::F16)?;
    for operands in [Dtype::F32, Dtype::F16] {
        // Thin gradients are split with the best variant for whole ones.
        let mut best = Tuning::plain(gpu, operands);
        for job in Job::all().filter(|&job| job != Job::Rows) {
            if let Some(variant) = arithmetic(&best, job, size, mode, words, &mut report)? {
                best = best.trying(job, variant);
            }
        }
        if mode != KernelMode::Cooperative {
            bandwidth::measure(gpu, operands, words, &mut report)?;
        }
    }
    Ok(())
}

/// The device's chosen product on a cube that fills it, in its fastest order.
pub struct BestProduct {
    kernels: Kernels,
    workload: Workload,
    flops: f64,
}

impl BestProduct {
    pub fn find(tuning: &Arc<Tuning>) -> Result<Self> {
        let size = if tuning.gpu().info.kind == DeviceKind::Software { 512 } else { 2048 };
        let mut kernels = Kernels::new(tuning);
        let orders = Order::ALL.map(|order| {
            Workload::new(&mut kernels, Job::Product(order), Shape::Product([size; 3]))
        });
        let timed = best_in_turns(&mut kernels, &orders)?.into_iter().zip(orders);
        let (_, workload) = timed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("three orders");
        Ok(Self { flops: workload.work(&mut kernels).flops as f64, workload, kernels })
    }

    /// Its mean GFLOP/s over about `span`.
    pub fn gflops_for(&mut self, span: Duration) -> Result<f64> {
        let (start, mut seconds) = (Instant::now(), Vec::new());
        while seconds.is_empty() || start.elapsed() < span {
            seconds.push(self.workload.seconds(&mut self.kernels, 1)?);
        }
        Ok(self.flops * seconds.len() as f64 / seconds.iter().sum::<f64>() / 1e9)
    }
}

/// The best seconds of each, taken in turns so that a busy moment of the machine meets all.
fn best_in_turns<const N: usize>(kernels: &mut Kernels, all: &[Workload; N]) -> Result<[f64; N]> {
    let mut best = [f64::INFINITY; N];
    for turn in (0..N).cycle().take(N * STRETCHES) {
        best[turn] = best[turn].min(all[turn].seconds(kernels, 1)?);
    }
    Ok(best)
}

/// Reports the variants of `job`, and returns the fastest.
fn arithmetic(
    others: &Tuning,
    job: Job,
    size: usize,
    mode: KernelMode,
    words: &[String],
    report: &mut dyn FnMut(Figure) -> Result<()>,
) -> Result<Option<Variant>> {
    let (gpu, operands) = (others.gpu(), others.operands());
    let shape = |variant| match job {
        Job::Split => Shape::Product([size.div_ceil(32) * 8, size.div_ceil(32) * 8, 8 * size]),
        Job::Attention(_) if gpu.info.kind == DeviceKind::Software => {
            Shape::attention(512, 4, HEAD_COLS)
        }
        Job::Attention(_) => Shape::attention(2048, 16, HEAD_COLS),
        _ if variant == NAIVE => Shape::Product([size.min(LARGEST_NAIVE); 3]),
        _ => Shape::Product([size; 3]),
    };
    let timed =
        |variant| gflops(&mut Kernels::isolated(others.trying(job, variant)), job, shape(variant));
    let is_product = matches!(job, Job::Product(_));
    let mut variants =
        [Vec::from_iter(is_product.then_some(NAIVE)), job.candidates(gpu, operands)].concat();
    variants.retain(|&variant| {
        mode.lists(variant) && Label::new(job, operands, variant).holds_all(words)
    });
    let naive = (is_product && !variants.is_empty()).then(|| timed(NAIVE)).transpose()?;

    let mut fastest = None;
    for variant in variants {
        let fault = match Case::usual(job, variant, (&gpu.limits, operands), HEAD_COLS) {
            Some(case) => case.fault(gpu, operands)?,
            None if job == Job::Split => None,
            None => continue,
        };
        let speed = match fault {
            Some(fault) => Speed::Unusable { unusable: fault.to_string() },
            None => {
                let gflops =
                    naive.filter(|_| variant == NAIVE).map_or_else(|| timed(variant), Ok)?;
                fastest = fastest.filter(|&(best, _)| best > gflops).or(Some((gflops, variant)));
                Speed::Arithmetic { gflops, times_naive: naive.map(|naive| gflops / naive) }
            }
        };
        report(Figure { label: Label::new(job, operands, variant), speed })?;
    }
    Ok(fastest.map(|(_, variant)| variant))
}

fn gflops(kernels: &mut Kernels, job: Job, shape: Shape) -> Result<f64> {
    let workload = Workload::new(kernels, job, shape);
    Ok(workload.work(kernels).flops as f64 / workload.seconds(kernels, STRETCHES)? / 1e9)
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.label)?;
        match &self.speed {
            Speed::Arithmetic { gflops, times_naive } => {
                write!(f, "{gflops:8.1} GFLOP/s")?;
                times_naive.iter().try_for_each(|ratio| write!(f, "{ratio:7.1}× naive"))
            }
            Speed::Bandwidth { gb_per_second, share_of_copy } => {
                write!(f, "{gb_per_second:8.1} GB/s   {:7.0}% of a copy", 100.0 * share_of_copy)
            }
            Speed::Unusable { .. } => write!(f, "wrong or refused here, so never used"),
        }
    }
}
