//! The tokens that end generation, as a config or a generation config lists them.

use std::path::Path;

use serde::Deserialize;

use super::folder::ModelFolder;
use super::json_file::JsonFile;
use super::names::GENERATION_CONFIG;
use crate::error::Result;

#[derive(Deserialize)]
struct EndTokenKeys {
    eos_token_id: Option<OneOrMoreIds>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum OneOrMoreIds {
    One(i64),
    More(Vec<i64>),
}

/// The end tokens that `file` lists, or None if the key is missing or null.
pub fn end_token_ids(file: &JsonFile) -> Result<Option<Vec<i64>>> {
    let keys: EndTokenKeys = file.parse()?;
    Ok(keys.eos_token_id.map(|ids| match ids {
        OneOrMoreIds::One(id) => vec![id],
        OneOrMoreIds::More(ids) => ids,
    }))
}

/// The end tokens in a folder's generation config. This serves an adapter's folder, which has no
/// `config.json`.
pub fn stops_in(folder: &Path) -> Result<Vec<u32>> {
    let ids = end_token_ids(&ModelFolder::from(folder).json_or_empty(GENERATION_CONFIG)?)?;
    Ok(ids.into_iter().flatten().filter_map(|id| id.try_into().ok()).collect())
}
