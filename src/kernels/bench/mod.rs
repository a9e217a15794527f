//! The speed of every variant of every kernel, beside a yardstick.

mod arithmetic;
mod bandwidth;
mod best_product;
mod delta_net;
mod figure;
mod window;

use std::sync::Arc;

pub use bandwidth::PlainCopy;
pub(super) use bandwidth::launch_memory_bound;
pub use best_product::BestProduct;
use figure::Figure;

use super::tuning::Operation;
use super::{Choice, KernelMode, Tuning};
use crate::error::Result;
use crate::gpu::{Dtype, Gpu};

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
        let mut fastest = Vec::new();
        for operation in Operation::all().filter(|&operation| operation != Operation::Rows) {
            if let Some(variant) =
                arithmetic::measure(&best, operation, size, mode, words, &mut report)?
            {
                best = best.with_only(operation, variant);
                fastest.push(Choice::always(operation, vec![variant]));
            }
        }
        window::measure(&Tuning::plain(gpu, operands), &fastest, mode, words, &mut report)?;
        if mode != KernelMode::Cooperative {
            bandwidth::measure(gpu, operands, words, &mut report)?;
        }
        delta_net::measure(&Tuning::plain(gpu, operands), mode, words, &mut report)?;
    }
    Ok(())
}
