//! The chunked delta rule against its plain recurrence on the CPU.

use std::ops::Range;

use super::convolution;
use super::gate::sigmoid;
use super::matrix::{Matrix, add_scaled, dot, packed};
use crate::error::Result;
use crate::kernels::{Axis, DeltaHeads, DeltaRule, Kernels, Packed};

/// Neither size is whole quads, and nor is the number of value heads.
const HEADS: DeltaHeads = DeltaHeads { keys: 2, values: 6, key_dim: 6, value_dim: 3 };
/// What is added to the squared length of a query or a key.
const EPS: f64 = 1e-6;

/// Random numbers on `axis`, with zeros in its padding.
fn random_on(axis: Axis, rows: usize, seed: u64) -> Matrix {
    let values = Matrix::padded(rows * axis.size() / axis.used(), axis.used(), seed).values;
    Matrix { rows, cols: axis.stored(), values }
}

/// A vector's direction, and the factor that made it from the vector.
fn normalised(x: &[f64]) -> (Vec<f64>, f64) {
    let factor = (dot(x, x) + EPS).sqrt().recip();
    (x.iter().map(|x| x * factor).collect(), factor)
}

/// What one token did to one head's state, which has a row for each number of a key.
struct TokenStep {
    alpha: f64,
    beta: f64,
    /// The state after its decay, and before the update.
    decayed: Matrix,
    /// The value, less what the decayed state holds for the key.
    error: Vec<f64>,
    state: Matrix,
}

/// The inputs of the delta rule, with the CPU's output and gradients.
pub struct DeltaCheck {
    heads: DeltaHeads,
    packed: Packed,
    qkv: Matrix,
    gates: Matrix,
    log_rate: Matrix,
    bias: Matrix,
    d_out: Matrix,
    out: Matrix,
    d_qkv: Matrix,
    d_gates: Matrix,
    d_log_rate: Matrix,
}

impl DeltaCheck {
    /// Examples of these `lengths`, in heads whose rates of decay have logarithms in `log_rates`.
    pub fn new(heads: DeltaHeads, lengths: &[usize], log_rates: Range<f64>) -> Self {
        let packed = packed(lengths, 2, 1);
        let tokens = packed.ids().len();
        let vector = Axis::from(heads.values);
        let step = (log_rates.end - log_rates.start) / heads.values as f64;
        let log_rate = |_, head| f64::from((log_rates.start + step * head as f64) as f32);
        let zeros = |axis: Axis| Matrix::zeros(tokens, axis.stored());
        let mut check = Self {
            heads,
            packed: packed.clone(),
            qkv: random_on(heads.qkv_axis(), tokens, 1),
            gates: random_on(heads.gates_axis(), tokens, 2).times(2.0),
            log_rate: Matrix::from_fn(1, heads.values, log_rate).widened_to(vector.stored()),
            bias: random_on(vector, 1, 3),
            d_out: random_on(heads.value_axis(), tokens, 4),
            out: zeros(heads.value_axis()),
            d_qkv: zeros(heads.qkv_axis()),
            d_gates: zeros(heads.gates_axis()),
            d_log_rate: zeros(vector),
        };
        for (example, head) in itertools::iproduct!(packed.examples(), 0..heads.values) {
            let steps = check.forward(example.clone(), head);
            check.backward(example.clone(), head, steps);
        }
        check
    }

    /// Where a value head's query, key and value lie in `qkv`, and its output in `out`.
    fn columns(&self, head: usize) -> [Range<usize>; 4] {
        let heads = self.heads;
        let key_head = head / (heads.values / heads.keys);
        let run = |first: usize, index: usize, cols: usize| {
            first + index * cols..first + (index + 1) * cols
        };
        [
            run(0, key_head, heads.key_cols()),
            run(0, heads.keys + key_head, heads.key_cols()),
            run(heads.first_value_col(), head, heads.value_cols()),
            run(0, head, heads.value_cols()),
        ]
    }

    /// A head's rate of decay, and the argument of a token's softplus.
    fn decay_terms(&self, token: usize, head: usize) -> [f64; 2] {
        let a = self.gates[(token, self.bias.cols + head)];
        [self.log_rate[(0, head)].exp(), a + self.bias[(0, head)]]
    }

    fn forward(&mut self, example: Range<usize>, head: usize) -> Vec<TokenStep> {
        let [in_q, in_k, in_v, in_out] = self.columns(head);
        let scale = (self.heads.key_dim as f64).sqrt().recip();
        let mut state = Matrix::zeros(in_k.len(), in_v.len());
        let step = |token| {
            let row = self.qkv.row(token);
            let [q, k] = [&in_q, &in_k].map(|cols| normalised(&row[cols.clone()]).0);
            let [rate, a] = self.decay_terms(token, head);
            let alpha = (-rate * a.exp().ln_1p()).exp();
            let beta = sigmoid(self.gates[(token, head)]);
            let decayed = state.times(alpha);
            let mut error = row[in_v.clone()].to_vec();
            (0..k.len()).for_each(|i| add_scaled(&mut error, -k[i], decayed.row(i)));
            state = decayed.clone();
            for i in 0..k.len() {
                add_scaled(state.row_mut(i), beta * k[i], &error);
                let out = &mut self.out.row_mut(token)[in_out.clone()];
                add_scaled(out, scale * q[i], state.row(i));
            }
            TokenStep { alpha, beta, decayed, error, state: state.clone() }
        };
        example.map(step).collect()
    }

    fn backward(&mut self, example: Range<usize>, head: usize, steps: Vec<TokenStep>) {
        let [in_q, in_k, in_v, in_out] = self.columns(head);
        let scale = (self.heads.key_dim as f64).sqrt().recip();
        let mut d_state = Matrix::zeros(in_k.len(), in_v.len());
        for (token, TokenStep { alpha, beta, decayed, error, state }) in example.zip(steps).rev() {
            let [(q, q_factor), (k, k_factor)] =
                [&in_q, &in_k].map(|cols| normalised(&self.qkv.row(token)[cols.clone()]));
            let d_out = &self.d_out.row(token)[in_out.clone()];
            let mut d_update = vec![0.0; error.len()];
            let mut dq = vec![0.0; k.len()];
            let mut dk = vec![0.0; k.len()];
            for i in 0..k.len() {
                dq[i] = scale * dot(state.row(i), d_out);
                add_scaled(d_state.row_mut(i), scale * q[i], d_out);
                add_scaled(&mut d_update, k[i], d_state.row(i));
            }
            for i in 0..k.len() {
                dk[i] = beta * (dot(d_state.row(i), &error) - dot(decayed.row(i), &d_update));
                add_scaled(d_state.row_mut(i), -beta * k[i], &d_update);
            }
            let d_log_alpha = dot(&d_state.values, &decayed.values);
            d_state = d_state.times(alpha);

            let [rate, a] = self.decay_terms(token, head);
            self.d_gates[(token, head)] = dot(&d_update, &error) * beta * (1.0 - beta);
            self.d_gates[(token, self.bias.cols + head)] = -d_log_alpha * rate * sigmoid(a);
            self.d_log_rate[(token, head)] = -d_log_alpha * rate * a.exp().ln_1p();
            let d_row = self.d_qkv.row_mut(token);
            add_scaled(&mut d_row[in_v.clone()], beta, &d_update);
            for (cols, unit, factor, d) in [(&in_q, q, q_factor, dq), (&in_k, k, k_factor, dk)] {
                add_scaled(&mut d_row[cols.clone()], factor, &d);
                add_scaled(&mut d_row[cols.clone()], -factor * dot(&unit, &d), &unit);
            }
        }
    }

    fn upload(&self, kernels: &mut Kernels) -> DeltaRule {
        DeltaRule {
            heads: self.heads,
            qkv: self.qkv.operand(kernels),
            gates: self.gates.operand(kernels),
            log_rate: self.log_rate.wide(kernels),
            bias: self.bias.wide(kernels),
            tokens: kernels.upload_tokens(&self.packed),
        }
    }

    pub fn run(&self, kernels: &mut Kernels) -> Result<()> {
        let rule = self.upload(kernels);
        let [out, kept] = kernels.delta_rule(&rule);
        self.out.compare(kernels, "the output", &out)?;
        let d_out = self.d_out.operand(kernels);
        let found = kernels.delta_rule_backward(&rule, &kept, &d_out);
        self.d_qkv.compare(kernels, "the input's gradient", &found.qkv)?;
        // Each of these numbers is one sum whose terms may cancel, so it is judged beside those of
        // its head's other tokens.
        for (what, right, found) in [
            ("the gates' gradient by head", &self.d_gates, &found.gates),
            ("the rate's gradient by head", &self.d_log_rate, &found.log_rate),
        ] {
            let found = Matrix::read(kernels, found)?.transposed();
            right.transposed().compare_with(kernels, what, &found)?;
        }
        Ok(())
    }
}

pub fn packed_examples(kernels: &mut Kernels) -> Result<()> {
    DeltaCheck::new(HEADS, &[33, 1, 130], -6.0..3.0).run(kernels)
}

/// One text that goes through the convolution and the delta rule in pieces, as in generation.
pub fn in_pieces(kernels: &mut Kernels) -> Result<()> {
    let pieces = [0..2, 2..3, 3..75, 75..76, 76..81];
    convolution::in_pieces(kernels, &pieces, 4)?;
    let check = DeltaCheck::new(HEADS, &[81], -6.0..3.0);
    let whole = check.upload(kernels);
    let mut found = Matrix { values: Vec::new(), ..check.out };
    let mut state = None;
    for piece in &pieces {
        let rule = DeltaRule {
            qkv: whole.qkv.slice_rows(piece),
            gates: whole.gates.slice_rows(piece),
            tokens: kernels.upload_tokens(&Packed::continuing(piece.start, &vec![0; piece.len()])),
            ..whole.clone()
        };
        let out = kernels.delta_rule_on(&rule, &mut state);
        found.values.extend(Matrix::read(kernels, &out)?.values);
    }
    check.out.compare_with(kernels, "the cached delta rule", &found)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::Dtype;
    use crate::kernels::MatmulOrder;
    use crate::kernels::testing::{each_setup, each_variant, plain_kernels};
    use crate::kernels::tuning::Operation;

    #[test]
    fn the_state_crosses_chunks_and_slabs_and_starts_afresh_at_each_example() {
        // Examples start at a chunk's first and last token, and the longest passes a slab's end.
        let check = DeltaCheck::new(HEADS, &[64, 63, 1, 2, 1, 450, 30], -8.0..3.0);
        each_setup(|kernels| check.run(kernels).and_then(|()| in_pieces(kernels)));
    }

    #[test]
    fn heads_that_all_forget_at_once_keep_their_tiny_gradients() {
        let kernels = &mut plain_kernels(Dtype::F32);
        let mut check = DeltaCheck::new(HEADS, &[70, 9], 5.0..12.0);
        let largest = check.d_log_rate.values.iter().fold(0.0, |most, d| d.abs().max(most));
        assert!(0.0 < largest && largest < 1e-3, "{largest}");
        check.run(kernels).unwrap();
        check = DeltaCheck::new(HEADS, &[70, 9], 30.0..60.0);
        check.run(kernels).unwrap();
    }

    #[test]
    fn heads_of_a_real_size_are_right_beside_every_variant_of_the_products() {
        let heads = DeltaHeads { keys: 1, values: 2, key_dim: 128, value_dim: 128 };
        let check = DeltaCheck::new(heads, &[67], -5.0..1.0);
        let seen = std::cell::RefCell::new(Vec::new());
        each_variant(&[Operation::Product(MatmulOrder::Nt)], |kernels, variant| {
            let kind = (kernels.operands, variant.subgroup());
            if seen.borrow().contains(&kind) {
                return Ok(());
            }
            seen.borrow_mut().push(kind);
            check.run(kernels)
        });
    }
}
