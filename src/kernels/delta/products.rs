//! Matrix products for every head of every chunk at once.

use crate::gpu::{Launch, Tensor};
use crate::kernels::variants::DeltaVariant;
use crate::kernels::{Kernels, MatmulOrder};

/// Multiplies f32 tensors that hold a matrix for each head, side by side, and for each chunk, one
/// above the other.
#[derive(Clone, Copy)]
pub struct ChunkProducts {
    pub variant: DeltaVariant,
    pub heads: usize,
    pub chunks: usize,
}

impl ChunkProducts {
    /// `c = a b`.
    pub fn set(self, kernels: &mut Kernels, order: MatmulOrder, [a, b, c]: [&Tensor; 3]) {
        let launch = self.launch(kernels, order, a, b).write("c", c.clone());
        kernels.stream.run(launch.uint("accumulates", 0).uint("first_row", 0));
    }

    /// `c += a b`.
    pub fn add(self, kernels: &mut Kernels, order: MatmulOrder, [a, b, c]: [&Tensor; 3]) {
        let launch = self.launch(kernels, order, a, b).change("c", c.clone());
        kernels.stream.run(launch.uint("accumulates", 1).uint("first_row", 0));
    }

    /// Of the two `states` around a chunk with these `factors`, makes the later: the earlier,
    /// decayed over the chunk, plus `aᵀ b`.
    pub fn carry(self, kernels: &mut Kernels, [a, b, states]: [&Tensor; 3], factors: &Tensor) {
        let launch = self.carrying(kernels, [a, b, states], factors);
        kernels.stream.run(launch.uint("accumulates", 0).uint("first_row", states.rows() / 2));
    }

    /// Of the gradients of those two states, adds to the earlier: the later, decayed, and `aᵀ b`.
    pub fn carry_back(self, kernels: &mut Kernels, tensors: [&Tensor; 3], factors: &Tensor) {
        let launch = self.carrying(kernels, tensors, factors);
        kernels.stream.run(launch.uint("accumulates", 1).uint("first_row", 0));
    }

    fn carrying(self, kernels: &Kernels, [a, b, states]: [&Tensor; 3], factors: &Tensor) -> Launch {
        assert_eq!(self.chunks, 1);
        let launch = self.launch(kernels, MatmulOrder::Tn, a, b);
        launch.read("factors", factors.clone()).change("c", states.clone())
    }

    fn launch(self, kernels: &Kernels, order: MatmulOrder, a: &Tensor, b: &Tensor) -> Launch {
        let shapes = [a, b].map(|x| [x.rows() / self.chunks, x.cols() / self.heads]);
        let sizes @ [m, n, k] = match (order, shapes) {
            (MatmulOrder::Nt, [[m, k], [n, _]])
            | (MatmulOrder::Nn, [[m, k], [_, n]])
            | (MatmulOrder::Tn, [[k, m], [_, n]]) => [m, n, k],
        };
        assert_eq!(shapes, order.operands(sizes), "the operands of {order:?}");
        let [rows, cols] = self.variant.group_tile();
        self.variant
            .shader(kernels.operands)
            .choice("order", order.name())
            .read("a", a.clone())
            .read("b", b.clone())
            .uint("m", m)
            .uint("n", n)
            .uint("k", k)
            .groups([m.div_ceil(rows) * n.div_ceil(cols), self.heads, self.chunks])
            .flops(2 * m * n * k * self.heads * self.chunks)
    }
}
