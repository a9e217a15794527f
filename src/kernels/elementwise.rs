//! Elementwise operations.

use super::shader_files::shader;
use super::{Axis, Kernels};
use crate::gpu::{Dtype, Launch, Shader, Tensor};

const COMBINE: Shader = shader!("combine" after "quads_common");
const SWIGLU: Shader = shader!("swiglu" after "gates_common", "quads_common");
const GEGLU: Shader = shader!("geglu" after "quads_common", "gelu");
const MAP: Shader = shader!("map" after "quads_common");

/// The function on the gate of a gated linear unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// The form with tanh.
    Gelu,
}

impl Activation {
    fn launch(self, pass: &'static str) -> Launch {
        let shader = match self {
            Self::Silu => SWIGLU,
            Self::Gelu => GEGLU,
        };
        Launch::new(shader).choice("pass", pass)
    }
}

/// A function written in WGSL with its derivatives, of one number for [`Tape::map`](crate::Tape::map)
/// or of two for [`Tape::zip`](crate::Tape::zip).
#[derive(Clone, Copy, Debug)]
pub struct Function {
    wgsl: &'static str,
    /// Whether it is Motley's own, which needs none of naga's checks.
    built_in: bool,
}

impl Function {
    /// GELU in the form with tanh, as GPT-2 has it.
    pub const GELU: Self = Self { wgsl: include_str!("../../shaders/gelu.wgsl"), built_in: true };

    /// For `map`, `wgsl` defines `value(x)` and its derivative `slope(x)`. For `zip` it defines
    /// `value(a, b)`, `slope_a(a, b)` and `slope_b(a, b)`. All take and give `vec4<f32>`, and treat
    /// the four numbers apart. Start any other name at its top level with `my_`: the rest are Motley's.
    pub const fn new(wgsl: &'static str) -> Self {
        Self { wgsl, built_in: false }
    }

    fn launch(self, pass: &'static str, axis: Axis) -> Launch {
        let launch = Launch::new(MAP)
            .choice("pass", pass)
            .choice("definition", self.wgsl)
            .constant("padded", usize::from(axis.used() < axis.run()))
            .uint("run", axis.run())
            .uint("used", axis.used());
        if self.built_in { launch } else { launch.with_user_code() }
    }
}

fn wider(a: &Tensor, b: &Tensor) -> Dtype {
    if a.dtype() == b.dtype() { a.dtype() } else { Dtype::F32 }
}

impl Kernels {
    /// `y = x + addend`, in any precisions.
    pub fn combine(&mut self, x: &Tensor, addend: Option<&Tensor>, y: &Tensor) {
        self.combine_scaled(1.0, x, addend, y);
    }

    /// `y = factor * x + addend`, in any precisions.
    pub fn combine_scaled(&mut self, factor: f32, x: &Tensor, addend: Option<&Tensor>, y: &Tensor) {
        let tensors: Vec<_> = [x, y].into_iter().chain(addend).collect();
        assert!(tensors.iter().all(|tensor| tensor.shape() == y.shape()));
        self.for_each_quad(y.quads(), &tensors, |rows| {
            Launch::new(COMBINE)
                .constant("scales", usize::from(factor != 1.0))
                .float("factor", factor)
                .read("x", x.slice_rows(rows))
                .read_some("addend", addend.map(|addend| addend.slice_rows(rows)))
                .write("y", y.slice_rows(rows))
        });
    }

    /// `x` in the format `dtype`. That is `x` itself if it has the format already.
    pub fn convert(&mut self, x: &Tensor, dtype: Dtype) -> Tensor {
        if x.dtype() == dtype { x.clone() } else { self.copy(x, dtype) }
    }

    pub fn copy(&mut self, x: &Tensor, dtype: Dtype) -> Tensor {
        let y = self.per_token(dtype, x.rows(), x.cols());
        self.combine(x, None, &y);
        y
    }

    /// `a + b`. The result is f32 if their formats differ.
    pub fn add(&mut self, a: &Tensor, b: &Tensor) -> Tensor {
        let sum = self.per_token(wider(a, b), a.rows(), a.cols());
        self.combine(a, Some(b), &sum);
        sum
    }

    /// `activation(gate) * up` as `[T, C]`, where `x` is `[T, 2 C]` and holds the gate and then up.
    pub fn glu(&mut self, activation: Activation, x: &Tensor) -> Tensor {
        let y = self.per_token(self.operands, x.rows(), x.cols() / 2);
        self.for_each_quad(y.quads(), &[x, &y], |rows| {
            let launch = activation.launch("forward");
            launch.read("x", x.slice_rows(rows)).write("y", y.slice_rows(rows))
        });
        y
    }

    pub fn glu_backward(&mut self, activation: Activation, x: &Tensor, dy: &Tensor) -> Tensor {
        assert_eq!([x.rows(), x.cols() / 2], dy.shape());
        self.backward_of(activation.launch("backward"), x, dy)
    }

    pub fn map(&mut self, function: Function, x: &Tensor, axis: Axis) -> Tensor {
        let y = self.per_token(x.dtype(), x.rows(), x.cols());
        self.for_each_quad(y.quads(), &[x, &y], |rows| {
            let launch = function.launch("forward", axis);
            launch.read("x", x.slice_rows(rows)).write("y", y.slice_rows(rows))
        });
        y
    }

    pub fn map_backward(
        &mut self,
        function: Function,
        x: &Tensor,
        axis: Axis,
        dy: &Tensor,
    ) -> Tensor {
        assert_eq!(x.shape(), dy.shape());
        self.backward_of(function.launch("backward", axis), x, dy)
    }

    /// `function` of each pair of numbers. The result is f32 if the formats of `a` and `b` differ.
    pub fn zip(&mut self, function: Function, a: &Tensor, b: &Tensor, axis: Axis) -> Tensor {
        assert_eq!(a.shape(), b.shape());
        let y = self.per_token(wider(a, b), a.rows(), a.cols());
        self.for_each_quad(y.quads(), &[a, b, &y], |rows| {
            let launch = function.launch("zip forward", axis).write("y", y.slice_rows(rows));
            launch.read("a", a.slice_rows(rows)).read("b", b.slice_rows(rows))
        });
        y
    }

    pub fn zip_backward(
        &mut self,
        function: Function,
        a: &Tensor,
        b: &Tensor,
        axis: Axis,
        dy: &Tensor,
    ) -> [Tensor; 2] {
        assert_eq!([a.shape(), b.shape()], [dy.shape(); 2]);
        let [da, db] = [a, b].map(|x| self.per_token(x.dtype(), x.rows(), x.cols()));
        self.for_each_quad(dy.quads(), &[a, b, dy, &da, &db], |rows| {
            function
                .launch("zip backward", axis)
                .read("a", a.slice_rows(rows))
                .read("b", b.slice_rows(rows))
                .read("dy", dy.slice_rows(rows))
                .write("da", da.slice_rows(rows))
                .write("db", db.slice_rows(rows))
        });
        [da, db]
    }

    fn backward_of(&mut self, launch: Launch, x: &Tensor, dy: &Tensor) -> Tensor {
        let dx = self.per_token(x.dtype(), x.rows(), x.cols());
        self.for_each_quad(dy.quads(), &[x, dy, &dx], |rows| {
            let launch = launch.clone().read("x", x.slice_rows(rows));
            launch.read("dy", dy.slice_rows(rows)).write("dx", dx.slice_rows(rows))
        });
        dx
    }
}
