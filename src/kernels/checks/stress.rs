//! What makes a check hard to pass by luck: a full device, a second run, and scaled operands.

use super::matrix::{Matrix, require};
use crate::error::Result;
use crate::gpu::{DeviceKind, Dtype, Scale, Tensor};
use crate::kernels::Kernels;

/// How many copies of a small case fill the device, if `on_a_gpu` fill a GPU. A missing barrier
/// shows only while subgroups compete for a core. Any case fills a CPU.
pub fn copies(kernels: &Kernels, on_a_gpu: usize) -> usize {
    if kernels.stream.gpu().info.kind == DeviceKind::Software { 1 } else { on_a_gpu }
}

/// Runs a check twice. A race that stays within the tolerance still changes some bits.
pub fn twice(
    kernels: &mut Kernels,
    mut check: impl FnMut(&mut Kernels) -> Result<Matrix>,
) -> Result<()> {
    let first = check(kernels)?;
    let second = check(kernels)?;
    require(first.values == second.values, || "a second run gave other bits".into())
}

/// Gives an f16 tensor a scale, so that it stores its true values times two to this power. Any
/// other tensor stays as it is.
pub fn with_exponent(tensor: Tensor, exponent: i32) -> Tensor {
    match tensor.dtype() {
        Dtype::F16 => tensor.with_scale(Scale::power_of_two(exponent)),
        _ => tensor,
    }
}

/// An operand with the true values `matrix`. In f16 it has a scale with this exponent.
pub fn scaled_operand(kernels: &mut Kernels, matrix: &Matrix, exponent: i32) -> Tensor {
    let factor = if kernels.operands == Dtype::F16 { 2_f64.powi(exponent) } else { 1.0 };
    with_exponent(matrix.times(factor).operand(kernels), exponent)
}
