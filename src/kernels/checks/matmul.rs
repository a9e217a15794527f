//! Matrix products against the CPU.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::matrix::{Matrix, require};
use crate::error::Result;
use crate::kernels::Kernels;
use crate::kernels::matmul::{Addend, Form, Order, Product, Split, Variant};

/// Past one tile of every variant in each direction, and a multiple of none.
const AWKWARD: [usize; 3] = [132, 140, 76];
const AWKWARD_IN_PAIRS: [usize; 3] = [136, 152, 88];

/// A product of small whole numbers, whose sums are exact in any order.
struct Trial {
    product: Product,
    /// Of `a`, of `b`, and of `c` and each addend.
    values: [Vec<f32>; 3],
}

impl Trial {
    fn new(kernels: &mut Kernels, form: Form) -> Self {
        // The tokens of a microbatch can be any number; widths are whole quads.
        let mut sizes = if form.paired { AWKWARD_IN_PAIRS } else { AWKWARD };
        sizes[if form.order == Order::Tn { 2 } else { 0 }] -= 1;
        let ([m, n, k], [a, b]) = (sizes, form.order.operands(sizes));
        let mut random = ChaCha8Rng::seed_from_u64(0);
        // Sums pass 2048, where one kept in f16 would lose its last bit.
        let values = [a, b, [m, n]].map(|[rows, cols]| {
            (0..rows * cols).map(|_| random.random_range(-8..=24) as f32).collect::<Vec<_>>()
        });
        let (stream, operands, terms) = (&mut kernels.stream, kernels.operands, Split::ROUND_TERMS);
        let product = Product {
            order: form.order,
            a: stream.tensor_from(operands, a[1], &values[0]),
            b: stream.tensor_from(operands, b[1], &values[1]),
            c: stream.tensor_from(form.output, n, &values[2]),
            accumulate: form.accumulate,
            addends: form
                .addends
                .into_iter()
                .flatten()
                .map(|of| stream.tensor_from(of, n, &values[2]))
                .collect(),
            split: form.split.then(|| Split { terms, most_parts: k.div_ceil(terms) }),
        };
        Self { product, values }
    }

    /// What `c` must hold after one run.
    fn answer(&self) -> Vec<f32> {
        let ([a, b, addend], Product { order, c, accumulate, addends, .. }) =
            (&self.values, &self.product);
        let [m, n, k] = self.product.sizes();
        let a_steps = if *order == Order::Tn { [1, m] } else { [k, 1] };
        let b_steps = if *order == Order::Nt { [k, 1] } else { [1, n] };
        let added = (addends.len() + usize::from(*accumulate)) as f32;
        let sum = |index: usize| {
            let row = a[index / n * a_steps[0]..].iter().step_by(a_steps[1]);
            let col = b[index % n * b_steps[0]..].iter().step_by(b_steps[1]);
            row.zip(col).take(k).fold(added * addend[index], |sum, (a, b)| sum + a * b)
        };
        c.dtype().decode(&c.dtype().encode(&(0..m * n).map(sum).collect::<Vec<_>>()))
    }
}

/// One compiled form of a variant must give the exact answer.
pub fn exact(kernels: &mut Kernels, variant: Variant, form: Form) -> Result<()> {
    let trial @ Trial { product, .. } = &Trial::new(kernels, form);
    assert_eq!(product.form(variant), form);
    // A device with very low limits needs several launches even for this.
    for block in product.blocks(variant, &kernels.stream.gpu().limits.clone(), 0) {
        kernels.multiply(variant, &Product { split: product.split, ..block });
    }
    let (found, right, [_, n, _]) =
        (kernels.stream.read(&product.c)?, trial.answer(), product.sizes());
    (0..right.len()).try_for_each(|at| {
        require(found[at] == right[at], || {
            let (shape, place) = (product.c.shape(), [at / n, at % n]);
            format!("the product {shape:?} holds {} at {place:?}, not {}", found[at], right[at])
        })
    })
}

/// A product of these sizes, alone and with every kind of addend.
pub fn with_addends(kernels: &mut Kernels, order: Order, [m, n, k]: [usize; 3]) -> Result<()> {
    let (a, b) = (Matrix::random(m, k, 1), Matrix::random(k, n, 2));
    let (earlier, bias) = (Matrix::random(m, n, 3), Matrix::random(1, n, 4));
    let product = a.product(&b);
    let a = if order == Order::Tn { a.transposed() } else { a }.operand(kernels);
    let b = if order == Order::Nt { b.transposed() } else { b }.operand(kernels);

    let c = earlier.operand(kernels);
    kernels.matmul(order, &a, &b, Addend::Nothing, &c);
    product.compare(kernels, "the product", &c)?;
    let (addends, c) =
        ([bias.wide(kernels).repeat(m), earlier.wide(kernels)], earlier.wide(kernels));
    kernels.matmul(order, &a, &b, Addend::Tensors(&addends), &c);
    let sum = Matrix::from_fn(m, n, |row, col| bias[(0, col)] + earlier[(row, col)]).plus(&product);
    sum.compare(kernels, "the product with a bias and a residual", &c)?;
    kernels.matmul(order, &a, &b, Addend::Output, &c);
    sum.plus(&product).compare(kernels, "the accumulated product", &c)
}

#[cfg(test)]
mod tests {
    use super::super::take_overflow;
    use super::*;
    use crate::gpu::{DeviceKind, Dtype, translate_for_all_backends};
    use crate::kernels::testing::{
        PRECISIONS, boundless_limits, each_setup, each_variant, gpu, plain_kernels,
    };
    use crate::kernels::tuning::Job;

    #[test]
    fn every_variant_for_any_device_is_valid_and_knows_its_workgroup_memory() {
        for operands in PRECISIONS {
            let kernels = &mut plain_kernels(operands);
            let variants =
                Variant::candidates(DeviceKind::Discrete, &boundless_limits(operands), operands);
            assert!(variants.contains(&Variant::Cooperative {
                tile: 16,
                each: 4,
                buffers: 2,
                subgroup: 32
            }));
            for (variant, order) in variants.into_iter().zip(Order::ALL.into_iter().cycle()) {
                let usual = Form::usual(order, variant, operands);
                let unusual = match order {
                    Order::Tn => Form { split: true, ..usual },
                    _ => Form { paired: false, addends: [Some(Dtype::F32); 2], ..usual },
                };
                for form in [usual, unusual] {
                    let source = variant.launch(&Trial::new(kernels, form).product).source();
                    assert!(
                        translate_for_all_backends(&source) <= variant.workgroup_bytes(operands)
                    );
                }
            }
        }
    }

    #[test]
    fn the_naive_yardstick_is_exact() {
        for (operands, order) in
            PRECISIONS.into_iter().flat_map(|of| Order::ALL.map(|order| (of, order)))
        {
            let form = Form::usual(order, Variant::Naive, operands);
            exact(&mut plain_kernels(operands), Variant::Naive, form).unwrap();
        }
    }

    #[test]
    fn products_match_the_cpu_in_whatever_blocks_they_are_launched() {
        each_setup(|kernels| {
            for order in [Order::Nt, Order::Nn] {
                with_addends(kernels, order, [1, 4, 4])?;
                with_addends(kernels, order, [77, 404, 132])?;
            }
            with_addends(kernels, Order::Tn, [4, 4, 1])?;
            with_addends(kernels, Order::Tn, [76, 404, 131])
        });
    }

    #[test]
    fn thin_gradients_match_the_cpu_however_they_are_split() {
        each_variant(&[Job::Split], |kernels, _| {
            [511, 513, 1801, 8192 + 600]
                .into_iter()
                .try_for_each(|k| with_addends(kernels, Order::Tn, [8, 36, k]))
        });
    }

    #[test]
    fn only_thin_gradients_of_long_sums_are_split() {
        let kernels = &mut plain_kernels(Dtype::F32);
        let mut split = |order: Order, sizes @ [m, n, _]: [usize; 3]| {
            let [a, b] = order.operands(sizes);
            let [a, b, c] =
                [a, b, [m, n]].map(|[rows, cols]| kernels.stream.allocate(Dtype::F32, rows, cols));
            let product =
                Product { order, a, b, c, accumulate: true, addends: Vec::new(), split: None };
            product.blocks(Variant::PLAIN, &gpu().limits, 128)[0].split
        };
        assert_eq!(split(Order::Tn, [16, 512, 1000]), Some(Split { terms: 384, most_parts: 8 }));
        assert_eq!(split(Order::Tn, [16, 512, 8000]), Some(Split { terms: 1024, most_parts: 8 }));
        assert_eq!(split(Order::Tn, [16, 512, 500]), None);
        assert_eq!(split(Order::Tn, [512, 512, 1000]), None);
        assert_eq!(split(Order::Nn, [16, 512, 1000]), None);
        assert_eq!(split(Order::Nn, [16, 512, 2048]), Some(Split { terms: 512, most_parts: 4 }));
    }

    #[test]
    fn a_device_without_a_loop_limit_makes_long_sums_in_one_launch() {
        let kernels = &mut plain_kernels(Dtype::F16);
        let [a, b, c] = [[8, 14_336], [8, 14_336], [8, 8]]
            .map(|[rows, cols]| kernels.stream.allocate(Dtype::F16, rows, cols));
        let product = Product {
            order: Order::Nt,
            a,
            b,
            c,
            accumulate: false,
            addends: Vec::new(),
            split: None,
        };
        for (longest_sum, launches) in [(8192, 2), (65_536, 1)] {
            let limits = crate::gpu::Limits { longest_sum, ..gpu().limits.clone() };
            assert_eq!(product.blocks(Variant::PLAIN, &limits, 0).len(), launches);
            assert_eq!(product.is_summed_in_turns(&limits), launches > 1);
        }
    }

    #[test]
    fn a_sum_longer_than_the_loop_limit_of_mesa_22_is_whole() {
        for operands in PRECISIONS {
            with_addends(&mut plain_kernels(operands), Order::Tn, [4, 8, 270_001]).unwrap();
            with_addends(&mut plain_kernels(operands), Order::Nt, [3, 4, 270_000]).unwrap();
        }
    }

    #[test]
    fn an_output_too_large_for_f16_is_flagged_and_clamped() {
        let kernels = &mut plain_kernels(Dtype::F16);
        let [a, b] =
            [200.0, -200.0].map(|value| Matrix::from_fn(4, 4, |_, _| value).operand(kernels));
        let c = kernels.stream.allocate(Dtype::F16, 4, 4);
        kernels.matmul(Order::Nt, &a, &b, Addend::Nothing, &c);
        assert_eq!(kernels.stream.read(&c).unwrap(), [-65_504.0; 16]);
        assert_eq!(take_overflow(kernels), Ok(true));
    }
}
