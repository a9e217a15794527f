//! How shaders tell the host that a tensor overflowed, how large it was, or that they cannot run.
//!
//! A flag has a word for each [`Magnitude`], which a shader sets and only the host clears. Plain
//! stores of the same value then do what would otherwise need an atomic maximum.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::pool::Pool;
use super::{Download, ElementType, Gpu, Tensor};
use crate::error::{Error, Result};

/// wgpu puts a barrier before each dispatch that writes a buffer which its pass has used already.
/// So flags are dealt out over this many buffers, and as many dispatches with consecutive flags can
/// run side by side.
pub const FLAG_BUFFERS: usize = 8;
/// The words of one flag, as in `shaders/prelude.wgsl`.
const MAGNITUDES: usize = 16;
const FEWEST_FLAGS: usize = 16;

/// The number of a flag on a stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Flag(pub(super) u32);

impl Flag {
    /// For whatever overflows and has no flag of its own.
    pub const SHARED: Self = Self(0);
    const WRONG_SUBGROUP_SIZE: Self = Self(1);
    const RESERVED: u32 = 2;

    /// One of the flags that callers may give to tensors, counted from 0.
    pub fn numbered(number: usize) -> Self {
        assert!(number < 1 << 22, "a flag's number must fit beside its scale");
        Self(Self::RESERVED + number as u32)
    }

    /// What [`numbered`](Self::numbered) was given. None for [`SHARED`](Self::SHARED).
    pub fn number(self) -> Option<usize> {
        self.0.checked_sub(Self::RESERVED).map(|number| number as usize)
    }
}

/// The size of the largest number that was stored in a tensor, before any clamping, to within a
/// factor of 16.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Magnitude(u8);

impl Magnitude {
    /// The least that does not fit f16.
    pub const OVERFLOW: Self = Self(10);
    /// Infinity or NaN.
    pub const NOT_FINITE: Self = Self(15);

    /// What a shader would report for `value`, though it reports nothing for zero.
    pub fn of(value: f32) -> Self {
        if !value.is_finite() {
            return Self::NOT_FINITE;
        }
        let biased_exponent = value.abs().to_bits() >> 23;
        let magnitude = Self((((biased_exponent + 1) / 4).clamp(26, 40) - 26) as u8);
        match value.abs() > half::f16::MAX.to_f32() {
            true => magnitude.max(Self::OVERFLOW),
            false => magnitude,
        }
    }

    /// The number was from 2 to this power up to 16 times that. The lowest, -24, also stands for all
    /// that are smaller, and the highest finite one, 32, for all that are larger.
    pub fn exponent(self) -> i32 {
        4 * i32::from(self.0) - 24
    }

    pub fn overflows(self) -> bool {
        self >= Self::OVERFLOW
    }
}

/// The buffers that hold a stream's flags. Each has a row for every flag, because a launch that
/// writes several tensors binds only one.
pub(super) struct Flags {
    pool: Pool,
    buffers: [Option<Tensor>; FLAG_BUFFERS],
    /// How many rows of each buffer launches have bound since the host last cleared them.
    rows_in_use: [usize; FLAG_BUFFERS],
    /// Buffers that have become too small, but may hold raised flags.
    outgrown: Vec<Tensor>,
}

impl Flags {
    pub fn new(gpu: &Gpu) -> Self {
        use wgpu::BufferUsages as Usage;
        let usage = Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST;
        Self {
            pool: Pool::new(&gpu.device, usage, &gpu.meter),
            buffers: Default::default(),
            rows_in_use: [0; FLAG_BUFFERS],
            outgrown: Vec::new(),
        }
    }

    /// The buffer to bind to a launch whose highest flag is `highest`. It depends on nothing else, so
    /// a steady step finds its bind groups cached.
    pub fn buffer_for(&mut self, highest: Flag) -> Tensor {
        let index = highest.0 as usize % FLAG_BUFFERS;
        let rows = highest.max(Flag::WRONG_SUBGROUP_SIZE).0 as usize + 1;
        let buffer = &mut self.buffers[index];
        self.outgrown.extend(buffer.take_if(|buffer| buffer.rows() < rows));
        self.rows_in_use[index] = self.rows_in_use[index].max(rows);
        let new = || {
            // New buffers hold zeros, and those that return to the pool have been cleared.
            let rows = rows.next_power_of_two().max(FEWEST_FLAGS);
            let bytes = rows * MAGNITUDES * ElementType::U32.bytes();
            Tensor::new(self.pool.take(bytes as u64), ElementType::U32, rows, MAGNITUDES)
        };
        buffer.get_or_insert_with(new).clone()
    }

    /// All rows in which a flag may be raised, for the caller to download and then clear.
    pub fn take_rows_in_use(&mut self) -> Vec<Tensor> {
        let counts = std::mem::take(&mut self.rows_in_use);
        let in_use = self.buffers.iter().zip(counts).filter(|(_, rows)| *rows > 0);
        let in_use =
            in_use.filter_map(|(buffer, rows)| Some(buffer.as_ref()?.slice_rows(&(0..rows))));
        in_use.chain(self.outgrown.drain(..)).collect()
    }
}

/// Flags on their way to the host.
pub struct RaisedFlags {
    pub(super) download: Download,
    /// Of each buffer in the download.
    pub(super) rows: Vec<usize>,
    pub(super) device: String,
}

impl RaisedFlags {
    /// The flags that are raised, each with the largest magnitude that was reported to it. It fails
    /// if a shader could not do its work.
    pub async fn magnitudes(self) -> Result<BTreeMap<Flag, Magnitude>> {
        let words: Vec<u32> = bytemuck::pod_collect_to_vec(&self.download.await?);
        let flags = self.rows.into_iter().flat_map(|rows| (0..rows as u32).map(Flag));
        let mut raised = BTreeMap::new();
        for (flag, words) in flags.zip(words.chunks(MAGNITUDES)) {
            if let Some(highest) = words.iter().rposition(|&word| word != 0) {
                let magnitude = Magnitude(highest as u8);
                let known = raised.entry(flag).or_insert(magnitude);
                *known = magnitude.max(*known);
            }
        }
        if raised.contains_key(&Flag::WRONG_SUBGROUP_SIZE) {
            return Err(Error::fault(format!(
                "{} ran a tensor-core shader in subgroups of another size than it was made for, so \
                 its results are missing. Update its driver, or use --kernels plain",
                self.device
            )));
        }
        Ok(raised)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;
    use crate::gpu::{Dtype, Launch, QUAD, Scale, Shader};
    use crate::kernels::Kernels;
    use crate::kernels::testing::{each_setup, plain_kernels};

    /// Stores `value` beside a zero and a smaller number, and returns what reads back.
    fn store(kernels: &mut Kernels, value: f32, scale: Scale) -> Result<f32> {
        let planted =
            kernels.stream.tensor_from(Dtype::F32, QUAD, &[0.0, value, value / 64.0, 0.0]);
        let narrowed = kernels.stream.allocate(Dtype::F16, 1, QUAD).with_scale(scale);
        kernels.combine(&planted, None, &narrowed);
        let widened = kernels.copy(&narrowed, Dtype::F32);
        let [by_shader, by_host] = [&widened, &narrowed].map(|tensor| kernels.stream.read(tensor));
        assert_eq!(by_shader, by_host);
        Ok(by_host?[1])
    }

    fn raised(kernels: &mut Kernels) -> Result<BTreeMap<Flag, Magnitude>> {
        pollster::block_on(kernels.stream.take_flags().magnitudes())
    }

    #[test]
    fn a_scale_keeps_numbers_that_f16_cannot_hold() {
        each_setup(|kernels| {
            for (value, exponent) in [(-3.0 * 2f32.powi(30), -20), (5.0 * 2f32.powi(-40), 44)] {
                assert_eq!(store(kernels, value, Scale::power_of_two(exponent))?, value);
            }
            assert_eq!(raised(kernels)?, BTreeMap::new());
            Ok(())
        });
    }

    #[test]
    fn each_flag_hears_its_own_tensors_magnitude_if_it_overflows_or_is_measured() {
        let values = [1e-30, -3e-4, 1.0, 15.9, 16.0, 65_504.0, -65_520.0, 2e6, 1e30, f32::INFINITY];
        let exponents = values.map(|value| Magnitude::of(value).exponent());
        assert_eq!(exponents, [-24, -12, 0, 0, 4, 12, 16, 20, 32, 36]);
        each_setup(|kernels| {
            for measured in [true, false] {
                let mut expected = BTreeMap::new();
                for (index, value) in values.into_iter().enumerate() {
                    // Far apart, so that buffers are outgrown while they hold raised flags.
                    let flag = Flag::numbered(index * 28);
                    store(kernels, value * 16.0, Scale { exponent: -4, flag, measured })?;
                    if measured || Magnitude::of(value).overflows() {
                        expected.insert(flag, Magnitude::of(value));
                    }
                }
                store(kernels, 0.0, Scale { exponent: 0, flag: Flag::numbered(1), measured })?;
                assert_eq!(raised(kernels)?, expected);
            }
            assert_eq!(raised(kernels)?, BTreeMap::new());
            Ok(())
        });
    }

    #[test]
    fn a_wrong_subgroup_size_is_a_fault_of_the_device() {
        const SHADER: Shader = Shader {
            name: "wrong_subgroup_size",
            template: "@compute @workgroup_size(1) fn main() {
                store_y(0u, 0u, vec4(0.0));
                report_wrong_subgroup_size();
            }",
        };
        let kernels = &mut plain_kernels(Dtype::F32);
        let y = kernels.stream.allocate(Dtype::F32, 1, QUAD);
        kernels.stream.run(Launch::new(SHADER).write("y", y).checking_subgroup_size());
        let error = raised(kernels).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Fault);
        assert!(error.to_string().contains("subgroups of another size"), "{error}");
    }
}
