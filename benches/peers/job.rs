//! The job that `benches/compare.py` hands to a peer, and how a peer answers.

use std::time::Instant;

/// An untied Llama with as many key heads as query heads, on one sequence a step.
pub struct Job {
    pub vocabulary: usize,
    pub width: usize,
    pub inner: usize,
    pub layers: usize,
    pub heads: usize,
    pub tokens: usize,
    steps: usize,
}

impl Job {
    pub fn from_arguments() -> Self {
        let numbers: Option<Vec<usize>> =
            std::env::args().skip(1).map(|word| word.parse().ok()).collect();
        let Some(&[vocabulary, width, inner, layers, heads, tokens, steps]) = numbers.as_deref()
        else {
            eprintln!("expected: VOCABULARY WIDTH INNER LAYERS HEADS TOKENS STEPS");
            std::process::exit(2);
        };
        Self { vocabulary, width, inner, layers, heads, tokens, steps }
    }

    /// The inputs, and one more id as the last target.
    pub fn ids(&self) -> Vec<u32> {
        (0..=self.tokens).map(|place| scramble(place) % self.vocabulary as u32).collect()
    }

    /// Prints the seconds of each step on a line. `step` must wait for the device.
    pub fn time(&self, mut step: impl FnMut()) {
        for _ in 0..self.steps {
            let start = Instant::now();
            step();
            println!("{}", start.elapsed().as_secs_f64());
        }
    }
}

/// Bits that look random.
pub fn scramble(number: usize) -> u32 {
    let spread = (number as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((spread ^ (spread >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as u32
}
