//! A device's proof that it notices overflow. Drivers may assume that infinity and NaN never
//! occur, and one that optimised the checks away would train on garbage without a word.

use super::Kernels;
use crate::error::{Error, Result};
use crate::gpu::{Dtype, Flag, Magnitude, QUAD, Scale};
use crate::setting::DEVICES;

impl Kernels {
    pub fn prove_overflow_is_seen(&mut self) -> Result<()> {
        let scale = Scale { flag: Flag::numbered(0), ..Scale::default() };
        let planted = self.stream.allocate(Dtype::F32, 1, QUAD);
        let narrowed = self.stream.allocate(Dtype::F16, 1, QUAD).with_scale(scale);
        for value in [65_504.0, -65_520.0, 1e8, f32::INFINITY, f32::NAN] {
            self.stream.upload(&planted, &Dtype::F32.encode(&[1.0, 0.0, value, -2.0]));
            self.combine(&planted, None, &narrowed);
            self.squared_norm(std::slice::from_ref(&planted), 1.0);
            let raised = pollster::block_on(self.stream.take_flags().magnitudes())?;
            let in_f16 = Some(Magnitude::of(value)).filter(|magnitude| magnitude.overflows());
            if raised.get(&scale.flag).copied() != in_f16
                || raised.contains_key(&Flag::SHARED) == value.is_finite()
            {
                let info = &self.stream.gpu().info;
                return Err(Error::other(format!(
                    "device {} ({}, {}) misjudges whether {value} overflows, so it cannot train \
                     safely. Update its driver, or leave it out with {DEVICES}",
                    info.index, info.name, info.driver
                )));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::checks::take_overflow;
    use super::super::testing::each_setup;

    #[test]
    fn this_device_sees_overflow_and_the_proof_leaves_no_flag_behind() {
        each_setup(|kernels| {
            kernels.prove_overflow_is_seen()?;
            assert!(!take_overflow(kernels)?);
            Ok(())
        });
    }
}
