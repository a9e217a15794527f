//! The rows that cross a cut in f16.

use half::f16;

use super::matrix::{Matrix, require, take_overflow};
use crate::error::Result;
use crate::gpu::Dtype;
use crate::kernels::Kernels;

/// What arrives of a finite row.
fn after_cut(row: &[f32]) -> Vec<f32> {
    let largest = row.iter().fold(0.0, |largest, x| f64::from(x.abs()).max(largest));
    let scale = 2f64.powi(14 - largest.log2().floor().max(-112.0) as i32);
    let narrowed = |&x: &f32| f16::from_f32((f64::from(x) * scale) as f32);
    row.iter().map(|x| (narrowed(x).to_f64() / scale) as f32).collect()
}

/// Rows from 2^-80 to 2^120 must arrive as the CPU rounds them, without a flag, and one with a
/// number that is not finite as NaN.
pub fn round_trip(kernels: &mut Kernels) -> Result<()> {
    const ROWS: usize = 201;
    const COLS: usize = 108;
    let random = Matrix::random(ROWS, COLS, 1);
    // A third fills all the bits, and the columns reach down to the subnormals of f16.
    let size = |row: usize, col: usize| 2f64.powi(row as i32 - 80 - col as i32 % 3 * 15) / 3.0;
    let mut x = Matrix::from_fn(ROWS, COLS, |row, col| random[(row, col)] * size(row, col));
    x.row_mut(0).fill(0.0);
    x.row_mut(1).fill(f64::from(2f32.next_down()));
    x[(70, 0)] = f64::INFINITY;
    x[(71, 50)] = f64::NEG_INFINITY;
    x[(200, COLS - 1)] = f64::NAN;

    let sent = x.to_f32();
    let on_device = kernels.stream.tensor_from(Dtype::F32, COLS, &sent);
    let packed = kernels.pack_cut(&on_device);
    let y = kernels.unpack_cut(&packed);
    let arrived = kernels.stream.read(&y)?;
    for (row, (sent, arrived)) in sent.chunks(COLS).zip(arrived.chunks(COLS)).enumerate() {
        let is_finite = sent.iter().all(|x| x.is_finite());
        let right = if is_finite { after_cut(sent) } else { vec![f32::NAN; COLS] };
        for (col, (found, right)) in arrived.iter().zip(&right).enumerate() {
            require(found == right || found.is_nan() && right.is_nan(), || {
                format!(
                    "{:e} at [{row}, {col}] crosses a cut as {found:e}, not {right:e}",
                    sent[col]
                )
            })?;
        }
    }
    require(!take_overflow(kernels)?, || "a cut was reported to overflow".into())
}
