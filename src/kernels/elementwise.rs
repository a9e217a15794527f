//! Operations that treat every number alone.

use super::{Axis, Kernels, shader};
use crate::gpu::{Dtype, Launch, Shader, Tensor};

const COMBINE: Shader = shader!("combine");
const SWIGLU: Shader = shader!("swiglu");
const MAP: Shader = shader!("map");

/// A function of one number, written in WGSL, for [`Tape::map`](crate::Tape::map).
#[derive(Clone, Copy, Debug)]
pub struct Function {
    wgsl: &'static str,
}

impl Function {
    /// GELU in the form with tanh, as GPT-2 has it.
    pub const GELU: Self = Self::new(include_str!("../../shaders/gelu.wgsl"));

    /// `wgsl` defines `fn value(x: vec4<f32>) -> vec4<f32>` and its derivative, `slope`, with the
    /// same signature. Both treat the four numbers apart.
    pub const fn new(wgsl: &'static str) -> Self {
        Self { wgsl }
    }

    fn launch(self, pass: &'static str, axis: Axis) -> Launch {
        let launch =
            Launch::new(MAP).checked().choice("pass", pass).choice("definition", self.wgsl);
        launch.uint("run", axis.run()).uint("used", axis.used())
    }
}

impl Kernels {
    /// `y = x + addend`, in any precisions.
    pub fn combine(&mut self, x: &Tensor, addend: Option<&Tensor>, y: &Tensor) {
        self.combine_scaled(1.0, x, addend, y);
    }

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

    /// `x` itself if it has that type already.
    pub fn convert(&mut self, x: &Tensor, dtype: Dtype) -> Tensor {
        if x.dtype() == dtype {
            return x.clone();
        }
        let y = self.per_token(dtype, x.rows(), x.cols());
        self.combine(x, None, &y);
        y
    }

    /// The sum, in f32 if either is.
    pub fn add(&mut self, a: &Tensor, b: &Tensor) -> Tensor {
        let dtype = if a.dtype() == b.dtype() { a.dtype() } else { Dtype::F32 };
        let sum = self.per_token(dtype, a.rows(), a.cols());
        self.combine(a, Some(b), &sum);
        sum
    }

    /// `[T, 2 C]`, the gate and then up, to `[T, C]`.
    pub fn swiglu(&mut self, x: &Tensor) -> Tensor {
        let y = self.per_token(self.operands, x.rows(), x.cols() / 2);
        self.for_each_quad(y.quads(), &[x, &y], |rows| {
            let launch = Launch::new(SWIGLU).choice("pass", "forward");
            launch.read("x", x.slice_rows(rows)).write("y", y.slice_rows(rows))
        });
        y
    }

    pub fn swiglu_backward(&mut self, x: &Tensor, dy: &Tensor) -> Tensor {
        assert_eq!([x.rows(), x.cols() / 2], dy.shape());
        self.backward_of(Launch::new(SWIGLU).choice("pass", "backward"), x, dy)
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

    fn backward_of(&mut self, launch: Launch, x: &Tensor, dy: &Tensor) -> Tensor {
        let dx = self.per_token(x.dtype(), x.rows(), x.cols());
        self.for_each_quad(dy.quads(), &[x, dy, &dx], |rows| {
            let launch = launch.clone().read("x", x.slice_rows(rows));
            launch.read("dy", dy.slice_rows(rows)).write("dx", dx.slice_rows(rows))
        });
        dx
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{Matrix, each_setup, numeric_gradient};
    use super::*;

    fn swiglu(x: &Matrix) -> Matrix {
        let width = x.cols / 2;
        Matrix::from_fn(x.rows, width, |t, c| {
            x[(t, c)] / (1.0 + (-x[(t, c)]).exp()) * x[(t, width + c)]
        })
    }

    #[test]
    fn swiglu_and_its_gradient_match_the_cpu() {
        each_setup(|kernels| {
            let mut x = Matrix::random(301, 72, 1);
            // Gates at which a careless exp would overflow.
            (x[(0, 0)], x[(0, 1)]) = (200.0, -200.0);
            let dy = Matrix::random(301, 36, 2);
            let (on_device, dy_on_device) = (x.operand(kernels), dy.operand(kernels));
            let y = kernels.swiglu(&on_device);
            swiglu(&x).assert_matches(kernels, &y);
            let dx = kernels.swiglu_backward(&on_device, &dy_on_device);
            numeric_gradient(&x, &dy, swiglu).assert_matches(kernels, &dx);
        });
    }

    #[test]
    fn gelu_and_its_gradient_match_the_cpu_also_far_from_zero() {
        let one = |x: f64| {
            0.5 * x
                * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh())
        };
        let gelu = |x: &Matrix| Matrix::from_fn(x.rows, x.cols, |t, c| one(x[(t, c)]));
        each_setup(|kernels| {
            let (mut x, dy) = (Matrix::random(50, 12, 1).times(8.0), Matrix::random(50, 12, 2));
            (x[(0, 0)], x[(1, 0)]) = (2000.0, -2000.0);
            let (on_device, dy_on_device) = (x.operand(kernels), dy.operand(kernels));
            let y = kernels.map(Function::GELU, &on_device, 12.into());
            gelu(&x).assert_matches(kernels, &y);
            let dx = kernels.map_backward(Function::GELU, &on_device, 12.into(), &dy_on_device);
            numeric_gradient(&x, &dy, gelu).assert_matches(kernels, &dx);
        });
    }

    #[test]
    fn a_mapped_function_leaves_padding_at_zero() {
        const EXP: Function = Function::new(
            "fn value(x: vec4<f32>) -> vec4<f32> { return exp(x); }
             fn slope(x: vec4<f32>) -> vec4<f32> { return exp(x); }",
        );
        let exp = |x: &Matrix| {
            Matrix::from_fn(x.rows, x.cols, |t, c| if c % 4 < 3 { x[(t, c)].exp() } else { 0.0 })
        };
        each_setup(|kernels| {
            let (x, dy, axis) =
                (Matrix::random(19, 16, 1), Matrix::random(19, 16, 2), Axis::heads(2, 6));
            let (on_device, dy_on_device) = (x.operand(kernels), dy.operand(kernels));
            let y = kernels.map(EXP, &on_device, axis);
            exp(&x).assert_matches(kernels, &y);
            let dx = kernels.map_backward(EXP, &on_device, axis, &dy_on_device);
            numeric_gradient(&x, &dy, exp).assert_matches(kernels, &dx);
        });
    }

    #[test]
    fn narrowing_rounds_to_nearest_even_down_to_subnormals() {
        each_setup(|kernels| {
            // Every f16, the point halfway to the next one, and both neighbours of that point.
            let values: Vec<f32> = (0..0x7bff_u16)
                .flat_map(|bits| {
                    let [low, high] =
                        [bits, bits + 1].map(|bits| half::f16::from_bits(bits).to_f32());
                    let tie = low.midpoint(high);
                    [-low, tie, -tie.next_up(), tie.next_down()]
                })
                .collect();
            let x = kernels.stream.allocate(Dtype::F32, values.len() / 4, 4);
            kernels.stream.upload(&x, &Dtype::F32.encode(&values));
            for dtype in [Dtype::F16, Dtype::Bf16] {
                let y = kernels.convert(&x, dtype);
                assert!(kernels.stream.download(&[y]).wait().unwrap() == dtype.encode(&values));
            }
        });
    }
}
