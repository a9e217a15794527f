//! From a model's config to the keys of a GGUF file that mean the same.

use std::collections::HashMap;

use super::architecture::LLAMA;
use super::config::WHOLE_HEAD_SIZES;
use super::config::{DEFAULT_THETA, NORM_EPS, SCALING_FACTOR, SCALING_TYPE, SIZES, THETA};
use super::metadata::{ARCHITECTURE, FILE_KIND, Metadata};
use crate::error::{Error, Result};
use crate::model::config::Config;
use crate::model::families::{self, RotaryBase};
use crate::model::hf::JsonFile;

/// The keys that say what the file is, and all of the architecture's but those of rotary scaling.
pub fn size_keys(architecture: &str, config: &Config) -> Metadata {
    let settings: HashMap<_, _> = families::keys_for_export(config).into_iter().collect();
    let size = |name| settings[name].as_u64().expect("a decoder's size") as usize;
    let sizes = SIZES.map(|(key, name)| (key, size(name)));
    let head_sizes = WHOLE_HEAD_SIZES.map(|key| (key, config.head_dim));
    let mut metadata = Metadata::default();
    metadata.set(ARCHITECTURE, architecture);
    metadata.set(FILE_KIND, "model");
    for (key, size) in sizes.into_iter().chain(head_sizes) {
        metadata.set(format!("{architecture}.{key}"), size);
    }
    metadata.set(format!("{architecture}.{NORM_EPS}"), config.norm_eps);
    metadata
}

/// Adds the keys of rotary positions. Returns the divisors of the frequencies, if the scaling is
/// one that GGUF stores as those. `file` is what `config` was read from.
pub fn add_rotary(
    metadata: &mut Metadata,
    architecture: &str,
    config: &Config,
    file: &JsonFile,
) -> Result<Option<Vec<f32>>> {
    let base = RotaryBase::read(file, config.head_dim, DEFAULT_THETA.into())?;
    let frequencies = base.frequencies.iter().zip(&config.rotary.frequencies);
    let divisors: Vec<_> = frequencies.map(|(plain, scaled)| plain / scaled).collect();
    let key = |key: &str| format!("{architecture}.{key}");
    metadata.set(key(THETA), base.theta as f32);
    match base.scaling.as_deref() {
        None | Some("default") => Ok(None),
        Some("linear") => {
            metadata.set(key(SCALING_TYPE), "linear");
            metadata.set(key(SCALING_FACTOR), divisors[0]);
            Ok(None)
        }
        Some("llama3") if architecture == LLAMA => Ok(Some(divisors)),
        Some(other) => Err(Error::input(format!(
            "Motley does not write the rope_type {other} to GGUF for {}",
            config.model_type
        ))),
    }
}
