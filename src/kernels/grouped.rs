//! Grouped products: each group of rows is multiplied by a matrix of its own.
//!
//! `spans` has a row for each group, with its first row and the row after its last. The host never
//! reads it, so launches are sized for any groups, and workgroups that find no rows end at once.

use std::ops::Range;

use super::shader_files::shader;
use super::variants::{Groups, MatmulOrder, Product, Stacking};
use super::{Kernels, WeightValues};
use crate::gpu::{Dtype, Launch, QUAD, Residence, Shader, Tensor};
use crate::ranges::blocks;

const INTERLEAVE: Shader = shader!("interleave" after "quads_common");

/// How many encoded matrices of `numbers` each are decoded at a time. That is enough to fill a
/// device with their products, and takes no more memory than a dense MLP's matrix.
pub fn decoded_together(numbers: usize) -> usize {
    const DECODED_NUMBERS: usize = 64 << 20;
    (DECODED_NUMBERS / numbers).max(1)
}

/// A matrix for each group, in one weight or its gradient.
#[derive(Clone, Copy)]
pub struct Grouping<'a> {
    pub spans: &'a Tensor,
    pub stacking: Stacking,
}

impl Kernels {
    /// F or I: each group's rows of `c` are those of `a` times its matrix, plus those of `addend`.
    pub fn multiply_groups(
        &mut self,
        order: MatmulOrder,
        grouping: Grouping,
        a: &Tensor,
        matrices: &WeightValues,
        addend: Option<&Tensor>,
        c: &Tensor,
    ) {
        assert_ne!(order, MatmulOrder::Tn);
        let Grouping { spans, stacking } = grouping;
        let count = spans.rows();
        if stacking == Stacking::OneAboveAnother && self.takes_rows_singly(order, a, count) {
            let matrix = match matrices {
                WeightValues::Dense(tensor) => &self.viewed_as_encoded(tensor),
                WeightValues::Encoded(matrix) => matrix,
            };
            return self.matvec(a, matrix, Some(spans), addend.cloned().as_slice(), c);
        }
        let rows_each = matrices.rows() / count;
        let together = match matrices {
            WeightValues::Dense(_) => count,
            WeightValues::Encoded(_) => decoded_together(rows_each * matrices.cols()),
        };
        let mut wide_sums = None;
        for some in blocks(count, together) {
            let b = match matrices {
                WeightValues::Dense(tensor) => tensor.clone(),
                WeightValues::Encoded(matrix) => {
                    assert_eq!(stacking, Stacking::OneAboveAnother);
                    let own = matrix.slice_rows(&(some.start * rows_each..some.end * rows_each));
                    let span_of = |rows: &Range<usize>| {
                        let groups = rows.start / rows_each..rows.end.div_ceil(rows_each);
                        (groups.len() == 1).then(|| spans.slice_rows(&groups))
                    };
                    self.decode_where_used(&own, span_of)
                }
            };
            let groups = Groups::new(&spans.slice_rows(&some), &b, stacking, count);
            let mut product = Product {
                order,
                a: a.clone(),
                b: groups.first_matrix(),
                c: c.clone(),
                accumulate: false,
                addends: Vec::from_iter(addend.cloned()),
                split: None,
                groups: None,
            };
            if product.is_summed_in_passes(&self.stream.gpu().limits) && c.dtype() != Dtype::F32 {
                let allocate = || self.stream.allocate(Dtype::F32, c.rows(), c.cols());
                product.c = wide_sums.get_or_insert_with(allocate).clone();
            }
            self.multiply_each(&product, &groups);
        }
        if let Some(sums) = wide_sums {
            self.combine(&sums, None, c);
        }
    }

    /// W: adds the transpose of each group's rows of `dy`, times those of `x`, to its gradient. That
    /// of a group without rows stays as it is.
    pub fn add_group_gradients(
        &mut self,
        grouping: Grouping,
        dy: &Tensor,
        x: &Tensor,
        gradients: &Tensor,
    ) {
        let Grouping { spans, stacking } = grouping;
        let groups = Groups::new(spans, gradients, stacking, spans.rows());
        let product = Product {
            order: MatmulOrder::Tn,
            a: dy.clone(),
            b: x.clone(),
            c: groups.first_matrix(),
            accumulate: true,
            addends: Vec::new(),
            split: None,
            groups: None,
        };
        self.multiply_each(&product, &groups);
    }

    fn multiply_each(&mut self, product: &Product, groups: &Groups) {
        let Product { order, a, b, .. } = product;
        let shapes = order.operands(product.sizes());
        assert_eq!([a.shape(), b.shape()], shapes, "the operands of {order:?}");
        assert!(a.dtype() == self.operands && b.dtype() == self.operands);
        for run in groups.runs(&self.stream.gpu().limits) {
            match self.tuning.product(&product.for_groups(run)) {
                Ok((variant, blocks)) => {
                    blocks.iter().for_each(|block| self.multiply(variant, block))
                }
                Err(error) => return self.stream.fail(error),
            }
        }
    }

    /// A copy of `count` interleaved matrices of `rank` columns, in which they lie side by side. In
    /// `interleaved`, the first columns of all matrices come first, then their second, and so on.
    pub fn separate_columns(&mut self, interleaved: &Tensor, count: usize, rank: usize) -> Tensor {
        let cols = count * rank.next_multiple_of(QUAD);
        let [rows, _] = interleaved.shape();
        let separate = self.stream.allocate_exactly(Residence::Device, self.operands, rows, cols);
        let separate = separate.with_scale(interleaved.scale());
        self.for_each_quad(separate.quads(), &[interleaved, &separate], |rows| {
            interleave("separate", count, rank)
                .read("interleaved", interleaved.slice_rows(rows))
                .write("separate", separate.slice_rows(rows))
        });
        separate
    }

    /// The gradient of [`separate_columns`](Self::separate_columns): adds `separate` to `sum`.
    pub fn add_interleaved(&mut self, separate: &Tensor, count: usize, rank: usize, sum: &Tensor) {
        self.for_each_quad(sum.quads(), &[separate, sum], |rows| {
            interleave("add", count, rank)
                .read("separate", separate.slice_rows(rows))
                .change("interleaved", sum.slice_rows(rows))
        });
    }
}

fn interleave(pass: &'static str, count: usize, rank: usize) -> Launch {
    Launch::new(INTERLEAVE)
        .choice("pass", pass)
        .uint("experts", count)
        .uint("rank", rank)
        .uint("pitch", rank.next_multiple_of(QUAD))
}
