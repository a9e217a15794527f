//! The tensors of a checkpoint that are not trained but belong in every copy of it, such as a vision
//! tower's, and the names that a wrapper's files give to its text model.

use std::borrow::Cow;
use std::sync::Arc;

use super::names::HEAD_WEIGHT;
use super::shard::CHUNK_ELEMENTS;
use super::stored_tensor::StoredTensor;
use crate::error::Result;

/// What stands for `model.` in the names of a wrapped text model, with the longer prefixes first.
const WRAPPED_BODIES: [&str; 4] = [
    "model.language_model.model.",
    "model.language_model.",
    "language_model.model.",
    "language_model.",
];
const WRAPPED_HEAD: &str = "language_model.lm_head.weight";
const BODY: &str = "model.";
/// What PEFT puts before the names of a base model's modules.
const ADAPTED: &str = "base_model.model.";
/// The start of the names of the layers for multi-token prediction, which transformers skips.
pub const DRAFT_LAYERS: &str = "mtp.";
/// The end of the name of a layer's stored factor on its output.
pub const LAYER_SCALAR: &str = ".layer_scalar";

/// A tensor's name in a text model that has no wrapper, or in an adapter on such a model.
pub fn plain_name(name: &str) -> Cow<'_, str> {
    if let Some(in_base) = name.strip_prefix(ADAPTED) {
        return format!("{ADAPTED}{}", plain_name(in_base)).into();
    }
    if name == WRAPPED_HEAD {
        return HEAD_WEIGHT.into();
    }
    match WRAPPED_BODIES.iter().find_map(|body| name.strip_prefix(body)) {
        Some(rest) => format!("{BODY}{rest}").into(),
        None => name.into(),
    }
}

/// How a wrapper's files name its text model. A result keeps that.
#[derive(Clone, Copy, Debug)]
pub struct WrappedNames {
    body: &'static str,
    head: &'static str,
}

impl WrappedNames {
    /// None unless some of `names` belong to a wrapped text model.
    pub fn detect<'a>(names: impl Iterator<Item = &'a String> + Clone) -> Option<Self> {
        let is_used = |body: &&str| names.clone().any(|name| name.starts_with(*body));
        let body = WRAPPED_BODIES.into_iter().find(is_used)?;
        let has_plain_head =
            names.clone().any(|name| name == HEAD_WEIGHT) || body.starts_with(BODY);
        Some(Self { body, head: if has_plain_head { HEAD_WEIGHT } else { WRAPPED_HEAD } })
    }

    pub fn is_of_text_model(self, name: &str) -> bool {
        name.starts_with(self.body) || [HEAD_WEIGHT, WRAPPED_HEAD].contains(&name)
    }

    /// The name in files of one of the text model's tensors.
    pub fn in_files(self, name: &str) -> String {
        match plain_name(name).strip_prefix(BODY) {
            Some(rest) => format!("{}{rest}", self.body),
            None => self.head.into(),
        }
    }
}

/// One tensor that is copied into results.
#[derive(Clone, Debug)]
pub struct CarriedTensor {
    /// Its name in files.
    pub name: String,
    source: Source,
}

#[derive(Clone, Debug)]
enum Source {
    Stored(Arc<StoredTensor>),
    /// A number that no file has yet.
    Scalar(f32),
}

impl CarriedTensor {
    pub fn stored(name: String, tensor: StoredTensor) -> Self {
        Self { name, source: Source::Stored(Arc::new(tensor)) }
    }

    pub fn scalar(name: String, value: f32) -> Self {
        Self { name, source: Source::Scalar(value) }
    }

    pub fn shape(&self) -> Vec<usize> {
        match &self.source {
            Source::Stored(tensor) => tensor.shape.clone(),
            Source::Scalar(_) => vec![1],
        }
    }

    /// The type that it is stored in. A quantised tensor is decoded, as all of a result is.
    pub fn dtype(&self) -> safetensors::Dtype {
        match &self.source {
            Source::Stored(tensor) => {
                tensor.raw().map_or(safetensors::Dtype::F32, |(dtype, _)| dtype)
            }
            Source::Scalar(_) => safetensors::Dtype::F32,
        }
    }

    pub fn byte_count(&self) -> usize {
        self.shape().iter().product::<usize>() * self.dtype().bitsize() / 8
    }

    /// Its value, if it is one finite number.
    pub fn as_scalar(&self) -> Result<Option<f32>> {
        match &self.source {
            Source::Stored(tensor) if tensor.count() == 1 => {
                let format = tensor.format(&self.name)?;
                Ok(Some(format.decode(&tensor.read_blocks(&self.name, 0..1)?)[0]))
            }
            Source::Stored(_) => Ok(None),
            Source::Scalar(value) => Ok(Some(*value)),
        }
    }

    /// Passes its bytes to `write`, a chunk at a time.
    pub fn copy(&self, mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let tensor = match &self.source {
            Source::Stored(tensor) => tensor,
            Source::Scalar(value) => return write(&value.to_le_bytes()),
        };
        let chunks = |len: usize| {
            (0..len)
                .step_by(CHUNK_ELEMENTS)
                .map(move |start| start..len.min(start + CHUNK_ELEMENTS))
        };
        if let Some((_, bytes)) = tensor.raw() {
            return chunks(bytes.byte_count()).try_for_each(|chunk| write(&bytes.read(chunk)?));
        }
        let format = tensor.format(&self.name)?;
        chunks(tensor.count()).try_for_each(|chunk| {
            let values = format.decode(&tensor.read_blocks(&self.name, chunk.clone())?);
            write(bytemuck::cast_slice(&values[..chunk.len()]))
        })
    }
}
