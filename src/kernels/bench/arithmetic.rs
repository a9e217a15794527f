//! The kernels that are bound by arithmetic. Products are shown beside the naive one.

use super::figure::{Figure, Speed};
use crate::error::Result;
use crate::gpu::DeviceKind;
use crate::kernels::tuner::{SAMPLES, TimedWork};
use crate::kernels::tuning::{Case, Operation, Variant, WorkShape};
use crate::kernels::variants::MatmulVariant;
use crate::kernels::{KernelLabel, KernelMode, Kernels, Tuning};

/// A larger naive product could take minutes, or trip a GPU's watchdog.
const LARGEST_NAIVE: usize = 1024;
const NAIVE: Variant = Variant::Product(MatmulVariant::Naive);

/// Reports the variants of `operation`, and returns the fastest. `others` has the variants for the
/// other operations.
pub fn measure(
    others: &Tuning,
    operation: Operation,
    size: usize,
    mode: KernelMode,
    words: &[String],
    report: &mut dyn FnMut(Figure) -> Result<()>,
) -> Result<Option<Variant>> {
    let gpu = others.gpu();
    let operands = others.operands();
    let head_cols = |variant: Variant| variant.usual_head_cols(operation, gpu);
    let shape = |variant| match operation {
        Operation::Split => {
            WorkShape::Product([size.div_ceil(32) * 8, size.div_ceil(32) * 8, 8 * size])
        }
        Operation::Attention(_) if gpu.info.kind == DeviceKind::Software => {
            WorkShape::attention(512, 256_usize.div_ceil(head_cols(variant)), head_cols(variant))
        }
        Operation::Attention(_) => WorkShape::attention(2048, 16, head_cols(variant)),
        _ if variant == NAIVE => WorkShape::Product([size.min(LARGEST_NAIVE); 3]),
        _ => WorkShape::Product([size; 3]),
    };
    let timed = |variant| {
        gflops(
            &mut Kernels::isolated(others.with_only(operation, variant)),
            operation,
            shape(variant),
        )
    };
    let is_product = matches!(operation, Operation::Product(_));
    let mut variants =
        [Vec::from_iter(is_product.then_some(NAIVE)), operation.candidates(gpu, operands)].concat();
    variants.retain(|&variant| {
        mode.lists(variant) && KernelLabel::new(operation, operands, variant).holds_all(words)
    });
    let naive = (is_product && !variants.is_empty()).then(|| timed(NAIVE)).transpose()?;

    let mut fastest = None;
    for variant in variants {
        let defect =
            match Case::usual(operation, variant, &gpu.limits, operands, head_cols(variant)) {
                Some(case) => case.defect(gpu, operands)?,
                None if operation == Operation::Split => None,
                None => continue,
            };
        let speed = match defect {
            Some(defect) => Speed::Unusable { unusable: defect.to_string() },
            None => {
                let gflops =
                    naive.filter(|_| variant == NAIVE).map_or_else(|| timed(variant), Ok)?;
                if !variant.is_for_wide_heads() {
                    fastest =
                        fastest.filter(|&(best, _)| best > gflops).or(Some((gflops, variant)));
                }
                Speed::Arithmetic { gflops, times_naive: naive.map(|naive| gflops / naive) }
            }
        };
        report(Figure { label: KernelLabel::new(operation, operands, variant), speed })?;
    }
    Ok(fastest.map(|(_, variant)| variant))
}

fn gflops(kernels: &mut Kernels, operation: Operation, shape: WorkShape) -> Result<f64> {
    let workload = TimedWork::new(kernels, operation, shape);
    Ok(workload.work(kernels).flops as f64 / workload.seconds(kernels, SAMPLES)? / 1e9)
}
