//! Gates against the CPU.

use super::matrix::{Matrix, numeric_gradient};
use crate::error::Result;
use crate::kernels::{Gate, Heads, Kernels};

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn both_functions(kernels: &mut Kernels) -> Result<()> {
    let [x, gate, dy] = [1, 2, 3].map(|seed| Matrix::random(270, 12, seed));
    let mut gate = gate.times(8.0);
    gate.row_mut(0)[..2].copy_from_slice(&[-200.0, 200.0]);
    for function in [Gate::Sigmoid, Gate::Silu] {
        let open = |gate: f64| sigmoid(gate) * if function == Gate::Silu { gate } else { 1.0 };
        let gated = |x: &Matrix, gate: &Matrix| {
            Matrix::from_fn(x.rows, x.cols, |row, col| x[(row, col)] * open(gate[(row, col)]))
        };
        let [x_tensor, gate_tensor, dy_tensor] = [&x, &gate, &dy].map(|own| own.operand(kernels));
        let y = kernels.gate(function, &x_tensor, &gate_tensor);
        gated(&x, &gate).compare(kernels, "the output", &y)?;
        let [dx, d_gate] = kernels.gate_backward(function, &x_tensor, &gate_tensor, &dy_tensor);
        gated(&dy, &gate).compare(kernels, "the input's gradient", &dx)?;
        let right = numeric_gradient(&gate, &dy, |gate| gated(&x, gate));
        right.compare(kernels, "the gate's gradient", &d_gate)?;
    }
    Ok(())
}

pub fn split_and_join(kernels: &mut Kernels) -> Result<()> {
    let heads = Heads::new(3, 1, 8);
    let mixed = Matrix::random(200, 64, 1);
    let runs = |starts: &[usize]| {
        let number = |row, col: usize| mixed[(row, starts[col / 8] + col % 8)];
        Matrix::from_fn(mixed.rows, 8 * starts.len(), number)
    };
    let tensor = mixed.operand(kernels);
    let [qkv, gates] = kernels.split_query_gates(&tensor, heads);
    runs(&[0, 16, 32, 48, 56]).compare(kernels, "attention's input", &qkv)?;
    runs(&[8, 24, 40]).compare(kernels, "the gates", &gates)?;
    let joined = kernels.join_query_gates(&qkv, &gates, heads);
    mixed.compare(kernels, "the joined projection", &joined)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::each_setup;

    #[test]
    fn gates_and_their_gradients_match_the_cpu() {
        each_setup(|kernels| both_functions(kernels).and_then(|()| split_and_join(kernels)));
    }
}
