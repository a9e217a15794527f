//! The matrix product: `c = a b + addend`, summed in f32.

pub mod bench;
mod check;
#[cfg(test)]
mod tests;
mod tuning;
mod variant;

use std::ops::Range;

use serde::{Deserialize, Serialize};
pub use tuning::{Choice, Matmuls};
use variant::Variant;

use super::{Kernels, blocks};
use crate::gpu::{Dtype, Limits, QUAD, Stream, Tensor};

/// Keeps every variant under the loop limit of Mesa 22, and long sums accurate.
const LONGEST_K: usize = 8192;

/// Which operands are transposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    /// `[M, K]` by `[N, K]`: a layer's output.
    Nt,
    /// `[M, K]` by `[K, N]`: its input's gradient.
    Nn,
    /// `[K, M]` by `[K, N]`: its weight's gradient.
    Tn,
}

impl Order {
    pub const ALL: [Self; 3] = [Self::Nt, Self::Nn, Self::Tn];

    pub fn name(self) -> &'static str {
        match self {
            Self::Nt => "nt",
            Self::Nn => "nn",
            Self::Tn => "tn",
        }
    }

    /// What stands for the rows and the columns of `a`, and of `b`.
    fn operands<T: Clone>(self, [m, n, k]: [T; 3]) -> [[T; 2]; 2] {
        match self {
            Self::Nt => [[m, k.clone()], [n, k]],
            Self::Nn => [[m, k.clone()], [k, n]],
            Self::Tn => [[k.clone(), m], [k, n]],
        }
    }
}

/// What a product is added to on its way out.
#[derive(Clone, Copy)]
pub enum Addend<'a> {
    Nothing,
    /// What `c` holds already.
    Output,
    Residual(&'a Tensor),
}

#[derive(Clone)]
struct Product {
    order: Order,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    accumulate: bool,
    residual: Option<Tensor>,
}

/// All that makes two products compile to different shaders, besides the variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Form {
    order: Order,
    operands: Dtype,
    output: Dtype,
    accumulate: bool,
    residual: Option<Dtype>,
}

impl Product {
    fn sizes(&self) -> [usize; 3] {
        let k = if self.order == Order::Tn { self.a.rows() } else { self.a.cols() };
        [self.c.rows(), self.c.cols(), k]
    }

    fn form(&self) -> Form {
        let Self { order, accumulate, .. } = *self;
        let residual = self.residual.as_ref().map(Tensor::dtype);
        Form { order, operands: self.a.dtype(), output: self.c.dtype(), accumulate, residual }
    }

    /// The largest m, n and k of one launch.
    fn block_sizes(&self, variant: Variant, limits: &Limits) -> [usize; 3] {
        let [rows, cols] = variant.group_tile();
        let mut most = [limits.groups * rows, limits.groups * cols, LONGEST_K];
        let [[a_rows, _], [b_rows, _]] = self.order.operands([0, 1, 2]);
        let along_m = self.residual.iter().chain([&self.c]).map(|tensor| (0, tensor));
        for (dimension, tensor) in along_m.chain([(a_rows, &self.a), (b_rows, &self.b)]) {
            most[dimension] = most[dimension].min(tensor.rows_within(limits.binding_bytes));
        }
        let sizes = self.sizes();
        let mut block = [0, 1, 2].map(|i| sizes[i].min(most[i] / QUAD * QUAD).max(QUAD));
        while 2 * block.iter().product::<usize>() > limits.flops && block[0].max(block[1]) > 256 {
            let longer = usize::from(block[1] > block[0]);
            block[longer] = (block[longer] / 2).next_multiple_of(128);
        }
        block
    }

    /// The part for some rows and columns of `c`, and some of the terms of their sums.
    fn part(&self, [m, n, k]: [&Range<usize>; 3]) -> Self {
        let cut = |tensor: &Tensor, [rows, cols]: [&Range<usize>; 2]| {
            tensor.slice_rows(rows).slice_cols(cols)
        };
        let [in_a, in_b] = self.order.operands([m, n, k]);
        let residual = self.residual.as_ref().filter(|_| k.start == 0);
        Self {
            order: self.order,
            a: cut(&self.a, in_a),
            b: cut(&self.b, in_b),
            c: cut(&self.c, [m, n]),
            accumulate: self.accumulate || k.start > 0,
            residual: residual.map(|residual| cut(residual, [m, n])),
        }
    }

    /// Launches it in blocks that fit the device.
    fn run(&self, variant: Variant, stream: &mut Stream) {
        let [sizes, block] = [self.sizes(), self.block_sizes(variant, &stream.gpu().limits)];
        let [all_m, all_n, all_k] = [0, 1, 2].map(|i| blocks(sizes[i], block[i]));
        for m in all_m {
            for n in all_n.clone() {
                for k in all_k.clone() {
                    stream.run(variant.launch(&self.part([&m, &n, &k])));
                }
            }
        }
    }
}

impl Kernels {
    pub fn matmul(&mut self, order: Order, a: &Tensor, b: &Tensor, addend: Addend, c: &Tensor) {
        let (accumulate, residual) = match addend {
            Addend::Nothing => (false, None),
            Addend::Output => (true, None),
            Addend::Residual(residual) => (false, Some(residual.clone())),
        };
        let product =
            Product { order, a: a.clone(), b: b.clone(), c: c.clone(), accumulate, residual };
        let sizes @ [m, n, k] = product.sizes();
        assert_eq!([a.shape(), b.shape()], order.operands(sizes), "the operands of {order:?}");
        assert!(k > 0 && a.dtype() == self.operands && b.dtype() == self.operands);
        assert!(product.residual.iter().all(|residual| residual.shape() == c.shape()));

        // How k is split does not depend on the variant.
        let in_parts = k > product.block_sizes(Variant::Naive, &self.stream.gpu().limits)[2];
        if in_parts && c.dtype() != Dtype::F32 {
            assert!(!accumulate, "sums are kept in f32");
            let sum = self.per_token(Dtype::F32, m, n);
            self.matmul(order, a, b, addend, &sum);
            return self.combine(&sum, None, c);
        }
        let first = product.form();
        let forms = [first, Form { accumulate: true, residual: None, ..first }];
        match self.matmuls.variant_for(&forms[..1 + usize::from(in_parts)], m * n) {
            Ok(variant) => product.run(variant, &mut self.stream),
            Err(error) => self.stream.fail(error),
        }
    }
}
