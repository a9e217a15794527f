//! What happens to a final gradient, against the CPU.

use super::matrix::{Matrix, require, take_overflow};
use crate::error::Result;
use crate::gpu::{Dtype, QUAD};
use crate::kernels::{Kernels, Moments, UpdateFactors, UpdateTarget};

const ROWS: usize = 20_011;

/// The owner of a gradient must add its own share to the sum that the others sent.
pub fn divide(kernels: &mut Kernels) -> Result<()> {
    for dtype in [Dtype::F32, Dtype::F16, Dtype::Bf16] {
        let [own, other] = [1, 2].map(|seed| Matrix::random(ROWS, QUAD, seed));
        let gradient = own.wide(kernels);
        let others = other.wide(kernels);
        let wire = kernels.stream.allocate(dtype, ROWS, QUAD);
        kernels.pre_divide(&others, 1.5, &wire);
        let sent = dtype.decode(&dtype.encode(&other.times(1.5).to_f32()));
        require(kernels.stream.read(&wire)? == sent, || {
            format!("a wire of {} is rounded wrongly", dtype.name())
        })?;
        kernels.post_divide(&gradient, 1.5, Some(&wire), 0.25);
        let mean = |t, c| (own[(t, c)] * 1.5 + f64::from(sent[t * QUAD + c])) * 0.25;
        Matrix::from_fn(ROWS, QUAD, mean).compare(kernels, "the mean", &gradient)?;
    }
    Ok(())
}

/// The norm must be unscaled, and an empty set must have none.
pub fn squared_norm(kernels: &mut Kernels) -> Result<()> {
    let parts = [(ROWS, 1), (0, 2), (1, 3)].map(|(rows, seed)| Matrix::random(rows, QUAD, seed));
    // Squares of the scaled numbers would not fit f32.
    let gradients: Vec<_> =
        parts.iter().map(|part| part.times(2f64.powi(80)).wide(kernels)).collect();
    let sums = kernels.squared_norm(&gradients, 2f32.powi(-80));
    let sum: f64 = kernels.stream.read(&sums)?.into_iter().map(f64::from).sum();
    let expected: f64 = parts.iter().flat_map(|part| &part.values).map(|x| x * x).sum();
    require((sum / expected - 1.0).abs() < 1e-6, || {
        format!("the squares sum to {sum}, not {expected}")
    })?;
    require(!take_overflow(kernels)?, || "the squares were reported to overflow".into())?;
    let none = kernels.squared_norm(&[], 1.0);
    require(kernels.stream.read(&none)?.is_empty(), || "no gradients have squares".into())
}

/// SGD and AdamW must match the CPU, and a provisional update must equal the committed one.
pub fn update(kernels: &mut Kernels) -> Result<()> {
    let factors = UpdateFactors {
        gradient_factor: 0.125,
        decay: 0.01,
        rate: 0.3,
        blend1: 0.1,
        blend2: 0.05,
        second_factor: 1.7,
        eps: 0.001,
        commit: true,
    };
    for adam in [false, true] {
        let [gradient, master, first, root] =
            [1, 2, 3, 4].map(|seed| Matrix::random(ROWS, QUAD, seed));
        let each =
            |f: &dyn Fn((usize, usize)) -> f64| Matrix::from_fn(ROWS, QUAD, |t, c| f((t, c)));
        let second = each(&|at| root[at].abs());
        let working = master.operand(kernels);
        let target = UpdateTarget {
            gradient: gradient.wide(kernels),
            master: master.wide(kernels),
            working: Some(working.clone()),
            moments: adam
                .then(|| Moments { first: first.wide(kernels), second: second.wide(kernels) }),
        };
        kernels.update(&target, &UpdateFactors { commit: false, ..factors });
        let provisional = kernels.stream.read(&working)?;
        master.compare(kernels, "the uncommitted master", &target.master)?;
        kernels.update(&target, &factors);
        require(provisional == kernels.stream.read(&working)?, || {
            "a provisional update and the committed one differ".into()
        })?;

        let gradient = gradient.times(0.125);
        let first = each(&|at| 0.9 * first[at] + 0.1 * gradient[at]);
        let second = each(&|at| 0.95 * second[at] + 0.05 * gradient[at].powi(2));
        let step = |at| {
            if adam { first[at] / (second[at].sqrt() * 1.7 + 0.001) } else { gradient[at] }
        };
        let after = each(&|at| master[at] * 0.99 - 0.3 * step(at));
        after.compare(kernels, "the master", &target.master)?;
        after.compare(kernels, "the working copy", &working)?;
        if let Some(moments) = &target.moments {
            first.compare(kernels, "the first moment", &moments.first)?;
            second.compare(kernels, "the second moment", &moments.second)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::each_setup;

    #[test]
    fn the_owner_adds_its_share_to_what_the_others_sent() {
        each_setup(divide);
    }

    #[test]
    fn the_norm_is_unscaled_and_an_empty_set_has_none() {
        each_setup(squared_norm);
    }

    #[test]
    fn updates_match_the_cpu() {
        each_setup(update);
    }
}
