//! Sends an opened model to another host, through `#[serde(with)]`. The other host builds the layers
//! from a description, without weights or files.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Model;
use super::config::Config;
use super::hf::AdapterConfig;
use super::objective::PairObjective;
use crate::quant::Format;

#[derive(Serialize, Deserialize)]
struct Blueprint {
    config: Config,
    adapter: Option<AdapterConfig>,
    /// For each parameter, the formats that it is kept in.
    formats: Vec<Option<Vec<Format>>>,
    objective: Option<PairObjective>,
}

pub fn serialize<S: Serializer>(model: &Model, to: S) -> Result<S::Ok, S::Error> {
    let origin = model.origin.as_ref().expect("only an opened model leaves its process");
    let blueprint = Blueprint {
        config: origin.config.clone(),
        adapter: model.adapter.as_ref().map(|adapter| adapter.config.clone()),
        formats: model.parameters.iter().map(|spec| spec.formats.clone()).collect(),
        objective: model.objective.clone(),
    };
    blueprint.serialize(to)
}

pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Model, D::Error> {
    let Blueprint { config, adapter, formats, objective } = Blueprint::deserialize(from)?;
    let mut model = Model::without_files(config, adapter);
    for (spec, formats) in model.parameters.iter_mut().zip(formats) {
        spec.formats = formats;
    }
    Ok(Model { objective, ..model })
}
