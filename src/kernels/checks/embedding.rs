//! Token embedding against the CPU.

use super::matrix::{Matrix, add_scaled, packed};
use crate::error::Result;
use crate::kernels::{Kernels, Packed};

/// Repeated ids must sum their gradients, and the padding id must get none.
pub fn repeated_ids(kernels: &mut Kernels) -> Result<()> {
    let batch = packed(&[700, 1, 333], 900, 1);
    look_up(kernels, &batch, &Matrix::random(900, 44, 1), Some(batch.ids()[5]))
}

fn look_up(
    kernels: &mut Kernels,
    batch: &Packed,
    table: &Matrix,
    padding_id: Option<u32>,
) -> Result<()> {
    let ids = batch.ids();
    let tokens = kernels.upload_tokens(batch);
    let on_device = table.operand(kernels);
    let y = kernels.embed(&tokens, &on_device);
    Matrix::from_fn(ids.len(), table.cols, |t, c| table[(ids[t] as usize, c)]).compare(
        kernels,
        "the output",
        &y,
    )?;

    let dy = Matrix::random(ids.len(), table.cols, 2);
    let mut expected = Matrix::random(table.rows, table.cols, 3);
    let dy_on_device = dy.wide(kernels);
    let d_table = expected.wide(kernels);
    for (t, &id) in ids.iter().enumerate().filter(|(_, id)| Some(**id) != padding_id) {
        add_scaled(expected.row_mut(id as usize), 1.0, dy.row(t));
    }
    kernels.embed_backward(&tokens, &dy_on_device, padding_id, &d_table);
    expected.compare(kernels, "the table's gradient", &d_table)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::Dtype;
    use crate::kernels::testing::{each_setup, plain_kernels};

    #[test]
    fn repeated_ids_sum_their_gradients_and_the_padding_id_gets_none() {
        each_setup(repeated_ids);
    }

    #[test]
    fn one_id_repeated_past_the_loop_limit_of_mesa_22_is_summed_whole() {
        let batch = packed(&[70_000], 1, 1);
        look_up(&mut plain_kernels(Dtype::F32), &batch, &Matrix::random(4, 96, 1), None).unwrap();
    }

    #[test]
    fn a_table_over_128_mib_works() {
        let kernels = &mut plain_kernels(Dtype::F32);
        let rows = 50_260;
        let cols = 768;
        let table = kernels.stream.zeros(Dtype::F32, rows, cols);
        assert!(table.bytes() > 128 << 20);
        let mut batch = Packed::default();
        batch.push(&[0, 50_259, 43_690, 43_691], &[None; 4]);
        let tokens = kernels.upload_tokens(&batch);
        let dy = Matrix::random(4, cols, 1);
        let dy_on_device = dy.wide(kernels);
        kernels.embed_backward(&tokens, &dy_on_device, None, &table);
        let y = kernels.embed(&tokens, &table);
        dy.compare(kernels, "the rows", &y).unwrap();
    }
}
