//! Sends an opened model to another host, through `#[serde(with)]`. Only its config and its
//! adapter's travel, and the other host builds the layers from those, without weights or files.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Model;
use super::config::Config;
use super::hf::AdapterConfig;

pub fn serialize<S: Serializer>(model: &Model, to: S) -> Result<S::Ok, S::Error> {
    let origin = model.origin.as_ref().expect("only an opened model leaves its process");
    (&origin.config, model.adapter.as_ref().map(|adapter| &adapter.config)).serialize(to)
}

pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Model, D::Error> {
    let (config, adapter) = <(Config, Option<AdapterConfig>)>::deserialize(from)?;
    Ok(Model::without_files(config, adapter))
}
