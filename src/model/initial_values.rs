//! The values that parameters start from: stored weights, or random numbers.

use std::ops::Range;

use half::f16;
use itertools::Itertools;

use super::segment::Segment;
use super::{Model, ParameterSpec, hf};
use crate::autograd::{Parameter, Weight};
use crate::error::{Error, Result};
use crate::gpu::{Dtype, Scale};
use crate::kernels::Kernels;
use crate::quant::{EncodedValues, Format, largest_magnitude};
use crate::setting::QUANTIZE;

impl Model {
    /// The stored weights that frozen or trained parameters start from. None if they start from
    /// random numbers.
    fn source(&self, frozen: bool) -> Option<&hf::StoredWeights> {
        match &self.adapter {
            Some(adapter) if !frozen => adapter.weights.as_deref(),
            _ => self.stored_weights(),
        }
    }

    /// Such a parameter stays as its file has it, since the adapter holds any rows of new tokens.
    fn is_under_adapter(&self, spec: &ParameterSpec) -> bool {
        spec.frozen && self.adapter.is_some()
    }

    pub(crate) fn starts_from_file(&self, parameter: Parameter) -> bool {
        self.source(self.spec(parameter).frozen).is_some()
    }

    /// A segment's starting values, in the format that the parameter keeps them in. One that keeps
    /// none gets them as its file has them.
    pub(crate) fn initial_segment(
        &self,
        parameter: Parameter,
        segment: &Segment,
        seed: u64,
    ) -> Result<EncodedValues> {
        let spec = self.spec(parameter);
        let name = spec.tensor_of(segment);
        if !self.is_under_adapter(spec) && self.first_rows(name).is_some() {
            let values = self.initial_part(name, spec.numbers_of(segment), seed)?;
            return Ok(EncodedValues::new(Format::Float(Dtype::F32), &values));
        }
        let kept = spec.formats.as_ref().map(|formats| formats[segment.part]);
        let file = self.source(spec.frozen).filter(|_| !spec.transposed && !self.is_new_rows(name));
        if let Some(file) = file {
            let format = file.format_of(name)?;
            if kept.is_none_or(|kept| kept == format) {
                let bytes = file.read_stored(name, spec.numbers_of(segment))?.into();
                return Ok(EncodedValues { format, bytes });
            }
        }
        let values = spec.oriented(self.initial_part(name, spec.numbers_of(segment), seed)?);
        let format = kept.unwrap_or(Format::Float(Dtype::F32));
        // Q8_0's scales are f16, and stand for a 127th of a block's largest number.
        let largest = largest_magnitude(&values);
        if format == Format::Q8_0 && largest > 127.0 * f16::MAX.to_f32() {
            return Err(Error::input(format!(
                "{name} holds {largest:e}, too large for {QUANTIZE} q8"
            )));
        }
        Ok(EncodedValues::new(format, &values))
    }

    /// Some `numbers` of a tensor's starting values, in the order of a file and before any
    /// quantisation that the job asks for.
    pub(crate) fn initial_part(
        &self,
        name: &str,
        numbers: Range<usize>,
        seed: u64,
    ) -> Result<Vec<f32>> {
        let spec = self.spec(self.find(name)?);
        match (self.rows_of_base(name), self.source(spec.frozen)) {
            (Some(rows), _) => Ok(rows?[numbers].to_vec()),
            (None, Some(weights)) if self.is_under_adapter(spec) => {
                weights.read_part(name, numbers)
            }
            (None, Some(weights)) => self.read_first_values(weights, name, numbers),
            (None, None) => Ok(spec.random_values(name, numbers, seed)),
        }
    }

    /// One tensor's starting values, laid out as a file has them.
    pub(crate) fn initial_tensor(&self, name: &str, seed: u64) -> Result<Vec<f32>> {
        let spec = self.spec(self.find(name)?);
        let rows = spec.parts().find(|(own, _)| *own == name).map_or(0, |(_, rows)| rows.size());
        self.initial_part(name, 0..rows * spec.cols.size(), seed)
    }

    /// The scale that suits a parameter's starting values in f16. It reads them all.
    pub(crate) fn initial_scale(&self, parameter: Parameter, seed: u64) -> Result<Scale> {
        let spec = self.spec(parameter);
        let mut largest = 0.0;
        for segment in spec.segments() {
            let values =
                self.initial_part(spec.tensor_of(&segment), spec.numbers_of(&segment), seed)?;
            largest = largest_magnitude(&values).max(largest);
        }
        spec.fitting_scale(parameter, largest)
    }

    /// Puts a parameter onto a device that trains nothing.
    pub(crate) fn load(
        &self,
        kernels: &mut Kernels,
        parameter: Parameter,
        seed: u64,
    ) -> Result<Weight> {
        let spec = self.spec(parameter);
        let mut weight = spec.allocate(kernels, false);
        if spec.working_dtype(kernels.operands) == Dtype::F16 {
            weight.working.set_scale(self.initial_scale(parameter, seed)?);
        }
        for segment in spec.segments() {
            let values = self.initial_segment(parameter, &segment, seed)?;
            spec.upload(kernels, parameter, &weight, &segment, &values)?;
        }
        Ok(weight)
    }

    /// The type of the stored weights that the trained parameters start from.
    pub(crate) fn dtype(&self) -> Dtype {
        self.source(false).map_or(Dtype::F32, hf::StoredWeights::dtype)
    }

    /// Whether `name` is the tensor for an adapter's token rows, and no stored adapter has it.
    fn is_new_rows(&self, name: &str) -> bool {
        let mut stored = self.adapter.iter().flat_map(|adapter| &adapter.weights);
        self.tables.iter().any(|table| table.rows == name)
            && !stored.any(|stored| stored.names().any(|own| own == hf::plain_name(name)))
    }

    /// For new token rows, returns those rows of the base model, which they start from.
    fn rows_of_base(&self, name: &str) -> Option<Result<Vec<f32>>> {
        let table =
            self.tables.iter().find(|table| table.rows == name && self.is_new_rows(name))?;
        let ids = &self.adapter.as_ref()?.config.tokens[&table.kind];
        let base = self.stored_weights()?;
        let width = self.width.size();
        let starts = ids.iter().map(|&id| id as usize * width);
        let rows = starts.map(|at| self.read_first_values(base, &table.tensor, at..at + width));
        Some(rows.flatten_ok().collect())
    }
}
