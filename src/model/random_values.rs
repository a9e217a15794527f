//! The random numbers that a parameter without stored weights starts from.

use std::ops::Range;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use sha2::{Digest, Sha256};

use super::parameter::{ParameterSpec, Role};

/// Each run of this many numbers has a random stream of its own, so that any part of a tensor can
/// be made without all that lies before it.
const STREAM_NUMBERS: usize = 4 << 20;

impl ParameterSpec {
    /// Some `numbers` of the tensor `name`, in the order of a file.
    pub(super) fn random_values(&self, name: &str, numbers: Range<usize>, seed: u64) -> Vec<f32> {
        let key = Sha256::new_with_prefix(seed.to_le_bytes()).chain_update(name).finalize();
        if let Some([low, high]) = self.log_of_uniform {
            let mut random = ChaCha8Rng::from_seed(key.into());
            let draws = std::iter::repeat_with(|| random.random_range(low..high).ln());
            return draws.take(numbers.end).skip(numbers.start).collect();
        }
        if self.role != Role::Matrix || self.init_std == 0.0 {
            return vec![f32::from(self.role == Role::Gain); numbers.len()];
        }
        let stream = |index: usize| {
            let mut random = ChaCha8Rng::from_seed(key.into());
            random.set_stream(index as u64);
            random.sample_iter::<f32, _>(StandardNormal).take(STREAM_NUMBERS)
        };
        let normal = (numbers.start / STREAM_NUMBERS..)
            .flat_map(stream)
            .skip(numbers.start % STREAM_NUMBERS);
        let cols = self.cols.size();
        let zeros = self.zero_row.map_or(0..0, |row| row * cols..(row + 1) * cols);
        let scaled =
            |(at, x): (usize, f32)| if zeros.contains(&at) { 0.0 } else { x * self.init_std };
        numbers.zip(normal).map(scaled).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec() -> ParameterSpec {
        ParameterSpec::new(Role::Matrix, vec![("a".into(), 100_000.into())], 100.into())
    }

    #[test]
    fn random_values_depend_on_the_seed_and_the_name() {
        let values = spec().random_values("a", 0..10_000, 1);
        assert_eq!(values, spec().random_values("a", 0..10_000, 1));
        assert_ne!(values, spec().random_values("b", 0..10_000, 1));
        assert_ne!(values, spec().random_values("a", 0..10_000, 2));
        let deviation = (values.iter().map(|x| x * x).sum::<f32>() / 10_000.0).sqrt();
        assert!((deviation - 0.02).abs() < 0.0005, "{deviation}");
    }

    #[test]
    fn a_number_does_not_depend_on_the_range_that_it_is_made_in() {
        let values = |numbers| spec().random_values("a", numbers, 1);
        let second_stream = values(STREAM_NUMBERS..STREAM_NUMBERS + 5);
        assert_eq!(values(STREAM_NUMBERS - 2..STREAM_NUMBERS + 5)[2..], second_stream);
        assert_ne!(values(0..5), second_stream);
    }
}
