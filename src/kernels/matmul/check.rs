//! The trial that a variant must pass on a device before it is used there.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Form, Order, Product, Variant};
use crate::error::Result;
use crate::gpu::{Dtype, Stream};

/// Past one tile of every variant in each direction, and a multiple of none.
const AWKWARD: [usize; 3] = [132, 140, 76];

/// A product of small whole numbers, whose sums are exact in any order.
pub struct Trial {
    pub product: Product,
    values: [Vec<f32>; 3],
}

impl Trial {
    pub fn new(stream: &mut Stream, form: Form, sizes @ [m, n, k]: [usize; 3]) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let [a, b] = form.order.operands(sizes);
        // Short sums pass 2048, where one kept in f16 would lose its last bit. Long ones, for
        // timing, must not overflow.
        let largest = if k <= AWKWARD[2] { 24 } else { 8 };
        let values = [a, b, [m, n]].map(|[rows, cols]| {
            (0..rows * cols).map(|_| random.random_range(-8..=largest) as f32).collect::<Vec<_>>()
        });
        let product = Product {
            order: form.order,
            a: stream.tensor_from(form.operands, a[1], &values[0]),
            b: stream.tensor_from(form.operands, b[1], &values[1]),
            c: stream.tensor_from(form.output, n, &values[2]),
            accumulate: form.accumulate,
            residual: form.residual.map(|dtype| stream.tensor_from(dtype, n, &values[2])),
        };
        Self { product, values }
    }

    /// What `c` must hold after one run.
    pub fn answer(&self) -> Vec<f32> {
        let ([a, b, addend], form) = (&self.values, self.product.form());
        let sizes @ [m, n, k] = self.product.sizes();
        let [[_, a_cols], [_, b_cols]] = form.order.operands(sizes);
        let adds = form.accumulate || form.residual.is_some();
        let mut c = if adds { addend.clone() } else { vec![0.0; m * n] };
        for (index, sum) in c.iter_mut().enumerate() {
            for term in 0..k {
                let [in_a, in_b] = form.order.operands([index / n, index % n, term]);
                *sum += a[in_a[0] * a_cols + in_a[1]] * b[in_b[0] * b_cols + in_b[1]];
            }
        }
        form.output.decode(&form.output.encode(&c))
    }
}

/// Whether the variant compiles and gives the exact answer. An error means the device is gone.
pub fn gives_right_answer(stream: &mut Stream, variant: Variant, form: Form) -> Result<bool> {
    // The tokens of a microbatch can be any number; widths are whole quads.
    let mut sizes = AWKWARD;
    sizes[if form.order == Order::Tn { 2 } else { 0 }] -= 1;
    let trial = Trial::new(stream, form, sizes);
    if stream.compile(&variant.launch(&trial.product)).is_err() {
        return Ok(false);
    }
    trial.product.run(variant, stream);
    Ok(stream.read(&trial.product.c)? == trial.answer())
}

impl Form {
    /// The form in which training uses this order most.
    pub fn usual(order: Order, operands: Dtype) -> Self {
        let accumulate = order == Order::Tn;
        let output = if accumulate { Dtype::F32 } else { operands };
        Self { order, operands, output, accumulate, residual: None }
    }
}
