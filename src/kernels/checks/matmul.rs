//! Matrix products against the CPU.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::matrix::{Matrix, require};
use super::stress;
use crate::error::Result;
use crate::gpu::Dtype;
use crate::kernels::variants::{MatmulForm, MatmulOrder, MatmulVariant, Product, Split};
use crate::kernels::{Addend, Kernels};

/// An m, n and k that are a multiple of no variant's tile, with an output of more than 128 in each
/// direction.
const AWKWARD: [usize; 3] = [132, 140, 76];
const AWKWARD_IN_PAIRS: [usize; 3] = [136, 152, 88];

/// Along k, the stored numbers of `a` and `b` are alternately this much smaller, and larger, than
/// the whole numbers that are drawn. The small ones are subnormal in f16, and a driver must not
/// flush them.
const SMALL: f32 = 1.0 / (1 << 24) as f32;
const LARGE: f32 = (1 << 10) as f32;
/// The exponents of the scales of `a` and `b` in f16. They undo the two factors, so sums are whole
/// numbers again.
const EXPONENTS: [i32; 2] = [-9, -5];

/// A product of small whole numbers, whose sums are exact in any order. Its operands repeat one small
/// case `copies` times along m and n, so that the answer stays quick to find.
struct ExactProduct {
    product: Product,
    /// The m, n and k of the small case.
    sizes: [usize; 3],
    /// The small case's `a` and `b`, and what its `c` and each addend start with.
    values: [Matrix; 3],
}

impl ExactProduct {
    fn new(kernels: &mut Kernels, form: MatmulForm, copies: usize) -> Self {
        // The tokens of a microbatch can be any number; widths are whole quads.
        let mut sizes = if form.paired { AWKWARD_IN_PAIRS } else { AWKWARD };
        sizes[if form.order == MatmulOrder::Tn { 2 } else { 0 }] -= 1;
        let [m, n, k] = sizes;
        let mut random = ChaCha8Rng::seed_from_u64(0);
        // Sums pass 2048, where one kept in f16 would lose its last bit.
        let values = [[m, k], [k, n], [m, n]].map(|[rows, cols]| {
            Matrix::from_fn(rows, cols, |_, _| random.random_range(-8..=24).into())
        });
        let [a, b, c] = &values;

        let factors = if kernels.operands == Dtype::F16 { [SMALL, LARGE] } else { [1.0; 2] };
        let factor = |index: usize| f64::from(factors[index % 2]);
        let a = Matrix::from_fn(copies * m, k, |row, term| a[(row % m, term)] * factor(term));
        let b = Matrix::from_fn(k, copies * n, |term, col| b[(term, col % n)] * factor(term + 1));
        let a = if form.order == MatmulOrder::Tn { a.transposed() } else { a }.operand(kernels);
        let b = if form.order == MatmulOrder::Nt { b.transposed() } else { b }.operand(kernels);
        let c = Matrix::from_fn(copies * m, copies * n, |row, col| c[(row % m, col % n)]).to_f32();
        let mut like_c = |dtype| kernels.stream.tensor_from(dtype, copies * n, &c);
        let terms = Split::ROUND_TERMS;
        let product = Product {
            order: form.order,
            a: stress::with_exponent(a, EXPONENTS[0]),
            b: stress::with_exponent(b, EXPONENTS[1]),
            c: like_c(form.output),
            accumulate: form.accumulate,
            addends: form.addends.into_iter().flatten().map(like_c).collect(),
            split: form.split.then(|| Split { terms, most_parts: k.div_ceil(terms) }),
            groups: None,
        };
        Self { product, sizes, values }
    }

    /// What each copy in `c` must hold after one run.
    fn answer(&self) -> Vec<f32> {
        let [a, b, addend] = &self.values;
        let Product { c, accumulate, addends, .. } = &self.product;
        let added = (addends.len() + usize::from(*accumulate)) as f64;
        let sums = a.product(b).plus(&addend.times(added));
        c.dtype().decode(&c.dtype().encode(&sums.to_f32()))
    }

    fn run(&self, kernels: &mut Kernels, variant: MatmulVariant) -> Result<Vec<f32>> {
        let product = &self.product;
        // A device with very low limits needs several launches even for the small case.
        for block in product.blocks(variant, &kernels.stream.gpu().limits.clone(), 0) {
            kernels.multiply(variant, &Product { split: product.split, ..block });
        }
        kernels.stream.read(&product.c)
    }
}

/// One compiled form of a variant must give the exact answer on a full device, twice.
pub fn exact(kernels: &mut Kernels, variant: MatmulVariant, form: MatmulForm) -> Result<()> {
    exact_in_copies(kernels, variant, form, stress::copies(kernels, 16))
}

fn exact_in_copies(
    kernels: &mut Kernels,
    variant: MatmulVariant,
    form: MatmulForm,
    copies: usize,
) -> Result<()> {
    let exact = ExactProduct::new(kernels, form, copies);
    assert_eq!(exact.product.form(variant), form);
    let c = &exact.product.c;
    let before = kernels.stream.download(std::slice::from_ref(c)).wait()?;
    let answer = exact.answer();
    let [m, n, _] = exact.sizes;
    for _ in 0..2 {
        kernels.stream.upload(c, &before);
        for (at, found) in exact.run(kernels, variant)?.into_iter().enumerate() {
            let place @ [row, col] = [at / c.cols(), at % c.cols()];
            let right = answer[row % m * n + col % n];
            require(found == right, || {
                format!("the product {:?} holds {found} at {place:?}, not {right}", c.shape())
            })?;
        }
    }
    Ok(())
}

/// Checks a product of these sizes, alone and with every kind of addend.
pub fn with_addends(
    kernels: &mut Kernels,
    order: MatmulOrder,
    [m, n, k]: [usize; 3],
) -> Result<()> {
    let a = Matrix::random(m, k, 1);
    let b = Matrix::random(k, n, 2);
    let earlier = Matrix::random(m, n, 3);
    let bias = Matrix::random(1, n, 4);
    let product = a.product(&b);
    let a = if order == MatmulOrder::Tn { a.transposed() } else { a }.operand(kernels);
    let b = if order == MatmulOrder::Nt { b.transposed() } else { b }.operand(kernels);

    let c = earlier.operand(kernels);
    kernels.matmul(order, &a, &b, Addend::Nothing, &c);
    product.compare(kernels, "the product", &c)?;
    let addends = [bias.wide(kernels).repeat(m), earlier.wide(kernels)];
    let c = earlier.wide(kernels);
    kernels.matmul(order, &a, &b, Addend::Tensors(&addends), &c);
    let sum = Matrix::from_fn(m, n, |row, col| bias[(0, col)] + earlier[(row, col)]).plus(&product);
    sum.compare(kernels, "the product with a bias and a residual", &c)?;
    kernels.matmul(order, &a, &b, Addend::Output, &c);
    sum.plus(&product).compare(kernels, "the accumulated product", &c)
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::super::take_overflow;
    use super::*;
    use crate::gpu::{DeviceKind, Limits, translate_for_all_backends};
    use crate::kernels::testing::{PRECISIONS, each_setup, each_variant, gpu, plain_kernels};
    use crate::kernels::tuning::Operation;

    #[test]
    fn every_variant_for_any_device_is_valid_and_knows_its_workgroup_memory() {
        for (operands, order) in
            PRECISIONS.into_iter().flat_map(|of| MatmulOrder::ALL.map(|order| (of, order)))
        {
            let kernels = &mut plain_kernels(operands);
            let on_vulkan = Limits::of_any_gpu();
            let on_metal = Limits { spirv: None, ..on_vulkan.clone() };
            let mut products = HashMap::new();
            for limits in [on_vulkan, on_metal] {
                let variants =
                    MatmulVariant::candidates(DeviceKind::Discrete, &limits, operands, order);
                assert!(variants.iter().any(|variant| variant.group_tile() == [128, 256]));
                // Each variant is translated in one of the three orders, and both forms occur.
                for (index, variant) in
                    variants.into_iter().enumerate().skip(order as usize).step_by(3)
                {
                    let usual = MatmulForm::usual(order, variant, operands);
                    let form = match order {
                        _ if index % 2 == 0 => usual,
                        MatmulOrder::Tn => MatmulForm { split: true, ..usual },
                        _ => MatmulForm { paired: false, addends: [Some(Dtype::F32); 2], ..usual },
                    };
                    let product = products
                        .entry(form)
                        .or_insert_with(|| ExactProduct::new(kernels, form, 1).product);
                    let bytes =
                        translate_for_all_backends(&product.launch(variant).source(&limits));
                    assert!(bytes <= variant.workgroup_bytes(operands), "{variant}, {form:?}");
                }
            }
        }
    }

    #[test]
    fn the_check_that_fills_a_gpu_accepts_a_right_product() {
        for order in MatmulOrder::ALL {
            let form = MatmulForm::usual(order, MatmulVariant::PLAIN, Dtype::F16);
            exact_in_copies(&mut plain_kernels(Dtype::F16), MatmulVariant::PLAIN, form, 2).unwrap();
        }
    }

    #[test]
    fn the_naive_yardstick_is_exact() {
        for (operands, order) in
            PRECISIONS.into_iter().flat_map(|of| MatmulOrder::ALL.map(|order| (of, order)))
        {
            let form = MatmulForm::usual(order, MatmulVariant::Naive, operands);
            exact(&mut plain_kernels(operands), MatmulVariant::Naive, form).unwrap();
        }
    }

    #[test]
    fn products_match_the_cpu_in_whatever_blocks_they_are_launched() {
        each_setup(|kernels| {
            for order in [MatmulOrder::Nt, MatmulOrder::Nn] {
                with_addends(kernels, order, [1, 4, 4])?;
                with_addends(kernels, order, [77, 404, 132])?;
            }
            with_addends(kernels, MatmulOrder::Tn, [4, 4, 1])?;
            with_addends(kernels, MatmulOrder::Tn, [76, 404, 131])
        });
    }

    #[test]
    fn thin_gradients_match_the_cpu_however_they_are_split() {
        each_variant(&[Operation::Split], |kernels, _| {
            [511, 513, 1801, 8192 + 600]
                .into_iter()
                .try_for_each(|k| with_addends(kernels, MatmulOrder::Tn, [8, 36, k]))
        });
    }

    #[test]
    fn only_thin_gradients_of_long_sums_are_split() {
        let kernels = &mut plain_kernels(Dtype::F32);
        let mut split = |order: MatmulOrder, sizes @ [m, n, _]: [usize; 3]| {
            let [a, b] = order.operands(sizes);
            let [a, b, c] =
                [a, b, [m, n]].map(|[rows, cols]| kernels.stream.allocate(Dtype::F32, rows, cols));
            let product = Product {
                order,
                a,
                b,
                c,
                accumulate: true,
                addends: Vec::new(),
                split: None,
                groups: None,
            };
            product.blocks(MatmulVariant::PLAIN, &gpu().limits, 128)[0].split
        };
        assert_eq!(
            split(MatmulOrder::Tn, [16, 512, 1000]),
            Some(Split { terms: 384, most_parts: 8 })
        );
        assert_eq!(
            split(MatmulOrder::Tn, [16, 512, 8000]),
            Some(Split { terms: 1024, most_parts: 8 })
        );
        assert_eq!(split(MatmulOrder::Tn, [16, 512, 500]), None);
        assert_eq!(split(MatmulOrder::Tn, [512, 512, 1000]), None);
        assert_eq!(split(MatmulOrder::Nn, [16, 512, 1000]), None);
        assert_eq!(
            split(MatmulOrder::Nn, [16, 512, 2048]),
            Some(Split { terms: 512, most_parts: 4 })
        );
    }

    #[test]
    fn a_device_without_a_loop_limit_makes_long_sums_in_one_launch() {
        let kernels = &mut plain_kernels(Dtype::F16);
        let [a, b, c] = [[8, 14_336], [8, 14_336], [8, 8]]
            .map(|[rows, cols]| kernels.stream.allocate(Dtype::F16, rows, cols));
        let product = Product {
            order: MatmulOrder::Nt,
            a,
            b,
            c,
            accumulate: false,
            addends: Vec::new(),
            split: None,
            groups: None,
        };
        for (longest_sum, launches) in [(8192, 2), (65_536, 1)] {
            let limits = crate::gpu::Limits { longest_sum, ..gpu().limits.clone() };
            assert_eq!(product.blocks(MatmulVariant::PLAIN, &limits, 0).len(), launches);
            assert_eq!(product.is_summed_in_passes(&limits), launches > 1);
        }
    }

    #[test]
    fn a_sum_longer_than_the_loop_limit_of_mesa_22_is_whole() {
        for operands in PRECISIONS {
            with_addends(&mut plain_kernels(operands), MatmulOrder::Tn, [4, 8, 270_001]).unwrap();
            with_addends(&mut plain_kernels(operands), MatmulOrder::Nt, [3, 4, 270_000]).unwrap();
        }
    }

    #[test]
    fn an_output_too_large_for_f16_is_flagged_and_clamped() {
        let kernels = &mut plain_kernels(Dtype::F16);
        let [a, b] =
            [200.0, -200.0].map(|value| Matrix::from_fn(4, 4, |_, _| value).operand(kernels));
        let c = kernels.stream.allocate(Dtype::F16, 4, 4);
        kernels.matmul(MatmulOrder::Nt, &a, &b, Addend::Nothing, &c);
        assert_eq!(kernels.stream.read(&c).unwrap(), [-65_504.0; 16]);
        assert_eq!(take_overflow(kernels), Ok(true));
    }
}
