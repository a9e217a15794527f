//! Routing, and the work on sorted rows, against the CPU.

use super::matrix::{Matrix, add_scaled, numeric_gradient, require};
use crate::error::Result;
use crate::gpu::{QUAD, Tensor};
use crate::kernels::{ExpertTally, ExpertUse, Kernels, Router, Routing};

/// One row of the sorted order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Choice {
    expert: usize,
    token: usize,
}

/// A router's work, on the CPU and on a device.
struct Routed {
    router: Router,
    logits: Matrix,
    sorted: Vec<Choice>,
    routing: Routing,
}

impl Routed {
    /// The logits take few values, so many are tied, and nobody chooses the second expert.
    fn new(
        kernels: &mut Kernels,
        router: Router,
        tokens: usize,
        tally: Option<&ExpertTally>,
    ) -> Self {
        let drawn = Matrix::random(tokens, router.experts, 1);
        let logits = Matrix::from_fn(tokens, router.experts, |token, expert| match expert {
            1 => -9.0,
            _ => (drawn[(token, expert)] * 6.0).round() / 2.0 - 4.0,
        });
        let mut sorted = Vec::new();
        for token in 0..tokens {
            let mut experts: Vec<_> = (0..router.experts).collect();
            experts.sort_by(|&a, &b| logits[(token, b)].total_cmp(&logits[(token, a)]));
            sorted.extend(experts[..router.chosen].iter().map(|&expert| Choice { expert, token }));
        }
        sorted.sort();
        let padded = logits.widened_to(router.experts.next_multiple_of(QUAD)).wide(kernels);
        let routing = kernels.route(router, &padded, tally);
        Self { router, logits, sorted, routing }
    }

    /// Each token's weight of each expert, if its logits were these and its choices the same.
    fn weights(&self, logits: &Matrix) -> Matrix {
        let probabilities = softmax(logits);
        let mut weights = Matrix::zeros(logits.rows, logits.cols);
        for &Choice { expert, token } in &self.sorted {
            weights[(token, expert)] = probabilities[(token, expert)];
        }
        if self.router.normalizes { normalized(weights) } else { weights }
    }

    /// Uploads sorted rows in the shape that launchers take.
    fn shaped(&self, rows: Tensor) -> Tensor {
        rows.reshaped(self.logits.rows)
    }

    fn compare(
        &self,
        kernels: &mut Kernels,
        what: &str,
        right: &Matrix,
        found: &Tensor,
    ) -> Result<()> {
        right.compare(kernels, what, &self.routing.rows_of(found))
    }
}

fn normalized(mut matrix: Matrix) -> Matrix {
    for row in matrix.values.chunks_mut(matrix.cols) {
        let sum: f64 = row.iter().sum();
        row.iter_mut().for_each(|value| *value /= sum);
    }
    matrix
}

fn softmax(logits: &Matrix) -> Matrix {
    normalized(Matrix::from_fn(logits.rows, logits.cols, |row, col| logits[(row, col)].exp()))
}

fn read_quads(kernels: &mut Kernels, tensor: &Tensor) -> Result<Vec<[u32; QUAD]>> {
    let bytes = kernels.stream.download(std::slice::from_ref(tensor)).wait()?;
    Ok(bytemuck::pod_collect_to_vec(&bytes))
}

/// The choices, their order, their weights and their tally.
pub fn route(kernels: &mut Kernels, router: Router, tokens: usize) -> Result<()> {
    let tally = ExpertTally::new(kernels, router.experts);
    let routed = Routed::new(kernels, router, tokens, Some(&tally));
    let Routed { logits, sorted, routing, .. } = &routed;
    let used = ExpertUse::from_tally(&tally.download(kernels).wait()?);
    for (expert, [start, end, ..]) in read_quads(kernels, &routing.spans)?.into_iter().enumerate() {
        let right =
            [expert, expert + 1].map(|next| sorted.partition_point(|own| own.expert < next));
        require([start as usize, end as usize] == right, || {
            format!("expert {expert} has the rows {start}..{end}, not {right:?}")
        })?;
        require(used.choices[expert] == u64::from(end - start), || {
            format!("the tally of expert {expert} is {}, not {}", used.choices[expert], end - start)
        })?;
    }
    let mut weights = Matrix::zeros(tokens, router.experts);
    for (&Choice { expert, token }, [found, weight, ..]) in
        sorted.iter().zip(read_quads(kernels, &routing.sources)?)
    {
        require(found as usize == token, || {
            format!("expert {expert} got the token {found} in place of {token}")
        })?;
        weights[(token, expert)] = f32::from_bits(weight).into();
    }
    routed.weights(logits).compare_with(kernels, "the weights", &weights)?;
    let sums = Matrix { rows: 1, cols: router.experts, values: used.probabilities };
    let right = Matrix::from_fn(1, tokens, |_, _| 1.0).product(&softmax(logits));
    right.compare_with(kernels, "the sums of the probabilities", &sums)
}

/// The gradient of the logits, with and without the balance loss.
pub fn route_backward(kernels: &mut Kernels, router: Router, tokens: usize) -> Result<()> {
    const SEED: f32 = 0.5;
    let routed = Routed::new(kernels, router, tokens, None);
    let Routed { logits, sorted, routing, .. } = &routed;
    let cols = routing.probabilities.cols();
    let d_weights = Matrix::random(tokens, router.experts, 2);
    let d_sorted = Matrix::from_fn(sorted.len(), QUAD, |row, _| {
        d_weights[(sorted[row].token, sorted[row].expert)]
    });
    let d_sorted = routed.shaped(d_sorted.wide(kernels));
    let of_weights = numeric_gradient(logits, &d_weights, |logits| routed.weights(logits));
    let found = kernels.route_backward(routing, &d_sorted, None);
    of_weights.widened_to(cols).compare(kernels, "the logits' gradient", &found)?;

    let slopes = Matrix::padded(1, router.experts, 3);
    let of_each =
        Matrix::from_fn(tokens, router.experts, |_, expert| slopes[(0, expert)] * f64::from(SEED));
    let balanced = of_weights.plus(&numeric_gradient(logits, &of_each, softmax));
    let slopes = slopes.wide(kernels);
    let found = kernels.route_backward(routing, &d_sorted, Some((&slopes, SEED)));
    balanced.widened_to(cols).compare(kernels, "the logits' gradient with a balance loss", &found)
}

/// Rows on their way to the experts and back.
pub fn dispatch_and_collect(kernels: &mut Kernels, router: Router, tokens: usize) -> Result<()> {
    const WIDTH: usize = 12;
    let routed = Routed::new(kernels, router, tokens, None);
    let Routed { sorted, routing, .. } = &routed;
    let x = Matrix::random(tokens, WIDTH, 2);
    let x_tensor = x.wide(kernels);
    let copies = Matrix::from_fn(sorted.len(), WIDTH, |row, col| x[(sorted[row].token, col)]);
    let found = kernels.dispatch(routing, &x_tensor);
    routed.compare(kernels, "the sorted rows", &copies, &found)?;

    let rows = Matrix::random(sorted.len(), WIDTH, 3);
    let mut sums = x;
    for (row, choice) in sorted.iter().enumerate() {
        add_scaled(sums.row_mut(choice.token), 1.0, rows.row(row));
    }
    let rows = routed.shaped(rows.operand(kernels));
    let found = kernels.collect(routing, &rows, Some(&x_tensor));
    sums.compare(kernels, "the collected rows", &found)
}

pub fn weighted_swiglu(kernels: &mut Kernels) -> Result<()> {
    const INNER: usize = 20;
    let routed = Routed::new(kernels, Router { experts: 5, chosen: 2, normalizes: true }, 9, None);
    let Routed { logits, sorted, routing, .. } = &routed;
    let weights = routed.weights(logits);
    let plain = |x: &Matrix| {
        Matrix::from_fn(x.rows, INNER, |row, col| {
            x[(row, col)] / (1.0 + (-x[(row, col)]).exp()) * x[(row, INNER + col)]
        })
    };
    let weighted = |x: &Matrix| {
        let y = plain(x);
        Matrix::from_fn(x.rows, INNER, |row, col| {
            weights[(sorted[row].token, sorted[row].expert)] * y[(row, col)]
        })
    };
    let x = Matrix::random(sorted.len(), 2 * INNER, 2).times(4.0);
    let dy = Matrix::random(sorted.len(), INNER, 3);
    let [x_tensor, dy_tensor] = [&x, &dy].map(|rows| routed.shaped(rows.operand(kernels)));
    let y = kernels.weighted_swiglu(routing, &x_tensor);
    routed.compare(kernels, "the output", &weighted(&x), &y)?;

    let [dx, d_weights] = kernels.weighted_swiglu_backward(routing, &x_tensor, &dy_tensor);
    routed.compare(kernels, "the input's gradient", &numeric_gradient(&x, &dy, weighted), &dx)?;
    let y = plain(&x);
    let right = Matrix::from_fn(x.rows, 1, |row, _| super::matrix::dot(y.row(row), dy.row(row)));
    routed.compare(kernels, "the weights' gradient", &right.widened_to(QUAD), &d_weights)
}

/// All but the weighted SwiGLU, with and without normalised weights.
pub fn whole(kernels: &mut Kernels) -> Result<()> {
    for normalizes in [false, true] {
        let router = Router { experts: 7, chosen: 3, normalizes };
        route(kernels, router, 101)?;
        route_backward(kernels, router, 13)?;
    }
    dispatch_and_collect(kernels, Router { experts: 7, chosen: 3, normalizes: true }, 50)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::Dtype;
    use crate::kernels::testing::{cramped_gpu, plain_kernels, shared_tuning};

    #[test]
    fn more_choices_than_a_binding_holds_are_sorted_and_collected() {
        let kernels = &mut Kernels::new(&shared_tuning(cramped_gpu(), Dtype::F32));
        let router = Router { experts: 6, chosen: 3, normalizes: false };
        route(kernels, router, 1500).unwrap();
        route_backward(kernels, router, 900).unwrap();
        dispatch_and_collect(kernels, router, 900).unwrap();
    }

    #[test]
    fn the_most_experts_and_choices_stay_within_the_loop_limit_of_mesa_22() {
        let router =
            Router { experts: Router::MOST_EXPERTS, chosen: Router::MOST_CHOSEN, normalizes: true };
        route(&mut plain_kernels(Dtype::F32), router, 3).unwrap();
    }

    #[test]
    fn logits_that_are_not_numbers_still_give_each_token_its_experts() {
        let kernels = &mut plain_kernels(Dtype::F32);
        let logits = [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY].repeat(5);
        let logits = kernels.stream.tensor_from(Dtype::F32, QUAD, &logits);
        let routing =
            kernels.route(Router { experts: 4, chosen: 4, normalizes: true }, &logits, None);
        let spans = read_quads(kernels, &routing.spans).unwrap();
        assert_eq!(spans, [[0, 5, 0, 0], [5, 10, 0, 0], [10, 15, 0, 0], [15, 20, 0, 0]]);
    }
}
