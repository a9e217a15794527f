//! What Motley records of an adapter's base. It is separate from PEFT's config, since PEFT warns of
//! keys that it does not know.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::json_file::JsonFile;
use crate::durable::write_json;
use crate::error::Result;
use crate::quant::Quantize;
use crate::run_layout::{CONFIG, run_that_wrote};

const FILE: &str = "base.json";
/// The file that Motley 0.1 wrote instead. It holds only the identity's `base` value.
const HASH_FILE: &str = "base.sha256";

/// Hashes and settings that tell an adapter's base model from any other.
pub type BaseIdentity = BTreeMap<String, String>;

#[derive(Default, Serialize, Deserialize)]
pub struct BaseRecord {
    #[serde(flatten)]
    pub identity: BaseIdentity,
    /// The setting that gives the base as training computed with it, if that is known.
    pub quantize: Option<Quantize>,
}

impl BaseRecord {
    /// It is empty unless Motley wrote the adapter in `folder`.
    pub fn read(folder: &Path) -> Result<Self> {
        let file = folder.join(FILE);
        if file.exists() {
            let Self { identity, quantize } = JsonFile::read(&file)?.parse()?;
            return Ok(Self { identity, quantize: quantize.or_else(|| setting_of_run(folder)) });
        }
        let hash = fs::read_to_string(folder.join(HASH_FILE)).ok();
        let identity = hash.map(|hash| ("base".into(), hash.trim().into())).into_iter().collect();
        Ok(Self { identity, quantize: None })
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        write_json(&folder.join(FILE), &json!(self))
    }
}

/// For a record that does not say: the stored setting of the run whose result or checkpoint the
/// `adapter` is.
fn setting_of_run(adapter: &Path) -> Option<Quantize> {
    #[derive(Deserialize)]
    struct StoredSettings {
        quantize: Quantize,
    }
    let text = fs::read_to_string(run_that_wrote(adapter)?.join(CONFIG)).ok()?;
    toml::from_str(&text).ok().map(|settings: StoredSettings| settings.quantize)
}
