//! A GGUF model, in one file or several, as a Hugging Face folder and its weights.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::config::ModelKeys;
use super::header::{Header, TensorEntry, damaged};
use super::metadata::Metadata;
use super::rope_factors::ROPE_FACTORS;
use super::tensors::{has_interleaved_rows, transformers_name};
use super::tokenizer::{special_id, tokenizer_files};
use super::tokenizer_keys::STOP_ROLES;
use crate::error::{Error, Result};
use crate::model::hf::names::{CONFIG, END_TOKENS, GENERATION_CONFIG};
use crate::model::hf::{
    self, ConvertedFiles, ModelFolder, StoredTensor, StoredWeights, WeightFile,
};

/// The widest head that a config may have.
const MAX_HEAD_DIM: usize = 1 << 14;

pub struct GgufModel {
    pub folder: ModelFolder,
    pub weights: StoredWeights,
}

/// One of a model's files. The first has the metadata.
struct Part {
    file: Arc<WeightFile>,
    header: Header,
}

impl GgufModel {
    /// `path` may be any part of a split model.
    pub fn open(path: &Path) -> Result<Self> {
        let parts = open_parts(path)?;
        Self::from_parts(path, &parts).map_err(|error| error.within(path.display()))
    }

    /// Refuses a model by the start of its first file, which has `size` bytes in all.
    pub fn check_header(file: &mut dyn Read, size: u64) -> Result<()> {
        ModelKeys::read(&Header::read(file, size)?.metadata).map(drop)
    }

    fn from_parts(path: &Path, parts: &[Part]) -> Result<Self> {
        let metadata = &parts[0].header.metadata;
        let keys = ModelKeys::read(metadata)?;
        let mut tensors = BTreeMap::new();
        let mut rope_factors = None;
        for Part { file, header } in parts {
            for entry in &header.tensors {
                let is_twin = if entry.name == ROPE_FACTORS {
                    rope_factors.replace(read_rope_factors(file, entry, keys.head_dim)?).is_some()
                } else {
                    let (name, tensor) = translate(file, entry, &keys)?;
                    tensors.insert(name, tensor).is_some()
                };
                if is_twin {
                    return Err(damaged(&format!("it holds {:.200} twice", entry.name)));
                }
            }
        }
        let entries: Vec<_> = parts.iter().flat_map(|part| &part.header.tensors).collect();
        let config = keys.to_config(&entries, rope_factors.as_deref())?;
        let folder = ModelFolder::converted(path, small_files(path, metadata, config)?);
        Ok(Self { folder, weights: StoredWeights::of_gguf(path, tensors) })
    }
}

fn open_parts(path: &Path) -> Result<Vec<Part>> {
    let (named, [_, count]) = open_part(path)?;
    if count <= 1 {
        return Ok(vec![named]);
    }
    let names = path.file_name().and_then(|name| hf::split_parts(name.to_str()?));
    let Some(names) = names.filter(|names| names.len() == count) else {
        return Err(Error::reading(
            path,
            format!(
                "it is one of {count} parts, whose names must end like -00001-of-{count:05}.gguf"
            ),
        ));
    };
    let open_numbered = |(number, path): (usize, PathBuf)| {
        if !path.exists() {
            return Err(Error::reading(
                &path,
                "this part of the model is missing; download it too",
            ));
        }
        match open_part(&path)? {
            (part, place) if place == [number, count] => Ok(part),
            _ => Err(Error::reading(&path, "it is another part than its name says")),
        }
    };
    names.iter().map(|name| path.with_file_name(name)).enumerate().map(open_numbered).collect()
}

/// Also returns the part's number, from 0, and the number of parts.
fn open_part(path: &Path) -> Result<(Part, [usize; 2])> {
    let file = WeightFile::open(path)?;
    let within = |error: Error| error.within(path.display());
    let header = Header::read(file.reader(), file.size()).map_err(within)?;
    let number = header.metadata.count("split.no").map_err(within)?.unwrap_or(0);
    let count = header.metadata.count("split.count").map_err(within)?.unwrap_or(1);
    Ok((Part { file, header }, [number, count]))
}

/// Gives a tensor transformers' name and order of rows.
fn translate(
    file: &Arc<WeightFile>,
    entry: &TensorEntry,
    keys: &ModelKeys,
) -> Result<(String, StoredTensor)> {
    let TensorEntry { name, shape, format, start, byte_count } = entry;
    let Some(renamed) = transformers_name(name) else {
        let architecture = keys.architecture;
        return Err(Error::input(format!("Motley's {architecture} has no place for {name:.200}")));
    };
    let bytes = file.region(*start, *byte_count);
    if !has_interleaved_rows(keys.architecture, name) {
        return Ok((renamed, StoredTensor::new(shape.clone(), *format, bytes)));
    }
    let row_len: usize = shape[1..].iter().product();
    if !shape[0].is_multiple_of(keys.head_dim) || !row_len.is_multiple_of(format.block_len()) {
        return Err(Error::input(format!(
            "{name:.200} is {} of the shape {shape:?}, which cannot be heads of {}",
            format.name(),
            keys.head_dim
        )));
    }
    Ok((renamed, StoredTensor::interleaved(shape.clone(), *format, bytes, keys.head_dim)))
}

fn read_rope_factors(
    file: &Arc<WeightFile>,
    entry: &TensorEntry,
    head_dim: usize,
) -> Result<Vec<f32>> {
    let TensorEntry { name, shape, format, start, byte_count } = entry;
    if *shape != [head_dim / 2] || head_dim > MAX_HEAD_DIM {
        return Err(Error::input(format!(
            "{name} has the shape {shape:?}, for heads of {head_dim}"
        )));
    }
    let tensor = StoredTensor::new(shape.clone(), *format, file.region(*start, *byte_count));
    Ok(format.decode(&tensor.read_blocks(name, 0..tensor.count())?))
}

/// The config, the generation config, and the tokenizer if Motley can read it.
fn small_files(path: &Path, metadata: &Metadata, mut config: Json) -> Result<ConvertedFiles> {
    let (mut texts, tokenizer_fault) = match tokenizer_files(metadata) {
        Ok(texts) => (texts, None),
        Err(fault) => (BTreeMap::new(), Some(fault.within(path.display()))),
    };
    let id = |role| special_id(metadata, role);
    config["bos_token_id"] = id("bos")?.into();
    config[END_TOKENS] = id("eos")?.into();
    let ends: Vec<_> = STOP_ROLES.into_iter().map(id).try_collect()?;
    let ends: Vec<_> = ends.into_iter().flatten().unique().collect();
    // The padding token is the tokenizer's. In `config.json` it would stop a row from being trained.
    let generation = json!({"bos_token_id": id("bos")?, "pad_token_id": id("padding")?,
        END_TOKENS: (!ends.is_empty()).then_some(ends)});
    texts.insert(CONFIG.into(), config.to_string());
    texts.insert(GENERATION_CONFIG.into(), format!("{generation:#}\n"));
    Ok(ConvertedFiles { texts, tokenizer_fault })
}
