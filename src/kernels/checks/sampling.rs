//! The kernels for single tokens against the CPU. They compute in f32 under any tuning.

use super::elementwise::activate;
use super::encoded;
use super::grouped::{on_cpu, spans_of, upload_spans};
use super::matrix::{Matrix, add_scaled, dot};
use crate::error::Result;
use crate::gpu::Dtype;
use crate::kernels::encoded::EncodedMatrix;
use crate::kernels::{
    Activation, Attention, Axis, Fusion, Gain, Heads, Kernels, MatmulOrder, Norm, WeightValues,
};
use crate::quant::Format;

/// A stack with a tensor of each format, whose rows are two blocks of the longest.
pub fn all_formats(kernels: &mut Kernels) -> Result<()> {
    let formats = Dtype::ALL.map(Format::Float).into_iter().chain(Format::QUANTIZED);
    let parts: Vec<_> = formats.map(|format| (Axis::from(11), format)).collect();
    product(kernels, &parts, 512.into())
}

/// Padded heads on both axes, and blocks that run from one row into the next.
pub fn odd_shapes(kernels: &mut Kernels) -> Result<()> {
    product(kernels, &[(Axis::heads(501, 6), Format::Nf4)], Axis::heads(3, 10))
}

/// Three matrices in two tensors of NF4, of which one matrix has no tokens. A row is no whole number
/// of blocks, and has more steps than any team has lanes.
pub fn experts(kernels: &mut Kernels) -> Result<()> {
    let cols = 67 * 32;
    let parts = [1, 2].map(|count| (Axis::from(12).times(count), Format::Nf4));
    let (matrices, numbers) = upload(kernels, &parts, cols.into());
    let spans = spans_of(&[2, 0, 1]);
    let x = Matrix::random(3, cols, 1);
    let expected = on_cpu(MatmulOrder::Nt, &spans, &x, &numbers);
    let x = x.wide(kernels);
    let spans = upload_spans(kernels, &spans);
    let y = Matrix::random(3, 12, 2).wide(kernels);
    kernels.matvec(&x, &matrices, Some(&spans), &[], &y);
    expected.compare(kernels, "the experts' product", &y)
}

/// Two tokens through a norm, a product with a bias, and each gated unit. The gates are no whole
/// number of quads, and the inputs are far from a norm of one.
pub fn fused(kernels: &mut Kernels) -> Result<()> {
    let cols = 9 * 32;
    let eps = 0.5;
    let rows = Axis::from(37).times(2);
    let (matrix, numbers) = upload(kernels, &[(rows, Format::Float(Dtype::Bf16))], cols.into());
    let matrix = WeightValues::Encoded(matrix);
    let x = Matrix::random(2, cols, 1).times(3.0);
    let gain = Matrix::random(1, cols, 2);
    let bias = Matrix::random(1, numbers.rows, 3);
    for activation in [None, Some(Activation::Silu), Some(Activation::Gelu)] {
        let is_plus_one = activation == Some(Activation::Gelu);
        let normed = Matrix::from_fn(2, cols, |token, col| {
            let mean_square = dot(x.row(token), x.row(token)) / cols as f64;
            let weight = gain[(0, col)] + f64::from(u8::from(is_plus_one));
            x[(token, col)] * weight / (mean_square + f64::from(eps)).sqrt()
        });
        let product = |token, row| dot(normed.row(token), numbers.row(row)) + bias[(0, row)];
        let outputs = if activation.is_some() { numbers.rows / 2 } else { numbers.rows };
        let expected = Matrix::from_fn(2, outputs, |token, row| match activation {
            Some(activation) => {
                activate(activation, product(token, row)) * product(token, outputs + row)
            }
            None => product(token, row),
        });

        let [x, gain, bias] = [&x, &gain, &bias].map(|matrix| matrix.wide(kernels));
        let gain = if is_plus_one { Gain::PlusOne(gain) } else { Gain::Plain(gain) };
        let norm = Some(Norm { x: x.clone(), gain, bias: None, width: cols, eps });
        let y = Matrix::random(2, outputs, 4).wide(kernels);
        kernels.fused_matvec(&x, &matrix, &[bias.repeat(2)], &Fusion { norm, activation }, &y);
        expected.compare(kernels, "the fused product", &y)?;
    }
    Ok(())
}

fn upload(kernels: &mut Kernels, parts: &[(Axis, Format)], cols: Axis) -> (EncodedMatrix, Matrix) {
    match encoded::upload(kernels, parts, cols) {
        (WeightValues::Encoded(matrix), numbers) => (matrix, numbers),
        (WeightValues::Dense(_), _) => unreachable!("blocks stay encoded"),
    }
}

/// Two tokens, with a bias and a residual. The matrix loses its first row and its last three, so
/// that quads of the output take their rows from two tensors.
fn product(kernels: &mut Kernels, parts: &[(Axis, Format)], cols: Axis) -> Result<()> {
    let (matrix, numbers) = upload(kernels, parts, cols);
    let rows = numbers.rows - 4;
    let x = Matrix::random(2, numbers.cols, 1);
    let bias = Matrix::random(1, rows, 2);
    let residual = Matrix::random(2, rows, 3);
    let expected = Matrix::from_fn(2, rows, |token, row| {
        dot(x.row(token), numbers.row(row + 1)) + bias[(0, row)] + residual[(token, row)]
    });
    let addends = [bias.wide(kernels).repeat(2), residual.wide(kernels)];
    let x = x.wide(kernels);
    let y = Matrix::random(2, rows, 4).wide(kernels);
    kernels.matvec(&x, &matrix.slice_rows(&(1..rows + 1)), None, &addends, &y);
    expected.compare(kernels, "the product", &y)
}

/// One key, one chunk, and enough for several chunks of which the last is not full. Scores differ so much that
/// many weights vanish.
pub fn one_query(kernels: &mut Kernels) -> Result<()> {
    let heads = Heads::new(12, 2, 10);
    let attention = Attention::from(heads).with_scale(15.0);
    let width = heads.head_cols();
    for keys in [1, 13, 301] {
        let q = Matrix::random(1, heads.queries * width, 1);
        let kv = Matrix::random(keys, 2 * heads.keys * width, 2);
        let mut expected = Matrix::zeros(1, q.cols);
        for head in 0..heads.queries {
            let part = |key: usize, first: usize| {
                &kv.row(key)[(first + head / heads.sharing()) * width..][..width]
            };
            let query = &q.row(0)[head * width..][..width];
            let weight = |key| (dot(query, part(key, 0)) * f64::from(attention.scale)).exp();
            let sum: f64 = (0..keys).map(weight).sum();
            for key in 0..keys {
                let out = &mut expected.row_mut(0)[head * width..];
                add_scaled(out, weight(key) / sum, part(key, heads.keys));
            }
        }
        let [q, kv] = [q, kv].map(|matrix| matrix.wide(kernels));
        let out = kernels.attend_one_query(&q, &kv, attention);
        expected.compare(kernels, "the output", &out)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::{cramped_gpu, shared_tuning};

    #[test]
    fn single_tokens_read_matrices_and_caches_that_lie_in_several_buffers() {
        let kernels = &mut Kernels::new(&shared_tuning(cramped_gpu(), Dtype::F32));
        odd_shapes(kernels).unwrap();
        experts(kernels).unwrap();
        one_query(kernels).unwrap();
    }
}
