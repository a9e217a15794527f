//! The matrix product: `c = a b + addends`, summed in f32.

use super::Kernels;
use super::variants::{MOST_ADDENDS, MatmulOrder, MatmulVariant, Product, Split};
use crate::gpu::{Dtype, Tensor};

/// What is added to a product as it is stored.
#[derive(Clone, Copy)]
pub enum Addend<'a> {
    Nothing,
    /// What `c` holds already.
    Output,
    /// What `c` holds already, for a [`MatmulOrder::Nn`] with few outputs and long sums. The
    /// product may overwrite this contiguous f32 tensor, of the shape of `a`, with partial sums.
    OutputUsing(&'a Tensor),
    /// At most [`MOST_ADDENDS`] tensors of the shape of `c`.
    Tensors(&'a [Tensor]),
}

impl Kernels {
    pub fn matmul(
        &mut self,
        order: MatmulOrder,
        a: &Tensor,
        b: &Tensor,
        addend: Addend,
        c: &Tensor,
    ) {
        let (accumulate, addends) = match addend {
            Addend::Nothing => (false, Vec::new()),
            Addend::Output | Addend::OutputUsing(_) => (true, Vec::new()),
            Addend::Tensors(tensors) => (false, tensors.to_vec()),
        };
        assert!(addends.len() <= MOST_ADDENDS && addends.iter().all(|x| x.shape() == c.shape()));
        if self.takes_rows_singly(order, a, 1) && !accumulate && b.is_contiguous() {
            return self.matvec(a, &self.viewed_as_encoded(b), None, &addends, c);
        }
        let [a, b, c] = [a, b, c].map(Tensor::clone);
        let product = Product { order, a, b, c, accumulate, addends, split: None, groups: None };
        let Product { a, b, c, .. } = &product;
        let sizes @ [m, n, k] = product.sizes();
        assert_eq!([a.shape(), b.shape()], order.operands(sizes), "the operands of {order:?}");
        assert!(k > 0 && a.dtype() == self.operands && b.dtype() == self.operands);

        if product.is_summed_in_passes(&self.stream.gpu().limits) && c.dtype() != Dtype::F32 {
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

    /// Runs a product that fits one launch.
    pub(super) fn multiply(&mut self, variant: MatmulVariant, product: &Product) {
        let Some(split) = product.split else {
            return self.stream.run(product.launch(variant));
        };
        let [m, n, k] = product.sizes();
        let parts = split.most_parts_within(self.token_capacity).max(k.div_ceil(split.terms));
        let room = self.stream.allocate(Dtype::F32, parts * m, n);
        self.multiply_in_parts(variant, product, split, &room);
    }

    fn multiply_in_parts(
        &mut self,
        variant: MatmulVariant,
        product: &Product,
        split: Split,
        room: &Tensor,
    ) {
        let [m, n, k] = product.sizes();
        let parts = k.div_ceil(split.terms);
        let partials = room.flat(&(0..parts * m * n)).reshaped(parts * m);
        self.stream.run(product.launch_onto(variant, partials.clone()));
        self.sum_rows(&partials.reshaped(parts), &product.c.reshaped(1));
    }
}
