//! Dropout's masks against what they must be: random, independent, and tied to their tokens.

use super::matrix::{Matrix, require};
use crate::error::Result;
use crate::ids::Step;
use crate::kernels::{Kernels, Packed, module_key};

const RATE: f64 = 0.25;
const TOKENS: usize = 100;
const COLS: usize = 72;

/// All that a mask follows from.
#[derive(Clone, Copy)]
struct Source {
    seed: u64,
    step: Step,
    example: usize,
    module: &'static str,
}

/// Drops `x` out as one example, which follows another of `tokens_before` in its microbatch.
fn dropped(
    kernels: &mut Kernels,
    x: &Matrix,
    source: Source,
    tokens_before: usize,
) -> Result<Matrix> {
    let mut packed = Packed::default();
    packed.push(&vec![0; tokens_before], &vec![None; tokens_before]);
    packed.push(&[0; TOKENS], &[None; TOKENS]);
    packed.describe_last(source.example, None);
    let dropout = kernels.dropout(RATE, source.seed, source.step, &packed);
    let dropout = dropout.of_tokens(&(tokens_before..tokens_before + TOKENS));
    let x = x.operand(kernels);
    let y = kernels.drop_out(&dropout, module_key(source.module), &x);
    Matrix::read(kernels, &y)
}

/// Requires that about the share `chance` of `events` happened, within five standard deviations.
fn require_share(what: &str, events: impl Iterator<Item = bool>, chance: f64) -> Result<()> {
    let events: Vec<_> = events.collect();
    let count = events.len() as f64;
    let share = events.iter().filter(|&&event| event).count() as f64 / count;
    require((share - chance).abs() < 5.0 * (chance * (1.0 - chance) / count).sqrt(), || {
        format!("{what} is {share}, not about {chance}")
    })
}

pub fn masks(kernels: &mut Kernels) -> Result<()> {
    let x = Matrix::from_fn(TOKENS, COLS, |row, col| (1 + row + col) as f64);
    let source = Source { seed: 1, step: Step(2), example: 3, module: "q_proj" };
    let y = dropped(kernels, &x, source, 1)?;
    let zeros = |y: &Matrix| y.values.iter().map(|&value| value == 0.0).collect::<Vec<_>>();
    let is_dropped = zeros(&y);
    require_share("the dropped share", is_dropped.iter().copied(), RATE)?;
    let kept =
        Matrix::from_fn(TOKENS, COLS, |t, c| x[(t, c)] * f64::from(!is_dropped[t * COLS + c]));
    kept.compare_with(kernels, "what is kept", &y)?;
    dropped(kernels, &x, source, 7)?.compare_with(kernels, "the mask in another microbatch", &y)?;

    let mut others = Vec::from([1, 4, COLS].map(|distance| is_dropped[distance..].to_vec()));
    for other in [
        Source { seed: 2, ..source },
        Source { step: Step(3), ..source },
        Source { example: 4, ..source },
        Source { module: "k_proj", ..source },
    ] {
        others.push(zeros(&dropped(kernels, &x, other, 1)?));
    }
    others.iter().try_for_each(|other| {
        let both = is_dropped.iter().zip(other).map(|(&own, &other)| own && other);
        require_share("the share that two masks both drop", both, RATE * RATE)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::each_setup;

    #[test]
    fn masks_are_independent_and_follow_their_tokens() {
        each_setup(masks);
    }
}
