//! Which templates a model's folder holds, with transformers' order of preference.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::Value;

use crate::data::tokenizer_settings::TokenizerSettings;
use crate::error::Result;
use crate::model::hf::ModelFolder;
use crate::model::hf::names::{
    CHAT_TEMPLATE, NAMED_TEMPLATES, PROCESSOR_TEMPLATE, TOKENIZER_CONFIG,
};

pub const DEFAULT: &str = "default";
/// The name of the template for chats that have tools.
pub const TOOL_USE: &str = "tool_use";

#[derive(Clone, Debug)]
pub struct TemplateSource {
    pub file: PathBuf,
    pub text: String,
}

/// Finds the folder's [`DEFAULT`] and [`TOOL_USE`] templates, where it has them. If any template is
/// in a file of its own, those in the tokenizer's config are disregarded. A processor's file counts
/// only if there is no other.
pub fn find(
    folder: &ModelFolder,
    settings: &TokenizerSettings,
) -> Result<BTreeMap<&'static str, TemplateSource>> {
    let named_file = |name| format!("{NAMED_TEMPLATES}/{name}.jinja");
    let files = [
        (DEFAULT, CHAT_TEMPLATE.into()),
        (DEFAULT, named_file(DEFAULT)),
        (TOOL_USE, named_file(TOOL_USE)),
    ];
    let mut sources = BTreeMap::new();
    for (name, file) in files.into_iter().filter(|(_, file)| folder.holds(file)) {
        sources
            .insert(name, TemplateSource { text: folder.text(&file)?, file: folder.path(&file) });
    }
    if !sources.is_empty() {
        return Ok(sources);
    }
    for name in [DEFAULT, TOOL_USE] {
        let text = match settings.get("chat_template") {
            Value::Array(list) => {
                list.iter().find(|one| one["name"] == name).and_then(|one| one["template"].as_str())
            }
            Value::Object(by_name) => by_name.get(name).and_then(Value::as_str),
            only => only.as_str().filter(|_| name == DEFAULT),
        };
        if let Some(text) = text.filter(|text| !text.is_empty()) {
            // Jinja reads every kind of line end as a line feed.
            let text = text.replace("\r\n", "\n").replace('\r', "\n");
            sources.insert(name, TemplateSource { file: folder.path(TOKENIZER_CONFIG), text });
        }
    }
    if sources.is_empty()
        && folder.holds(PROCESSOR_TEMPLATE)
        && let Some(text) = folder.json(PROCESSOR_TEMPLATE)?.get("chat_template")?
    {
        sources.insert(DEFAULT, TemplateSource { file: folder.path(PROCESSOR_TEMPLATE), text });
    }
    Ok(sources)
}
