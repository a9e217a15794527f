//! The matrix product: `c = a b + addends`, summed in f32.

mod product;
mod variant;

pub(super) use product::{Form, Product, Split};
use serde::{Deserialize, Serialize};
#[cfg(test)]
pub(super) use variant::Block;
pub(super) use variant::{SHADERS, Variant};

use super::Kernels;
use crate::gpu::{Dtype, Tensor};

/// The tensors that a product can add on its way out: a bias and a residual.
pub const MOST_ADDENDS: usize = 2;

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
    pub(super) fn operands<T: Clone>(self, [m, n, k]: [T; 3]) -> [[T; 2]; 2] {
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
    /// The same, for an [`Order::Nn`] with few outputs and long sums. It may overwrite this
    /// contiguous f32 tensor, of the shape of `a`, with partial sums.
    OutputUsing(&'a Tensor),
    /// At most [`MOST_ADDENDS`].
    Tensors(&'a [Tensor]),
}

impl Kernels {
    pub fn matmul(&mut self, order: Order, a: &Tensor, b: &Tensor, addend: Addend, c: &Tensor) {
        let (accumulate, addends) = match addend {
            Addend::Nothing => (false, Vec::new()),
            Addend::Output | Addend::OutputUsing(_) => (true, Vec::new()),
            Addend::Tensors(tensors) => (false, tensors.to_vec()),
        };
        assert!(addends.len() <= MOST_ADDENDS && addends.iter().all(|x| x.shape() == c.shape()));
        let [a, b, c] = [a, b, c].map(Tensor::clone);
        let product = Product { order, a, b, c, accumulate, addends, split: None };
        let (Product { a, b, c, .. }, sizes @ [m, n, k]) = (&product, product.sizes());
        assert_eq!([a.shape(), b.shape()], order.operands(sizes), "the operands of {order:?}");
        assert!(k > 0 && a.dtype() == self.operands && b.dtype() == self.operands);

        if product.is_summed_in_turns(&self.stream.gpu().limits) && c.dtype() != Dtype::F32 {
            assert!(!accumulate, "sums are kept in f32");
            let sum = self.per_token(Dtype::F32, m, n);
            self.matmul(order, a, b, addend, &sum);
            return self.combine(&sum, None, c);
        }
        let (variant, blocks) = match self.tuning.product(&product) {
            Ok(chosen) => chosen,
            Err(error) => return self.stream.fail(error),
        };
        for block in &blocks {
            match (addend, block.split) {
                (Addend::OutputUsing(room), Some(split)) => {
                    self.multiply_in_parts(variant, block, split, room)
                }
                _ => self.multiply(variant, block),
            }
        }
    }

    /// A product that fits one launch.
    pub(super) fn multiply(&mut self, variant: Variant, product: &Product) {
        let Some(split) = product.split else {
            return self.stream.run(variant.launch(product));
        };
        let [m, n, k] = product.sizes();
        let parts = split.most_parts_within(self.token_capacity).max(k.div_ceil(split.terms));
        let room = self.stream.allocate(Dtype::F32, parts * m, n);
        self.multiply_in_parts(variant, product, split, &room);
    }

    fn multiply_in_parts(
        &mut self,
        variant: Variant,
        product: &Product,
        split: Split,
        room: &Tensor,
    ) {
        let [m, n, k] = product.sizes();
        let parts = k.div_ceil(split.terms);
        let partials = room.flat(&(0..parts * m * n)).reshaped(parts * m);
        self.stream.run(variant.launch_onto(product, partials.clone()));
        self.sum_rows(&partials.reshaped(parts), &product.c.reshaped(1));
    }
}
