//! A device's proof that it notices overflow. Drivers may assume that infinity and NaN never
//! occur, and one that optimised the checks away would train on garbage without a word.

use super::Kernels;
use crate::error::{Error, Result};
use crate::gpu::{Dtype, QUAD};

impl Kernels {
    pub fn prove_overflow_is_seen(&mut self) -> Result<()> {
        // A planted number, and whether it must be flagged in f16 and in an f32 gradient.
        let cases = [
            (65_504.0, [false, false]),
            (-65_520.0, [true, false]),
            (f32::INFINITY, [true, true]),
            (f32::NAN, [true, true]),
        ];
        let planted = self.stream.allocate(Dtype::F32, 1, QUAD);
        let narrowed = self.stream.allocate(Dtype::F16, 1, QUAD);
        for (case, (value, _)) in cases.iter().enumerate() {
            self.stream.upload(&planted, &Dtype::F32.encode(&[1.0, 0.0, *value, -2.0]));
            self.stream.report_overflow_to(2 * case);
            self.combine(&planted, None, &narrowed);
            self.stream.report_overflow_to(2 * case + 1);
            self.squared_norm(std::slice::from_ref(&planted), 1.0);
        }
        self.stream.report_overflow_to(0);
        let raised = pollster::block_on(self.stream.take_flags().numbers())?;
        for (case, (value, expected)) in cases.into_iter().enumerate() {
            if [2 * case, 2 * case + 1].map(|flag| raised.contains(&flag)) != expected {
                let info = &self.stream.gpu().info;
                return Err(Error::other(format!(
                    "device {} ({}, {}) misjudges whether {value} overflows, so it cannot train \
                     safely. Update its driver, or leave it out with --devices",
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
