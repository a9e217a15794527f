//! The small files that go wherever a model goes: its config, tokenizer and templates.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value};

use super::Dtype;
use super::files::{COMPANIONS, CONFIG};
use super::json::{JsonObject, read_text};
use crate::durable::{write_file, write_json};
use crate::error::{Error, Result};

/// Held in memory, so that a run can be saved after its source folder has gone.
#[derive(Default)]
pub struct Companions {
    config: Map<String, Value>,
    others: Vec<(&'static str, Vec<u8>)>,
}

impl Companions {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut others = Vec::new();
        for name in COMPANIONS {
            let path = folder.join(name);
            if path.symlink_metadata().is_err() {
                continue;
            }
            // JSON becomes plain UTF-8, the only form that transformers reads.
            let content = match name.ends_with(".json") {
                true => read_text(&path)?.into_bytes(),
                false => fs::read(&path).map_err(|cause| Error::reading(&path, cause))?,
            };
            others.push((name, content));
        }
        Ok(Self { config: JsonObject::read(&folder.join(CONFIG))?.fields().clone(), others })
    }

    pub(super) fn write_config(&self, folder: &Path, dtype: Dtype) -> Result<()> {
        let mut config = self.config.clone();
        config.insert("dtype".into(), dtype.torch_name().into());
        if let Some(older_spelling) = config.get_mut("torch_dtype") {
            *older_spelling = dtype.torch_name().into();
        }
        write_json(&folder.join(CONFIG), &config.into())
    }

    pub(super) fn write_others(&self, folder: &Path) -> Result<()> {
        self.others.iter().try_for_each(|(name, content)| write_file(&folder.join(name), content))
    }
}
