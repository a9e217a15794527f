//! The device buffers in which shaders raise [`Flag`]s, and the reading of them on the host.

use std::collections::BTreeMap;

use super::pool::BufferPool;
use super::{Download, ElementType, Flag, Gpu, Magnitude, Tensor};
use crate::error::{Error, Result};
use crate::setting::KERNELS;

/// wgpu puts a barrier before each dispatch that writes a buffer which its pass has used already.
/// So flags are dealt out over this many buffers, and as many dispatches with consecutive flags can
/// run side by side.
pub const FLAG_BUFFERS: usize = 8;
/// The number of words in one flag, as in `shaders/prelude.wgsl`.
const MAGNITUDES: usize = 16;
/// The smallest buffer has room for this many flags.
const FEWEST_FLAGS: usize = 16;

/// The buffers that hold a stream's flags. Each has a row for every flag, because a launch that
/// writes several tensors binds only one.
pub(super) struct FlagBuffers {
    pool: BufferPool,
    buffers: [Option<Tensor>; FLAG_BUFFERS],
    /// How many rows of each buffer launches have bound since the host last cleared them.
    rows_in_use: [usize; FLAG_BUFFERS],
    /// Buffers that have become too small, but may hold raised flags.
    outgrown: Vec<Tensor>,
}

impl FlagBuffers {
    pub fn new(gpu: &Gpu) -> Self {
        use wgpu::BufferUsages;
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        Self {
            pool: BufferPool::new(&gpu.device, usage, &gpu.meter),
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
    /// How many rows of each buffer the download holds.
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
                 its results are missing. Update its driver, or use {KERNELS} plain",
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
    fn each_flag_gets_its_own_tensors_magnitude_if_it_overflows_or_is_measured() {
        let values = [1e-30, -3e-4, 1.0, 15.9, 16.0, 65_504.0, -65_520.0, 2e6, 1e30, f32::INFINITY];
        let exponents = values.map(|value| Magnitude::of(value).exponent());
        assert_eq!(exponents, [-24, -12, 0, 0, 4, 12, 16, 20, 32, 36]);
        each_setup(|kernels| {
            for measured in [true, false] {
                let mut expected = BTreeMap::new();
                for (index, value) in values.into_iter().enumerate() {
                    // The flags are far apart, so that buffers are outgrown while they hold raised
                    // flags.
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
    fn a_wrong_subgroup_size_is_a_fault_of_the_device_and_its_message_says_so() {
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
