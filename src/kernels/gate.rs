//! Gates on a mixer's output, and taking attention's gates out of its projection.

use super::shader_files::shader;
use super::{Heads, Kernels};
use crate::gpu::{Launch, QUAD, Shader, Tensor};

const GATE: Shader = shader!("gate" after "gates_common", "quads_common");
const QUERY_GATES: Shader = shader!("query_gates" after "quads_common");

/// The function of a gate that multiplies a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    Sigmoid,
    Silu,
}

impl Gate {
    fn launch(self, pass: &'static str) -> Launch {
        Launch::new(GATE).choice("pass", pass).constant("silu", usize::from(self == Self::Silu))
    }
}

fn query_gates(pass: &'static str, heads: Heads) -> Launch {
    Launch::new(QUERY_GATES)
        .choice("pass", pass)
        .uint("head_quads", heads.head_cols() / QUAD)
        .uint("gate_quads", heads.query_axis().stored() / QUAD)
}

impl Kernels {
    /// `x * function(gate)`.
    pub fn gate(&mut self, function: Gate, x: &Tensor, gate: &Tensor) -> Tensor {
        assert_eq!(x.shape(), gate.shape());
        let y = self.per_token(self.operands, x.rows(), x.cols());
        self.for_each_quad(y.quads(), &[x, gate, &y], |rows| {
            let launch = function.launch("forward").read("x", x.slice_rows(rows));
            launch.read("gate", gate.slice_rows(rows)).write("y", y.slice_rows(rows))
        });
        y
    }

    /// The gradients of `x` and of `gate`.
    pub fn gate_backward(
        &mut self,
        function: Gate,
        x: &Tensor,
        gate: &Tensor,
        dy: &Tensor,
    ) -> [Tensor; 2] {
        assert_eq!([x.shape(), gate.shape()], [dy.shape(); 2]);
        let [dx, d_gate] = [(); 2].map(|()| self.per_token(self.operands, x.rows(), x.cols()));
        self.for_each_quad(dy.quads(), &[x, gate, dy, &dx, &d_gate], |rows| {
            function
                .launch("backward")
                .read("x", x.slice_rows(rows))
                .read("gate", gate.slice_rows(rows))
                .read("dy", dy.slice_rows(rows))
                .write("dx", dx.slice_rows(rows))
                .write("d_gate", d_gate.slice_rows(rows))
        });
        [dx, d_gate]
    }

    /// Splits a projection in which each query head is followed by its gate into attention's input
    /// and the gates.
    pub fn split_query_gates(&mut self, mixed: &Tensor, heads: Heads) -> [Tensor; 2] {
        let [qkv, gates] = [heads.qkv_cols(), heads.query_axis().stored()]
            .map(|cols| self.per_token(self.operands, mixed.rows(), cols));
        assert_eq!(mixed.cols(), qkv.cols() + gates.cols());
        self.for_each_quad(mixed.quads(), &[mixed, &qkv, &gates], |rows| {
            let launch = query_gates("split", heads).read("mixed", mixed.slice_rows(rows));
            launch.write("qkv", qkv.slice_rows(rows)).write("gates", gates.slice_rows(rows))
        });
        [qkv, gates]
    }

    /// The reverse of [`split_query_gates`](Self::split_query_gates), and so its backward pass.
    pub fn join_query_gates(&mut self, qkv: &Tensor, gates: &Tensor, heads: Heads) -> Tensor {
        let mixed = self.per_token(self.operands, qkv.rows(), qkv.cols() + gates.cols());
        self.for_each_quad(mixed.quads(), &[&mixed, qkv, gates], |rows| {
            let launch = query_gates("join", heads).write("mixed", mixed.slice_rows(rows));
            launch.read("qkv", qkv.slice_rows(rows)).read("gates", gates.slice_rows(rows))
        });
        mixed
    }
}
