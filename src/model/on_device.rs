//! Putting a parameter onto a device: allocating it, and filling it segment by segment.

use super::parameter::{ParameterSpec, Role};
use super::segment::Segment;
use crate::autograd::{Parameter, Weight};
use crate::error::{Error, Result};
use crate::gpu::{Dtype, Magnitude, Residence, Scale};
use crate::kernels::{
    Axis, BLOCK_IDS, Kernels, Site, WeightValues, decoded_together, suitable_exponent,
};
use crate::quant::{EncodedValues, Format, largest_magnitude};
use crate::setting::PRECISION;

impl ParameterSpec {
    /// The rows and the format of each of its tensors, if it stays encoded. It does if it is not
    /// trained, and takes less memory that way.
    fn encoded_parts(&self, operands: Dtype, trains: bool) -> Option<Vec<(Axis, Format)>> {
        let is_smaller =
            |format: &Format| format.block_bytes() < format.block_len() * operands.bytes();
        let formats = self.formats.as_ref().filter(|_| self.frozen || !trains);
        let formats = formats.filter(|formats| formats.iter().any(is_smaller))?;
        Some(self.parts().map(|(_, rows)| rows).zip(formats.iter().copied()).collect())
    }

    /// Whether it may lie in the host's memory. Vectors are too small to be worth a copy.
    pub fn can_be_offloaded(&self) -> bool {
        self.frozen && self.role == Role::Matrix
    }

    /// How many of its rows are decoded at a time, if it stays encoded.
    fn decoded_rows(&self) -> usize {
        let [rows, cols] = self.stored_shape();
        match self.experts {
            Some(count) => rows / count * decoded_together(rows / count * cols).min(count),
            None if self.is_table => rows.min(BLOCK_IDS),
            None => rows,
        }
    }

    /// The bytes of what layers read of it, in training.
    pub fn working_bytes(&self, operands: Dtype) -> usize {
        let of_part =
            |&(rows, format): &(Axis, Format)| format.bytes(rows.size() * self.cols.size());
        match self.encoded_parts(operands, true) {
            Some(parts) => parts.iter().map(of_part).sum(),
            None => self.stored_len() * self.working_dtype(operands).bytes(),
        }
    }

    /// Allocates the parameter in a device's own memory, filled with zeros. It gets a gradient if
    /// the job `trains` and it is not frozen.
    pub fn allocate(&self, kernels: &mut Kernels, trains: bool) -> Weight {
        self.allocate_in(Residence::Device, kernels, trains)
    }

    pub fn allocate_in(&self, residence: Residence, kernels: &mut Kernels, trains: bool) -> Weight {
        let [rows, cols] = self.stored_shape();
        let working = match self.encoded_parts(kernels.operands, trains) {
            Some(parts) => {
                kernels.reserve_decoding(self.decoded_rows() * cols);
                WeightValues::Encoded(kernels.encoded_zeros(&parts, self.cols, residence))
            }
            None => {
                let dtype = self.working_dtype(kernels.operands);
                WeightValues::Dense(kernels.stream.zeros_in(residence, dtype, rows, cols))
            }
        };
        let gradient =
            (trains && !self.frozen).then(|| kernels.stream.zeros(Dtype::F32, rows, cols));
        let [rows, cols] = if self.role == Role::Matrix {
            [self.rows(), self.cols]
        } else {
            [1.into(), self.rows()]
        };
        Weight { rows, cols, working, gradient }
    }

    /// The scale under which f16 holds numbers up to the magnitude `largest` best.
    pub fn fitting_scale(&self, parameter: Parameter, largest: f32) -> Result<Scale> {
        let exponent = suitable_exponent(0, Magnitude::of(largest).exponent());
        let scale = Scale::power_of_two(Site::Weight(parameter.0).bounded(exponent));
        if Magnitude::of(largest * scale.factor()).overflows() {
            return Err(Error::input(format!(
                "{} holds {largest:e}, too large for f16 under any scale. The model has diverged, or \
                 needs {PRECISION} f32",
                self.name()
            )));
        }
        Ok(scale)
    }

    /// Fills a segment of `weight`, which has its scale already. If the weight is dense, this
    /// returns the numbers of the segment's stored range.
    pub fn upload(
        &self,
        kernels: &mut Kernels,
        parameter: Parameter,
        weight: &Weight,
        segment: &Segment,
        values: &EncodedValues,
    ) -> Result<Option<Vec<f32>>> {
        let tensor = match &weight.working {
            WeightValues::Dense(tensor) => tensor.flat(&self.stored_range_of(segment)),
            WeightValues::Encoded(matrix) => {
                kernels.upload_encoded(matrix, segment.part, &segment.rows, &values.bytes);
                return Ok(None);
            }
        };
        let stored = self.padded(segment, values.decode(self.numbers_of(segment).len()));
        if tensor.dtype() == Dtype::F16 {
            // A trained weight's scale follows it, but only so far.
            self.fitting_scale(parameter, largest_magnitude(&stored))?;
            kernels.stream.upload(&tensor, &tensor.scale().encode(&stored));
        } else {
            kernels.stream.upload(&tensor, bytemuck::cast_slice(&stored));
        }
        Ok(Some(stored))
    }
}
