//! The formats and the places of a sampled model's weights, and loading them segment by segment.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use crate::autograd::{Parameter, Weight};
use crate::error::Result;
use crate::gpu::{Dtype, Residence};
use crate::kernels::{
    Axis, Kernels, WeightValues, aligned_rows, decoded_together, rows_decoded_for_sampling,
};
use crate::model::{Model, ParameterSpec, Segment};
use crate::quant::{EncodedValues, Format, largest_magnitude};

const F32: Format = Format::Float(Dtype::F32);

/// f16 suits a tensor whose largest number lies here. Above, it would overflow. Below, many numbers
/// would be subnormal, which a GPU may read as zero.
const SUITS_F16: RangeInclusive<f32> = 1.0 / 64.0..=65_504.0;

/// How many bits a number of the base's matrices takes, unless it is quantised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightWidth {
    /// As many as in the files, which loses nothing.
    AsStored,
    Wide,
    /// Sixteen. Files in f16 or bf16 lose nothing, and those in f32 are rounded.
    Narrow,
}

#[derive(Clone, Debug)]
pub struct WeightStorage {
    pub width: WeightWidth,
    /// The parameters that lie in the host's memory, where kernels read them across the bus.
    pub offloaded: BTreeSet<Parameter>,
}

/// The tensors of a parameter, with neighbours of one format joined, so that one launch reads them.
struct JoinedTensors {
    runs: Vec<(Axis, Format)>,
    /// For each tensor, its run and its first row in that.
    places: Vec<(usize, usize)>,
}

impl JoinedTensors {
    fn new(spec: &ParameterSpec, formats: &[Format]) -> Self {
        let mut runs: Vec<(Axis, Format)> = Vec::new();
        let mut places = Vec::new();
        for ((_, rows), &format) in spec.parts().zip(formats) {
            let can_go_on = |(above, own): &&mut (Axis, Format)| {
                *own == format && above.size().is_multiple_of(aligned_rows(spec.cols.size()))
            };
            let first_row = match runs.last_mut().filter(can_go_on) {
                Some((above, _)) => {
                    let both = above.then(rows).expect("the parts of a stack are alike");
                    std::mem::replace(above, both).size()
                }
                None => {
                    runs.push((rows, format));
                    0
                }
            };
            places.push((runs.len() - 1, first_row));
        }
        Self { runs, places }
    }

    fn place_of(&self, segment: &Segment) -> Segment {
        let (part, first_row) = self.places[segment.part];
        Segment { part, rows: first_row + segment.rows.start..first_row + segment.rows.end }
    }
}

impl Model {
    /// Whether it is one of the base's matrices. All other parameters are small, and stay in f32 on
    /// the device.
    pub(crate) fn is_base_matrix(&self, parameter: Parameter) -> bool {
        let spec = self.spec(parameter);
        spec.is_operand() && (spec.frozen || self.adapter.is_none())
    }

    /// The format of each tensor of a base's matrix. `narrowed` gives that of a tensor which must be
    /// rounded to 16 bits.
    fn sampled_formats(
        &self,
        spec: &ParameterSpec,
        width: WeightWidth,
        narrowed: impl Fn(usize) -> Result<Dtype>,
    ) -> Result<Vec<Format>> {
        let of_part = |(part, name): (usize, &str)| {
            let kept = spec.formats.as_ref().map(|formats| formats[part]);
            let stored = self.stored_weights().map_or(Ok(F32), |file| file.format_of(name))?;
            Ok(match (kept, stored, width) {
                (Some(format), ..) if format.is_quantized() => format,
                (.., WeightWidth::Wide) => F32,
                (_, Format::Float(Dtype::F16 | Dtype::Bf16), _) => stored,
                (.., WeightWidth::AsStored) => F32,
                (.., WeightWidth::Narrow) => Format::Float(narrowed(part)?),
            })
        };
        spec.names().enumerate().map(of_part).collect()
    }

    /// A tensor that f16 does not suit takes bf16, which has the range of f32. This reads it all.
    fn narrow_dtype(&self, spec: &ParameterSpec, part: usize) -> Result<Dtype> {
        let mut largest = 0.0;
        for segment in spec.segments().iter().filter(|segment| segment.part == part) {
            let values = self.initial_part(spec.tensor_of(segment), spec.numbers_of(segment), 0)?;
            largest = largest_magnitude(&values).max(largest);
        }
        Ok(if SUITS_F16.contains(&largest) { Dtype::F16 } else { Dtype::Bf16 })
    }

    /// Allocates a parameter with the size that it has when it is sampled, and reads nothing.
    pub(super) fn allocate_for_sampling(
        &self,
        kernels: &mut Kernels,
        parameter: Parameter,
        storage: &WeightStorage,
    ) -> Result<Weight> {
        let spec = self.spec(parameter);
        if !self.is_base_matrix(parameter) {
            return Ok(spec.allocate(kernels, false));
        }
        let formats = self.sampled_formats(spec, storage.width, |_| Ok(Dtype::F16))?;
        let is_offloaded = storage.offloaded.contains(&parameter);
        Ok(allocate_matrix(kernels, spec, &JoinedTensors::new(spec, &formats), is_offloaded))
    }

    pub(super) fn load_for_sampling(
        &self,
        kernels: &mut Kernels,
        parameter: Parameter,
        storage: &WeightStorage,
    ) -> Result<Weight> {
        let spec = self.spec(parameter);
        if !self.is_base_matrix(parameter) {
            return self.load(kernels, parameter, 0);
        }
        let formats =
            self.sampled_formats(spec, storage.width, |part| self.narrow_dtype(spec, part))?;
        let joined = JoinedTensors::new(spec, &formats);
        let weight =
            allocate_matrix(kernels, spec, &joined, storage.offloaded.contains(&parameter));
        for segment in spec.segments() {
            let format = formats[segment.part];
            let mut values = self.initial_segment(parameter, &segment, 0)?;
            let place = match weight.working {
                WeightValues::Dense(_) => segment,
                WeightValues::Encoded(_) => {
                    if values.format != format {
                        let count = spec.numbers_of(&segment).len();
                        values = EncodedValues::new(format, &values.decode(count));
                    }
                    joined.place_of(&segment)
                }
            };
            spec.upload(kernels, parameter, &weight, &place, &values)?;
        }
        Ok(weight)
    }
}

/// A prompt's products read a matrix many times, so they take it where it lies only if that is in
/// f32 on the device. Any other is kept encoded, and decoded for them.
fn allocate_matrix(
    kernels: &mut Kernels,
    spec: &ParameterSpec,
    joined: &JoinedTensors,
    is_offloaded: bool,
) -> Weight {
    let [rows, cols] = spec.stored_shape();
    let working = if !is_offloaded && joined.runs.iter().all(|&(_, format)| format == F32) {
        WeightValues::Dense(kernels.stream.zeros(Dtype::F32, rows, cols))
    } else {
        let decoded_rows = match spec.experts {
            Some(count) => rows / count * decoded_together(rows / count * cols),
            None if spec.is_table => 0,
            None => rows_decoded_for_sampling(cols),
        };
        kernels.reserve_decoding(decoded_rows.min(rows) * cols);
        let residence = if is_offloaded { Residence::Host } else { Residence::Device };
        WeightValues::Encoded(kernels.encoded_zeros(&joined.runs, spec.cols, residence))
    };
    Weight { rows: spec.rows(), cols: spec.cols, working, gradient: None }
}
