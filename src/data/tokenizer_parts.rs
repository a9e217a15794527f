//! Gathers what a model's files say of its tokenizer, for a format that keeps it all in one place.

use std::collections::BTreeMap;
use std::path::Path;

use super::chat::{DEFAULT_TEMPLATE, find_templates};
use super::tokenizer::Tokenizer;
use super::tokenizer_settings::TokenizerSettings;
use crate::error::{Error, Result};
use crate::model::TokenizerParts;
use crate::model::hf::ModelFolder;
use crate::model::hf::names::TOKENIZER;

impl Tokenizer {
    /// `folder` is the one that it was opened from.
    pub(crate) fn parts(&self, folder: &ModelFolder) -> Result<TokenizerParts<'_>> {
        let backend = self.backend().ok_or_else(|| {
            let missing = || Error::reading(folder.place(), format!("it has no {TOKENIZER}"));
            let fault = folder.tokenizer_fault().cloned().unwrap_or_else(missing);
            fault.with_advice("A whole model in GGUF needs its tokenizer")
        })?;
        let settings = TokenizerSettings::read(folder)?;
        let named = settings.named_tokens().into_iter();
        let named = named.filter_map(|(name, text)| Some((name, backend.token_to_id(&text)?)));

        let mut named_templates = BTreeMap::new();
        for file in folder.named_templates() {
            let name = Path::new(&file).file_stem().unwrap_or_default().to_string_lossy();
            named_templates.insert(name.into_owned(), folder.text(&file)?);
        }
        let in_use = find_templates(folder, &settings)?.into_iter();
        named_templates.extend(in_use.map(|(name, source)| (name.into(), source.text)));

        let chat = self.encode_chat_prompt(None, "Hello").unwrap_or_default();
        let mut before = self.encode_prompt("")?;
        Ok(TokenizerParts {
            backend,
            after: before.split_off(self.start().len()),
            before,
            named: named.collect(),
            stops: self.stop_tokens(),
            template: named_templates.remove(DEFAULT_TEMPLATE),
            named_templates,
            chats_open_with_marker: chat.first().is_some_and(|&id| self.is_added_or_end(id)),
        })
    }
}
