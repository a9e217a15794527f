use super::check::{Trial, gives_right_answer};
use super::*;
use crate::gpu::{Cooperative, translate_for_all_backends};
use crate::kernels::testing::{Matrix, each_setup, gpu, plain_kernels, take_overflow};

const DTYPES: [Dtype; 2] = [Dtype::F32, Dtype::F16];

#[test]
fn every_variant_that_this_device_offers_is_exact_in_every_order() {
    let stream = &mut Stream::new(gpu());
    let fixed_subgroups = gpu().limits.subgroup_sizes.clone().count() == 1;
    for operands in DTYPES {
        for variant in
            Variant::candidates(&gpu().limits, operands).into_iter().chain([Variant::Naive])
        {
            for order in Order::ALL {
                let right =
                    gives_right_answer(stream, variant, Form::usual(order, operands)).unwrap();
                // Where the driver picks among subgroup sizes, only one guess can be right.
                let is_guess = matches!(variant, Variant::Cooperative { .. }) && !fixed_subgroups;
                assert!(right || is_guess, "{variant}, {order:?}, {operands:?}");
            }
        }
    }
}

#[test]
fn every_variant_for_any_device_is_valid_wgsl() {
    let stream = &mut Stream::new(gpu());
    for operands in DTYPES {
        let everything = Limits {
            cooperative: [8, 16].map(|tile| Cooperative { tile, operands }).to_vec(),
            subgroup_sizes: 8..=64,
            workgroup_memory_bytes: usize::MAX,
            ..gpu().limits.clone()
        };
        let variants = Variant::candidates(&everything, operands);
        assert!(variants.contains(&Variant::Cooperative { tile: 16, each: 4, subgroup: 32 }));
        for order in Order::ALL {
            let usual = Form::usual(order, operands);
            let residual = Form { output: Dtype::F32, residual: Some(Dtype::F32), ..usual };
            for form in [usual].into_iter().chain((order == Order::Nt).then_some(residual)) {
                let product = Trial::new(stream, form, [4; 3]).product;
                for variant in &variants {
                    translate_for_all_backends(&variant.launch(&product).source());
                }
            }
        }
    }
}

fn check(kernels: &mut Kernels, order: Order, [m, n, k]: [usize; 3]) {
    let (a, b, earlier) =
        (Matrix::random(m, k, 1), Matrix::random(k, n, 2), Matrix::random(m, n, 3));
    let product = a.product(&b);
    let a = if order == Order::Tn { a.transposed() } else { a }.operand(kernels);
    let b = if order == Order::Nt { b.transposed() } else { b }.operand(kernels);

    let c = earlier.operand(kernels);
    kernels.matmul(order, &a, &b, Addend::Nothing, &c);
    product.assert_matches(kernels, &c);
    let (residual, c) = (earlier.wide(kernels), earlier.wide(kernels));
    kernels.matmul(order, &a, &b, Addend::Residual(&residual), &c);
    product.plus(&earlier).assert_matches(kernels, &c);
    kernels.matmul(order, &a, &b, Addend::Output, &c);
    product.times(2.0).plus(&earlier).assert_matches(kernels, &c);
}

#[test]
fn products_match_the_cpu_however_they_are_split() {
    each_setup(|kernels| {
        for order in [Order::Nt, Order::Nn] {
            check(kernels, order, [1, 4, 4]);
            check(kernels, order, [77, 404, 132]);
        }
        check(kernels, Order::Tn, [4, 4, 1]);
        check(kernels, Order::Tn, [76, 404, 131]);
    });
}

#[test]
fn a_sum_longer_than_the_loop_limit_of_mesa_22_is_whole() {
    for operands in DTYPES {
        check(&mut plain_kernels(operands), Order::Tn, [4, 8, 70_001]);
        check(&mut plain_kernels(operands), Order::Nt, [3, 4, 270_000]);
    }
}

#[test]
fn an_output_too_large_for_f16_is_flagged_and_clamped() {
    let kernels = &mut plain_kernels(Dtype::F16);
    let [a, b] = [200.0, -200.0].map(|value| Matrix::from_fn(4, 4, |_, _| value).operand(kernels));
    let c = kernels.stream.allocate(Dtype::F16, 4, 4);
    kernels.matmul(Order::Nt, &a, &b, Addend::Nothing, &c);
    assert_eq!(kernels.stream.read(&c).unwrap(), [-65_504.0; 16]);
    assert!(take_overflow(kernels));
}

#[test]
fn a_variant_that_is_wrong_or_refused_is_passed_over() {
    // Weight gradients come four rows at a time, so two of these six stay zero.
    let wrong = Variant::Register { rows: 6, quads: 1, width: 8, height: 8 };
    let refused = Variant::Register { rows: 4, quads: 1, width: 4096, height: 4096 };
    let matmuls = Matmuls::ranked(gpu(), Dtype::F32, &[wrong, refused, Variant::PLAIN]);
    let form = Form::usual(Order::Tn, Dtype::F32);
    assert_eq!(matmuls.variant_for(&[form], 1), Ok(Variant::PLAIN));
    let error = Matmuls::ranked(gpu(), Dtype::F32, &[wrong]).variant_for(&[form], 1).unwrap_err();
    assert!(error.to_string().contains("wrong answers"), "{error}");
}

#[test]
fn choices_are_cached_and_a_damaged_cache_is_made_again() {
    let cache = tempfile::tempdir().unwrap();
    let tune = || {
        let mut timed = false;
        let matmuls =
            Matmuls::tuned(gpu(), Dtype::F32, cache.path(), &mut |_, _| timed = true).unwrap();
        (matmuls.choices().to_vec(), timed)
    };
    let (choices, timed) = tune();
    assert!(timed);
    assert_eq!(tune(), (choices, false));
    let file = std::fs::read_dir(cache.path()).unwrap().next().unwrap().unwrap().path();
    std::fs::write(file, "[]").unwrap();
    assert!(tune().1);
}
