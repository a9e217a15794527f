//! Deciding which of a base model's matrices a device keeps encoded, and in which formats.

use std::ops::Range;

use super::hf::{ROUTER, ends_in};
use super::parameter::{ParameterSpec, transpose};
use super::{Lora, Model};
use crate::error::{Error, Result};
use crate::events::{self, Event};
use crate::gpu::Dtype;
use crate::quant::{Format, Quantize};
use crate::setting::{LORA_RANK, QUANTIZE};

impl Model {
    /// [`quantized`](Self::quantized), for a job that trains the model.
    pub(crate) fn quantized_for_training(self, choice: Quantize) -> Result<Self> {
        if self.adapter.is_none() && choice.format().is_some() {
            return Err(Error::input(format!(
                "{QUANTIZE} is for a frozen base, since quantised weights cannot be trained. Train \
                 an adapter with {LORA_RANK}, or leave {QUANTIZE} out"
            )));
        }
        self.quantized(choice)
    }

    /// Gives the base's matrices the formats that `asked` and the files call for. Call it once the
    /// model has its final adapter, which then records how its base is rounded.
    pub(crate) fn quantized(mut self, asked: Quantize) -> Result<Self> {
        let choice = self.resolved_quantize(asked);
        let has_stored_adapter = self.adapter.as_ref().is_some_and(|adapter| !adapter.is_new());
        if let Some(format) = choice.format().filter(|_| choice != asked && has_stored_adapter) {
            events::emit(Event::QuantizationFollowed { format: format.name().into() });
        }
        self = self.with_base_quantize(Quantize::Auto);
        let is_base = |spec: &ParameterSpec| spec.frozen || self.adapter.is_none();
        let mut all = Vec::new();
        for spec in &self.parameters {
            let has_new_rows =
                self.adapter.is_none() && spec.names().any(|name| self.first_rows(name).is_some());
            let may_be_encoded =
                is_base(spec) && spec.is_operand() && !has_new_rows && choice != Quantize::Off;
            all.push(may_be_encoded.then(|| self.stored_formats(spec)).transpose()?);
        }
        let quantized = all.iter().flatten().flatten().filter(|format| format.is_quantized());
        match (choice.format(), quantized.copied().collect::<Vec<_>>().as_slice()) {
            (None, []) => all.fill(None),
            (Some(wanted), []) => {
                for (spec, formats) in self.parameters.iter().zip(&mut all) {
                    if self.is_linear_layer(spec) {
                        formats.iter_mut().for_each(|formats| formats.fill(wanted));
                    }
                }
                self = self.with_base_quantize(choice);
            }
            (Some(wanted), stored) if stored.iter().any(|&format| format != wanted) => {
                return Err(Error::input(format!(
                    "the model's files are quantised already, and converting them to {} would add a \
                     second error. Leave {QUANTIZE} out, or name the 16-bit model",
                    wanted.name()
                )));
            }
            _ => {}
        }
        for (spec, formats) in self.parameters.iter_mut().zip(all) {
            spec.formats = formats;
        }
        Ok(self)
    }

    /// `Auto` stands for the rounding that its adapter was trained under, if there was any.
    pub(crate) fn resolved_quantize(&self, asked: Quantize) -> Quantize {
        let recorded = self.adapter.as_ref().map(|adapter| adapter.config.base_quantize);
        recorded.filter(|own| asked == Quantize::Auto && own.format().is_some()).unwrap_or(asked)
    }

    /// Replaces what its adapter records of that. No matrix changes.
    pub(crate) fn with_base_quantize(mut self, setting: Quantize) -> Self {
        if let Some(adapter) = &mut self.adapter {
            adapter.config.base_quantize = setting;
        }
        self
    }

    /// The same base with a new adapter, for planning only: the base's weights are not hashed. It
    /// is None for a model that can take no adapter.
    pub(crate) fn sketch_with(&self, lora: &Lora) -> Option<Self> {
        let origin = self.origin.as_ref()?;
        let targets = self.adapter.as_ref().map_or(Vec::new(), |own| own.config.targets.clone());
        let bare = Self::without_files(origin.config.clone(), None);
        let adapted = bare.with_lora(&Lora { targets, ..lora.clone() }).ok()?;
        let adapted = adapted.with_base_quantize(self.resolved_quantize(Quantize::Auto));
        Some(Self { origin: Some(origin.clone()), objective: self.objective.clone(), ..adapted })
    }

    /// Whether the device keeps some matrix in the quantised format that its file has.
    pub(crate) fn keeps_quantized_files(&self) -> bool {
        let encoded = self.parameters.iter().filter(|spec| spec.formats.is_some());
        let mut stored = encoded.flat_map(|spec| self.stored_formats(spec)).flatten();
        stored.any(|format| format.is_quantized())
    }

    fn stored_formats(&self, spec: &ParameterSpec) -> Result<Vec<Format>> {
        let of_tensor = |name| match self.stored_weights() {
            Some(weights) => weights.format_of(name),
            None => Ok(Format::Float(Dtype::F32)),
        };
        spec.names().map(of_tensor).collect()
    }

    /// Whether `spec` is the matrix of experts, or of a linear layer other than the head or a router.
    fn is_linear_layer(&self, spec: &ParameterSpec) -> bool {
        let mut modules = spec.names().filter_map(|name| name.strip_suffix(".weight"));
        let is_listed = |module: &str| self.modules.iter().any(|own| own == module);
        spec.experts.is_some()
            || modules.any(|module| is_listed(module) && !ends_in(module, ROUTER))
    }

    /// Some `numbers` of a tensor of the base, as a job computes with them: rounded by any
    /// quantisation that it asks for.
    pub(crate) fn read_base(&self, name: &str, numbers: Range<usize>) -> Result<Vec<f32>> {
        let spec = self.spec(self.find(name)?);
        let weights = self.stored_weights().expect("a base has stored weights");
        let part = spec.names().position(|own| own == name).expect("it holds the tensor");
        let stored = weights.format_of(name)?;
        let kept = spec.formats.as_ref().map(|formats| formats[part]);
        let Some(format) = kept.filter(|&kept| kept != stored) else {
            return weights.read_part(name, numbers);
        };
        let rounded =
            |values: Vec<f32>| format.decode(&format.encode(&values))[..values.len()].to_vec();
        let (first, values) = if spec.transposed {
            // Blocks run along the rows that a device has, which are the file's columns.
            let values = rounded(spec.oriented(weights.read(name)?));
            (0, transpose(&values, values.len() / spec.cols.size()))
        } else {
            let first = numbers.start - numbers.start % format.block_len();
            let end = numbers.end.next_multiple_of(format.block_len());
            (first, rounded(weights.read_part(name, first..end)?))
        };
        Ok(values[numbers.start - first..numbers.end - first].to_vec())
    }
}
