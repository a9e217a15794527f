//! The sizes that several launchers share with their shaders, and cutting work into blocks.

use std::ops::Range;

use crate::gpu::Tensor;

/// The most rounds that a launcher lets an invocation loop. Mesa 22 silently ends an invocation's
/// loops after 65,535 rounds in all.
pub const LOOP_ROUNDS: usize = 32_768;
/// The size of the workgroup in shaders that have an invocation for each quad.
pub const QUADS_PER_GROUP: usize = 256;
/// The invocations that share a run of quads: the lanes of a CPU driver, and 128 bytes on a GPU.
pub const NEIGHBOURS: usize = 8;
/// The size of the workgroup in `shaders/sum_rows.wgsl`.
pub const QUADS_PER_SUM_GROUP: usize = 32;

/// Cuts the rows that `tensors` share into ranges of at most `step`, and also wherever one of them goes on in
/// another buffer. A row that itself lies in two is a block of its own.
pub fn row_blocks(tensors: &[&Tensor], step: usize) -> impl Iterator<Item = Range<usize>> {
    let total = tensors[0].rows();
    let mut done = 0;
    std::iter::from_fn(move || {
        let start = done;
        if start == total {
            return None;
        }
        let unbroken = tensors.iter().map(|tensor| tensor.rows_in_one_buffer(start));
        done += unbroken.fold(step - start % step, usize::min).max(1);
        Some(start..done)
    })
}
