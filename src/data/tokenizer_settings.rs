//! What a model's folder says of its tokenizer beside `tokenizer.json`, as transformers reads it.

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::error::Result;
use crate::model::hf::ModelFolder;
use crate::model::hf::names::{ADDED_TOKENS, SPECIAL_TOKENS, TOKENIZER_CONFIG};

pub const DECODER: &str = "added_tokens_decoder";
const NAMED_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const TOKEN_LISTS: [&str; 2] = ["additional_special_tokens", "extra_special_tokens"];

pub struct TokenizerSettings {
    settings: Map<String, Value>,
    /// The content of `added_tokens.json`: each token with its id.
    older_added_tokens: Map<String, Value>,
}

impl TokenizerSettings {
    pub fn read(folder: &ModelFolder) -> Result<Self> {
        let read = |name| folder.json_or_empty(name).map(|file| file.fields);
        let mut settings = read(TOKENIZER_CONFIG)?;
        let mut older_added_tokens = Map::new();
        // The older files count only where the config does not list the added tokens itself.
        if !settings.contains_key(DECODER) {
            settings.extend(read(SPECIAL_TOKENS)?);
            older_added_tokens = read(ADDED_TOKENS)?;
        }
        Ok(Self { settings, older_added_tokens })
    }

    pub fn all(&self) -> &Map<String, Value> {
        &self.settings
    }

    pub fn get(&self, key: &str) -> &Value {
        self.settings.get(key).unwrap_or(&Value::Null)
    }

    /// The text of a token such as `eos_token`.
    pub fn token(&self, name: &str) -> Option<&str> {
        text_of(self.get(name))
    }

    /// The variables that a chat template gets, such as `bos_token`.
    pub fn named_tokens(&self) -> Vec<(String, String)> {
        let usual = NAMED_TOKENS.into_iter().map(|name| (name, self.get(name)));
        let own = self.get(TOKEN_LISTS[1]).as_object().into_iter().flatten();
        let all = usual.chain(own.map(|(name, token)| (name.as_str(), token)));
        all.filter_map(|(name, token)| Some((name.into(), text_of(token)?.into()))).collect()
    }

    /// Adds to `tokenizer` the tokens that these files name and `tokenizer.json` lacks, and returns
    /// them.
    pub fn add_tokens(
        &self,
        tokenizer: &mut tokenizers::Tokenizer,
    ) -> tokenizers::Result<Vec<AddedToken>> {
        let named = self.named_tokens().into_iter().map(|(_, token)| token);
        let listed = TOKEN_LISTS.iter().filter_map(|key| self.get(key).as_array()).flatten();
        let special: Vec<_> = named.chain(listed.filter_map(text_of).map(String::from)).collect();
        let known = tokenizer.get_added_vocabulary().get_vocab();

        let mut numbered = Vec::new();
        for (id, token) in self.get(DECODER).as_object().into_iter().flatten() {
            numbered.extend(described(token).map(|token| (id.parse().ok(), token)));
        }
        for (text, id) in &self.older_added_tokens {
            if !known.contains_key(text) {
                numbered.push((id.as_u64(), AddedToken::from(text, special.contains(text))));
            }
        }
        numbered.sort_by_key(|(id, _)| *id);
        let mut tokens: Vec<_> = numbered.into_iter().map(|(_, token)| token).collect();
        for text in special.iter().filter(|text| !known.contains_key(*text)) {
            if tokens.iter().all(|token| token.content != *text) {
                tokens.push(AddedToken::from(text, true));
            }
        }
        let present = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        tokens.retain(|token| {
            known.get(&token.content).and_then(|id| present.get(id)) != Some(token)
        });
        if !tokens.is_empty() {
            tokenizer.add_tokens(tokens.clone())?;
        }
        Ok(tokens)
    }
}

fn text_of(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

fn described(token: &Value) -> Option<AddedToken> {
    let is_on = |key: &str| token[key] == true;
    let plain = AddedToken::from(text_of(token)?, is_on("special"));
    let normalized = token["normalized"].as_bool().unwrap_or(plain.normalized);
    let stripped = plain.lstrip(is_on("lstrip")).rstrip(is_on("rstrip"));
    Some(stripped.single_word(is_on("single_word")).normalized(normalized))
}
