//! Token embedding.

use std::ops::Range;

use super::tokens::NONE;
use super::{Kernels, Tokens, blocks, shader};
use crate::gpu::{Dtype, Launch, Shader, Tensor};

const EMBEDDING: Shader = shader!("embedding");

fn launch(pass: &'static str, tokens: &Tokens, rows: &Range<usize>, ids: &Range<usize>) -> Launch {
    let launch = Launch::new(EMBEDDING).choice("pass", pass);
    launch
        .read("tokens", tokens.records.slice_rows(rows))
        .uint("first_id", ids.start)
        .uint("ids", ids.len())
}

impl Kernels {
    /// The rows of `table` for each token, in f32.
    pub fn embed(&mut self, tokens: &Tokens, table: &Tensor) -> Tensor {
        let y = self.per_token(Dtype::F32, tokens.count(), table.cols());
        for ids in blocks(table.rows(), self.rows_per_launch(usize::MAX, [table])) {
            self.for_each_quad(y.quads(), &[&y, &tokens.records], |rows| {
                let launch = launch("forward", tokens, rows, &ids);
                launch.read("table", table.slice_rows(&ids)).write("y", y.slice_rows(rows))
            });
        }
        y
    }

    /// Adds the table's gradient to `d_table`, with the same bits on every run.
    pub fn embed_backward(
        &mut self,
        tokens: &Tokens,
        dy: &Tensor,
        padding_id: Option<u32>,
        d_table: &Tensor,
    ) {
        assert_eq!(dy.shape(), [tokens.count(), d_table.cols()]);
        for ids in blocks(d_table.rows(), self.rows_per_launch(usize::MAX, [d_table])) {
            self.for_each_quad(dy.quads(), &[dy, &tokens.records], |rows| {
                launch("backward", tokens, rows, &ids)
                    .uint("first_row", rows.start)
                    .uint("padding_id", padding_id.unwrap_or(NONE) as usize)
                    .read("dy", dy.slice_rows(rows))
                    .write("d_table", d_table.slice_rows(&ids))
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Packed;
    use super::super::testing::{Matrix, each_setup, packed, plain_kernels};
    use super::*;

    fn check(kernels: &mut Kernels, batch: &Packed, table: &Matrix, padding_id: Option<u32>) {
        let (ids, tokens) = (batch.ids(), kernels.upload_tokens(batch));
        let on_device = table.operand(kernels);
        let y = kernels.embed(&tokens, &on_device);
        Matrix::from_fn(ids.len(), table.cols, |t, c| table[(ids[t] as usize, c)])
            .assert_matches(kernels, &y);

        let dy = Matrix::random(ids.len(), table.cols, 2);
        let mut expected = Matrix::random(table.rows, table.cols, 3);
        let (dy_on_device, d_table) = (dy.wide(kernels), expected.wide(kernels));
        for (t, &id) in ids.iter().enumerate().filter(|(_, id)| Some(**id) != padding_id) {
            (0..table.cols).for_each(|c| expected[(id as usize, c)] += dy[(t, c)]);
        }
        kernels.embed_backward(&tokens, &dy_on_device, padding_id, &d_table);
        expected.assert_matches(kernels, &d_table);
    }

    #[test]
    fn repeated_ids_sum_their_gradients_and_the_padding_id_gets_none() {
        each_setup(|kernels| {
            let batch = packed(&[700, 1, 333], 900, 1);
            check(kernels, &batch, &Matrix::random(900, 44, 1), Some(batch.ids()[5]));
        });
    }

    #[test]
    fn one_id_repeated_past_the_loop_limit_of_mesa_22_is_summed_whole() {
        let batch = packed(&[70_000], 1, 1);
        check(&mut plain_kernels(Dtype::F32), &batch, &Matrix::random(4, 4, 1), None);
    }

    #[test]
    fn a_table_over_128_mib_works() {
        let (kernels, rows, cols) = (&mut plain_kernels(Dtype::F32), 50_260, 768);
        let table = kernels.stream.zeros(Dtype::F32, rows, cols);
        assert!(table.bytes() > 128 << 20);
        let mut batch = Packed::default();
        batch.push(&[0, 50_259, 43_690, 43_691], &[None; 4]);
        let (tokens, dy) = (kernels.upload_tokens(&batch), Matrix::random(4, cols, 1));
        let dy_on_device = dy.wide(kernels);
        kernels.embed_backward(&tokens, &dy_on_device, None, &table);
        let y = kernels.embed(&tokens, &table);
        dy.assert_matches(kernels, &y);
    }
}
