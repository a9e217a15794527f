//! Where a chat template comes from when it is not the model's own: a file, or another model.

use std::collections::BTreeMap;
use std::path::Path;

use tokenizers::AddedToken;

use super::chat::{DEFAULT_TEMPLATE, TemplateSource, find_templates};
use super::tokenizer::Tokenizer;
use super::tokenizer_settings::TokenizerSettings;
use crate::error::{Error, Result};
use crate::model::hf::names::{PROCESSOR_TEMPLATE, TOKENIZER_CONFIG};
use crate::model::hf::{ModelFolder, has_gguf_extension};
use crate::model::locate_tokenizer;
use crate::text_file;

/// No model on the hub is named like a file with one of these extensions.
const FILE_EXTENSIONS: [&str; 5] = ["jinja", "jinja2", "j2", "json", "txt"];

pub struct TemplateDonor {
    pub templates: BTreeMap<&'static str, TemplateSource>,
    /// The variables that its templates get, such as `bos_token`.
    pub named_tokens: Vec<(String, String)>,
    /// The tokens that its tokenizer has beyond text, in the order of their ids. None without a tokenizer.
    pub added_tokens: Option<Vec<AddedToken>>,
}

impl TemplateDonor {
    /// `name` is a Jinja file, or a model: a folder, a GGUF file or a hub id.
    pub fn open(name: &str) -> Result<Self> {
        let path = Path::new(name);
        if !is_template_file(path) {
            return Self::of_model(&locate_tokenizer(name)?);
        }
        let text = text_file::read(path)?;
        if path.ends_with(TOKENIZER_CONFIG) || path.ends_with(PROCESSOR_TEMPLATE) {
            return Self::of_model(&Path::new(".").join(path).with_file_name("").as_path().into());
        }
        let templates = [(DEFAULT_TEMPLATE, TemplateSource { file: path.into(), text })].into();
        Ok(Self { templates, named_tokens: Vec::new(), added_tokens: None })
    }

    fn of_model(folder: &ModelFolder) -> Result<Self> {
        let settings = TokenizerSettings::read(folder)?;
        let templates = find_templates(folder, &settings)?;
        if !templates.contains_key(DEFAULT_TEMPLATE) {
            return Err(Error::input(
                "that model has no chat template; name an instruct model, or a Jinja file",
            ));
        }
        let added_tokens = Tokenizer::open(folder)?.backend().map(|tokenizer| {
            let by_id = BTreeMap::from_iter(tokenizer.get_added_tokens_decoder());
            by_id.into_values().collect()
        });
        Ok(Self { templates, named_tokens: settings.named_tokens(), added_tokens })
    }

    /// The markers in `text` that are meant to be one token each.
    pub fn markers_in(&self, text: &str) -> Vec<AddedToken> {
        let Some(added_tokens) = &self.added_tokens else {
            return barred_tags(text).map(|tag| AddedToken::from(tag, true)).collect();
        };
        // Some tokenizers also add runs of spaces, and plain words.
        let is_marker = |token: &AddedToken| token.special || token.content.starts_with(['<', '[']);
        let used = added_tokens.iter().filter(|token| text.contains(&token.content));
        used.filter(|token| is_marker(token)).cloned().collect()
    }
}

/// Whether `path` is meant as a template's own file, which need not exist, and not as a model.
pub fn is_template_file(path: &Path) -> bool {
    match path.metadata() {
        Ok(found) => found.is_file() && !has_gguf_extension(path),
        Err(_) => FILE_EXTENSIONS.iter().any(|end| path.extension() == Some(end.as_ref())),
    }
}

/// Whether `text` is like `<end_of_turn>`: a word in angle brackets.
pub fn is_tag(text: &str) -> bool {
    let word = text.strip_prefix('<').and_then(|rest| rest.strip_suffix('>'));
    let is_foreign = |c: char| c.is_whitespace() || "<>".contains(c);
    word.is_some_and(|word| word.contains(char::is_alphanumeric) && !word.contains(is_foreign))
}

/// The tags with a bar, such as `<|im_start|>`, which by custom are tokens and never text.
fn barred_tags(text: &str) -> impl Iterator<Item = &str> {
    const BARS: [char; 2] = ['|', '｜'];
    let tags = text.split_inclusive('>').filter_map(|run| Some(&run[run.rfind('<')?..]));
    tags.filter(|tag| is_tag(tag) && tag.contains(BARS))
}
