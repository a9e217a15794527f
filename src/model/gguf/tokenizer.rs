//! From a GGUF file's vocabulary to the tokenizer files of a Hugging Face folder.
//!
//! GGUF has the tokens and their merges or scores, but only a name for how text is cut up first. A
//! name that is not known here is refused, since a guess would give wrong ids without a sign.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;
use serde_json::{Value as Json, json};

use super::metadata::{Metadata, Value};
use super::pre_tokenizers::{PRE_TOKENIZERS, byte_level_step, known_names, nfc_step};
use super::tokenizer_keys::*;
use crate::error::{Error, Result};
use crate::model::hf::is_named_template;
use crate::model::hf::names::{CHAT_TEMPLATE, NAMED_TEMPLATES, TOKENIZER, TOKENIZER_CONFIG};

/// SentencePiece makes no longer token. The limit bounds the search for a token's merges.
const MAX_PIECE_BYTES: usize = 2048;

/// `tokenizer.json`. It borrows the tokens, of which there may be a quarter of a million.
#[derive(Default, Serialize)]
struct TokenizerFile<'a> {
    version: &'a str,
    added_tokens: Vec<Json>,
    normalizer: Json,
    pre_tokenizer: Json,
    post_processor: Json,
    decoder: Json,
    model: Bpe<'a>,
}

#[derive(Default, Serialize)]
#[serde(tag = "type", rename = "BPE")]
struct Bpe<'a> {
    unk_token: Option<&'a str>,
    fuse_unk: bool,
    byte_fallback: bool,
    /// Whether a word that is a token is taken as it is.
    ignore_merges: bool,
    #[serde(serialize_with = "in_order_of_ids")]
    vocab: HashMap<&'a str, usize>,
    merges: Vec<(&'a str, &'a str)>,
}

fn in_order_of_ids<S: serde::Serializer>(
    ids: &HashMap<&str, usize>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let mut tokens: Vec<_> = ids.iter().collect();
    tokens.sort_unstable_by_key(|&(_, id)| id);
    serializer.collect_map(tokens)
}

/// The id of a token such as `eos`, if the file names one.
pub fn special_id(metadata: &Metadata, role: &str) -> Result<Option<usize>> {
    // Some writers store -1 as a u32 for a token that the model does not have.
    let id = metadata.count(&special_key(role))?;
    Ok(id.filter(|&id| id != u32::MAX as usize))
}

/// The text of each file, by its path in a folder.
pub fn tokenizer_files(metadata: &Metadata) -> Result<BTreeMap<String, String>> {
    let is_sentencepiece = match metadata.text(MODEL)? {
        None | Some("none" | "no_vocab") => return Err(Error::input("it has no tokenizer")),
        Some(BYTE_LEVEL) => false,
        Some(SENTENCEPIECE) => true,
        Some(_) => return Err(metadata.invalid(MODEL, "Motley reads only gpt2 and llama")),
    };
    let vocabulary = Vocabulary::read(metadata)?;
    let mut file =
        if is_sentencepiece { vocabulary.sentencepiece()? } else { vocabulary.byte_level()? };
    // These are the tokenizers to which llama.cpp gives a start token if the file does not say.
    let starts_by_default = is_sentencepiece || file.model.ignore_merges;
    file.post_processor = vocabulary.framing(starts_by_default)?;
    file.added_tokens = vocabulary.added_tokens();
    file.version = "1.0";

    let mut files = templates(metadata)?;
    files.insert(TOKENIZER.into(), serde_json::to_string(&file).expect("keys are text"));
    files.insert(TOKENIZER_CONFIG.into(), format!("{:#}\n", vocabulary.settings()?));
    Ok(files)
}

fn templates(metadata: &Metadata) -> Result<BTreeMap<String, String>> {
    let mut files = BTreeMap::new();
    for (name, _) in metadata.below(TEMPLATE) {
        let key = format!("{TEMPLATE}{name}");
        let path = match name.strip_prefix('.').map(|name| format!("{name}.jinja")) {
            None if name.is_empty() => CHAT_TEMPLATE.into(),
            // This is `TEMPLATE_NAMES`.
            None => continue,
            Some(file) if is_named_template(&file) => format!("{NAMED_TEMPLATES}/{file}"),
            Some(_) => return Err(metadata.invalid(&key, "its name is none that a file can have")),
        };
        if let Some(text) = metadata.text(&key)?.filter(|text| !text.is_empty()) {
            // Jinja reads every kind of line end as a line feed.
            files.insert(path, text.replace("\r\n", "\n").replace('\r', "\n"));
        }
    }
    Ok(files)
}

struct Vocabulary<'a> {
    metadata: &'a Metadata,
    tokens: Vec<&'a str>,
    kinds: Vec<usize>,
    ids: HashMap<&'a str, usize>,
}

impl<'a> Vocabulary<'a> {
    fn read(metadata: &'a Metadata) -> Result<Self> {
        let mut tokens = metadata.list(TOKENS, Value::as_text)?;
        let kinds = match metadata.0.contains_key(TOKEN_KINDS) {
            true => metadata.list(TOKEN_KINDS, Value::as_count)?,
            false => vec![NORMAL; tokens.len()],
        };
        if kinds.len() != tokens.len() {
            return Err(metadata.invalid(TOKEN_KINDS, format!("there are {} tokens", tokens.len())));
        }
        // Converters fill the list up to the embedding's size, with tokens that the model never had.
        tokens.truncate(kinds.iter().rposition(|&kind| kind != UNUSED).map_or(0, |last| last + 1));
        let mut ids = HashMap::with_capacity(tokens.len());
        for (id, &token) in tokens.iter().enumerate() {
            if let Some(twin) = ids.insert(token, id) {
                return Err(Error::input(format!("entries {twin} and {id} of {TOKENS} are equal")));
            }
        }
        Ok(Self { metadata, tokens, kinds, ids })
    }

    /// BPE on the bytes of words, as GPT-2 introduced it.
    fn byte_level(&self) -> Result<TokenizerFile<'a>> {
        let name = self.metadata.text(PRE_TOKENIZER)?.unwrap_or_default();
        let Some(known) = PRE_TOKENIZERS.iter().find(|known| known.names.contains(&name)) else {
            let problem = format!("Motley knows only {}", known_names());
            return Err(self.metadata.invalid(PRE_TOKENIZER, problem));
        };
        self.refuse_flag(ADDS_SPACE)?;
        let mut file = TokenizerFile {
            normalizer: known.has_nfc.then(nfc_step).into(),
            pre_tokenizer: json!({"type": "Sequence", "pretokenizers": known.steps()}),
            decoder: byte_level_step(true),
            ..TokenizerFile::default()
        };
        file.model.ignore_merges = known.ignores_merges;
        file.model.vocab = self.ids.clone();
        file.model.merges = self.metadata.list(MERGES, |merge| merge.as_text()?.split_once(' '))?;
        let is_token = |text: &str| self.ids.contains_key(text);
        let is_stray = |&(left, right): &(&str, &str)| {
            !(is_token(left) && is_token(right) && is_token(&[left, right].concat()))
        };
        match file.model.merges.iter().position(is_stray) {
            Some(index) => Err(Error::input(format!("entry {index} of {MERGES} is of no tokens"))),
            None => Ok(file),
        }
    }

    /// SentencePiece's BPE, which joins the neighbours that make the token with the highest score.
    /// As in llama.cpp, a space goes in front of the text and after every special token.
    fn sentencepiece(&self) -> Result<TokenizerFile<'a>> {
        self.refuse_flag("tokenizer.ggml.remove_extra_whitespaces")?;
        let character_map = "tokenizer.ggml.precompiled_charsmap";
        if self.metadata.0.get(character_map).is_some_and(|map| *map != Value::List(Vec::new())) {
            return Err(self
                .metadata
                .invalid(character_map, "Motley does not follow that setting"));
        }
        let adds_space = self.metadata.flag(ADDS_SPACE)? != Some(false);
        let mut decoders = vec![
            replace_step(SPACE, " "),
            json!({"type": "ByteFallback"}),
            json!({"type": "Fuse"}),
        ];
        if adds_space {
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        let unknown = self.tokens.iter().zip(&self.kinds).find(|&(_, &kind)| kind == UNKNOWN);
        Ok(TokenizerFile {
            normalizer: json!({"type": "Sequence", "normalizers": space_steps(adds_space)}),
            decoder: json!({"type": "Sequence", "decoders": decoders}),
            model: Bpe {
                unk_token: self.special("unknown")?.or(unknown.map(|(&token, _)| token)),
                fuse_unk: true,
                byte_fallback: true,
                ignore_merges: false,
                vocab: self.ids.clone(),
                merges: self.merges_by_score()?,
            },
            ..TokenizerFile::default()
        })
    }

    /// Every way to make a token of two others, the best first.
    fn merges_by_score(&self) -> Result<Vec<(&'a str, &'a str)>> {
        let scores = self.metadata.list(SCORES, Value::as_float)?;
        if scores.len() != self.kinds.len() {
            return Err(self
                .metadata
                .invalid(SCORES, format!("there are {} tokens", self.kinds.len())));
        }
        let is_normal = |text: &str| self.ids.get(text).is_some_and(|&id| self.kinds[id] == NORMAL);
        let mut merges = Vec::new();
        for (&token, score) in self.tokens.iter().zip(scores).filter(|(token, _)| is_normal(token))
        {
            if token.len() > MAX_PIECE_BYTES {
                return Err(Error::input(format!("{TOKENS} has one of {} bytes", token.len())));
            }
            let pairs = halves(token).filter(|(left, right)| is_normal(left) && is_normal(right));
            merges.extend(pairs.map(|pair| (score, pair)));
        }
        // A converter that had no SentencePiece model at hand gives all tokens one score.
        if merges.len() > 1 && merges.iter().all(|(score, _)| *score == merges[0].0) {
            return Err(Error::input(format!("{SCORES} are all equal, so they order no merges")));
        }
        // Among equals SentencePiece joins the leftmost, so a token that has begun to grow goes on.
        merges.sort_by(|(score, (left, _)), (other_score, (other_left, _))| {
            other_score.total_cmp(score).then(other_left.len().cmp(&left.len()))
        });
        Ok(merges.into_iter().map(|(_, pair)| pair).collect())
    }

    /// The tokens that are matched whole, before the text is cut up.
    fn added_tokens(&self) -> Vec<Json> {
        let tokens = self.tokens.iter().zip(&self.kinds).enumerate();
        let added = tokens.filter(|(_, (_, kind))| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
        let describe = |(id, (token, &kind)): (usize, (&&str, &usize))| {
            json!({"id": id, "content": token, "special": kind != USER_DEFINED,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        };
        added.map(describe).collect()
    }

    /// The post-processor that puts the start and end tokens around a text, where the file asks for
    /// them.
    fn framing(&self, starts_by_default: bool) -> Result<Json> {
        let token = |role: &str, by_default: bool| -> Result<Option<&str>> {
            let is_added = self.metadata.flag(&addition_key(role))?;
            Ok(self.special(role)?.filter(|_| is_added.unwrap_or(by_default)))
        };
        let start = token("bos", starts_by_default)?;
        let end = token("eos", false)?;
        let marker = |token: &str| json!({"SpecialToken": {"id": token, "type_id": 0}});
        let framed = |text: &str| -> Vec<Json> {
            let text = json!({"Sequence": {"id": text, "type_id": 0}});
            [start.map(marker), Some(text), end.map(marker)].into_iter().flatten().collect()
        };
        let describe =
            |token| (token, json!({"id": token, "ids": [self.ids[token]], "tokens": [token]}));
        let markers: BTreeMap<_, _> = start.into_iter().chain(end).map(describe).collect();
        let pair = [framed("A"), framed("B")].concat();
        Ok(json!({"type": "TemplateProcessing", "single": framed("A"), "pair": pair,
            "special_tokens": markers}))
    }

    /// `tokenizer_config.json`. Its class makes transformers take `tokenizer.json` as it is.
    fn settings(&self) -> Result<Json> {
        let mut settings = json!({"tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": false});
        for (key, role) in ROLES {
            if let Some(token) = self.special(role)? {
                settings[key] = token.into();
            }
        }
        Ok(settings)
    }

    fn special(&self, role: &str) -> Result<Option<&'a str>> {
        let token = |id: usize| {
            let outside = || self.metadata.invalid(&special_key(role), "there is no such token");
            self.tokens.get(id).copied().ok_or_else(outside)
        };
        special_id(self.metadata, role)?.map(token).transpose()
    }

    fn refuse_flag(&self, key: &str) -> Result<()> {
        match self.metadata.flag(key)? {
            Some(true) => Err(self.metadata.invalid(key, "Motley does not follow that setting")),
            _ => Ok(()),
        }
    }
}
