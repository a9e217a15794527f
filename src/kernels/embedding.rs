//! Token embedding.

use std::ops::Range;

use super::packed::NONE;
use super::shader_files::shader;
use super::sizes::row_blocks;
use super::{Kernels, Tokens};
use crate::gpu::{Dtype, Launch, Shader, Tensor};

const EMBEDDING: Shader = shader!("embedding" after "quads_common");

fn launch(pass: &'static str, records: Tensor, ids: &Range<usize>) -> Launch {
    let launch = Launch::new(EMBEDDING).choice("pass", pass).read("tokens", records);
    launch.uint("first_id", ids.start).uint("ids", ids.len())
}

impl Kernels {
    /// The rows of `table` for each token, in f32.
    pub fn embed(&mut self, tokens: &Tokens, table: &Tensor) -> Tensor {
        let y = self.per_token(Dtype::F32, tokens.count(), table.cols());
        self.pick_rows(&tokens.records, table, &y);
        y
    }

    /// Overwrites the rows of `y` whose tokens have an id within `table`.
    pub fn embed_onto(&mut self, tokens: &Tokens, table: &Tensor, y: &Tensor) {
        self.pick_rows(&tokens.records, table, y);
    }

    /// Copies to each row of `y` the row of `table` whose number is the first word of its record. A
    /// row whose word is `NONE` is left as it is.
    pub(super) fn pick_rows(&mut self, records: &Tensor, table: &Tensor, y: &Tensor) {
        for ids in row_blocks(&[table], self.rows_per_launch(usize::MAX, [table])) {
            self.for_each_quad(y.quads(), &[y, records], |rows| {
                let launch = launch("forward", records.slice_rows(rows), &ids);
                let y = y.slice_rows(rows);
                launch.read("table", table.slice_rows(&ids)).moving(y.bytes()).write("y", y)
            });
        }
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
        for ids in row_blocks(&[d_table], self.rows_per_launch(usize::MAX, [d_table])) {
            // An invocation visits only one quad. That may walk every token, so a second could pass
            // the loop limit.
            self.visit_quads(1, dy.quads(), &[dy, &tokens.records], |rows| {
                launch("backward", tokens.records.slice_rows(rows), &ids)
                    .uint("first_row", rows.start)
                    .uint("padding_id", padding_id.unwrap_or(NONE) as usize)
                    .read("dy", dy.slice_rows(rows))
                    .write("d_table", d_table.slice_rows(&ids))
                    .moving(3 * dy.slice_rows(rows).bytes())
            });
        }
    }
}
