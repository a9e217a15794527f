//! Made-up blocks of every format, for checks and tests.

use half::f16;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::format::Format;

impl Format {
    /// The bytes of `count` random numbers, which are about as large as a model's weights.
    pub fn random_blocks(self, count: usize, seed: u64) -> Vec<u8> {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        // Where a block's f16 scales lie, and the most that its other bytes multiply them by.
        let (offsets, largest_factor): (&[usize], f32) = match self {
            Self::Q4_0 | Self::Q5_0 => (&[0], 16.0),
            Self::Q4K | Self::Q5K => (&[0, 2], 63.0 * 31.0),
            Self::Q6K => (&[208], 128.0 * 32.0),
            Self::Float(_) | Self::Nf4 | Self::Q8_0 => {
                let values: Vec<_> = (0..count).map(|_| random.random_range(-0.2..0.2)).collect();
                return self.encode(&values);
            }
        };
        let mut bytes: Vec<_> = (0..self.bytes(count)).map(|_| random.random::<u8>()).collect();
        for block in bytes.chunks_mut(self.block_bytes()) {
            for &offset in offsets {
                let scale = f16::from_f32(random.random_range(0.1..0.3) / largest_factor);
                block[offset..][..2].copy_from_slice(&scale.to_le_bytes());
            }
        }
        bytes
    }
}
