//! Grouped products against the CPU.

use std::ops::Range;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::matrix::{Matrix, add_scaled, dot, require};
use super::{encoded, stress};
use crate::error::Result;
use crate::gpu::{Dtype, ElementType, QUAD, Tensor};
use crate::kernels::variants::{Groups, MatmulForm, MatmulOrder, MatmulVariant, Product, Stacking};
use crate::kernels::{Axis, Grouping, Kernels, WeightValues};
use crate::quant::Format;

/// The rows of some groups: more than a tile, none, one, and some that start at an odd row.
const AWKWARD_COUNTS: [usize; 4] = [130, 0, 1, 21];

pub(super) fn spans_of(counts: &[usize]) -> Vec<Range<usize>> {
    let mut end = 0;
    let mut next = |count: usize| {
        end += count;
        end - count..end
    };
    counts.iter().map(|&count| next(count)).collect()
}

pub(super) fn upload_spans(kernels: &mut Kernels, spans: &[Range<usize>]) -> Tensor {
    let rows: Vec<_> =
        spans.iter().map(|span| [span.start as u32, span.end as u32, 0, 0]).collect();
    let tensor = kernels.stream.allocate(ElementType::U32, rows.len(), QUAD);
    kernels.stream.upload(&tensor, bytemuck::cast_slice(&rows));
    tensor
}

/// The grouped product, with the groups' matrices one above another.
pub(super) fn on_cpu(order: MatmulOrder, spans: &[Range<usize>], a: &Matrix, b: &Matrix) -> Matrix {
    let (height, mut c) = match order {
        MatmulOrder::Nt => (b.rows / spans.len(), Matrix::zeros(a.rows, b.rows / spans.len())),
        MatmulOrder::Nn => (a.cols, Matrix::zeros(a.rows, b.cols)),
        MatmulOrder::Tn => (a.cols, Matrix::zeros(spans.len() * a.cols, b.cols)),
    };
    for (group, span) in spans.iter().enumerate() {
        for (row, unit) in itertools::iproduct!(span.clone(), 0..height) {
            let stacked = group * height + unit;
            match order {
                MatmulOrder::Nt => c[(row, unit)] = dot(a.row(row), b.row(stacked)),
                MatmulOrder::Nn => add_scaled(c.row_mut(row), a[(row, unit)], b.row(stacked)),
                MatmulOrder::Tn => add_scaled(c.row_mut(stacked), a[(row, unit)], b.row(row)),
            }
        }
    }
    c
}

/// One grouped form of a variant must give the exact answer for small whole numbers, twice.
pub fn exact(kernels: &mut Kernels, variant: MatmulVariant, form: MatmulForm) -> Result<()> {
    let spans = spans_of(&AWKWARD_COUNTS.repeat(stress::copies(kernels, 16)));
    let rows = spans[spans.len() - 1].end;
    // Neither is a multiple of any variant's tile, and an output is wider than 128.
    let [wide, summed] = if form.paired { [152, 88] } else { [140, 76] };
    let [outputs, inputs] = match form.order {
        MatmulOrder::Nt => [wide, summed],
        MatmulOrder::Nn => [summed, wide],
        MatmulOrder::Tn => [wide, wide],
    };
    let stack = [spans.len() * outputs, inputs];
    let shapes = match form.order {
        MatmulOrder::Nt => [[rows, inputs], stack, [rows, outputs]],
        MatmulOrder::Nn => [[rows, outputs], stack, [rows, inputs]],
        MatmulOrder::Tn => [[rows, outputs], [rows, inputs], stack],
    };
    let mut random = ChaCha8Rng::seed_from_u64(0);
    // Sums pass 2048, where one kept in f16 would lose its last bit.
    let [a, b, earlier] = shapes.map(|[rows, cols]| {
        Matrix::from_fn(rows, cols, |_, _| f64::from(random.random::<u8>() % 32) - 8.0)
    });
    let added = form.addends.iter().flatten().count() + usize::from(form.accumulate);
    let answer = on_cpu(form.order, &spans, &a, &b).plus(&earlier.times(added as f64));
    let answer = form.output.decode(&form.output.encode(&answer.to_f32()));

    let spans = upload_spans(kernels, &spans);
    let a = stress::scaled_operand(kernels, &a, 3);
    let b = stress::scaled_operand(kernels, &b, -5);
    let limits = kernels.stream.gpu().limits.clone();
    for _ in 0..2 {
        let mut like_c = |dtype| kernels.stream.tensor_from(dtype, earlier.cols, &earlier.to_f32());
        let c = like_c(form.output);
        let matrices = if form.order == MatmulOrder::Tn { &c } else { &b };
        let groups = Groups::new(&spans, matrices, Stacking::OneAboveAnother, spans.rows());
        let whole = Product {
            order: form.order,
            a: a.clone(),
            b: b.clone(),
            c: c.clone(),
            accumulate: form.accumulate,
            addends: form.addends.into_iter().flatten().map(like_c).collect(),
            split: None,
            groups: None,
        };
        for product in groups.runs(&limits).into_iter().map(|run| whole.for_groups(run)) {
            assert_eq!(product.form(variant), form);
            for block in product.blocks(variant, &limits, 0) {
                kernels.multiply(variant, &block);
            }
        }
        for (at, (found, &right)) in kernels.stream.read(&c)?.into_iter().zip(&answer).enumerate() {
            require(found == right, || {
                let place = [at / c.cols(), at % c.cols()];
                format!(
                    "the grouped product {:?} holds {found} at {place:?}, not {right}",
                    c.shape()
                )
            })?;
        }
    }
    Ok(())
}

/// F, I and W of groups with these `counts` of rows, and matrices of `[outputs, inputs]`.
pub fn all_orders(
    kernels: &mut Kernels,
    counts: &[usize],
    [outputs, inputs]: [usize; 2],
) -> Result<()> {
    let spans = spans_of(counts);
    let rows = counts.iter().sum();
    let x = Matrix::random(rows, inputs, 1);
    let dy = Matrix::random(rows, outputs, 2);
    let w = Matrix::random(counts.len() * outputs, inputs, 3);
    let on_device = upload_spans(kernels, &spans);
    let grouping = Grouping { spans: &on_device, stacking: Stacking::OneAboveAnother };
    let [x_tensor, dy_tensor, y, dx] = [&x, &dy, &dy, &x].map(|matrix| matrix.operand(kernels));
    let matrices = WeightValues::Dense(w.operand(kernels));

    let addend = dy.wide(kernels);
    kernels.multiply_groups(MatmulOrder::Nt, grouping, &x_tensor, &matrices, Some(&addend), &y);
    on_cpu(MatmulOrder::Nt, &spans, &x, &w).plus(&dy).compare(kernels, "the output", &y)?;
    kernels.multiply_groups(MatmulOrder::Nn, grouping, &dy_tensor, &matrices, None, &dx);
    on_cpu(MatmulOrder::Nn, &spans, &dy, &w).compare(kernels, "the input's gradient", &dx)?;
    let dw = w.wide(kernels);
    kernels.add_group_gradients(grouping, &dy_tensor, &x_tensor, &dw);
    on_cpu(MatmulOrder::Tn, &spans, &dy, &x).plus(&w).compare(
        kernels,
        "the matrices' gradient",
        &dw,
    )
}

/// F and W with matrices whose columns are interleaved, as those of an adapter's B are.
pub fn interleaved(kernels: &mut Kernels) -> Result<()> {
    const COUNTS: [usize; 3] = [5, 0, 70];
    const RANK: usize = 6;
    const OUTPUTS: usize = 20;
    let spans = spans_of(&COUNTS);
    let h = Matrix::padded(75, RANK, 1);
    let dy = Matrix::random(75, OUTPUTS, 2);
    let b = Matrix::padded(OUTPUTS, RANK * COUNTS.len(), 3);
    let stacked = Matrix::from_fn(COUNTS.len() * OUTPUTS, RANK, |row, col| {
        b[(row % OUTPUTS, col * COUNTS.len() + row / OUTPUTS)]
    });
    let on_device = upload_spans(kernels, &spans);
    let grouping = Grouping { spans: &on_device, stacking: Stacking::SideBySide };
    let [h_tensor, dy_tensor, y] = [&h, &dy, &dy].map(|matrix| matrix.operand(kernels));

    let b_tensor = stress::scaled_operand(kernels, &b, 4);
    let separate = WeightValues::Dense(kernels.separate_columns(&b_tensor, COUNTS.len(), RANK));
    kernels.multiply_groups(MatmulOrder::Nt, grouping, &h_tensor, &separate, None, &y);
    on_cpu(MatmulOrder::Nt, &spans, &h, &stacked.widened_to(h.cols)).compare(
        kernels,
        "the output",
        &y,
    )?;

    let d_separate = kernels.stream.zeros(Dtype::F32, OUTPUTS, separate.cols());
    kernels.add_group_gradients(grouping, &dy_tensor, &h_tensor, &d_separate);
    let db = b.wide(kernels);
    kernels.add_interleaved(&d_separate, COUNTS.len(), RANK, &db);
    let d_stacked = on_cpu(MatmulOrder::Tn, &spans, &dy, &h);
    let gradient = Matrix::from_fn(OUTPUTS, b.cols, |row, col| {
        d_stacked[(col % COUNTS.len() * OUTPUTS + row, col / COUNTS.len())]
    });
    gradient.plus(&b).compare(kernels, "the interleaved gradient", &db)
}

/// F with encoded matrices, of which one has no rows and is not decoded.
pub fn quantised(kernels: &mut Kernels) -> Result<()> {
    let spans = spans_of(&[9, 0, 3]);
    let (on_host, w) = encoded::upload(kernels, &[(Axis::from(10), Format::Nf4); 6], 64.into());
    let mut room = kernels.fetch_room(on_host.room_bytes());
    let matrices = kernels.fetch_weight(&on_host, &mut room);
    let x = Matrix::random(12, 64, 1);
    let on_device = upload_spans(kernels, &spans);
    let grouping = Grouping { spans: &on_device, stacking: Stacking::OneAboveAnother };
    let x_tensor = x.operand(kernels);
    let y = kernels.stream.allocate(kernels.operands, 12, 24);
    kernels.multiply_groups(MatmulOrder::Nt, grouping, &x_tensor, &matrices, None, &y);
    on_cpu(MatmulOrder::Nt, &spans, &x, &w).compare(kernels, "the output", &y)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::{cramped_gpu, shared_tuning};

    #[test]
    fn grouped_products_match_the_cpu_in_whatever_blocks_they_are_launched() {
        let kernels = &mut Kernels::new(&shared_tuning(cramped_gpu(), Dtype::F16));
        // One matrix is larger than a binding, and then the groups and rows are too many for one.
        all_orders(kernels, &[0, 9, 3], [300, 72]).unwrap();
        all_orders(kernels, &[3, 0, 0, 700, 1, 64, 0, 5, 2, 0, 9, 1, 0], [8, 36]).unwrap();
    }
}
