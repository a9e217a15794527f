//! GGUF models and adapters. The files are written here, from the fixtures and from random blocks.

mod adapters;
mod exports;
mod models;
mod tokenizers;

use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::metadata::{ARCHITECTURE, Metadata, Value};
use super::tensors::gguf_name;
use super::writer::{self, NewTensor};
use crate::error::Result;
use crate::gpu::Dtype;
use crate::model::Model;
use crate::model::hf::testing::assert_refused;
use crate::quant::Format;

const F32: Format = Format::Float(Dtype::F32);

/// A GGUF model that a test may change before it is written.
#[derive(Clone)]
struct Draft {
    metadata: Metadata,
    tensors: Vec<DraftTensor>,
}

#[derive(Clone)]
struct DraftTensor {
    name: String,
    shape: Vec<usize>,
    format: Format,
    bytes: Vec<u8>,
}

fn fixture(path: &str) -> Model {
    Model::open(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(path)).unwrap()
}

fn values_of(model: &Model, name: &str) -> Vec<f32> {
    model.stored_weights().unwrap().read(name).unwrap()
}

fn text(text: &str) -> Value {
    Value::Text(text.into())
}

/// The rows of each head, with its two halves dealt together like cards.
fn interleave(values: &[f32], row_len: usize, head_dim: usize) -> Vec<f32> {
    let heads = values.chunks(head_dim * row_len).map(|head| head.split_at(head.len() / 2));
    let pairs = heads.flat_map(|(first, second)| first.chunks(row_len).zip(second.chunks(row_len)));
    pairs.flat_map(|(first, second)| [first, second].concat()).collect()
}

impl Draft {
    /// `model` with its matrices in `format`, where their rows are whole blocks of it.
    fn of(model: &Model, format: Format) -> Self {
        let config = &model.origin.as_ref().unwrap().config;
        let architecture = &config.model_type;
        let size = |size: usize| Value::Integer(size as i64);
        let keys = [
            ("context_length", size(config.max_positions)),
            ("embedding_length", size(config.hidden_size)),
            ("block_count", size(config.layers)),
            ("feed_forward_length", size(config.intermediate_size)),
            ("attention.head_count", size(config.heads)),
            ("attention.head_count_kv", size(config.kv_heads)),
            ("attention.key_length", size(config.head_dim)),
            ("attention.layer_norm_rms_epsilon", Value::Float(config.norm_eps)),
        ];
        let keys = keys.map(|(key, value)| (format!("{architecture}.{key}"), value));
        let tensor = |(name, shape): (String, Vec<usize>)| {
            let row_len: usize = shape[1..].iter().product();
            let mut values = values_of(model, &name);
            if architecture == "llama" && (name.contains("q_proj") || name.contains("k_proj")) {
                values = interleave(&values, row_len, config.head_dim);
            }
            let format = if row_len.is_multiple_of(format.block_len()) { format } else { F32 };
            DraftTensor {
                name: gguf_name(&name).unwrap(),
                shape,
                format,
                bytes: format.encode(&values),
            }
        };
        let tensors = model.tensors().into_iter().map(tensor).collect();
        Self { metadata: Metadata(keys.into()), tensors }.with(ARCHITECTURE, text(architecture))
    }

    /// The tied Llama of the fixtures, whose rotary frequencies are scaled.
    fn of_tied(format: Format) -> Self {
        let model = fixture("tied/model");
        let frequencies = model.origin.as_ref().unwrap().config.rotary.frequencies.iter();
        let divisor = |(pair, scaled): (u8, &f32)| 200_f32.powf(-f32::from(pair) / 4.0) / scaled;
        let divisors: Vec<_> = (0..).zip(frequencies).map(divisor).collect();
        let draft = Self::of(&model, format).with("llama.rope.freq_base", Value::Float(200.0));
        draft.with_vector("rope_freqs.weight", &divisors)
    }

    fn with(mut self, key: &str, value: Value) -> Self {
        self.metadata.0.insert(key.into(), value);
        self
    }

    fn with_vector(mut self, name: &str, values: &[f32]) -> Self {
        let bytes = F32.encode(values);
        self.tensors.push(DraftTensor {
            name: name.into(),
            shape: vec![values.len()],
            format: F32,
            bytes,
        });
        self
    }

    fn write(&self, folder: &TempDir, name: &str) -> PathBuf {
        let new = |tensor: &DraftTensor| {
            let DraftTensor { name, shape, format, bytes } = tensor.clone();
            NewTensor { name, shape, format, source: bytes }
        };
        let path = folder.path().join(name);
        let tensors = Vec::from_iter(self.tensors.iter().map(new));
        writer::write(&path, &self.metadata, &tensors, |tensor, sink| sink(&tensor.source))
            .unwrap();
        path
    }

    /// The model keeps its file open, so it outlives the folder.
    fn open(&self) -> Result<Model> {
        Model::open(self.write(&TempDir::new().unwrap(), "model.gguf"))
    }
}
