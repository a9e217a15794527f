//! The decoding of every stored format against the CPU.

use super::matrix::{Matrix, packed};
use crate::error::Result;
use crate::gpu::{Dtype, Residence, Scale};
use crate::kernels::{Axis, Kernels, WeightValues, aligned_rows};
use crate::quant::Format;

/// A stack with a tensor of each quantised format, and one of bf16.
pub fn all_formats(kernels: &mut Kernels) -> Result<()> {
    let formats = Format::QUANTIZED.into_iter().chain([Format::Float(Dtype::Bf16)]);
    let parts: Vec<_> = formats.map(|format| (Axis::from(12), format)).collect();
    decode(kernels, &parts, 512.into())
}

/// An embedding's rows, read straight from the host's memory.
pub fn look_up(kernels: &mut Kernels) -> Result<()> {
    let (table, expected) = upload(kernels, &[(210.into(), Format::Q6K)], 256.into());
    let batch = packed(&[90], 210, 1);
    let tokens = kernels.upload_tokens(&batch);
    let y = kernels.look_up(&tokens, &table);
    let row = |token: usize, col| expected[(batch.ids()[token] as usize, col)];
    Matrix::from_fn(90, 256, row).compare(kernels, "the rows", &y)
}

/// Decodes a copy from the host's memory, without its first row.
fn decode(kernels: &mut Kernels, parts: &[(Axis, Format)], cols: Axis) -> Result<()> {
    let (on_host, expected) = upload(kernels, parts, cols);
    let mut room = kernels.fetch_room(on_host.room_bytes());
    let on_device = kernels.fetch_weight(&on_host, &mut room);
    let decoded = kernels.operand(&on_device.slice_rows(&(1..expected.rows)));
    let expected = Matrix::from_fn(expected.rows - 1, expected.cols, |r, c| expected[(r + 1, c)]);
    expected.compare(kernels, "the decoded matrix", &decoded)
}

/// Puts random blocks into the host's memory, a few rows at a time. Also returns what they stand for.
pub(super) fn upload(
    kernels: &mut Kernels,
    parts: &[(Axis, Format)],
    cols: Axis,
) -> (WeightValues, Matrix) {
    let mut matrix = kernels.encoded_zeros(parts, cols, Residence::Host);
    if kernels.operands == Dtype::F16 {
        matrix.scale = Scale::power_of_two(6);
    }
    let [all_rows, stride] = matrix.shape();
    let mut expected = Matrix::from_fn(all_rows, stride, |_, _| 0.0);
    let width = cols.size();
    let mut part_start = 0;
    for (part, &(rows, format)) in parts.iter().enumerate() {
        let bytes = format.random_blocks(rows.size() * width, part as u64);
        let step = 2 * aligned_rows(width);
        for first in (0..rows.size()).step_by(step) {
            let end = rows.size().min(first + step);
            let blocks = &bytes[format.byte_range(&(first * width..end * width))];
            kernels.upload_encoded(&matrix, part, &(first..end), blocks);
        }
        for (index, &value) in format.decode(&bytes)[..rows.size() * width].iter().enumerate() {
            let row = expected.row_mut(part_start + rows.place_of(index / width));
            row[cols.place_of(index % width)] = value.into();
        }
        part_start += rows.stored();
    }
    (WeightValues::Encoded(matrix), expected)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::{cramped_gpu, shared_tuning};

    #[test]
    fn padded_heads_and_blocks_that_run_across_rows_decode_in_several_slabs() {
        let kernels = &mut Kernels::new(&shared_tuning(cramped_gpu(), Dtype::F32));
        let parts = [
            (Axis::heads(501, 6), Format::Nf4),
            (Axis::heads(1, 6), Format::Float(Dtype::F32)),
            (Axis::heads(2, 6), Format::Float(Dtype::F16)),
        ];
        decode(kernels, &parts, Axis::heads(3, 10)).unwrap();
        look_up(kernels).unwrap();
    }
}
