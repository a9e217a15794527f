//! An adapter's first product under dropout, with its backward pass.

use super::tape::check_axis;
use super::{Parameter, Tape, Value};
use crate::error::Result;
use crate::gpu::Dtype;
use crate::kernels::{Addend, Dropout, MatmulOrder};
use crate::ranges::blocks;

impl Tape<'_> {
    /// `x` times the transpose of `stack`, in f32. The stack holds matrices of one size, one for
    /// each of `module_keys`. As in PEFT, each of them reads `x` through a mask of its own. What the
    /// masks keep is not scaled up.
    pub(super) fn product_with_dropout(
        &mut self,
        x: &Value,
        stack: Parameter,
        module_keys: &[u32],
        dropout: Dropout,
    ) -> Result<Value> {
        let weight = self.matrix("an adapter", stack)?;
        check_axis("the input of an adapter", x, weight.cols)?;
        let operands = self.kernels.operands;
        let input = x.id;
        let x = self.kernels.convert(&x.tensor, operands);
        let a = weight.working.dense().clone();
        let rows_of_modules = blocks(a.rows(), a.rows() / module_keys.len());
        let modules: Vec<_> = module_keys.iter().copied().zip(rows_of_modules).collect();

        let y = self.kernels.per_token(Dtype::F32, x.rows(), a.rows());
        for (key, rows) in &modules {
            let kept = self.kernels.drop_out(&dropout, *key, &x);
            let own_a = a.slice_rows(rows);
            self.kernels.matmul(
                MatmulOrder::Nt,
                &kept,
                &own_a,
                Addend::Nothing,
                &y.slice_cols(rows),
            );
        }
        Ok(self.derive(y, weight.rows, move |pass, dy| {
            let dy = pass.kernels.convert(&dy, operands);
            for (key, rows) in &modules {
                let d_kept = pass.kernels.per_token(operands, x.rows(), x.cols());
                let own_dy = dy.slice_cols(rows);
                let own_a = a.slice_rows(rows);
                pass.kernels.matmul(MatmulOrder::Nn, &own_dy, &own_a, Addend::Nothing, &d_kept);
                let dx = pass.kernels.drop_out(&dropout, *key, &d_kept);
                pass.add_gradient(input, dx);
            }
            // The masked inputs are made again, so that only `x` is held until W.
            pass.defer(stack, move |kernels, da| {
                for (key, rows) in &modules {
                    let kept = kernels.drop_out(&dropout, *key, &x);
                    let own_dy = dy.slice_cols(rows);
                    let own_da = da.slice_rows(rows);
                    kernels.matmul(MatmulOrder::Tn, &own_dy, &kept, Addend::Output, &own_da);
                }
            });
        }))
    }
}
