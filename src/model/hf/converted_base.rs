//! What an adapter records of a base that is quantised or in GGUF, beyond what PEFT's config holds.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::folder::ModelFolder;
use crate::durable::write_file;
use crate::error::Result;

const FILE: &str = "converted_base.json";

/// A few numbers from some of a model's tensors, by name.
pub type WeightSamples = BTreeMap<String, WeightSample>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WeightSample {
    /// The shape of the whole tensor.
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
    /// The root mean square of the distance between the levels that the values were rounded to.
    /// None if they are not quantised.
    pub step: Option<f32>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ConvertedBase {
    /// The base as Motley names it. PEFT's config has no place for the name of a GGUF file.
    pub name: Option<String>,
    pub samples: WeightSamples,
}

impl ConvertedBase {
    /// It is empty for an adapter on any other base.
    pub fn read(folder: &Path) -> Result<Self> {
        ModelFolder::from(folder).json_or_empty(FILE)?.parse()
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        write_file(&folder.join(FILE), &serde_json::to_vec(self).expect("keys are text"))
    }
}
