//! Text to ids and back, as the model's folder prescribes.

use std::ops::Range;

use sha2::{Digest, Sha256};
use tokenizers::{Encoding, Token};

use super::chat::{Chat, ChatMessage, ChatRole, Template};
use super::tokenizer_settings::TokenizerSettings;
use crate::error::{Error, Result};
use crate::model::hf::names::{CONFIG, END_TOKENS, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG};
use crate::model::hf::{self, ModelFolder};
use crate::setting::CHAT_TEMPLATE;

/// Files that show that a model has a tokenizer, so that bytes would mean nothing to it.
const OTHER_FORMS: [&str; 8] = [
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    TOKENIZER_CONFIG,
];

/// A model's tokenizer, or bytes for a model that has none.
pub struct Tokenizer {
    backend: Backend,
    start: Vec<u32>,
    end: Option<u32>,
    /// The ids of the tokens that were added to the vocabulary, such as a template's markers, sorted.
    added: Vec<u32>,
    /// An error here is reported only when a chat turns up, because other data needs no template.
    template: Result<Option<Template>>,
}

enum Backend {
    Bytes,
    Json {
        tokenizer: Box<tokenizers::Tokenizer>,
        digest: [u8; 32],
    },
    /// The tokenizer is in a form that Motley does not read. The error is reported only when text
    /// turns up, because ids need no tokenizer.
    Unreadable(Error),
}

impl Tokenizer {
    /// The folder's `tokenizer.json`, or bytes if it has no tokenizer in any form.
    pub fn open(model_folder: impl Into<ModelFolder>) -> Result<Self> {
        let model_folder = &model_folder.into();
        model_folder.check_readable()?;
        if model_folder.holds(TOKENIZER) {
            return Self::from_json(model_folder);
        }
        let other_form = OTHER_FORMS.into_iter().find(|name| model_folder.holds(name));
        let backend = match (model_folder.tokenizer_fault(), other_form) {
            (None, None) => Backend::Bytes,
            (Some(fault), _) => Backend::Unreadable(fault.clone().with_advice(
                "Text cannot be read with it: give `input_ids` rows, or use the original model",
            )),
            (None, Some(name)) => Backend::Unreadable(Error::input(format!(
                "{} has {name} but no tokenizer.json, the only form of tokenizer that Motley \
                 reads; write one with transformers' \
                 `AutoTokenizer.from_pretrained(folder).save_pretrained(folder)`",
                model_folder.place().display()
            ))),
        };
        let settings = TokenizerSettings::read(model_folder)?;
        Ok(Self {
            backend,
            start: Vec::new(),
            end: end_token_by_id(model_folder)?,
            added: Vec::new(),
            template: Template::open(model_folder, &settings, Vec::new()),
        })
    }

    fn from_json(folder: &ModelFolder) -> Result<Self> {
        let path = folder.path(TOKENIZER);
        let json = folder.text(TOKENIZER)?;
        let broken = |cause: tokenizers::Error| {
            Error::reading(&path, format!("{cause}; download or save it again")).with_source(cause)
        };
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(&json).map_err(broken)?;
        // Padding and truncation are left over from the last call before the file was saved.
        // transformers ignores them too.
        tokenizer.with_padding(None).with_truncation(None).map_err(broken)?;
        let settings = TokenizerSettings::read(folder)?;
        let further_tokens = settings.add_tokens(&mut tokenizer).map_err(broken)?;
        let start = start_tokens(&tokenizer).map_err(broken)?;
        let end = settings.token("eos_token").and_then(|name| tokenizer.token_to_id(name));
        let end = if end.is_some() { end } else { end_token_by_id(folder)? };
        let digest = Sha256::new_with_prefix(&json).chain_update(format!("{further_tokens:?}"));
        let added_tokens = tokenizer.get_added_vocabulary().get_vocab();
        let template = Template::open(folder, &settings, added_tokens.keys().cloned().collect());
        let mut added: Vec<_> = added_tokens.values().copied().collect();
        added.sort_unstable();
        let backend =
            Backend::Json { tokenizer: Box::new(tokenizer), digest: digest.finalize().into() };
        Ok(Self { backend, start, end, added, template })
    }

    /// The tokenizer that `tokenizer.json` describes, if the model has one.
    pub(super) fn backend(&self) -> Option<&tokenizers::Tokenizer> {
        if let Backend::Json { tokenizer, .. } = &self.backend { Some(tokenizer) } else { None }
    }

    /// Whether its `tokenizer.json` has no token with this id.
    pub fn lacks(&self, id: u32) -> bool {
        self.backend().is_some_and(|tokenizer| tokenizer.id_to_token(id).is_none())
    }

    /// Whether ids are the bytes of UTF-8 text.
    pub fn is_bytes(&self) -> bool {
        matches!(self.backend, Backend::Bytes)
    }

    /// The ids of transformers' `tokenizer(text)`, with the start token if it adds one.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, true)
    }

    /// Whether the model comes with a chat template, even a broken one.
    pub fn has_chat_template(&self) -> bool {
        !matches!(self.template, Ok(None))
    }

    /// The ids of transformers' `apply_chat_template(messages, add_generation_prompt=True)`.
    pub fn encode_chat_prompt(&self, system: Option<&str>, user: &str) -> Result<Vec<u32>> {
        self.encode_conversation(system, &[user])
    }

    /// The same for a longer chat, whose `turns` are the user's and the assistant's in turn.
    pub(crate) fn encode_conversation(
        &self,
        system: Option<&str>,
        turns: &[&str],
    ) -> Result<Vec<u32>> {
        let system = system.map(|text| ChatMessage::new(ChatRole::System, text));
        let roles = [ChatRole::User, ChatRole::Assistant].into_iter().cycle();
        let turns = roles.zip(turns).map(|(role, &text)| ChatMessage::new(role, text));
        let messages = system.into_iter().chain(turns).collect();
        self.encode(&self.template()?.render_prompt(&Chat::of(messages))?)
    }

    /// The tokens that end what is trained: a document, or an answer in the chat template.
    pub fn stop_tokens(&self) -> Vec<u32> {
        let closings = self.template().map_or(Vec::new(), Template::stops);
        let mut stops = Vec::from_iter(self.end);
        for id in closings.iter().filter_map(|closing| self.added_id(closing)) {
            if !stops.contains(&id) {
                stops.push(id);
            }
        }
        stops
    }

    pub(super) fn added_among(&self, ids: &[u32]) -> impl Iterator<Item = u32> {
        ids.iter().copied().filter(|id| self.added.binary_search(id).is_ok())
    }

    pub(super) fn is_added_or_end(&self, id: u32) -> bool {
        self.end == Some(id) || self.added.binary_search(&id).is_ok()
    }

    pub(super) fn added_id(&self, token: &str) -> Option<u32> {
        let Backend::Json { tokenizer, .. } = &self.backend else { return None };
        tokenizer.get_added_vocabulary().get_vocab().get(token).copied()
    }

    /// The text of `ids`, special tokens included. Broken UTF-8 becomes U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        match &self.backend {
            Backend::Bytes => {
                // 0xff is never valid UTF-8, so an id that is no byte shows as U+FFFD too.
                let bytes: Vec<u8> = ids.iter().map(|&id| id.try_into().unwrap_or(0xff)).collect();
                Ok(String::from_utf8_lossy(&bytes).into_owned())
            }
            Backend::Json { tokenizer, .. } => tokenizer.decode(ids, false).map_err(failed),
            Backend::Unreadable(error) => Err(error.clone()),
        }
    }

    /// The ids of transformers' `tokenizer(text, add_special_tokens=False)`.
    pub(super) fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, false)
    }

    fn encode_with(&self, text: &str, special_tokens: bool) -> Result<Vec<u32>> {
        match &self.backend {
            Backend::Bytes => Ok(text.bytes().map(u32::from).collect()),
            Backend::Json { tokenizer, .. } => {
                Ok(tokenizer.encode_fast(text, special_tokens).map_err(failed)?.get_ids().to_vec())
            }
            Backend::Unreadable(error) => Err(error.clone()),
        }
    }

    /// The ids of [`encode`](Self::encode), each with the bytes of the text that it stands for.
    pub(super) fn encode_with_bytes(&self, text: &str) -> Result<Vec<(u32, Range<usize>)>> {
        let Backend::Json { tokenizer, .. } = &self.backend else {
            return Ok(self.encode(text)?.into_iter().zip((0..).map(|at| at..at + 1)).collect());
        };
        let encoding = tokenizer.encode(text, false).map_err(failed)?;
        let added_tokens = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let located = |(&id, &(start, end)): (&u32, &(usize, usize))| {
            // An added token may swallow the white space after it. That space is left out of its
            // range, or the token could count as part of an answer.
            let marker = text.get(start..end).filter(|_| added_tokens.contains_key(&id));
            let marker = marker.map(str::trim_end).filter(|marker| !marker.is_empty());
            (id, start..marker.map_or(end, |marker| start + marker.len()))
        };
        Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(located).collect())
    }

    pub(super) fn template(&self) -> Result<&Template> {
        if let (Backend::Unreadable(error), Ok(None)) = (&self.backend, &self.template) {
            return Err(error.clone());
        }
        self.template.as_ref().map_err(Error::clone)?.as_ref().ok_or_else(|| {
            Error::input(format!(
                "the model has no chat template, as is usual for a base model; use its instruct \
                 version, or train it with {CHAT_TEMPLATE} and that version's id or a Jinja file"
            ))
        })
    }

    /// What the tokenizer puts in front of every prompt: as a rule nothing, or one token.
    pub(super) fn start(&self) -> &[u32] {
        &self.start
    }

    /// The token that ends a document, if the model names one.
    pub fn end(&self) -> Option<u32> {
        self.end
    }

    /// A cache key, which differs between any two tokenizers that could give different ids.
    pub(super) fn fingerprint(&self) -> String {
        let backend = match &self.backend {
            Backend::Bytes => "bytes".into(),
            Backend::Json { digest, .. } => format!("{digest:?}"),
            Backend::Unreadable(_) => "none".into(),
        };
        let template =
            self.template.as_ref().map(|template| template.as_ref().map(Template::digest));
        format!("{backend} {:?} {:?} {template:?}", self.start, self.end)
    }

    /// Refuses ids from this tokenizer that the model has no embedding for.
    pub(super) fn check_vocabulary(&self, ids: &[u32], vocab_size: usize) -> Result<()> {
        let Some(&id) = ids.iter().find(|&&id| id as usize >= vocab_size) else { return Ok(()) };
        let outside = format!("outside the model's vocabulary of {vocab_size}");
        Err(Error::input(if Some(id) == self.end {
            format!("the end token {id} is {outside}; correct the model's {END_TOKENS}")
        } else if self.is_bytes() {
            format!(
                "the model has no tokenizer, so text is read as bytes, and byte {id} is \
                 {outside}; set vocab_size to 256 in its config.json, or add its tokenizer.json"
            )
        } else {
            format!(
                "the token {:?} has id {id}, which is {outside}; use the tokenizer that belongs \
                 to this model",
                self.decode(&[id])?
            )
        }))
    }
}

pub fn failed(cause: tokenizers::Error) -> Error {
    Error::input(format!("the tokenizer failed: {cause}; check the model's tokenizer.json"))
        .with_source(cause)
}

/// Finds the start tokens by running the post-processor on a dummy text, which works for every kind
/// of post-processor.
fn start_tokens(tokenizer: &tokenizers::Tokenizer) -> tokenizers::Result<Vec<u32>> {
    const TEXT: u32 = u32::MAX;
    let text = Encoding::from_tokens(vec![Token::new(TEXT, "a".into(), (0, 1))], 0);
    let framed = tokenizer.post_process(text, None, true)?;
    Ok(framed.get_ids().iter().copied().take_while(|&id| id != TEXT).collect())
}

/// The first end token in the model's config, or else in its generation config. That order matters:
/// the generation config lists all tokens that end a sample, and its first need not end a document.
fn end_token_by_id(folder: &ModelFolder) -> Result<Option<u32>> {
    for file in [CONFIG, GENERATION_CONFIG] {
        let ids = hf::end_token_ids(&folder.json_or_empty(file)?)?;
        if let Some(id) = ids.and_then(|ids| u32::try_from(*ids.first()?).ok()) {
            return Ok(Some(id));
        }
    }
    Ok(None)
}
