//! A model's chat template: from messages to the text that the model reads.

use std::ops::Range;
use std::path::Path;

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::answers::Frame;
use super::jinja::Jinja;
use super::message::Chat;
use crate::data::tokenizer::{setting, special_token};
use crate::error::{Error, Result};
use crate::text_file;

const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub struct Template {
    jinja: Jinja,
    frame: Frame,
    digest: [u8; 32],
}

impl Template {
    /// The template in a model's folder, if it has one. `added_tokens` are the tokenizer's.
    pub fn open(folder: &Path, added_tokens: &[String]) -> Result<Option<Self>> {
        let Some((file, source)) = find_source(folder)? else { return Ok(None) };
        let mut special_tokens = Vec::new();
        for name in SPECIAL_TOKENS {
            special_tokens.extend(special_token(folder, name)?.map(|token| (name, token)));
        }
        let unusable = |cause| {
            Error::input(format!(
                "the chat template in {} cannot be used: {cause}; mend it, or give `text` or \
                 `input_ids` rows",
                folder.join(file).display()
            ))
        };
        let jinja = Jinja::compile(&source, &special_tokens).map_err(unusable)?;
        let frame = Frame::discover(&jinja, added_tokens).map_err(unusable)?;
        let digest = Sha256::digest(format!("{special_tokens:?} {source}")).into();
        Ok(Some(Self { jinja, frame, digest }))
    }

    /// The text of a chat, and the bytes of it that are trained, in order.
    pub fn render(&self, chat: &Chat) -> Result<(String, Vec<Range<usize>>)> {
        let text = self.jinja.render(chat, false)?;
        let answers = self.frame.answers(&self.jinja, chat, &text)?;
        Ok((text, answers))
    }

    /// The text after which the model writes the next answer.
    pub fn render_prompt(&self, chat: &Chat) -> Result<String> {
        self.jinja.render(chat, true)
    }

    /// What the model writes when its answer is over.
    pub fn end_of_turn(&self) -> Option<&str> {
        self.frame.closing()
    }

    pub fn digest(&self) -> [u8; 32] {
        self.digest
    }
}

/// The file's name and the template in it, with transformers' order of preference.
fn find_source(folder: &Path) -> Result<Option<(&'static str, String)>> {
    const OWN_FILE: &str = "chat_template.jinja";
    const CONFIG: &str = "tokenizer_config.json";
    if folder.join(OWN_FILE).symlink_metadata().is_ok() {
        return Ok(Some((OWN_FILE, text_file::read(&folder.join(OWN_FILE))?)));
    }
    let given = setting(folder, &[CONFIG], "chat_template")?;
    let source = match &given {
        Value::Array(named) => named
            .iter()
            .find(|one| one["name"] == "default")
            .and_then(|one| one["template"].as_str()),
        one => one.as_str(),
    };
    // Jinja reads every kind of line end as a line feed.
    let source = source.filter(|source| !source.is_empty());
    Ok(source.map(|source| (CONFIG, source.replace("\r\n", "\n").replace('\r', "\n"))))
}
