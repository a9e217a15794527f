//! Elementwise operations against the CPU.

use half::f16;

use super::matrix::{Matrix, numeric_gradient, require};
use crate::error::Result;
use crate::gpu::{Dtype, QUAD};
use crate::kernels::{Activation, Axis, Function, Kernels};

pub fn combine(kernels: &mut Kernels) -> Result<()> {
    let [x, addend] = [1, 2].map(|seed| Matrix::random(301, 36, seed));
    let [on_device, y] = [&x, &x].map(|x| x.operand(kernels));
    let wide = addend.wide(kernels);
    kernels.combine_scaled(1.5, &on_device, Some(&wide), &y);
    x.times(1.5).plus(&addend).compare(kernels, "the sum", &y)
}

pub fn swiglu(kernels: &mut Kernels) -> Result<()> {
    glu(kernels, Activation::Silu)
}

pub fn geglu(kernels: &mut Kernels) -> Result<()> {
    glu(kernels, Activation::Gelu)
}

fn gelu_of(x: f64) -> f64 {
    0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh())
}

pub(super) fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Gelu => gelu_of(x),
    }
}

fn glu(kernels: &mut Kernels, activation: Activation) -> Result<()> {
    let forward = |x: &Matrix| {
        let width = x.cols / 2;
        Matrix::from_fn(x.rows, width, |t, c| activate(activation, x[(t, c)]) * x[(t, width + c)])
    };
    let mut x = Matrix::random(301, 72, 1);
    let dy = Matrix::random(301, 36, 2);
    // A careless exp would overflow at these gates.
    x[(0, 0)] = 200.0;
    x[(0, 1)] = -200.0;
    let on_device = x.operand(kernels);
    let dy_on_device = dy.operand(kernels);
    let y = kernels.glu(activation, &on_device);
    forward(&x).compare(kernels, "the output", &y)?;
    let dx = kernels.glu_backward(activation, &on_device, &dy_on_device);
    numeric_gradient(&x, &dy, forward).compare(kernels, "the gradient", &dx)
}

/// GELU and its gradient must be right, also far from zero.
pub fn gelu(kernels: &mut Kernels) -> Result<()> {
    let mut x = Matrix::random(50, 12, 1).times(8.0);
    x[(0, 0)] = 2000.0;
    x[(1, 0)] = -2000.0;
    map(kernels, Function::GELU, &x, 12.into(), |x, _| gelu_of(x))
}

/// Compares `function` with `value`, which takes a number and its column.
fn map(
    kernels: &mut Kernels,
    function: Function,
    x: &Matrix,
    axis: Axis,
    value: impl Fn(f64, usize) -> f64,
) -> Result<()> {
    let forward = |x: &Matrix| Matrix::from_fn(x.rows, x.cols, |t, c| value(x[(t, c)], c));
    let dy = Matrix::random(x.rows, x.cols, 2);
    let on_device = x.operand(kernels);
    let dy_on_device = dy.operand(kernels);
    let y = kernels.map(function, &on_device, axis);
    forward(x).compare(kernels, "the output", &y)?;
    let dx = kernels.map_backward(function, &on_device, axis, &dy_on_device);
    numeric_gradient(x, &dy, forward).compare(kernels, "the gradient", &dx)
}

/// Narrowing must round to nearest even, down to subnormals.
pub fn rounding(kernels: &mut Kernels) -> Result<()> {
    // The inputs are every f16, the point halfway to the next one, and both neighbours of that
    // point.
    let around = |bits| {
        let [low, high] = [bits, bits + 1].map(|bits| f16::from_bits(bits).to_f32());
        let tie = low.midpoint(high);
        [-low, tie, -tie.next_up(), tie.next_down()]
    };
    let values: Vec<f32> = (0..0x7bff_u16).flat_map(around).collect();
    let x = kernels.stream.tensor_from(Dtype::F32, QUAD, &values);
    [Dtype::F16, Dtype::Bf16].into_iter().try_for_each(|dtype| {
        let y = kernels.convert(&x, dtype);
        let found = kernels.stream.read(&y)?;
        let right = dtype.decode(&dtype.encode(&values));
        (0..values.len()).try_for_each(|at| {
            require(found[at].to_bits() == right[at].to_bits(), || {
                format!(
                    "{:e} becomes {:e} in {}, not {:e}",
                    values[at],
                    found[at],
                    dtype.name(),
                    right[at]
                )
            })
        })
    })
}

/// Widening must keep every finite f16, also the subnormals that some drivers flush to zero.
pub fn widening(kernels: &mut Kernels) -> Result<()> {
    let with_both_signs = |bits| [1.0, -1.0].map(|sign| sign * f16::from_bits(bits).to_f32());
    let values: Vec<f32> = (0..=0x7bff_u16).flat_map(with_both_signs).collect();
    let x = kernels.stream.tensor_from(Dtype::F16, QUAD, &values);
    let y = kernels.convert(&x, Dtype::F32);
    kernels.stream.read(&y)?.into_iter().zip(values).try_for_each(|(found, right)| {
        require(found == right, || format!("the f16 {right:e} is read as {found:e}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::each_setup;

    #[test]
    fn a_scaled_sum_of_two_precisions_matches_the_cpu() {
        each_setup(combine);
    }

    #[test]
    fn both_gated_units_and_their_gradients_match_the_cpu() {
        each_setup(|kernels| swiglu(kernels).and_then(|()| geglu(kernels)));
    }

    #[test]
    fn gelu_and_its_gradient_match_the_cpu_also_far_from_zero() {
        each_setup(gelu);
    }

    #[test]
    fn a_mapped_function_leaves_padding_at_zero() {
        const EXP: Function = Function::new(
            "fn value(x: vec4<f32>) -> vec4<f32> { return exp(x); }
             fn slope(x: vec4<f32>) -> vec4<f32> { return exp(x); }",
        );
        let exp = |x: f64, col| if col % 4 < 3 { x.exp() } else { 0.0 };
        each_setup(|kernels| map(kernels, EXP, &Matrix::random(19, 16, 1), Axis::heads(2, 6), exp));
    }

    #[test]
    fn a_zipped_function_and_both_its_gradients_match_the_cpu() {
        const BLEND: Function = Function::new(
            "fn value(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> { return exp(a) * (b + 1.0); }
             fn slope_a(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> { return value(a, b); }
             fn slope_b(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> { return exp(a); }",
        );
        let blend = |a: &Matrix, b: &Matrix| {
            let value = |t, c| if c % 4 < 3 { a[(t, c)].exp() * (b[(t, c)] + 1.0) } else { 0.0 };
            Matrix::from_fn(a.rows, a.cols, value)
        };
        let [a, b, dy] = [1, 2, 3].map(|seed| Matrix::random(301, 16, seed));
        let axis = Axis::heads(2, 6);
        each_setup(|kernels| {
            let a_on_device = a.operand(kernels);
            let b_on_device = b.wide(kernels);
            let dy_on_device = dy.wide(kernels);
            let y = kernels.zip(BLEND, &a_on_device, &b_on_device, axis);
            blend(&a, &b).compare(kernels, "the output", &y)?;
            let [da, db] =
                kernels.zip_backward(BLEND, &a_on_device, &b_on_device, axis, &dy_on_device);
            numeric_gradient(&a, &dy, |a| blend(a, &b)).compare(kernels, "a's gradient", &da)?;
            numeric_gradient(&b, &dy, |b| blend(&a, b)).compare(kernels, "b's gradient", &db)
        });
    }

    #[test]
    fn narrowing_rounds_to_nearest_even_down_to_subnormals() {
        each_setup(rounding);
    }
}
