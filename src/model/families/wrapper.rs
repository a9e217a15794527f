//! Checkpoints that wrap a text model with towers for images or sound. Motley trains the text model,
//! and `hf::carried` takes all other tensors along.

use super::family::Family;
use super::quantization;
use crate::error::Result;
use crate::model::config::Config;
use crate::model::hf::JsonFile;
use crate::model::hf::names::{END_TOKENS, TEXT_CONFIG, TIED};

pub struct Wrapper {
    pub model_type: &'static str,
    /// transformers' class, as `architectures` lists it.
    pub architecture: &'static str,
    /// The families that its text model may have. The first is the default.
    pub text_types: &'static [&'static str],
    /// The wrapper has the head, so its own config says whether that is tied.
    pub is_tied_by_default: bool,
    /// Keys that the text model follows alone, but not in this wrapper. They are refused.
    pub unused_text_keys: &'static [&'static str],
    /// The keys that name placeholders which it embeds as the pad token, with their defaults.
    pub padded_placeholders: &'static [(&'static str, u32)],
}

impl Wrapper {
    /// The family of the text model, and its config with the keys that the wrapper decides.
    pub fn text_model(
        &self,
        file: &JsonFile,
        families: &'static [Family],
    ) -> Result<(&'static Family, JsonFile)> {
        quantization::is_nf4(file)?;
        let mut text = file.section(TEXT_CONFIG)?;
        if text.fields.is_empty() {
            return Err(file.invalid(TEXT_CONFIG, "it must describe the text model"));
        }
        let given = text.get::<String>("model_type")?;
        let model_type = given.as_deref().unwrap_or(self.text_types[0]);
        let family = families.iter().find(|family| family.model_type == model_type);
        let Some(family) = family.filter(|_| self.text_types.contains(&model_type)) else {
            let problem = format!("{} wraps only {}", self.model_type, self.text_types.join(", "));
            return Err(text.invalid("model_type", problem));
        };
        let is_set = |key: &&&str| text.fields.get(**key).is_some_and(|value| !value.is_null());
        if let Some(key) = self.unused_text_keys.iter().find(is_set) {
            return Err(text.invalid(key, format!("{} does not apply it", self.architecture)));
        }
        let tied = file.get(TIED)?.unwrap_or(self.is_tied_by_default);
        text.fields.insert(TIED.into(), tied.into());
        if let Some(ends) = file.get(END_TOKENS)? {
            text.fields.insert(END_TOKENS.into(), ends);
        }
        Ok((family, text))
    }

    /// The config of the `text` model as it runs in this wrapper, whose own config is `file`.
    pub fn around(&self, text: Config, file: &JsonFile) -> Result<Config> {
        let mut file = file.clone();
        file.fill_in(self.padded_placeholders.iter().map(|&(key, id)| (key, id.into())));
        let mut read_as_padding = Vec::new();
        for (key, _) in self.padded_placeholders {
            read_as_padding.extend(file.get::<u32>(key)?);
        }
        if !read_as_padding.is_empty() && text.pad_token.is_none() {
            let problem = format!("{} embeds its placeholders as that token", self.architecture);
            return Err(file.invalid_in(TEXT_CONFIG, "pad_token_id", problem));
        }
        Ok(Config { wrapper: Some(self.model_type.into()), read_as_padding, ..text })
    }
}
