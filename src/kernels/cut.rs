//! Rows in f16 with a scale each, as they cross a cut between the stages of two workers.

use super::Kernels;
use super::shader_files::shader;
use crate::gpu::{Dtype, Launch, QUAD, Scale, Shader, Tensor};

const PACK: Shader = shader!("pack_cut" after "rows_common");
const UNPACK: Shader = shader!("unpack_cut" after "quads_common");

/// The f16 numbers in a packed row of `cols`. One more quad holds the row's scale.
pub fn packed_cut_cols(cols: usize) -> usize {
    cols + QUAD
}

impl Kernels {
    /// Room for packed rows of `cols`. It lies in a buffer of the size that they have in f32, of which
    /// the pool has a spare one between passes, so packing takes no memory of its own.
    pub fn packed_cut(&mut self, tokens: usize, cols: usize) -> Tensor {
        let room = self.per_token(Dtype::F16, tokens, 2 * cols).with_scale(Scale::default());
        room.flat(&(0..tokens * packed_cut_cols(cols))).reshaped(tokens)
    }

    /// Narrows `x` [T, C] in f32. A number keeps 11 bits if it is at most 2^28 times smaller than the
    /// largest of its row.
    pub fn pack_cut(&mut self, x: &Tensor) -> Tensor {
        let packed = self.packed_cut(x.rows(), x.cols());
        self.for_each_row(1, &[x, &packed], |rows| {
            Launch::new(PACK).read("x", x.slice_rows(rows)).write("packed", packed.slice_rows(rows))
        });
        packed
    }

    /// Undoes [`pack_cut`](Self::pack_cut). A row that held any number that is not finite is all NaN.
    pub fn unpack_cut(&mut self, packed: &Tensor) -> Tensor {
        let y = self.per_token(Dtype::F32, packed.rows(), packed.cols() - QUAD);
        self.for_each_quad(y.quads(), &[&y, packed], |rows| {
            let launch = Launch::new(UNPACK).read("packed", packed.slice_rows(rows));
            launch.write("y", y.slice_rows(rows))
        });
        y
    }

    /// Launches both shaders once, for a dry run on rows of `cols`.
    pub fn launch_cut(&mut self, cols: usize) {
        let x = self.per_token(Dtype::F32, 1, cols);
        let packed = self.pack_cut(&x);
        self.unpack_cut(&packed);
    }
}

#[cfg(test)]
mod tests {
    use crate::kernels::checks;
    use crate::kernels::testing::each_setup;

    #[test]
    fn rows_of_every_size_cross_a_cut_as_on_the_cpu() {
        each_setup(checks::cut::round_trip);
    }
}
