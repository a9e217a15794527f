//! A whole model as one GGUF file, written a range of rows at a time.

use std::path::Path;

use super::architecture::{architecture_of, refuse_other_maths};
use super::config_export::{add_rotary, size_keys};
use super::metadata::Metadata;
use super::rope_factors::ROPE_FACTORS;
use super::tensors::{gguf_name, has_interleaved_rows, interleave};
use super::tokenizer_export::{TokenizerParts, add_tokenizer};
use super::writer::{self, ByteSink, NewTensor};
use crate::error::{Error, Result};
use crate::events::{self, Warning};
use crate::gpu::Dtype;
use crate::model::Model;
use crate::model::export::{Fetch, until};
use crate::model::result::refuse_diverged;
use crate::model::row_ranges::RANGE_LEN;
use crate::quant::Format;
use crate::setting::MERGE;
use crate::stop::StopToken;

const F32: Format = Format::Float(Dtype::F32);

/// The formats that a model's matrices can be written in, each with its `general.file_type`.
const FILE_TYPES: [(Format, usize); 4] =
    [(F32, 0), (Format::Float(Dtype::F16), 1), (Format::Float(Dtype::Bf16), 32), (Format::Q8_0, 7)];
/// The version of llama.cpp's layouts of quantised blocks.
const QUANTIZATION_VERSION: usize = 2;

/// All of a model's file but its weights.
struct Outline {
    architecture: &'static str,
    head_dim: usize,
    metadata: Metadata,
    rope_factors: Option<Vec<f32>>,
    notices: Vec<String>,
}

enum Source<'a> {
    /// A tensor by transformers' name.
    Weight(&'a str),
    RopeFactors(&'a [f32]),
}

impl Model {
    /// Writes the model to the new file `to`. One with an adapter needs `merges`. Without a `format`,
    /// it takes the type that a folder would get. `tokenizer` is an error if the model has none, which
    /// is reported only if its family can be written.
    pub(crate) fn export_gguf(
        &self,
        to: &Path,
        format: Option<Format>,
        merges: bool,
        tokenizer: Result<TokenizerParts>,
        stop: &StopToken,
    ) -> Result<()> {
        let outline = self.outline(tokenizer)?;
        if merges {
            let dtype = format.map(|format| format.dtype().unwrap_or(Dtype::F32));
            self.write_merged(dtype, RANGE_LEN, |dtype, tensors, fetch| {
                outline.write(
                    to,
                    format.unwrap_or(Format::Float(dtype)),
                    tensors,
                    &mut until(stop, fetch),
                )
            })?;
        } else {
            let mut fetch = until(stop, self.fetch_from(self.own_stored_weights()?));
            let format = format.unwrap_or(Format::Float(self.dtype()));
            outline.write(to, format, &self.tensors(), &mut fetch)?;
        }
        outline
            .notices
            .into_iter()
            .for_each(|notice| events::warn(Warning::ModelNotice { notice }));
        Ok(())
    }

    fn outline(&self, tokenizer: Result<TokenizerParts>) -> Result<Outline> {
        let origin = self.origin.as_ref().expect("a model that is exported was opened");
        let config = &origin.config;
        let file = origin.companions.config()?;
        let advised = |error| advise_converter(error, self.adapter.is_some());
        let architecture = architecture_of(config).map_err(advised)?;
        refuse_other_maths(architecture, config)?;
        let mut metadata = size_keys(architecture, config);
        let rope_factors =
            add_rotary(&mut metadata, architecture, config, &file).map_err(advised)?;

        let mut tokenizer = tokenizer?;
        tokenizer.stops.extend(self.stops());
        // Qwen names its start token only here, and llama.cpp would take an arbitrary one.
        if let Ok(Some(id)) = file.get("bos_token_id") {
            tokenizer.named.entry("bos_token".into()).or_insert(id);
        }
        let notices =
            add_tokenizer(&mut metadata, &tokenizer, config.vocab_size).map_err(advised)?;
        Ok(Outline { architecture, head_dim: config.head_dim, metadata, rope_factors, notices })
    }
}

/// For what llama.cpp may be able to do, though Motley does not write it.
pub fn advise_converter(error: Error, has_adapter: bool) -> Error {
    let merged = if has_adapter { format!(" with {MERGE}") } else { String::new() };
    error.with_advice(format_args!(
        "Export it to a folder{merged}, and convert that with llama.cpp's convert_hf_to_gguf.py"
    ))
}

impl Outline {
    fn write(
        &self,
        to: &Path,
        format: Format,
        tensors: &[(String, Vec<usize>)],
        fetch: Fetch,
    ) -> Result<()> {
        let mut metadata = self.metadata.clone();
        let file_type = FILE_TYPES.iter().find(|(known, _)| *known == format);
        metadata.set("general.file_type", file_type.expect("a format that is offered").1);
        metadata.set("general.quantization_version", QUANTIZATION_VERSION);

        let factors = self.rope_factors.iter().map(|factors| NewTensor {
            name: ROPE_FACTORS.into(),
            shape: vec![factors.len()],
            format: F32,
            source: Source::RopeFactors(factors),
        });
        let weights = tensors.iter().map(|(name, shape)| NewTensor {
            name: gguf_name(name).expect("every tensor of these families has a name"),
            shape: shape.clone(),
            format: format_for(shape, format),
            source: Source::Weight(name),
        });
        let tensors: Vec<_> = factors.chain(weights).collect();
        writer::write(to, &metadata, &tensors, |tensor, sink| match tensor.source {
            Source::Weight(name) => self.stream(tensor, name, fetch, sink),
            Source::RopeFactors(factors) => sink(&tensor.encode(factors)?),
        })
    }

    /// Passes on the weight `name` in whole heads if its rows are interleaved, and else in whole rows.
    fn stream(
        &self,
        tensor: &NewTensor<Source>,
        name: &str,
        fetch: Fetch,
        sink: ByteSink,
    ) -> Result<()> {
        let row_len: usize = tensor.shape[1..].iter().product();
        let is_interleaved = has_interleaved_rows(self.architecture, &tensor.name);
        let unit = if is_interleaved { self.head_dim * row_len } else { row_len };
        let mut pending = Vec::new();
        fetch(name, &mut |values| {
            refuse_diverged(name, values)?;
            pending.extend_from_slice(values);
            let rest = pending.split_off(pending.len() / unit * unit);
            let mut ready = std::mem::replace(&mut pending, rest);
            if is_interleaved {
                ready = interleave(&ready, row_len, self.head_dim);
            }
            sink(&tensor.encode(&ready)?)
        })
    }
}

/// llama.cpp needs norms and biases in f32, and a quantised row must be whole blocks.
fn format_for(shape: &[usize], wanted: Format) -> Format {
    match shape {
        [_, row_len] if row_len.is_multiple_of(wanted.block_len()) => wanted,
        [_, _] => Format::Float(Dtype::F16),
        _ => F32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::hf::ValueSink;

    #[test]
    fn pieces_that_end_within_a_head_or_a_block_give_the_same_bytes() {
        let outline = Outline {
            architecture: "llama",
            head_dim: 4,
            metadata: Metadata::default(),
            rope_factors: None,
            notices: Vec::new(),
        };
        let values = Vec::from_iter((0..8 * 32).map(|at| (at as f32).sin()));
        let rows: Vec<_> = values.chunks(32).collect();
        let expected = Format::Q8_0.encode(&[0, 2, 1, 3, 4, 6, 5, 7].map(|row| rows[row]).concat());
        let tensor = NewTensor {
            name: "blk.0.attn_q.weight".into(),
            shape: vec![8, 32],
            format: Format::Q8_0,
            source: Source::Weight("queries"),
        };
        for piece_len in [7, 96, 256] {
            let mut fetch = |_: &str, sink: ValueSink| values.chunks(piece_len).try_for_each(sink);
            let mut written = Vec::new();
            let mut sink = |bytes: &[u8]| {
                written.extend_from_slice(bytes);
                Ok(())
            };
            outline.stream(&tensor, "queries", &mut fetch, &mut sink).unwrap();
            assert_eq!(written, expected, "{piece_len}");
        }
    }
}
