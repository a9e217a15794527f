//! An opened model as it travels to another host, for `#[serde(with)]`: its layers, without weights
//! or files.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Model;
use super::hf::{AdapterConfig, Config};

pub fn serialize<S: Serializer>(model: &Model, to: S) -> Result<S::Ok, S::Error> {
    let origin = model.origin.as_ref().expect("only an opened model leaves its process");
    (&origin.config, model.adapter.as_ref().map(|adapter| &adapter.config)).serialize(to)
}

pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Model, D::Error> {
    let (config, adapter) = <(Config, Option<AdapterConfig>)>::deserialize(from)?;
    Ok(Model::without_files(config, adapter))
}
